"""The part of the `preprocessing` check that compares tokenizers, extractors and columns."""

from collections.abc import Iterator
from itertools import zip_longest

from triton_parity.core.datasets import csv_rows
from triton_parity.core.datasets.processor_traits import LENGTH_LIMIT
from triton_parity.core.signature import TensorSpec
from triton_parity.validate.measure.statements import Statements
from triton_parity.validate.reports.report import Check

_MOST_SHOWN = 3


def check(reference: Statements, candidate: Statements, *, retrained: bool) -> Check | None:
    """Return None unless both models have a tokenizer, a feature extractor or stored columns."""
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
        return _columns(reference.model, ours.columns, candidate.model, theirs.columns)
    return Check("preprocessing", "pass", detail=f"the same {' and '.join(shared)}")


def _columns(
    reference: str, ours: tuple[str, ...], candidate: str, theirs: tuple[str, ...]
) -> Check | None:
    """Tables with no heading in common say nothing of each other's order."""
    if set(map(csv_rows.heading, ours)).isdisjoint(map(csv_rows.heading, theirs)):
        return None
    for place, (own, other) in enumerate(zip_longest(ours, theirs, fillvalue=""), 1):
        is_moved = own in theirs or other in ours
        if own != other and (is_moved or csv_rows.heading(own) != csv_rows.heading(other)):
            detail = (
                f"column {place} of the input is {other!r} for {candidate}, and {own!r} for "
                f"{reference}. Trace the one that is wrong again, with the other's --column"
            )
            return Check("preprocessing", "fail", detail=detail)
    return Check("preprocessing", "pass", detail="the same columns")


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
