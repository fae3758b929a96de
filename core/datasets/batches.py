"""Batches of named samples, and streams of them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import repeat

import numpy as np

from triton_parity.core.datasets.preprocessing import Preprocessing
from triton_parity.core.signature import Array, Arrays, Signature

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
class DataSpec:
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
