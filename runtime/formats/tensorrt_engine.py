"""What a TensorRT engine was built for, read from its file with no GPU and no unpickling."""

import base64
import binascii
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from triton_parity.core import files
from triton_parity.core.errors import ParityError
from triton_parity.core.repository.manifest import Manifest
from triton_parity.core.repository.store import Artifact
from triton_parity.core.triton.findings import Finding, error
from triton_parity.core.triton.releases import Release
from triton_parity.runtime.formats import archives
from triton_parity.runtime.formats.format import ModelFile

_DEVICE = re.compile(r"\d+%(\d+)%(\d+)%\d+%(.*)")
_CAUSES = {
    r"tensorrt\.Engine|holds a TensorRT engine": "This server has no GPU or no Torch-TensorRT "
    "runtime. NVIDIA's GPU image has both: triton-parity serve --engine compose.",
    r"ABI": "The server's Torch-TensorRT has another ABI than the one that built the engine.",
    r"[Cc]ompute capability|incompatible device|[Nn]o compatible device|expecting compute": (
        "The engine was built for another GPU architecture."
    ),
    r"[Vv]ersion tag|[Ss]erialization assertion|not compatible with this version|[Mm]agic ?[Tt]ag"
    r"|deserialize the TensorRT engine|unable to create TensorRT engine": (
        "The server's TensorRT is not the version that built the engine."
    ),
    r"libtriton_tensorrt|backend 'tensorrt'": "Only NVIDIA's image has the backend for plans: "
    "triton-parity serve --engine compose.",
}


@dataclass(frozen=True)
class EngineInfo:
    """A plan on its own has no ABI, and does not name its GPU."""

    tensorrt: str | None
    rtx: bool = False
    abi: str | None = None
    gpu: str | None = None
    compute_capability: str | None = None
    hardware_compatible: bool = False

    def __str__(self) -> str:
        parts = [f"TensorRT{'-RTX' if self.rtx else ''} {self.tensorrt or 'of unknown version'}"]
        parts += [f"Torch-TensorRT ABI {self.abi}"] if self.abi else []
        parts += [f"{self.gpu} (compute capability {self.compute_capability})"] if self.gpu else []
        parts += ["runs on Ampere and later"] if self.hardware_compatible else []
        return ", ".join(parts)


def _plan_version(head: bytes) -> str | None:
    # Undocumented, so it is read only behind a known magic number.
    known = head[:4] in (b"ftrt", b"vtrt") and len(head) >= 28
    return ".".join(map(str, head[24:28])) if known else None


def is_plan(path: Path) -> bool:
    return archives.head(path).startswith((b"ftrt", b"vtrt"))


def engines_in(path: Path) -> list[EngineInfo]:
    """Return the engine that a plan is, or those that a TorchScript file holds."""
    path = files.require_file(path, "model file")
    if is_plan(path):
        head = archives.head(path)
        return [EngineInfo(_plan_version(head), rtx=head[:4] == b"vtrt")]
    if not archives.is_torchscript(path):
        return []
    found = []
    for _, raw in archives.members(path, "/data.pkl"):
        if b"tensorrt" not in raw:
            continue
        words = [text for sort, text in archives.pickled_words(raw) if sort == "str"]
        # ABI, name, device, plan, input names, output names, hardware compatibility.
        for at in range(2, len(words) - 4):
            if len(words[at]) < 300 and (device := _DEVICE.fullmatch(words[at])):
                head = b""
                with suppress(binascii.Error, ValueError):
                    head = base64.b64decode(words[at + 1][:40])
                found.append(
                    EngineInfo(
                        _plan_version(head),
                        rtx=head[:4] == b"vtrt",
                        abi=words[at - 2],
                        gpu=device[3],
                        compute_capability=f"{device[1]}.{device[2]}",
                        hardware_compatible=words[at + 4] == "1",
                    )
                )
    return found


def explain_load_failure(reason: str, artifact: Artifact | None) -> str | None:
    """Why an engine will not load and how to build it again, or None if this is no such case."""
    built: list[EngineInfo] = []
    with suppress(ParityError):
        built = engines_in(artifact.path) if artifact else []
    if not built and "tensorrt" not in reason.lower():
        return None
    lines = [cause for pattern, cause in _CAUSES.items() if re.search(pattern, reason)][:1]
    lines += [f"It was built with {engine}." for engine in built[:1]]
    manifest = artifact.manifest if artifact else None
    command = manifest.rebuild_command(artifact.name) if artifact and manifest else "convert trt"
    return " ".join([*lines, f"To build it for the server, run on the server's GPU: {command}"])


def check(file: ModelFile) -> Iterator[Finding]:
    """Find what would stop Triton from loading the engine in a file."""
    engines = engines_in(file.path)
    if not engines:
        return
    engine, release = engines[0], file.release
    if any(group.kind == group.KIND_CPU for group in file.config.instance_group):
        message = "the file holds a TensorRT engine, which cannot run on KIND_CPU"
        yield error("instance-group", message, "Use KIND_GPU.")
    command = file.manifest.rebuild_command(file.model) if file.manifest else "convert trt"
    rebuild = f"Run, with the server's NGC_TAG: {command}"
    if engine.rtx:
        yield error("engine", "the engine is TensorRT-RTX's, which Triton does not load", rebuild)
    elif release and (clash := _clash(engine, file.manifest, release)):
        message = f"Triton {release} cannot load the engine ({engine}): {clash}"
        yield error("engine", message, rebuild)


def _clash(engine: EngineInfo, manifest: Manifest | None, release: Release) -> str | None:
    tag = manifest.options.get("ngc_tag") if manifest else None
    if tag:
        return None if tag == release.tag else f"it was built in the image {tag}"
    if engine.abi and release.engine_abi not in (None, engine.abi):
        return f"that image has ABI {release.engine_abi}"
    if (
        engine.tensorrt
        and release.tensorrt
        and not engine.tensorrt.startswith(f"{release.tensorrt}.")
    ):
        return f"that image has TensorRT {release.tensorrt}"
    return None
