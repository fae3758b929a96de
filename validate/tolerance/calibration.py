"""Working out each candidate's tolerances, by simulating FP16 on the reference where possible."""

from triton_parity.core.precision import FP16
from triton_parity.validate.checks.policy import Policy
from triton_parity.validate.measure.data_pass import CandidateRun, ReferenceRun
from triton_parity.validate.tolerance.defaults import default_noise
from triton_parity.validate.tolerance.estimate import estimate
from triton_parity.validate.tolerance.judged_precision import judged_precision
from triton_parity.validate.tolerance.limits import OutputLimits, Tolerances
from triton_parity.validate.tolerance.noise import Noise, NoSimulationError
from triton_parity.validate.tolerance.simulator import Simulator


def calibrate(
    simulator: Simulator, reference: ReferenceRun, candidate: CandidateRun, policy: Policy
) -> Tolerances:
    precision = judged_precision(policy.precision, reference.identity, candidate.identity)
    outputs = {}
    for name, noise in _fp16_noise(simulator, reference, candidate).items():
        factor = precision.noise_factor
        # An output that is stored in FP16 has that rounding, whatever computed it.
        if reference.first_answers[0][name].dtype == FP16.dtype:
            factor = max(factor, FP16.noise_factor)
        is_discrete = candidate.stats[name].is_discrete
        outputs[name] = OutputLimits(name, is_discrete, noise.scaled(factor), policy)
    return Tolerances(precision, outputs)


def _fp16_noise(
    simulator: Simulator, reference: ReferenceRun, candidate: CandidateRun
) -> dict[str, Noise]:
    if not candidate.stats:
        return {}
    keep, worst_samples = candidate.identity.provenance.keep_fp32, candidate.worst_samples
    try:
        on_first = simulator.on_first_batches(keep)
        on_worst = simulator.run(keep, [each.sample for each in worst_samples])
    except NoSimulationError as error:
        return {name: default_noise(stats, error.reason) for name, stats in candidate.stats.items()}
    first = list(zip(reference.first_answers, on_first, strict=True))
    worst = list(zip((each.expected for each in worst_samples), on_worst, strict=True))
    return {name: estimate(name, stats, first, worst) for name, stats in candidate.stats.items()}
