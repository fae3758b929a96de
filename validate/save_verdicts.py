"""Saving verdicts in the repository, where `promote`, `select` and `deploy` read them."""

import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from triton_parity.core.errors import InputError
from triton_parity.core.repository import coverage, gate, results
from triton_parity.core.repository.results import Question, Verdict, VersionId
from triton_parity.core.repository.store import Artifact, Repository
from triton_parity.runtime.runner import Identity, Runner
from triton_parity.validate import runners
from triton_parity.validate.checks.policy import Policy
from triton_parity.validate.reports.report import CandidateResult, Report
from triton_parity.validate.runners import Location

log = logging.getLogger(__name__)

_REFERENCE_CHECKS = {"reference-top1", "reference-varies"}
_WORSE_THAN_OLD_MODEL = {"accuracy-change", "class-drop", "enough-samples"}


@dataclass(frozen=True)
class _Side:
    """One of the models in a comparison, as it was before the run."""

    identity: Identity
    id: VersionId | None
    covered: dict[str, str]
    is_certain: bool  # Whether the file with that id is known to be the one that answered.


def prepare(
    models: Sequence[Runner], location: Location, policy: Policy
) -> Callable[[Report], None]:
    """Note what each model consists of now, and return the function that saves a report on them.

    A verdict therefore never covers an edit that was made while the comparison ran.
    """
    reference, *candidates = (_side(model.identity, location) for model in models)
    return functools.partial(_save, reference, candidates, policy)


def _side(identity: Identity, location: Location) -> _Side:
    artifact = identity.artifact
    known = runners.version_id(identity, location)
    if artifact is None or not (known or identity.is_served or identity.is_eager):
        return _Side(identity, known, {}, is_certain=known is not None)
    covered = coverage.of(artifact)
    served = identity.served_config
    if served is not None and not coverage.is_served_as_written(artifact.config, served):
        log.warning(
            "%s serves %s under another config than the repository's, so a pass will not "
            "promote it. Reload it there, or pass --start-server.",
            identity.location,
            artifact,
        )
        covered[coverage.CONFIG] = "another config was served"
    return _Side(identity, known or VersionId.of(artifact), covered, is_certain=known is not None)


def _save(reference: _Side, candidates: Sequence[_Side], policy: Policy, report: Report) -> None:
    def verdict_on(side: _Side, outcome: str, question: Question, failed: set[str]) -> Verdict:
        assert side.id
        return Verdict(
            side.id,
            None,
            outcome,
            report.samples,
            report.data.generated,
            id=results.new_id(),
            question=question,
            sufficient=False,
            covered=side.covered,
            data=report.data.description,
            data_sha256=report.data.sha256,
            labels_sha256=report.data.labels_sha256,
            tolerances=tuple(_given_tolerances(policy)),
            min_top1=policy.min_top1,
            failed_checks=tuple(sorted(failed)),
        )

    saved: list[tuple[_Side, Verdict]] = []
    for side, result in zip(candidates, report.candidates, strict=True):
        if not side.covered:
            continue
        failed = {check.name for check in result.failed_checks}
        question = _question(reference, side, failed, policy)
        verdict = replace(
            verdict_on(side, _outcome(failed, report), question, failed),
            reference=reference.id if reference.is_certain else None,
            reference_name=reference.identity.name,
            reference_covered=reference.covered,
            # A stale replica is no fault of the file.
            counts=failed != {"replicas"} and _counts(reference, side, result, question),
            sufficient=side.is_certain and _is_sufficient(reference, side, question),
        )
        if failed and failed <= _WORSE_THAN_OLD_MODEL and _is_earlier_version(side, reference):
            message = (
                "%s is older than %s, so this is not held against it. The old model comes first."
            )
            log.warning(message, side.id, reference.id)
            saved.append((side, replace(verdict, counts=False)))
            continue
        saved.append((side, verdict))
        parent = side.identity.provenance.parent
        if parent and not verdict.counts and "replicas" not in failed:
            message = "This verdict does not count for `promote`: %s has to match its parent, %s."
            log.info(message, side.id, parent.name)
    if reference.covered and not policy.retrained:
        for question, failed in _on_reference(reference, report):
            verdict = verdict_on(reference, "fail" if failed else "pass", question, failed)
            if question == "eager":
                verdict = replace(verdict, reference_name=reference.identity.name)
            saved.append((reference, verdict))

    by_repo: dict[Path, list[Verdict]] = {}
    for side, verdict in saved:
        assert side.identity.artifact
        by_repo.setdefault(side.identity.artifact.repo.path, []).append(verdict)
    for path, verdicts in by_repo.items():
        results.record(Repository(path), verdicts=verdicts)
    for side, result in zip(candidates, report.candidates, strict=True):
        if side.covered and side.identity.artifact and result.verdict == "pass":
            _warn_if_still_failed(side.identity.artifact)


def _warn_if_still_failed(artifact: Artifact) -> None:
    try:
        recorded = results.read_with_origins(artifact.repo)
        if all(each.verdict == "pass" for each in recorded.verdicts):  # No file needs hashing.
            return
        standing = gate.standing(artifact, recorded, lineage=False)
    except (InputError, OSError):  # The verdict could not be saved either, which has been said.
        return
    if standing.status == "fail":
        message = "%s passed here, but `promote` will refuse it: %s. %s"
        log.warning(message, artifact, standing.reason, standing.hint)


def _given_tolerances(policy: Policy) -> Iterator[str]:
    for name, value in policy.tolerances.items():
        yield f"--tolerance {name}={value:g}"
    for name, kind in policy.output_kinds.items():
        yield f"--output-kind {name}={kind}"
    if policy.precision not in (None, "fp32"):  # FP32 can only tighten the limits.
        yield f"--precision {policy.precision}"
    if policy.max_drop is not None:
        yield f"--max-drop {policy.max_drop:g}"


def _outcome(failed: set[str], report: Report) -> str:
    if not failed:
        return "pass"
    # Random inputs can leave a sound reference with one answer to all of them.
    needs_data = report.data.generated and failed == {"reference-varies"}
    return "inconclusive" if needs_data or failed == {"enough-samples"} else "fail"


def _question(reference: _Side, candidate: _Side, failed: set[str], policy: Policy) -> Question:
    if policy.retrained:
        return "retrained"
    if "lineage" in failed and reference.is_certain:
        return "lineage"
    return "eager" if reference.identity.is_eager else "parity"


def _is_same_file(reference: _Side, candidate: _Side) -> bool:
    ids = [(side.id.name, side.id.sha256) for side in (reference, candidate) if side.id]
    return len(ids) == 2 and ids[0] == ids[1]


def _is_earlier_version(candidate: _Side, reference: _Side) -> bool:
    if not (candidate.id and reference.id):
        return False
    return candidate.id.name == reference.id.name and candidate.id.version < reference.id.version


def _counts(
    reference: _Side, candidate: _Side, result: CandidateResult, question: Question
) -> bool:
    """Return whether the two models were meant to agree.

    Two versions of one model are meant to differ, and two variants can share a fault.
    """
    if question in ("retrained", "eager") or _is_same_file(reference, candidate):
        return True
    own, other = candidate.identity.provenance, reference.identity.provenance
    if own.parent:
        has_same_weights = bool(own.weights_sha256) and own.weights_sha256 == other.weights_sha256
        is_original = reference.identity.manifest is not None and other.parent is None
        return own.parent.name == reference.identity.name or (is_original and has_same_weights)
    if reference.identity.name == candidate.identity.name:
        return result.verdict == "pass"
    return other.parent is None


def _is_sufficient(reference: _Side, candidate: _Side, question: Question) -> bool:
    """A file proves nothing by matching itself, and a variant has to match its parent."""
    if question == "eager":
        return True
    if question == "retrained" and candidate.identity.provenance.parent:
        return False
    return not _is_same_file(reference, candidate)


def _on_reference(reference: _Side, report: Report) -> Iterator[tuple[Question, set[str]]]:
    """Yield what the run shows of the reference's own version, and the checks that it failed."""
    failed = {check.name for each in report.candidates for check in each.failed_checks}
    if not report.data.generated:
        yield "reference", failed & _REFERENCE_CHECKS
    if not reference.identity.is_eager:
        return
    if any(each.title == str(reference.id) for each in report.candidates):
        return
    # The traced file was no candidate, but the search for a failure's stage runs it first.
    if any(each.hops and each.hops[0].status == "broken" for each in report.candidates):
        yield "eager", failed
    elif report.passed:
        yield "eager", set()
