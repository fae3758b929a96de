"""The files that make up one model: an ONNX graph can keep its weights in files beside it.

The graph is read without the onnx library, so a model has the same hash with and without it.
"""

import hashlib
import json
import mmap
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from triton_parity.core import files
from triton_parity.core.errors import InputError

ONNX_FILE = "model.onnx"
# An ONNX file begins with its IR version, and goes on with one of the protobuf fields 2 to 8.
_ONNX_START = re.compile(rb"\x08[\x01-\x7f][\x12\x1a\x22\x28\x32\x3a\x42]")
_LOCATION_KEY = b"\x0a\x08location"
# From onnx.proto: for each message, the fields that can lead to a tensor, and their messages.
_CHILDREN: dict[str, dict[int, str]] = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
}
_GRAPH, _EXTERNAL_DATA, _DATA_LOCATION, _EXTERNAL = 7, 13, 14, 1
_VARINT, _BYTES, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}


class DataFileError(InputError):
    """A file of an ONNX model's external data is missing, or lies outside the model's folder."""


def main_file(path: Path) -> Path:
    """Return `path`, or the graph in it if it is a folder, as in `1/model.onnx/model.onnx`."""
    return path / ONNX_FILE if (path / ONNX_FILE).is_file() else path


def sha256(path: Path) -> str:
    """Return the hash that identifies a model: its file's, extended over any external data."""
    digest = files.sha256(path)
    parts = {
        name: None if _problem(path, name) else files.sha256(path.parent / name)
        for name in _locations(path)
    }
    return hashlib.sha256(json.dumps([digest, parts]).encode()).hexdigest() if parts else digest


def data_files(path: Path) -> dict[str, Path]:
    """Return a model's external data files by their paths from its folder, or DataFileError."""
    needed = _locations(path)
    for name, size in needed.items():
        if problem := _problem(path, name):
            raise DataFileError(
                f"{path} keeps weights in '{name}', which {problem}.",
                "Keep the data files in the graph's folder, under the names that it gives them.",
            )
        _require_whole(path.parent / name, size)
    return {PurePosixPath(name).as_posix(): path.parent / name for name in needed}


def _require_whole(data: Path, needed: int) -> None:
    try:
        files.refuse_lfs_pointer(data, "data file")
    except files.LfsPointerError as pointer:
        raise DataFileError(pointer.message, pointer.hint) from None
    if (size := data.stat().st_size) < needed:
        message = f"The data file {data} has {size:,} bytes, and the graph reads {needed:,}."
        raise DataFileError(message, "Copy it again.")


def is_onnx(path: Path) -> bool:
    """Return whether a file is a whole protobuf message with an IR version and a graph."""
    if not starts_like_onnx(path):
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as raw:
        try:
            fields = list(_fields(raw, slice(0, len(raw))))
        except ValueError:
            return False
    return any(number == _GRAPH and isinstance(value, slice) for number, value in fields)


def starts_like_onnx(path: Path) -> bool:
    with path.open("rb") as file:
        return _ONNX_START.match(file.read(3)) is not None


def _problem(path: Path, name: str) -> str | None:
    location = PurePosixPath(name.replace("\\", "/"))
    if location.is_absolute() or ".." in location.parts or "\0" in name:
        return "lies outside its folder"
    try:
        if not (path.parent / name).is_file():
            return "does not exist"
    except OSError as error:
        return f"cannot be read ({error.strerror})"
    # In a download cache, the graph and its data are both links into one other folder.
    homes = (path.parent.resolve(), path.resolve().parent)
    if not any((path.parent / name).resolve().is_relative_to(home) for home in homes):
        return "is a link that leads out of its folder"
    return None


def _locations(path: Path) -> dict[str, int]:
    """Return each external data file's name and least size. A file that is not ONNX has none."""
    if not starts_like_onnx(path):
        return {}
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as raw:
        if raw.find(_LOCATION_KEY) < 0:
            return {}
        try:  # In order, so that a file's last tensor gives its size.
            return dict(sorted(_locations_in(raw, slice(0, len(raw)), "model")))
        except (ValueError, RecursionError):
            return {}


def _locations_in(raw: mmap.mmap, span: slice, message: str) -> Iterator[tuple[str, int]]:
    fields = list(_fields(raw, span))
    parts = [(number, value) for number, value in fields if isinstance(value, slice)]
    if message != "tensor":
        for number, part in parts:
            if number in _CHILDREN[message]:
                yield from _locations_in(raw, part, _CHILDREN[message][number])
    elif (_DATA_LOCATION, _EXTERNAL) in fields:
        entries = dict(_entry(raw, part) for number, part in parts if number == _EXTERNAL_DATA)
        sizes = (entries.get(key, "") for key in ("offset", "length"))
        yield entries.get("location", ""), sum(int(size) for size in sizes if size.isdecimal())


def _entry(raw: mmap.mmap, span: slice) -> tuple[str, str]:
    """Return the key and the value of a StringStringEntryProto."""
    texts = {n: raw[text] for n, text in _fields(raw, span) if isinstance(text, slice)}
    key, value = (texts.get(n, b"").decode(errors="surrogateescape") for n in (1, 2))
    return key, value


def _fields(raw: mmap.mmap, span: slice) -> Iterator[tuple[int, int | slice]]:
    """Yield a protobuf message's fields: the number, and an integer or the place of the bytes."""
    position = span.start
    while position < span.stop:
        tag, position = _varint(raw, position)
        number, wire_type = divmod(tag, 8)
        if wire_type in _FIXED_SIZES:
            position += _FIXED_SIZES[wire_type]
        elif wire_type == _VARINT:
            value, position = _varint(raw, position)
            yield number, value
        elif wire_type == _BYTES:
            size, start = _varint(raw, position)
            position = start + size
            yield number, slice(start, position)
        else:
            raise ValueError("not a protobuf field")
    if position != span.stop:
        raise ValueError("the message is cut short")


def _varint(raw: mmap.mmap, start: int) -> tuple[int, int]:
    """Return the integer at `start`, and the position after it."""
    value = 0
    for index, byte in enumerate(raw[start : start + 10]):
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value, start + index + 1
    raise ValueError("the integer is cut short")
