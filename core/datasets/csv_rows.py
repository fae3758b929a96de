"""Parsing CSV files as spreadsheets save them: any delimiter, with titles and comments."""

import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from triton_parity.core import files
from triton_parity.core.errors import InputError

MAX_COLUMNS = 1000
# How much of a file's start decides its delimiter.
_SNIFF_CHARACTERS = 200_000
_SNIFF_LINES = 200
_LINE = re.compile(r".*\n|.+")


@dataclass(frozen=True, slots=True)
class Row:
    """The line on which a row begins, and its trimmed cells, without empty ones at the end."""

    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    @property
    def used_columns(self) -> list[int]:
        return [column for column, cell in enumerate(self.cells) if cell]


class Table:
    """A CSV file that is parsed again on each iteration, so that its rows are not held in memory.

    A quoted cell may span lines. So does a cell with an unclosed quote, which swallows the rows
    below it. To tell the two apart, `is_row` is given the parts of each line of such a cell, and
    returns whether they look like a row of this table.
    """

    def __init__(
        self, path: Path, what: str, limit: int, is_row: Callable[[Sequence[str]], bool]
    ) -> None:
        self.path = path
        self._what = what
        self._is_row = is_row
        text = files.read_text(path, what, limit)
        declared = re.match(r'"?sep=([^"\n])"?[ \t]*\n', text, re.IGNORECASE)
        # The newline after the declaration stays, so that lines keep their numbers.
        self.text = text[declared.end() - 1 :] if declared else text
        self._delimiter = declared[1] if declared else _delimiter(text)

    def __iter__(self) -> Iterator[Row]:
        """Yield the rows that are not empty, comments or Markdown code fences."""
        line_count = self.text.count("\n", 0, -1) + 1  # A final newline starts no line.
        # Only a row whose quote is still open reads on into the extra line.
        lines = chain((match[0] for match in _LINE.finditer(self.text)), ["\n"])
        reader = csv.reader(lines, delimiter=self._delimiter, skipinitialspace=True)
        used: set[int] = set()
        first_line = 1
        try:
            for cells in reader:
                row = Row(first_line, _trimmed(cells))
                if reader.line_num > row.line:
                    if reader.line_num > line_count:
                        raise self.unclosed_quote_error(row.line)
                    self._check_spanning_cells(row.line, cells)
                first_line = reader.line_num + 1
                if not _has_content(row.cells):
                    continue
                used.update(row.used_columns)
                if len(used) > MAX_COLUMNS:
                    raise InputError(
                        f"The {self._what} {self.path} has {len(used):,} columns by line "
                        f"{row.line}; the limit is {MAX_COLUMNS:,}."
                    )
                yield row
        except csv.Error as error:
            if reader.line_num > first_line:
                raise self.unclosed_quote_error(first_line) from None
            raise InputError(f"Cannot read line {first_line} of {self.path}: {error}.") from None

    def _check_spanning_cells(self, line: int, cells: Sequence[str]) -> None:
        for cell in cells:
            if "\n" not in cell:
                continue
            for inner in cell.split("\n"):
                if self._is_row([part.strip(' "') for part in inner.split(self._delimiter)]):
                    raise self.unclosed_quote_error(line)

    def unclosed_quote_error(self, line: int) -> InputError:
        return InputError(
            f"Line {line} of {self.path} opens a quote that it does not close, "
            "so the lines below it would be read as one cell.",
            'Close the quote on that line, or remove it. Inside quotes, a quote is written "".',
        )


def _trimmed(cells: Sequence[str]) -> list[str]:
    trimmed = [cell.strip() for cell in cells]
    while trimmed and not trimmed[-1]:
        trimmed.pop()
    return trimmed


def _has_content(cells: Sequence[str]) -> bool:
    return any(cells) and not cells[0].startswith(("# ", "```"))


def _delimiter(text: str) -> str:
    """Return the delimiter that gives most rows one width. csv.Sniffer is misled by titles."""
    head = text[:_SNIFF_CHARACTERS].split("\n")[:_SNIFF_LINES]

    def rows_of_equal_width(delimiter: str) -> int:
        widths = Counter[int]()
        # Each line is parsed alone, so that an open quote cannot hide the later lines.
        for line in head:
            with suppress(csv.Error):
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
                if len(cells) > 1 and _has_content(_trimmed(cells)):
                    widths[len(cells)] += 1
        return max(widths.values(), default=0)

    # A tie goes to the rarer character, since names can hold commas.
    best = max("\t;|,", key=rows_of_equal_width)
    return best if rows_of_equal_width(best) else ","


def heading(cell: str) -> str:
    """Return a heading in lower case, without spaces or punctuation."""
    return re.sub(r"[\W_]+", "", cell.casefold())


def whole_number(cell: str) -> int | None:
    """Parse 3, also as spreadsheets and numpy write it: 3.0, 3,00, '3 or 3.000e+00. Else None."""
    cell = unicodedata.normalize("NFKC", cell) if cell.isdecimal() else cell
    if re.fullmatch(r"[0-9](\.[0-9]{1,30})?[eE]\+0[0-8]", cell):
        return int(float(cell)) if float(cell).is_integer() else None
    match = re.fullmatch(r"""['=]?"?\+?([0-9]{1,9})(?:[.,]0{1,2})?"?""", cell)
    return int(match[1]) if match else None
