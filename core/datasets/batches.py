"""Batches of samples, data sets as streams of batches, and what a model needs of its data."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import repeat
from typing import Any

import numpy as np

from triton_parity.core.datasets.padding import Padding
from triton_parity.core.datasets.preprocessing import Preprocessing
from triton_parity.core.datasets.processor import Processor
from triton_parity.core.datasets.tables.remembered import Headings
from triton_parity.core.signature import Array, Arrays, Signature

log = logging.getLogger(__name__)

NO_LABEL = -1
_CHUNK_BYTES = 8 << 20
_MAX_CHUNK_ROWS = 256


@dataclass(frozen=True)
class Batch:
    """Arrays whose first dimension counts samples, with a name and a class index for each.

    A reader of samples that differ in length yields each alone, with a `padding`. Joining them
    pads them to the longest. Padding is never taken off, so rows still line up with their answers.
    """

    inputs: dict[str, Array]
    names: tuple[str, ...]
    labels: Array
    padding: Padding | None = None

    @classmethod
    def unlabelled(cls, inputs: dict[str, Array], names: Iterable[str]) -> "Batch":
        listed = tuple(names)
        return cls(inputs, listed, np.full(len(listed), NO_LABEL))

    def __len__(self) -> int:
        return len(self.names)

    @property
    def form(self) -> tuple[tuple[int, ...], ...]:
        """The shape of one sample of each input."""
        return tuple(array.shape[1:] for array in self.inputs.values())

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.inputs.values())

    def take(self, rows: Iterable[int]) -> "Batch":
        """Return a copy of these rows, which holds no reference to the rest of the batch."""
        indexes = list(rows)
        inputs = {name: array[indexes] for name, array in self.inputs.items()}
        names = tuple(self.names[row] for row in indexes)
        return Batch(inputs, names, self.labels[indexes], self.padding)

    def renamed(self, names: Mapping[str, str]) -> "Batch":
        """Return the samples for a model whose inputs have other names."""
        inputs = {own: self.inputs[name] for name, own in names.items()}
        return replace(self, inputs=inputs, padding=self.padding and self.padding.renamed(names))

    def can_join(self, other: "Batch") -> bool:
        can_pad = self.padding and self.padding.by_batch and self.padding == other.padding
        return bool(can_pad) or self.form == other.form

    def cycled(self, size: int) -> "Batch":
        """Return `size` samples, repeating this batch if it has fewer."""
        return self.take(row % len(self) for row in range(size))


def join_arrays(parts: Sequence[Arrays]) -> dict[str, Array]:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def join(batches: Sequence[Batch]) -> Batch:
    if len(batches) == 1:
        return batches[0]
    padding, parts = batches[0].padding, [batch.inputs for batch in batches]
    return Batch(
        join_arrays(padding.to_longest(parts) if padding else parts),
        tuple(name for batch in batches for name in batch.names),
        np.concatenate([batch.labels for batch in batches]),
        padding,
    )


def rebatch(batches: Iterable[Batch], sizes: int | Iterator[int]) -> Iterator[Batch]:
    """Regroup the samples, in order, into batches of `sizes`.

    A change of shape ends a batch, unless the samples can be padded.
    """
    sizes = repeat(sizes) if isinstance(sizes, int) else sizes
    waiting: list[Batch] = []
    count, size = 0, next(sizes)
    for batch in batches:
        if waiting and not waiting[0].can_join(batch):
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
    """Return how many samples to read from a file at a time."""
    return max(1, min(_MAX_CHUNK_ROWS, _CHUNK_BYTES // max(row_bytes, 1)))


@dataclass(frozen=True)
class DataSpec:
    """What a model needs of its data. `preprocessed` means that arrays are never pixels."""

    signature: Signature
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    classes: tuple[str, ...] = ()
    limit: int | None = None
    preprocessed: bool = False
    labelled: bool = True
    processor: Processor | None = None
    task: str | None = None
    columns: tuple[str, ...] = ()
    label_column: str | None = None
    tokenizer: Any = None  # One of transformers', to use in place of the processor's.

    def sample(self, inputs: Arrays, name: str, label: int, padding: Padding) -> Batch:
        """Return one sample of its own length as a batch, which can be joined with others.

        `inputs` lack the dimension that counts samples, and are padded only as far as the model's
        sizes demand. A model that takes one sample at a time gets no more padding than that.
        """
        stacked = {key: array[None] for key, array in inputs.items()}
        fitted = padding.to_fit(stacked, self.signature.inputs)
        if self.signature.batch_limit == 1:
            padding = replace(padding, by_batch=False)
        return Batch(fitted, (name,), np.array([label]), padding)

    @property
    def class_count(self) -> int | None:
        """The number of class names, or else the length of the first output that is a vector."""
        vectors = [spec.shape[0] for spec in self.signature.outputs if len(spec.shape) == 1]
        return len(self.classes) or (vectors[0] if vectors else None)


@dataclass(frozen=True)
class Dataset:
    """A stream of batches of model inputs. Reading it adds each unreadable file to `skipped`.

    Reading it also sets `notes`: by topic, a sentence on what was done to the samples.
    """

    description: str
    size: int | None
    read: Callable[[], Iterator[Batch]]
    generated: bool = False
    skipped: list[str] = field(default_factory=list)
    notes: dict[str, str] = field(default_factory=dict)
    headings: Headings | None = None  # Of a table: which columns feed which input.

    def batches(self, sizes: int | Iterator[int]) -> Iterator[Batch]:
        return rebatch(self.read(), sizes)

    def log_notes(self) -> None:
        """Say what was done to the samples read so far. A command with a report puts it there."""
        for note in self.notes.values():
            log.info("%s", note)
