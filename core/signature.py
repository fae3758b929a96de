"""A model's signature: the names, types and shapes of its inputs and outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from triton_parity.core.errors import InputError

Array = NDArray[Any]
Arrays = Mapping[str, Array]

NUMPY_TYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype("?"),
    **{f"UINT{8 * size}": np.dtype(f"u{size}") for size in (1, 2, 4, 8)},
    **{f"INT{8 * size}": np.dtype(f"i{size}") for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    "BYTES": np.dtype(object),
}
# The sizes assumed for a variable dimension whose bounds are unknown.
_DEFAULT_BOUNDS = (32, 64)


def triton_type(dtype: np.dtype[Any]) -> str:
    if dtype.kind in "SU":
        return "BYTES"
    for name, known in NUMPY_TYPES.items():
        if known == dtype:
            return name
    raise InputError(f"Triton has no data type for {dtype}.")


def fits(shape: Sequence[int], pattern: Sequence[int]) -> bool:
    """Return whether `shape` matches `pattern`, in which -1 stands for any size."""
    pairs = zip(shape, pattern, strict=False)
    return len(shape) == len(pattern) and all(expected in (-1, size) for size, expected in pairs)


def fill(pattern: Sequence[int], sizes: Sequence[int]) -> tuple[int, ...]:
    """Return `pattern` with each -1 replaced by the next of `sizes`."""
    remaining = iter(sizes)
    return tuple(next(remaining) if size == -1 else size for size in pattern)


def reshape_sizes(
    shape: Sequence[int], pattern: Sequence[int], target: Sequence[int]
) -> tuple[int, ...]:
    """Move the variable sizes of `shape` from `pattern` to `target`, as Triton's reshape does."""
    return fill(target, [size for size, dim in zip(shape, pattern, strict=True) if dim == -1])


@dataclass(frozen=True)
class TensorSpec:
    """The name, type and shape of one sample of an input or an output.

    Attributes:
        name: The tensor's name in the config and in requests.
        dtype: Triton's name for the data type, such as `FP32`.
        shape: The shape without the batch dimension, with -1 where the size varies.
        bounds: The smallest and largest size for each -1. Empty if they are unknown.
        values: The inclusive range that random inputs are drawn from, if there is one.
        batch_axis: False if an unbatched model has no batch dimension here, not even a leading 1.
        steps: For each of `bounds`, the distance between allowed sizes. Empty means 1 for all.
    """

    name: str
    dtype: str
    shape: tuple[int, ...]
    bounds: tuple[tuple[int, int], ...] = ()
    values: tuple[int, int] | None = None
    batch_axis: bool = True
    steps: tuple[int, ...] = ()

    @property
    def is_float(self) -> bool:
        """Whether the data type is a floating-point one."""
        return self.dtype.startswith(("FP", "BF"))

    @property
    def numpy_type(self) -> np.dtype[Any]:
        """The numpy data type. Raises InputError if numpy has none, as for BF16."""
        if self.dtype not in NUMPY_TYPES:
            raise InputError(f"'{self.name}' has the data type {self.dtype}, which numpy lacks.")
        return NUMPY_TYPES[self.dtype]

    @property
    def sizes(self) -> tuple[range, ...]:
        """The allowed sizes of each dimension, assuming 32 to 64 where bounds are unknown."""
        bounds, steps = iter(self.bounds), iter(self.steps)
        sizes = []
        for size in self.shape:
            if size == -1:
                low, high = next(bounds, _DEFAULT_BOUNDS)
                sizes.append(range(low, high + 1, next(steps, 1)))
            else:
                sizes.append(range(size, size + 1))
        return tuple(sizes)

    @property
    def ranges(self) -> tuple[tuple[int, int], ...]:
        """The smallest and largest size of each dimension."""
        return tuple((allowed[0], allowed[-1]) for allowed in self.sizes)

    def admits(self, shape: Sequence[int]) -> bool:
        """Return whether one sample's `shape` fits this tensor, within any known bounds."""
        if not fits(shape, self.shape):
            return False
        pairs = zip(shape, self.sizes, strict=True)
        return not self.bounds or all(size in allowed for size, allowed in pairs)

    def __str__(self) -> str:
        words = []
        for size, allowed in zip(self.shape, self.sizes, strict=True):
            if size != -1 or not self.bounds:
                words.append(str(size))
            elif allowed.step == 1:
                words.append(f"{allowed[0]}..{allowed[-1]}")
            else:
                words.append(f"{allowed[0]}..{allowed[-1]}/{allowed.step}")
        return f"{self.name} {self.dtype} [{', '.join(words)}]"

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "TensorSpec":
        """Build from decoded JSON. Unknown keys are ignored, and missing ones get defaults."""
        return msgspec.convert(fields, cls)


@dataclass(frozen=True)
class Signature:
    """What a model takes and returns.

    Attributes:
        inputs: The input tensors, in order.
        outputs: The output tensors, in order.
        max_batch_size: The most samples in a request. 0 means unbatched: one sample per request.
    """

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    max_batch_size: int = 0

    @property
    def batch_limit(self) -> int:
        """The most samples that one call can take."""
        return max(self.max_batch_size, 1)

    def __str__(self) -> str:
        return " -> ".join(", ".join(map(str, side)) for side in (self.inputs, self.outputs))

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Signature":
        """Build from decoded JSON. Unknown keys are ignored, and missing ones get defaults."""
        return msgspec.convert(fields, cls)
