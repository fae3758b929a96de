"""Finding the ONNX file behind an INT8 candidate."""

from contextlib import suppress
from dataclasses import dataclass

from triton_parity.core.errors import ParityError
from triton_parity.core.precision import INT8
from triton_parity.core.repository.store import Artifact
from triton_parity.runtime import formats
from triton_parity.runtime.onnx import int8_form
from triton_parity.runtime.onnx.int8_form import Int8Form
from triton_parity.runtime.runner import Identity


@dataclass(frozen=True)
class Int8File:
    artifact: Artifact
    form: Int8Form


def find(candidate: Identity) -> Int8File | None:
    """Return the candidate's own file, or for a plan the one that it was built from."""
    artifact = candidate.artifact
    if artifact is None or candidate.provenance.precision != INT8.name:
        return None
    with suppress(ParityError, OSError):
        if not formats.is_onnx(artifact):
            artifact = _built_from(artifact)
        if artifact and formats.is_onnx(artifact):
            return Int8File(artifact, int8_form.read(artifact.path))
    return None


def _built_from(plan: Artifact) -> Artifact | None:
    manifest = plan.manifest
    if manifest is None or manifest.kind != "tensorrt" or manifest.parent is None:
        return None
    parent = plan.repo.find(f"{manifest.parent.name}:{manifest.parent.version}")
    is_same = parent and parent.manifest and parent.manifest.sha256 == manifest.parent.sha256
    return parent if is_same else None
