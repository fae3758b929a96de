"""Turning the cells of a column of labels, which are names or numbers, into class indexes."""

import logging
import re
from collections.abc import Callable

from triton_parity.core.datasets import csv_rows, labels
from triton_parity.core.datasets.batches import NO_LABEL, DataSpec
from triton_parity.core.datasets.rows.row_file import Row, RowFile, shorten
from triton_parity.core.errors import InputError

log = logging.getLogger(__name__)

# A column with more different labels than this, and than the model has classes, is not classes.
_MAX_NAMES = 1000
# How people and programs write "no label", unless a class has that name.
_MISSING = re.compile(r"(?i)|-1(?:[.,]0+)?|-100|[-?]|nan|#?n/?a|<na>|null|none")
_NUMBER = re.compile(r"[-+\u2212]?[\d.,]*\d(?:[eE][-+]?\d+)?")
_BOOLEANS = {"false": 0, "true": 1, "no": 0, "yes": 1}
_GO_WITHOUT = "To go without labels, pass --label-column none."


def reader(file: RowFile, column: int | None, data_spec: DataSpec) -> Callable[[Row], int]:
    """Return a function from a row to its class index, or to NO_LABEL.

    This reads the column once. If it holds no classes, as for a regression, no row has a label.
    """
    if column is None or not data_spec.labelled:
        return lambda _: NO_LABEL
    indexes = _class_indexes(file, column, data_spec)
    return lambda row: indexes.get(row.text(column).strip(), NO_LABEL)


def _class_indexes(file: RowFile, column: int, data_spec: DataSpec) -> dict[str, int]:
    where = f"column {file.title(column)} of {file.path}"
    found = _first_rows(file, column, data_spec, data_spec.limit)
    if found and data_spec.limit and not _are_known(found, data_spec):
        # Names are then numbered in sorted order, which takes all of them.
        found = _first_rows(file, column, data_spec, None)
    if found == {}:
        return {}
    if found is None or _are_values(found, data_spec):
        log.info("The labels in %s are not classes, so accuracy is not measured.", where)
        return {}
    if stored := _by_stored_names(file, column, found, data_spec):
        return stored
    by_name = labels.match_by_name(found, data_spec.classes)
    if not by_name and all(name.lower() in _BOOLEANS for name in found):
        return {name: _BOOLEANS[name.lower()] for name in found}
    try:
        indexes = labels.match_classes(found, data_spec.classes, data_spec.class_count, where)
    except InputError as error:
        name = next(n for n in found if n not in by_name and csv_rows.whole_number(n) is None)
        place = file.where(found[name], column)
        message = f"{place}: no one class of the model is called {shorten(name, 60)!r}."
        raise InputError(message, f"{error.hint} {_GO_WITHOUT}") from None
    return indexes or {}


def _first_rows(
    file: RowFile, column: int, data_spec: DataSpec, limit: int | None
) -> dict[str, Row] | None:
    """Return the place at which each label first stands, or None if they cannot be classes."""
    most = _MAX_NAMES + (data_spec.class_count or 0)
    found: dict[str, Row] = {}
    for row in file.rows(limit):
        if isinstance(row.cells[column], list | dict) or len(found) > most:
            return None
        if (name := row.text(column).strip()) not in found:
            found[name] = Row(row.number, (), row.shard)
    named = labels.match_by_name(filter(None, found), data_spec.classes)
    if found.keys() == {"-1", "1"} and not named:
        log.warning("In %s, -1 means no label. If it is a class, write it as 0.", file.path)
    return {
        name: row for name, row in found.items() if name in named or not _MISSING.fullmatch(name)
    }


def _are_known(names: dict[str, Row], data_spec: DataSpec) -> bool:
    named = labels.match_by_name(names, data_spec.classes)
    return all(name in named or _NUMBER.fullmatch(name) for name in names)


def _are_values(names: dict[str, Row], data_spec: DataSpec) -> bool:
    """Return whether the labels are a regression's targets, or lists such as a tagger's."""
    if all(name.startswith("[") and name.endswith("]") for name in names):
        return not labels.match_by_name(names, data_spec.classes)
    if not all(map(_NUMBER.fullmatch, names)):
        return False
    if len(labels.match_by_name(names, data_spec.classes)) == len(names):
        return False
    numbers = {csv_rows.whole_number(name) for name in names}
    return None in numbers or (data_spec.class_count == 1 and not numbers <= {0, 1})


def _by_stored_names(
    file: RowFile, column: int, found: dict[str, Row], data_spec: DataSpec
) -> dict[str, int]:
    """Match class numbers through the names that the file has for them, if all of those match."""
    names = (file.class_names or {}).get(file.headings[column], [])
    matched = labels.match_by_name(names, data_spec.classes)
    indexes = {str(number): matched[name] for number, name in enumerate(names) if name in matched}
    return indexes if len(indexes) == len(names) and found.keys() <= indexes.keys() else {}
