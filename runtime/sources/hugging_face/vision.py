"""The input, image processor and task of an image model."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from triton_parity.core import tasks
from triton_parity.core.datasets import image_processor
from triton_parity.core.errors import first_line
from triton_parity.core.signature import TensorSpec
from triton_parity.runtime.sources.hubs import LoadedModel

log = logging.getLogger(__name__)

_TASKS = {
    "ForObjectDetection": tasks.OBJECT_DETECTION,
    "DetrForSegmentation": tasks.OBJECT_DETECTION,
    "ForImageClassification": tasks.IMAGE_CLASSIFICATION,
}
_USUAL_SIDE = 224

Channels = tuple[float, ...]


def describe(name: str, model: Any, location: Mapping[str, Any]) -> LoadedModel:
    import transformers

    task = next((task for kind, task in _TASKS.items() if kind in type(model).__name__), None)
    channels = getattr(model.config, "num_channels", 3)

    def taking(*size: int) -> LoadedModel:
        spec = TensorSpec("pixel_values", "FP32", (channels, *size))
        return LoadedModel(model, (spec,), task=task)

    try:
        processor = transformers.AutoImageProcessor.from_pretrained(
            name, trust_remote_code=False, **location
        )
        size, steps = image_processor.describe(processor)
    except (OSError, ValueError, TypeError, AttributeError) as error:
        log.warning(
            "hf:%s has no image processor that can be used: %s To send it images, pass --mean "
            "and --std.",
            name,
            first_line(error),
        )
        side = getattr(model.config, "image_size", None) or _USUAL_SIDE
        return taking(*np.broadcast_to(side, 2).tolist())
    mean, std = _normalisation(processor, channels, size)
    steps = replace(steps, mean=mean, std=std)
    return replace(taking(*size), preprocessing=steps, processors=(processor,))


def _normalisation(
    processor: Any, channels: int, size: tuple[int, int]
) -> tuple[Channels, Channels]:
    """Return the mean and std of pixels in 0..1 that give what the processor gives.

    Some processors shift or divide a second time, so the stated ones are tried on black and white.
    """
    mean, std = np.zeros(1), np.ones(1)
    if getattr(processor, "do_normalize", None):
        mean, std = np.atleast_1d(processor.image_mean, processor.image_std)
    if channels == 3:
        images = [Image.new("RGB", size[::-1], colour) for colour in ("black", "white")]
        made = processor(images, return_tensors="pt")["pixel_values"].double().numpy()
        black, white = np.median(made, (-2, -1)).reshape(2, -1)[:, :3]
        if not np.allclose([black * std + mean, white * std + mean], [[0], [1]], atol=1e-5):
            std = 1 / (white - black)
            mean = -black * std
    return tuple(mean.tolist()), tuple(std.tolist())
