"""Giving freed memory back to the system, which glibc does not do by itself.

torch aligns its tensors, and glibc cannot fit an aligned block into the gap that one of the same
size has left. A model with large outputs can so leave many times their size in unused gaps.
"""

import ctypes
from contextlib import suppress

# The memory has to be paged in again when it is next used, so smaller arrays are not worth it.
_LARGE_BYTES = 8 << 20


def release_if_large(array_bytes: int) -> None:
    """Release the heap's unused pages, if arrays of this size are being made and freed."""
    if array_bytes >= _LARGE_BYTES:
        with suppress(AttributeError, OSError, TypeError):  # Only glibc has it.
            ctypes.CDLL(None).malloc_trim(0)
