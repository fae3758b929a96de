"""Batches of named samples, and streams of them."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import repeat

import numpy as np

from triton_parity.core.datasets.preprocessing import Preprocessing
from triton_parity.core.signature import Array, Arrays, Signature, TensorSpec

NO_LABEL = -1
_CHUNK_BYTES = 8 << 20


@dataclass(frozen=True)
class Batch:
    """Arrays whose first dimension counts samples, with a name and a class index for each."""

    inputs: dict[str, Array]
    names: tuple[str, ...]
    labels: Array

    @classmethod
    def unlabelled(cls, inputs: dict[str, Array], names: Iterable[str]) -> "Batch":
        listed = tuple(names)
        return cls(inputs, listed, np.full(len(listed), NO_LABEL))

    def __len__(self) -> int:
        return len(self.names)

    @property
    def form(self) -> tuple[tuple[int, ...], ...]:
        """Batches of one form can be joined."""
        return tuple(array.shape[1:] for array in self.inputs.values())

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.inputs.values())

    def take(self, rows: Iterable[int]) -> "Batch":
        """A copy of these rows, which keeps nothing else of this batch alive."""
        at = list(rows)
        inputs = {name: array[at] for name, array in self.inputs.items()}
        return Batch(inputs, tuple(self.names[row] for row in at), self.labels[at])

    def cycled(self, size: int) -> "Batch":
        """`size` samples, starting over where this batch has fewer."""
        return self.take(row % len(self) for row in range(size))


def join_arrays(parts: Sequence[Arrays]) -> dict[str, Array]:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def join(batches: Sequence[Batch]) -> Batch:
    if len(batches) == 1:
        return batches[0]
    return Batch(
        join_arrays([batch.inputs for batch in batches]),
        tuple(name for batch in batches for name in batch.names),
        np.concatenate([batch.labels for batch in batches]),
    )


def rebatch(batches: Iterable[Batch], sizes: int | Iterator[int]) -> Iterator[Batch]:
    """The same samples in the same order, in batches of `sizes` wherever their shapes allow."""
    sizes = repeat(sizes) if isinstance(sizes, int) else sizes
    waiting: list[Batch] = []
    count, size = 0, next(sizes)
    for batch in batches:
        if waiting and waiting[0].form != batch.form:
            yield join(waiting)
            waiting, count, size = [], 0, next(sizes)
        start = 0
        while start < len(batch):
            stop = min(start + size - count, len(batch))
            waiting.append(batch if stop - start == len(batch) else batch.take(range(start, stop)))
            count += stop - start
            start = stop
            if count == size:
                yield join(waiting)
                waiting, count, size = [], 0, next(sizes)
    if waiting:
        yield join(waiting)


def chunk_rows(row_bytes: int) -> int:
    """How many samples to read at a time."""
    return max(1, min(256, _CHUNK_BYTES // max(row_bytes, 1)))


@dataclass(frozen=True)
class Wanted:
    """What the data must become: the model's inputs, its preprocessing and its classes."""

    signature: Signature
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    classes: tuple[str, ...] = ()
    limit: int | None = None
    preprocessed: bool = False
    labelled: bool = True

    @property
    def class_count(self) -> int | None:
        vectors = [spec.shape[0] for spec in self.signature.outputs if len(spec.shape) == 1]
        return len(self.classes) or (vectors[0] if vectors else None)


@dataclass(frozen=True)
class Dataset:
    """A stream of model-ready batches. `skipped` fills with unreadable files as it is read."""

    description: str
    size: int | None
    read: Callable[[], Iterator[Batch]]
    generated: bool = False
    skipped: list[str] = field(default_factory=list)

    def batches(self, sizes: int | Iterator[int]) -> Iterator[Batch]:
        return rebatch(self.read(), sizes)


def shapes_between(inputs: Sequence[TensorSpec], *fractions: float) -> dict[str, tuple[int, ...]]:
    """A shape for each input, this far between its bounds.

    An input's nth variable dimension takes the nth fraction, or the last. So tokens and their
    mask get one length, while height and width can differ.
    """
    shapes = {}
    for spec in inputs:
        sizes, variable = [], 0
        for allowed in spec.sizes:
            fraction = fractions[min(variable, len(fractions) - 1)]
            sizes.append(allowed[round((len(allowed) - 1) * fraction)])
            if len(allowed) > 1:
                variable += 1
        shapes[spec.name] = tuple(sizes)
    return shapes


def random_inputs(
    inputs: Sequence[TensorSpec], count: int, seed: int = 0, at: Sequence[float] = (0.25,)
) -> dict[str, Array]:
    rng = np.random.default_rng(seed)
    shapes = shapes_between(inputs, *at)
    return {spec.name: _draw(spec, (count, *shapes[spec.name]), rng) for spec in inputs}


def is_mask(spec: TensorSpec) -> bool:
    """Whether an input tells a sequence's real positions from its padding."""
    return "mask" in spec.name.lower() and len(spec.shape) == 1 and spec.values in (None, (0, 1))


def marks_padding(mask: TensorSpec) -> bool:
    """Whether a mask is true at the padding, as torch's `key_padding_mask` is."""
    return mask.dtype == "BOOL" and "pad" in mask.name.lower()


def _draw(spec: TensorSpec, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    dtype = spec.numpy_type
    if dtype.kind == "O":
        words = [f"text {n}".encode() for n in rng.integers(1000, size=math.prod(shape))]
        return np.array(words, dtype).reshape(shape)
    if is_mask(spec):
        # Padded sequences: ones, then zeros. The first has no padding.
        lengths = rng.integers(1, shape[1] + 1, (shape[0], 1))
        lengths[0] = shape[1]
        real = np.arange(shape[1]) < lengths
        return np.asarray(~real if marks_padding(spec) else real, dtype)
    if dtype.kind == "f":
        return (rng.uniform(*spec.values, shape) if spec.values else rng.normal(size=shape)).astype(
            dtype
        )
    low, high = spec.values or ((0, 255) if spec.dtype == "UINT8" else (0, 1))
    return rng.integers(low, high, shape, endpoint=True).astype(dtype)


def generated(wanted: Wanted) -> Dataset:
    """Repeatable random inputs: fewer of them where a sample is large."""
    inputs = wanted.signature.inputs
    elements = sum(math.prod(shape) for shape in shapes_between(inputs, 0.5).values())
    size = wanted.limit or max(32, min(256, (1 << 21) // max(elements, 1)))

    def read() -> Iterator[Batch]:
        for step, start in enumerate(range(0, size, 16)):
            rows = range(start, min(start + 16, size))
            at = (0.25, 0.0, 1.0, 0.1, 0.5)[step % 5]
            arrays = random_inputs(inputs, len(rows), seed=100 + step, at=(at,))
            yield Batch.unlabelled(arrays, (f"random[{row}]" for row in rows))

    return Dataset("random inputs", size, read, generated=True)
