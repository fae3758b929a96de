"""Finding the stage that introduced a failure: tracing, making the variant, or serving."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from triton_parity.core import files
from triton_parity.core.errors import ParityError
from triton_parity.core.repository.store import Artifact, Repository
from triton_parity.core.signature import Array, Arrays, Signature
from triton_parity.runtime import formats
from triton_parity.runtime.runner import Identity
from triton_parity.validate import first_layer
from triton_parity.validate.checks.verdict import Observations
from triton_parity.validate.measure import match_tensors
from triton_parity.validate.measure.resend import Pattern
from triton_parity.validate.reports.report import Check, SampleResult, Stage

log = logging.getLogger(__name__)

Answers = Sequence[dict[str, Array]]  # One for each sample.

# A stage is blamed if it shows this share of the difference between the two models.
_SHARE = 0.5
_TRACING = "eager -> traced file"
_VARIANT = "file -> variant"
# A model that fails one of these does so wherever it runs. A race may be the server's doing.
_UNSTEADY_CHECKS = {pattern.value for pattern in Pattern if pattern is not Pattern.CONCURRENT}
_SERVER_DIFFERS = "the server answers differently from the file: a stale version, or another config"


def locate(
    reference_signature: Signature, seen: Observations, checks: Sequence[Check], repo: Repository
) -> list[Stage]:
    """Run the local files on the worst samples, and report between which two the answers change."""
    reference, candidate = seen.reference.identity, seen.candidate.identity
    variant_file = _local_copy(candidate, repo)
    traced_file = _traced_file(reference, variant_file, repo)
    if traced_file is None and variant_file is None:
        return []
    failed = {check.output for check in checks if check.failed}
    samples = seen.candidate.stats.worst_of(failed)[:2] or seen.candidate.first_samples[:2]
    expected = [each.expected for each in samples]
    traced = _run_locally(traced_file, reference, reference_signature, samples)
    variant = _run_locally(variant_file, candidate, reference_signature, samples)
    is_unsteady = any(check.failed and check.name in _UNSTEADY_CHECKS for check in checks)

    def stage(step: str, before: Answers | None, after: Answers | None, detail: str) -> Stage:
        if before is None or after is None:
            return Stage(step, "not checked", "a file is not available locally, or cannot run here")
        pairs = zip(samples, before, after, strict=True)
        if any(_differ(sample, first, second, seen, failed) for sample, first, second in pairs):
            return Stage(step, "broken", detail)
        return Stage(step, "ok")

    if reference.is_eager:
        stages = [stage(_TRACING, expected, traced, f"{traced_file} differs from the eager model")]
    else:
        stages = [_tracing_by_manifest(traced_file)]

    if traced_file is None or variant_file is None or traced_file.folder != variant_file.folder:
        if is_unsteady and variant is not None:
            detail = f"{candidate}'s answers depend on how it is batched or called"
            stages.append(Stage(_VARIANT, "broken", detail))
        else:
            detail = f"the files of {variant_file} and {traced_file} give different answers"
            found = stage(_VARIANT, traced, variant, detail)
            if found.status == "broken" and traced_file and variant_file:
                where = _first_layer(traced_file, variant_file, reference_signature, seen, samples)
                found = replace(found, detail=f"{detail}{where}")
            stages.append(found)

    if reference.is_served:
        stages.append(stage(f"file -> served {reference}", traced, expected, _SERVER_DIFFERS))
    if candidate.is_served and not is_unsteady:
        actual = [each.actual for each in samples]
        stages.append(stage(f"file -> served {candidate}", variant, actual, _SERVER_DIFFERS))
    return stages


def _first_layer(
    reference: Artifact,
    variant: Artifact,
    signature: Signature,
    seen: Observations,
    samples: Sequence[SampleResult],
) -> str:
    """Return words on the layer at which an ONNX file first goes wrong, if one can be found."""
    identity = seen.candidate.identity
    # With no hash it is a trial file of `convert` or `diagnose`, whose stages nobody is shown.
    if not formats.is_onnx(variant) or not (identity.sha256 or identity.is_served):
        return ""
    worst, ordinary = [each.sample for each in samples], seen.reference.first_batches
    try:
        parting = first_layer.find(reference, variant, worst, ordinary, signature)
    except ParityError as error:
        log.debug("Could not compare the layers: %s", error.message)
        return ""
    return f"; they first part at {parting}" if parting else ""


def _local_copy(identity: Identity, repo: Repository) -> Artifact | None:
    with suppress(ParityError):
        return identity.artifact or repo.find(identity.name)
    return None


def _traced_file(
    reference: Identity, variant: Artifact | None, repo: Repository
) -> Artifact | None:
    """Return the reference's own file, or else the file that the variant was made from."""
    own = None if reference.is_eager else _local_copy(reference, repo)
    if own:
        return own
    if variant and variant.manifest and variant.manifest.parent:
        parent = variant.manifest.parent
        return repo.find(f"{parent.name}:{parent.version}")
    return variant if reference.is_eager else None


def _run_locally(
    artifact: Artifact | None,
    model: Identity,
    signature: Signature,
    samples: Sequence[SampleResult],
) -> Answers | None:
    """Return the file's answers, or None if it is missing or cannot run here."""
    if artifact is None or not samples:
        return None
    from triton_parity.runtime.local import open_runner

    with suppress(ParityError):
        loaded = model.loaded_file() if model.loaded_file and model.artifact is artifact else None
        runner = match_tensors.match(signature, loaded or open_runner(artifact))
        if runner.runnable:
            return [runner.run(each.sample.inputs) for each in samples]
    return None


def _differ(
    sample: SampleResult, before: Arrays, after: Arrays, seen: Observations, failed: set[str | None]
) -> bool:
    """Return whether two answers differ, in a failed output, about as much as the models' did."""
    stats, inputs = seen.candidate.stats, sample.sample.inputs
    for name in stats.names:
        if failed.isdisjoint(stats.outputs_of(name)):
            continue
        if not stats.is_comparable(name, sample.expected, before, 1):
            continue
        if not stats.is_comparable(name, before, after, 1):
            return True
        if stats.is_comparable(name, sample.expected, sample.actual, 1):
            whole = stats.changes(name, inputs, sample.expected, sample.actual)[0]
            if 0 < _SHARE * whole <= stats.changes(name, inputs, before, after)[0]:
                return True
    return False


def _tracing_by_manifest(artifact: Artifact | None) -> Stage:
    """Without the eager model, rely on the audit that ran when the file was published."""
    if artifact is None or artifact.manifest is None or not artifact.path.is_file():
        return Stage(_TRACING, "not checked", "the source is not known")
    if artifact.manifest.sha256 != files.sha256(artifact.path):
        return Stage(_TRACING, "broken", f"{artifact.path} has changed since it was audited")
    detail = "unchanged since its audit; pass --eager to check it again"
    return Stage(_TRACING, "ok", detail)
