"""The errors, and helpers for their messages. A mismatch between models is a result, not an error.

ParityError
├── RefusedError        exit 1: continuing would publish something unsafe
├── InputError          exit 2: bad usage or bad input
└── UnavailableError    exit 3: could not run
    ├── ModelError      a model was reached, and failed on the request
    └── RequestTooLargeError    the request has too many bytes for the server
"""

import difflib
import re
from collections.abc import Iterable

# What torch adds below an error's cause: general advice on CUDA, and the C++ stack.
_TORCH_TRAILER = re.compile(
    r"^(Search for `cudaError|CUDA kernel errors might be|For debugging consider passing"
    r"|Compile with `TORCH_USE_CUDA_DSA|Exception raised from |frame #\d).*\n?",
    re.MULTILINE,
)
_MAX_LINE_LENGTH = 400


class ParityError(Exception):
    """The base of every error that this package raises on purpose.

    Attributes:
        message: What failed, and where.
        hint: What to do next. Empty if no advice fits the cause.
        exit_code: The status that the command line exits with.
    """

    exit_code = 3

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message}\n{self.hint}" if self.hint else self.message


class RefusedError(ParityError):
    """A conversion or a promotion was refused as unsafe. The exit code is 1."""

    exit_code = 1


class InputError(ParityError):
    """An argument, an option or a file is invalid. The exit code is 2."""

    exit_code = 2


class UnavailableError(ParityError):
    """A GPU, a server, a library or disk space is needed and missing. The exit code is 3."""


class ModelError(UnavailableError):
    """A model received a request and failed on it. The exit code is 3."""


class RequestTooLargeError(UnavailableError):
    """A server or a proxy refused a request for its size, before it reached the model."""


def listing(items: Iterable[object], most: int = 8) -> str:
    """Join the first `most` items with commas, and say how many more there are."""
    words = [str(item) for item in items]
    rest = f" and {len(words) - most} more" if len(words) > most else ""
    return ", ".join(words[:most]) + rest


def suggest(word: str, known: Iterable[str]) -> str:
    """Return a hint that lists the known names nearest to `word`."""
    names = list(known)
    near = difflib.get_close_matches(word, names, n=5)
    if near:
        return f"Did you mean: {listing(near)}?"
    return f"Known names: {listing(names, most=12)}." if names else ""


def last_line(error: BaseException | str) -> str:
    """Return an error's last line. TorchScript puts the cause there, below pages of source."""
    text = _TORCH_TRAILER.sub("", str(error))
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    return lines[-1][:_MAX_LINE_LENGTH] if lines else type(error).__name__


def shortened(message: str, most: int = 2000) -> str:
    """Cut the middle out of a long error: its start says what failed, and its end says why."""
    text = _TORCH_TRAILER.sub("", message).strip()
    if len(text) <= most:
        return text
    return f"{text[: most // 2]} [...] {text[-(most // 2) :]}"


def first_line(error: BaseException | str) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return lines[0][:_MAX_LINE_LENGTH] if lines else type(error).__name__


def missing_extra(package: str, extra: str) -> UnavailableError:
    return UnavailableError(
        f"This needs {package}, which is not installed.",
        f"Run: pip install {package}  (it is this tool's '{extra}' extra)",
    )


def is_out_of_memory(message: str) -> bool:
    """Return whether an error from torch or Triton says that memory ran out.

    Neither has an error type for this. Only the last line is searched, because the lines above it
    quote the model's source.
    """
    words = r"out of memory|OutOfMemory|can't allocate memory|_STATUS_ALLOC_FAILED|std::bad_alloc"
    return re.search(words, last_line(message)) is not None
