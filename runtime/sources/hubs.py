"""Models from torchvision, timm and Hugging Face, with the inputs and classes that they bring."""

import inspect
import logging
from collections.abc import Mapping
from dataclasses import dataclass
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

log = logging.getLogger(__name__)

MAX_TOKENS = 512


@dataclass(frozen=True)
class Loaded:
    """A model, and what its source knows of it. `script` is a TorchScript form made ahead."""

    model: Any
    inputs: tuple[TensorSpec, ...] = ()
    preprocessing: Preprocessing | None = None
    labels: tuple[str, ...] = ()
    random_weights: bool = False
    script: Any = None


def _download_failed(name: str, error: Exception) -> ParityError:
    if isinstance(error, TypeError):
        return InputError(f"Cannot build {name}: {first_line(error)}", "Check --arg.")
    kind = InputError if "not a valid model identifier" in str(error) else UnavailableError
    return kind(
        f"Could not get the pretrained {name}: {first_line(error)}",
        "Check the name and the network. --weights FILE and --no-pretrained need no download.",
    )


def from_torchvision(name: str, arguments: Mapping[str, Any], pretrained: bool) -> Loaded:
    from torchvision import models

    if name.lower() not in models.list_models():
        raise InputError(f"torchvision has no model '{name}'.", suggest(name, models.list_models()))
    known, builder = models.get_model_weights(name), models.get_model_builder(name)
    wanted = str(arguments.get("weights", "DEFAULT"))
    if wanted not in known.__members__:
        raise InputError(f"{name} has no weights '{wanted}'.", suggest(wanted, known.__members__))
    weights = known[wanted]
    options = {**arguments, "weights": weights if pretrained else None}
    if "weights_backbone" in inspect.signature(builder).parameters:
        options.setdefault("weights_backbone", None)
    try:
        model = builder(**options)
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        raise _download_failed(f"torchvision:{name}", error) from None
    steps, classes = weights.transforms(), labels.clean(weights.meta.get("categories", ()))
    crop, resize = getattr(steps, "crop_size", None), getattr(steps, "resize_size", None)
    if not resize:
        return Loaded(model, labels=classes, random_weights=not pretrained)
    size = crop or resize
    return Loaded(
        model,
        (TensorSpec("", "FP32", (3, size[0], size[-1])),),
        Preprocessing(
            tuple(steps.mean), tuple(steps.std), tuple(resize), None, steps.interpolation.value
        ),
        classes,
        random_weights=not pretrained,
    )


def from_timm(name: str, arguments: Mapping[str, Any], pretrained: bool) -> Loaded:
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
        raise _download_failed(f"timm:{name}", error) from None
    data = timm.data.resolve_model_data_config(model)
    channels, height, width = data["input_size"]
    scaled = (int(height / data["crop_pct"]), int(width / data["crop_pct"]))
    resize = scaled if data.get("crop_mode") == "squash" or height != width else scaled[:1]
    classes = model.pretrained_cfg.get("label_names") or ()
    if not classes and (subset := timm.data.infer_imagenet_subset(model)):
        info = timm.data.ImageNetInfo(subset)
        classes = [info.index_to_description(index) for index in range(info.num_classes())]
    return Loaded(
        model,
        (TensorSpec("", "FP32", (channels, height, width)),),
        Preprocessing(tuple(data["mean"]), tuple(data["std"]), resize, None, data["interpolation"]),
        labels.clean(classes),
        random_weights=not pretrained,
    )


def from_hugging_face(name: str, arguments: Mapping[str, Any], pretrained: bool) -> Loaded:
    if name.startswith("timm/"):
        return from_timm(name, arguments, pretrained)
    try:
        import transformers
    except ImportError:
        raise missing_extra("transformers", "hf") from None
    try:
        # An explicit False, or transformers would stop to ask.
        options = {"trust_remote_code": False, **arguments}
        config = transformers.AutoConfig.from_pretrained(name, **options)
        config.use_cache = False
        kind = getattr(
            transformers, (config.architectures or ["AutoModel"])[0], transformers.AutoModel
        )
        if pretrained:
            model, report = kind.from_pretrained(name, config=config, output_loading_info=True)
        else:
            model, report = getattr(kind, "from_config", kind)(config), {"missing_keys": ["all"]}
        inputs, steps = _hugging_face_inputs(name, model)
    except Exception as error:  # Each HTTP library has its own tree of errors.
        raise _download_failed(f"hf:{name}", error) from None
    classes = [config.id2label[index] for index in sorted(config.id2label or {})]
    named = () if all(each.startswith("LABEL_") for each in classes) else labels.clean(classes)
    return Loaded(model.float(), inputs, steps, named, random_weights=bool(report["missing_keys"]))


def _hugging_face_inputs(
    name: str, model: Any
) -> tuple[tuple[TensorSpec, ...], Preprocessing | None]:
    import transformers

    if model.main_input_name == "input_ids":
        length = (
            (1, min(getattr(model.config, "max_position_embeddings", MAX_TOKENS), MAX_TOKENS)),
        )
        tokens = TensorSpec("input_ids", "INT64", (-1,), length, (0, model.config.vocab_size - 1))
        inputs = [tokens, TensorSpec("attention_mask", "INT64", (-1,), length, (0, 1))]
        if getattr(model.config, "type_vocab_size", 0) > 1:
            inputs.append(TensorSpec("token_type_ids", "INT64", (-1,), length, (0, 1)))
        return tuple(inputs), None
    if model.main_input_name != "pixel_values":
        return (), None
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    size = {key: value for key, value in dict(processor.size).items() if value}
    shape = (size["height"], size["width"]) if "height" in size else (size["shortest_edge"],) * 2
    resize = None
    if getattr(processor, "do_center_crop", None):
        resize = shape if "height" in size else shape[:1]
        shape = (processor.crop_size["height"], processor.crop_size["width"])
    elif getattr(processor, "crop_pct", None) and shape[0] < 384:  # ConvNeXt's rule.
        resize = (int(shape[0] / processor.crop_pct),)
    normal = getattr(processor, "do_normalize", True)
    mean, std = (processor.image_mean, processor.image_std) if normal else ((0.0,), (1.0,))
    method = Image.Resampling(int(processor.resample)).name.lower()
    spec = TensorSpec("pixel_values", "FP32", (getattr(model.config, "num_channels", 3), *shape))
    return (spec,), Preprocessing(tuple(mean), tuple(std), resize, None, method)
