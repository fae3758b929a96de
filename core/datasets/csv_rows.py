"""Parsing CSV files as spreadsheets save them: any delimiter, with titles and comments."""

import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from pathlib import Path

from triton_parity.core import files
from triton_parity.core.errors import InputError

MAX_COLUMNS = 1000
DELIMITERS = "\t;|,"
# For a file of one column. No text file holds this character.
NO_DELIMITER = "\0"
# How much of a file's start decides its delimiter.
_SNIFF_CHARACTERS = 200_000
_SNIFF_LINES = 200
_CELL = r' *+(?:"(?:[^"]|"")*+" *|[^"\t][^\t]*|)'
_WELL_QUOTED = re.compile(rf"{_CELL}(?:\t{_CELL})*+")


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
    returns whether they look like a row of this table. With `refuse_escapes`, a quote that is
    written with a backslash is an error.
    """

    def __init__(
        self,
        path: Path,
        what: str,
        limit: int | None,
        is_row: Callable[[Sequence[str]], bool] = lambda _: False,
        *,
        refuse_escapes: bool = False,
    ) -> None:
        self.path = path
        self._is_row, self._refuse_escapes = is_row, refuse_escapes
        self._file = files.TextFile(files.require_size(path, what, limit) if limit else path, what)
        self.head = _head(self._file)
        first = self.head[0] if self.head else ""
        self._declared = re.match(r'"?sep=([^"\n])"?[ \t]*\n', first, re.IGNORECASE)
        self.delimiter = self._declared[1] if self._declared else _delimiter(self.head)

    @property
    def text(self) -> str:
        return "".join(self._lines())

    def _lines(self) -> Iterator[str]:
        lines = self._file.lines()
        # An empty line stands for the declaration, so that lines keep their numbers.
        return chain(["\n"], islice(lines, 1, None)) if self._declared else lines

    def __iter__(self) -> Iterator[Row]:
        """Yield the rows that are not empty, comments or Markdown code fences."""
        used: set[int] = set()
        for row in self.records():
            if not _has_content(row.cells):
                continue
            used.update(row.used_columns)
            if len(used) > MAX_COLUMNS:
                raise InputError(
                    f"The {self._file.what} {self.path} has {len(used):,} columns by line "
                    f"{row.line}; the limit is {MAX_COLUMNS:,}."
                )
            yield row

    def records(self) -> Iterator[Row]:
        """Yield every row that is not empty."""
        lines = enumerate(self._lines(), 1)
        ahead = next(lines, None)
        while ahead:
            (number, line), ahead = ahead, next(lines, None)
            if self._refuse_escapes and '\\"' in line:
                self._check_escapes(number, line)
            if '"' not in line or self._has_bare_quotes(line, ahead[1] if ahead else ""):
                cells = line.split(self.delimiter)
            else:
                below = (text for _, text in chain([ahead] if ahead else [], lines))
                cells, line_count = self._parse(number, line, below)
                if line_count > 1:
                    ahead = next(lines, None)
            if trimmed := _trimmed(cells):
                yield Row(number, trimmed)

    def _check_escapes(self, number: int, line: str) -> None:
        mark = re.escape(self.delimiter)
        # A backslash may also stand last in a cell, or before a doubled quote.
        if re.search(rf'(?:^|{mark}) *"[^"]*\\"(?!"| *(?:{mark}|$))', line):
            raise InputError(
                f'Line {number} of {self.path} writes a quote as \\", and a CSV has "" for that.',
                "Save it with doubled quotes (in Spark, escape='\"'), or as JSON Lines or Parquet.",
            )

    def _has_bare_quotes(self, line: str, following: str) -> bool:
        """Return whether a line's quotes are part of its text, as in the TSV files of GLUE."""
        if self.delimiter not in ("\t", NO_DELIMITER):
            return False
        text = line.rstrip("\n")
        if self.delimiter == NO_DELIMITER:
            text = text.replace("\t", " ")
        is_whole_row = text.count("\t") == self._usual_tabs and self.delimiter == "\t"
        if _WELL_QUOTED.fullmatch(text):  # Unless one cell's quote is closed by another's.
            return is_whole_row and len(split_line(text, "\t")) <= self._usual_tabs
        if not _WELL_QUOTED.fullmatch(text + '"'):
            return True  # Text goes on after the closing quote.
        # A quote stays open. Its cell goes on, unless this line and the next are whole rows.
        return is_whole_row and (not following or following.count("\t") == self._usual_tabs)

    @cached_property
    def _usual_tabs(self) -> int:
        """The tabs between a row's cells. A line with quotes may have more, inside a cell."""
        lines = [line for line in self.head if "\t" in line]
        plain = [line for line in lines if '"' not in line]
        counts = Counter(line.count("\t") for line in lines[:1] + plain)
        return max(counts, key=counts.__getitem__, default=-1)

    def _parse(self, number: int, line: str, below: Iterator[str]) -> tuple[list[str], int]:
        """Return the cells of the row that begins with `line`, and how many lines it has."""
        taken = [line]

        def lines() -> Iterator[str]:
            yield line
            for text in below:
                taken.append(text)
                yield text
            raise self.unclosed_quote_error(number)

        try:
            cells = next(csv.reader(lines(), delimiter=self.delimiter, skipinitialspace=True))
        except csv.Error:
            raise InputError(
                f"Line {number} of {self.path} has a cell that is longer than the limit of "
                f"{csv.field_size_limit():,} characters, or opens a quote that it does not close.",
                "Shorten the cell, or close the quote. JSON Lines and Parquet take longer texts.",
            ) from None
        if len(taken) > 1:
            self._check_spanning_cells(number, cells, "".join(taken))
        return cells, len(taken)

    def _check_spanning_cells(self, line: int, cells: Sequence[str], source: str) -> None:
        for cell in cells:
            if "\n" not in cell:
                continue
            # Otherwise, what ended the cell was the opening quote of a later one.
            is_closed = '"' + cell.rstrip(" ").replace('"', '""') in source
            parts = (inner.split(self.delimiter) for inner in cell.split("\n"))
            rows = ([part.strip(' "') for part in each] for each in parts)
            if not is_closed or any(map(self._is_row, rows)):
                raise self.unclosed_quote_error(line)

    def unclosed_quote_error(self, line: int) -> InputError:
        return InputError(
            f"Line {line} of {self.path} opens a quote that it does not close, "
            "so the lines below it would be read as one cell.",
            'Close the quote on that line, or remove it. Inside quotes, a quote is written "".',
        )


def _head(file: files.TextFile) -> list[str]:
    head, size = [], 0
    for line in islice(file.lines(), _SNIFF_LINES):
        head.append(line)
        size += len(line)
        if size > _SNIFF_CHARACTERS:
            break
    return head


def _trimmed(cells: Sequence[str]) -> list[str]:
    trimmed = [cell.strip() for cell in cells]
    while trimmed and not trimmed[-1]:
        trimmed.pop()
    return trimmed


def _has_content(cells: Sequence[str]) -> bool:
    return any(cells) and not cells[0].startswith(("# ", "```"))


def split_line(line: str, delimiter: str) -> list[str]:
    """Parse a line alone, so that an open quote cannot hide the later lines."""
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return []


def _delimiter(head: Sequence[str]) -> str:
    """Return the delimiter that gives most rows one width. csv.Sniffer is misled by titles."""

    def rows_of_equal_width(delimiter: str) -> int:
        rows = (split_line(line, delimiter) for line in head)
        widths = Counter(len(row) for row in rows if len(row) > 1 and _has_content(_trimmed(row)))
        return max(widths.values(), default=0)

    # A tie goes to the rarer character, since names can hold commas.
    best = max(DELIMITERS, key=rows_of_equal_width)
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
