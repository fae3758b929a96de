"""The kept samples of one floating-point output, as a table with a column for each channel."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from triton_parity.core.signature import Array
from triton_parity.validate.kinds.values import Aligned, ValueLayout, ValueStats
from triton_parity.validate.reports.report import SampleResult

# With up to this many channels, each is a quantity of its own. More are features of one kind.
FEW_CHANNELS = 16
_MAX_VALUES = 1 << 20  # Beyond this, the table holds a repeatable choice of each sample's rows.


@dataclass(frozen=True)
class ChannelTable:
    """`expected` and `errors` are [positions, channels], with NaN where a value does not count."""

    layout: ValueLayout
    samples: list[SampleResult]
    shapes: list[tuple[int, ...]]
    positions: list[Array]  # The rows that were chosen of each sample.
    expected: Array
    errors: Array

    @property
    def ndim(self) -> int:
        return len(self.shapes[0])

    def arrange(self, arrays: Sequence[Array | None]) -> Array:
        """Lay out other values of the same samples, with NaN for a sample that has none."""
        parts = []
        for array, shape, chosen in zip(arrays, self.shapes, self.positions, strict=True):
            if array is None or array.shape != shape:
                parts.append(np.full((len(chosen), self.expected.shape[1]), np.nan, np.float32))
            else:
                parts.append(self.layout.by_channel(array)[chosen])
        return np.concatenate(parts)


def aligned(output: str, stats: ValueStats, result: SampleResult) -> Aligned | None:
    """Line up one sample, or return None if it has no values with the usual channels."""
    expected, actual = result.expected[output], result.actual.get(output)
    if actual is None or actual.shape != expected.shape or not expected.size:
        return None
    if not stats.layout.has_channels(expected):
        return None
    return stats.layout.align(result.sample.inputs, expected, actual)


def build(output: str, stats: ValueStats, samples: Sequence[SampleResult]) -> ChannelTable | None:
    """Tabulate the samples of ordinary size, or return None if there is none."""
    layout, rng = stats.layout, np.random.default_rng(0)
    most_rows = max(1, _MAX_VALUES // len(layout.channel_sizes) // max(len(samples), 1))
    kept, shapes, positions, expected, errors = [], [], [], [], []
    for result in samples:
        both = aligned(output, stats, result)
        if (
            both is None
            or layout.size_groups(result.sample.inputs, both)[0] != stats.ordinary_group
        ):
            continue
        values, changes = layout.by_channel(both.expected), layout.by_channel(both.errors)
        chosen = np.arange(len(values))
        if len(values) > most_rows:
            chosen = np.sort(rng.choice(len(values), most_rows, replace=False))
        counts = np.isfinite(changes[chosen])
        if both.counted is not None:
            counts &= layout.by_channel(both.counted)[chosen]
        kept.append(result)
        shapes.append(both.expected.shape)
        positions.append(chosen)
        expected.append(np.where(counts, values[chosen], np.nan))
        errors.append(np.where(counts, changes[chosen], np.nan))
    if not kept:
        return None
    return ChannelTable(
        layout, kept, shapes, positions, np.concatenate(expected), np.concatenate(errors)
    )


def mean(table: Array) -> Array:
    """Return each column's mean. Like the functions below, it skips NaN, and gives 0 for none."""
    known = ~np.isnan(table)
    return np.asarray(table.sum(0, "f8", where=known) / np.maximum(known.sum(0), 1))


def rms(table: Array) -> Array:
    with np.errstate(over="ignore"):
        return np.asarray(np.sqrt(mean(np.square(table, dtype="f8"))))


def quantile(table: Array, fraction: float) -> Array:
    counts = (~np.isnan(table)).sum(0)
    ranks = (np.maximum(counts - 1, 0) * fraction).astype(int)
    return np.where(counts > 0, np.sort(table, 0)[ranks, np.arange(table.shape[1])], 0)


def median(table: Array) -> Array:
    return quantile(table, 0.5)
