"""Telling what a model file is from its content, without torch and without unpickling."""

import json
import pickletools
import struct
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

from triton_parity.core import files
from triton_parity.core.datasets import npz
from triton_parity.core.errors import InputError

DESCRIPTIONS = {
    "torchscript": "a TorchScript file",
    "export": "a torch.export program",
    "aoti": "an AOTInductor package",
    "checkpoint": "a torch.save file (a state dict, a checkpoint or a pickled module)",
    "safetensors": "a safetensors file of weights",
    "plan": "a TensorRT plan",
    "lfs": "a Git LFS pointer, not the file itself (run: git lfs pull)",
    "damaged": "a zip archive that is cut short or damaged",
    "empty": "empty",
    "unknown": "no kind of model file that is known",
}
MAX_PICKLE_BYTES = 8 << 30


def kind_of(path: Path) -> str:
    """One of the keys of DESCRIPTIONS."""
    with files.require_file(path, "model file").open("rb") as file:
        head = file.read(64)
    if head.startswith(b"PK\3\4"):
        return _zip_kind(path)
    if head.startswith((b"ftrt", b"vtrt")):
        return "plan"
    if head[8:9] == b"{" and struct.unpack("<Q", head[:8])[0] < 1 << 32:
        return "safetensors"
    if head[:1] == b"\x80" and head[1:2] in (b"\2", b"\3", b"\4", b"\5"):
        return "checkpoint"
    if head.startswith(b"version https://git-lfs"):
        return "lfs"
    return "unknown" if head else "empty"


def _zip_kind(path: Path) -> str:
    try:
        with zipfile.ZipFile(path) as archive:
            npz.check_expansion(archive, path)
            names = {name.partition("/")[2] or name for name in archive.namelist()}
    except npz.DAMAGE:
        return "damaged"
    if "constants.pkl" in names:
        return "torchscript"
    if any(name.startswith("data/aotinductor") for name in names):
        return "aoti"
    if names & {"archive_format", "serialized_exported_program.json"}:
        return "export"
    return "checkpoint" if "data.pkl" in names else "unknown"


def require_torchscript(path: Path) -> None:
    kind = kind_of(path)
    if kind != "torchscript":
        hint = "Make one with: convert trace file.py:Model --weights FILE"
        raise InputError(f"{path} is not TorchScript: it is {DESCRIPTIONS[kind]}.", hint)


def members(path: Path, suffix: str) -> Iterator[tuple[str, bytes]]:
    """The names and contents of the archive's members that end in `suffix`."""
    try:
        with zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                if member.filename.endswith(suffix) and member.file_size < MAX_PICKLE_BYTES:
                    yield member.filename.partition("/")[2], archive.read(member)
    except npz.DAMAGE as error:
        raise InputError(f"{path} is damaged: {error}.", "Copy or save it again.") from None


def code_mentions(path: Path, word: str) -> bool:
    """Whether the code in a TorchScript file contains `word`."""
    return any(word.encode() in code for _, code in members(path, ".py"))


def uses_torchvision(path: Path) -> bool:
    """Whether a TorchScript file calls operators that only importing torchvision registers."""
    return code_mentions(path, "ops.torchvision.")


def pickled_words(raw: bytes | IO[bytes]) -> Iterator[tuple[str, str]]:
    """The strings and the class names in a pickle, in order, as ("str" or "global", text)."""
    memo: dict[int, tuple[str, str] | None] = {}
    last: tuple[str, str] | None = None
    with suppress(ValueError, MemoryError, OverflowError):
        for opcode, argument, _ in pickletools.genops(raw):
            if opcode.name.endswith("PUT"):
                memo[int(argument or 0)] = last
                continue
            if opcode.name.endswith("GET"):
                last = memo.get(int(argument or 0))
            elif opcode.name == "GLOBAL":
                last = ("global", str(argument).replace(" ", "."))
            else:
                last = ("str", argument) if isinstance(argument, str) else None
            if last:
                yield last


def safetensors_names(path: Path) -> list[str]:
    with path.open("rb") as file:
        size = struct.unpack("<Q", file.read(8))[0]
        try:
            header = json.loads(file.read(min(size, 100 * files.MIB)))
        except (ValueError, RecursionError):
            raise InputError(f"{path} is a damaged safetensors file.") from None
    return [name for name in header if name != "__metadata__"]
