"""Floating-point outputs: which values count, and their errors over a data set."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from triton_parity.core import masked_outputs
from triton_parity.core.datasets.batches import Batch
from triton_parity.core.signature import Array, Arrays
from triton_parity.validate.kinds.classes import ClassDecisions
from triton_parity.validate.kinds.padding import Padding
from triton_parity.validate.kinds.sequences import Vectors
from triton_parity.validate.kinds.sigmoid import SigmoidDecisions
from triton_parity.validate.measure import metrics, output_kinds
from triton_parity.validate.measure.metrics import ClassMeans, ResultOf, Series, Worst
from triton_parity.validate.reports.report import SampleResult

# A sample is ordinary if its inputs and this output are at most this many times the usual size.
_ORDINARY_SIZE = 3
# This fraction of the samples, the smallest, give the scale of the whole output.
_BULK = 0.99


@dataclass(frozen=True)
class Aligned:
    """One output of a batch. Both arrays are zero where a value does not count."""

    expected: Array
    errors: Array
    counted: Array | None = None  # None if every value counts.
    padded: int = 0  # The number of values at padded positions.
    masked: int = 0  # The number of masks and infinities that both sides have.
    mask_faults: Array | None = None  # For each sample, the masks that the candidate lacks.

    def take(self, rows: Array) -> "Aligned":
        if len(rows) == len(self.expected):
            return self
        counted = None if self.counted is None else self.counted[rows]
        return Aligned(self.expected[rows], self.errors[rows], counted)

    @property
    def sizes(self) -> Array:
        """The rms of each sample's expected values."""
        squares = metrics.mean_square(self.expected)
        if self.counted is not None:
            squares = squares / np.maximum(metrics.flat(self.counted).mean(1), metrics.TINY)
        return np.asarray(np.sqrt(squares))


def align(expected: Array, actual: Array, real: Array | None = None) -> Aligned:
    """Subtract two answers, leaving out masks, shared infinities, and what is not `real`."""
    dtype = np.result_type(expected, actual, np.float32)
    expected, actual = expected.astype(dtype, copy=False), actual.astype(dtype, copy=False)
    with np.errstate(all="ignore"):
        errors = actual - expected
    is_mask = masked_outputs.find_masks(expected)
    # FP32's largest number stands for infinity, as at RT-DETR's anchors outside the image.
    is_largest = expected == np.finfo("f4").max
    is_infinite = np.isposinf(expected) | is_largest
    if real is None and is_mask is None and not is_infinite.any():
        return Aligned(expected, errors)

    real = np.ones(expected.shape, bool) if real is None else real
    agreed = (is_infinite & (actual == expected)) | (is_largest & (actual >= np.finfo("f2").max))
    required = real & is_infinite
    if is_mask is not None:
        # A mask on the padding keeps a later argmax or softmax off it, so it is required there too.
        required |= is_mask
        agreed |= is_mask & (actual <= masked_outputs.THRESHOLD)
        is_infinite |= is_mask
    counted = real & ~is_infinite
    return Aligned(
        np.where(counted, expected, 0),
        np.where(counted, errors, 0),
        counted,
        padded=int(np.count_nonzero(~real)),
        masked=int(np.count_nonzero(real & agreed)),
        mask_faults=metrics.flat(required & ~agreed).sum(1),
    )


def input_sizes(inputs: Arrays) -> dict[str, Array]:
    """Return the rms of each sample's floating-point inputs, or 0 where it is not finite."""
    return {
        name: np.nan_to_num(np.sqrt(metrics.mean_square(array)), posinf=0)
        for name, array in inputs.items()
        if array.dtype.kind == "f" and "mask" not in name.lower()
    }


def usual_size(sizes: Sequence[Array]) -> float:
    """Return the median of the sizes above zero, or infinity if there is none."""
    joined = np.concatenate(sizes)
    positive = joined[joined > 0]
    return float(np.quantile(positive, 0.5, method="lower")) if positive.size else math.inf


@dataclass(frozen=True)
class ValueLayout:
    """What the reference's first answers show of one floating-point output."""

    kind: str
    padding: Padding | None
    channel_axis: int | None  # The fixed axis along which the values' sizes differ most.
    channel_sizes: Array  # The typical magnitude of each channel.
    usual_size: float
    usual_input_sizes: dict[str, float]
    vectors: Vectors | None = None  # What a sequence holds for each position.

    def align(self, inputs: Arrays, expected: Array, actual: Array) -> Aligned:
        real = self.padding.real_positions(inputs, expected.shape) if self.padding else None
        return align(expected, actual, real)

    def size_groups(self, inputs: Arrays, aligned: Aligned) -> Array:
        """Return 0 for each ordinary sample, and 1 more for each factor of ten beyond that."""
        ratios = np.nan_to_num(aligned.sizes, posinf=0) / self.usual_size
        for name, sizes in input_sizes(inputs).items():
            ratios = np.maximum(ratios, sizes / self.usual_input_sizes[name])
        return np.asarray(np.ceil(np.log10(np.maximum(ratios / _ORDINARY_SIZE, 1))), int)

    def has_channels(self, values: Array) -> bool:
        """Return whether an answer has the channels that the first ones had."""
        axis = self.channel_axis
        return axis is None or values.shape[axis : axis + 1] == self.channel_sizes.shape

    def by_channel(self, values: Array) -> Array:
        """Reshape to [positions, channels], with the samples' positions one after another."""
        if self.channel_axis is None:
            return values.reshape(-1, 1)
        return np.moveaxis(values, self.channel_axis, -1).reshape(-1, len(self.channel_sizes))

    def relative_errors(self, aligned: Aligned) -> Array:
        """Return each sample's largest error, relative to the value or to its channel's size."""
        sizes = self.channel_sizes
        if not self.has_channels(aligned.errors):
            sizes = sizes.max(keepdims=True)
        elif self.channel_axis is not None:
            sizes = sizes.reshape(-1, *[1] * (aligned.errors.ndim - self.channel_axis - 1))
        with np.errstate(all="ignore"):
            return metrics.largest(aligned.errors / np.maximum(np.abs(aligned.expected), sizes))


def channels(answers: Sequence[Aligned], axes: Sequence[int]) -> tuple[int | None, Array]:
    """Choose the channel axis among `axes`, and return it with each channel's geometric mean."""
    totals: dict[int | None, Array] = {}
    for each in answers:
        is_sized = np.isfinite(each.expected) & (each.expected != 0)
        logs = np.log(np.abs(each.expected), where=is_sized, out=np.zeros_like(each.expected))
        for axis in (None, *axes):
            others = tuple(other for other in range(logs.ndim) if other != axis)
            sums = np.array([logs.sum(others, "f8"), is_sized.sum(others)]).reshape(2, -1)
            totals[axis] = totals.get(axis, 0) + sums
    overall = totals[None][0] / np.maximum(totals[None][1], 1)
    means = {
        axis: np.where(counts > 0, sums / np.maximum(counts, 1), overall)
        for axis, (sums, counts) in totals.items()
    }
    best = max(axes, key=lambda axis: float(means[axis].std()), default=None)
    return best, np.maximum(np.exp(means[best]), np.finfo("f4").tiny).astype(
        answers[0].errors.dtype
    )


@dataclass(frozen=True)
class Scale:
    rms: float
    peak: float


class GroupStats:
    """The errors of samples of similar size: a few numbers for each, and the worst samples."""

    def __init__(self, kind: str, keep: int) -> None:
        self.kind = kind
        self.largest_error = Series()
        # Squares are kept in double precision, since small ones underflow in single.
        self.squared_error = Series(double=True)
        self.squared_expected = Series(double=True)
        self.largest_expected = Series(double=True)
        self.cosine_distance = Series()
        self.class_bias = ClassMeans()
        self.class_squared_expected = ClassMeans()
        self.classes = ClassDecisions(kind, keep)
        self.sigmoids = SigmoidDecisions()
        self.mixed_batches = 0  # In how many batches a sample got another row's answer.
        self._worst_by_error = Worst[SampleResult](keep)
        self._worst_by_cosine = Worst[SampleResult](keep)

    @property
    def count(self) -> int:
        return len(self.largest_error)

    @property
    def worst_samples(self) -> list[SampleResult]:
        return self._worst_by_error.items + self._worst_by_cosine.items

    @property
    def rms_error(self) -> float:
        return math.sqrt(self.squared_error.values.mean())

    @property
    def scale(self) -> Scale:
        return Scale(math.sqrt(self.squared_expected.values.mean()), self.largest_expected.max())

    def add(self, names: Sequence[str], aligned: Aligned, result_of: ResultOf) -> None:
        expected, errors = aligned.expected, aligned.errors
        largest = metrics.largest(errors)
        self._worst_by_error.offer(largest, result_of)
        self.largest_error.add(names, largest)

        # A sample with NaN or infinity has been counted above, and adds no error below.
        is_finite = np.isfinite(largest)
        if not is_finite.all():
            errors = np.where(np.expand_dims(is_finite, tuple(range(1, errors.ndim))), errors, 0)
            expected = np.where(np.isfinite(expected), expected, 0)
        peaks = metrics.largest(expected)
        self.largest_expected.add(names, peaks)
        self.squared_error.add(names, metrics.mean_square(errors))
        self.squared_expected.add(names, metrics.mean_square(expected))
        if errors.size:
            self.class_bias.add(metrics.by_class(errors))
            with np.errstate(over="ignore"):
                self.class_squared_expected.add(metrics.by_class(expected) ** 2)
        if self.kind == output_kinds.EMBEDDING:
            distances = metrics.cosine_distance(expected, errors)
            self.cosine_distance.add(names, distances)
            self._worst_by_cosine.offer(distances, result_of)
        elif self.kind in output_kinds.CLASSES:
            self.classes.add(names, expected, errors, aligned.counted, result_of)
        elif self.kind == output_kinds.SIGMOID:
            self.sigmoids.add(names, expected, errors)
        if _has_mixed_row(expected, errors, np.where(is_finite, largest, 0), peaks.max()):
            self.mixed_batches += 1


def _has_mixed_row(expected: Array, errors: Array, largest_errors: Array, peak: float) -> bool:
    """Return whether the worst row is far off, and 50 times nearer to another row's answer."""
    row = int(largest_errors.argmax())
    if len(expected) < 2 or errors[row].size < 2 or largest_errors[row] <= 0.05 * peak:
        return False
    actual = expected[row] + errors[row]
    return bool(metrics.largest(expected - actual).min() < largest_errors[row] / 50)


class ValueStats:
    """One output's errors. Samples are grouped by size, so that a huge one hides no others."""

    def __init__(self, layout: ValueLayout, keep: int) -> None:
        self.layout = layout
        self.groups: dict[int, GroupStats] = {}
        self.largest_error = Series()
        self.not_finite = Series()
        self.reference_not_finite = Series()
        self.mask_faults = Series()
        self.masked = 0
        self.padded = 0
        self._keep = keep
        self._worst_relative = Worst[SampleResult](math.ceil(keep / 2))

    @property
    def ordinary_group(self) -> int:
        return min(self.groups)

    @property
    def worst_samples(self) -> list[SampleResult]:
        groups = (self.groups[number] for number in sorted(self.groups))
        by_group = [each for group in groups for each in group.worst_samples]
        return by_group + self._worst_relative.items

    def group_of(self, result: SampleResult, output: str) -> int:
        inputs, expected = result.sample.inputs, result.expected[output]
        return int(
            self.layout.size_groups(inputs, self.layout.align(inputs, expected, expected))[0]
        )

    def joined(self, series: str) -> Array:
        """Return one of the groups' series for all samples, in the order of `groups`."""
        return np.concatenate([getattr(group, series).values for group in self.groups.values()])

    @property
    def bulk_scale(self) -> Scale:
        """The scale of the whole output, without the few largest samples."""
        squares, peaks = self.joined("squared_expected"), self.joined("largest_expected")
        bulk = squares <= np.quantile(squares, _BULK, method="lower")
        return Scale(math.sqrt(squares[bulk].mean()), float(peaks[bulk].max()))

    def add(self, batch: Batch, expected: Array, actual: Array, result_of: ResultOf) -> None:
        aligned = self.layout.align(batch.inputs, expected, actual)
        largest = metrics.largest(aligned.errors)
        self.largest_error.add(batch.names, largest)
        if not np.isfinite(largest).all():
            has_nan = np.isnan(metrics.flat(aligned.expected)).any(1)
            self.reference_not_finite.add(batch.names, has_nan)
            self.not_finite.add(batch.names, ~np.isfinite(largest) & ~has_nan)
        self.masked += aligned.masked
        self.padded += aligned.padded
        relative = self.layout.relative_errors(aligned)
        if aligned.mask_faults is not None:
            self.mask_faults.add(batch.names, aligned.mask_faults)
            relative = np.where(aligned.mask_faults > 0, np.inf, relative)
        self._worst_relative.offer(relative, result_of)

        numbers = self.layout.size_groups(batch.inputs, aligned)
        for number in np.unique(numbers).tolist():
            self._add_to_group(number, np.flatnonzero(numbers == number), batch, aligned, result_of)

    def _add_to_group(
        self, number: int, rows: Array, batch: Batch, aligned: Aligned, result_of: ResultOf
    ) -> None:
        if number not in self.groups:
            self.groups[number] = GroupStats(self.layout.kind, self._keep)
        names = [batch.names[row] for row in rows]
        self.groups[number].add(names, aligned.take(rows), lambda row: result_of(int(rows[row])))
