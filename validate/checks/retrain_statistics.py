"""The statistics of `--retrained`: is the new model no worse, overall and on each class?

docs/retraining.md explains the choices, and benchmarks/retrain_error_rates.py measures them.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Literal

from triton_parity.validate.measure.paired_outcomes import Counts

Outcome = Literal["no worse", "worse", "unknown"]

# A failure stands in the repository, so it takes more evidence than a pass.
_CONFIDENCE_TO_PASS = 0.95
_CONFIDENCE_TO_FAIL = 0.99
# Two sound trainings trade a few points between their classes.
DEFAULT_CLASS_DROP = 0.10
# The chance, over all classes together, below which a class counts as lost, and as in doubt.
_CHANCE_TO_FAIL = 0.01
_CHANCE_TO_DOUBT = 0.05
# How alike the classes' rates of churn are taken to be: the sum of a beta's two parameters.
_CHURN_CONCENTRATION = 10
_MIN_CHURN = 0.01
_POWER = 0.8  # The chance that the number of samples that a report asks for settles the question.
_MOST_SAMPLES = 10**9
_NORMAL = NormalDist()


@dataclass(frozen=True)
class AccuracyFinding:
    outcome: Outcome
    interval: tuple[float, float]
    confidence: float
    samples_needed: int | None  # For an unknown outcome, unless no number would do.


@dataclass(frozen=True)
class ClassFinding:
    outcome: Outcome
    allowed_drop: float
    chance: float  # Of a loss as large in any of the classes, if the retrain is sound.
    samples_needed: int | None  # Of this class, for an unknown outcome.
    could_show_loss: bool  # False if it has so few samples that losing them all would pass.


def _score(samples: float, lost: float, gained: float, change: float) -> float:
    """Return Tango's (1998) z-score: how far the observed change lies above a supposed one."""
    linear = (2 * samples - gained + lost) * change - gained - lost
    constant = -lost * change * (1 - change)
    # The likeliest rate of losses, if the supposed change is the true one.
    loss_rate = (math.sqrt(max(linear**2 - 8 * samples * constant, 0)) - linear) / (4 * samples)
    variance = samples * (2 * loss_rate + change * (1 - change))
    return (gained - lost - samples * change) / math.sqrt(max(variance, 1e-300))


def _z(confidence: float) -> float:
    return _NORMAL.inv_cdf((1 + confidence) / 2)


def interval(counts: Counts, confidence: float) -> tuple[float, float]:
    """Return Tango's score interval for the change. It has a width even if no sample changed."""

    def end(outside: float) -> float:
        inside = counts.change
        for _ in range(50):
            middle = (inside + outside) / 2
            if abs(_score(counts.samples, counts.lost, counts.gained, middle)) < _z(confidence):
                inside = middle
            else:
                outside = middle
        return outside

    return end(-1), end(1)


def _outcome(score: float) -> Outcome:
    if score >= _z(_CONFIDENCE_TO_PASS):
        return "no worse"
    return "worse" if score <= -_z(_CONFIDENCE_TO_FAIL) else "unknown"


def judge_accuracy(counts: Counts, max_drop: float) -> AccuracyFinding:
    """The outcome is unknown exactly if the interval has `-max_drop` inside it."""
    outcome = _outcome(_score(counts.samples, counts.lost, counts.gained, -max_drop))
    confidence = _CONFIDENCE_TO_FAIL if counts.change < -max_drop else _CONFIDENCE_TO_PASS
    needed = _samples_needed(counts, max_drop) if outcome == "unknown" else None
    return AccuracyFinding(outcome, interval(counts, confidence), confidence, needed)


def _samples_needed(counts: Counts, max_drop: float) -> int | None:
    """Return the number that settles both the observed change and none, at the observed churn.

    A change that was seen on too few samples may well be luck, so it is not counted on.
    """

    def to_settle(loss_rate: float, gain_rate: float) -> int | None:
        def is_enough(samples: int) -> bool:
            lost, gained = samples * loss_rate, samples * gain_rate
            distance = abs(gained - lost + samples * max_drop)  # From the limit, in samples.
            bad_luck = _NORMAL.inv_cdf(_POWER) * math.sqrt(lost + gained)
            if distance <= bad_luck:
                return False
            score = _score(samples, lost, gained, -max_drop)
            return _outcome(score * (1 - bad_luck / distance)) != "unknown"

        return _least(is_enough)

    loss_rate, gain_rate = counts.lost / counts.samples, counts.gained / counts.samples
    even = (loss_rate + gain_rate) / 2
    needed = max(to_settle(loss_rate, gain_rate) or 0, to_settle(even, even) or 0)
    return needed if needed > counts.samples else None


def _least(is_enough: Callable[[int], bool]) -> int | None:
    """Return the least number that is enough, if there is one within reason."""
    too_few, enough = 0, _MOST_SAMPLES
    if not is_enough(enough):
        return None
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        if is_enough(middle):
            enough = middle
        else:
            too_few = middle
    return enough


def judge_classes(
    classes: Mapping[int, Counts], max_drop: float, class_drop: float | None = None
) -> dict[int, ClassFinding]:
    """Look for a class that lost more than `class_drop`, or than the default if that is None."""
    all_right = sum(counts.old_right for counts in classes.values())
    all_lost = sum(counts.lost for counts in classes.values())
    findings = {}
    for label, counts in classes.items():
        # The share of their right answers that the other classes lost, by the rule of succession.
        churn = (all_lost - counts.lost + 1) / (all_right - counts.old_right + 2)
        allowed = class_drop
        if allowed is None:
            half_its_accuracy = counts.old_right / counts.samples / 2
            allowed = max(max_drop, min(DEFAULT_CLASS_DROP, half_its_accuracy))
        findings[label] = _judge_class(counts, allowed, churn, len(classes))
    return findings


def _judge_class(counts: Counts, allowed: float, churn: float, class_count: int) -> ClassFinding:
    def chance_of(seen: Counts) -> float:
        if -seen.change <= allowed:
            return 1
        paired = _NORMAL.cdf(_score(seen.samples, seen.lost, seen.gained, -allowed))
        # Bonferroni's correction, for two tests of each class.
        return min(1, 2 * class_count * min(paired, _chance_of_collapse(seen, churn)))

    chance = chance_of(counts)
    all_lost = replace(counts, lost=counts.old_right, gained=0)
    could_show_loss = -all_lost.change <= allowed or chance_of(all_lost) <= _CHANCE_TO_DOUBT
    if chance <= _CHANCE_TO_FAIL:
        return ClassFinding("worse", allowed, chance, None, could_show_loss)
    if chance > _CHANCE_TO_DOUBT:
        return ClassFinding("no worse", allowed, chance, None, could_show_loss)
    factor = next((n for n in range(2, 100) if chance_of(counts.times(n)) <= _CHANCE_TO_FAIL), 100)
    return ClassFinding("unknown", allowed, chance, factor * counts.samples, could_show_loss)


def _chance_of_collapse(counts: Counts, churn: float) -> float:
    """Return the chance that churn takes this many of a class's right answers, if that is most.

    The paired test knows nothing of the other classes, and so needs a dozen samples to see even a
    total loss. Here a class's rate of churn is drawn from a wide beta distribution around theirs.
    """
    right, net_loss = counts.old_right, counts.lost - counts.gained
    if 2 * net_loss <= right:
        return 1
    # A class that the old model often gets wrong is hard, and churns more.
    rate = max(churn, _MIN_CHURN, (1 - right / counts.samples) / 2)
    a, b = rate * _CHURN_CONCENTRATION, (1 - rate) * _CHURN_CONCENTRATION

    def log_beta(x: float, y: float) -> float:
        return math.lgamma(x) + math.lgamma(y) - math.lgamma(x + y)

    def beta_binomial(lost: int) -> float:
        ways = -math.log(right + 1) - log_beta(lost + 1, right - lost + 1)
        return math.exp(ways + log_beta(lost + a, right - lost + b) - log_beta(a, b))

    return sum(map(beta_binomial, range(net_loss, right + 1)))
