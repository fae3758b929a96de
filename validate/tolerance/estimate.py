"""Estimating the noise of a floating-point output, for each group of samples of similar size."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from triton_parity.core.precision import INT8, Precision
from triton_parity.validate.kinds.values import GroupStats, Scale, ValueStats
from triton_parity.validate.measure import metrics, output_kinds
from triton_parity.validate.tolerance import defaults
from triton_parity.validate.tolerance.defaults import default_noise
from triton_parity.validate.tolerance.noise import (
    MAX_INT8_RMS,
    STALE,
    Noise,
    NoSimulationError,
    ceiling,
)
from triton_parity.validate.tolerance.trials import Trials
from triton_parity.validate.tolerance.value_trials import Sample, ValueTrial

# On fewer samples, a simulation's errors can be small by chance, so the defaults are a floor.
FEW_SAMPLES = 16
_MANY_VALUES = 100_000  # Samples this large are simulated in smaller numbers, and need no floor.
# The local file may differ from the reference by this many times the noise.
_MAX_DRIFT = 3


def estimate(stats: ValueStats, trials: Trials, lined: Sequence[ValueTrial]) -> dict[int, Noise]:
    """Return each group's noise: the largest among the trials, or the default if none is usable.

    It is that of the trials' precision.
    """
    noises: dict[int, Noise] = {}
    bulk = stats.bulk_scale
    for number in sorted(stats.groups):
        group = stats.groups[number]
        # Small values may be differences of large ones, so no scale is below the whole output's.
        scale = Scale(max(group.scale.rms, bulk.rms), max(group.scale.peak, bulk.peak))
        noise = _group_noise(number, group, scale, trials, lined)
        if _has_few_samples(number, group, lined):
            noise = noise.at_least(
                default_noise(group, scale).scaled(trials.precision.noise_factor)
            )
            if noises:
                ordinary = stats.groups[stats.ordinary_group]
                growth = group.scale.rms / max(ordinary.scale.rms, metrics.TINY)
                grown = noises[stats.ordinary_group].scaled(max(growth, 1))
                noise = noise.at_least(replace(grown, cosine=noises[stats.ordinary_group].cosine))
        if trials.precision is INT8 and noise.is_simulated and number == stats.ordinary_group:
            noise = replace(noise, most_typical=MAX_INT8_RMS * scale.rms)
        noises[number] = noise
    return noises


def _has_few_samples(number: int, group: GroupStats, lined: Sequence[ValueTrial]) -> bool:
    tried = [each for trial in lined[:1] for each in trial.first if each.group == number]
    has_many_values = sum(each.error.size for each in tried) >= _MANY_VALUES
    return group.count < FEW_SAMPLES or (len(tried) < FEW_SAMPLES and not has_many_values)


def _group_noise(
    number: int, group: GroupStats, scale: Scale, trials: Trials, lined: Sequence[ValueTrial]
) -> Noise:
    noises, used, failures = [], [], []
    for trial in lined:
        first = [each for each in trial.first if each.group == number]
        worst = [each for each in trial.worst if each.group == number]
        try:
            noises.append(_trial_noise(group, scale, first, worst, trial, trials.precision))
            used.append(trial.trial)
        except NoSimulationError as failure:
            failures.append(failure)
    if not noises:
        noise = default_noise(group, scale, trials.no_simulation or failures[0].reason)
        noise = noise.scaled(trials.precision.noise_factor)
        return replace(noise, simulation_broke=not trials.no_simulation and failures[0].broke)
    noise = functools.reduce(Noise.at_least, noises)
    if trials.precision is INT8:  # Its forms differ so much that one may break a model alone.
        noise = replace(noise, simulation_broke=any(each.broke for each in failures))
    if trials.no_simulation:
        noise = replace(noise.at_least(default_noise(group, scale)), simulation_broke=False)
    return replace(
        noise, source=defaults.source_of(trials, used), is_simulated=not trials.no_simulation
    )


def _mean_square(samples: Sequence[Sample]) -> float:
    return float(np.mean([each.mean_square for each in samples])) if samples else 0


def _trial_noise(
    group: GroupStats,
    scale: Scale,
    first: list[Sample],
    worst: list[Sample],
    trial: ValueTrial,
    precision: Precision,
) -> Noise:
    """Raises NoSimulationError if the precision breaks the model, or the local file is another."""
    is_whole = group.count <= len(first) or not first
    first = first or worst
    if not first:
        raise NoSimulationError("no sample of this size was simulated")
    drift = float(np.mean([each.drift for each in first]))
    if math.isinf(drift):
        raise NoSimulationError(STALE)

    # A sample that the precision breaks must not widen the tolerances.
    most = ceiling(precision)
    usual = [each for each in first if each.telling_error <= most.gap * scale.peak]
    hard = [each for each in worst if each.telling_error <= most.gap * scale.peak]
    sound = usual + hard

    # The hard samples add the rare, large errors that the first may lack.
    hard_weight = 0 if is_whole else min(len(hard) / group.count, 1)
    typical = math.sqrt(_mean_square(usual) + hard_weight * _mean_square(hard))
    if 2 * len(usual) <= len(first) or typical > most.rms * scale.rms:
        raise NoSimulationError(f"the reference itself breaks in {precision}", broke=True)

    cosine = 0.0
    if group.kind == output_kinds.EMBEDDING:
        cosine = max(metrics.cosine_distance(each.expected, each.error)[0] for each in sound)
    measured = Noise(
        "",
        typical=typical,
        worst=float(max(each.largest_error for each in sound)),
        per_class=max(typical, _noisiest_class(group, usual)),
        cosine=float(cosine),
        simulation_broke=len(sound) < len(first) + len(worst),
    )
    weighted = measured.scaled(trial.weight)
    # The largest error varies too much from one run to the next to be given a smaller multiple.
    weighted = replace(weighted, worst=max(weighted.worst, measured.worst))
    # An integer's step follows from the whole output's range, however small these values are.
    noise = weighted.at_least(
        _one_rounding(group.scale if precision.is_float else scale, precision)
    )
    if math.isnan(drift) or math.sqrt(drift) > _MAX_DRIFT * noise.typical:
        raise NoSimulationError(STALE)
    return noise


def _one_rounding(scale: Scale, precision: Precision) -> Noise:
    """No figure goes below what rounding the output once would give."""
    if precision.is_float:
        relative = precision.rounding_error
        typical = relative / 2 * scale.rms
        return Noise("", typical, relative * scale.peak, typical, relative**2 / 2)
    half_step = defaults.INT8_STEP / 2 * scale.peak
    typical = half_step / math.sqrt(3)
    return Noise("", typical, half_step, typical, (typical / max(scale.rms, metrics.TINY)) ** 2 / 2)


def _noisiest_class(group: GroupStats, samples: list[Sample]) -> float:
    if group.class_bias.mean() is None or not all(each.error.size for each in samples):
        return 0
    squares = [metrics.by_class(each.error)[0] ** 2 for each in samples]
    return float(np.sqrt(np.mean(squares, 0)).max())
