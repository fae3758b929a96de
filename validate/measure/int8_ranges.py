"""Holding an INT8 file's ranges against the activations that the data give, and that noise gives.

The activations come from the file itself, with its quantisers taken out, so no tensor has to be
matched to one of the reference's. That run must give the reference's answers to count.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np

from triton_parity.core.errors import ModelError, ParityError
from triton_parity.core.signature import Array, Arrays, Signature
from triton_parity.runtime.local import FileRunner, open_runner
from triton_parity.runtime.onnx.activations import Activations, Dequantised
from triton_parity.runtime.onnx.dequantise import Range
from triton_parity.validate.measure import match_tensors, metrics
from triton_parity.validate.measure.data_pass import CandidateRun
from triton_parity.validate.measure.int8_file import Int8File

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
    ranges: Sequence[Range]
    on_data: Activations  # On the first samples, which stand for all.
    with_worst: Activations  # On those and the candidate's worst.
    on_noise: Mapping[str, Activations]  # By the kind of noise.
    errors: Mapping[str, Errors]  # For each output that holds numbers.

    @property
    def reaches(self) -> Array:
        """How far each range goes from zero."""
        return np.array([max(each.high, -each.low) for each in self.ranges])

    @property
    def widths(self) -> Array:
        """Each range's reach, as a multiple of the largest value that the data give it."""
        return np.asarray(self.reaches / self.on_data.peaks.max(0).clip(min=metrics.TINY))

    @property
    def clipped(self) -> Array:
        """The rms that each range cuts off the data's activations, as a fraction of theirs."""
        seen = self.on_data
        return np.asarray(np.sqrt(seen.cut_squares.sum(0) / (seen.squares.sum(0) + metrics.TINY)))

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

        Pixels have one: several samples reach it, and no calibration on such data exceeds it.
        """
        if GAUSSIAN not in self.on_noise:
            return False
        peaks = self.on_data.peaks[:, 0]
        is_bounded = (peaks >= (1 - _LEAST_MISFIT) * peaks.max()).sum() >= _SAMPLES_AT_A_BOUND
        width = self.reaches[0] / max(self.on_noise[GAUSSIAN].peaks[:, 0].max(), metrics.TINY)
        return bool(is_bounded and 1 / _GAUSSIAN_GROWTH < width < _GAUSSIAN_GROWTH)

    def _misfit(self, seen: Activations) -> float:
        """Return how far the ranges are from those of any calibration on such samples.

        The number of samples moves each range by a multiple of its own scatter, and a percentile
        narrows all about alike. What is left is the pattern from layer to layer.
        """
        peaks = np.log(seen.peaks.clip(min=self.reaches / 255))  # Below one step, all are alike.
        predicted = peaks.mean(0) + _DEVIATIONS[:, None] * peaks.std(0)
        return max(float((np.log(self.reaches) - predicted).std(1).min()), _LEAST_MISFIT)

    def describe(self, index: int) -> str:
        own, seen = self.ranges[index], self.on_data
        return (
            f"{own.title} has the range {own.low:.3g} to {own.high:.3g}, and on "
            f"these data goes from {seen.lowest[:, index].min():.3g} to "
            f"{seen.highest[:, index].max():.3g}"
        )


def hold(file: Int8File, reference: Signature, run: CandidateRun) -> HeldRanges:
    """Run the kept samples through the file without its quantisers, or raise NotHeldError."""
    artifact, samples = file.artifact, run.first_samples
    try:
        config = artifact.config
        if not (config.input and config.output):  # The server completes it from the graph.
            config = open_runner(artifact, "cpu").executor.config
        executor = Dequantised(config, artifact.path)
        if not executor.ranges:
            raise NotHeldError("no convolution or matrix product reads a calibrated range")
        runner = match_tensors.match(reference, FileRunner(artifact, executor, None))
        errors = _errors(run, (runner.run(each.sample.inputs) for each in samples))
        on_data = executor.activations()
        for each in run.worst_samples:
            runner.run(each.sample.inputs)
        with_worst, on_noise = executor.activations(), {}
        for name, noise in _noises([each.sample.inputs for each in samples[:_NOISE_SAMPLES]]):
            with suppress(ModelError):  # What fails on noise was not calibrated on it.
                for inputs in noise:
                    runner.run(inputs)
                if (seen := executor.activations(len(noise))).is_finite:
                    on_noise[name] = seen
    except ParityError as error:
        raise NotHeldError(error.message.rstrip(".")) from None
    if not with_worst.is_finite:
        raise NotHeldError("some activations are not finite")
    if not all(each.share_left <= _MOST_GROWTH for each in errors.values()):
        raise NotHeldError("without its quantisers, the file does not give the reference's answers")
    return HeldRanges(executor.ranges, on_data, with_worst, on_noise, errors)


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
