"""Per-sample error metrics, and their running totals over a data set. Nothing here judges."""

import math
from array import array
from collections import Counter
from collections.abc import Callable
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from triton_parity.core import masked_outputs, output_diff
from triton_parity.core.datasets.batches import Batch
from triton_parity.core.signature import Array
from triton_parity.validate.measure import output_kinds
from triton_parity.validate.reports.report import SampleResult

T = TypeVar("T")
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
    rows = flat(values).astype("f8")
    return np.asarray(np.einsum("ij,ij->i", rows, rows) / max(rows.shape[1], 1))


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
    """Keeps the WORST items with the highest scores above zero."""

    def __init__(self) -> None:
        self._kept: list[tuple[float, T]] = []

    def offer(self, scores: Array, make_item: Callable[[int], T]) -> None:
        """Consider a batch's rows. `make_item` is called only for rows that score high enough."""
        to_beat = self._kept[-1][0] if len(self._kept) == WORST else 0
        if scores.max() <= to_beat:
            return
        for row in np.argsort(-scores, kind="stable")[:WORST]:
            if scores[row] > to_beat:
                self._kept.append((float(scores[row]), make_item(int(row))))
        self._kept = sorted(self._kept, key=lambda pair: -pair[0])[:WORST]

    @property
    def items(self) -> list[T]:
        return [item for _, item in self._kept]


class Series:
    """One number for each sample, and the names of the samples with the highest."""

    def __init__(self, *, double: bool = False) -> None:
        self._values = array("d" if double else "f")
        self._names = Worst[str]()

    def add(self, batch: Batch, values: ArrayLike) -> None:
        numbers = np.asarray(values, "f8")
        self._values.extend(numbers.tolist())
        self._names.offer(numbers, batch.names.__getitem__)

    @property
    def values(self) -> Array:
        return np.array(self._values, "f8")

    @property
    def worst_names(self) -> tuple[str, ...]:
        return tuple(self._names.items)

    def max(self) -> float:
        return float(self.values.max())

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


class TopK:
    """Whether the top k classes changed, and the reference's gap between class k and the next."""

    def __init__(self) -> None:
        self.differs = Series()
        self.gap = Series()


class ErrorStats:
    """One output's errors over a data set: a few numbers for each sample, and the worst samples.

    A discrete output fills only `squared_error` (the fraction of values that changed) and `size`.
    """

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.count = 0
        self.peak = 0.0  # The largest magnitude in the reference's outputs.
        self.mixed_batches = 0  # In how many batches a sample got another row's answer.

        self.largest_error = Series()
        # Squares are kept in double precision, since small ones underflow in single.
        self.squared_error = Series(double=True)
        self.squared_expected = Series(double=True)
        self.size = Series()
        self.not_finite = Series()
        self.reference_not_finite = Series()
        self.cosine_distance = Series()
        self.softmax_distance = Series()
        # How far below its own first choice the reference scored the candidate's.
        self.flip_margin = Series()
        self.top1 = TopK()
        self.top5 = TopK()

        self.most_changed = Worst[SampleResult]()
        self._worst_by_error = Worst[SampleResult]()
        self._worst_by_cosine = Worst[SampleResult]()
        self.class_bias = ClassMeans()
        self.class_squared_error = ClassMeans()
        self.class_squared_expected = ClassMeans()

    @property
    def is_discrete(self) -> bool:
        return self.kind == output_kinds.DISCRETE

    @property
    def worst_samples(self) -> list[SampleResult]:
        return self._worst_by_error.items + self._worst_by_cosine.items

    @property
    def rms_error(self) -> float:
        return math.sqrt(self.squared_error.values.mean())

    @property
    def rms_expected(self) -> float:
        return math.sqrt(self.squared_expected.values.mean())

    def add(
        self, batch: Batch, expected: Array, actual: Array, result_of: Callable[[int], SampleResult]
    ) -> None:
        """Add one batch. `result_of` copies out a row that is among the worst."""
        errors = output_diff.errors(expected, actual)
        self.count += len(batch)
        if self.is_discrete:
            self.squared_error.add(batch, mean_square(errors))
            self.size.add(batch, np.full(len(batch), flat(errors).shape[1]))
            self._worst_by_error.offer(mean_square(errors), result_of)
            return

        largest_errors = largest(errors)
        self._worst_by_error.offer(largest_errors, result_of)
        self.largest_error.add(batch, largest_errors)
        self.not_finite.add(batch, ~np.isfinite(flat(actual)).all(1))
        self.reference_not_finite.add(batch, ~np.isfinite(flat(expected)).all(1))

        # A sample with NaN or infinity has been counted above, and adds no error below.
        is_finite = np.isfinite(largest_errors)
        errors = np.where(np.expand_dims(is_finite, tuple(range(1, errors.ndim))), errors, 0)
        finite_expected = np.where(np.isfinite(expected), expected, 0)
        self._add_magnitudes(batch, masked_outputs.unmasked(expected), errors, result_of)
        if self.kind in output_kinds.CLASSES and expected.shape[1] > 1:
            self._add_decisions(batch, finite_expected, finite_expected + errors, result_of)
        if self._has_mixed_row(finite_expected, actual, np.where(is_finite, largest_errors, 0)):
            self.mixed_batches += 1

    def _add_magnitudes(
        self, batch: Batch, expected: Array, errors: Array, result_of: Callable[[int], SampleResult]
    ) -> None:
        self.peak = max(self.peak, float(np.abs(expected).max(initial=0)))
        self.squared_error.add(batch, mean_square(errors))
        self.squared_expected.add(batch, mean_square(expected))
        if errors.size:
            class_errors = by_class(errors)
            self.class_bias.add(class_errors)
            self.class_squared_error.add(class_errors**2)
            self.class_squared_expected.add(by_class(expected) ** 2)
        if self.kind == output_kinds.EMBEDDING:
            distances = cosine_distance(expected, errors)
            self.cosine_distance.add(batch, distances)
            self._worst_by_cosine.offer(distances, result_of)

    def _add_decisions(
        self, batch: Batch, expected: Array, actual: Array, result_of: Callable[[int], SampleResult]
    ) -> None:
        expected_order = np.argsort(-expected, axis=1, kind="stable")[:, :6]
        actual_order = np.argsort(-actual, axis=1, kind="stable")[:, :6]
        scores = np.take_along_axis(expected, expected_order, 1)
        distances = np.abs(
            output_kinds.probabilities(expected, self.kind)
            - output_kinds.probabilities(actual, self.kind)
        ).max(1)
        self.softmax_distance.add(batch, distances)
        self.most_changed.offer(distances, result_of)
        score_of_choice = expected[np.arange(len(expected)), actual_order[:, 0]]
        self.flip_margin.add(batch, scores[:, 0] - score_of_choice)
        for k, top in ((1, self.top1), (5, self.top5)):
            if expected.shape[1] > k:
                differs = np.sort(expected_order[:, :k]) != np.sort(actual_order[:, :k])
                top.differs.add(batch, differs.any(1))
                top.gap.add(batch, scores[:, k - 1] - scores[:, k])

    def _has_mixed_row(self, expected: Array, actual: Array, largest_errors: Array) -> bool:
        """Return whether the worst row is far off, and 50 times nearer to another row's answer."""
        row = int(largest_errors.argmax())
        is_far_off = largest_errors[row] > 0.05 * self.peak
        if len(expected) < 2 or flat(actual).shape[1] < 2 or not is_far_off:
            return False
        return bool(largest(expected - actual[row]).min() < largest_errors[row] / 50)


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
