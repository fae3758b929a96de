"""What a repository's models need of the server: the Triton release, and GPUs."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass

from triton_parity.core.errors import InputError, RefusedError, listing
from triton_parity.core.repository.store import Artifact
from triton_parity.core.triton import config as configs
from triton_parity.core.triton import releases
from triton_parity.core.triton.findings import Finding
from triton_parity.core.triton.releases import Release
from triton_parity.deploy import native_code
from triton_parity.runtime.formats import tensorrt_engine
from triton_parity.runtime.formats.format import ModelFile
from triton_parity.runtime.formats.tensorrt_engine import EngineInfo
from triton_parity.serve import compose

log = logging.getLogger(__name__)

_REBUILD = "Build every engine with one NGC_TAG on one kind of GPU, and promote them again."


@dataclass(frozen=True)
class Engine:
    """A version that holds a TensorRT engine."""

    artifact: Artifact
    info: EngineInfo

    @property
    def tag(self) -> str | None:
        """The tag of the image that built it, if it was built in one."""
        manifest = self.artifact.manifest
        return manifest.options.get("ngc_tag") if manifest else None

    def problems(self, release: Release) -> list[Finding]:
        each = self.artifact
        file = ModelFile(each.name, each.path, each.config, each.manifest, release)
        return list(tensorrt_engine.check(file, [self.info]))

    def __str__(self) -> str:
        built = f"built in the image {self.tag}" if self.tag else self.info
        return f"{self.artifact} ({built})"


def engines_of(artifacts: Sequence[Artifact]) -> list[Engine]:
    found = ((artifact, _engine_info(artifact)) for artifact in artifacts)
    return [Engine(artifact, info) for artifact, info in found if info]


def _engine_info(artifact: Artifact) -> EngineInfo | None:
    """Read the model file. A bucket's files are not downloaded, so there the manifest is used."""
    in_file = tensorrt_engine.engines_in(artifact.path) if artifact.path.is_file() else []
    manifest = artifact.manifest
    if in_file and in_file[0].gpu:  # A bare plan does not name its GPU.
        return in_file[0]
    if manifest and manifest.is_engine:
        gpu = re.fullmatch(r"(.*) \(compute capability ([0-9.]+)\)", manifest.gpu or "")
        return EngineInfo(
            tensorrt=manifest.libraries.get("tensorrt"),
            rtx="tensorrt-rtx" in manifest.libraries,
            gpu=gpu[1] if gpu else None,
            compute_capability=gpu[2] if gpu else None,
            hardware_compatible="--hardware-compatible" in manifest.options.get("flags", ()),
        )
    if in_file:
        return in_file[0]
    return EngineInfo(None) if configs.backend(artifact.config) == "tensorrt" else None


def release_for(engines: Sequence[Engine], given: str | None) -> Release:
    """Return the release that loads every engine. With no engine, that is the one `serve` uses."""
    for engine in engines:
        if engine.info.rtx:
            raise RefusedError(f"No Triton image loads {engine}.", _REBUILD)
    tags = {engine.tag for engine in engines if engine.tag}
    versions = {_minor_version(engine.info.tensorrt) for engine in engines if engine.info.tensorrt}
    if len(tags) > 1 or len(versions) > 1:
        raise RefusedError(f"No one Triton image loads all of: {listing(engines)}.", _REBUILD)
    if given is not None or tags or not engines:
        release = Release.parse(given if given is not None else next(iter(tags), compose.tag()))
    else:
        release = _release_by_tensorrt(engines, next(iter(versions), None))
    for engine in engines:
        for problem in engine.problems(release):
            raise RefusedError(f"{engine.artifact}: {problem.message}.", problem.fix)
        if not engine.tag:
            log.warning(
                "%s was not built in NVIDIA's image, so %s may have other builds of its libraries.",
                *(engine.artifact, release),
            )
    return release


def _minor_version(version: str) -> str:
    return ".".join(version.split(".")[:2])


def _release_by_tensorrt(engines: Sequence[Engine], version: str | None) -> Release:
    known = releases.with_tensorrt(version) if version else []
    if not known:
        raise InputError(
            f"It is not known which Triton image loads {listing(engines)}.",
            "Pass its tag with --release, or build in the image: convert trt --engine compose",
        )
    loading = (each for each in known if not any(engine.problems(each) for engine in engines))
    return next(loading, known[0])


def gpu_count(artifacts: Sequence[Artifact], engines: Sequence[Engine]) -> int:
    """Return how many GPUs the models need. One that can run on either device needs none."""
    tied = [each for each in engines if each.info.gpu and not each.info.hardware_compatible]
    if len({each.info.compute_capability for each in tied}) > 1:
        built = listing(f"{each.artifact} ({each.info.gpu})" for each in tied)
        raise RefusedError(f"No one GPU runs all of: {built}.", _REBUILD)
    if tied:
        log.warning(
            "The engines need a GPU of compute capability %s, such as the %s. If the cluster has "
            "others too, add a nodeSelector to the predictor.",
            *(tied[0].info.compute_capability, tied[0].info.gpu),
        )
    groups = [group for artifact in artifacts for group in artifact.config.instance_group]
    on_gpu = [group for group in groups if group.kind == group.KIND_GPU]
    # A pod's GPUs are numbered from 0, so a config that names GPU 1 needs two.
    counts: list[int] = [max(group.gpus, default=0) + 1 for group in on_gpu]
    needs_one = bool(engines) or any(map(native_code.needs_gpu, artifacts))
    return max(counts, default=1 if needs_one else 0)
