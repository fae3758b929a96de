"""The `--tolerance` flags under which a candidate that narrowly failed would pass."""

import math
from collections.abc import Sequence
from dataclasses import replace

from triton_parity.validate.checks import int8
from triton_parity.validate.checks.policy import ADJUSTABLE_CHECKS, Policy
from triton_parity.validate.checks.verdict import Observations, judge
from triton_parity.validate.reports.report import Check
from triton_parity.validate.tolerance.rate_noise import MAX_RATE

# A near miss is at most this many times its tolerance. Anything more is no matter of tolerances.
_NEAR_MISS = 2
# Tolerances on agreement are rounded down to a hundredth of a percent.
_AGREEMENT_STEP = 1e-4
_ROUNDS = 3
# These fractions have wide tolerances on few samples, so twice as much can be most of the output.
_FRACTIONS = (
    "changed-values",
    "changed-classes",
    "ranking-overlap",
    "ranking-order",
    "row-count",
    "changed-boxes",
    "box-count",
)


def tolerances_that_pass(
    seen: Observations, checks: Sequence[Check], policy: Policy
) -> dict[str, float]:
    """Return a tolerance for each failed check, or nothing unless all are near misses."""
    has_several_outputs = len({check.output for check in checks if check.output}) > 1
    tolerances: dict[str, float] = {}
    # One tolerance can change another check, so the result is judged again.
    for _ in range(_ROUNDS):
        failed = [check for check in checks if check.failed]
        if not failed:
            return tolerances
        for check in failed:
            if check.value is None or not _is_near_miss(check):
                return {}
            qualified = f"{check.output}.{check.name}"
            names_output = check.output and (has_several_outputs or qualified in policy.tolerances)
            value = _just_below(check.value) if check.at_least else _just_above(check.value)
            tolerances[qualified if names_output else check.name] = value
        checks = judge(seen, replace(policy, tolerances={**policy.tolerances, **tolerances}))
    return {}


def _is_near_miss(check: Check) -> bool:
    if check.name not in ADJUSTABLE_CHECKS or check.value is None or check.limit is None:
        return False
    if check.name == "ranking-shift":
        return False  # An item that is lost altogether moves only to the end of the list.
    if check.name in (*int8.CHECKS, int8.WEIGHTS):
        return False  # These show a wrong calibration or other weights, however narrowly.
    if check.name in _FRACTIONS and check.value > MAX_RATE:
        return False
    if check.at_least:
        return 1 - check.value <= _NEAR_MISS * (1 - check.limit)
    return check.value <= _NEAR_MISS * check.limit


def _just_above(value: float) -> float:
    """Round up to two significant digits."""
    step = 10 ** (math.floor(math.log10(value)) - 1)
    return float(f"{(math.floor(value / step) + 1) * step:.4g}")


def _just_below(value: float) -> float:
    steps = max(math.ceil(value / _AGREEMENT_STEP) - 1, 0)
    return float(f"{steps * _AGREEMENT_STEP:.4g}")
