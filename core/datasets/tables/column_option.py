"""What --column says of a table: `HEADING`, `a,b`, `pixel*`, or any of those after `INPUT=`."""

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

from triton_parity.core.datasets.rows import columns
from triton_parity.core.datasets.rows.row_file import RowFile
from triton_parity.core.errors import InputError, suggest


def headings_in(given: Sequence[str]) -> list[str]:
    """Return every word that may be a heading."""
    parts = (part.strip() for word in given for part in word.rpartition("=")[2].split(","))
    return [part for part in parts if not part.isdecimal()]


def parse(
    file: RowFile, given: Sequence[str], inputs: Collection[str]
) -> tuple[dict[str, list[int]], list[int]]:
    """Return the columns that are given to an input, by its name, and the other given ones."""
    by_input: dict[str, list[int]] = {}
    loose: list[int] = []
    for word in given:
        name, equals, rest = word.partition("=")
        if not equals or word in file.headings:
            loose += _columns(file, word)
        elif name.strip() in inputs:
            by_input.setdefault(name.strip(), []).extend(_columns(file, rest.strip()))
        else:
            message = f"--column {word}: the model has no input {name!r}."
            raise InputError(message, suggest(name, inputs))
    return by_input, loose


def _columns(file: RowFile, text: str) -> list[int]:
    found = []
    for word in [text] if text in file.headings else map(str.strip, text.split(",")):
        is_pattern = "*" in word and word not in file.headings
        pattern = word.replace("[", "[[]") if is_pattern else ""
        matches = [
            n for n, each in enumerate(file.headings) if is_pattern and fnmatchcase(each, pattern)
        ]
        found += matches or [columns.find(file, word)]
    return found
