"""Finding the columns of a file of rows, by their headings or by an option."""

import re
from collections.abc import Collection, Iterable

from triton_parity.core.datasets import csv_rows, labels
from triton_parity.core.datasets.batches import DataSpec
from triton_parity.core.datasets.rows.row_file import RowFile
from triton_parity.core.errors import InputError, listing

NO_COLUMN = "none"
LABEL_HEADINGS = (
    "label", "class", "target", "category", "classname", "labelname", "classid", "labelid",
    "classindex", "labels", "y",
)  # fmt: skip
# These head the labels of texts, but may head a feature in a table.
TEXT_LABEL_HEADINGS = ("gold_label", "sentiment", "polarity", "intent", "emotion", "topic")
_NO_CLASS_NAME = re.compile(r"(?i)[-+\d.,e]+|true|false|yes|no")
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
    return _against_class_names(file, data_spec, found[0], used)


def _against_class_names(
    file: RowFile, data_spec: DataSpec, column: int, used: Collection[int]
) -> int:
    """Settle between a column that is headed as labels, and one that has the model's classes."""
    names = values(file, column)
    if any(map(_NO_CLASS_NAME.fullmatch, names)) or labels.match_by_name(names, data_spec.classes):
        return column
    rivals = [each for each in others(file, used) if holds_classes(file, each, data_spec)]
    for each in headed(file, (*LABEL_HEADINGS, *TEXT_LABEL_HEADINGS)):
        if each in rivals:
            return each
    if rivals and names and data_spec.labelled:
        raise InputError(
            f"In {file.path}, column {file.title(column)} is headed as labels, but the model's "
            f"class names are in {titles(file, rivals)}.",
            "Pass --label-column with the right one, or with none.",
        )
    return column


def values(file: RowFile, column: int) -> set[str]:
    """Return what a column holds in the first rows."""
    return {row.text(column).strip() for row in file.first} - {""}


def holds_classes(file: RowFile, column: int, data_spec: DataSpec) -> bool:
    """Return whether a column holds only the model's class names."""
    names = values(file, column)
    return bool(names) and len(labels.match_by_name(names, data_spec.classes)) == len(names)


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
