"""The checks on the detections that only one model has."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from triton_parity.core.signature import Array
from triton_parity.validate.checks.numeric import nearest_to_failing
from triton_parity.validate.checks.policy import Policy
from triton_parity.validate.checks.rate_limits import RateNoise, rate_check, with_chance
from triton_parity.validate.kinds.box_cutoff import Cutoff
from triton_parity.validate.kinds.detections import BOXES, CONFIDENT, SCORES, Matched
from triton_parity.validate.kinds.rates import Rates
from triton_parity.validate.measure import metrics
from triton_parity.validate.reports.report import Check, bounded_check
from triton_parity.validate.tolerance.detection_noise import (
    MAX_CHANGED,
    MIN_CHANGED,
    DetectionNoise,
)
from triton_parity.validate.tolerance.limits import MULTIPLE
from triton_parity.validate.tolerance.noise import MAX_RELATIVE_GAP


def box_count(
    output: str,
    samples: Sequence[Matched],
    noise: DetectionNoise,
    limits: Mapping[str, float],
    cutoff: Cutoff,
    factor: float,
    policy: Policy,
) -> Check:
    """A tie loses one box and adds another, so ties leave the number of boxes much as it was."""
    changes = np.array([len(each.extra.scores) - len(each.lost.scores) for each in samples])
    trials = [(_net_change(own), weight) for own, weight in noise.trials]
    rate_noise = RateNoise(trials, MIN_CHANGED, MAX_CHANGED, factor)
    worst = _worst_names(samples, np.abs(changes))
    check = rate_check("box-count", output, _net_change(samples), rate_noise, policy, worst)
    if policy.given(output, "box-count") is None and check.limit is not None:
        value, limit = _one_way(samples, noise, limits, cutoff, factor)
        one_way = bounded_check("box-count", output, value, limit, worst=worst)
        check = nearest_to_failing([check, one_way])
    before = sum(len(each.scores) + len(each.lost.scores) for each in samples)
    detail = f"the candidate has {before + changes.sum():,} boxes, and the reference {before:,}"
    return replace(check, detail=detail)


def _net_change(samples: Sequence[Matched]) -> Rates:
    net = sum(len(each.extra.scores) - len(each.lost.scores) for each in samples)
    total = sum(each.count for each in samples)
    rates = Rates()
    rates.add("all boxes", abs(net), total, trials=total)
    return rates


def _one_way(
    samples: Sequence[Matched],
    noise: DetectionNoise,
    limits: Mapping[str, float],
    cutoff: Cutoff,
    factor: float,
) -> tuple[float, float]:
    """Return how far losses and gains are out of balance, and the most that rounding explains.

    Rounding moves an overlap across the NMS threshold in either direction. So samples that only
    lose boxes should be about as common as those that only gain some, however rare both are.
    """

    def count(of: Sequence[Matched]) -> tuple[int, int, int]:
        signs = [_only_change(each, limits, cutoff) for each in of]
        return abs(sum(signs)), int(np.count_nonzero(signs)), max(sum(e.count for e in of), 1)

    rate = MIN_CHANGED
    for own, weight in noise.trials:
        net, changed, total = count(own)
        beyond_chance = net - math.sqrt(2 * changed)
        rate = max(rate, MULTIPLE * weight * beyond_chance / total)
    net, changed, total = count(samples)
    share = with_chance(np.full(2, 0.5), np.full(2, changed))[0]
    by_chance = math.ceil((2 * share - 1) * changed)
    return net / total, max(rate * max(factor, 1), by_chance / total)


def _only_change(sample: Matched, limits: Mapping[str, float], cutoff: Cutoff) -> int:
    """Return 1 if boxes were added and nothing else changed, -1 if some were lost, or else 0."""
    if sample.changed(limits).any():
        return 0
    lost, added = (not cutoff.at_end(side).all() for side in (sample.lost, sample.extra))
    if lost == added:
        return 0
    return 1 if added else -1


def lost_from_list(sample: Matched, cutoff: Cutoff) -> tuple[int, int]:
    """Count the lost and the added boxes that no threshold or suppression explains."""
    return int(cutoff.unexplained(sample.lost).sum()), int(cutoff.unexplained(sample.extra).sum())


def lost_queries(sample: Matched, limits: Mapping[str, float]) -> tuple[int, int]:
    """Count the confident queries that only one model has, or that are now another detection.

    Nothing suppresses a query, so a rival box excuses none. Unsure ones are left to the rates.
    """
    errors = sample.errors
    moved = errors[BOXES] > np.maximum(limits[BOXES], MAX_RELATIVE_GAP * sample.sizes[BOXES])
    # Two classes that nearly tie can change places with no large error in either.
    relabelled = sample.relabelled & np.any([errors[part] > limits[part] for part in errors], 0)
    rescored = errors[SCORES] > max(limits[SCORES], CONFIDENT / 2)
    replaced = int((((moved | relabelled) & (sample.scores >= CONFIDENT)) | rescored).sum())
    lost, added = (int((side.scores >= CONFIDENT).sum()) for side in (sample.lost, sample.extra))
    return lost + replaced, added + replaced


def lost_boxes(
    output: str,
    samples: Sequence[Matched],
    noise: DetectionNoise,
    lost_and_added: Callable[[Matched], tuple[int, int]],
    policy: Policy,
) -> Check:
    def count(of: Sequence[Matched]) -> Array:
        return np.array([lost_and_added(each) for each in of])

    counts = count(samples)
    # A two-stage detector's ties can bring up wholly new boxes, and then the trials have some too.
    per_sample = max((count(own).sum(1).mean() * weight for own, weight in noise.trials), default=0)
    limit = policy.limit(output, "lost-boxes", MULTIPLE * per_sample * len(samples))
    worst = _worst_names(samples, counts.sum(1))
    detail = "{:,} lost and {:,} added".format(*counts.sum(0)) if counts.any() else ""
    return bounded_check("lost-boxes", output, counts.sum(), limit, worst=worst, detail=detail)


def _worst_names(samples: Sequence[Matched], counts: Array) -> list[str]:
    ranked = np.argsort(-counts, kind="stable")[: metrics.WORST]
    return [samples[index].name for index in ranked if counts[index]]
