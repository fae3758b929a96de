"""Converting stored arrays to a model's inputs: their names, layout, scale and data type."""

import logging
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from triton_parity.core import tasks
from triton_parity.core.datasets import image_processor, non_finite, preprocessing
from triton_parity.core.datasets.batches import DataSpec
from triton_parity.core.errors import InputError, listing
from triton_parity.core.signature import Array, Arrays, TensorSpec, fits

log = logging.getLogger(__name__)

LABEL_KEYS = ("labels", "label", "y", "y_test", "targets", "target", "test_labels", "arr_1")
CLASS_KEYS = ("classes", "class_names", "label_names")
_INPUT_KEYS = ("images", "image", "x", "x_test", "test_images", "data", "inputs", "pixel_values")
# Floats that all lie below this are too dark to be pixels in 0..255.
_MIN_BRIGHTEST_PIXEL = 16


def choose_keys(keys: Collection[str], data_spec: DataSpec, where: object) -> dict[str, str]:
    """Return the key of the array that feeds each model input, by input name."""
    names = [spec.name for spec in data_spec.signature.inputs]
    if all(name in keys for name in names):
        return {name: name for name in names}
    rest = [key for key in keys if key.lower() not in (*LABEL_KEYS, *CLASS_KEYS)]
    usual = [key for word in _INPUT_KEYS for key in rest if key.lower() == word]
    if len(names) == 1 and (usual or len(rest) == 1):
        return {names[0]: (usual or rest)[0]}
    message = f"{where} holds {listing(keys) or 'nothing'}, and the model takes {listing(names)}."
    raise InputError(message, "Name each array after the input that it feeds.")


def label_key(keys: Collection[str], used: Collection[str]) -> str | None:
    unused = [key for key in keys if key not in used]
    return next((key for word in LABEL_KEYS for key in unused if key.lower() == word), None)


def is_one_sample(shape: tuple[int, ...], spec: TensorSpec) -> bool:
    """Return whether an array of this shape lacks the dimension that counts samples."""
    if len(shape) == len(spec.shape) == 3 and not fits(shape, spec.shape):
        # Either one colour image in the other layout, or a stack of grey ones.
        return preprocessing.layout(shape) is not None and not fits(shape[1:], spec.shape[1:])
    return len(shape) == len(spec.shape)


def _prepare_pixels(pixels: Array, spec: TensorSpec, data_spec: DataSpec, where: object) -> Array:
    steps, stored = data_spec.preprocessing, data_spec.processor
    try:
        if stored and (fitted := image_processor.fit(pixels, spec, steps, stored)) is not None:
            pixels, steps = fitted, replace(steps, resize=None)
        elif data_spec.task == tasks.OBJECT_DETECTION and spec.bounds:
            size = preprocessing.size_within(pixels.shape[1], pixels.shape[2], spec)
            if not (steps.resize or steps.crop or size == pixels.shape[1:3]):
                steps = replace(steps, resize=size)
        with np.errstate(over="ignore"):
            array = preprocessing.prepare(pixels, spec, steps)
    except InputError as error:
        raise InputError(f"{where}: {error.message}", error.hint) from None
    if not np.isfinite(array).all():
        message = f"{where}: once normalised, the pixels overflow the model's input {spec}."
        raise InputError(message, "Check --mean and --std.")
    return array


def prepare_image(pixels: Array, data_spec: DataSpec, where: object) -> dict[str, Array]:
    """Return one image, [H, W, C], as a batch of one for the model's only input."""
    spec = data_spec.signature.inputs[0]
    array = _prepare_pixels(pixels[None], spec, data_spec, where)
    converter = InputConverter(DataSpec(data_spec.signature, preprocessed=True), where)
    return converter({spec.name: array})


def _channels_last(array: Array, spec: TensorSpec) -> Array | None:
    """Return the array as [N, H, W, C], or None if its shape is not that of images."""
    if array.ndim == 3:
        return array[..., None]
    if array.ndim != 4 or not array.size:
        return None
    # If either axis could be the channels, assume the model's own layout.
    model_is_chw = preprocessing.layout(spec.shape) == "CHW"
    if array.shape[1] in (1, 3) and (array.shape[3] not in (1, 3) or model_is_chw):
        array = np.moveaxis(array, 1, 3)
    return array if array.shape[3] in (1, 3, 4) else None


class InputConverter:
    """Converts arrays to model inputs. The first batch decides whether floats are pixels."""

    def __init__(self, data_spec: DataSpec, where: object) -> None:
        self._data_spec, self._where = data_spec, where
        self._white_levels: dict[str, float | None] = {}

    def __call__(self, arrays: Arrays) -> dict[str, Array]:
        specs = self._data_spec.signature.inputs
        return {spec.name: self._convert(arrays[spec.name], spec) for spec in specs}

    def _convert(self, array: Array, spec: TensorSpec) -> Array:
        sample_shape = array.shape[1:]
        pixels = None if self._data_spec.preprocessed else self._as_pixels(array, spec)
        if pixels is not None:
            array = _prepare_pixels(pixels, spec, self._data_spec, self._where)
        elif len(sample_shape) == 3 and not fits(sample_shape, spec.shape):
            model_is_chw = preprocessing.layout(spec.shape) == "CHW"
            array = np.moveaxis(array, 3, 1) if model_is_chw else np.moveaxis(array, 1, 3)
        elif fits((1, *sample_shape), spec.shape):
            array = array[:, None]
        elif sample_shape[:1] == (1,) and fits(sample_shape[1:], spec.shape):
            array = array[:, 0]
        if not spec.admits(array.shape[1:]):
            raise InputError(
                f"{self._where}: a sample has the shape {list(sample_shape)}, "
                f"and the model takes {spec}.",
                "Give data of that shape, or convert the model with another --input-shape.",
            )
        return self._cast(array, spec)

    def _as_pixels(self, array: Array, spec: TensorSpec) -> Array | None:
        """Return [N, H, W, C] pixels, uint8 or in 0..1, or None if the array is not pixels."""
        order = preprocessing.layout(spec.shape)
        if order is None or spec.dtype not in preprocessing.PIXEL_TYPES:
            return None
        if order == "HW" and self._data_spec.preprocessing.mean is None:
            return None
        pixels = _channels_last(array, spec)
        if pixels is None or pixels.dtype == np.uint8:
            return pixels
        if spec.name not in self._white_levels:
            self._white_levels[spec.name] = self._white_level(pixels, spec)
        white = self._white_levels[spec.name]
        if white is None:
            return None
        if not np.isfinite(pixels).all():
            message = f"{self._where}: the data are pixels, and some are NaN or infinite."
            raise InputError(message, non_finite.HINT)
        if not 0 <= pixels.min() <= pixels.max() <= white:
            raise InputError(
                f"{self._where}: the first samples look like pixels in 0..{white:g}; later ones "
                "do not.",
                "Store pixels as uint8, or pass --preprocessed if these are model inputs.",
            )
        return pixels.astype(np.float32) / np.float32(white)

    def _white_level(self, array: Array, spec: TensorSpec) -> float | None:
        """Return 1 or 255 if the values look like pixels up to that level, or else None."""
        if array.dtype.kind not in "fiu":
            return None
        array = array[np.isfinite(array)]
        if not array.size or not 0 <= array.min() <= array.max() <= 255:
            return None
        if spec.dtype != "UINT8" and self._data_spec.preprocessing.mean is None:
            return None
        white = 1.0 if array.max() <= 1 and array.dtype.kind == "f" else 255.0
        if white == 255 and array.max() < _MIN_BRIGHTEST_PIXEL and array.dtype.kind == "f":
            return None
        log.info(
            "%s: values in 0..%g are taken as pixels and normalised. "
            "Pass --preprocessed to send them as they are.",
            self._where,
            white,
        )
        return white

    def _cast(self, array: Array, spec: TensorSpec) -> Array:
        dtype = spec.numpy_type
        if dtype.kind == "O" and array.dtype.kind in "OSU":
            items = [item if isinstance(item, bytes) else str(item).encode() for item in array.flat]
            return np.array(items, dtype).reshape(array.shape)
        if array.dtype.kind in "fiub" and dtype.kind != "O":
            with np.errstate(all="ignore"):
                cast = np.ascontiguousarray(array, dtype)
            if dtype.kind == "f":
                self._refuse_overflow(array, cast, spec)
                return cast
            if array.dtype.kind == "f" and not np.isfinite(array).all():
                message = f"{self._where}: it has NaN or infinity, and the model's input is {spec}."
                raise InputError(message, non_finite.HINT)
            if np.array_equal(cast, array):
                return cast
        raise InputError(
            f"{self._where}: its {array.dtype} values do not fit the model's input {spec}."
        )

    def _refuse_overflow(self, array: Array, cast: Array, spec: TensorSpec) -> None:
        if np.can_cast(array.dtype, cast.dtype):
            return
        overflowed = array[np.isinf(cast) & np.isfinite(array)]
        if overflowed.size:
            raise InputError(
                f"{self._where}: the value {overflowed[0]:g} overflows the model's input {spec}, "
                f"whose largest is {np.finfo(cast.dtype).max:g}.",
                "Scale the data as the model expects, or remove those samples.",
            )
