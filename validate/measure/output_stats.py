"""One candidate's errors in all outputs, each counted as its kind calls for."""

from collections.abc import Container, Sequence

import numpy as np

from triton_parity.core.datasets.batches import Batch
from triton_parity.core.signature import Array, Arrays
from triton_parity.validate.kinds import detections
from triton_parity.validate.kinds.class_map import ClassMapStats
from triton_parity.validate.kinds.detections import DetectionStats
from triton_parity.validate.kinds.layout import Layout
from triton_parity.validate.kinds.ranking import RankingStats
from triton_parity.validate.kinds.row_counts import RowCounts
from triton_parity.validate.kinds.values import ValueStats
from triton_parity.validate.measure import metrics, output_kinds
from triton_parity.validate.measure.metrics import ResultOf
from triton_parity.validate.reports.report import SampleResult


def discrete_stats(layout: Layout, name: str, keep: int) -> ClassMapStats:
    is_ranking = layout.kinds[name] == output_kinds.RANKING
    return (RankingStats if is_ranking else ClassMapStats)(layout.paddings[name], keep)


class OutputStats:
    """Holds only the outputs that could be compared. `keep` is the number of worst samples."""

    def __init__(self, layout: Layout, keep: int) -> None:
        self.layout = layout
        self.values: dict[str, ValueStats] = {}
        self.discrete: dict[str, ClassMapStats] = {}
        self.row_counts: dict[str, RowCounts] = {}
        # All outputs that make up the detections go by the name of the one that holds the boxes.
        self.detections: dict[str, DetectionStats] = {}
        self._keep = keep

    @property
    def names(self) -> list[str]:
        compared = {*self.values, *self.discrete, *self.detections}
        return [name for name in self.layout.kinds if name in compared]

    @property
    def worst_samples(self) -> list[SampleResult]:
        return self.worst_of(self.layout.kinds)

    @property
    def reference_has_nan(self) -> bool:
        series = [each.reference_not_finite for each in self.values.values()]
        series += [each.reference_not_finite for each in self.detections.values()]
        return any(each.count() for each in series)

    def worst_of(self, outputs: Container[str | None]) -> list[SampleResult]:
        kinds = (self.detections, self.values, self.discrete, self.row_counts)
        chosen = [stats for kind in kinds for name, stats in kind.items() if name in outputs]
        return [each for stats in chosen for each in stats.worst_samples]

    def add(self, batch: Batch, expected: Arrays, actual: Arrays, result_of: ResultOf) -> None:
        boxes = self.layout.detections
        if boxes and boxes.can_read(actual, expected):
            stats = self.detections.setdefault(
                boxes.boxes.output, DetectionStats(boxes, self._keep)
            )
            stats.add(batch, expected, actual, result_of)
        for name, values in actual.items():
            if self.layout.kinds[name] != output_kinds.DETECTIONS:
                self._add_output(name, batch, expected[name], values, result_of)

    def _add_output(
        self, name: str, batch: Batch, expected: Array, actual: Array, result_of: ResultOf
    ) -> None:
        if name in self.layout.rows_vary:
            counts = self.row_counts.setdefault(name, RowCounts(self._keep))
            counts.add(batch, expected, actual, result_of)
        if expected.shape != actual.shape:
            return
        if name in self.layout.values:
            numbers = self.values.setdefault(name, ValueStats(self.layout.values[name], self._keep))
            numbers.add(batch, expected, actual, result_of)
        else:
            others = self.discrete.setdefault(name, discrete_stats(self.layout, name, self._keep))
            others.add(batch, expected, actual, result_of)

    def ordinary(self, samples: Sequence[SampleResult]) -> Sequence[SampleResult]:
        """Return the samples whose size is ordinary in every output, or all if there is none."""
        chosen = [
            each
            for each in samples
            if all(
                stats.group_of(each, name) == stats.ordinary_group
                for name, stats in self.values.items()
            )
        ]
        return chosen or samples

    def outputs_of(self, name: str) -> tuple[str, ...]:
        return self.detections[name].layout.outputs if name in self.detections else (name,)

    def is_comparable(self, name: str, first: Arrays, again: Arrays, count: int) -> bool:
        """Return whether a second answer, for `count` samples, has the shapes that it should."""
        if not all(
            each in again and again[each].shape[:1] == (count,) for each in self.outputs_of(name)
        ):
            return False
        if name in self.detections:
            return self.detections[name].layout.can_read(again, first)
        return again[name].shape[1:] == first[name].shape[1:]

    def changes(self, name: str, inputs: Arrays, first: Arrays, again: Arrays) -> Array:
        """Return each sample's largest change, or for other kinds the fraction that changed."""
        if name in self.detections:
            return detections.changed_fractions(self.detections[name].layout, first, again)
        if name in self.discrete:
            return self.discrete[name].clear_changes(inputs, first[name], again[name])
        aligned = self.values[name].layout.align(inputs, first[name], again[name])
        # A NaN that the candidate gives each time has failed `finite`, and is no change.
        errors = np.where(np.isnan(first[name]) & np.isnan(again[name]), 0, aligned.errors)
        largest = metrics.largest(errors)
        if aligned.mask_faults is None:
            return largest
        return np.where(aligned.mask_faults > 0, np.inf, largest)
