"""Titles such as `pt:1@local`, so that a report tells two models of one name apart."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from triton_parity.runtime.runner import Identity
from triton_parity.validate.reports.report import CandidateResult, ModelInfo, Report


@dataclass(frozen=True)
class PlacedModel(ModelInfo):
    place: str = ""

    @property
    def title(self) -> str:
        return f"{super().title}@{self.place}"


@dataclass(frozen=True)
class PlacedCandidate(CandidateResult):
    place: str = ""

    @property
    def title(self) -> str:
        return f"{super().title}@{self.place}"


def of_model(model: ModelInfo, identity: Identity) -> ModelInfo:
    return PlacedModel(**vars(model), place=identity.place) if identity.place else model


def of_report(report: Report, identities: Sequence[Identity]) -> Report:
    """Add each model's place. `identities` has the reference's first."""
    candidates = tuple(
        PlacedCandidate(**vars(result), place=identity.place) if identity.place else result
        for result, identity in zip(report.candidates, identities[1:], strict=True)
    )
    reference = of_model(report.reference, identities[0])
    return replace(report, reference=reference, candidates=candidates)
