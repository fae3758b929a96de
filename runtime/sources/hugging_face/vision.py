"""The input, image processor and task of an image model."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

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
    return replace(taking(*size), preprocessing=steps, processors=(processor,))
