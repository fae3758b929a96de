"""A TensorRT compile as a folder, so that a child process or a container can do it, or replay it.

job.json              what to build
repository/pt/        the parent model
samples/*.npz         inputs for the final check, if the user gave data
result.json           the outcome, and beside it model.pt or model.plan
"""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from triton_parity.core import files
from triton_parity.core.errors import InputError
from triton_parity.core.precision import (
    ENGINE_PRECISIONS,
)
from triton_parity.core.signature import Signature

FORMAT_VERSION = 1
JOB, RESULT, TIMING_CACHE = "job.json", "result.json", "timing.cache"


@dataclass(frozen=True)
class EngineOptions:
    """What shapes an engine.

    `opt_batch` is the size that TensorRT tunes for: by default 8, or the largest if that is less.
    `hardware_compatible` engines run on Ampere and later. With `tf32`, FP32 layers may round their
    inputs to 10 bits. `allow_fallback` leaves operators that TensorRT lacks to PyTorch.
    """

    precision: str = "fp16"
    keep_fp32: tuple[str, ...] = ()
    format: Literal["torchscript", "plan"] = "torchscript"
    opt_batch: int | None = None
    workspace_mib: int | None = None
    hardware_compatible: bool = False
    tf32: bool = False
    allow_fallback: bool = False

    def __post_init__(self) -> None:
        precisions = [each.name for each in ENGINE_PRECISIONS]
        if self.precision not in precisions or self.format not in ("torchscript", "plan"):
            raise InputError(
                f"The precision is {' or '.join(precisions)}, and the format torchscript or plan."
            )
        if self.format == "plan" and self.allow_fallback:
            raise InputError("A plan is TensorRT alone.", "Drop --allow-fallback or --format plan.")
        if self.workspace_mib is not None and self.workspace_mib < 1:
            raise InputError(f"--workspace-mib must be at least 1, not {self.workspace_mib}.")

    @property
    def file(self) -> str:
        return "model.plan" if self.format == "plan" else "model.pt"

    def batches(self, signature: Signature) -> tuple[int, int, int]:
        """The smallest, the optimal and the largest batch."""
        limit = signature.batch_limit
        if self.opt_batch is not None and not 1 <= self.opt_batch <= limit:
            raise InputError(
                f"--opt-batch is {self.opt_batch}, and the model takes batches of 1 to {limit}.",
                "`convert trace --max-batch-size` sets the limit.",
            )
        return 1, self.opt_batch or min(8, limit), limit

    def flags(self) -> list[str]:
        """As on the command line, apart from --keep-fp32."""
        words = []
        for name, value in asdict(self).items():
            if name != "keep_fp32" and value != getattr(EngineOptions, name):
                words += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
        return words


@dataclass(frozen=True)
class Job:
    """The compile is skipped if the machine's
    environment equals `unchanged_in`. `command` is the user's, for messages."""

    signature: Signature
    options: EngineOptions
    dry_run: bool
    command: str
    unchanged_in: dict[str, Any] | None = None

    def write(self, folder: Path) -> None:
        files.write_json(folder / JOB, {"format_version": FORMAT_VERSION, **asdict(self)})

    @classmethod
    def read(cls, folder: Path) -> "Job":
        raw = files.read_bytes(folder / JOB, "job file", 16 * files.MIB)
        fields = files.parse_versioned(raw, folder / JOB, FORMAT_VERSION)
        options = fields["options"] | {"keep_fp32": tuple(fields["options"]["keep_fp32"])}
        return cls(
            Signature.from_json(fields["signature"]),
            EngineOptions(**options),
            fields["dry_run"],
            fields["command"],
            fields["unchanged_in"],
        )


@dataclass(frozen=True)
class Layer:
    """A layer of the TensorRT network. `planned` is the cast plan's precision for its operator."""

    kind: str
    precision: str
    module: str
    planned: str | None = None


@dataclass(frozen=True)
class Unsupported:
    """An operator that does not reach the engine.

    `module` is the model's class for an operator of its own forward(). `stage` is `tensorrt` where
    Torch-TensorRT turned the operator down, and `export` where our own export failed before that.
    """

    operator: str
    module: str
    reason: str = ""
    stage: Literal["tensorrt", "export"] = "tensorrt"

    def __str__(self) -> str:
        return f"{self.operator} in module '{self.module}'" + (
            f" ({self.reason})" if self.reason else ""
        )


MATH_LAYERS = ("convolution", "deconvolution", "matrix_multiply", "einsum")
ATTENTION_LAYER = "attention_output"


@dataclass(frozen=True)
class Network:
    """What Torch-TensorRT's converters made of a model."""

    batch: tuple[int, ...]
    layers: tuple[Layer, ...] = ()
    unsupported: tuple[Unsupported, ...] = ()
    inputs: tuple[dict[str, Any], ...] = ()
    outputs: tuple[dict[str, Any], ...] = ()
    engines: int = 0
    libraries: dict[str, str] = field(default_factory=dict)

    def _count(self, *kinds: str) -> dict[str, int]:
        found = [layer.precision for layer in self.layers if layer.kind in kinds]
        return {each.name: found.count(each.name) for each in ENGINE_PRECISIONS}

    @property
    def math_layers(self) -> dict[str, int]:
        """Convolutions and matrix products, by precision."""
        return self._count(*MATH_LAYERS)

    @property
    def attention_layers(self) -> dict[str, int]:
        return self._count(ATTENTION_LAYER)

    @property
    def exported(self) -> bool:
        """Whether the model got as far as Torch-TensorRT."""
        return all(each.stage != "export" for each in self.unsupported)

    def is_refused(self, options: EngineOptions) -> bool:
        """Whether operators are left that these options do not let PyTorch run."""
        return bool(self.unsupported) and not (options.allow_fallback and self.engines)

    def advice(self, options: EngineOptions) -> str:
        """What to do about the unsupported operators."""
        if not self.exported:
            return (
                "This is a limit of triton-parity's export from TorchScript, not of TensorRT. "
                "The model can still be served as it is, or after `convert freeze`."
            )
        if not self.engines:
            return "Rewrite those operators."
        if options.format == "plan":
            return "Rewrite those operators, or drop --format plan and pass --allow-fallback."
        return "Rewrite those operators, or pass --allow-fallback to leave them to PyTorch."

    def to_json(self) -> dict[str, Any]:
        counts = {"math_layers": self.math_layers, "attention_layers": self.attention_layers}
        return {"format_version": FORMAT_VERSION, **counts, **asdict(self)}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Network":
        return cls(
            tuple(fields["batch"]),
            tuple(Layer(**layer) for layer in fields["layers"]),
            tuple(Unsupported(**each) for each in fields["unsupported"]),
            tuple(fields["inputs"]),
            tuple(fields["outputs"]),
            fields["engines"],
            fields["libraries"],
        )
