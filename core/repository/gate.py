"""The gate: whether a version may be promoted, selected or deployed, going by its verdicts."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from triton_parity.core.errors import InputError, RefusedError, listing
from triton_parity.core.repository import coverage, failures, results, store
from triton_parity.core.repository.coverage import Coverage
from triton_parity.core.repository.failures import Model
from triton_parity.core.repository.manifest import Parent
from triton_parity.core.repository.results import Results, Verdict, VersionId
from triton_parity.core.repository.store import Artifact, Repository

log = logging.getLogger(__name__)

_COMPARE = "Run: validate compare REFERENCE CANDIDATE --data DATA"


@dataclass(frozen=True)
class Standing:
    """What a version's verdicts add up to.

    Attributes:
        status: `pass`; `fail`; `changed`, if it was edited after it passed; `unjudged`; or
            `forced`, if it was promoted to this repository without a pass.
        reason: Why it has not passed, as a clause such as "it failed ...".
        hint: What to do about that.
        caveats: What weakens its pass, each as a clause.
        passes: The verdicts that it passed on, as the subject or as the reference.
        failures: The failures that stand against it: its own, and those of its references.
    """

    status: Literal["pass", "fail", "changed", "unjudged", "forced"]
    reason: str = ""
    hint: str = ""
    caveats: tuple[str, ...] = ()
    passes: tuple[Verdict, ...] = ()
    failures: tuple[Verdict, ...] = ()

    @property
    def has_data(self) -> bool:
        """Whether it passed on real data."""
        return any(not each.generated_data for each in self.passes)


def standing(artifact: Artifact, recorded: Results, *, lineage: bool = True) -> Standing:
    """Return a version's standing. Without `lineage`, a stale variant does not count as failed."""
    if not (recorded.verdicts or recorded.overrides):  # No file needs hashing.
        return _without_pass(artifact, None, recorded)
    model = Model.of(artifact)
    ancestors = list(_ancestors(artifact))
    forced = [
        each
        for each in recorded.overrides
        if not each.destination and each.covered == model.covered
        if model.is_same(each.subject, each.covered)
    ]
    excused = {failure for each in forced for failure in each.failures}

    def against(other: Model) -> list[Verdict]:
        return [each for each in _standing_failures(other, recorded) if each.id not in excused]

    own = [
        each
        for each in against(model)
        if each.question != "lineage" or (lineage and _is_served(each.reference, artifact.repo))
    ]
    inherited = [f for each in ancestors for f in against(each) if f.question != "lineage"]
    if own or inherited:
        return _failed("it was made from", own, inherited)

    passes, through_failed = [], []
    waiting: Standing | None = None
    for verdict, other in _passes(model, recorded):
        if ancestors and verdict.subject != model.id:
            continue  # What was made from a variant shares its faults, and cannot vouch for it.
        if unproven := _through_unproven_parent(artifact, verdict, recorded):
            waiting = unproven
            continue
        found = [each for each in against(other) if _discredits(each, model)] if other else []
        if not found:
            passes.append(verdict)
        elif verdict.subject == model.id:
            through_failed += found
    if through_failed and not passes:
        return _failed("it agrees only with", [], through_failed)
    if forced and (excused or not passes):
        when = forced[-1].created[:10]
        reason = f"it was promoted with --force on {when}, although {forced[-1].reason}"
        return Standing("forced", reason, passes=tuple(passes))
    if not passes:
        return waiting or _without_pass(artifact, model, recorded)
    return Standing("pass", caveats=_caveats(model, passes, recorded), passes=tuple(passes))


def _through_unproven_parent(
    artifact: Artifact, verdict: Verdict, recorded: Results
) -> Standing | None:
    """Return the standing of a pass against a parent that is a variant, and has not passed."""
    parent = artifact.manifest.parent if artifact.manifest else None
    if not (parent and verdict.reference and verdict.reference.sha256 == parent.sha256):
        return None
    found = _find_parent(parent, artifact.repo)
    if not (found and found.manifest and found.manifest.parent):
        return None
    if str(artifact) in {str(each.id) for each in _ancestors(found)}:  # Each is the other's parent.
        return None
    of_parent = standing(found, recorded, lineage=False)
    if of_parent.status in ("pass", "forced"):
        return None
    reason = f"it passed only against the variant {found}, which has no pass of its own"
    return Standing("unjudged", reason, of_parent.hint)


def _discredits(failure: Verdict, model: Model) -> bool:
    """Return whether another model's failure makes it worthless to `model` as a reference."""
    if failure.question == "retrained" and failure.reference:  # It may be worse than `model`.
        return failure.reference.sha256 != model.id.sha256
    return failure.question != "lineage"


def _standing_failures(model: Model, recorded: Results) -> list[Verdict]:
    """Return the failures that no pass has ended, and no `--force` of that model."""
    overridden = {
        failure
        for each in recorded.overrides
        if not each.destination and model.is_same(each.subject, each.covered)
        for failure in each.failures
    }
    return [
        failure
        for failure, ending in failures.with_endings(model, recorded.verdicts)
        if ending is None and failure.id not in overridden
    ]


def _failed(relation: str, own: Sequence[Verdict], others: Sequence[Verdict]) -> Standing:
    first = (own or others)[-1]
    if own:
        reason = f"it {failures.describe(first)}"
    else:
        reason = f"{relation} {first.subject}, which {failures.describe(first)}"
    every = tuple({each.id: each for each in (*own, *others)}.values())
    if len(every) > 1:
        reason += f"; {len(every)} failures stand in all"
    return Standing("fail", reason, failures.remedy(first), failures=every)


def _is_served(version: VersionId | None, repo: Repository) -> bool:
    with suppress(InputError):
        if version and (served := repo.find(version.name)):
            return VersionId.of(served).sha256 == version.sha256
    return False


def _ancestors(artifact: Artifact) -> Iterator[Model]:
    """Yield a variant's parent, that one's parent, and so on."""
    seen = set()
    parent = artifact.manifest.parent if artifact.manifest else None
    while parent and parent not in seen:
        seen.add(parent)
        found = _find_parent(parent, artifact.repo)
        version = found.version if found else parent.version
        yield Model(
            VersionId(parent.name, version, parent.sha256), coverage.of(found) if found else {}
        )
        parent = found.manifest.parent if found and found.manifest else None


def _find_parent(parent: Parent, repo: Repository) -> Artifact | None:
    """Find a parent by its hash, since a promotion can give it another number."""
    for number in (parent.version, *store.versions(repo.path / parent.name)):
        with suppress(InputError):
            found = repo.get(f"{parent.name}:{number}")
            if found.manifest and found.manifest.sha256 == parent.sha256:
                return found
    return None


def _roles(model: Model, recorded: Results) -> Iterator[tuple[Verdict, Coverage, Model | None]]:
    """Yield each pass that speaks for this version, what it covered of it, and the other model."""
    for each in recorded.verdicts:
        if each.verdict != "pass" or not (each.counts and each.sufficient):
            continue
        if each.subject == model.id:
            other = Model(each.reference, each.reference_covered) if each.reference else None
            yield each, each.covered, other
        elif each.reference == model.id and each.question == "parity":
            yield each, each.reference_covered, Model(each.subject, each.covered)


def _passes(model: Model, recorded: Results) -> list[tuple[Verdict, Model | None]]:
    """Return the passes that cover the version as it is now, each with the other model in it."""
    roles = list(_roles(model, recorded))
    # Format 1 covers only the model file, so its passes give way to any that cover more.
    only_format_1 = all(verdict.is_format_1 for verdict, _, _ in roles)
    return [
        (each, other) for each, covered, other in roles if only_format_1 or covered == model.covered
    ]


def _without_pass(artifact: Artifact, model: Model | None, recorded: Results) -> Standing:
    parent = artifact.manifest.parent if artifact.manifest else None
    hint = _COMPARE
    if parent:
        hint = f"Run: validate compare {parent.name} {artifact.name} --data DATA"
    elif artifact.manifest and not artifact.manifest.source.get("name", "<").startswith("<"):
        hint = f"Run: validate compare {artifact.name} {artifact.name} --eager --data DATA"
    changed = _changed_parts(model, recorded) if model else []
    if changed:
        is_plural = len(changed) > 1 or changed[0].startswith("labels of ")
        reason = f"its {listing(changed)} {'have' if is_plural else 'has'} changed since it passed"
        return Standing("changed", reason, hint)
    return Standing("unjudged", "it has not passed `validate compare`", hint)


def _changed_parts(model: Model, recorded: Results) -> list[str]:
    for _, covered, _ in list(_roles(model, recorded))[::-1]:
        if covered:
            return coverage.differences(covered, model.covered)
    for verdict in recorded.verdicts:
        for earlier in filter(None, (verdict.subject, verdict.reference)):
            if str(earlier) == str(model.id) and earlier != model.id and verdict.verdict == "pass":
                return ["model file"]
    return []


def _caveats(model: Model, passes: Sequence[Verdict], recorded: Results) -> tuple[str, ...]:
    """Say what weakens the strongest pass, and any pass that ended a failure."""
    best = max(passes, key=lambda v: (not v.generated_data, not v.tolerances, v.samples))
    caveats = []
    if best.generated_data:
        caveats.append("it passed on random inputs only")
    if best.is_format_1:
        caveats.append("its pass is from an earlier release, and covers only the model file")
    flags = list(best.tolerances)
    for failure, ending in failures.with_endings(model, recorded.verdicts):
        if ending:
            flags += ending.tolerances
            caveats += failures.weakenings(failure, ending)
    if flags:
        caveats.append(f"it passed with given tolerances: {' '.join(dict.fromkeys(flags))}")
    for failure in _failures_of_file_elsewhere(model, recorded):
        caveats.append(f"as {failure.subject}, the same file {failures.describe(failure)}")
    return tuple(dict.fromkeys(caveats))


def _failures_of_file_elsewhere(model: Model, recorded: Results) -> list[Verdict]:
    """Return what stands against the file under other names, labels or preprocessing.

    They do not block it, since each model has its own data and policy.
    """
    others = {
        each.subject: Model(each.subject, each.covered)
        for each in recorded.verdicts
        if each.verdict == "fail" and each.subject.sha256 and each.subject.sha256 == model.id.sha256
        if not model.is_same(each.subject, each.covered)
    }
    return [
        failure
        for other in others.values()
        for failure in _standing_failures(other, recorded)[-1:]
        if failure.question != "lineage"
    ]


def refuse_failed(artifact: Artifact) -> Standing:
    """Return a version's standing, or raise RefusedError if a failure stands against it."""
    found = standing(artifact, results.read_with_origins(artifact.repo))
    if found.status == "fail":
        raise RefusedError(f"{artifact} is refused: {found.reason}.", found.hint)
    return found


def require_deployable(artifact: Artifact) -> None:
    """Refuse a version that has failed. Warn if it has no pass, or a weak one."""
    found = refuse_failed(artifact)
    if found.status != "pass":
        log.warning("%s", f"{artifact}: {found.reason}. {found.hint}".strip())
    for caveat in found.caveats:
        log.warning("%s: %s.", artifact, caveat)
