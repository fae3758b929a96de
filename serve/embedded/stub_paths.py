"""Lets Triton's Python stub open paths that are not ASCII.

The stub starts Python isolated from the locale and from every variable, so its file system
encoding is ASCII, and cannot be changed afterwards. What can be changed is the error handler that
Python calls for each character which that encoding lacks.

This file is copied into the stub's environment and runs before any package can be found, so it
imports only the standard library.
"""

import codecs
import sys
from typing import Any

_standard = codecs.lookup_error("surrogateescape")


def allow_utf8() -> None:
    """Write such characters in UTF-8. A Python that has another encoding is left alone."""
    if sys.getfilesystemencoding() == "ascii":
        codecs.register_error("surrogateescape", _as_utf8)


def _as_utf8(error: Any) -> tuple[str | bytes, int]:
    if isinstance(error, UnicodeEncodeError) and error.encoding == "ascii":
        return error.object[error.start : error.end].encode("utf-8", "surrogateescape"), error.end
    return _standard(error)
