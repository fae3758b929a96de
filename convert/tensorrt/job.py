"""A TensorRT compile job, stored as a folder that a child process or a container can run.

job.json              what to build
repository/pt/        the parent model, with its export if it has one
graph/model.onnx      an FP32 ONNX parent's graph in FP16, if the engine is to be FP16
samples/*.npz         inputs for the final check, if the user gave data
result.json           the outcome, and beside it model.pt or model.plan
"""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal, TypedDict

from triton_parity.convert.exporting import shape_profile
from triton_parity.convert.exporting.unsupported import EXPORT_ADVICE, Unsupported
from triton_parity.core import files, stored_json
from triton_parity.core.errors import InputError, RefusedError, UnavailableError
from triton_parity.core.precision import ENGINE_PRECISIONS, FP16, FP32, STORED_PRECISIONS
from triton_parity.core.signature import Signature

FORMAT_VERSION = 1
TIMING_CACHE = "timing.cache"
FP16_GRAPH = "graph/model.onnx"
MATH_LAYERS = ("convolution", "deconvolution", "matrix_multiply", "einsum")
ATTENTION_LAYER = "attention_output"
_IF_DAMAGED = "Run `convert trt --force` to compile again."


@dataclass(frozen=True)
class EngineOptions:
    """The options that an engine is built with.

    Attributes:
        precision: "fp16" or "fp32". Inputs and outputs keep the model's own types. An ONNX parent
            that is not FP32 gives an engine in its own precision.
        keep_fp32: The modules whose operators stay in FP32.
        format: A TorchScript file that embeds the engine, or a bare TensorRT plan. An ONNX parent
            always gives a plan.
        opt_batch: The batch size that TensorRT tunes for. By default 8, or the limit if lower.
        workspace_mib: The most scratch memory that TensorRT may use. By default, no limit.
        hardware_compatible: Build an engine that runs on any GPU from Ampere on.
        tf32: Let FP32 layers round their inputs to 10 bits of mantissa.
        allow_fallback: Leave the operators that TensorRT lacks to PyTorch.
    """

    precision: str = FP16.name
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
            raise InputError("A plan has no fallback.", "Drop --allow-fallback or --format plan.")
        if self.workspace_mib is not None and self.workspace_mib < 1:
            raise InputError(f"--workspace-mib must be at least 1, not {self.workspace_mib}.")

    @property
    def file(self) -> str:
        """The name of the engine's file."""
        return "model.plan" if self.format == "plan" else "model.pt"

    def batches(self, signature: Signature) -> tuple[int, int, int]:
        """Return the smallest, the optimal and the largest batch size for `signature`."""
        limit = signature.batch_limit
        if self.opt_batch is not None and not 1 <= self.opt_batch <= limit:
            raise InputError(
                f"--opt-batch is {self.opt_batch}, and the model takes batches of 1 to {limit}.",
                "`convert trace --max-batch-size` sets the limit.",
            )
        return 1, self.opt_batch or shape_profile.usual_batch(signature), limit

    def flags(self) -> list[str]:
        """Return the command-line flags for the options that are set, apart from --keep-fp32."""
        words = []
        for name, value in asdict(self).items():
            if name != "keep_fp32" and value != getattr(EngineOptions, name):
                flag = f"--{name.replace('_', '-')}"
                words += [flag] if value is True else [flag, str(value)]
        return words


@dataclass(frozen=True)
class Job:
    """What to build. `command` is the user's command line, for messages. The worker skips the
    compile if its own environment equals `unchanged_in`."""

    FILE: ClassVar[str] = "job.json"
    signature: Signature
    options: EngineOptions = EngineOptions()
    dry_run: bool = False
    command: str = "convert trt"
    unchanged_in: dict[str, Any] | None = None
    onnx_precision: str | None = None  # The precision of the parent's graph, if that is ONNX.

    @property
    def precision(self) -> str:
        """The engine's precision. That of an ONNX graph which is not FP32 overrides the option."""
        return (
            self.options.precision
            if self.onnx_precision in (None, FP32.name)
            else str(self.onnx_precision)
        )

    @property
    def needs_fp16_graph(self) -> bool:
        return (self.onnx_precision, self.precision) == (FP32.name, FP16.name)

    def write(self, folder: Path) -> None:
        files.write_json(folder / self.FILE, {"format_version": FORMAT_VERSION, **asdict(self)})

    @classmethod
    def read(cls, folder: Path) -> "Job":
        raw = files.read_bytes(folder / cls.FILE, "job file", 16 * files.MIB)
        document = files.parse_versioned(raw, folder / cls.FILE, FORMAT_VERSION)
        with stored_json.reading(folder / cls.FILE, _IF_DAMAGED):
            return stored_json.convert(document, cls)


@dataclass(frozen=True)
class Layer:
    """A layer of the TensorRT network. `planned` is the cast plan's precision for its operator."""

    kind: str
    precision: str
    module: str
    planned: str | None = None


@dataclass(frozen=True)
class Network:
    """A report on the TensorRT network that was made from a model.

    `route` says from what: the stored "export", TorchScript through torch's "converter", or an
    "onnx" file. `not_built` says which TensorRT a dry run lacked, if it could only parse the file.
    """

    batch: tuple[int, ...]
    layers: tuple[Layer, ...] = ()
    unsupported: tuple[Unsupported, ...] = ()
    inputs: tuple[dict[str, Any], ...] = ()
    outputs: tuple[dict[str, Any], ...] = ()
    engines: int = 0
    libraries: dict[str, str] = field(default_factory=dict)
    route: str = ""
    not_built: str = ""

    def _count(self, *kinds: str) -> dict[str, int]:
        precisions = [layer.precision for layer in self.layers if layer.kind in kinds]
        listed = (p for p in STORED_PRECISIONS if p in ENGINE_PRECISIONS or p.name in precisions)
        return {each.name: precisions.count(each.name) for each in listed}

    @property
    def math_layers(self) -> dict[str, int]:
        """The number of convolutions and matrix products, by precision."""
        return self._count(*MATH_LAYERS)

    @property
    def attention_layers(self) -> dict[str, int]:
        return self._count(ATTENTION_LAYER)

    @property
    def exported(self) -> bool:
        """Whether the model got as far as Torch-TensorRT."""
        return all(each.stage != "export" for each in self.unsupported)

    def is_refused(self, options: EngineOptions) -> bool:
        """Return whether there are unsupported operators that cannot be left to PyTorch."""
        return bool(self.unsupported) and not (options.allow_fallback and self.engines)

    def advice(self, options: EngineOptions) -> str:
        """Return the hint on what to do about the unsupported operators."""
        if not self.exported:
            return EXPORT_ADVICE
        if self.route == "onnx":
            return "Export the file without those, or build from the PyTorch model with --from."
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
        with stored_json.reading("The engine's report", _IF_DAMAGED):
            return stored_json.convert(fields, cls)


class Environment(TypedDict):
    gpu: str
    libraries: dict[str, str]


@dataclass(frozen=True)
class WorkerError:
    """An error that the worker raised. `code` is its exit code."""

    code: int
    message: str
    hint: str = ""

    def to_exception(self) -> Exception:
        kinds = {kind.exit_code: kind for kind in (RefusedError, InputError)}
        return kinds.get(self.code, UnavailableError)(self.message, self.hint)


@dataclass(frozen=True)
class JobResult:
    """A job's outcome: an error, a skip, or a network and, unless a dry run, its environment."""

    FILE: ClassVar[str] = "result.json"
    network: Network | None = None
    environment: Environment | None = None
    skipped: bool = False
    error: WorkerError | None = None

    def write(self, folder: Path) -> None:
        document = {key: value for key, value in asdict(self).items() if value}
        if self.network:
            document["network"] = self.network.to_json()
        files.write_json(folder / self.FILE, document)

    @classmethod
    def read(cls, folder: Path) -> "JobResult":
        with stored_json.reading(folder / cls.FILE, _IF_DAMAGED):
            return stored_json.convert(json.loads((folder / cls.FILE).read_text()), cls)
