"""Decoding one image file."""

from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from triton_parity.core import files, thread_warnings
from triton_parity.core.datasets.preprocessing import MAX_PIXELS
from triton_parity.core.errors import InputError, first_line
from triton_parity.core.signature import Array

FORMATS = ("PNG", "JPEG", "BMP", "TIFF", "WEBP", "GIF", "PPM")
# HEIC and AVIF are listed so that they are reported as unreadable, not skipped silently.
SUFFIXES = (
    ".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".ppm",
    ".pgm", ".heic", ".heif", ".avif",
)  # fmt: skip


class UnreadableImageError(InputError):
    """An image file is damaged, or in a format that is not read."""


def read_image(source: Path | IO[bytes]) -> Array:
    """Decode an image to uint8 RGB pixels, [H, W, 3], applying its EXIF rotation."""
    too_large = InputError(
        f"The image {source} has more than {MAX_PIXELS:,} pixels.", "Scale it down, or remove it."
    )
    try:
        if isinstance(source, Path):
            files.refuse_lfs_pointer(source, "image")
        with thread_warnings.ignored(), Image.open(source, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            return pixels_of(image, source)
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise too_large from None
    except Exception as error:  # Pillow's decoders raise a dozen types on damaged files.
        unknown = isinstance(error, UnidentifiedImageError)
        cause = f"it is none of {', '.join(FORMATS)}" if unknown else first_line(error)
        raise UnreadableImageError(f"Cannot read the image {source}: {cause}.") from None


def pixels_of(image: Image.Image, where: object = "in the data") -> Array:
    """Return upright uint8 RGB pixels. Alpha is dropped, as in torchvision's loaders."""
    image = ImageOps.exif_transpose(image) or image
    if image.mode.startswith("I") or image.mode == "F":
        # Pillow's own conversion clips such values at 255 instead of scaling them.
        values: Array = np.asarray(image, np.float32)
        if not np.isfinite(values).all():
            message = f"The image {where} has pixels that are NaN or infinite."
            raise InputError(message, "Fill them in, or remove the image.")
        if image.mode == "F":
            values = values * 255 if values.max() <= 1 else values
        elif image.mode != "I" or values.max() > 255:
            values = values / 257  # From 0..65535 to 0..255.
        image = Image.fromarray(np.rint(values).clip(0, 255).astype(np.uint8))
    elif image.mode == "P":
        image = image.convert("RGBA")
    return np.asarray(image.convert("RGB"))
