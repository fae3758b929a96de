"""`validate select`: the fastest of the variants that are still the same model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from triton_parity.core import files
from triton_parity.core.errors import InputError, RefusedError
from triton_parity.core.repository import results
from triton_parity.core.repository import store as repository
from triton_parity.core.repository.results import Results, VersionId
from triton_parity.core.repository.store import Artifact, Repository


@dataclass(frozen=True)
class Strategy:
    """By `throughput`, by `latency`, or by `both`: the most throughput for each unit of latency.

    With a budget, only the measurements whose p99 is within it count.
    """

    by: Literal["throughput", "latency", "both"] = "both"
    latency_budget_ms: float | None = None

    def __post_init__(self) -> None:
        if self.by not in ("throughput", "latency", "both"):
            raise InputError(f"A strategy goes by throughput, latency or both, not by '{self.by}'.")
        if self.latency_budget_ms is not None and not self.latency_budget_ms > 0:
            raise InputError("The latency budget must be above 0.")

    def __str__(self) -> str:
        return self.by + (
            f" within {self.latency_budget_ms:g} ms" if self.latency_budget_ms else ""
        )


@dataclass(frozen=True)
class Contender:
    """Its best throughput and its least median latency, or why it cannot win."""

    artifact: Artifact
    throughput: float | None = None
    latency_ms: float | None = None
    excluded: str | None = None


@dataclass(frozen=True)
class Selection:
    winner: Artifact
    strategy: Strategy
    contenders: tuple[Contender, ...]


def why_not(artifact: Artifact, reference: Artifact, noted: Results) -> str | None:
    """Why a model does not count as the reference's equal, if it does not."""
    if artifact.folder == reference.folder:
        return None
    verdict = noted.verdict(VersionId.of(artifact))
    if verdict is None or verdict.reference != VersionId.of(reference):
        return f"this version was not compared with {reference}"
    return None if verdict.verdict == "pass" else "it failed `compare`"


def contenders(reference: Artifact, strategy: Strategy) -> list[Contender]:
    store = reference.repo
    noted = results.read(store)
    compared = {
        v.subject.name for v in noted.verdicts if v.reference and v.reference.name == reference.name
    }
    compared |= {each.name for each in store.variants_of(reference.name)}
    found = []
    for artifact in [
        reference,
        *(a for a in store.current() if a.name in compared - {reference.name}),
    ]:
        profile, budget = noted.profile(VersionId.of(artifact)), strategy.latency_budget_ms
        points = [
            p for p in (profile.points if profile else ()) if budget is None or p.p99_ms <= budget
        ]
        unmeasured = (
            "no measurement is within the budget" if profile else "this version has no profile"
        )
        found.append(
            Contender(
                artifact,
                max((point.throughput for point in points), default=None),
                min((point.p50_ms for point in points), default=None),
                why_not(artifact, reference, noted) or (None if points else unmeasured),
            )
        )
    return found


def best(field: Sequence[Contender], strategy: Strategy) -> Artifact:
    def score(each: Contender) -> float:
        throughput, latency = each.throughput or 0, each.latency_ms or float("inf")
        return {"throughput": throughput, "latency": 1 / latency, "both": throughput / latency}[
            strategy.by
        ]

    eligible = [each for each in field if each.excluded is None]
    if not eligible:
        reasons = "".join(f"\n  {each.artifact}: {each.excluded}" for each in field)
        names = " ".join(each.artifact.name for each in field)
        if any(each.excluded and "budget" in each.excluded for each in field):
            raise RefusedError(
                f"No model can be chosen:{reasons}", "Raise the budget, or profile smaller batches."
            )
        raise InputError(
            f"No model can be chosen:{reasons}",
            f"Run `validate compare {names}` and `validate profile {names}`.",
        )
    return max(eligible, key=score).artifact


def select(
    reference: str = "pt",
    *,
    strategy: Strategy | None = None,
    repo: files.StrPath = repository.DEFAULT,
) -> Selection:
    """Choose among a reference and its variants, and note the choice for `deploy`."""
    store, strategy = Repository(repo), strategy or Strategy()
    base = store.get(reference)
    field = contenders(base, strategy)
    winner = best(field, strategy)
    with store.locked():
        results.merge(
            store, choices=[results.Choice(VersionId.of(base), VersionId.of(winner), str(strategy))]
        )
    return Selection(winner, strategy, tuple(field))


def chosen(reference: Artifact) -> Artifact | None:
    """What `select` chose for this reference, if that still holds."""
    store = reference.repo
    noted = results.read(store)
    for choice in (each for each in noted.choices if each.reference == VersionId.of(reference)):
        artifact = store.find(choice.subject.name)
        if artifact and VersionId.of(artifact) == choice.subject:
            return None if why_not(artifact, reference, noted) else artifact
    return None
