"""The judge: a pure function from what was measured to one candidate's checks."""

from collections.abc import Sequence
from dataclasses import dataclass

from triton_parity.validate.checks import accuracy, batch_invariance, numeric, preconditions
from triton_parity.validate.checks.policy import Policy
from triton_parity.validate.measure.data_pass import CandidateRun, ReferenceRun
from triton_parity.validate.measure.resend import Resent
from triton_parity.validate.reports.report import Check
from triton_parity.validate.tolerance.limits import Tolerances


@dataclass(frozen=True)
class Observations:
    """Everything that a candidate's verdict rests on. It holds no Runner.

    Attributes:
        reference_varies: Whether the reference's answer depends on its input. None if unknown.
        reference_weights: The hash of the reference's weights, if it is known.
        resent: None if the candidate broke its contract, and so was not sent samples again.
        classes: The class names, for the checks' details.
    """

    reference: ReferenceRun
    reference_varies: bool | None
    reference_weights: str | None
    candidate: CandidateRun
    tolerances: Tolerances
    resent: Resent | None
    classes: Sequence[str]


def judge(seen: Observations, policy: Policy) -> tuple[Check, ...]:
    """Return every check, in the order of the report. The candidate passes if none fails."""
    reference, candidate = seen.reference, seen.candidate
    checks = list(preconditions.contract(reference, candidate))
    for name, stats in candidate.stats.items():
        checks += numeric.output_checks(stats, seen.tolerances.outputs[name], seen.classes)
    checks += accuracy.candidate_checks(candidate.accuracy, policy)
    if seen.resent:
        checks += batch_invariance.checks(seen.resent, seen.tolerances)
    checks.append(
        preconditions.lineage(reference.identity, seen.reference_weights, candidate.identity)
    )
    checks.append(preconditions.reference_varies(seen.reference_varies))
    checks += accuracy.reference_checks(reference.accuracy, policy)
    return tuple(checks)
