"""A file of rows under headings, whatever its format."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from triton_parity.core.errors import InputError

MAX_COLUMNS = 20_000
# How much of a file's start shows what its columns hold.
_FIRST_ROWS = 200
_FIRST_CELLS = 200_000


@dataclass(frozen=True, slots=True)
class Row:
    """A row's line, or in Parquet its place from 1, and a cell for each heading.

    The cells of a CSV are trimmed strings. Other formats give Python values, or None.
    """

    number: int
    cells: Sequence[Any]
    shard: str = ""

    def text(self, column: int) -> str:
        cell = self.cells[column]
        if isinstance(cell, bytes):
            return cell.decode(errors="replace")
        return "" if cell is None else str(cell)


@dataclass(frozen=True)
class RowFile:
    """A file whose rows are read afresh each time, and never all held in memory.

    Attributes:
        path: The file, or the folder of its shards.
        headings: The columns' headings. In a file that has none, their numbers from 1.
        read: Yields the rows.
        has_headings: Whether the file has headings of its own.
        unit: What a row's number counts, for messages.
        delimiter: What separates the cells of a CSV. Empty for other formats.
        class_names: By heading, the names that the file gives to a column's class numbers.
        notes: By topic, how a part of the file was read that could be read in another way.
        may_be_sentences: Whether a space follows the delimiters, as it does in a sentence.
    """

    path: Path
    headings: tuple[str, ...]
    read: Callable[[], Iterator[Row]]
    has_headings: bool = True
    unit: str = "Line"
    delimiter: str = ""
    class_names: dict[str, list[str]] | None = None
    notes: dict[str, str] = field(default_factory=dict)
    may_be_sentences: bool = False

    def __post_init__(self) -> None:
        if len(self.headings) > MAX_COLUMNS:
            count = len(self.headings)
            raise InputError(f"{self.path} has {count:,} columns; the limit is {MAX_COLUMNS:,}.")
        if not self.first:
            detail = ": it has headings, and no rows" if self.delimiter and self.headings else ""
            raise InputError(f"{self.path} holds no samples{detail}.")

    @cached_property
    def first(self) -> list[Row]:
        """The first rows, of which there is at least one."""
        width = max(len(self.headings), 1)
        rows, cells = [], 0
        for row in self.rows(_FIRST_ROWS):
            rows.append(row)
            cells += width + sum(len(cell) for cell in row.cells if isinstance(cell, list))
            if cells > _FIRST_CELLS:
                break
        return rows

    def rows(self, limit: int | None = None) -> Iterator[Row]:
        return islice(self.read(), limit)

    def count(self, limit: int | None = None) -> int:
        return sum(1 for _ in self.rows(limit))

    def name(self, row: Row) -> str:
        """Return how a sample's name begins, such as `reviews.csv:12`."""
        if self.unit == "Item":  # Of a list in Python.
            return f"data[{row.number}]"
        return f"{row.shard or self.path.name}:{row.number}"

    def where(self, row: Row, column: int | None = None) -> str:
        """Return how a message about a row or a cell begins."""
        place = f"{self.unit} {row.number} of {self.path / row.shard}"
        return place if column is None else f"{place}, column {self.title(column)}"

    def title(self, column: int) -> str:
        """Return what messages call a column: its quoted heading, or else its number."""
        heading = self.headings[column]
        return repr(shorten(heading, 60)) if heading and self.has_headings else str(column + 1)


def numbered(width: int) -> tuple[str, ...]:
    """Return the headings of a file that has none."""
    return tuple(str(number) for number in range(1, width + 1))


def shorten(text: str, most: int = 200) -> str:
    """Return a text as one printable line of at most `most` characters."""
    line = " ".join(text[: 20 * most].split())
    line = line if len(line) <= most else line[: most - 1] + "…"
    if line.isprintable():
        return line
    # Joiners are not printable, but emoji and some scripts need them.
    return "".join(c if c.isprintable() or c in "\u200c\u200d" else "\ufffd" for c in line)
