"""Working out each candidate's tolerances, by simulating rounding where that is possible."""

from dataclasses import replace

from triton_parity.core.precision import BF16, FP16, INT8, Precision, coarsest
from triton_parity.runtime.runner import Identity, Runner
from triton_parity.validate.checks.policy import Policy
from triton_parity.validate.measure.data_pass import CandidateRun, ReferenceRun
from triton_parity.validate.tolerance import (
    detection_noise,
    own_noise,
    rate_noise,
    value_trials,
)
from triton_parity.validate.tolerance.estimate import FEW_SAMPLES, estimate
from triton_parity.validate.tolerance.judged_precision import judged_precision
from triton_parity.validate.tolerance.limits import Tolerances, ValueNoise
from triton_parity.validate.tolerance.simulator import Simulator
from triton_parity.validate.tolerance.trials import Trials, run_trials

_DECLARED_PRECISIONS = {"FP16": FP16, "BF16": BF16}


def calibrate(
    reference: Runner,
    simulator: Simulator,
    reference_run: ReferenceRun,
    candidate: CandidateRun,
    policy: Policy,
) -> Tolerances:
    precision = judged_precision(policy.precision, reference.identity, candidate.identity)
    stats = candidate.stats
    if not stats.names and not stats.row_counts:
        return Tolerances(precision)
    trials = run_trials(reference, simulator, reference_run, candidate)
    if not _may_sum_in_fp16(candidate.identity, precision):
        trials = replace(trials, trials=[each for each in trials.trials if not each.has_fp16_sums])

    # An output that is stored in a coarse type has that rounding, whatever computed it.
    factors = {
        spec.name: coarsest(precision, _DECLARED_PRECISIONS.get(spec.dtype, precision)).noise_factor
        for spec in reference.signature.outputs
    }
    return Tolerances(
        precision,
        trials.no_simulation,
        values={
            name: _value_noise(name, candidate, trials, factors[name]) for name in stats.values
        },
        discrete={
            name: _discrete_noise(name, candidate, trials, factors[name]) for name in stats.discrete
        },
        detections={
            name: detection_noise.estimate(each, trials, factors[name])
            for name, each in stats.detections.items()
        },
        row_counts={name: rate_noise.row_counts(name, trials) for name in stats.row_counts},
        simulated=trials.precision,
    )


def _discrete_noise(
    output: str, candidate: CandidateRun, trials: Trials, factor: float
) -> rate_noise.DiscreteNoise:
    found = rate_noise.discrete(output, candidate.stats.layout, trials)
    counted_at = trials.precision if found.noise.is_simulated else FP16
    return replace(found, noise=found.noise.scaled(factor / counted_at.noise_factor))


def _may_sum_in_fp16(candidate: Identity, precision: Precision) -> bool:
    """An FP16 engine may, and so may a model of unknown origin. Our other variants never do."""
    manifest = candidate.manifest
    may_be_engine = manifest is None or manifest.kind in ("tensorrt", "imported", "added")
    return precision is FP16 and may_be_engine


def _value_noise(output: str, candidate: CandidateRun, trials: Trials, factor: float) -> ValueNoise:
    stats = candidate.stats.values[output]
    rows_vary = output in candidate.stats.layout.rows_vary
    lined = value_trials.line_up(output, stats, trials.trials, rows_vary=rows_vary)
    groups = estimate(stats, trials, lined)
    is_simulated = groups[stats.ordinary_group].is_simulated
    measured_at = trials.precision if is_simulated else FP16
    own = own_noise.measure(
        output,
        stats,
        candidate.first_samples,
        candidate.worst_samples,
        lined if is_simulated or trials.no_simulation else [],
        is_simulated=is_simulated,
        precision=measured_at,
        factor=factor / measured_at.noise_factor,
    )
    scaling = factor / trials.precision.noise_factor
    has_unclipped = measured_at is INT8 and len(lined[0].first) >= FEW_SAMPLES
    return ValueNoise(
        {number: each.scaled(scaling) for number, each in groups.items()},
        own,
        factor,
        unclipped=lined[0].rms if has_unclipped else None,
    )
