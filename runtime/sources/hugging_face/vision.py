"""The input, image processor and task of an image model."""

from typing import Any

from PIL import Image

from triton_parity.core.datasets.preprocessing import Preprocessing
from triton_parity.core.signature import TensorSpec
from triton_parity.runtime.sources.hubs import LoadedModel

_CONVNEXT_CROP_LIMIT = 384  # ConvNeXt's processor crops only below this size.


def describe(name: str, model: Any) -> LoadedModel:
    import transformers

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
