"""CSV files as spreadsheets save them."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from triton_parity.core import files
from triton_parity.core.errors import InputError

Row = tuple[int, list[str]]


def read_rows(path: Path, what: str, limit: int) -> list[Row]:
    """Line numbers and trimmed cells, without empty rows, empty columns and comments."""
    text = files.read_text(path, what, limit)
    declared = re.match(r'"?sep=(.)"?[ \t]*\n', text, re.IGNORECASE)
    if declared:
        text = text[declared.end() - 1 :]
    try:
        rows = list(_rows(text, declared[1] if declared else _delimiter(text)))
    except (csv.Error, ValueError) as error:
        raise InputError(f"Cannot read the {what} {path}: {error}.", "Check its quotes.") from None
    used = sorted({at for _, cells in rows for at, cell in enumerate(cells) if cell})
    if len(used) > 1000:
        raise InputError(f"The {what} {path} has {len(used):,} columns; the limit is 1,000.")
    return [(line, [cells[at] if at < len(cells) else "" for at in used]) for line, cells in rows]


def _rows(text: str, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        cells = [cell.strip() for cell in row]
        if any(cells) and not cells[0].startswith("# "):
            yield reader.line_num, cells


def _delimiter(text: str) -> str:
    """The one that splits the most of the first rows alike. csv.Sniffer is misled by titles."""
    head = "\n".join(text[:200_000].split("\n")[:200])

    def agreement(delimiter: str) -> int:
        widths = Counter(len(cells) for _, cells in _rows(head, delimiter) if len(cells) > 1)
        return max(widths.values(), default=0)

    # A tie goes to the rarer character, since names can hold commas.
    best = max("\t;|,", key=agreement)
    return best if agreement(best) else ","


def heading(cell: str) -> str:
    return re.sub(r"[\W_]+", "", cell.casefold())


def whole_number(cell: str) -> int | None:
    """3, also as a spreadsheet writes it: 3.0, 3,00 or '3."""
    match = re.fullmatch(r"""['=]?"?\+?([0-9]{1,9})(?:[.,]0{1,2})?"?""", cell)
    return int(match[1]) if match else None
