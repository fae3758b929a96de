"""What a compiled AOTInductor package needs of the machine that will serve it."""

import logging
from collections.abc import Iterable
from contextlib import suppress

from triton_parity.core.errors import InputError, listing
from triton_parity.core.repository.store import Artifact
from triton_parity.core.triton import config as configs
from triton_parity.runtime.formats import aoti_package
from triton_parity.runtime.formats.aoti_package import Package

log = logging.getLogger(__name__)


def needs_gpu(artifact: Artifact) -> bool:
    package = _package(artifact)
    return package is not None and package.device == "cuda"


def warn_of_hardware(artifacts: Iterable[Artifact]) -> None:
    """Name what each package was compiled for, since no lint can see the server's machine."""
    for artifact in (each for each in artifacts if each.config.platform == configs.AOTI):
        log.warning(
            "%s is native code for %s. Serve it only on machines that have that.",
            *(artifact, _hardware(_package(artifact))),
        )


def _package(artifact: Artifact) -> Package | None:
    """Return None for another format, and for a bucket's file, which is not downloaded."""
    if artifact.config.platform == configs.AOTI and artifact.path.is_file():
        with suppress(InputError):
            return aoti_package.read(artifact.path)
    return None


def _hardware(package: Package | None) -> str:
    if package and package.device == "cuda" and package.compute_capability:
        return f"a GPU of compute capability {package.compute_capability}"
    if package and package.device == "cpu" and package.instructions:
        return f"a CPU with {listing(package.instructions)}"
    return "the processor that compiled it (`convert inspect` names that)"
