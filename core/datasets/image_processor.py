"""Preparing an image with the image processor that is stored with a model.

A manifest's Preprocessing describes the same steps, for whatever runs without transformers. The
processor is used as long as that description fits it, which ends when the user overrides a step.
"""

import functools
import threading
from typing import Any

import numpy as np
from PIL import Image

from triton_parity.core.datasets.preprocessing import (
    MAX_PIXELS,
    Preprocessing,
    allowed_sizes,
    geometry,
    nearest,
)
from triton_parity.core.datasets.processor import Processor
from triton_parity.core.errors import InputError, first_line
from triton_parity.core.signature import Array, TensorSpec

Size = tuple[int, int]  # Height and width.

_CONVNEXT_CROP_LIMIT = 384  # ConvNeXt's processor crops only below this size.
# Images are read in threads, and transformers' lazy imports fail if two threads start them.
_LOADING = threading.Lock()


@functools.lru_cache(maxsize=1)  # It runs the processor, and is needed for every image.
def describe(processor: Any) -> tuple[Size, Preprocessing]:
    """Return the size that a processor makes of a square image, and how it gets there."""
    size = _sizes(processor)
    side = size.get("shortest_edge") or min(size.values())
    shape = (size.get("height", side), size.get("width", side))
    resize: tuple[int, ...] | None = None
    if _crops(processor):
        resize = shape if "height" in size else (side,)
        shape = (processor.crop_size["height"], processor.crop_size["width"])
    elif _is_convnext(processor) and side < _CONVNEXT_CROP_LIMIT:
        resize = (int(side / processor.crop_pct),)
    method = Image.Resampling(int(processor.resample)).name.lower()
    mean, std = (tuple(each.tolist()) for each in _normalisation(processor, shape))
    return shape, Preprocessing(mean, std, resize=resize, interpolation=method)


def _normalisation(processor: Any, size: Size) -> tuple[Array, Array]:
    """Return the mean and std of pixels in 0..1 that give what the processor gives.

    Some processors shift or divide a second time, so the stated ones are tried on black and white.
    """
    mean, std = np.zeros(1), np.ones(1)
    if getattr(processor, "do_normalize", None):
        mean, std = np.atleast_1d(processor.image_mean, processor.image_std)
    if len(mean) == 1 and mean[0]:
        return mean, std  # It may take only grey images.
    images = [Image.new("RGB", size[::-1], colour) for colour in ("black", "white")]
    made = processor(images, return_tensors="pt")["pixel_values"].double().numpy()
    black, white = np.median(made, (-2, -1)).reshape(2, -1)
    if np.allclose([black * std + mean, white * std + mean], [[0], [1]], atol=1e-5):
        return mean, std
    return -black / (white - black), 1 / (white - black)


def fit(pixels: Array, spec: TensorSpec, steps: Preprocessing, stored: Processor) -> Array | None:
    """Return images [N, H, W, C] in 0..1 and of a size for `spec`, or None to apply `steps`."""
    if steps.crop or pixels.dtype != np.uint8 or geometry(spec)[0] != 3:
        return None
    if -1 in spec.shape and not spec.bounds:
        return None
    with _LOADING:
        if not stored.has_image_processor:
            return None
        processor = stored.image_processor
        native, own = describe(processor)
    heights, widths = allowed_sizes(spec)
    is_fixed = len(heights) == len(widths) == 1
    target = (nearest(native[0], heights), nearest(native[1], widths))
    if _is_convnext(processor) and min(target) in heights and min(target) in widths:
        target = (min(target), min(target))  # It makes only squares.
    ratio = max(target) / max(native)
    if not _are_own_steps(steps, own, ratio if is_fixed else 1):
        return None
    if _keeps_proportions(processor) and not is_fixed:
        return _within(processor, pixels, heights, widths)
    options = _options(processor, native, target, ratio)
    return None if options is None else _run(processor, pixels, **options)


def _sizes(processor: Any) -> dict[str, int]:
    return {key: value for key, value in dict(processor.size).items() if value}


def _crops(processor: Any) -> bool:
    return bool(getattr(processor, "do_center_crop", None))


def _is_convnext(processor: Any) -> bool:
    return bool(getattr(processor, "crop_pct", None)) and not _crops(processor)


def _keeps_proportions(processor: Any) -> bool:
    is_cut = _crops(processor) or _is_convnext(processor)
    return "shortest_edge" in _sizes(processor) and not is_cut


def _are_own_steps(steps: Preprocessing, own: Preprocessing, ratio: float) -> bool:
    """`convert trace` scales the resize with the input's size, by `ratio`."""
    scaled = tuple(round(side * ratio) for side in own.resize) if own.resize else None
    return (steps.resize, steps.interpolation) == (scaled, own.interpolation)


def _options(processor: Any, native: Size, target: Size, ratio: float) -> dict[str, Any] | None:
    """Return the options with which a processor gives `target`, or None if it cannot."""
    height, width = target
    exactly = {"height": height, "width": width}
    if _crops(processor):
        size = {key: round(side * ratio) for key, side in _sizes(processor).items()}
        return {"size": size, "crop_size": exactly}
    if _is_convnext(processor):
        crops_alike = (height < _CONVNEXT_CROP_LIMIT) == (native[0] < _CONVNEXT_CROP_LIMIT)
        return {"size": {"shortest_edge": height}} if height == width and crops_alike else None
    if target == native and not _keeps_proportions(processor):
        is_padded = getattr(processor, "do_pad", None) and getattr(processor, "pad_size", None)
        if "height" in _sizes(processor) or is_padded:
            return {}
    return {"size": exactly, "do_pad": False}


def _within(processor: Any, pixels: Array, heights: range, widths: range) -> Array:
    """Keep the image's proportions, as far as the allowed sizes let it."""
    size = _sizes(processor)
    longest = max(heights[-1], widths[-1])
    size["shortest_edge"] = min(size["shortest_edge"], heights[-1], widths[-1])
    size["longest_edge"] = min(size.get("longest_edge", longest), longest)
    height, width = pixels.shape[1:3]
    scale = min(
        size["shortest_edge"] / min(height, width), heights[-1] / height, widths[-1] / width
    )
    if min(height, width) * scale >= 1:  # The processor fails on a side of no pixels.
        resized = _run(processor, pixels, size=size, do_pad=False)
        if resized.shape[1] in heights and resized.shape[2] in widths:
            return resized
    exactly = {
        "height": nearest(height * scale, heights),
        "width": nearest(width * scale, widths),
    }
    return _run(processor, pixels, size=exactly, do_pad=False)


def _run(processor: Any, pixels: Array, **options: Any) -> Array:
    """Undo the normalisation afterwards, since the user or the model file may have its own."""
    size = options.get("size", {})
    short, long = sorted(pixels.shape[1:3])
    if "longest_edge" not in size and size.get("shortest_edge", 0) ** 2 * long / short > MAX_PIXELS:
        raise InputError(f"Resized, it would have more than {MAX_PIXELS:,} pixels.")
    images = [Image.fromarray(p[..., 0] if p.shape[2] == 1 else p).convert("RGB") for p in pixels]
    try:
        made = processor(images, return_tensors="pt", **options)
    except Exception as error:  # Each processor has its own rules, and its own types of error.
        message = f"The model's image processor refuses it: {first_line(error)}"
        raise InputError(message, "Pass --crop or --resize to prepare images without it.") from None
    own = describe(processor)[1]
    values = made["pixel_values"].numpy().transpose(0, 2, 3, 1)
    return np.asarray(values * np.array(own.std) + np.array(own.mean))
