"""Reading the zip archives and pickles that torch writes, without torch and without unpickling."""

import pickletools
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Literal

from triton_parity.core.datasets import npz
from triton_parity.core.errors import InputError

MAX_PICKLE_BYTES = 8 << 30
# A string in a pickle, or the dotted name of a class or function that the pickle imports.
PickledWord = tuple[Literal["str", "global"], str]


def head(path: Path) -> bytes:
    """Return a file's first bytes, which hold its magic number."""
    with path.open("rb") as file:
        return file.read(64)


def is_zip(path: Path) -> bool:
    return head(path).startswith(b"PK\3\4")


def member_names(path: Path) -> set[str] | None:
    """Return an archive's names without the top folder, or None if it is not a valid zip."""
    if not is_zip(path):
        return None
    try:
        with zipfile.ZipFile(path) as archive:
            npz.check_expansion(archive, path)
            return {name.partition("/")[2] or name for name in archive.namelist()}
    except npz.READ_ERRORS:
        return None


def is_torchscript(path: Path) -> bool:
    return "constants.pkl" in (member_names(path) or ())


def members(path: Path, suffix: str) -> Iterator[tuple[str, bytes]]:
    """Yield the names and contents of the archive's members that end in `suffix`."""
    try:
        with zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                if member.filename.endswith(suffix) and member.file_size < MAX_PICKLE_BYTES:
                    yield member.filename.partition("/")[2], archive.read(member)
    except npz.READ_ERRORS as error:
        raise InputError(f"{path} is damaged: {error}.", "Copy or save it again.") from None


def code_mentions(path: Path, word: str) -> bool:
    return any(word.encode() in code for _, code in members(path, ".py"))


def uses_torchvision(path: Path) -> bool:
    """Return whether a TorchScript file calls operators that torchvision registers on import."""
    return code_mentions(path, "ops.torchvision.")


def pickled_words(raw: bytes | IO[bytes]) -> Iterator[PickledWord]:
    """Yield the strings and imported names in a pickle, in order, stopping at any damage."""
    memo: dict[int, PickledWord | None] = {}
    last: PickledWord | None = None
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
