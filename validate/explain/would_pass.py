"""The `--tolerance` flags under which a failed candidate would pass."""

import math
from collections.abc import Sequence

from triton_parity.validate.checks.policy import ADJUSTABLE_CHECKS
from triton_parity.validate.reports.report import Check

# Tolerances on agreement are rounded down to a hundredth of a percent.
_AGREEMENT_STEP = 1e-4


def tolerances_that_pass(checks: Sequence[Check]) -> dict[str, float]:
    """Return a tolerance for each failed check, or nothing if one of them cannot be adjusted."""
    has_several_outputs = len({check.output for check in checks if check.output}) > 1
    tolerances = {}
    for check in checks:
        if not check.failed:
            continue
        value = check.value
        if check.name not in ADJUSTABLE_CHECKS or value is None or not math.isfinite(value):
            return {}
        key = f"{check.output}.{check.name}" if has_several_outputs and check.output else check.name
        tolerances[key] = _just_below(value) if check.at_least else _just_above(value)
    return tolerances


def _just_above(value: float) -> float:
    """Round up to two significant digits."""
    step = 10 ** (math.floor(math.log10(value)) - 1)
    return float(f"{(math.floor(value / step) + 1) * step:.4g}")


def _just_below(value: float) -> float:
    steps = max(math.ceil(value / _AGREEMENT_STEP) - 1, 0)
    return float(f"{steps * _AGREEMENT_STEP:.4g}")
