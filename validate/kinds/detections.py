"""Detections: matching two models' boxes by overlap and class, whatever their order."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from triton_parity.core.datasets.batches import Batch
from triton_parity.core.signature import Array, Arrays
from triton_parity.validate.kinds.boxes import Detected, DetectionLayout
from triton_parity.validate.measure import metrics
from triton_parity.validate.measure.metrics import ResultOf, Series, Worst
from triton_parity.validate.reports.report import SampleResult

BOXES = "box"
SCORES = "score"
CONFIDENT = 0.5
_MIN_IOU = 0.5
# Boxes too thin to overlap are the same if they differ by this fraction of the largest coordinate.
_SAME_PLACE = 0.005
_CLEARLY = 0.025  # An error of this fraction of the largest value is more than rounding.


@dataclass(frozen=True)
class Unmatched:
    """The detections that only one model has."""

    scores: Array
    labels: Array
    overlaps: Array  # The largest IoU with any box of the other model.
    other_count: int  # The number of detections that the other model has.
    other_lowest: float  # The lowest of their scores, or the lowest that it could have.


@dataclass(frozen=True)
class Matched:
    """One sample's detections, lined up. The arrays have a row for each matched pair."""

    name: str
    scores: Array  # The reference's.
    labels: Array  # The reference's.
    relabelled: Array
    # By BOXES, SCORES or an attribute's output: each pair's largest error, and its largest value.
    errors: dict[str, Array]
    sizes: dict[str, Array]
    lost: Unmatched
    extra: Unmatched

    @property
    def count(self) -> int:
        return len(self.scores) + len(self.lost.scores) + len(self.extra.scores)

    def changed(self, limits: Mapping[str, float]) -> Array:
        """Return which pairs were relabelled, or have an error beyond its limit."""
        beyond = [errors > limits[part] for part, errors in self.errors.items()]
        return np.asarray(np.any([self.relabelled, *beyond], axis=0))

    @property
    def difference(self) -> float:
        """A rough measure of how much differs, to choose the worst samples by."""
        gone = (self.lost.scores, self.extra.scores, self.scores[self.relabelled])
        relative = (
            errors.max(initial=0) / max(self.sizes[part].max(initial=0), metrics.TINY)
            for part, errors in self.errors.items()
        )
        return float(sum(np.abs(each).sum() for each in gone) + sum(relative))


def class_name(label: float, classes: Sequence[str]) -> str:
    """Return a class's number, with its name if it has one."""
    is_named = 0 <= label < len(classes)
    return f"class {label:g} ({classes[int(label)]})" if is_named else f"class {label:g}"


def iou(first: Array, second: Array) -> Array:
    """Return the intersection over union of each pair of boxes, which are given by corners."""
    low = np.maximum(first[:, None, :2], second[None, :, :2])
    high = np.minimum(first[:, None, 2:], second[None, :, 2:])
    shared = (high - low).clip(min=0).prod(-1)
    areas = [(each[:, 2:] - each[:, :2]).clip(min=0).prod(-1) for each in (first, second)]
    return np.asarray(shared / np.maximum(areas[0][:, None] + areas[1] - shared, metrics.TINY))


def match(name: str, expected: Detected, actual: Detected) -> Matched:
    from scipy.optimize import linear_sum_assignment

    overlaps = iou(expected.corners, actual.corners)
    distances = np.abs(expected.boxes[:, None] - actual.boxes[None]).max(-1)
    same_place = distances <= _SAME_PLACE * np.abs(expected.boxes).max(initial=0)
    allowed = (overlaps >= _MIN_IOU) | same_place
    closeness = np.where(same_place, np.maximum(overlaps, 0.99), overlaps)
    same_class = expected.labels[:, None] == actual.labels[None]
    score_gaps = np.abs(expected.scores[:, None] - actual.scores[None]).clip(max=1)
    # The high power makes one exact pair worth more than two loose ones.
    gains = closeness**8 * np.where(same_class, 1, 0.5) * (1 - score_gaps / 2)
    before, after = linear_sum_assignment(np.where(allowed, gains, 0), maximize=True)
    is_pair = allowed[before, after]
    is_pair &= np.maximum(expected.scores[before], actual.scores[after]) >= expected.threshold
    before, after = before[is_pair], after[is_pair]

    parts = {BOXES: (expected.boxes, actual.boxes), SCORES: (expected.scores, actual.scores)}
    parts |= {key: (own, actual.attributes[key]) for key, own in expected.attributes.items()}
    pairs = {key: (own[before].astype("f8"), other[after]) for key, (own, other) in parts.items()}
    return Matched(
        name,
        expected.scores[before],
        expected.labels[before],
        relabelled=~same_class[before, after],
        errors={key: metrics.largest(other - own) for key, (own, other) in pairs.items()},
        sizes={key: metrics.largest(own) for key, (own, _) in pairs.items()},
        lost=_unmatched(expected, before, overlaps, actual),
        extra=_unmatched(actual, after, overlaps.T, expected),
    )


def differing(own: Detected, other: Detected) -> Array:
    """Return which boxes the other model lacks, or has with a clear change."""
    moved = np.abs(own.boxes[:, None] - other.boxes[None]).max(-1)
    is_same = moved <= _SAME_PLACE * np.abs(own.boxes).max(initial=0)
    is_same &= own.labels[:, None] == other.labels[None]
    is_same &= np.abs(own.scores[:, None] - other.scores[None]) <= _CLEARLY
    return np.asarray(~is_same.any(1))


def _unmatched(own: Detected, paired: Array, overlaps: Array, other: Detected) -> Unmatched:
    left = np.setdiff1d(np.flatnonzero(own.scores >= own.threshold), paired)
    return Unmatched(
        own.scores[left],
        own.labels[left],
        overlaps[left].max(1, initial=0),
        other_count=len(other.scores),
        other_lowest=other.floor or float(other.scores.min(initial=np.inf)),
    )


def changed_fractions(layout: DetectionLayout, first: Arrays, again: Arrays) -> Array:
    """Return the fraction of each sample's detections that clearly differ between two answers."""
    fractions = []
    for row in range(len(first[layout.boxes.output])):
        before, after = layout.read(first, row), layout.read(again, row)
        if not (before.is_finite and after.is_finite):
            fractions.append(float(before.is_finite != after.is_finite))
            continue
        matched = match("", before, after)
        limits = {part: _CLEARLY * sizes.max(initial=0) for part, sizes in matched.sizes.items()}
        same = np.count_nonzero(~matched.changed(limits))
        fractions.append(1 - same / matched.count if matched.count else 0)
    return np.array(fractions)


class DetectionStats:
    def __init__(self, layout: DetectionLayout, keep: int) -> None:
        self.layout = layout
        self.samples: list[Matched] = []
        self.not_finite = Series()
        self.reference_not_finite = Series()
        self._worst = Worst[SampleResult](keep)

    @property
    def worst_samples(self) -> list[SampleResult]:
        return self._worst.items

    def add(self, batch: Batch, expected: Arrays, actual: Arrays, result_of: ResultOf) -> None:
        differences = np.full(len(batch), np.inf)
        for row, name in enumerate(batch.names):
            before, after = self.layout.read(expected, row), self.layout.read(actual, row)
            if not before.is_finite:
                self.reference_not_finite.add([name], [1])
            elif not after.is_finite:
                self.not_finite.add([name], [1])
            else:
                self.samples.append(match(name, before, after))
                differences[row] = self.samples[-1].difference
        self._worst.offer(differences, result_of)
