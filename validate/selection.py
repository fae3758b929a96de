"""`validate select`: the fastest of the variants that are still the same model."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from triton_parity.core import files
from triton_parity.core.errors import InputError, RefusedError
from triton_parity.core.repository import gate, results, store
from triton_parity.core.repository.results import Results, VersionId
from triton_parity.core.repository.store import Artifact, Repository

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Strategy:
    """What counts as fastest.

    Attributes:
        by: `throughput`, `latency`, or `both`, which is throughput divided by latency.
        latency_budget_ms: If given, only measurements whose p99 latency is within it count.
    """

    by: Literal["throughput", "latency", "both"] = "both"
    latency_budget_ms: float | None = None

    def __post_init__(self) -> None:
        if self.by not in ("throughput", "latency", "both"):
            raise InputError(f"A strategy goes by throughput, latency or both, not by '{self.by}'.")
        if self.latency_budget_ms is not None and not self.latency_budget_ms > 0:
            raise InputError("The latency budget must be above 0.")

    def __str__(self) -> str:
        if self.latency_budget_ms:
            return f"{self.by} within {self.latency_budget_ms:g} ms"
        return self.by


@dataclass(frozen=True)
class Contender:
    artifact: Artifact
    throughput: float | None = None  # Its best, in samples a second.
    latency_ms: float | None = None  # Its lowest median.
    excluded: str | None = None  # Why it cannot be chosen, if it cannot.
    over_budget: bool = False  # Whether the latency budget is that reason.


@dataclass(frozen=True)
class Selection:
    winner: Artifact
    strategy: Strategy
    contenders: tuple[Contender, ...]


def select(
    reference: str = "pt", *, strategy: Strategy | None = None, repo: files.StrPath = store.DEFAULT
) -> Selection:
    """Choose the fastest of a model and those that passed against it, and save that for `deploy`.

    It uses the verdicts and profiles that `compare` and `profile` saved, and runs no model. A
    simulated FP16 model is never chosen: its speed says nothing of an engine's.

    Args:
        reference: `NAME` or `NAME:VERSION`.
        strategy: What counts as fastest.
        repo: The model repository.

    Raises:
        RefusedError: The reference has failed, or no model is within the latency budget.
        InputError: No model has both a verdict and a profile.
    """
    repository = Repository(repo)
    strategy = strategy or Strategy()
    original = repository.get(reference)
    for name, error in repository.damaged().items():
        log.warning("'%s' cannot be considered. %s %s", name, error.message, error.hint)
    gate.refuse_failed(original)
    considered = contenders(original, strategy)
    winner = best(considered, strategy)
    gate.require_deployable(winner)
    choice = results.Choice(VersionId.of(original), VersionId.of(winner), str(strategy))
    with repository.locked():
        results.merge(repository, Results(choices=(choice,)))
    return Selection(winner, strategy, tuple(considered))


def contenders(reference: Artifact, strategy: Strategy) -> list[Contender]:
    """Return the reference, its variants, and any other model that was compared with it."""
    saved = results.read_with_origins(reference.repo)
    names = {variant.name for variant in reference.repo.variants_of(reference.name)}
    for verdict in saved.verdicts:
        if verdict.reference and verdict.reference.name == reference.name:
            names.add(verdict.subject.name)
    names.discard(reference.name)
    others = [artifact for artifact in reference.repo.current() if artifact.name in names]
    return [_contender(each, reference, saved, strategy) for each in (reference, *others)]


def _contender(
    artifact: Artifact, reference: Artifact, saved: Results, strategy: Strategy
) -> Contender:
    profile = saved.profile(VersionId.of(artifact))
    budget = strategy.latency_budget_ms or math.inf
    points = [point for point in profile.points if point.p99_ms <= budget] if profile else []
    excluded = _why_not_equivalent(artifact, reference, saved)
    is_simulated = artifact.manifest is not None and artifact.manifest.kind == "twin"
    if is_simulated and artifact.folder != reference.folder:
        return Contender(artifact, excluded=excluded or "simulated FP16 is not ranked by speed")
    over_budget = excluded is None and profile is not None and not points
    if over_budget:
        excluded = "no measurement is within the budget"
    elif excluded is None and profile is None:
        excluded = "this version has no profile"
    return Contender(
        artifact,
        throughput=max((point.throughput for point in points), default=None),
        latency_ms=min((point.p50_ms for point in points), default=None),
        excluded=excluded,
        over_budget=over_budget,
    )


def _why_not_equivalent(artifact: Artifact, reference: Artifact, saved: Results) -> str | None:
    standing = gate.standing(artifact, saved)
    if standing.status == "fail":
        return standing.reason
    if artifact.folder == reference.folder:
        return None
    if standing.status == "changed":
        return standing.reason
    # A pass under --eager has no file as its reference, and counts for the model's parent.
    parent = artifact.manifest.parent if artifact.manifest else None
    own = VersionId.of(reference)
    is_parent = parent is not None and parent.sha256 == own.sha256
    if any(each.reference == own or (is_parent and not each.reference) for each in standing.passes):
        return None
    return f"this version was not compared with {reference}"


def best(considered: Sequence[Contender], strategy: Strategy) -> Artifact:
    """Return the fastest contender that is not excluded, or raise with each one's reason."""
    eligible = [each for each in considered if each.excluded is None]
    if eligible:
        return max(eligible, key=lambda each: _score(each, strategy)).artifact
    reasons = "".join(f"\n  {each.artifact}: {each.excluded}" for each in considered)
    message = f"No model can be chosen:{reasons}"
    if any(each.over_budget for each in considered):
        raise RefusedError(message, "Raise the budget, or profile smaller batches.")
    names = " ".join(each.artifact.name for each in considered)
    raise InputError(message, f"Run `validate compare {names}` and `validate profile {names}`.")


def _score(contender: Contender, strategy: Strategy) -> float:
    throughput = contender.throughput or 0
    latency = contender.latency_ms or math.inf
    scores = {"throughput": throughput, "latency": 1 / latency, "both": throughput / latency}
    return scores[strategy.by]


def chosen(reference: Artifact) -> Artifact | None:
    """Return what `select` chose for this reference, if that version is served and passes.

    Raises RefusedError if it has failed since, so that no other model is deployed unnoticed.
    """
    saved = results.read_with_origins(reference.repo)
    for choice in saved.choices:
        if choice.reference != VersionId.of(reference):
            continue
        artifact = reference.repo.find(choice.subject.name)
        if artifact and VersionId.of(artifact) == choice.subject:
            gate.refuse_failed(artifact)
            return None if _why_not_equivalent(artifact, reference, saved) else artifact
    return None
