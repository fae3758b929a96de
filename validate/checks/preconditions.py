"""The checks that a comparison means something: one contract, one lineage, a varying reference."""

from collections.abc import Iterator

from triton_parity.runtime.runner import Identity
from triton_parity.validate.measure.data_pass import CandidateRun, ReferenceRun
from triton_parity.validate.reports.report import Check


def contract(reference: ReferenceRun, candidate: CandidateRun) -> Iterator[Check]:
    """Check that the signatures match, and that both models answered as they declare."""
    problems = [
        *candidate.mismatches,
        *reference.contract_faults.values(),
        *candidate.contract_faults.values(),
    ]
    yield Check("contract", "fail" if problems else "pass", detail="; ".join(problems))
    if candidate.error:
        yield Check("answers", "fail", detail=candidate.error)


def lineage(reference: Identity, reference_weights: str | None, candidate: Identity) -> Check:
    """Check that a variant was made from the weights that the reference has now."""
    manifest = candidate.manifest
    if not (manifest and manifest.parent and manifest.weights_sha256 and reference_weights):
        return Check("lineage", "not applicable", detail="it has no known parent to check")
    parent = f"{manifest.parent.name}:{manifest.parent.version}"
    is_added = manifest.kind == "added"
    if manifest.weights_sha256 == reference_weights and is_added:
        detail = (
            f"it was made elsewhere and added as a variant of {parent}, "
            "so only its answers show whether it has those weights"
        )
        return Check("lineage", "not applicable", detail=detail)
    if manifest.weights_sha256 == reference_weights:
        return Check("lineage", "pass", detail=f"made from {parent}")
    is_bare_onnx = (
        not reference.manifest and reference.artifact and reference.artifact.path.suffix == ".onnx"
    )
    if is_bare_onnx and manifest.parent.name != reference.name:
        # Its hash is that of its files, which says nothing of the weights in another model's.
        return Check("lineage", "not applicable", detail=f"it was not made from {reference.name}")
    reference_is_original = reference.manifest is not None and reference.manifest.parent is None
    command = manifest.rebuild_command(
        candidate.name, reference.name if reference_is_original else None
    )
    origin = "added for" if is_added else "made from"
    detail = f"{origin} {parent}, whose weights are not {reference}'s. Run: {command}"
    return Check("lineage", "fail", detail=detail)


def reference_varies(varies: bool | None) -> Check:
    """Fail a reference that ignores its input, since agreeing with it proves nothing."""
    if varies is None:
        detail = "there is one sample, and the reference cannot be run on random inputs"
        return Check("reference-varies", "not applicable", detail=detail)
    if varies:
        return Check("reference-varies", "pass")
    detail = (
        "the reference gives every input the same answer, so agreeing with it proves nothing. "
        "Check its weights and the preprocessing"
    )
    return Check("reference-varies", "fail", detail=detail)
