"""Holding an INT8 file's ranges against the activations that the data give, and that noise gives.

The activations come from the file itself, with its quantisers taken out, so no tensor has to be
matched to one of the reference's. That run must give the reference's answers to count.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import compress

import numpy as np

from triton_parity.core.datasets.batches import Batch
from triton_parity.core.errors import ModelError, ParityError
from triton_parity.core.signature import Array, Arrays, Signature
from triton_parity.runtime.local import FileRunner, open_runner
from triton_parity.runtime.onnx.activations import Activations, Dequantised
from triton_parity.runtime.onnx.dequantise import Range
from triton_parity.validate.measure import match_tensors, metrics
from triton_parity.validate.measure.data_pass import CandidateRun
from triton_parity.validate.measure.int8_file import Int8File

# The choice of samples and of a method changes a range, or its misfit, by less than this factor.
OTHER = 1.5
CLIPPED_RMS = 0.02  # Cutting off less of an activation costs less than rounding it to INT8 does.
IN_WEIGHTS = 0.7  # An error lies in the weights if this share is left with no activation rounded.
GAUSSIAN, _UNIFORM = "Gaussian noise", "uniform noise"
# Noise is tried on this many samples at most. With fewer than half, chance could favour it.
_NOISE_SAMPLES = 16
# Without its quantisers a file is nearer to the reference, apart from chance on few samples.
_MOST_GROWTH = 2
# Two calibrations on the same kind of samples give ranges that differ by this fraction.
_LEAST_MISFIT = 0.05
# A range lies this many standard deviations above one sample's peak, for 1 to 1,000 samples.
_DEVIATIONS = np.linspace(0, 3, 7)
_SAMPLES_AT_A_BOUND = 4
# The peak of Gaussian noise grows by this factor from 50,000 values to 100 million.
_GAUSSIAN_GROWTH = 1.4


class NotHeldError(Exception):
    """The ranges cannot be held against the data. The message says why."""


@dataclass(frozen=True)
class Errors:
    """An output's rms errors on the first samples of ordinary size."""

    in_floats: float  # With the file's weights, and no activation rounded.
    as_it_is: float

    @property
    def share_left(self) -> float:
        return self.in_floats / self.as_it_is


@dataclass(frozen=True)
class HeldRanges:
    ranges: Sequence[Range]  # The main ones come first.
    on_data: Activations  # On the first samples, which stand for all.
    on_all: Activations  # Also on the candidate's worst, and on the data's most extreme.
    on_noise: Mapping[str, Activations]  # By the kind of noise.
    errors: Mapping[str, Errors]  # For each output that holds numbers.
    # Samples that the ranges hold, and that need far wider ones than the first samples do.
    widening: Sequence[Batch]

    @property
    def reaches(self) -> Array:
        """How far each main range goes from zero."""
        return np.array([max(each.high, -each.low) for each in self.ranges if each.is_main])

    def _peaks(self, seen: Activations) -> Array:
        return seen.peaks[:, : len(self.reaches)]

    @property
    def widths(self) -> Array:
        """Each main range's reach, as a multiple of the largest value that the data give it."""
        return np.asarray(self.reaches / self._peaks(self.on_all).max(0).clip(min=metrics.TINY))

    @property
    def first_is_bounded(self) -> bool:
        """Whether several samples reach the largest value in the first range, as pixels do."""
        near = self.on_data.peaks[:, 0] >= (1 - _LEAST_MISFIT) * self.on_all.peaks[:, 0].max()
        return bool(near.sum() >= _SAMPLES_AT_A_BOUND)

    def nearest_noise(self) -> tuple[str, float] | None:
        """Return the noise that fits the ranges best, and how many times better than the data."""
        misfits = {name: self._misfit(each) for name, each in self.on_noise.items()}
        if not misfits:
            return None
        name = min(misfits, key=misfits.__getitem__)
        return name, self._misfit(self.on_data) / misfits[name]

    @property
    def first_is_gaussian(self) -> bool:
        """Whether the first range is as wide as Gaussian noise makes it, on data with a hard bound.

        No calibration on such data exceeds that bound.
        """
        if GAUSSIAN not in self.on_noise:
            return False
        width = self.reaches[0] / max(self.on_noise[GAUSSIAN].peaks[:, 0].max(), metrics.TINY)
        return self.first_is_bounded and bool(1 / _GAUSSIAN_GROWTH < width < _GAUSSIAN_GROWTH)

    def _misfit(self, seen: Activations) -> float:
        """Return how far the ranges are from those of any calibration on such samples.

        The number of samples moves each range by a multiple of its own scatter, and a percentile
        narrows all about alike. What is left is the pattern from layer to layer.
        """
        peaks = np.log(self._peaks(seen).clip(min=self.reaches / 255))  # None is below a step.
        predicted = peaks.mean(0) + _DEVIATIONS[:, None] * peaks.std(0)
        return max(float((np.log(self.reaches) - predicted).std(1).min()), _LEAST_MISFIT)

    def describe(self, index: int) -> str:
        own, seen = self.ranges[index], self.on_all
        return (
            f"{own.title} has the range {own.low:.3g} to {own.high:.3g}, and on "
            f"these data goes from {seen.lowest[:, index].min():.3g} to "
            f"{seen.highest[:, index].max():.3g}"
        )


def hold(
    file: Int8File, reference: Signature, run: CandidateRun, extremes: Sequence[Batch]
) -> HeldRanges:
    """Run the samples through the file without its quantisers, or raise NotHeldError."""
    try:
        held = _hold(file, reference, run, extremes, relus_at_the_end=True)
        starts_at_zero = any(each.low == 0 for each in held.ranges)
        if starts_at_zero and any(each.share_left > IN_WEIGHTS for each in held.errors.values()):
            other = _hold(file, reference, run, extremes, relus_at_the_end=False)
            if _total_left(other) < _total_left(held):
                held = other
    except ParityError as error:
        raise NotHeldError(error.message.rstrip(".")) from None
    if not all(each.share_left <= _MOST_GROWTH for each in held.errors.values()):
        raise NotHeldError("without its quantisers, the file does not give the reference's answers")
    return held


def _total_left(held: HeldRanges) -> float:
    return sum(each.share_left for each in held.errors.values())


def _hold(
    file: Int8File,
    reference: Signature,
    run: CandidateRun,
    extremes: Sequence[Batch],
    *,
    relus_at_the_end: bool,
) -> HeldRanges:
    artifact, samples = file.artifact, run.first_samples
    config = artifact.config
    if not (config.input and config.output):  # The server completes it from the graph.
        config = open_runner(artifact, "cpu").executor.config
    executor = Dequantised(config, artifact.path, relus_at_the_end=relus_at_the_end)
    is_main = np.array([each.is_main for each in executor.ranges], bool)
    if not is_main.any():
        raise NotHeldError("no convolution or matrix product reads a calibrated range")
    runner = match_tensors.match(reference, FileRunner(artifact, executor, None))
    errors = _errors(run, (runner.run(each.sample.inputs) for each in samples))
    on_data = executor.activations()
    rare = [*(each.sample for each in run.worst_samples), *extremes]
    for each in rare:
        runner.run(each.inputs)
    on_all = executor.activations()
    finite = on_all.is_finite  # Others may hold a mask, but a layer reads none.
    if not finite[is_main].all():
        raise NotHeldError("some activations are not finite")

    on_noise = {}
    for name, noise in _noises([each.sample.inputs for each in samples[:_NOISE_SAMPLES]]):
        with suppress(ModelError):  # What fails on noise was not calibrated on it.
            for inputs in noise:
                runner.run(inputs)
            if (seen := executor.activations(len(noise)).of(is_main)).is_finite.all():
                on_noise[name] = seen
    ranges = list(compress(executor.ranges, finite))
    widening = _widening(on_all.of(is_main), rare)
    return HeldRanges(ranges, on_data.of(finite), on_all.of(finite), on_noise, errors, widening)


def _widening(seen: Activations, rare: Sequence[Batch]) -> list[Batch]:
    """`rare` are the last samples that were seen. The calibration saw none like those it clips."""
    if not rare:
        return []
    first = len(seen.peaks) - len(rare)
    is_held = np.asarray((seen.cut_squares <= CLIPPED_RMS**2 * seen.squares).all(1))[first:]
    peaks = seen.peaks[first:] * is_held[:, None]
    is_wider = peaks.max(0) > OTHER * seen.peaks[:first].max(0)
    return [rare[index] for index in np.unique(peaks.argmax(0)[is_wider])]


def clipped(seen: Activations) -> Array:
    """Return the rms that each range cuts off the activations, as a fraction of theirs."""
    return np.asarray(np.sqrt(seen.cut_squares.sum(0) / (seen.squares.sum(0) + metrics.TINY)))


def _errors(run: CandidateRun, answers: Iterator[Arrays]) -> dict[str, Errors]:
    ordinary = set(map(id, run.stats.ordinary(run.first_samples)))
    squares: dict[str, list[list[float]]] = {name: [] for name in run.stats.values}
    for each, answer in zip(run.first_samples, answers, strict=True):
        for name in squares.keys() & each.actual.keys() & answer.keys():
            expected, sides = each.expected[name], (answer[name], each.actual[name])
            if id(each) in ordinary and all(side.shape == expected.shape for side in sides):
                align = partial(run.stats.values[name].layout.align, each.sample.inputs, expected)
                squares[name].append([metrics.mean_square(align(side).errors)[0] for side in sides])
    found = {name: Errors(*np.sqrt(np.mean(each, 0))) for name, each in squares.items() if each}
    return {name: each for name, each in found.items() if 0 < each.as_it_is < math.inf}


def _noises(samples: Sequence[Arrays]) -> Iterator[tuple[str, list[Arrays]]]:
    """Yield each kind of noise, in the samples' shapes. Masks and indexes stay as they are."""
    floats = [name for name, array in samples[0].items() if array.dtype.kind == "f"]
    amounts = floats + [name for name, array in samples[0].items() if array.dtype == np.uint8]
    if 2 * len(samples) < _NOISE_SAMPLES:
        return
    rng = np.random.default_rng(0)

    def gaussian(sample: Arrays, name: str) -> Array:
        return rng.standard_normal(sample[name].shape)

    def uniform(sample: Arrays, name: str) -> Array:
        low, high = ends[name]
        return np.asarray(low + (high - low) * rng.random(sample[name].shape))

    joined = {name: np.concatenate([each[name].ravel() for each in samples]) for name in amounts}
    ends = {name: (float(v.min(initial=0)), float(v.max(initial=0))) for name, v in joined.items()}
    for title, draw, names in ((GAUSSIAN, gaussian, floats), (_UNIFORM, uniform, amounts)):
        if names:
            yield (
                title,
                [
                    {**each, **{name: draw(each, name).astype(each[name].dtype) for name in names}}
                    for each in samples
                ],
            )
