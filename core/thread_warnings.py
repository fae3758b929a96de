"""Hiding a library's warnings without affecting other threads."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any


class _ThisThread:
    """Replaces a warning filter's message pattern, so that the filter matches one thread only."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def match(self, _message: str) -> bool:
        return threading.get_ident() == self._thread


@contextmanager
def ignored() -> Iterator[None]:
    """Hide the warnings that this thread raises in the block.

    `warnings.catch_warnings` swaps the filters of the whole process, so two threads that use it
    can leave each other's filters in place.
    """
    filters: Any = warnings.filters
    entry = ("ignore", _ThisThread(), Warning, None, 0)
    filters.insert(0, entry)
    try:
        yield
    finally:
        # Another thread's `catch_warnings` may have copied the list, with the entry in it.
        current: Any = warnings.filters
        for each in (filters, current):
            with suppress(ValueError):
                each.remove(entry)
