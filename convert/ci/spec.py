"""What `check` is told about each model and its variants."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from triton_parity.convert.capture.input_shapes import Shape
from triton_parity.convert.publishing import EditedConfig
from triton_parity.convert.tensorrt.job import EngineOptions
from triton_parity.core.datasets.preprocessing import Preprocessing
from triton_parity.core.errors import InputError, suggest
from triton_parity.core.files import StrPath
from triton_parity.core.repository import store
from triton_parity.core.triton.serving_options import ServingOptions
from triton_parity.validate import golden
from triton_parity.validate.checks.policy import Policy
from triton_parity.validate.model_data import DataOptions

VariantKind = Literal["fp16", "trt", "freeze", "onnx", "int8", "aoti"]
VARIANT_KINDS: tuple[str, ...] = get_args(VariantKind)


@dataclass(frozen=True)
class VariantSpec:
    """A variant of a model. It is published as `MODEL.NAME`, such as `resnet.fp16`.

    Attributes:
        kind: The `convert` command that makes it: fp16, trt, freeze, onnx, int8 or aoti.
        name: The part of its name after the dot. By default, the kind.
        keep_fp32: For all but freeze, the modules whose operators stay in FP32.
        engine_options: For trt, the options to build the engine with.
        timing_cache: For trt, the file for TensorRT's kernel timings.
        serving: How its config differs from the model's.
        policy: What it must meet. By default, the model's policy.
        precision: For onnx and aoti, the precision to compute in.
        target: For int8, the form to write: "cpu" or "tensorrt".
        calibration: For int8, the path of the data to calibrate on. By default, the model's data.
    """

    kind: VariantKind
    name: str | None = None
    keep_fp32: Sequence[str] = ()
    engine_options: EngineOptions = field(default_factory=EngineOptions)
    timing_cache: StrPath | None = None
    serving: ServingOptions = field(default_factory=ServingOptions)
    policy: Policy | None = None
    precision: str = "fp32"
    target: Literal["cpu", "tensorrt"] = "cpu"
    calibration: StrPath | None = None

    def __post_init__(self) -> None:
        if self.kind not in VARIANT_KINDS:
            hint = suggest(self.kind, VARIANT_KINDS)
            raise InputError(f"'{self.kind}' is no kind of variant.", hint)
        if self.kind == "freeze" and self.keep_fp32:
            raise InputError("A frozen variant is all FP32, so it takes no keep-fp32.")
        if self.precision != "fp32" and self.kind not in ("onnx", "aoti"):
            hint = "Set it in engine_options." if self.kind == "trt" else ""
            raise InputError(f"A variant of the kind '{self.kind}' takes no precision.", hint)
        if self.kind != "int8" and (self.target != "cpu" or self.calibration):
            raise InputError("Only an int8 variant takes a target or calibration data.")


@dataclass(frozen=True)
class ModelSpec:
    """One model for `check`: how to convert it, and how to judge it.

    Attributes:
        name: The model's name in the repository.
        source: The source, as `convert.trace` takes it, but not a module object.
        variants: The variants to make. Each is compared with the model's own file.
        data: The path of the data to compare on. By default, random inputs.
        data_options: How to read the data.
        policy: The precision and any tolerances to judge by.
        eager: Also compare the file with its source. That is always done if there is no variant.
        weights: A state dict, checkpoint or safetensors file to load into the model.
        input_shape: The shape of one sample, or a list with one shape for each input.
        max_batch_size: The largest batch to serve.
        labels: The class names, or a file that lists them.
        preprocessing: How an image becomes the model's input.
        embed_preprocessing: Whether the file normalises images itself.
        arguments: Keyword arguments for the class or function that `source` names.
        weights_key: The key under which a checkpoint holds the weights.
        ignore_weights: Glob patterns for the checkpoint's extra keys.
        pretrained: Whether to download a hub model's weights.
        trust_pickle: Whether to unpickle files that hold more than tensors. This can run code.
        serving: Instances, dynamic batching and other settings for the config.
        edited_config: Whether to "refuse", "keep" or "replace" a config that was edited by hand.
        depends_on: More files or folders whose change makes `check` convert the model again.
        export: Whether to store a `torch.export` program, if a variant can start from one.
        submodule: The dotted path of the part of the source to convert.
        outputs: The names of the outputs to serve, in order. By default, all.
        tokenizer: A hub model's id or a folder, whose tokenizer is stored with the model.
    """

    name: str
    source: StrPath
    variants: Sequence[VariantSpec] = ()
    data: StrPath | None = None
    data_options: DataOptions = field(default_factory=DataOptions)
    policy: Policy = field(default_factory=Policy)
    eager: bool = False
    weights: StrPath | None = None
    input_shape: Shape | Sequence[Shape] | None = None
    max_batch_size: int | None = None
    labels: StrPath | Sequence[str] | None = None
    preprocessing: Preprocessing | None = None
    embed_preprocessing: bool | None = None
    arguments: Mapping[str, Any] = field(default_factory=dict)
    weights_key: str | None = None
    ignore_weights: Sequence[str] = ()
    pretrained: bool = True
    trust_pickle: bool = False
    serving: ServingOptions = field(default_factory=ServingOptions)
    edited_config: EditedConfig = "refuse"
    depends_on: Sequence[StrPath] = ()
    export: bool = True
    submodule: str | None = None
    outputs: Sequence[str] = ()
    tokenizer: StrPath | None = None

    def __post_init__(self) -> None:
        for name in self.names:
            if store.check_name(name).endswith(golden.SUFFIX):
                raise InputError(f"'{name}' would be taken for a golden file.", "Rename it.")
        policies = [self.policy, *(each.policy for each in self.variants)]
        if any(policy and policy.retrained for policy in policies):
            raise InputError(
                "`check` asks whether conversions are the same model, so it takes no 'retrained'.",
                f"Judge a retrain with: validate compare {self.name}:1 {self.name}:2 --retrained",
            )

    @property
    def named_variants(self) -> list[tuple[str, VariantSpec]]:
        """Each variant, with its name in the repository."""
        return [(f"{self.name}.{each.name or each.kind}", each) for each in self.variants]

    @property
    def names(self) -> list[str]:
        """The names in the repository of the model and of its variants."""
        return [self.name, *(name for name, _ in self.named_variants)]


def require_distinct_names(models: Sequence[ModelSpec]) -> None:
    """Raise if two models or variants would share a folder, also where names ignore case."""
    seen = set()
    for name in (name for model in models for name in model.names):
        if name.casefold() in seen:
            raise InputError(
                f"Two models or variants would both be published as '{name}'.",
                "Rename one. A variant is called MODEL.KIND, or MODEL.NAME if it has a 'name'.",
            )
        seen.add(name.casefold())
