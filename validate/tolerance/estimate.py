"""Estimating an output's FP16 noise from the errors of the simulated FP16 models."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from triton_parity.core import output_diff
from triton_parity.core.precision import FP16
from triton_parity.core.signature import Array, Arrays
from triton_parity.runtime.runner import SimulatedErrors
from triton_parity.validate.measure import metrics
from triton_parity.validate.measure.metrics import ErrorStats
from triton_parity.validate.tolerance.defaults import default_noise
from triton_parity.validate.tolerance.noise import (
    MAX_RELATIVE_GAP,
    MAX_RELATIVE_RMS,
    Noise,
    NoSimulationError,
)

# On fewer samples, a simulation's errors can be small by chance, so the defaults are a floor.
_FEW_SAMPLES = 16
# The local file may differ from the reference by this many times the noise.
_MAX_DRIFT = 3
_STALE = "the reference's local file gives other answers than the reference did"

# The reference's answer to a batch, and the simulation of that batch.
SimulatedBatch = tuple[Arrays, SimulatedErrors]


@dataclass(frozen=True)
class _Sample:
    """One output of one sample: from the reference, from its local file, and the FP16 error."""

    expected: Array
    fp32: Array
    error: Array

    @property
    def largest_error(self) -> float:
        return float(metrics.largest(self.error)[0])


def estimate(
    output: str, stats: ErrorStats, first: Sequence[SimulatedBatch], worst: Sequence[SimulatedBatch]
) -> Noise:
    """Return the largest noise among the simulations, or the default if none can be used.

    `first` are the data's first samples, and `worst` those on which the candidate did worst.
    """
    noises: list[Noise] = []
    failures: list[NoSimulationError] = []
    for index in range(len(first[0][1].errors)):
        try:
            samples = _samples(first, output, index), _samples(worst, output, index)
            noises.append(_noise_of_simulation(stats, *samples))
        except NoSimulationError as failure:
            failures.append(failure)
    if not noises:
        noise = default_noise(stats, failures[0].reason)
        return replace(noise, simulation_broke=failures[0].broke)

    has_few_samples = stats.count < _FEW_SAMPLES
    if has_few_samples or stats.is_discrete:
        noises.append(default_noise(stats, reason=""))
    columns = [each.columns for each in noises if each.columns is not None]
    return Noise(
        noises[0].source,
        typical=max(each.typical for each in noises),
        worst=max(each.worst for each in noises),
        per_class=max(each.per_class for each in noises),
        cosine=max(each.cosine for each in noises),
        columns=np.max(columns, 0) if columns and not has_few_samples else None,
        simulation_broke=any(each.simulation_broke for each in noises),
    )


def _samples(batches: Sequence[SimulatedBatch], output: str, simulation: int) -> list[_Sample]:
    samples = []
    for answer, simulated in batches:
        fp32, errors = simulated.fp32_outputs[output], simulated.errors[simulation][output]
        for index in range(len(errors)):
            row = slice(index, index + 1)
            samples.append(_Sample(answer[output][row], fp32[row], errors[row]))
    return samples


def _mean_square(arrays: Sequence[Array]) -> float:
    return float(np.mean([metrics.mean_square(each)[0] for each in arrays])) if arrays else 0


def _noise_of_simulation(stats: ErrorStats, first: list[_Sample], worst: list[_Sample]) -> Noise:
    """Raises NoSimulationError if FP16 breaks the model, or the local file is another model."""
    source = f"simulating FP16 on {len(first)} sample(s)"
    if worst:
        source += f" and on the candidate's {len(worst)} worst sample(s)"
    if any(each.fp32.shape != each.expected.shape for each in first):
        raise NoSimulationError(_STALE)
    drift = _mean_square([output_diff.errors(each.expected, each.fp32) for each in first])

    if stats.is_discrete:
        changed = _mean_square([each.error for each in first])
        if changed > MAX_RELATIVE_RMS:
            raise NoSimulationError("FP16 changes too many values", broke=True)
        if drift > MAX_RELATIVE_RMS:
            raise NoSimulationError(_STALE)
        return Noise(source, typical=changed)

    noise = _float_noise(source, stats, first, worst)
    if math.isnan(drift) or math.sqrt(drift) > _MAX_DRIFT * noise.typical:
        raise NoSimulationError(_STALE)
    return noise


def _float_noise(
    source: str, stats: ErrorStats, first: list[_Sample], worst: list[_Sample]
) -> Noise:
    # A sample that FP16 breaks must not widen the tolerances.
    ceiling = MAX_RELATIVE_GAP * stats.peak
    usual = [each for each in first if each.largest_error <= ceiling]
    hard = [each for each in worst if each.largest_error <= ceiling]
    sound = usual + hard

    # The hard samples add the rare, large errors that the first may lack.
    hard_weight = min(len(hard) / stats.count, 1) if stats.count > len(first) else 0
    usual_square = _mean_square([each.error for each in usual])
    hard_square = _mean_square([each.error for each in hard])
    typical = math.sqrt(usual_square + hard_weight * hard_square)
    scale = max(stats.rms_expected, metrics.TINY)
    if 2 * len(usual) <= len(first) or typical > MAX_RELATIVE_RMS * scale:
        raise NoSimulationError("the reference itself breaks in FP16", broke=True)

    # No figure goes below what rounding the output once would give.
    typical = max(typical, FP16.rounding_error / 2 * scale)
    columns = _column_errors(stats, usual)
    cosines = [float(metrics.cosine_distance(each.fp32, each.error)[0]) for each in sound]
    return Noise(
        source,
        typical=typical,
        worst=max(FP16.rounding_error * stats.peak, *(each.largest_error for each in sound)),
        per_class=typical if columns is None else max(typical, float(columns.max())),
        cosine=max(FP16.rounding_error**2 / 2, *cosines),
        columns=columns,
        simulation_broke=len(sound) < len(first) + len(worst),
    )


def _column_errors(stats: ErrorStats, samples: list[_Sample]) -> Array | None:
    if stats.class_bias.mean() is None or not all(each.error.size for each in samples):
        return None
    squares = [metrics.by_class(each.error)[0] ** 2 for each in samples]
    return np.asarray(np.sqrt(np.mean(squares, 0)))
