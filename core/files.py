"""Small file operations that every format shares."""

import codecs
import hashlib
import json
import logging
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from triton_parity.core.errors import InputError

log = logging.getLogger(__name__)

MIB = 1 << 20
StrPath = str | os.PathLike[str]


def cache_folder() -> Path:
    given = os.environ.get("TRITON_PARITY_CACHE")
    return Path(given or user_cache_path("triton-parity")).absolute()


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def require_file(path: StrPath, what: str) -> Path:
    found = Path(path).expanduser()
    if not found.is_file():
        problem = "is not a file" if found.exists() else "does not exist"
        raise InputError(f"The {what} {found} {problem}.", "Check the path.")
    return found


def read_bytes(path: StrPath, what: str, limit: int) -> bytes:
    found = require_file(path, what)
    size = found.stat().st_size
    if size > limit:
        raise InputError(
            f"The {what} {found} has {size:,} bytes; the limit is {limit // MIB} MiB.",
            "Check that this is the file that you meant.",
        )
    try:
        return found.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read the {what} {found}: {error.strerror}.") from error


def read_text(path: StrPath, what: str, limit: int) -> str:
    """Text as editors and spreadsheets save it, with every line ending as a newline."""
    raw = read_bytes(path, what, limit)
    resave = "Save it as UTF-8 text."
    try:
        text = raw.decode(_encoding(raw))
    except UnicodeDecodeError as error:
        try:
            text = raw.decode("cp1252")
        except UnicodeDecodeError:
            message = f"The {what} {path} is not text: byte {error.start} is not valid UTF-8."
            raise InputError(message, resave) from error
        log.warning("%s is not UTF-8, and was read as Windows-1252.", path)
    if "\0" in text:
        raise InputError(f"The {what} {path} is a binary file, not text.", resave)
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    return text.replace("\ufeff", "").removesuffix("\x1a")


def _encoding(raw: bytes) -> str:
    if raw.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    even, odd = raw[0:512:2], raw[1:512:2]
    if odd.count(0) > len(odd) / 2 and 0 not in even:
        return "utf-16-le"
    if even.count(0) > len(even) / 2 and 0 not in odd:
        return "utf-16-be"
    return "utf-8"


def parse_versioned(raw: bytes, where: object, newest: int) -> dict[str, Any]:
    """One of our own JSON documents, unless it is damaged or from a later release."""
    try:
        document: dict[str, Any] = json.loads(raw)
        later = document["format_version"] > newest
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise InputError(
            f"{where} is damaged: {error!r}.", "Restore it, or make it again."
        ) from None
    if later:
        raise InputError(
            f"{where} has format version {document['format_version']}; "
            f"this release reads up to {newest}.",
            "Upgrade triton-parity.",
        )
    return document


def sync(path: Path) -> None:
    """Put a file on the disk before a rename makes it visible."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())


@contextmanager
def replacing(target: StrPath, scratch: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path that takes the place of `target` if the block succeeds."""
    target = Path(target) if scratch else Path(target).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = (scratch or target.parent) / f".partial-{uuid.uuid4().hex}"
    try:
        yield temporary
        sync(temporary)
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def write_text(target: StrPath, text: str, scratch: Path | None = None) -> None:
    raw = text.encode("utf-8", "backslashreplace")
    if Path(target).exists() and not Path(target).is_file():  # Such as /dev/stdout.
        Path(target).write_bytes(raw)
        return
    with replacing(target, scratch) as temporary:
        temporary.write_bytes(raw)


def write_json(target: StrPath, document: object) -> None:
    write_text(target, json.dumps(document, indent=2, allow_nan=False) + "\n")
