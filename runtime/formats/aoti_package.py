"""Reading what an AOTInductor package says of itself. Loading one would run its native code."""

import platform
import sys
from dataclasses import dataclass
from pathlib import Path

import msgspec

from triton_parity.core.errors import InputError, listing
from triton_parity.core.signature import Signature
from triton_parity.runtime.formats import archives

# The key of `Compiled` in the package's metadata, beside torch's own keys.
METADATA_KEY = "TRITON_PARITY"
# Triton loads the model of this name, which is also torch's default.
MODEL_NAME = "model"
_MODELS = "data/aotinductor/"
# For torch's name of an x86 instruction set, the flag in /proc/cpuinfo.
_CPU_FLAGS = {
    "AVX2": "avx2",
    "AVX512": "avx512f",
    "AVX512_VNNI": "avx512_vnni",
    "AMX_TILE": "amx_tile",
}

Place = tuple[int, int]  # An input's position, and an axis of its whole shape.


@dataclass(frozen=True)
class Compiled:
    """What `convert aoti` compiled a package for. The package's own code checks none of it."""

    signature: Signature
    torch: str  # The version that compiled it.
    equal_sizes: tuple[tuple[Place, ...], ...] = ()  # Each group of sizes must be equal.

    def to_text(self) -> str:
        return msgspec.json.encode(self).decode()


@dataclass(frozen=True)
class Package:
    """A package's metadata. A text is empty if the torch that made it did not record it."""

    device: str  # "cpu" or "cuda".
    system: str  # Such as "linux x86_64".
    instructions: tuple[str, ...]  # Such as ("AVX512", "AVX512_VNNI").
    compute_capability: str
    compiled: Compiled | None  # None if another tool made the package.


def is_package(path: Path) -> bool:
    return any(name.startswith(_MODELS) for name in archives.member_names(path) or ())


def read(path: Path) -> Package:
    """Return the package's metadata, or raise InputError."""
    folder = f"{_MODELS}{MODEL_NAME}/"
    names = [name for name in archives.member_names(path) or () if name.startswith(_MODELS)]
    if not any(name.startswith(folder) for name in names):
        models = sorted({name.removeprefix(_MODELS).partition("/")[0] for name in names})
        raise InputError(
            f"{path} has no model called '{MODEL_NAME}'. It has: {listing(models) or 'none'}.",
            "Package one model under torch's default name, as `convert aoti` does.",
        )
    texts = dict(archives.members(path, "metadata.json"))
    raw = next((texts[name] for name in sorted(texts) if name.startswith(folder)), b"{}")
    try:
        metadata = msgspec.json.decode(raw, type=dict[str, str])
        stored = metadata.get(METADATA_KEY)
        compiled = msgspec.json.decode(stored, type=Compiled) if stored else None
    except msgspec.DecodeError as error:
        raise InputError(f"{path} has damaged metadata: {error}.", "Compile it again.") from None
    return Package(
        device=metadata.get("AOTI_DEVICE_KEY", ""),
        system=f"{metadata.get('AOTI_PLATFORM', '')} {metadata.get('AOTI_MACHINE', '')}".strip(),
        instructions=tuple(metadata.get("AOTI_CPU_ISA", "").replace("INVALID_VEC_ISA", "").split()),
        compute_capability=metadata.get("AOTI_COMPUTE_CAPABILITY", ""),
        compiled=compiled,
    )


def why_not_here(package: Package) -> str | None:
    """Return why this CPU cannot run the package. An unknown instruction would kill the process."""
    here = f"{sys.platform} {platform.machine()}"
    if package.system not in ("", here):
        return f"it was compiled for {package.system}, and this is {here}"
    flags = _cpu_flags()
    if package.device != "cpu" or not flags:
        return None
    known = (name for name in package.instructions if name in _CPU_FLAGS)
    lacking = [name for name in known if _CPU_FLAGS[name] not in flags]
    return f"it was compiled for {listing(lacking)}, which this CPU lacks" if lacking else None


def _cpu_flags() -> set[str]:
    cpu_info = Path("/proc/cpuinfo")
    return set(cpu_info.read_text().split()) if cpu_info.is_file() else set()
