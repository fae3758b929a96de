"""Giving any exception a message and an exit code."""

import errno
import os

from triton_parity.core import files
from triton_parity.core.errors import InputError, ParityError, UnavailableError, first_line


def describe(error: BaseException) -> ParityError:
    """Return the error to show in place of `error`."""
    return _as_full_disk_error(error) or _as_parity_error(error)


def _as_full_disk_error(error: BaseException) -> UnavailableError | None:
    """Return a one-line error if a full disk is anywhere in the exception's chain of causes."""
    cause: BaseException | None = error
    while cause is not None and not _is_full_disk(cause):
        cause = cause.__cause__ or cause.__context__
    if cause is None:
        return None
    if isinstance(error, UnavailableError):
        return UnavailableError(" ".join(str(error).splitlines()))
    advice = "Free some space, or write to another disk."
    if isinstance(cause, OSError) and cause.strerror:
        target = cause.filename2 or cause.filename or "a file"
        return UnavailableError(f"Cannot write {target}: {cause.strerror}. {advice}")
    return UnavailableError(f"A write failed: {first_line(cause).rstrip('.')}. {advice}")


def _is_full_disk(error: BaseException) -> bool:
    if files.is_disk_full(error):
        return True
    # torch, safetensors and shutil.copytree drop the errno, and keep only its text.
    texts = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT))
    return not isinstance(error, ParityError) and any(text in str(error) for text in texts)


def _as_parity_error(error: BaseException) -> ParityError:
    """Give any exception a message and an exit code. A wrong path counts as bad input."""
    if isinstance(error, ParityError):
        return error
    if isinstance(error, OSError) and error.filename:
        wrong_path = FileNotFoundError | FileExistsError | NotADirectoryError | IsADirectoryError
        kind = InputError if isinstance(error, wrong_path | PermissionError) else UnavailableError
        return kind(f"{error.filename}: {error.strerror}.")
    message = f"{type(error).__name__}: {first_line(error)}"
    return UnavailableError(message, "Run again with --debug to see the traceback.")
