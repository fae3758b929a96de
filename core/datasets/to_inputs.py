"""Fitting arrays, as people keep them, to a model's inputs."""

import logging
from collections.abc import Collection

import numpy as np

from triton_parity.core.datasets import preprocessing
from triton_parity.core.datasets.batches import DataSpec
from triton_parity.core.datasets.preprocessing import Preprocessing
from triton_parity.core.errors import InputError, listing
from triton_parity.core.signature import Array, Arrays, TensorSpec, fits

log = logging.getLogger(__name__)

LABEL_KEYS = ("labels", "label", "y", "y_test", "targets", "target", "test_labels", "arr_1")
CLASS_KEYS = ("classes", "class_names", "label_names")
_INPUT_KEYS = ("images", "image", "x", "x_test", "test_images", "data", "inputs", "pixel_values")


def choose_keys(keys: Collection[str], wanted: DataSpec, where: object) -> dict[str, str]:
    """For each input of the model, the name of the array that feeds it."""
    names = [spec.name for spec in wanted.signature.inputs]
    if all(name in keys for name in names):
        return {name: name for name in names}
    rest = [key for key in keys if key.lower() not in (*LABEL_KEYS, *CLASS_KEYS)]
    usual = [key for word in _INPUT_KEYS for key in rest if key.lower() == word]
    if len(names) == 1 and (usual or len(rest) == 1):
        return {names[0]: (usual or rest)[0]}
    raise InputError(
        f"{where} holds {listing(keys) or 'nothing'}, and the model takes {listing(names)}.",
        "Name each array after the input that it feeds.",
    )


def label_key(keys: Collection[str], used: Collection[str]) -> str | None:
    found = (key for word in LABEL_KEYS for key in keys if key.lower() == word and key not in used)
    return next(found, None)


def is_one_sample(shape: tuple[int, ...], spec: TensorSpec) -> bool:
    """Whether an array of this shape lacks the dimension that counts samples."""
    if len(shape) == len(spec.shape) == 3 and not fits(shape, spec.shape):
        # Either one colour image in the other layout, or a stack of grey ones.
        return preprocessing.layout(shape) is not None and not fits(shape[1:], spec.shape[1:])
    return len(shape) == len(spec.shape)


def prepare_pixels(pixels: Array, spec: TensorSpec, steps: Preprocessing, where: object) -> Array:
    """Preprocess [N, H, W, C] pixels for an input, naming `where` in any error."""
    try:
        with np.errstate(over="ignore"):
            array = preprocessing.prepare(pixels, spec, steps)
    except InputError as error:
        raise InputError(f"{where}: {error.message}", error.hint) from None
    if not np.isfinite(array).all():
        raise InputError(
            f"{where}: once normalised, the pixels overflow the model's input {spec}.",
            "Check --mean and --std.",
        )
    return array


class Conformer:
    """Makes model inputs of arrays. What floats mean is settled once, by the first batch."""

    def __init__(self, wanted: DataSpec, where: object) -> None:
        self._wanted, self._where = wanted, where
        self._white: dict[str, float | None] = {}

    def __call__(self, arrays: Arrays) -> dict[str, Array]:
        return {
            spec.name: self._one(arrays[spec.name], spec) for spec in self._wanted.signature.inputs
        }

    def _one(self, array: Array, spec: TensorSpec) -> Array:
        found = array.shape[1:]
        pixels = None if self._wanted.preprocessed else self._as_pixels(array, spec)
        if pixels is not None:
            array = prepare_pixels(pixels, spec, self._wanted.preprocessing, self._where)
        elif len(found) == 3 and not fits(found, spec.shape):
            order = preprocessing.layout(spec.shape)
            array = np.moveaxis(array, *((3, 1) if order == "CHW" else (1, 3)))
        elif fits((1, *found), spec.shape):
            array = array[:, None]
        elif found[:1] == (1,) and fits(found[1:], spec.shape):
            array = array[:, 0]
        if not spec.admits(array.shape[1:]):
            raise InputError(
                f"{self._where}: a sample has the shape {list(found)}, and the model takes {spec}.",
                "Give data of that shape, or convert the model with another --input-shape.",
            )
        return self._cast(array, spec)

    def _as_pixels(self, array: Array, spec: TensorSpec) -> Array | None:
        """[N, H, W, C] pixels, or None if these are not pixels."""
        steps, order = self._wanted.preprocessing, preprocessing.layout(spec.shape)
        if order is None or (order == "HW" and steps.mean is None):
            return None
        if not (spec.dtype == "UINT8" or spec.is_float):
            return None
        if array.ndim == 3:
            array = array[..., None]
        elif array.ndim != 4 or not array.size:
            return None
        elif array.shape[1] in (1, 3) and (array.shape[3] not in (1, 3) or order == "CHW"):
            array = np.moveaxis(array, 1, 3)
        if array.shape[3] not in (1, 3, 4):
            return None
        if array.dtype == np.uint8:
            return array
        if spec.name not in self._white:
            self._white[spec.name] = self._white_level(array, spec)
        white = self._white[spec.name]
        if white is not None and not np.isfinite(array).all():
            raise InputError(
                f"{self._where}: the data are pixels, and some are NaN or infinite.",
                "Remove those samples, or fill in their missing values.",
            )
        if white is not None and not 0 <= array.min() <= array.max() <= white:
            raise InputError(
                f"{self._where}: the first samples look like pixels in 0..{white:g}; later ones "
                "do not.",
                "Store pixels as uint8, or pass --preprocessed if these are model inputs.",
            )
        return None if white is None else array.astype(np.float32) / np.float32(white)

    def _white_level(self, array: Array, spec: TensorSpec) -> float | None:
        """Normalised images have negative values; pixels lie in 0..1 or in 0..255."""
        if array.dtype.kind not in "fiu":
            return None
        array = array[np.isfinite(array)]
        if not array.size or not 0 <= array.min() <= array.max() <= 255:
            return None
        if spec.dtype != "UINT8" and self._wanted.preprocessing.mean is None:
            return None
        white = 1.0 if array.max() <= 1 and array.dtype.kind == "f" else 255.0
        if white == 255 and array.max() < 16 and array.dtype.kind == "f":
            return None
        log.info(
            "%s: values in 0..%g are taken as pixels and normalised. "
            "Pass --preprocessed to send them as they are.",
            *(self._where, white),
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
                raise InputError(
                    f"{self._where}: it has NaN or infinity, and the model's input is {spec}.",
                    "Remove those samples, or fill in their missing values.",
                )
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
