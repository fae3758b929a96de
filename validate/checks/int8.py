"""The checks on an INT8 file's ranges and weights. They catch what INT8's own noise hides."""

from collections.abc import Iterator

import numpy as np

from triton_parity.core.signature import Array
from triton_parity.validate.checks.numeric import nearest_to_failing
from triton_parity.validate.checks.policy import Policy
from triton_parity.validate.checks.rate_limits import CHANCE, with_chance
from triton_parity.validate.measure.int8_findings import Int8Findings
from triton_parity.validate.measure.int8_ranges import CLIPPED_RMS, OTHER, HeldRanges
from triton_parity.validate.reports.report import Check, bounded_check
from triton_parity.validate.tolerance.limits import INT8_MULTIPLE, Tolerances

CLIPPING, WIDTH, NOISE = CHECKS = ("range-clipping", "range-width", "range-noise")
WEIGHTS = "weight-error"

# A range clips a sample if it cuts this fraction of its values, and CLIPPED_RMS of their rms.
_CLIPPED_VALUES = 0.01
# Honest ranges clip this fraction of the samples at most. Min-max on n samples leaves 1 in n + 1,
# and the 99.9th percentile leaves 0.1% of all values, so 1% of the values of 1 sample in 10.
_CLIPPED_SAMPLES = 0.1
MAX_WIDTH = 10  # This leaves fewer than 5 of the 8 bits.
_FITTED_PARAMETERS = 2


def checks(found: Int8Findings, tolerances: Tolerances, policy: Policy) -> Iterator[Check]:
    if found.held is None:
        yield from (Check(name, "not applicable", detail=found.not_held) for name in CHECKS)
        return
    yield _clipping(found.held, policy)
    yield _width(found.held, policy)
    yield _noise(found.held, policy)
    for output, errors in found.held.errors.items():
        # Clipping widens the tolerance of `typical-error`, and has no part in this error.
        noise = tolerances.values[output]
        if noise.unclipped and policy.given(output, "typical-error") is None:
            limit = policy.limit(output, WEIGHTS, INT8_MULTIPLE * noise.unclipped)
            yield bounded_check(WEIGHTS, output, min(errors.in_floats, errors.as_it_is), limit)


def often_clipped(held: HeldRanges) -> int | None:
    """Return the range that takes much of the rms of more samples than an honest min-max does."""
    seen = held.on_data
    shares = (seen.cut_squares > CLIPPED_RMS**2 * seen.squares).mean(0)
    return int(shares.argmax()) if shares.max() > INT8_MULTIPLE * _CLIPPED_SAMPLES else None


def clipped_samples(held: HeldRanges) -> Array:
    """Return the share of the first samples that each range clips."""
    seen = held.on_data
    is_clipped = seen.cut_count > _CLIPPED_VALUES * seen.count
    return np.asarray((is_clipped & (seen.cut_squares > CLIPPED_RMS**2 * seen.squares)).mean(0))


def _clipping(held: HeldRanges, policy: Policy) -> Check:
    seen, count = held.on_data, len(held.ranges)
    shares, samples = clipped_samples(held), len(seen.count)
    rates = np.full(count, INT8_MULTIPLE * _CLIPPED_SAMPLES)
    limit = policy.limit(None, CLIPPING, with_chance(rates, np.full(count, samples))[0])
    index = int(shares.argmax())
    detail = f"of {samples} sample(s) are clipped; {held.describe(index)}"
    return bounded_check(
        CLIPPING, None, shares[index], limit, detail=detail if shares.any() else ""
    )


def _width(held: HeldRanges, policy: Policy) -> Check:
    """Go by the first range and the median one. A layer may well be silent on these few samples."""
    widths = held.widths
    index = max(0, int(np.argsort(widths)[(len(widths) - 1) // 2]), key=lambda at: widths[at])
    detail = f"times as wide as needed; {held.describe(index)}"
    limit = policy.limit(None, WIDTH, MAX_WIDTH)
    return bounded_check(WIDTH, None, widths[index], limit, detail=detail)


def _noise(held: HeldRanges, policy: Policy) -> Check:
    def check(value: float, limit: float, detail: str) -> Check:
        return bounded_check(NOISE, None, value, policy.limit(None, NOISE, limit), detail=detail)

    found = []
    nearest, free = held.nearest_noise(), len(held.reaches) - _FITTED_PARAMETERS
    if nearest and free > 0:
        name, ratio = nearest
        # With k free ranges, a misfit that is r times smaller is r**k times as likely.
        limit = max(CHANCE ** (-1 / free), OTHER)
        detail = f"times as well as the data, {name} explains its {len(held.reaches)} ranges"
        found.append(check(ratio, limit, detail))
    if held.first_is_gaussian:
        detail = f"times the data's bound, as for Gaussian noise; {held.describe(0)}"
        found.append(check(held.widths[0], OTHER, detail))
    if not found:
        detail = "it takes 8 samples, 3 ranges, and an input of amounts to tell noise from data"
        return Check(NOISE, "not applicable", detail=detail)
    return nearest_to_failing(found)
