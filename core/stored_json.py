"""Validating JSON that this tool stored, against the types that it was written from."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import msgspec

from triton_parity.core.datasets.preprocessing import Preprocessing
from triton_parity.core.errors import InputError
from triton_parity.core.signature import NUMPY_TYPES, Signature, TensorSpec

T = TypeVar("T")

_DATA_TYPES = (*NUMPY_TYPES, "BF16")
# Triton keeps a batch limit in 32 bits, and no dimension of a real tensor comes near that.
_MAX_INT32 = 2**31 - 1


class DamageError(ValueError):
    """A stored document holds a value that this tool would not have written."""


@contextmanager
def reading(where: object, hint: str) -> Iterator[None]:
    """Turn a DamageError raised in the block into an InputError that names the file."""
    try:
        yield
    except DamageError as error:
        raise InputError(f"{where} is damaged: {error}.", hint) from None


def convert(value: object, kind: type[T], field: str = "$") -> T:
    """Return decoded JSON as `kind`. Unknown keys are ignored, and missing ones get defaults.

    `field` is the JSON path of `value` in its document, for the message of a DamageError.
    """
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        # msgspec's paths start at `value`, and it gives none for an error at the top level.
        cause = str(error) if " - at `$" in str(error) else f"{error} - at `$`"
        raise DamageError(cause.replace("`$", f"`{field}")) from None
    except InputError as error:  # From a dataclass's own checks.
        raise DamageError(error.message.rstrip(".")) from None


def check_signature(signature: Signature) -> None:
    """Raise DamageError if the values have the right types but cannot describe a model."""
    if not 0 <= signature.max_batch_size <= _MAX_INT32:
        raise DamageError(f"max_batch_size is {signature.max_batch_size}")
    for side, specs in (("input", signature.inputs), ("output", signature.outputs)):
        if not specs:
            raise DamageError(f"the signature has no {side}")
        names = {spec.name for spec in specs}
        if "" in names or len(names) < len(specs):
            raise DamageError(f"an {side} of the signature has an empty or repeated name")
        for spec in specs:
            check_tensor(spec)


def check_tensor(spec: TensorSpec) -> None:
    if spec.dtype not in _DATA_TYPES:
        raise DamageError(f"'{spec.name}' has the unknown data type '{spec.dtype}'")
    if not all(-1 <= size <= _MAX_INT32 for size in spec.shape):
        raise DamageError(f"'{spec.name}' has the shape {list(spec.shape)}")
    one_for_each = len(spec.bounds) in (0, spec.shape.count(-1))
    if not one_for_each or not all(0 <= low <= high <= _MAX_INT32 for low, high in spec.bounds):
        raise DamageError(f"the bounds of '{spec.name}' do not fit its shape {list(spec.shape)}")
    if len(spec.steps) not in (0, len(spec.bounds)) or any(step < 1 for step in spec.steps):
        raise DamageError(f"the steps of '{spec.name}' do not fit its bounds")
    if spec.values and not -(2**63) <= spec.values[0] <= spec.values[1] < 2**64:
        raise DamageError(f"'{spec.name}' has the values {spec.values[0]}..{spec.values[1]}")


def check_preprocessing(preprocessing: Preprocessing | None) -> None:
    """Raise DamageError for a size or a number that no option would have accepted."""
    if preprocessing is None:
        return
    sizes = (preprocessing.resize or ()) + (preprocessing.crop or ())
    numbers = (preprocessing.mean or ()) + (preprocessing.std or ())
    if any(size < 1 for size in sizes):
        raise DamageError("the preprocessing has a size below 1")
    if not all(abs(number) < _MAX_INT32 for number in numbers):
        raise DamageError("the preprocessing has a mean or std that is out of range")
