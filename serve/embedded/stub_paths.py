"""Lets Triton's Python stub open paths that are not ASCII.

The stub starts Python isolated from the locale and from every variable, so its file system
encoding is ASCII, and cannot be changed afterwards. So this replaces the error handler that Python
calls for each character that is not ASCII.

This file is copied into the stub's environment and runs before any package can be found, so it
imports only the standard library.
"""

import codecs
import sys
from typing import Any

_standard_handler = codecs.lookup_error("surrogateescape")


def allow_utf8() -> None:
    """Encode other characters as UTF-8, if the file system encoding is ASCII."""
    if sys.getfilesystemencoding() == "ascii":
        codecs.register_error("surrogateescape", _as_utf8)


def _as_utf8(error: Any) -> tuple[str | bytes, int]:
    if isinstance(error, UnicodeEncodeError) and error.encoding == "ascii":
        return error.object[error.start : error.end].encode("utf-8", "surrogateescape"), error.end
    return _standard_handler(error)
