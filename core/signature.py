"""Named, typed, shaped inputs and outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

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


def triton_type(dtype: np.dtype[Any]) -> str:
    if dtype.kind in "SU":
        return "BYTES"
    for name, known in NUMPY_TYPES.items():
        if known == dtype:
            return name
    raise InputError(f"Triton has no data type for {dtype}.")


def fits(shape: Sequence[int], pattern: Sequence[int]) -> bool:
    """Whether `shape` matches `pattern`, in which -1 stands for any size."""
    return len(shape) == len(pattern) and all(
        wanted in (-1, size) for size, wanted in zip(shape, pattern, strict=True)
    )


def fill(pattern: Sequence[int], sizes: Sequence[int]) -> tuple[int, ...]:
    """`pattern` with each -1 replaced by the next of `sizes`."""
    remaining = iter(sizes)
    return tuple(next(remaining) if size == -1 else size for size in pattern)


def carry(shape: Sequence[int], pattern: Sequence[int], other: Sequence[int]) -> tuple[int, ...]:
    """Move the variable sizes of `shape` from `pattern` to `other`, as Triton's reshape does."""
    return fill(other, [size for size, dim in zip(shape, pattern, strict=True) if dim == -1])


@dataclass(frozen=True)
class TensorSpec:
    """One sample's worth of an input or an output.

    `dtype` is Triton's name (`FP32`). `shape` has no batch dimension, and -1 where the size
    varies; `bounds` holds the least and greatest size for each -1, where they are known. `values`
    is the inclusive range that generated samples are drawn from. `batch_axis` is false for a
    tensor of an unbatched model that has no leading 1 inside the model either. `steps` has,
    for each of the bounds, the distance between the sizes that are allowed; empty means 1 for all.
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
        return self.dtype.startswith(("FP", "BF"))

    @property
    def numpy_type(self) -> np.dtype[Any]:
        if self.dtype not in NUMPY_TYPES:
            raise InputError(f"'{self.name}' has the data type {self.dtype}, which numpy lacks.")
        return NUMPY_TYPES[self.dtype]

    @property
    def sizes(self) -> tuple[range, ...]:
        """The sizes that each dimension can have. Unknown bounds get a modest range."""
        bounds, steps = iter(self.bounds), iter(self.steps)
        found = []
        for size in self.shape:
            if size == -1:
                low, high = next(bounds, (32, 64))
                found.append(range(low, high + 1, next(steps, 1)))
            else:
                found.append(range(size, size + 1))
        return tuple(found)

    @property
    def ranges(self) -> tuple[tuple[int, int], ...]:
        """The least and greatest size of every dimension."""
        return tuple((allowed[0], allowed[-1]) for allowed in self.sizes)

    def admits(self, shape: Sequence[int]) -> bool:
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
        values = fields["values"]
        return cls(
            fields["name"],
            fields["dtype"],
            tuple(fields["shape"]),
            tuple((low, high) for low, high in fields["bounds"]),
            (values[0], values[1]) if values else None,
            fields["batch_axis"],
            tuple(fields.get("steps", ())),
        )


@dataclass(frozen=True)
class Signature:
    """A model's tensors, and Triton's `max_batch_size`: 0 means one sample a request."""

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
        return cls(
            tuple(map(TensorSpec.from_json, fields["inputs"])),
            tuple(map(TensorSpec.from_json, fields["outputs"])),
            fields["max_batch_size"],
        )
