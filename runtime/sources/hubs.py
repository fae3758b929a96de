"""Models from torchvision, timm and Hugging Face, with their inputs, preprocessing and labels."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from PIL import Image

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

MAX_TOKENS = 512
_CONVNEXT_CROP_LIMIT = 384  # ConvNeXt's processor crops only below this size.


@dataclass(frozen=True)
class LoadedModel:
    """A model, and what its source says about it. `script` is a ready TorchScript form, if any."""

    model: Any
    inputs: tuple[TensorSpec, ...] = ()
    preprocessing: Preprocessing | None = None
    labels: tuple[str, ...] = ()
    random_weights: bool = False
    script: Any = None


def _hub_error(name: str, error: Exception) -> ParityError:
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
        raise _hub_error(f"torchvision:{name}", error) from None
    transform, classes = weights.transforms(), labels.clean(weights.meta.get("categories", ()))
    crop, resize = getattr(transform, "crop_size", None), getattr(transform, "resize_size", None)
    if not resize:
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
        raise _hub_error(f"timm:{name}", error) from None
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


def from_hugging_face(name: str, arguments: Mapping[str, Any], pretrained: bool) -> LoadedModel:
    if name.startswith("timm/"):
        return from_timm(name, arguments, pretrained)
    try:
        import transformers
    except ImportError:
        raise missing_extra("transformers", "hf") from None
    try:
        # Without an explicit False, transformers would prompt the user.
        options = {"trust_remote_code": False, **arguments}
        config = transformers.AutoConfig.from_pretrained(name, **options)
        config.use_cache = False
        architecture = config.architectures[0] if config.architectures else "AutoModel"
        kind = getattr(transformers, architecture, transformers.AutoModel)
        if pretrained:
            model, report = kind.from_pretrained(name, config=config, output_loading_info=True)
            is_random = bool(report["missing_keys"])
        else:
            model, is_random = getattr(kind, "from_config", kind)(config), True
        loaded = _with_hugging_face_inputs(name, model)
    except Exception as error:  # Each HTTP library has its own tree of errors.
        raise _hub_error(f"hf:{name}", error) from None
    classes = [config.id2label[index] for index in sorted(config.id2label or {})]
    named = () if all(each.startswith("LABEL_") for each in classes) else labels.clean(classes)
    return replace(loaded, model=model.float(), labels=named, random_weights=is_random)


def _with_hugging_face_inputs(name: str, model: Any) -> LoadedModel:
    import transformers

    if model.main_input_name == "input_ids":
        longest = min(getattr(model.config, "max_position_embeddings", MAX_TOKENS), MAX_TOKENS)
        values = {"input_ids": (0, model.config.vocab_size - 1), "attention_mask": (0, 1)}
        if getattr(model.config, "type_vocab_size", 0) > 1:
            values["token_type_ids"] = (0, 1)
        sequence = TensorSpec("", "INT64", (-1,), bounds=((1, longest),))
        inputs = [replace(sequence, name=key, values=each) for key, each in values.items()]
        return LoadedModel(model, tuple(inputs))
    if model.main_input_name != "pixel_values":
        return LoadedModel(model)
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    size = {key: value for key, value in dict(processor.size).items() if value}
    shape = (size["height"], size["width"]) if "height" in size else (size["shortest_edge"],) * 2
    resize = None
    if getattr(processor, "do_center_crop", None):
        resize = shape if "height" in size else shape[:1]
        shape = (processor.crop_size["height"], processor.crop_size["width"])
    elif getattr(processor, "crop_pct", None) and shape[0] < _CONVNEXT_CROP_LIMIT:
        resize = (int(shape[0] / processor.crop_pct),)
    normalises = getattr(processor, "do_normalize", True)
    mean, std = (processor.image_mean, processor.image_std) if normalises else ((0.0,), (1.0,))
    method = Image.Resampling(int(processor.resample)).name.lower()
    spec = TensorSpec("pixel_values", "FP32", (getattr(model.config, "num_channels", 3), *shape))
    steps = Preprocessing(tuple(mean), tuple(std), resize=resize, interpolation=method)
    return LoadedModel(model, (spec,), steps)
