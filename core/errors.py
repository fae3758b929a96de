"""The error tree. A mismatch between models is a result, never one of these.

ParityError
├── RefusedError        exit 1: going on would publish something unsafe
├── InputError          exit 2: bad usage or bad input
└── UnavailableError    exit 3: could not run
    ├── ModelError      a model was reached, and failed on the request
    └── RequestTooLargeError    the server takes no request of this many bytes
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


class ParityError(Exception):
    """What failed, and in `hint`, what to do next."""

    exit_code = 3

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message}\n{self.hint}" if self.hint else self.message


class RefusedError(ParityError):
    """A conversion or a promotion was refused as unsafe."""

    exit_code = 1


class InputError(ParityError):
    """An option or a file is wrong."""

    exit_code = 2


class UnavailableError(ParityError):
    """Something that the job needs (a GPU, a server, a library, disk space) is not there."""


class ModelError(UnavailableError):
    """A model failed on a request."""


class RequestTooLargeError(UnavailableError):
    """A server, or a proxy before it, refused a request for its size. The model never saw it."""


def listing(items: Iterable[object], most: int = 8) -> str:
    """The first few items, and how many more there are."""
    words = [str(item) for item in items]
    rest = f" and {len(words) - most} more" if len(words) > most else ""
    return ", ".join(words[:most]) + rest


def suggest(word: str, known: Iterable[str]) -> str:
    """A hint with the known names that are nearest to `word`."""
    names = list(known)
    near = difflib.get_close_matches(word, names, n=5)
    if near:
        return f"Did you mean: {listing(near)}?"
    return f"Known names: {listing(names, 12)}." if names else ""


def last_line(error: BaseException | str) -> str:
    """The cause alone: TorchScript puts pages of source above it."""
    text = _TORCH_TRAILER.sub("", str(error))
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    return lines[-1][:400] if lines else type(error).__name__


def shortened(message: str, most: int = 2000) -> str:
    """A long error's beginning, which says what failed, and its end, which has the cause."""
    text = _TORCH_TRAILER.sub("", message).strip()
    if len(text) <= most:
        return text
    return f"{text[: most // 2]} [...] {text[-(most // 2) :]}"


def first_line(error: BaseException | str) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return lines[0][:400] if lines else type(error).__name__


def missing_extra(package: str, extra: str) -> UnavailableError:
    return UnavailableError(
        f"This needs {package}, which is not installed.",
        f"Run: pip install {package}  (it is this tool's '{extra}' extra)",
    )


def is_out_of_memory(message: str) -> bool:
    """TorchScript and Triton report this as they do a fault of the model, so only the text tells.

    It goes by the cause alone, since the lines above that quote the model's source.
    """
    words = r"out of memory|OutOfMemory|can't allocate memory|_STATUS_ALLOC_FAILED|std::bad_alloc"
    return re.search(words, last_line(message)) is not None
