"""Finding the columns of a file of rows, by their headings or by an option."""

import re
from collections.abc import Collection, Iterable

from triton_parity.core.datasets import csv_rows
from triton_parity.core.datasets.batches import DataSpec
from triton_parity.core.datasets.rows.row_file import RowFile
from triton_parity.core.errors import InputError, listing

NO_COLUMN = "none"
LABEL_HEADINGS = (
    "label", "class", "target", "category", "classname", "labelname", "classid", "labelid",
    "classindex", "labels", "y",
)  # fmt: skip
# What pandas, R and databases call a column that only numbers the rows.
_ROW_NUMBERS = re.compile(
    r"|unnamed\d+|indexlevel\d+|level0|index|idx|id|uu?id|guid|row(id|names?|number)?"
)
_MOST_LISTED = 30


def describe(file: RowFile) -> str:
    """Return a sentence that lists the columns."""
    if not file.has_headings:
        return f"It has no headings, and {len(file.headings)} column(s), which are numbered from 1."
    return f"Its columns are {titles(file, range(len(file.headings)))}."


def titles(file: RowFile, columns: Iterable[int]) -> str:
    return listing(map(file.title, columns), _MOST_LISTED)


def ambiguous(file: RowFile, what: str, option: str) -> InputError:
    message = f"Cannot tell which column of {file.path} holds {what}. {describe(file)}"
    return InputError(message, f"Pass {option} {'HEADING' if file.has_headings else 'NUMBER'}.")


def matching(file: RowFile, heading: str) -> list[int]:
    """Return the columns with this heading, or else with it apart from case and punctuation."""
    if heading in file.headings:
        return [column for column, each in enumerate(file.headings) if each == heading]
    return headed(file, [heading])


def headed(file: RowFile, words: Iterable[str]) -> list[int]:
    """Return the columns that have one of these headings, in the order of `words`."""
    if not file.has_headings:
        return []
    places: dict[str, list[int]] = {}
    for column, heading in enumerate(file.headings):
        places.setdefault(csv_rows.heading(heading), []).append(column)
    keys = dict.fromkeys(filter(None, map(csv_rows.heading, words)))
    return [column for key in keys for column in places.get(key, ())]


def find(file: RowFile, heading: str, option: str = "--column") -> int:
    """Return the column that an option names: by its heading, or by its number from 1."""
    found = matching(file, heading)
    if len(found) > 1:
        raise repeated_error(file, found, option)
    if found:
        return found[0]
    if re.fullmatch("[0-9]{1,9}", heading) and 1 <= int(heading) <= len(file.headings):
        return int(heading) - 1
    message = f"{file.path} has no column {heading!r}. {describe(file)}"
    raise InputError(message, f"Give {option} one of those.")


def repeated_error(file: RowFile, found: Collection[int], option: str) -> InputError:
    numbers = listing(column + 1 for column in found)
    message = f"In {file.path}, the columns {numbers} have the same heading: {titles(file, found)}."
    return InputError(message, f"Rename one, or give {option} the column's number.")


def label_column(file: RowFile, data_spec: DataSpec, used: Collection[int] = ()) -> int | None:
    """Return the column that --label-column names, or else an unused one that is headed as such."""
    given = data_spec.label_column
    if given is not None:
        return None if given.lower() == NO_COLUMN else find(file, given, "--label-column")
    found = [column for column in headed(file, LABEL_HEADINGS) if column not in used]
    if not found:
        return None
    same = [column for column in matching(file, file.headings[found[0]]) if column not in used]
    if len(same) > 1:
        raise repeated_error(file, same, "--label-column")
    return found[0]


def is_row_number(file: RowFile, column: int) -> bool:
    """Return whether a column is headed as an index or an id, or has an empty heading."""
    heading = file.headings[column]
    return file.has_headings and bool(_ROW_NUMBERS.fullmatch(csv_rows.heading(heading)))


def others(file: RowFile, used: Collection[int | None]) -> list[int]:
    """Return the columns that are not used, empty or row numbers."""
    return [
        column
        for column in range(len(file.headings))
        if column not in used
        and not is_row_number(file, column)
        and any(row.text(column) for row in file.first)
    ]
