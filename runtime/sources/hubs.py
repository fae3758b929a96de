"""Models from torchvision and timm, with their inputs, preprocessing and labels."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from triton_parity.core.datasets import labels
from triton_parity.core.datasets.preprocessing import Preprocessing
from triton_parity.core.errors import (
    InputError,
    ParityError,
    UnavailableError,
    first_line,
    missing_extra,
    suggest,
)
from triton_parity.core.signature import TensorSpec


@dataclass(frozen=True)
class LoadedModel:
    """A model, and what its source says about it. `script` is a ready TorchScript form, if any."""

    model: Any
    inputs: tuple[TensorSpec, ...] = ()
    preprocessing: Preprocessing | None = None
    labels: tuple[str, ...] = ()
    random_weights: bool = False
    script: Any = None
    task: str | None = None
    output_kinds: Mapping[str, str] = field(default_factory=dict)
    # The tokenizer, feature extractor or image processor: objects with `save_pretrained`.
    processors: tuple[Any, ...] = ()
    # The model that weights files and --submodule refer to, if `model` is a part or wraps it.
    whole: Any = None
    # The weights that nothing was loaded into, in a model that is otherwise trained.
    random_tensors: Mapping[str, Any] = field(default_factory=dict)
    notes: Mapping[str, str] = field(default_factory=dict)  # For `convert trace` to say, by topic.
    refusal: ParityError | None = None  # Why, if the model turns out not to run on `inputs`.


def hub_error(name: str, error: Exception) -> ParityError:
    """Classify a hub library's error. Only its text tells a wrong name from a network fault."""
    if isinstance(error, TypeError):
        return InputError(f"Cannot build {name}: {first_line(error)}", "Check --arg.")
    kind = InputError if "not a valid model identifier" in str(error) else UnavailableError
    return kind(
        f"Could not get the pretrained {name}: {first_line(error)}",
        "Check the name and the network. --weights FILE and --no-pretrained need no download.",
    )


def from_torchvision(name: str, arguments: Mapping[str, Any], pretrained: bool) -> LoadedModel:
    from torchvision import models

    if name.lower() not in models.list_models():
        raise InputError(f"torchvision has no model '{name}'.", suggest(name, models.list_models()))
    available, builder = models.get_model_weights(name), models.get_model_builder(name)
    requested = str(arguments.get("weights", "DEFAULT"))
    if requested not in available.__members__:
        hint = suggest(requested, available.__members__)
        raise InputError(f"{name} has no weights '{requested}'.", hint)
    weights = available[requested]
    options = {**arguments, "weights": weights if pretrained else None}
    if "weights_backbone" in inspect.signature(builder).parameters:
        options.setdefault("weights_backbone", None)
    try:
        model = builder(**options)
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        raise hub_error(f"torchvision:{name}", error) from None
    transform, classes = weights.transforms(), labels.clean(weights.meta.get("categories", ()))
    crop, resize = getattr(transform, "crop_size", None), getattr(transform, "resize_size", None)
    if not resize:  # A detector, whose outputs do not show how many classes it has.
        classes = classes if arguments.get("num_classes", len(classes)) == len(classes) else ()
        return LoadedModel(model, labels=classes, random_weights=not pretrained)
    size = crop or resize
    inputs = (TensorSpec("", "FP32", (3, size[0], size[-1])),)
    mean, std, method = tuple(transform.mean), tuple(transform.std), transform.interpolation.value
    steps = Preprocessing(mean, std, resize=tuple(resize), interpolation=method)
    return LoadedModel(model, inputs, steps, classes, random_weights=not pretrained)


def from_timm(name: str, arguments: Mapping[str, Any], pretrained: bool) -> LoadedModel:
    try:
        import timm
    except ImportError:
        raise missing_extra("timm", "timm") from None
    name = name.removeprefix("timm/")
    if "/" not in name and not timm.is_model(name):
        raise InputError(f"timm has no model '{name}'.", suggest(name, timm.list_models()))
    try:
        full = f"hf-hub:{name}" if "/" in name and ":" not in name else name
        model = timm.create_model(full, pretrained=pretrained, **arguments)
    except Exception as error:  # Each HTTP library has its own tree of errors.
        raise hub_error(f"timm:{name}", error) from None
    data = timm.data.resolve_model_data_config(model)
    channels, height, width = data["input_size"]
    scaled = (int(height / data["crop_pct"]), int(width / data["crop_pct"]))
    resize = scaled if data.get("crop_mode") == "squash" or height != width else scaled[:1]
    classes = model.pretrained_cfg.get("label_names") or ()
    subset = None if classes else timm.data.infer_imagenet_subset(model)
    if subset:
        info = timm.data.ImageNetInfo(subset)
        classes = [info.index_to_description(index) for index in range(info.num_classes())]
    inputs = (TensorSpec("", "FP32", (channels, height, width)),)
    mean, std = tuple(data["mean"]), tuple(data["std"])
    steps = Preprocessing(mean, std, resize=resize, interpolation=data["interpolation"])
    return LoadedModel(model, inputs, steps, labels.clean(classes), random_weights=not pretrained)
