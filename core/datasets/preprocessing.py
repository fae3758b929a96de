"""From pixels to a model's input, with the arithmetic of torchvision's transforms."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image

from triton_parity.core.errors import InputError, suggest
from triton_parity.core.signature import Array, TensorSpec

INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "box", "hamming", "lanczos")
MAX_PIXELS = 80_000_000


@dataclass(frozen=True)
class Preprocessing:
    """Resize, crop the centre, divide by 255, subtract `mean`, divide by `std`.

    `resize` is the shorter side, or height and width. `crop` is a side, or height and width.
    Without `crop`, a resized image is cropped to the model's size; with neither, an image is
    stretched to it. A field left at None is taken from the model, where the model has it.
    """

    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    resize: tuple[int, ...] | None = None
    crop: tuple[int, ...] | None = None
    interpolation: str | None = None

    def __post_init__(self) -> None:
        if (self.mean is None) != (self.std is None):
            raise InputError("--mean and --std go together.", "Give both, or '--mean none'.")
        if self.std is not None and min(self.std) <= 0:
            raise InputError(f"--std must be above 0, not {min(self.std)}.")
        if self.mean is not None and max(self.mean) > 2:
            raise InputError(
                f"--mean is {max(self.mean):g}, but it applies to pixels scaled to 0..1.",
                "Divide --mean and --std by 255.",
            )
        for name, sizes in (("resize", self.resize), ("crop", self.crop)):
            if sizes is not None and (len(sizes) > 2 or max(sizes) ** 2 > MAX_PIXELS):
                raise InputError(f"--{name} takes a side, or height and width, not {sizes}.")
        if self.interpolation not in (None, *INTERPOLATIONS):
            hint = suggest(str(self.interpolation), INTERPOLATIONS)
            raise InputError(f"There is no interpolation '{self.interpolation}'.", hint)

    def over(self, stored: "Preprocessing | None") -> "Preprocessing":
        """`stored`, with the fields that are set here taking their place."""
        given = {name: value for name, value in vars(self).items() if value is not None}
        return replace(stored or Preprocessing(), **given)

    def crop_for(self, height: int, width: int) -> tuple[int, ...] | None:
        """The crop for a model of this size, in which -1 stands for any."""
        return self.crop or ((height, width) if self.resize and min(height, width) > 0 else None)

    def check(self, channels: int) -> None:
        for name, values in (("mean", self.mean), ("std", self.std)):
            if values is not None and len(values) not in (1, channels):
                raise InputError(
                    f"--{name} has {len(values)} values, and the input has {channels} channels.",
                    "Give one value, or one for each channel.",
                )

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Preprocessing":
        values: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in fields.items()
        }
        return cls(**values)


def layout(shape: tuple[int, ...]) -> str | None:
    """CHW, HWC or HW, if one sample of this shape can be an image."""
    if len(shape) == 3 and shape[0] in (1, 3):
        return "CHW"
    if len(shape) == 3 and shape[2] in (1, 3):
        return "HWC"
    return "HW" if len(shape) == 2 else None


def geometry(spec: TensorSpec) -> tuple[int, int, int]:
    """Channels, height and width of an image input."""
    order = layout(spec.shape)
    if order is None or not (spec.dtype == "UINT8" or spec.is_float):
        raise InputError(
            f"The data are images, but the model's input is {spec}.",
            "Give --data an .npz file with one array for each input.",
        )
    sizes = dict(zip(order, spec.shape, strict=True))
    return sizes.get("C", 1), sizes["H"], sizes["W"]


def _fit(image: Image.Image, spec: TensorSpec, steps: Preprocessing) -> Array:
    channels, height, width = geometry(spec)
    image = image.convert("L" if channels == 1 else "RGB")
    method = Image.Resampling[(steps.interpolation or "bilinear").upper()]
    size, crop = steps.resize, steps.crop_for(height, width)
    if size and len(size) == 1:
        short, long = sorted(image.size)
        longer = int(size[0] * long / short)
        size = (longer, size[0]) if image.width <= image.height else (size[0], longer)
    if size:
        if size[0] * size[1] > MAX_PIXELS:
            raise InputError(f"Resized, it would have more than {MAX_PIXELS:,} pixels.")
        image = image.resize((size[1], size[0]), method)
    if crop:
        top, left = round((image.height - crop[0]) / 2), round((image.width - crop[-1]) / 2)
        image = image.crop((left, top, left + crop[-1], top + crop[0]))
    wanted = (width if width > 0 else image.width, height if height > 0 else image.height)
    if image.size != wanted:
        image = image.resize(wanted, method)
    return np.asarray(image).reshape(image.height, image.width, channels)


def prepare(pixels: Array, spec: TensorSpec, steps: Preprocessing) -> Array:
    """Turn pixels [N, H, W, C], uint8 or floats in 0..1, into a batch for `spec`."""
    channels, height, width = geometry(spec)
    right_size = height in (-1, pixels.shape[1]) and width in (-1, pixels.shape[2])
    if steps.resize or steps.crop or not right_size or pixels.shape[3] != channels:
        images = (Image.fromarray(p[..., 0] if p.shape[2] == 1 else p) for p in _bytes(pixels))
        pixels = np.stack([_fit(image, spec, steps) for image in images])
    order = layout(spec.shape)
    if order == "CHW":
        pixels = pixels.transpose(0, 3, 1, 2)
    if spec.dtype == "UINT8":
        values = np.ascontiguousarray(_bytes(pixels))
    elif steps.mean is None or steps.std is None:
        raise InputError(
            "The data are pixels, and nothing says how this model wants them normalised.",
            "Pass --mean a,b,c --std a,b,c, or '--mean none' for plain values in 0..1. "
            "`convert trace` stores them.",
        )
    else:
        steps.check(channels)
        values = pixels.astype(np.float32, order="C")
        column = (-1, 1, 1) if order == "CHW" else (-1,)
        if pixels.dtype == np.uint8:
            values /= np.float32(255)
        values -= np.array(steps.mean, np.float32).reshape(column)
        values /= np.array(steps.std, np.float32).reshape(column)
    return (values[..., 0] if order == "HW" else values).astype(spec.numpy_type, copy=False)


def _bytes(pixels: Array) -> Array:
    if pixels.dtype == np.uint8:
        return pixels
    return np.asarray(np.rint(pixels * 255).clip(0, 255), np.uint8)


def restore(sample: Array, steps: Preprocessing | None) -> Image.Image | None:
    """The picture that an input sample shows, if it is one."""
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
    return Image.fromarray(_bytes(pixels[..., 0] if pixels.shape[2] == 1 else pixels))
