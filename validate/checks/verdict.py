"""The judge: a pure function from what was measured to one candidate's checks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from triton_parity.validate.checks import (
    accuracy,
    batch_invariance,
    detections,
    discrete,
    int8,
    meaning,
    numeric,
    preconditions,
    signal,
)
from triton_parity.validate.checks.policy import Policy
from triton_parity.validate.measure.data_pass import CandidateRun, ReferenceRun
from triton_parity.validate.measure.int8_findings import Int8Findings
from triton_parity.validate.measure.resend import Resent
from triton_parity.validate.measure.statements import Statements
from triton_parity.validate.reports import explanations
from triton_parity.validate.reports.report import Check
from triton_parity.validate.tolerance.limits import Tolerances

SIZES = "sizes"


@dataclass(frozen=True)
class Measured:
    """One pass over some samples, with the tolerances for them."""

    reference: ReferenceRun
    candidate: CandidateRun
    tolerances: Tolerances


@dataclass(frozen=True)
class EdgeRun:
    """A pass over a size or padding that the data lack, or the reason why there was none."""

    title: str
    measured: Measured | None = None
    skipped: str = ""


@dataclass(frozen=True)
class Observations(Measured):
    """Everything that a candidate's verdict rests on. It holds no Runner."""

    reference_varies: bool | None  # Whether its answer depends on its input, if that is known.
    reference_weights: str | None  # Their hash.
    resent: Resent | None  # None if the candidate broke its contract, and so was not sent more.
    edges: Sequence[EdgeRun]
    classes: Sequence[str]
    statements: tuple[Statements, Statements]  # The reference's, and the candidate's.
    int8: Int8Findings | None = None  # Only for a quantised candidate.


def judge(seen: Observations, policy: Policy) -> tuple[Check, ...]:
    """Return every check, in the order of the report. The candidate passes if none fails."""
    reference, candidate = seen.reference, seen.candidate
    checks = list(output_checks(seen, policy, seen.classes))
    for name, stats in candidate.stats.values.items():
        factor = seen.tolerances.values[name].factor
        checks += signal.checks(name, stats, candidate.first_samples, factor, policy)
    if seen.int8:
        checks += int8.checks(seen.int8, seen.tolerances, policy)
    checks += accuracy.candidate_checks(candidate.accuracy, policy)
    if seen.resent:
        checks += batch_invariance.checks(seen.resent, seen.tolerances, policy)
    told = {(check.name, check.output) for check in checks if check.failed}
    checks += [edge_check(edge, policy, seen.classes, told) for edge in seen.edges]
    checks += meaning.checks(*seen.statements)
    checks.append(
        preconditions.lineage(reference.identity, seen.reference_weights, candidate.identity)
    )
    checks.append(preconditions.reference_varies(seen.reference_varies))
    checks += accuracy.reference_checks(reference.accuracy, policy)
    return tuple(checks)


def output_checks(measured: Measured, policy: Policy, classes: Sequence[str]) -> Iterator[Check]:
    """Yield the contract's checks, and each output's checks against its noise."""
    stats, tolerances = measured.candidate.stats, measured.tolerances
    yield from preconditions.contract(measured.reference, measured.candidate)
    for name in stats.layout.kinds:
        factor = tolerances.rate_factor(name)
        if name in stats.row_counts:
            trials = tolerances.row_counts[name]
            yield from discrete.row_count_checks(
                name, stats.row_counts[name], trials, factor, policy
            )
        if name in stats.values:
            yield from numeric.output_checks(
                name, stats.values[name], tolerances.values[name], policy, classes
            )
        elif name in stats.discrete:
            yield from discrete.output_checks(
                name, stats.discrete[name], tolerances.discrete[name], factor, policy
            )
        elif name in stats.detections:
            yield from detections.checks(
                name, stats.detections[name], tolerances.detections[name], factor, policy, classes
            )


def edge_check(
    edge: EdgeRun,
    policy: Policy,
    classes: Sequence[str],
    told: set[tuple[str, str | None]] | None = None,
) -> Check:
    """Sum up an edge's checks in one, which names the most telling failure.

    `told` has the checks and outputs whose failure was spelt out before. This one is added to it.
    """
    if edge.measured is None:
        return Check(SIZES, "not applicable", detail=f"{edge.title}, was not tried: {edge.skipped}")
    failed = [check for check in output_checks(edge.measured, policy, classes) if check.failed]
    if not failed:
        return Check(SIZES, "pass", detail=edge.title)
    first = min(failed, key=lambda check: explanations.rank(check.name))
    figures = f"{first.value_text}, tolerance {first.limit_text}" if first.limit_text else ""
    what = f"{first.name} of {first.output}" if first.output else first.name
    failure = "the candidate returns an error" if first.name == "answers" else f"{what} fails"
    if told is not None and (first.name, first.output) in told:
        return Check(SIZES, "fail", detail=f"at {edge.title}, {failure} too")
    if told is not None:
        told.add((first.name, first.output))
    detail = f"at {edge.title}, {failure}: {'; '.join(filter(None, (figures, first.detail)))}"
    return Check(SIZES, "fail", detail=detail, worst=first.worst)
