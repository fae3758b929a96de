"""The judge: a pure function from what was measured to one candidate's checks."""

from collections.abc import Sequence
from dataclasses import dataclass

from triton_parity.validate.checks import (
    accuracy,
    batch_invariance,
    meaning,
    numeric,
    preconditions,
)
from triton_parity.validate.checks.policy import Policy
from triton_parity.validate.measure.data_pass import CandidateRun, ReferenceRun
from triton_parity.validate.measure.resend import Resent
from triton_parity.validate.measure.statements import Statements
from triton_parity.validate.reports.report import Check
from triton_parity.validate.tolerance.limits import Tolerances


@dataclass(frozen=True)
class Observations:
    """Everything that a candidate's verdict rests on. It holds no Runner."""

    reference: ReferenceRun
    reference_varies: bool | None  # Whether its answer depends on its input, if that is known.
    reference_weights: str | None  # Their hash.
    candidate: CandidateRun
    tolerances: Tolerances
    resent: Resent | None  # None if the candidate broke its contract, and so was not sent more.
    classes: Sequence[str]
    statements: tuple[Statements, Statements]  # The reference's, and the candidate's.


def judge(seen: Observations, policy: Policy) -> tuple[Check, ...]:
    """Return every check, in the order of the report. The candidate passes if none fails."""
    reference, candidate = seen.reference, seen.candidate
    checks = list(preconditions.contract(reference, candidate))
    for name, stats in candidate.stats.items():
        checks += numeric.output_checks(stats, seen.tolerances.outputs[name], seen.classes)
    checks += accuracy.candidate_checks(candidate.accuracy, policy)
    if seen.resent:
        checks += batch_invariance.checks(seen.resent, seen.tolerances)
    checks += meaning.checks(*seen.statements)
    checks.append(
        preconditions.lineage(reference.identity, seen.reference_weights, candidate.identity)
    )
    checks.append(preconditions.reference_varies(seen.reference_varies))
    checks += accuracy.reference_checks(reference.accuracy, policy)
    return tuple(checks)
