"""The part of the `preprocessing` check that compares tokenizers and feature extractors."""

from collections.abc import Iterator

from triton_parity.core.datasets.processor_traits import LENGTH_LIMIT
from triton_parity.core.signature import TensorSpec
from triton_parity.validate.measure.statements import Statements
from triton_parity.validate.reports.report import Check

_MOST_SHOWN = 3


def check(reference: Statements, candidate: Statements, *, retrained: bool) -> Check | None:
    """Return None unless both models have a tokenizer, or both have a feature extractor."""
    ours, theirs = reference.traits, candidate.traits
    if ours is None or theirs is None:
        return None
    if ours.sha256 == theirs.sha256:
        return Check("preprocessing", "pass", detail="the same stored processor")
    parts = {
        "tokenizer": (ours.tokenizer, theirs.tokenizer),
        "feature extractor": (ours.feature_extractor, theirs.feature_extractor),
    }
    shared = {part: both for part, both in parts.items() if all(both)}
    for part, (expected, actual) in shared.items():
        differences = [
            f"the {part}'s {name} is {other} for {candidate.model}, and {own} for {reference.model}"
            for name, own, other in _differences(expected, actual, reference.first_input)
        ]
        if differences:
            advice = f"Publish the one that is wrong again, with the other's {part}"
            if retrained:
                advice = f"Clients would have to change their {part} as the new weights go live"
            detail = f"{'; '.join(differences[:_MOST_SHOWN])}. {advice}"
            return Check("preprocessing", "fail", detail=detail)
    if not shared:
        return None
    return Check("preprocessing", "pass", detail=f"the same {' and '.join(shared)}")


def _differences(
    expected: dict[str, str], actual: dict[str, str], first_input: TensorSpec | None
) -> Iterator[tuple[str, str, str]]:
    for name, own in expected.items():
        other = actual.get(name, own)
        if own != other and not (name == LENGTH_LIMIT and _never_reached(first_input, own, other)):
            yield name, own, other


def _never_reached(spec: TensorSpec | None, *limits: str) -> bool:
    """Return whether the model's own limit is the lowest, so that texts are cut to it anyway."""
    if spec is None or not spec.shape or (spec.shape[-1] == -1 and not spec.bounds):
        return False
    return all(each.isdecimal() and int(each) >= spec.sizes[-1][-1] for each in limits)
