"""Each value against its own noise, so that large values cannot hide errors in small ones.

A channel's noise has a constant part, and a part in proportion to the value. The candidate's errors
on the kept samples are divided by it, and are then summed up by channel, by order of magnitude,
and value by value.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from triton_parity.core.precision import FP16, INT8, Precision
from triton_parity.core.signature import Array
from triton_parity.validate.kinds import channel_table
from triton_parity.validate.kinds.channel_table import ChannelTable, median, rms
from triton_parity.validate.kinds.values import ValueStats
from triton_parity.validate.measure import metrics
from triton_parity.validate.measure.output_kinds import PROBABILITIES, SIGMOID
from triton_parity.validate.reports.report import SampleResult
from triton_parity.validate.tolerance import defaults
from triton_parity.validate.tolerance.noise import MAX_RELATIVE_RMS
from triton_parity.validate.tolerance.value_trials import ValueTrial

_FP16_STEP = 2 * FP16.underflow_limit  # The distance between FP16's smallest numbers.
_FP16_SMALLEST_NORMAL = float(np.finfo(FP16.dtype).smallest_normal)
_MIN_VALUES = 16  # With fewer values that are not zero, a channel's noise is not known.
_CHANCE = 1e-4  # How often a sound candidate's noise may be underestimated, in any group.
_VALUES_PER_SAMPLE = 8  # A sample's values in one group count as this many independent ones.


@dataclass(frozen=True)
class Excess:
    """The largest error of some kind, as a multiple of its own noise."""

    ratio: float = 0
    where: str = ""
    worst: tuple[str, ...] = ()


@dataclass(frozen=True)
class OwnNoiseErrors:
    channel: Excess | None  # None for an output without channels.
    magnitude: Excess
    value: Excess


@dataclass(frozen=True)
class _ChannelNoise:
    constant: Array
    relative: Array
    overall: Array  # The rms error, whatever the value.

    def of(self, sizes: Array) -> Array:
        return np.asarray(np.maximum(self.constant, self.relative * sizes))


def measure(
    output: str,
    stats: ValueStats,
    first: Sequence[SampleResult],
    worst: Sequence[SampleResult],
    trials: Sequence[ValueTrial],
    *,
    is_simulated: bool,
    precision: Precision,
    factor: float,
) -> OwnNoiseErrors | None:
    """Return None if no kept sample can be compared.

    `factor` scales the noise of `precision`, which is the one that the trials round to.
    """
    table = channel_table.build(output, stats, first)
    if table is None:
        return None
    errors_of = [_errors_by_sample(trial) for trial in trials]
    simulated = [
        table.arrange([errors.get(id(each)) for each in table.samples]) * np.float32(trial.weight)
        for trial, errors in zip(trials, errors_of, strict=True)
    ]
    sizes = np.abs(table.expected)
    # Zeros that both models give, as after a ReLU, say nothing about the noise.
    sizes[(sizes == 0) & (table.errors == 0)] = np.nan
    noise = _fit(sizes, simulated)
    if not is_simulated:
        noise = _with_defaults(noise, sizes, stats.layout.kind)
    noise = _with_floors(noise, sizes, precision, stats.layout.kind)

    scale = noise.of(sizes)
    ratios = np.abs(table.errors) / scale / factor
    usual = [np.abs(each) / scale for each in simulated]
    value = Excess()
    for result in {id(each): each for each in (*worst, *first)}.values():
        own = [
            (errors.get(id(result)), trial.weight)
            for trial, errors in zip(trials, errors_of, strict=True)
        ]
        found = _worst_value(output, stats, result, noise, own, factor)
        value = max(value, found, key=lambda each: each.ratio)
    return OwnNoiseErrors(
        _worst_channel(stats, table, ratios), _worst_magnitude(table, sizes, ratios, usual), value
    )


def _errors_by_sample(trial: ValueTrial) -> dict[int, Array]:
    samples = (*trial.first, *trial.worst)
    return {id(each.result): each.error for each in samples if math.isfinite(each.largest_error)}


def _fit(sizes: Array, simulated: Sequence[Array]) -> _ChannelNoise:
    """Fit the constant part on each channel's smallest quarter, and the relative on the rest."""
    small = sizes <= channel_table.quantile(sizes, 0.25)
    constant, relative, overall = np.zeros((3, sizes.shape[1]))
    for errors in simulated:
        errors = np.where(np.isnan(sizes), np.nan, errors)
        # Below its smallest normal number, FP16's error no longer shrinks with the value.
        fractions = errors / np.maximum(sizes, _FP16_SMALLEST_NORMAL)
        relative = np.maximum(relative, rms(np.where(small, np.nan, fractions)))
        # Rounded weights shift a channel alike in all samples, and by chance that shift is small.
        total, scatter = rms(errors), rms(errors - channel_table.mean(errors))
        with_shift = scatter * _middle(total / np.where(scatter > 0, scatter, np.nan))
        growth = np.maximum(1, with_shift / np.where(total > 0, total, np.inf))
        constant = np.maximum(constant, growth * rms(np.where(small, errors, np.nan)))
        overall = np.maximum(overall, growth * total)
    return _ChannelNoise(constant, relative, overall)


def _with_defaults(noise: _ChannelNoise, sizes: Array, kind: str) -> _ChannelNoise:
    """Raise noise that no simulation measured to the default for each channel's size."""
    own_sizes = least = channel_table.quantile(sizes, 0.25)
    has_trial = bool(noise.overall.any())
    # A small channel among many may be a difference of large values, and as noisy as those.
    if has_trial:
        size_per_noise = own_sizes / np.where(noise.constant > 0, noise.constant, np.nan)
        least = np.maximum(own_sizes, noise.constant * _middle(size_per_noise))
    elif len(own_sizes) > channel_table.FEW_CHANNELS and kind not in (PROBABILITIES, SIGMOID):
        least = np.maximum(own_sizes, _middle(own_sizes))
    # With no trial at all, only what would be more than rounding in any model can be told.
    fraction = defaults.TYPICAL if has_trial else MAX_RELATIVE_RMS
    return _ChannelNoise(
        np.maximum(noise.constant, fraction * least),
        np.maximum(noise.relative, fraction),
        np.maximum(noise.overall, fraction * np.maximum(least, rms(sizes))),
    )


def _with_floors(
    noise: _ChannelNoise, sizes: Array, precision: Precision, kind: str
) -> _ChannelNoise:
    """Raise a channel's noise to the other channels' where its own may be low by chance."""
    rounding = precision.rounding_error if precision.is_float else 0
    relative = np.maximum(noise.relative, max(rounding, _middle(noise.relative)))
    usual = _middle(noise.overall)
    is_unknown = (sizes > 0).sum(0) < min(_MIN_VALUES, len(sizes))
    constant = np.maximum(noise.constant, np.where(is_unknown, usual, 0)).clip(min=_FP16_STEP)
    if precision is INT8:  # A CPU's form stores the output itself in 8 bits.
        peaks = 1 if kind in (PROBABILITIES, SIGMOID) else np.nan_to_num(sizes).max(0)
        constant = np.maximum(constant, defaults.INT8_STEP / 4 * peaks)
    is_wide = sizes.shape[1] > channel_table.FEW_CHANNELS
    overall = np.maximum(noise.overall, constant).clip(min=usual if is_wide else 0)
    return _ChannelNoise(*(each.astype(sizes.dtype) for each in (constant, relative, overall)))


def _middle(values: Array) -> float:
    """Return the median of the values above zero, or 0."""
    positive = values[values > 0]
    return float(np.median(positive)) if positive.size else 0


def _allowance(counts: Array, sample_count: int) -> Array:
    """Return how far chance can raise the ratio of the worst of these groups of values.

    Among many groups, one has an unusually large shift. And with few values, the simulated errors
    can all be small.
    """
    independent = np.clip(counts, 1, _VALUES_PER_SAMPLE * sample_count) / 2
    among_many = math.sqrt(2 * math.log(100 * len(counts))) / 2
    return np.asarray(among_many * (len(counts) / _CHANCE) ** (1 / independent))


def _worst_channel(stats: ValueStats, table: ChannelTable, ratios: Array) -> Excess | None:
    axis = stats.layout.channel_axis
    if axis is None:
        return None
    excess = median(ratios) / _allowance((~np.isnan(ratios)).sum(0), len(table.samples))
    channel = int(excess.argmax())
    where = f"column {channel}" if table.ndim == 2 else f"channel {channel} of axis {axis - 1}"
    return Excess(float(excess[channel]), where)


def _worst_magnitude(
    table: ChannelTable, sizes: Array, ratios: Array, usual: Sequence[Array]
) -> Excess:
    known = ~np.isnan(ratios) & (sizes > 0)
    if not known.any():
        return Excess()
    exponents = np.frexp(sizes[known])[1]
    order = np.argsort(exponents.astype(np.int16), kind="stable")
    bands, starts, counts = np.unique(exponents[order], return_index=True, return_counts=True)

    def by_band(values: Array) -> Array:
        parts = np.split(np.nan_to_num(values[known][order]), starts[1:])
        return np.array([np.median(part) for part in parts])

    # Where the fitted noise is too low for the trials themselves, it is raised to theirs.
    too_low = np.max([np.ones(len(bands)), *map(by_band, usual)], axis=0)
    excess = by_band(ratios) / too_low / _allowance(counts, len(table.samples))
    band = int(excess.argmax())
    high = math.ldexp(1, min(int(bands[band]), 1023))
    return Excess(float(excess[band]), f"values of {high / 2:.2g} to {high:.2g}")


def _worst_value(
    output: str,
    stats: ValueStats,
    result: SampleResult,
    noise: _ChannelNoise,
    simulated: Sequence[tuple[Array | None, float]],
    factor: float,
) -> Excess:
    layout = stats.layout
    aligned = channel_table.aligned(output, stats, result)
    if aligned is None or not aligned.errors.any():
        return Excess()
    expected, errors = layout.by_channel(aligned.expected), layout.by_channel(aligned.errors)
    fitted = np.maximum(
        noise.overall, np.maximum(noise.relative, defaults.TYPICAL) * np.abs(expected)
    )
    # An outlier's small values are differences of large ones, so its noise grows with its size.
    scale = fitted * np.float32(10.0 ** min(stats.group_of(result, output), 30))
    for own, weight in simulated:
        if own is not None and own.shape == aligned.errors.shape:
            own = np.abs(layout.by_channel(own)) * np.float32(weight)
            # A sample or a position that is noisy in a trial is noisy in all its values.
            squares = metrics.mean_square(own / fitted)
            noisier = np.sqrt(np.maximum(squares, squares.mean())).astype(own.dtype)
            scale = np.maximum(scale, np.maximum(own, fitted * noisier[:, None]))
    with np.errstate(all="ignore"):
        ratios = np.nan_to_num(np.abs(errors) / scale, posinf=0)
    place = np.unravel_index(ratios.argmax(), ratios.shape)
    where = f"{expected[place] + errors[place]:.4g} in place of {expected[place]:.4g}"
    return Excess(float(ratios[place]) / factor, where, result.sample.names)
