"""The checks on detections. Their order, and a box at the score threshold, do not matter."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from triton_parity.core.signature import Array
from triton_parity.validate.checks.numeric import finite, nearest_to_failing
from triton_parity.validate.checks.policy import Policy
from triton_parity.validate.checks.rate_limits import RateNoise, rate_check
from triton_parity.validate.kinds.detections import (
    BOXES,
    SCORES,
    DetectionStats,
    Matched,
    Unmatched,
)
from triton_parity.validate.kinds.rates import Rates
from triton_parity.validate.measure import metrics
from triton_parity.validate.reports.report import Check, bounded_check
from triton_parity.validate.tolerance import detection_noise
from triton_parity.validate.tolerance.detection_noise import DetectionNoise
from triton_parity.validate.tolerance.limits import MULTIPLE

_CHECKS = {BOXES: "box-error", SCORES: "score-error"}
_CONFIDENT = 0.5
# A box that non-maximum suppression removed overlaps another by at least this.
_SUPPRESSED_IOU = 0.2
_MIN_CHANGED = 0.005
_MAX_CHANGED = 0.2
# FP16 gives many high scores one value, and so picks other boxes. Only a simulation shows how many.
_UNSEEN_TIES = 0.03


@dataclass(frozen=True)
class _Cutoff:
    """Where a detector's list ends: at a score threshold, or at a number of boxes."""

    lowest_score: float
    most_boxes: int
    score_limit: float  # Scores this close together are tied.

    @classmethod
    def of(cls, samples: Sequence[Matched], score_limit: float) -> "_Cutoff":
        sides = [side for each in samples for side in (each.lost, each.extra)]
        lowest = min(side.other_lowest for side in sides)
        return cls(lowest, max(side.other_count for side in sides), score_limit)

    def tie_for_last(self, scores: Array, side: Unmatched) -> Array:
        """Return which scores tie for the last place in the other model's list, if that is full."""
        is_full = side.other_count == self.most_boxes
        return np.asarray(is_full & (np.abs(scores - side.other_lowest) <= self.score_limit))

    def unexplained(self, boxes: Unmatched) -> Array:
        """Return which boxes are neither at the end of the list nor next to a rival box."""
        at_end = self.tie_for_last(boxes.scores, boxes)
        at_end |= boxes.scores <= self.lowest_score + self.score_limit
        return np.asarray(~at_end & (boxes.overlaps < _SUPPRESSED_IOU))


def checks(
    output: str, stats: DetectionStats, noise: DetectionNoise, factor: float, policy: Policy
) -> Iterator[Check]:
    yield finite(output, stats.not_finite, stats.reference_not_finite)
    if not stats.samples:
        return
    worst = [each.sample.names[0] for each in stats.worst_samples]
    typical_limits, limits = {}, {}
    for part, own in noise.parts.items():
        measured = MULTIPLE * own.typical
        typical_limits[part] = policy.limit(*_check_of(part, output), measured)
        widening = max(1, typical_limits[part] / max(measured, metrics.TINY))
        limits[part] = MULTIPLE * own.worst * widening
    cutoff = _Cutoff.of(stats.samples, limits[SCORES])

    # A pair that a tie has changed is two different boxes, unless that would leave no pair at all.
    tied = np.concatenate([_tied_pairs(each, limits, cutoff) for each in stats.samples])
    for part, limit in typical_limits.items() if tied.size else ():
        errors = detection_noise.joined(stats.samples, part)[0]
        errors = errors if tied.all() else errors[~tied]
        where, name = _check_of(part, output)
        detail = f"the median of {errors.size:,} matched boxes"
        yield bounded_check(name, where, np.median(errors), limit, worst=worst, detail=detail)

    def rates(
        name: str, count: Callable[[Sequence[Matched]], Rates], least: float, most: float
    ) -> Check:
        trials = [(count(samples), weight) for samples, weight in noise.trials]
        rate_noise = RateNoise(trials, least, most, factor)
        return rate_check(name, output, count(stats.samples), rate_noise, policy, worst)

    is_simulated = noise.noise.is_simulated
    changed = functools.partial(_changed, limits=limits, cutoff=cutoff)
    ties = functools.partial(_ties, limits=limits, cutoff=cutoff)
    yield nearest_to_failing(
        [
            rates(
                "changed-boxes",
                changed,
                _MIN_CHANGED if is_simulated else _UNSEEN_TIES,
                _MAX_CHANGED,
            ),
            rates("changed-boxes", ties, _UNSEEN_TIES if is_simulated else 1, 1),
        ]
    )
    # A tie loses one box and adds another, so ties leave the number of boxes much as it was.
    yield rates("box-count", _net_change, _MIN_CHANGED, _MAX_CHANGED)
    yield _lost_boxes(output, stats.samples, noise, cutoff, policy)


def _check_of(part: str, boxes_output: str) -> tuple[str, str]:
    """Return the output and the name of the check on one part of the matched boxes."""
    return (boxes_output, _CHECKS[part]) if part in _CHECKS else (part, "attribute-error")


def _tied_pairs(sample: Matched, limits: Mapping[str, float], cutoff: _Cutoff) -> Array:
    """Return which pairs differ only as two boxes do that tie for the last place."""
    is_tied = cutoff.tie_for_last(sample.scores, sample.lost)
    is_tied &= sample.errors[SCORES] <= limits[SCORES]
    is_tied &= ~(sample.relabelled & (sample.scores >= _CONFIDENT))
    return np.asarray(is_tied & sample.changed(limits))


def _tied(sample: Matched, limits: Mapping[str, float], cutoff: _Cutoff) -> Array:
    """The same for all of a sample's boxes: its pairs, then the lost ones, then the added ones."""
    unmatched = [cutoff.tie_for_last(side.scores, side) for side in (sample.lost, sample.extra)]
    return np.concatenate([_tied_pairs(sample, limits, cutoff), *unmatched])


def _ties(samples: Sequence[Matched], limits: Mapping[str, float], cutoff: _Cutoff) -> Rates:
    rates = Rates()
    for each in samples:
        tied = int(_tied(each, limits, cutoff).sum())
        rates.add("all boxes, each tied for the last place of its list", tied, each.count)
    return rates


def _changed(samples: Sequence[Matched], limits: Mapping[str, float], cutoff: _Cutoff) -> Rates:
    """Count the boxes that were lost, added, relabelled, moved or rescored, apart from ties."""
    rates = Rates()
    for each in samples:
        unmatched = np.ones(len(each.lost.scores) + len(each.extra.scores), bool)
        counted = ~_tied(each, limits, cutoff)
        changed = np.concatenate([each.changed(limits), unmatched])[counted]
        scores = np.concatenate([each.scores, each.lost.scores, each.extra.scores])[counted]
        labels = np.concatenate([each.labels, each.lost.labels, each.extra.labels])[counted]
        confident = changed[scores >= _CONFIDENT]
        rates.add("all boxes", int(changed.sum()), len(changed))
        rates.add(
            f"the boxes that score {_CONFIDENT} or more", int(confident.sum()), len(confident)
        )
        rates.add_by_class("the boxes of class {:g}", labels, changed)
    return rates


def _net_change(samples: Sequence[Matched]) -> Rates:
    net = sum(len(each.extra.scores) - len(each.lost.scores) for each in samples)
    total = sum(each.count for each in samples)
    rates = Rates()
    rates.add("all boxes", abs(net), total, trials=total)
    return rates


def _lost_boxes(
    output: str, samples: Sequence[Matched], noise: DetectionNoise, cutoff: _Cutoff, policy: Policy
) -> Check:
    def count(of: Sequence[Matched]) -> Array:
        """Return the lost and the added boxes of each sample."""
        sides = [(each.lost, each.extra) for each in of]
        return np.array([[cutoff.unexplained(side).sum() for side in pair] for pair in sides])

    counts = count(samples)
    # A two-stage detector's ties can bring up wholly new boxes, and then the trials have some too.
    per_sample = max((count(own).sum(1).mean() * weight for own, weight in noise.trials), default=0)
    limit = policy.limit(output, "lost-boxes", MULTIPLE * per_sample * len(samples))
    ranked = np.argsort(-counts.sum(1), kind="stable")[: metrics.WORST]
    worst = [samples[index].name for index in ranked if counts[index].any()]
    detail = "{:,} lost and {:,} added".format(*counts.sum(0)) if counts.any() else ""
    return bounded_check("lost-boxes", output, counts.sum(), limit, worst=worst, detail=detail)
