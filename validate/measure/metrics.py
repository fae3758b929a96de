"""Measuring how two streams of outputs differ. Nothing here judges."""

import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from triton_parity.core import masks, output_diff
from triton_parity.core.datasets.batches import Batch
from triton_parity.core.signature import Array
from triton_parity.validate.measure import output_kinds
from triton_parity.validate.reports.report import Exhibit

T = TypeVar("T")
WORST = 8


class Worst(Generic[T]):
    """The few items with the highest scores above zero."""

    def __init__(self) -> None:
        self._kept: list[tuple[float, T]] = []

    def offer(self, scores: Array, make: Callable[[int], T]) -> None:
        bar = self._kept[-1][0] if len(self._kept) == WORST else 0
        if scores.max() <= bar:
            return
        for row in np.argsort(-scores, kind="stable")[:WORST]:
            if scores[row] > bar:
                self._kept.append((float(scores[row]), make(int(row))))
        self._kept = sorted(self._kept, key=lambda pair: -pair[0])[:WORST]

    @property
    def items(self) -> list[T]:
        return [item for _, item in self._kept]


def flat(values: Array) -> Array:
    return values.reshape(len(values), math.prod(values.shape[1:]))


def largest(error: Array) -> Array:
    """Each sample's largest error. A NaN counts as infinite, so that no comparison lets it by."""
    peaks = np.abs(flat(error)).max(1, initial=0)
    return np.where(np.isnan(peaks), np.inf, peaks)


def mean_square(values: Array) -> Array:
    rows = flat(values).astype("f8")
    return np.asarray(np.einsum("ij,ij->i", rows, rows) / max(rows.shape[1], 1))


def cosine_distance(expected: Array, error: Array) -> Array:
    one = flat(expected).astype("f8")
    other = one + flat(error)
    units = [v / np.maximum(np.linalg.norm(v, axis=1, keepdims=True), 1e-300) for v in (one, other)]
    return np.asarray(np.square(units[0] - units[1]).sum(1) / 2)


def by_class(values: Array) -> Array:
    """[samples, classes]. Classes are the last axis, but the first of a map such as [C, H, W]."""
    if values.ndim > 3:
        return np.asarray(values.mean(tuple(range(2, values.ndim)), dtype="f8"))
    if values.ndim == 3:
        return np.asarray(values.mean(1, dtype="f8"))
    return flat(values).astype("f8")


class Tally:
    """One output's differences: a few numbers for each sample, and the worst samples whole."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.count = 0
        self.peak = 0.0
        self.exhibits: dict[str, Worst[Exhibit]] = defaultdict(Worst)
        self.most_changed = Worst[Exhibit]()
        self._names: dict[str, Worst[str]] = defaultdict(Worst)
        self._series: dict[str, array[float]] = defaultdict(lambda: array("f"))
        self._sums: dict[str, Any] = {}
        # In double precision: the square of a small error underflows in single.
        self._series["square"], self._series["scale"] = array("d"), array("d")
        self.borrowed = 0

    def series(self, name: str) -> Array:
        return np.array(self._series[name], "f8")

    def names(self, series: str) -> tuple[str, ...]:
        return tuple(self._names[series].items)

    def class_mean(self, name: str) -> Array | None:
        """None where the number of classes varies."""
        total = self._sums.get(name)
        return None if total is None else np.asarray(total / self.count)

    def rms(self, series: str) -> float:
        return math.sqrt(self.series(series).mean())

    def add(
        self, batch: Batch, expected: Array, found: Array, exhibit: Callable[[int], Exhibit]
    ) -> None:
        error = output_diff.errors(expected, found)
        worst = largest(error)
        self.count += len(batch)

        def record(name: str, given: ArrayLike) -> None:
            values = np.asarray(given, "f8")
            self._series[name].extend(values.tolist())
            self._names[name].offer(values, batch.names.__getitem__)

        if self.kind == output_kinds.DISCRETE:
            record("square", mean_square(error))
            record("elements", np.full(len(batch), flat(error).shape[1]))
            self.exhibits["worst"].offer(mean_square(error), exhibit)
            return
        self.exhibits["worst"].offer(worst, exhibit)
        record("worst", worst)
        record("broken", ~np.isfinite(flat(found)).all(1))
        record("broken reference", ~np.isfinite(flat(expected)).all(1))
        # The other figures describe the samples that are finite.
        finite = np.isfinite(worst).reshape(-1, *[1] * (error.ndim - 1))
        whole, error = np.where(np.isfinite(expected), expected, 0), np.where(finite, error, 0)
        expected = masks.unmasked(expected)
        self.peak = max(self.peak, float(np.abs(expected).max(initial=0)))
        record("square", mean_square(error))
        record("scale", mean_square(expected))
        if error.size:
            mean = by_class(error)
            self._accumulate(bias=mean, square=mean**2, scale=by_class(expected) ** 2)
        if self.kind == "embedding":
            record("cosine", distance := cosine_distance(expected, error))
            self.exhibits["cosine"].offer(distance, exhibit)
        if self.kind in output_kinds.CLASSES and expected.shape[1] > 1:
            for name, values in _decisions(whole, whole + error, self.kind).items():
                record(name, values)
                if name == "softmax":
                    self.most_changed.offer(values, exhibit)
        self._note_borrowed_row(whole, found, np.where(np.isfinite(worst), worst, 0))

    def _accumulate(self, **columns: Array) -> None:
        for name, values in columns.items():
            before = self._sums.get(name, np.zeros(values.shape[1]))
            same = before is not None and len(before) == values.shape[1]
            self._sums[name] = before + values.sum(0) if same else None

    def _note_borrowed_row(self, expected: Array, found: Array, worst: Array) -> None:
        """Count the batches whose worst answer is, far more nearly, that of another row."""
        row = int(worst.argmax())
        if len(worst) > 1 and worst[row] > 0.05 * self.peak and flat(found).shape[1] > 1:
            self.borrowed += bool(largest(expected - found[row]).min() < worst[row] / 50)


def _decisions(expected: Array, found: Array, kind: str) -> dict[str, Array]:
    rows, width = np.arange(len(expected)), expected.shape[1]
    order, other = (np.argsort(-each, axis=1, kind="stable")[:, :6] for each in (expected, found))
    ranked = np.take_along_axis(expected, order, 1)
    change = np.abs(
        output_kinds.probabilities(expected, kind) - output_kinds.probabilities(found, kind)
    )
    measured = {
        "softmax": change.max(1),
        "top1 differs": order[:, 0] != other[:, 0],
        "top1 gap": ranked[:, 0] - ranked[:, 1],
        "flip margin": ranked[:, 0] - expected[rows, other[:, 0]],
    }
    if width > 5:
        measured["top5 differs"] = (np.sort(order[:, :5]) != np.sort(other[:, :5])).any(1)
        measured["top5 gap"] = ranked[:, 4] - ranked[:, 5]
    return measured


class Accuracy:
    """Counts of (label, decision), and for a candidate, of where it parts from the reference."""

    def __init__(self) -> None:
        self.confusion: Counter[tuple[int, int]] = Counter()
        self.gained = self.lost = 0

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
        """The change in accuracy, with Agresti and Min's interval for paired proportions."""
        gained, lost, count = self.gained + 0.5, self.lost + 0.5, self.count + 2
        half = z * math.sqrt(gained + lost - (gained - lost) ** 2 / count) / count
        centre = (gained - lost) / count
        return (self.gained - self.lost) / self.count, centre - half, centre + half
