"""Reading class names from a reply of Triton's classification extension."""

import math
import re
from typing import Any

from triton_parity.core.signature import Array

# Triton ranks all the values of one sample, so every name is seen only if all are asked for.
MAX_VALUES = 1 << 16
_ITEM = re.compile(r"[^:]*:([0-9]{1,9})(?::(.*))?", re.DOTALL)


def count_to_request(output: Any) -> int | None:
    """Return how many classes to ask of a config's output, or None if that would be too many."""
    fixed = math.prod(size for size in output.dims if size != -1)
    if fixed > MAX_VALUES:
        return None
    return MAX_VALUES if -1 in output.dims else fixed  # Triton returns no more than there are.


def names_by_index(reply: Array) -> tuple[str, ...]:
    """Return the names in one sample's `score:index:label` items, with "" for a missing one.

    Raises:
        ValueError: The reply is not of that form, or leaves out some classes.
    """
    names = {}
    for item in reply.flat:
        match = _ITEM.fullmatch(item.decode()) if isinstance(item, bytes) else None
        if match is None:
            raise ValueError("the reply is not a classification")
        names[int(match[1])] = match[2] or ""
    if sorted(names) != list(range(len(names))):
        raise ValueError("the reply leaves out some classes")
    return tuple(name for _, name in sorted(names.items()))
