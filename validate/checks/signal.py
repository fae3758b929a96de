"""The checks that a candidate keeps an output's signal: its variation from input to input.

These need no simulation. They catch a precision that is too coarse for the output, which a
simulation of the same precision would excuse.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from triton_parity.core.precision import BF16, FP16, INT8
from triton_parity.core.signature import Array
from triton_parity.validate.checks.policy import Policy
from triton_parity.validate.kinds import channel_table
from triton_parity.validate.kinds.channel_table import ChannelTable, mean, rms
from triton_parity.validate.kinds.values import ValueStats
from triton_parity.validate.measure import metrics, output_kinds
from triton_parity.validate.reports.report import Check, SampleResult, bounded_check

_MIN_SAMPLES = 8
_MIN_DISTINCT = 8  # A channel with fewer different values has no spread to speak of.
_MAX_ERROR = 0.25  # As a fraction of the spread.
# Most logits, and most of many channels, are ones that the data hardly move. INT8's ordinary noise
# is a large part of such a spread, so there it fails only if it is all of it.
_MAX_INT8_ERROR = 1.0
_MAX_GAIN = 0.02
_STANDARD_ERRORS = 5
_OFFSET = 3  # A mean of this many times the spread hides errors in the spread from other checks.
# Values this near to 0 or 1 are a saturated sigmoid's, whose spread no precision keeps.
_SATURATED = 0.01
_KERNEL_NOISE = 1e-6  # A spread below this fraction of the mean is FP32's own rounding.
_MIN_COARSE_VALUES = 32


def checks(
    output: str, stats: ValueStats, samples: Sequence[SampleResult], factor: float, policy: Policy
) -> Iterator[Check]:
    table = channel_table.build(output, stats, samples)
    if table is None:
        return
    if factor < BF16.noise_factor and policy.given(output, "typical-error") is None:
        yield from _resolution(output, table)
    if len(table.samples) >= _MIN_SAMPLES and stats.layout.kind != output_kinds.PROBABILITIES:
        yield from _against_spread(output, table, stats.layout.kind, factor, policy)


def _resolution(output: str, table: ChannelTable) -> Iterator[Check]:
    """Fail a candidate whose values are all BF16 numbers, where the reference's are not."""
    known = ~np.isnan(table.expected)
    expected = table.expected[known]
    actual = (expected + table.errors[known])[~_is_bf16(expected)]
    if len(np.unique(actual[:10_000])) < _MIN_COARSE_VALUES:
        return
    # Adding the error back is inexact where the two values are far apart.
    if _is_bf16(actual).mean() > 0.99:
        yield Check("resolution", "fail", output, detail="its values are BF16 numbers")
    else:
        yield Check("resolution", "pass", output)


def _is_bf16(values: Array) -> Array:
    with np.errstate(over="ignore"):
        return np.asarray(values.astype(BF16.dtype).astype(values.dtype) == values)


def _distinct(table: Array) -> Array:
    ordered = np.sort(table, 0)
    return np.asarray((ordered[1:] > ordered[:-1]).sum(0) + 1)


def _against_spread(
    output: str, table: ChannelTable, kind: str, factor: float, policy: Policy
) -> Iterator[Check]:
    offset = mean(table.expected)
    signal, errors = table.expected - offset, table.errors - mean(table.errors)
    spread, size = rms(signal), np.abs(offset)
    is_saturated = (spread < _SATURATED) & (np.abs(size - 1) < _SATURATED)
    is_saturated |= rms(table.expected) < _SATURATED**2
    varies = (spread > _KERNEL_NOISE * size) & (_distinct(table.expected) >= _MIN_DISTINCT)
    judged = varies & ~is_saturated
    if not judged.any():
        return
    spread = np.where(judged, spread, np.inf)

    fractions = rms(table.errors) / spread
    channel = _telling_channel(fractions, judged)
    where = f"values of {offset[channel]:.6g} ± {spread[channel]:.2g}"
    if len(spread) > 1:
        where += f" in channel {channel}"
    is_mostly_idle = kind == output_kinds.LOGITS or len(spread) > channel_table.FEW_CHANNELS
    most = _MAX_INT8_ERROR if is_mostly_idle and factor >= INT8.noise_factor else _MAX_ERROR
    limit = policy.limit(output, "signal-error", most)
    detail = f"of the spread of {where}"
    yield bounded_check("signal-error", output, fractions[channel], limit, detail=detail)

    # Values that round to the same number have related errors, so they count once.
    with np.errstate(over="ignore"):
        counts = _distinct(table.expected.astype(FP16.dtype).astype("f4"))
    has_offset = judged & (size > _OFFSET * spread) & (counts >= _MIN_DISTINCT)
    if has_offset.any():
        gains = mean(errors * (signal / spread)) / spread
        uncertainty = rms(errors - gains * signal) / spread / np.sqrt(counts)
        limits = _MAX_GAIN * max(factor, 1) + _STANDARD_ERRORS * uncertainty
        channel = _telling_channel(np.abs(gains) / np.maximum(limits, metrics.TINY), has_offset)
        limit = policy.limit(output, "signal-gain", limits[channel])
        detail = f"the variation around {offset[channel]:.6g} is scaled by {1 + gains[channel]:.4g}"
        yield bounded_check("signal-gain", output, abs(gains[channel]), limit, detail=detail)


def _telling_channel(scores: Array, judged: Array) -> int:
    """Return the worst of a few channels. Of many, where one matters little, return the median."""
    channels = np.flatnonzero(judged)
    ranked = channels[np.argsort(scores[channels])]
    is_wide = len(scores) > channel_table.FEW_CHANNELS
    return int(ranked[(len(ranked) - 1) // 2] if is_wide else ranked[-1])
