"""Telling what a model file is from its content, without torch and without unpickling."""

import json
import struct
from pathlib import Path

from triton_parity.core import files
from triton_parity.core.errors import InputError
from triton_parity.core.repository import model_files
from triton_parity.runtime import formats
from triton_parity.runtime.formats import archives

# Files that people pass where a model is expected, and that have none of our formats.
OTHER_KINDS = {
    "export": "a torch.export program",
    "checkpoint": "a torch.save file (a state dict, a checkpoint or a pickled module)",
    "safetensors": "a safetensors file of weights",
    "lfs": "a Git LFS pointer, not the file itself (run: git lfs pull)",
    "damaged": "a zip archive that is cut short or damaged",
    "damaged-onnx": "ONNX data that is cut short or damaged",
    "empty": "empty",
    "unknown": "no kind of model file that is known",
}


def kind_of(path: Path) -> str:
    """Return the name of the file's format, or else a key of OTHER_KINDS."""
    path = files.require_file(path, "model file")
    for each in formats.FORMATS:
        if each.matches(path):
            return each.name
    if archives.is_zip(path):
        return _kind_of_zip(path)
    head = archives.head(path)
    if head[8:9] == b"{" and struct.unpack("<Q", head[:8])[0] < 1 << 32:
        return "safetensors"
    if head[:1] == b"\x80" and head[1:2] in (b"\2", b"\3", b"\4", b"\5"):
        return "checkpoint"
    if head.startswith(b"version https://git-lfs"):
        return "lfs"
    if model_files.starts_like_onnx(path):
        return "damaged-onnx"
    return "unknown" if head else "empty"


def description(kind: str) -> str:
    """Return the words for a kind of file, to follow "it is"."""
    file_format = formats.named(kind)
    return file_format.description if file_format else OTHER_KINDS[kind]


def _kind_of_zip(path: Path) -> str:
    names = archives.member_names(path)
    if names is None:
        return "damaged"
    if names & {"archive_format", "serialized_exported_program.json"}:
        return "export"
    return "checkpoint" if "data.pkl" in names else "unknown"


def require_torchscript(path: Path) -> None:
    kind = kind_of(path)
    if kind != "torchscript":
        hint = "Make one with: convert trace file.py:Model --weights FILE"
        raise InputError(f"{path} is not TorchScript: it is {description(kind)}.", hint)


def safetensors_names(path: Path) -> list[str]:
    with path.open("rb") as file:
        size = struct.unpack("<Q", file.read(8))[0]
        try:
            header = json.loads(file.read(min(size, 100 * files.MIB)))
        except (ValueError, RecursionError):
            raise InputError(f"{path} is a damaged safetensors file.") from None
    return [name for name in header if name != "__metadata__"]
