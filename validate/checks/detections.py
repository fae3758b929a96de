"""The checks on detections. Their order, and a box at the score threshold, do not matter."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from triton_parity.core.signature import Array
from triton_parity.validate.checks.numeric import finite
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


def checks(
    output: str, stats: DetectionStats, noise: DetectionNoise, factor: float, policy: Policy
) -> Iterator[Check]:
    yield finite(output, stats.not_finite, stats.reference_not_finite)
    if not stats.samples:
        return
    worst = [each.sample.names[0] for each in stats.worst_samples]
    limits = {}
    for part, own in noise.parts.items():
        name, where = (_CHECKS[part], output) if part in _CHECKS else ("attribute-error", part)
        errors = detection_noise.joined(stats.samples, part)[0]
        measured = MULTIPLE * own.typical
        limit = policy.limit(where, name, measured)
        limits[part] = MULTIPLE * own.worst * max(1, limit / max(measured, metrics.TINY))
        if errors.size:
            detail = f"the median of {errors.size:,} matched boxes"
            yield bounded_check(name, where, np.median(errors), limit, worst=worst, detail=detail)

    trials = [(_changed(samples, limits), weight) for samples, weight in noise.trials]
    least = _MIN_CHANGED if noise.noise.is_simulated else _UNSEEN_TIES
    rates = RateNoise(trials, least, _MAX_CHANGED, factor)
    yield rate_check("changed-boxes", output, _changed(stats.samples, limits), rates, policy, worst)
    # A tie loses one box and adds another, so ties leave the number of boxes much as it was.
    trials = [(_net_change(samples), weight) for samples, weight in noise.trials]
    rates = RateNoise(trials, _MIN_CHANGED, _MAX_CHANGED, factor)
    yield rate_check("box-count", output, _net_change(stats.samples), rates, policy, worst)
    yield _lost_boxes(output, stats.samples, noise, limits[SCORES], policy)


def _changed(samples: Sequence[Matched], limits: Mapping[str, float]) -> Rates:
    """Count the boxes that were lost, added, relabelled, moved or rescored."""
    rates = Rates()
    for each in samples:
        unmatched = np.ones(len(each.lost.scores) + len(each.extra.scores), bool)
        changed = np.concatenate([each.changed(limits), unmatched])
        scores = np.concatenate([each.scores, each.lost.scores, each.extra.scores])
        labels = np.concatenate([each.labels, each.lost.labels, each.extra.labels])
        confident = scores >= _CONFIDENT
        rates.add("all boxes", int(changed.sum()), len(changed))
        rates.add(
            "the boxes that score 0.5 or more", int(changed[confident].sum()), int(confident.sum())
        )
        rates.add_by_class("the boxes of class {:g}", labels, changed)
    return rates


def _net_change(samples: Sequence[Matched]) -> Rates:
    net = sum(len(each.extra.scores) - len(each.lost.scores) for each in samples)
    total = sum(each.count for each in samples)
    rates = Rates()
    rates.add("all boxes", abs(net), total, trials=total)
    return rates


@dataclass(frozen=True)
class _Cutoff:
    """Where a detector's list ends: at a score threshold, or at a number of boxes."""

    lowest_score: float
    most_boxes: int

    @classmethod
    def of(cls, samples: Sequence[Matched]) -> "_Cutoff":
        sides = [side for each in samples for side in (each.lost, each.extra)]
        return cls(
            min(side.other_lowest for side in sides), max(side.other_count for side in sides)
        )

    def unexplained(self, boxes: Unmatched, score_limit: float) -> Array:
        """Return which boxes are neither at the end of the list nor next to a rival box."""
        end = boxes.other_lowest if boxes.other_count == self.most_boxes else self.lowest_score
        return np.asarray((boxes.scores > end + score_limit) & (boxes.overlaps < _SUPPRESSED_IOU))


def _lost_boxes(
    output: str,
    samples: Sequence[Matched],
    noise: DetectionNoise,
    score_limit: float,
    policy: Policy,
) -> Check:
    cutoff = _Cutoff.of(samples)

    def count(of: Sequence[Matched]) -> Array:
        """Return the lost and the added boxes of each sample."""
        sides = [(each.lost, each.extra) for each in of]
        return np.array(
            [[cutoff.unexplained(side, score_limit).sum() for side in pair] for pair in sides]
        )

    counts = count(samples)
    # A two-stage detector's ties can bring up wholly new boxes, and then the trials have some too.
    per_sample = max((count(own).sum(1).mean() * weight for own, weight in noise.trials), default=0)
    limit = policy.limit(output, "lost-boxes", MULTIPLE * per_sample * len(samples))
    ranked = np.argsort(-counts.sum(1), kind="stable")[: metrics.WORST]
    worst = [samples[index].name for index in ranked if counts[index].any()]
    detail = "{:,} lost and {:,} added".format(*counts.sum(0)) if counts.any() else ""
    return bounded_check("lost-boxes", output, counts.sum(), limit, worst=worst, detail=detail)
