"""Holding how often something changed against how often rounding changes it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from triton_parity.core.signature import Array
from triton_parity.validate.checks.policy import Policy
from triton_parity.validate.kinds.rates import Rates
from triton_parity.validate.reports.report import Check, bounded_check
from triton_parity.validate.tolerance.limits import MULTIPLE

CHANCE = 1e-4  # How often chance may fail a sound candidate, in any of the groups.
# Trials that saw no change in a group of n still allow a rate of 1/n, up to this.
_MAX_UNSEEN = 0.05
_MAX_RATE = 0.95
_CANNOT_FAIL = 1 - 1e-9


@dataclass(frozen=True)
class RateNoise:
    """The trials' rates with their weights, and the bounds on the rate that they may give."""

    trials: Sequence[tuple[Rates, float]]
    least: float
    most: float
    factor: float  # The judged precision's rounding error, as a multiple of FP16's.

    def of(self, group: str) -> float:
        rates = [self.least]
        for trial, weight in self.trials:
            unseen = min(1 / max(trial[group].total, 1), _MAX_UNSEEN)
            rates.append(trial[group].fraction * weight + unseen)
        # Exact ties break either way at any precision, so a finer one lowers no rate below `least`.
        return min(max(max(rates) * self.factor, self.least), self.most)


def rate_check(
    name: str, output: str, rates: Rates, noise: RateNoise, policy: Policy, worst: Sequence[str]
) -> Check:
    """Check the group that is nearest to failing."""
    groups = rates.groups
    if not groups:
        return Check(name, "not applicable", output, detail="there is nothing to count")
    values = np.array([rates[group].fraction for group in groups])
    allowed = np.array([min(MULTIPLE * noise.of(group), _MAX_RATE) for group in groups])
    limits = with_chance(allowed, np.array([rates[group].trials for group in groups]))
    if (given := policy.given(output, name)) is not None:
        limits = np.full(len(groups), given)
    # A group that is too small to fail says nothing, even if all of it changed.
    index = int(np.where(limits < _CANNOT_FAIL, values / np.maximum(limits, 1e-12), -1).argmax())
    rate = rates[groups[index]]
    detail = f"{rate.changed:,} of {rate.total:,} in {groups[index]}" if rate.changed else ""
    return bounded_check(name, output, values[index], limits[index], worst=worst, detail=detail)


def with_chance(rates: Array, trials: Array) -> Array:
    """Return the highest fractions that chance gives at these rates, by Chernoff's bound."""
    surprise = math.log(len(rates) / CHANCE)
    low, high = rates, np.ones(len(rates))
    for _ in range(40):
        middle = (low + high) / 2
        divergence = middle * np.log(middle / rates)
        divergence += (1 - middle) * np.log((1 - middle) / (1 - rates))
        is_plausible = trials * divergence <= surprise
        low, high = np.where(is_plausible, middle, low), np.where(is_plausible, high, middle)
    return high
