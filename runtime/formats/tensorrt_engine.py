"""Reading what a TensorRT engine was built for from its file, with no GPU and no unpickling."""

import base64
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

_MAGIC = b"ftrt"
_RTX_MAGIC = b"vtrt"
_VERSION_BYTES = slice(24, 28)
_HEADER_BASE64_CHARS = 40
_MAX_DEVICE_CHARS = 300
# Torch-TensorRT's device string: id%major%minor%device type%name.
_DEVICE = re.compile(r"\d+%(\d+)%(\d+)%\d+%(.*)")
# The embedded backend's error reaches the client as text, through Triton, and is known by this.
HOLDS_AN_ENGINE = "holds a TensorRT engine"
# Patterns in the reason that Triton gives for a failed load, and what each one means.
_CAUSES = {
    rf"tensorrt\.Engine|{HOLDS_AN_ENGINE}": "This server has no GPU or no Torch-TensorRT "
    "runtime. NVIDIA's GPU image has both: triton-parity serve --engine compose.",
    r"ABI": "The server's Torch-TensorRT has another ABI version than the engine was built with.",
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
    """What a TensorRT engine was built with. A bare plan records only `tensorrt` and `rtx`."""

    tensorrt: str | None  # TensorRT's version, or None if the header is not recognised.
    rtx: bool = False  # Whether TensorRT-RTX built the engine.
    abi: str | None = None  # Torch-TensorRT's ABI version.
    gpu: str | None = None  # The name of the GPU that the engine was built on.
    compute_capability: str | None = None  # Such as "8.6".
    hardware_compatible: bool = False  # Whether the engine runs on any GPU from Ampere onwards.

    def __str__(self) -> str:
        library = "TensorRT-RTX" if self.rtx else "TensorRT"
        parts = [f"{library} {self.tensorrt or 'of unknown version'}"]
        if self.abi:
            parts.append(f"Torch-TensorRT ABI {self.abi}")
        if self.gpu:
            parts.append(f"{self.gpu} (compute capability {self.compute_capability})")
        if self.hardware_compatible:
            parts.append("runs on Ampere and later")
        return ", ".join(parts)


def _plan_version(head: bytes) -> str | None:
    # The header's layout is undocumented, so read it only after a known magic number.
    if not head.startswith((_MAGIC, _RTX_MAGIC)) or len(head) < _VERSION_BYTES.stop:
        return None
    return ".".join(map(str, head[_VERSION_BYTES]))


def is_plan(path: Path) -> bool:
    return archives.head(path).startswith((_MAGIC, _RTX_MAGIC))


def engines_in(path: Path) -> list[EngineInfo]:
    """Describe the engine in a plan file, or each engine embedded in a TorchScript file."""
    path = files.require_file(path, "model file")
    if is_plan(path):
        head = archives.head(path)
        return [EngineInfo(_plan_version(head), rtx=head.startswith(_RTX_MAGIC))]
    if not archives.is_torchscript(path):
        return []
    pickles = (raw for _, raw in archives.members(path, "/data.pkl") if b"tensorrt" in raw)
    return [engine for raw in pickles for engine in _pickled_engines(raw)]


def _pickled_engines(raw: bytes) -> Iterator[EngineInfo]:
    """Find each engine by its device string. An engine is pickled as seven strings in a row."""
    strings = [text for kind, text in archives.pickled_words(raw) if kind == "str"]
    for start in range(len(strings) - 6):
        abi, _name, device_text, plan, _inputs, _outputs, compatible = strings[start : start + 7]
        device = _DEVICE.fullmatch(device_text) if len(device_text) < _MAX_DEVICE_CHARS else None
        if not device:
            continue
        head = b""
        with suppress(ValueError):
            head = base64.b64decode(plan[:_HEADER_BASE64_CHARS])
        yield EngineInfo(
            tensorrt=_plan_version(head),
            rtx=head.startswith(_RTX_MAGIC),
            abi=abi,
            gpu=device[3],
            compute_capability=f"{device[1]}.{device[2]}",
            hardware_compatible=compatible == "1",
        )


def explain_load_failure(reason: str, artifact: Artifact | None) -> str | None:
    """Return why an engine did not load and how to rebuild it, or None if no engine is involved."""
    engines: list[EngineInfo] = []
    with suppress(ParityError):
        engines = engines_in(artifact.path) if artifact else []
    if not engines and "tensorrt" not in reason.lower():
        return None
    lines = [cause for pattern, cause in _CAUSES.items() if re.search(pattern, reason)][:1]
    if engines:
        lines.append(f"It was built with {engines[0]}.")
    manifest = artifact.manifest if artifact else None
    command = manifest.rebuild_command(artifact.name) if artifact and manifest else "convert trt"
    return " ".join([*lines, f"To build it for the server, run on the server's GPU: {command}"])


def check(file: ModelFile, engines: list[EngineInfo]) -> Iterator[Finding]:
    """Find what would stop Triton from loading the first of a file's engines."""
    if not engines:
        return
    engine, release = engines[0], file.release
    if any(group.kind == group.KIND_CPU for group in file.config.instance_group):
        message = "the file holds a TensorRT engine, which cannot run on KIND_CPU"
        yield error("instance-group", message, "Use KIND_GPU.")
    command = file.manifest.rebuild_command(file.model) if file.manifest else "convert trt"
    rebuild = f"Set NGC_TAG to the server's release, and run: {command}"
    if engine.rtx:
        yield error("engine", "Triton cannot load an engine built by TensorRT-RTX", rebuild)
    elif release and (conflict := _conflict(engine, file.manifest, release)):
        message = f"Triton {release} cannot load the engine ({engine}): {conflict}"
        yield error("engine", message, rebuild)


def _conflict(engine: EngineInfo, manifest: Manifest | None, release: Release) -> str | None:
    """Return why `release` cannot load the engine, or None if no reason is known."""
    tag = manifest.options.get("ngc_tag") if manifest else None
    if tag:
        return None if tag == release.tag else f"it was built in the image {tag}"
    if engine.abi and release.engine_abi not in (None, engine.abi):
        return f"that image has ABI {release.engine_abi}"
    version = engine.tensorrt
    if version and release.tensorrt and not version.startswith(f"{release.tensorrt}."):
        return f"that image has TensorRT {release.tensorrt}"
    return None
