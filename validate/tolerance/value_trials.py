"""The trials' errors in one floating-point output, lined up as the candidate's are."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from triton_parity.core.signature import Array
from triton_parity.validate.kinds import sequences
from triton_parity.validate.kinds.values import Aligned, ValueStats
from triton_parity.validate.measure import metrics
from triton_parity.validate.reports.report import SampleResult
from triton_parity.validate.tolerance.noise import MAX_RELATIVE_RMS
from triton_parity.validate.tolerance.trials import Draw, Trial

# FP16 sums count only for an output whose error they raise by more than this factor. Below it,
# the usual multiple of the other simulations already leaves room for them.
_SUMS_MATTER = 2
# Every sum in FP16 is the worst that an engine does, so it gets 2 times its error and not 3.
_SUMS_WEIGHT = 2 / 3


@dataclass(frozen=True)
class Sample:
    """One output of one sample in one trial."""

    result: SampleResult
    group: int
    expected: Array
    error: Array
    largest_error: float
    mean_square: float
    drift: float  # The mean square of how far the local file's answer is from the reference's.
    telling_error: float  # The error that shows whether the precision has broken the sample.


@dataclass(frozen=True)
class ValueTrial:
    trial: Trial
    first: list[Sample]
    worst: list[Sample]
    weight: float

    @property
    def rms(self) -> float:
        """The rms error on the first samples of ordinary size, where it is finite."""
        ordinary = min((each.group for each in self.first), default=0)
        squares = [each.mean_square for each in self.first if each.group == ordinary]
        finite = [each for each in squares if math.isfinite(each)]
        return math.sqrt(np.mean(finite)) if finite else 0


def line_up(
    output: str, stats: ValueStats, trials: Sequence[Trial], *, rows_vary: bool
) -> list[ValueTrial]:
    """Return the trials that count for this output, each with its weight."""
    # What all trials have in common is worked out once for each sample.
    shared: dict[int, tuple[int, float]] = {}

    def samples(draws: list[Draw]) -> list[Sample]:
        found = []
        for draw in draws:
            result, answer = draw.result, draw.answer(output)
            if rows_vary and answer.shape != draw.fp32[output].shape:
                continue
            if id(result) not in shared:
                shared[id(result)] = stats.group_of(result, output), _drift(output, stats, draw)
            group, drift = shared[id(result)]
            aligned = _align(output, stats, draw, answer)
            errors = aligned.errors
            telling = largest = metrics.largest(errors)[0]
            if vectors := stats.layout.vectors:
                telling = sequences.telling_error(
                    vectors, aligned.expected, errors, aligned.counted
                )
            square = metrics.mean_square(errors)[0]
            found.append(
                Sample(result, group, aligned.expected, errors, largest, square, drift, telling)
            )
        return found

    lined = [
        ValueTrial(each, samples(each.first), samples(each.worst), each.weight) for each in trials
    ]
    plain = [each for each in lined if not each.trial.has_fp16_sums]
    ceiling = MAX_RELATIVE_RMS * stats.bulk_scale.rms
    # A weight above 1 is a guess, and must not carry the noise past the ceiling.
    counted = [
        replace(each, weight=float(np.clip(ceiling / max(each.rms, metrics.TINY), 1, each.weight)))
        for each in plain
    ]
    noise = max((each.rms for each in plain), default=0)
    with_sums = [
        each for each in lined if each.trial.has_fp16_sums and each.rms > _SUMS_MATTER * noise
    ]
    return counted + [replace(each, weight=_SUMS_WEIGHT) for each in with_sums]


def _align(output: str, stats: ValueStats, draw: Draw, answer: Array) -> Aligned:
    fp32 = draw.fp32[output]
    if answer.shape != fp32.shape:
        answer = np.full(fp32.shape, np.inf, np.float32)
    return stats.layout.align(draw.result.sample.inputs, fp32, answer)


def _drift(output: str, stats: ValueStats, draw: Draw) -> float:
    expected, fp32 = draw.result.expected[output], draw.fp32[output]
    if expected.shape != fp32.shape:
        return math.inf
    errors = stats.layout.align(draw.result.sample.inputs, expected, fp32).errors
    return float(metrics.mean_square(errors)[0])
