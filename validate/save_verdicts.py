"""Saving verdicts in the repository, where `promote`, `select` and `deploy` read them."""

from collections.abc import Callable, Sequence

from triton_parity.core.repository import results
from triton_parity.runtime.runner import Identity, Runner
from triton_parity.validate import runners
from triton_parity.validate.checks.policy import Policy
from triton_parity.validate.reports.report import Report
from triton_parity.validate.runners import Location


def prepare(
    models: Sequence[Runner], location: Location, policy: Policy
) -> Callable[[Report], None]:
    reference, *candidates = (model.identity for model in models)
    return lambda report: save(report, reference, candidates, location)


def save(
    report: Report, reference: Identity, candidates: Sequence[Identity], location: Location
) -> None:
    """Save the verdict on each candidate that is known to be a version in a local repository."""
    reference_id = runners.version_id(reference, location)
    for candidate, result in zip(candidates, report.candidates, strict=True):
        candidate_id = runners.version_id(candidate, location)
        if candidate.artifact and candidate_id and _should_record_verdict(reference, candidate):
            verdict = results.Verdict(
                candidate_id, reference_id, result.verdict, report.samples, report.data.generated
            )
            results.record(candidate.artifact.repo, verdicts=[verdict])


def _should_record_verdict(reference: Identity, candidate: Identity) -> bool:
    """Record a variant's verdict only against its parent, and another's only against an original.

    Two versions of one model are meant to differ, and two variants can share a fault.
    """
    if parent := candidate.provenance.parent:
        return parent.name == reference.name
    return reference.name != candidate.name and reference.provenance.parent is None
