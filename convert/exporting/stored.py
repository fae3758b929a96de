"""The export that `convert trace` stores beside a version's model file."""

import io
import logging
from pathlib import Path
from typing import Any

from triton_parity.core import files
from triton_parity.core.errors import InputError
from triton_parity.core.repository import store
from triton_parity.core.repository.store import Artifact
from triton_parity.core.signature import Signature

log = logging.getLogger(__name__)

# The key in a manifest's options that ties an export to the version.
SHA256 = "export_sha256"


def file_of(parent: Artifact, signature: Signature) -> Path | None:
    """Return the export that was audited with this version, if it covers `signature`.

    A promoted version has none, although its manifest records one.
    """
    path, manifest = parent.folder / store.EXPORT, parent.manifest
    if manifest is None or SHA256 not in manifest.options or not path.is_file():
        return None
    audited = manifest.signature
    if signature.inputs != audited.inputs or signature.batch_limit > audited.batch_limit:
        log.info("%s was exported for other sizes, so its TorchScript is converted.", parent)
        return None
    if files.sha256(path) != manifest.options[SHA256]:
        log.warning("%s has changed since it was published, so it is not used.", path)
        return None
    return path


def save(program: Any, path: Path) -> None:
    """Save through memory, so that a full disk is an OSError and not a C++ assertion."""
    import torch

    program.example_inputs = None  # They would be pickled.
    buffer = io.BytesIO()
    torch.export.save(program, buffer)
    path.write_bytes(buffer.getbuffer())


def load(path: Path) -> Any:
    """Return the export as an FX module. Raises InputError if this torch cannot read it safely."""
    from triton_parity.runtime.formats import detect
    from triton_parity.runtime.sources import pt2

    if (kind := detect.kind_of(path)) != "export":  # Loading an AOTInductor package runs its code.
        raise InputError(f"{path} is {detect.description(kind)}.")
    return pt2.read(path, trusted=False)[1]
