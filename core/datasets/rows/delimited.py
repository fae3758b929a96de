"""Reading a CSV or TSV file as rows under headings: finding the headings, below any title."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import dropwhile, islice
from pathlib import Path
from statistics import median

from triton_parity.core.datasets import csv_rows
from triton_parity.core.datasets.csv_rows import NO_DELIMITER, Table
from triton_parity.core.datasets.rows.row_file import Row, RowFile, numbered, shorten
from triton_parity.core.errors import InputError

# The headings are looked for in this many rows.
_TOP_ROWS = 50
# In a file of one column, nothing sets a title apart from the data, so it must be this short.
_TITLE_ROWS = 4
_NUMBER = re.compile(r"[-+\u2212(]?[$€£]?[.,]?\d[\d.,' \u00a0\u202f]*(?:[eE][-+]?\d+)?[%)]?")
_FENCE = re.compile(r"```\w*")


def open_delimited(
    path: Path, known: Collection[str], classes: Collection[str], *, comments: bool
) -> RowFile:
    """Open a file whose headings may be among `known`. With `comments`, `#` begins a comment."""
    table = Table(path, "data", None, refuse_escapes=True)
    words = {csv_rows.heading(word) for word in known} - {""}
    _settle_delimiter(table, words)

    def records() -> Iterator[csv_rows.Row]:
        return (
            row for row in table.records() if not _FENCE.fullmatch(row.cells[0]) or row.cells[1:]
        )

    top = list(islice(records(), _TOP_ROWS))
    if not top:
        raise InputError(f"{path} holds no samples.")
    at = _find_headings(top, words, {csv_rows.heading(name) for name in classes})
    if at is None:
        start, repeated = top[0].line, None
        headings = numbered(_usual_width(top))
    else:
        start, repeated = top[at].line + 1, top[at].cells
        headings = _headings(top[at].cells, top[at + 1 :])
    width = len(headings)

    def read() -> Iterator[Row]:
        for row in dropwhile(lambda row: row.line < start, records()):
            cells = row.cells
            # A file that was joined from several repeats its headings.
            if (cells == repeated and width > 1) or (comments and _is_comment(cells)):
                continue
            if len(cells) > width:
                raise _too_wide_error(table, row, width)
            yield Row(row.line, cells + [""] * (width - len(cells)))

    return RowFile(
        path,
        headings,
        read,
        has_headings=at is not None,
        delimiter=table.delimiter,
        notes=_notes(table, top, at, words),
        may_be_sentences=width > 1 and _is_punctuation(table.head, table.delimiter),
    )


def _notes(
    table: Table, top: Sequence[csv_rows.Row], at: int | None, words: Collection[str]
) -> dict[str, str]:
    """Say how the first rows were read, unless the very first is plainly headings."""
    row = top[at or 0]
    line = (
        f"Line {row.line} of {table.path.name}, {shorten(table.delimiter.join(row.cells), 60)!r},"
    )
    if at is None:
        note = f"{table.path.name} was read as having no headings."
        if not _is_comment(row.cells):
            note = f"{line} was read as a sample. If it holds headings, remove it."
    elif at:
        note = f"{line} was read as headings, and what is above it was left out."
    elif _are_known(row.cells, words) or (not _has_number(row) and any(map(_has_number, top))):
        return {}
    else:
        note = f"{line} was read as headings. If it is a sample, put headings above it."
    return {"headings": note}


def _is_comment(cells: Sequence[str]) -> bool:
    return cells[0].startswith(("# ", "##")) or cells[0] == "#"


def _settle_delimiter(table: Table, words: Collection[str]) -> None:
    """Let a line of known headings decide the delimiter, since sentences hold all of them."""
    lines = [line for line in table.head if line.strip() and not line.lower().startswith("sep=")]
    alone = False
    for place, line in enumerate(lines[:_TOP_ROWS]):
        for delimiter in (table.delimiter, *csv_rows.DELIMITERS):
            cells = csv_rows.split_line(line, delimiter)
            is_first_or_usual = place == 0 or delimiter == table.delimiter
            if len(cells) > 1 and is_first_or_usual and _are_known(cells, words):
                table.delimiter = delimiter
                return
        alone = alone or (place < _TITLE_ROWS and csv_rows.heading(line) in words)
        if alone and place >= _TITLE_ROWS:
            break
    if alone or _is_prose(lines, table.delimiter):
        table.delimiter = NO_DELIMITER


def _is_punctuation(lines: Sequence[str], delimiter: str) -> bool:
    """Return whether, in most lines that have it, the delimiter stands as in a sentence."""
    mark = re.escape(delimiter)
    separates = re.compile(rf'^"[^"]*"{mark}|{mark}(?! |\d{{3}}\b)|\d{mark} [-\d]')
    found = [bool(separates.search(line.strip())) for line in lines if delimiter in line]
    return delimiter != "\t" and 2 * sum(found) < max(len(found), 1)


def _is_prose(lines: Sequence[str], delimiter: str) -> bool:
    """Return whether lines are whole sentences: a space follows each comma, and widths differ."""
    if any(line.startswith('"') or not _is_punctuation([line], delimiter) for line in lines):
        return False
    widths = Counter(line.count(delimiter) for line in lines)
    return 2 * max(widths.values(), default=0) <= len(lines) or 2 * widths[0] > len(lines)


def _are_known(cells: Sequence[str], words: Collection[str]) -> bool:
    """Return whether cells are headings of which one is known, and not a sentence with one."""
    is_short = all(
        len(cell.split()) <= 8 and not cell.strip().endswith((".", "!")) for cell in cells
    )
    return is_short and any(csv_rows.heading(cell) in words for cell in cells)


def _usual_width(rows: Sequence[csv_rows.Row]) -> int:
    """Return the greatest width that more than a stray row has. Empty last cells narrow a row."""
    widths = Counter(len(row.cells) for row in rows if not _is_comment(row.cells))
    common = [width for width, count in widths.items() if 4 * count > widths.total()]
    return max(common or widths, default=1)


def _find_headings(
    top: Sequence[csv_rows.Row], words: Collection[str], classes: Collection[str]
) -> int | None:
    """Return the place of the headings among the top rows, or None if there are none."""

    def is_known(place: int) -> bool:
        cells = top[place].cells
        # A word such as `question` may be a label in a file that has no headings.
        others = [row for row in top if row.cells != cells]
        own = [
            cell
            for column, cell in enumerate(cells)
            if csv_rows.heading(cell) in words
            and csv_rows.heading(cell) not in classes
            and all(row.cell(column) != cell for row in others if len(row.cells) >= len(cells))
        ]
        return bool(own) and _are_known(cells, words)

    width = _usual_width(top)
    if width == 1:
        for place in range(min(len(top), _TITLE_ROWS)):
            if is_known(place):
                return place
    for place, row in enumerate(top):
        later = range(place + 1, min(place + 1 + _TITLE_ROWS, len(top)))
        # A note such as `Model,resnet` may stand above the headings.
        is_note = any(
            len(top[each].cells) >= max(width, 2) and not _has_number(top[each]) and is_known(each)
            for each in later
        )
        if len(row.cells) > 1 and is_known(place) and (len(row.cells) >= width or not is_note):
            return place
        if _is_comment(row.cells) or len(row.cells) < width or is_note:
            continue
        if _differs_from_data(row.cells, top[place + 1 :], classes):
            return place
        # The data begin here. Their headings may look like a comment, or lack a cell.
        above = top[place - 1].cells if place else []
        is_wide = len(above) == width or (len(above) > 1 and not _is_comment(above))
        is_wide = is_wide and width > 1
        return place - 1 if is_wide and _differs_from_data(above, top[place:], classes) else None
    return None


def _has_number(row: csv_rows.Row) -> bool:
    return any(_NUMBER.fullmatch(cell) for cell in row.cells)


def _differs_from_data(
    cells: Sequence[str], below: Sequence[csv_rows.Row], classes: Collection[str]
) -> bool:
    """Return whether a row, none of whose cells is a known heading, is headings all the same."""
    named = [cell for cell in cells if cell]
    # pandas numbers the columns that have no names. `0` or `0,1` could be a row of numbers.
    is_text = not any(_NUMBER.fullmatch(row.cell(cells.index(named[0]))) for row in below)
    if named == [str(number) for number in range(len(named))] and (
        len(named) > 2 or not cells[0] or (below and is_text)
    ):
        return True
    filled = [
        (cell, [row.cell(column) for row in below if row.cell(column)])
        for column, cell in enumerate(cells)
        if cell
    ]
    over_numbers = [
        not _NUMBER.fullmatch(cell)
        for cell, values in filled
        if 2 * sum(bool(_NUMBER.fullmatch(value)) for value in values) > len(values)
    ]
    if over_numbers:
        return 2 * sum(over_numbers) > len(over_numbers)
    if any(cell in values or csv_rows.heading(cell) in classes for cell, values in filled):
        return False
    if any(values and all(csv_rows.heading(v) in classes for v in values) for _, values in filled):
        return True
    is_name = all(re.fullmatch(r"[\w#-]+(?: [\w#-]+){0,2}", cell) for cell in named)
    return is_name and any(
        values and median(len(value.split()) for value in values) > 2 * len(cell.split())
        for cell, values in filled
    )


def _headings(cells: Sequence[str], below: Sequence[csv_rows.Row]) -> tuple[str, ...]:
    first = cells[0].removeprefix("# ")  # As numpy's savetxt writes it.
    # R writes no heading for its column of row names.
    has_row_names = len(below) > 1 and all(
        len(row.cells) == len(cells) + 1 and row.cells[0] == str(number)
        for number, row in enumerate(below, 1)
    )
    return ("", first, *cells[1:]) if has_row_names else (first, *cells[1:])


def _too_wide_error(table: Table, row: csv_rows.Row, width: int) -> InputError:
    return InputError(
        f"Line {row.line} of {table.path} has {len(row.cells)} cells, and the file has {width} "
        f"column(s): {shorten(table.delimiter.join(row.cells), 80)!r}.",
        f"Put quotes around a text or a number that holds {table.delimiter!r}, and give each "
        "column a heading.",
    )
