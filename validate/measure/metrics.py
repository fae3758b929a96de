"""Per-sample error metrics, and their running totals over a data set. Nothing here judges."""

import math
from array import array
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from triton_parity.core.signature import Array
from triton_parity.validate.reports.report import SampleResult

T = TypeVar("T")
# Copies out one row of a batch, once it is known to be among the worst.
ResultOf = Callable[[int], SampleResult]
WORST = 8  # How many of the worst samples are kept.
TINY = 1e-300  # Stands in for a divisor of zero.


def flat(values: Array) -> Array:
    """Reshape to one row for each sample."""
    return values.reshape(len(values), math.prod(values.shape[1:]))


def largest(errors: Array) -> Array:
    """Return each sample's largest magnitude. NaN counts as infinite, so it exceeds any limit."""
    peaks = np.abs(flat(errors)).max(1, initial=0)
    return np.where(np.isnan(peaks), np.inf, peaks)


def mean_square(values: Array) -> Array:
    rows = flat(values)
    return np.asarray(np.einsum("ij,ij->i", rows, rows, dtype="f8") / max(rows.shape[1], 1))


def cosine_distance(expected: Array, errors: Array) -> Array:
    """Return each sample's 1 - cos(expected, expected + errors), accurately for small errors."""
    before = flat(expected).astype("f8")
    after = before + flat(errors)
    return np.asarray(np.square(_unit_rows(before) - _unit_rows(after)).sum(1) / 2)


def _unit_rows(rows: Array) -> Array:
    return np.asarray(rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), TINY))


def by_class(values: Array) -> Array:
    """Average to [samples, classes]. Classes are the last axis, or the first of a [C, H, W] map."""
    if values.ndim > 3:
        return np.asarray(values.mean(tuple(range(2, values.ndim)), dtype="f8"))
    if values.ndim == 3:
        return np.asarray(values.mean(1, dtype="f8"))
    return flat(values).astype("f8")


class Worst(Generic[T]):
    """Keeps the `count` items with the highest scores above zero."""

    def __init__(self, count: int = WORST) -> None:
        self._count = count
        self._kept: list[tuple[float, T]] = []

    def offer(self, scores: Array, make_item: Callable[[int], T]) -> None:
        """Consider a batch's rows. `make_item` is called only for rows that score high enough."""
        to_beat = self._kept[-1][0] if len(self._kept) == self._count else 0
        if scores.max() <= to_beat:
            return
        for row in np.argsort(-scores, kind="stable")[: self._count]:
            if scores[row] > to_beat:
                self._kept.append((float(scores[row]), make_item(int(row))))
        self._kept = sorted(self._kept, key=lambda pair: -pair[0])[: self._count]

    @property
    def items(self) -> list[T]:
        return [item for _, item in self._kept]


class Series:
    """One number for each sample, and the names of the samples with the highest."""

    def __init__(self, *, double: bool = False) -> None:
        self._values = array("d" if double else "f")
        self._names = Worst[str]()

    def add(self, names: Sequence[str], values: ArrayLike) -> None:
        numbers = np.asarray(values, "f8")
        self._values.extend(numbers.tolist())
        self._names.offer(numbers, names.__getitem__)

    def __len__(self) -> int:
        return len(self._values)

    @property
    def values(self) -> Array:
        return np.array(self._values, "f8")

    @property
    def worst_names(self) -> tuple[str, ...]:
        return tuple(self._names.items)

    def max(self) -> float:
        return float(self.values.max(initial=0))

    def count(self) -> int:
        """Return the number of samples, for a series of true and false, that were true."""
        return int(self.values.sum())


class ClassMeans:
    """The mean over all samples of one number for each class."""

    def __init__(self) -> None:
        self._total: Array | None = None
        self._count = 0
        self._width_varies = False

    def add(self, values: Array) -> None:
        self._count += len(values)
        if self._total is None:
            self._total = values.sum(0)
        elif len(self._total) == values.shape[1]:
            self._total = self._total + values.sum(0)
        else:
            self._width_varies = True

    def mean(self) -> Array | None:
        """Return None if nothing was added, or if the number of classes varies."""
        if self._total is None or self._width_varies:
            return None
        return np.asarray(self._total / self._count)


class Accuracy:
    """Counts of each label and decision, and of samples gained and lost against the reference."""

    def __init__(self) -> None:
        self.confusion: Counter[tuple[int, int]] = Counter()
        self.gained = 0
        self.lost = 0

    def add(self, labels: Array, decided: Array, reference: Array | None = None) -> None:
        known = labels >= 0
        self.confusion.update(zip(labels[known].tolist(), decided[known].tolist(), strict=True))
        if reference is not None:
            self.gained += int((known & (decided == labels) & (reference != labels)).sum())
            self.lost += int((known & (decided != labels) & (reference == labels)).sum())

    @property
    def count(self) -> int:
        return self.confusion.total()

    @property
    def top1(self) -> float | None:
        right = sum(count for (label, decided), count in self.confusion.items() if label == decided)
        return right / self.count if self.count else None

    def change(self, z: float) -> tuple[float, float, float]:
        """Return the change in accuracy, and the ends of Agresti and Min's paired interval."""
        gained, lost, count = self.gained + 0.5, self.lost + 0.5, self.count + 2
        half_width = z * math.sqrt(gained + lost - (gained - lost) ** 2 / count) / count
        centre = (gained - lost) / count
        return (self.gained - self.lost) / self.count, centre - half_width, centre + half_width
