"""Turning pixels into a model's input, with the same arithmetic as torchvision's transforms."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np
from PIL import Image

from triton_parity.core.errors import InputError, suggest
from triton_parity.core.signature import Array, TensorSpec

INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "box", "hamming", "lanczos")
MAX_PIXELS = 80_000_000
SAMPLE_RATES = range(1_000, 768_001)
PIXEL_TYPES = ("UINT8", "FP16", "FP32", "FP64")


@dataclass(frozen=True)
class Preprocessing:
    """How an image becomes a model's input: resize, crop the centre, divide by 255, normalise.

    A field left at None is taken from the model's stored preprocessing, if it has any. With neither
    `resize` nor `crop`, an image is stretched to the model's size. Invalid values raise InputError.

    Attributes:
        mean: What to subtract from pixels in 0..1: one value, or one for each channel.
        std: What to divide by afterwards, in the same form. Give both `mean` and `std`, or neither.
        resize: `(shorter side,)` or `(height, width)`.
        crop: `(side,)` or `(height, width)`. With only `resize`, the crop is the model's size.
        interpolation: nearest, bilinear (the default), bicubic, box, hamming or lanczos.
        sample_rate: For a model that takes a waveform instead, the rate to resample clips to.
    """

    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    resize: tuple[int, ...] | None = None
    crop: tuple[int, ...] | None = None
    interpolation: str | None = None
    sample_rate: int | None = None

    def __post_init__(self) -> None:
        if (self.mean is None) != (self.std is None):
            raise InputError("--mean and --std go together.", "Give both, or '--mean none'.")
        if self.std is not None and min(self.std) <= 0:
            raise InputError(f"--std must be above 0, not {min(self.std)}.")
        if self.mean is not None and max(self.mean) > 2:
            message = f"--mean is {max(self.mean):g}, but it applies to pixels scaled to 0..1."
            raise InputError(message, "Divide --mean and --std by 255.")
        for name, sizes in (("resize", self.resize), ("crop", self.crop)):
            if sizes is not None and (len(sizes) > 2 or max(sizes) ** 2 > MAX_PIXELS):
                raise InputError(f"--{name} takes a side, or height and width, not {sizes}.")
        if self.interpolation not in (None, *INTERPOLATIONS):
            hint = suggest(str(self.interpolation), INTERPOLATIONS)
            raise InputError(f"There is no interpolation '{self.interpolation}'.", hint)
        if self.sample_rate is not None and self.sample_rate not in SAMPLE_RATES:
            allowed = f"{SAMPLE_RATES[0]}..{SAMPLE_RATES[-1]}"
            message = f"--sample-rate lies in {allowed}, not {self.sample_rate}."
            raise InputError(message, "Give it in hertz, such as 16000.")

    def over(self, stored: "Preprocessing | None") -> "Preprocessing":
        """Return `stored`, overridden by the fields that are set here."""
        given = {name: value for name, value in vars(self).items() if value is not None}
        return replace(stored or Preprocessing(), **given)

    def crop_for(self, height: int, width: int) -> tuple[int, ...] | None:
        """Return the crop, if any, for a model input of this size. -1 stands for any size."""
        if self.crop:
            return self.crop
        return (height, width) if self.resize and min(height, width) > 0 else None

    def check(self, channels: int) -> None:
        """Raise InputError unless `mean` and `std` fit an image with this many channels."""
        for name, values in (("mean", self.mean), ("std", self.std)):
            if values is not None and len(values) not in (1, channels):
                raise InputError(
                    f"--{name} has {len(values)} values, and the input has {channels} channels.",
                    "Give one value, or one for each channel.",
                )

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Preprocessing":
        """Build from decoded JSON. Unknown keys are ignored, and missing ones get defaults."""
        return msgspec.convert(fields, cls)


def layout(shape: tuple[int, ...]) -> str | None:
    """Return "CHW", "HWC" or "HW" if one sample of this shape can be an image, or else None."""
    if len(shape) == 3 and shape[0] in (1, 3):
        return "CHW"
    if len(shape) == 3 and shape[2] in (1, 3):
        return "HWC"
    return "HW" if len(shape) == 2 else None


def geometry(spec: TensorSpec) -> tuple[int, int, int]:
    """Return the channels, height and width of an image input, or raise InputError."""
    order = layout(spec.shape)
    if order is None or spec.dtype not in PIXEL_TYPES:
        message = f"The data are images, but the model's input is {spec}."
        raise InputError(message, "Give --data an .npz file with one array for each input.")
    sizes = dict(zip(order, spec.shape, strict=True))
    return sizes.get("C", 1), sizes["H"], sizes["W"]


def allowed_sizes(spec: TensorSpec) -> tuple[range, range]:
    """Return the heights and the widths that an image input takes."""
    sizes = dict(zip(layout(spec.shape) or "", spec.sizes, strict=True))
    return sizes["H"], sizes["W"]


def nearest(size: float, allowed: range) -> int:
    return min(allowed, key=lambda each: abs(each - size))


def size_within(height: int, width: int, spec: TensorSpec) -> tuple[int, int]:
    """Return the allowed size that is nearest to an image's, scaled down until it fits."""
    heights, widths = allowed_sizes(spec)
    scale = min(1, heights[-1] / height, widths[-1] / width)
    return nearest(height * scale, heights), nearest(width * scale, widths)


def _resize_and_crop(image: Image.Image, spec: TensorSpec, steps: Preprocessing) -> Array:
    channels, height, width = geometry(spec)
    image = image.convert("L" if channels == 1 else "RGB")
    method = Image.Resampling[(steps.interpolation or "bilinear").upper()]
    size = steps.resize
    if size and len(size) == 1:  # The shorter side is given. Keep the aspect ratio.
        short, long = sorted(image.size)
        longer = int(size[0] * long / short)
        size = (longer, size[0]) if image.width <= image.height else (size[0], longer)
    if size:
        if size[0] * size[1] > MAX_PIXELS:
            raise InputError(f"Resized, it would have more than {MAX_PIXELS:,} pixels.")
        image = image.resize((size[1], size[0]), method)
    if crop := steps.crop_for(height, width):
        top, left = round((image.height - crop[0]) / 2), round((image.width - crop[-1]) / 2)
        image = image.crop((left, top, left + crop[-1], top + crop[0]))
    input_size = (width if width > 0 else image.width, height if height > 0 else image.height)
    if image.size != input_size:
        image = image.resize(input_size, method)
    return np.asarray(image).reshape(image.height, image.width, channels)


def prepare(pixels: Array, spec: TensorSpec, steps: Preprocessing) -> Array:
    """Turn pixels [N, H, W, C], uint8 or floats in 0..1, into a batch for `spec`."""
    channels, height, width = geometry(spec)
    right_size = height in (-1, pixels.shape[1]) and width in (-1, pixels.shape[2])
    if steps.resize or steps.crop or not right_size or pixels.shape[3] != channels:
        images = (Image.fromarray(p[..., 0] if p.shape[2] == 1 else p) for p in _as_uint8(pixels))
        pixels = np.stack([_resize_and_crop(image, spec, steps) for image in images])
    order = layout(spec.shape)
    if order == "CHW":
        pixels = pixels.transpose(0, 3, 1, 2)
    if spec.dtype == "UINT8":
        values = np.ascontiguousarray(_as_uint8(pixels))
    elif steps.mean is None or steps.std is None:
        raise InputError(
            "The data are pixels, and this model's normalisation is not known.",
            "Pass --mean a,b,c --std a,b,c, or '--mean none' for plain values in 0..1. "
            "`convert trace` stores them.",
        )
    else:
        steps.check(channels)
        values = pixels.astype(np.float32, order="C")
        channel_shape = (-1, 1, 1) if order == "CHW" else (-1,)
        if pixels.dtype == np.uint8:
            values /= np.float32(255)
        values -= np.array(steps.mean, np.float32).reshape(channel_shape)
        values /= np.array(steps.std, np.float32).reshape(channel_shape)
    return (values[..., 0] if order == "HW" else values).astype(spec.numpy_type, copy=False)


def _as_uint8(pixels: Array) -> Array:
    if pixels.dtype == np.uint8:
        return pixels
    return np.asarray(np.rint(pixels * 255).clip(0, 255), np.uint8)


def restore(sample: Array, steps: Preprocessing | None) -> Image.Image | None:
    """Undo the normalisation of an input sample. Return the image, or None if it is not one."""
    order = layout(sample.shape)
    if order not in ("CHW", "HWC") or not (sample.dtype.kind == "f" or sample.dtype == np.uint8):
        return None
    pixels = sample.transpose(1, 2, 0) if order == "CHW" else sample
    if pixels.dtype.kind == "f":
        pixels = np.nan_to_num(pixels)
        if steps and steps.mean and steps.std:
            pixels = pixels * np.array(steps.std) + np.array(steps.mean)
        else:
            pixels = (pixels - pixels.min()) / (np.ptp(pixels) or 1)
    return Image.fromarray(_as_uint8(pixels[..., 0] if pixels.shape[2] == 1 else pixels))
