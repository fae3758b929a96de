"""Files: checking paths, reading with limits, reporting a full disk, and atomic writes."""

import errno
import hashlib
import json
import logging
import os
import re
import tempfile
import uuid
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from triton_parity.core.errors import InputError, UnavailableError

log = logging.getLogger(__name__)

MIB = 1 << 20
MAX_LINE_CHARACTERS = 16 * MIB
StrPath = str | os.PathLike[str]

# What chardet may choose from. Windows-1252 is the only Latin code page: a short list of names has
# too few accents to tell it from the others, which would garble about a fifth of such lists.
_ENCODINGS = (
    "ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le",
    "utf-32-be", "cp1252", "cp1251", "koi8-r", "cp1253", "cp1255", "cp1256", "cp932", "euc-jp",
    "gb18030", "big5", "cp949",
)  # fmt: skip
_ENCODING_BLOCK = 64 << 10
# What "surrogateescape" puts in place of a byte that is not valid.
_UNDECODED = re.compile("[\udc80-\udcff]")
_RESAVE = "Save it as UTF-8 text."
# Old Windows programs end a text file with Ctrl-Z.
_END_OF_FILE = "\x1a"
_LFS_POINTER = b"version https://git-lfs"
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_FREE_SPACE = "Free some space, or write to another disk."


class LfsPointerError(InputError):
    """A file is the placeholder that Git LFS leaves where it has not fetched the content."""


class DiskFullError(UnavailableError, OSError):
    """A write ran out of space. Also an OSError, so that optional writes can ignore both alike."""

    def __init__(self, target: object, cause: OSError, hint: str = _FREE_SPACE) -> None:
        super().__init__(f"Cannot write {target}: {cause.strerror}.", hint)
        self.target = target
        self.errno = cause.errno
        self.strerror = cause.strerror


# ---- Paths ----
def cache_folder() -> Path:
    given = os.environ.get("TRITON_PARITY_CACHE")
    return Path(given or user_cache_path("triton-parity")).absolute()


def as_path(path: StrPath, what: str) -> Path:
    """Return a user's path with `~` expanded. `what` names the file's role in error messages."""
    if not os.fspath(path).strip():  # Path would take this for the current folder.
        message = f"The path of the {what} is empty."
        raise InputError(message, "If it comes from a variable, check that the variable is set.")
    # Unlike Path.expanduser, this leaves `~name` alone if there is no such user.
    return Path(os.path.expanduser(path))  # noqa: PTH111


def require_file(path: StrPath, what: str) -> Path:
    file = as_path(path, what)
    if not file.is_file():
        problem = "is not a file" if file.exists() else "does not exist"
        raise InputError(f"The {what} {file} {problem}.", "Check the path.")
    return file


# ---- Reading ----
def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def refuse_lfs_pointer(path: Path, what: str) -> None:
    with path.open("rb") as file:
        head = file.read(len(_LFS_POINTER))
    if head == _LFS_POINTER:
        message = f"The {what} {path} is a Git LFS pointer: its content was never fetched."
        raise LfsPointerError(message, "Run: git lfs pull")


def require_size(path: StrPath, what: str, limit: int) -> Path:
    file = require_file(path, what)
    size = file.stat().st_size
    if size > limit:
        message = f"The {what} {file} has {size:,} bytes; the limit is {limit // MIB} MiB."
        raise InputError(message, "Check that this is the file that you meant.")
    return file


@contextmanager
def reporting_read_errors(path: Path, what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read the {what} {path}: {error.strerror}.") from error


def read_bytes(path: StrPath, what: str, limit: int) -> bytes:
    file = require_size(path, what, limit)
    with reporting_read_errors(file, what):
        refuse_lfs_pointer(file, what)
        return file.read_bytes()


def read_text(path: StrPath, what: str, limit: int) -> str:
    """Read text in the encoding that chardet finds, with every line ending as a newline."""
    return "".join(TextFile(require_size(path, what, limit), what).lines())


class TextFile:
    """A text file that is read a line at a time, in the encoding that chardet finds."""

    def __init__(self, path: Path, what: str) -> None:
        import chardet

        self.path, self.what = path, what
        with reporting_read_errors(path, what):
            refuse_lfs_pointer(path, what)
            sample = _telling_part(path).removesuffix(_END_OF_FILE.encode())
        guess = chardet.detect(sample, include_encodings=_ENCODINGS, max_bytes=len(sample) + 1)
        if (encoding := guess["encoding"]) is None:
            raise self._binary_error()
        self._encoding = encoding
        # chardet chooses any other encoding by statistics, which a short file can mislead.
        if not encoding.lower().startswith(("ascii", "utf")):
            found = (re.search(r".{0,20}[^\x00-\x7f].{0,20}", line) for line in self.lines())
            if example := next(filter(None, found), None):
                text = (
                    "%s is not UTF-8, and was read as %s. If %r is garbled, save the file as UTF-8."
                )
                log.warning(text, path, encoding, example[0])

    def lines(self) -> Generator[str]:
        """Yield the lines, each with its line ending as a newline."""
        number, after_return = 0, False
        with (
            reporting_read_errors(self.path, self.what),
            self.path.open(encoding=self._encoding, errors="surrogateescape", newline="") as file,
        ):
            try:
                while line := file.readline(MAX_LINE_CHARACTERS + 1):
                    # Python's csv module on Windows ends a line with \r\r\n.
                    if not (after_return and line == "\r\n"):
                        number += 1
                        yield self._cleaned(line, number)
                    after_return = line.endswith("\r")
            except UnicodeError:
                raise self._undecodable_error(f"after line {number}, it") from None

    def _cleaned(self, line: str, number: int) -> str:
        if len(line) > MAX_LINE_CHARACTERS:
            raise InputError(
                f"Line {number} of {self.path} is longer than the limit of "
                f"{MAX_LINE_CHARACTERS:,} characters.",
                "Check that this is the file that you meant.",
            )
        if "\0" in line:
            raise self._binary_error()
        if not line.isascii() and _UNDECODED.search(line):
            raise self._undecodable_error(f"line {number}")
        text = line.rstrip("\r\n")
        ended = text + "\n" if text != line else text.removesuffix(_END_OF_FILE)
        return ended.replace("\ufeff", "")

    def _binary_error(self) -> InputError:
        return InputError(f"The {self.what} {self.path} is a binary file, not text.", _RESAVE)

    def _undecodable_error(self, place: str) -> InputError:
        message = f"The {self.what} {self.path} is not text: {place} is not valid {self._encoding}."
        return InputError(message, _RESAVE)


def _telling_part(path: Path) -> bytes:
    """Return what shows a file's encoding: of a long file, the lines that are not ASCII."""
    with path.open("rb") as file:
        start = file.read(_ENCODING_BLOCK)
        if len(start) < _ENCODING_BLOCK or b"\0" in start:  # UTF-16 and UTF-32 have zeros.
            return start
        file.seek(0)
        part = b""
        while len(part) < _ENCODING_BLOCK and (line := file.readline(MAX_LINE_CHARACTERS)):
            if not line.isascii():
                part += line
    return part or start


def parse_versioned(raw: bytes, where: object, newest: int) -> dict[str, Any]:
    """Parse JSON that this tool stored. Raise InputError if it is damaged or too new to read."""
    restore = "Restore it, or make it again."
    try:
        document = json.loads(raw)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where} is damaged: it is not JSON ({error}).", restore) from None
    if not isinstance(document, dict) or not isinstance(document.get("format_version"), int):
        raise InputError(f"{where} is damaged: it has no format_version number.", restore)
    version = document["format_version"]
    if version > newest:
        message = f"{where} has format version {version}; this release reads up to {newest}."
        raise InputError(message, "Upgrade triton-parity.")
    return document


# ---- Full disks ----
def is_disk_full(error: BaseException) -> bool:
    """Return whether a write ran out of disk space or quota, or hit the limit on file size."""
    return isinstance(error, OSError) and error.errno in _DISK_FULL


@contextmanager
def reporting_full_disk(target: object, hint: str = _FREE_SPACE) -> Iterator[None]:
    """Turn a write in the block that runs out of space into a DiskFullError that names `target`."""
    try:
        yield
    except DiskFullError:
        raise
    except OSError as error:
        if is_disk_full(error):
            raise DiskFullError(target, error, hint) from None
        raise


@contextmanager
def temporary_folder() -> Iterator[Path]:
    """Yield a folder that is removed afterwards. Running out of space in it names TMPDIR."""
    hint = "Free some space, or point TMPDIR at another disk."
    try:
        parent = tempfile.gettempdir()
    except FileNotFoundError:  # gettempdir tried a write in every usual place, and all failed.
        raise UnavailableError("No temporary folder can be written to.", hint) from None
    where = f"to the temporary folder {parent}"
    with (
        reporting_full_disk(where, hint),
        tempfile.TemporaryDirectory(prefix="triton-parity-") as folder,
    ):
        try:
            yield Path(folder)
        except DiskFullError as error:
            if isinstance(error.target, Path) and error.target.is_relative_to(folder):
                raise DiskFullError(where, error, hint) from None
            raise


# ---- Atomic writes ----
def sync(path: Path) -> None:
    """Flush a file to the disk. Call this before a rename makes the file visible."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())


@contextmanager
def replacing(target: StrPath, scratch: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path, in `scratch` if given, that replaces `target` on success."""
    given = as_path(target, "output file")
    final = given if scratch else given.resolve()
    temporary = (scratch or final.parent) / f".partial-{uuid.uuid4().hex}"
    with reporting_full_disk(given):
        final.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary
            if final.exists() and not (final.is_file() or final.is_dir()):
                raise InputError(f"{given} is a device or a pipe.", "Name a file.")
            sync(temporary)
            temporary.replace(final)
        except OSError as error:
            if error.filename == str(temporary):
                error.filename = str(given)  # Report the path that the user gave.
            raise
        finally:
            temporary.unlink(missing_ok=True)


def write_bytes(target: StrPath, raw: bytes, scratch: Path | None = None) -> None:
    """Replace a file in one step, or write straight to a device such as /dev/stdout."""
    path = as_path(target, "output file")
    if path.exists() and not path.is_file():
        with reporting_full_disk(path):
            path.write_bytes(raw)
        return
    with replacing(path, scratch) as temporary:
        temporary.write_bytes(raw)


def write_text(target: StrPath, text: str, scratch: Path | None = None) -> None:
    write_bytes(target, text.encode("utf-8", "backslashreplace"), scratch)


def write_json(target: StrPath, document: object) -> None:
    write_text(target, json.dumps(document, indent=2, allow_nan=False) + "\n")
