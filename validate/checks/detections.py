"""The checks on detections. Their order, and a box at the score threshold, do not matter."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from triton_parity.core.signature import Array
from triton_parity.validate.checks import box_counts
from triton_parity.validate.checks.numeric import finite, nearest_to_failing
from triton_parity.validate.checks.policy import Policy
from triton_parity.validate.checks.rate_limits import RateNoise, rate_check
from triton_parity.validate.kinds.box_cutoff import Cutoff
from triton_parity.validate.kinds.detections import (
    BOXES,
    CONFIDENT,
    SCORES,
    DetectionStats,
    Matched,
    class_name,
)
from triton_parity.validate.kinds.queries import QueryLayout
from triton_parity.validate.kinds.rates import Rates
from triton_parity.validate.measure import metrics
from triton_parity.validate.reports.report import Check, bounded_check
from triton_parity.validate.tolerance import detection_noise
from triton_parity.validate.tolerance.detection_noise import (
    MAX_CHANGED,
    MIN_CHANGED,
    DetectionNoise,
)
from triton_parity.validate.tolerance.limits import MULTIPLE

_CHECKS = {BOXES: "box-error", SCORES: "score-error"}
# FP16 gives many high scores one value, and so picks other boxes. Only a simulation shows how many.
_UNSEEN_TIES = 0.03


def checks(
    output: str,
    stats: DetectionStats,
    noise: DetectionNoise,
    factor: float,
    policy: Policy,
    classes: Sequence[str],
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
    cutoff = Cutoff.of(stats.samples, limits[SCORES])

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
    changed = functools.partial(_changed, limits=limits, cutoff=cutoff, classes=classes)
    ties = functools.partial(_ties, limits=limits, cutoff=cutoff)
    yield nearest_to_failing(
        [
            rates(
                "changed-boxes",
                changed,
                MIN_CHANGED if is_simulated else _UNSEEN_TIES,
                MAX_CHANGED,
            ),
            rates("changed-boxes", ties, _UNSEEN_TIES if is_simulated else 1, 1),
            rates("changed-boxes", _relabelled, _UNSEEN_TIES, 1),
        ]
    )
    yield box_counts.box_count(output, stats.samples, noise, limits, cutoff, factor, policy)
    lost = functools.partial(box_counts.lost_from_list, cutoff=cutoff)
    if isinstance(stats.layout, QueryLayout):
        lost = functools.partial(box_counts.lost_queries, limits=limits)
    yield box_counts.lost_boxes(output, stats.samples, noise, lost, policy)


def _check_of(part: str, boxes_output: str) -> tuple[str, str]:
    """Return the output and the name of the check on one part of the matched boxes."""
    return (boxes_output, _CHECKS[part]) if part in _CHECKS else (part, "attribute-error")


def _tied_pairs(sample: Matched, limits: Mapping[str, float], cutoff: Cutoff) -> Array:
    """Return which pairs differ only as two boxes do that tie for the last place."""
    is_tied = cutoff.tie_for_last(sample.scores, sample.lost)
    is_tied &= sample.errors[SCORES] <= limits[SCORES]
    is_tied &= ~(sample.relabelled & (sample.scores >= CONFIDENT))
    return np.asarray(is_tied & sample.changed(limits))


def _tied(sample: Matched, limits: Mapping[str, float], cutoff: Cutoff) -> Array:
    """The same for all of a sample's boxes: its pairs, then the lost ones, then the added ones."""
    unmatched = [cutoff.tie_for_last(side.scores, side) for side in (sample.lost, sample.extra)]
    return np.concatenate([_tied_pairs(sample, limits, cutoff), *unmatched])


def _ties(samples: Sequence[Matched], limits: Mapping[str, float], cutoff: Cutoff) -> Rates:
    rates = Rates()
    for each in samples:
        tied = int(_tied(each, limits, cutoff).sum())
        rates.add("all boxes, each tied for the last place of its list", tied, each.count)
    return rates


def _changed(
    samples: Sequence[Matched], limits: Mapping[str, float], cutoff: Cutoff, classes: Sequence[str]
) -> Rates:
    """Count the boxes that were lost, added, relabelled, moved or rescored, apart from ties."""
    rates = Rates()
    for each in samples:
        unmatched = np.ones(len(each.lost.scores) + len(each.extra.scores), bool)
        counted = ~_tied(each, limits, cutoff)
        changed = np.concatenate([each.changed(limits), unmatched])[counted]
        scores = np.concatenate([each.scores, each.lost.scores, each.extra.scores])[counted]
        labels = np.concatenate([each.labels, each.lost.labels, each.extra.labels])[counted]
        confident = changed[scores >= CONFIDENT]
        rates.add("all boxes", int(changed.sum()), len(changed))
        rates.add(f"the boxes that score {CONFIDENT} or more", int(confident.sum()), len(confident))
        rates.add_by_class(
            lambda label: f"the boxes of {class_name(label, classes)}", labels, changed
        )
    return rates


def _relabelled(samples: Sequence[Matched]) -> Rates:
    """Count the confident boxes with another class. Each is an object of its own."""
    flags = np.concatenate([each.relabelled[each.scores >= CONFIDENT] for each in samples])
    rates = Rates()
    group = f"the classes of the boxes that score {CONFIDENT} or more"
    rates.add(group, int(flags.sum()), len(flags), trials=len(flags))
    return rates
