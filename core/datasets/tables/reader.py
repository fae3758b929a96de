"""Reading a table of numbers, with one sample in each row."""

import logging
import math
import re
from collections import deque
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np

from triton_parity.core.datasets.batches import Batch, Dataset, DataSpec, chunk_rows
from triton_parity.core.datasets.rows import columns, label_cells
from triton_parity.core.datasets.rows.formats import open_rows
from triton_parity.core.datasets.rows.row_file import Row, RowFile, shorten
from triton_parity.core.datasets.tables import column_option, matching, numbers, remembered
from triton_parity.core.datasets.tables.matching import Match
from triton_parity.core.datasets.tables.numbers import NumberReader
from triton_parity.core.datasets.tables.remembered import Headings
from triton_parity.core.datasets.to_inputs import InputConverter
from triton_parity.core.errors import InputError, listing
from triton_parity.core.signature import Array, TensorSpec

log = logging.getLogger(__name__)

# About what a cell takes as a Python string or number.
_CELL_BYTES = 100
_CELLS_IN_NAME = 16
_ID = re.compile(r"[\W_](?i:id)$|[a-z]I[Dd]$")
_TOTAL = re.compile(r"(?i)(grand )?(totals?|sum|average):?")


def open_file(path: Path, data_spec: DataSpec) -> RowFile:
    traced = remembered.load(data_spec.processor)
    usual = [
        *(spec.name for spec in data_spec.signature.inputs),
        *column_option.headings_in(data_spec.columns),
        *(heading for each in traced.inputs.values() for heading in each),
    ]
    # A row of data could hold a heading that is a number.
    words = [word for word in usual if not numbers.is_number(word)]
    return open_rows(path, data_spec, words, comments=True)


def open_table(file: RowFile, data_spec: DataSpec) -> Dataset:
    specs = data_spec.signature.inputs
    match = matching.match(file, data_spec, remembered.load(data_spec.processor))
    label_of = label_cells.reader(file, match.label, data_spec)
    used = match.used
    values = sum(math.prod(high for _, high in spec.ranges) for spec in specs)
    step = chunk_rows(_CELL_BYTES * (values + len(file.headings)))
    number = NumberReader(file, used)
    warned: set[str] = set()

    def read() -> Iterator[Batch]:
        to_model_inputs = InputConverter(data_spec, file.path)

        def sample(row: Row) -> tuple[Row, list[Array]]:
            arrays = [_array(file, row, match.feeds[spec.name], spec, number) for spec in specs]
            for spec, array in zip(specs, arrays, strict=True):
                if spec.name not in warned and (problem := _beyond_traced_range(array, spec)):
                    log.warning("%s %s", file.where(row), problem)
                    warned.add(spec.name)
            return row, arrays

        samples = map(sample, file.rows(data_spec.limit))
        for _, alike in groupby(samples, key=lambda each: [array.shape for array in each[1]]):
            while chunk := list(islice(alike, step)):
                rows, arrays = zip(*chunk, strict=True)
                stacked = map(np.stack, zip(*arrays, strict=True))
                yield Batch(
                    to_model_inputs(dict(zip(match.feeds, stacked, strict=True))),
                    tuple(_name(file, row, used) for row in rows),
                    np.array([label_of(row) for row in rows]),
                )

    size = _count_rows(file, data_spec.limit)
    return Dataset(
        str(file.path), size, read, notes=_notes(file, match), headings=_headings(file, match)
    )


def _array(
    file: RowFile, row: Row, feed: Sequence[int], spec: TensorSpec, number: NumberReader
) -> Array:
    """Return one row's value for an input."""
    if spec.dtype == "BYTES":
        texts = np.array([row.text(column).encode(errors="replace") for column in feed], object)
        return _shaped(file, row, texts, spec)
    low, high = _range_of(spec.numpy_type)
    if spec.is_float and (plain := number.plain([row.cells[column] for column in feed])):
        array = np.array(plain)
        if np.abs(array).max() <= high:  # Not so for NaN.
            return _shaped(file, row, array.astype(spec.numpy_type), spec)
    values: list[numbers.Number] = []
    sources: list[int] = []

    def add(cell: Any, column: int) -> None:
        items = numbers.items_of(cell)
        if items is None:
            values.append(number(cell, row, column))
            sources.append(column)
        for item in items or ():
            add(item, column)

    for column in feed:
        add(row.cells[column], column)
    is_float = spec.is_float
    for value, column in zip(values, sources, strict=True):
        if not low <= value <= high or not (is_float or value % 1 == 0):
            raise _misfit_error(file.where(row, column), value, spec)
    array = np.array(values if is_float else [int(each) for each in values], spec.numpy_type)
    nested = row.cells[feed[0]]
    if spec.shape.count(-1) > 1 and isinstance(nested, list):
        sizes = []
        while isinstance(nested, list) and nested:
            sizes.append(len(nested))
            nested = nested[0]
        array = array.reshape(sizes) if math.prod(sizes) == array.size else array
    return _shaped(file, row, array, spec)


def _beyond_traced_range(array: Array, spec: TensorSpec) -> str:
    """An id that an embedding lacks makes the model fail, with an error that names no row."""
    if spec.values is None or "INT" not in spec.dtype:
        return ""
    low, high = spec.values
    beyond = array[(array < low) | (array > high)]
    if not beyond.size:
        return ""
    return f"has {beyond[0]} for the input '{spec.name}', which was traced with {low}..{high}."


@cache
def _range_of(dtype: np.dtype[Any]) -> tuple[numbers.Number, numbers.Number]:
    if dtype.kind == "f":
        return float(np.finfo(dtype).min), float(np.finfo(dtype).max)
    return (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def _misfit_error(place: str, value: numbers.Number, spec: TensorSpec) -> InputError:
    if isinstance(value, float) and not math.isfinite(value):
        return InputError(f"{place}: {value} is not a finite number.", numbers.MISSING_HINT)
    low, high = _range_of(spec.numpy_type)
    takes = f"numbers up to {high:g}" if spec.is_float else f"whole numbers in {low}..{high}"
    return InputError(
        f"{place}: {shorten(str(value), 40)} does not fit the input {spec}, which takes {takes}.",
        "Correct the cell, or check that this column is meant for that input.",
    )


def _shaped(file: RowFile, row: Row, array: Array, spec: TensorSpec) -> Array:
    if spec.shape.count(-1) <= 1:
        fixed = abs(math.prod(spec.shape))
        if array.size == fixed or (-1 in spec.shape and fixed and array.size % fixed == 0):
            array = array.reshape(spec.shape)
    if array.shape != spec.shape and not (array.size and spec.admits(array.shape)):
        raise InputError(
            f"{file.where(row)} has {array.size:,} values for the input {spec}.",
            "Correct the row, or convert the model with another --input-shape.",
        )
    return array


def _name(file: RowFile, row: Row, used: Sequence[int]) -> str:
    cells = []
    for column in used[:_CELLS_IN_NAME]:
        cell = row.cells[column]
        text = _brief(cell) if isinstance(cell, float | list) else row.text(column)
        cells.append(f"{file.headings[column]}={text}" if file.has_headings else text)
    more = ", …" if len(used) > _CELLS_IN_NAME else ""
    return f"{file.name(row)} {shorten(', '.join(cells) + more)}"


def _brief(cell: Any) -> str:
    if isinstance(cell, list):
        return f"[{', '.join(map(_brief, cell[:4]))}{', …' if len(cell) > 4 else ''}]"
    return f"{cell:.7g}" if isinstance(cell, float) else str(cell)


def _notes(file: RowFile, match: Match) -> dict[str, str]:
    taken = {*match.used, match.label}
    every = range(len(file.headings))
    unused = [n for n in every if n not in taken and not columns.is_row_number(file, n)]
    notes = dict(file.notes)
    for name in match.in_order if file.has_headings else ():
        if len(feed := match.feeds[name]) > 1:
            order = listing(map(file.title, feed))
            notes["order"] = f"The input '{name}' takes the columns in the file's order: {order}."
        if ids := [column for column in feed if _ID.search(file.headings[column])]:
            notes["ids"] = (
                f"{columns.titles(file, ids)} fed the input '{name}', though headed as an id. "
                "If it is no feature, the file lacks one."
            )
    if unused:
        notes["unused"] = f"These columns feed no input: {columns.titles(file, unused)}."
    return notes


def _count_rows(file: RowFile, limit: int | None) -> int:
    ((count, last),) = deque(enumerate(file.rows(limit), 1), maxlen=1)
    if file.delimiter and count > 1 and _TOTAL.fullmatch(last.text(0)):
        message = f"{file.where(last)} begins with {last.text(0)!r}, so it is no sample."
        raise InputError(message, "Remove the row of totals.")
    return count


def _headings(file: RowFile, match: Match) -> Headings | None:
    """Return the match by headings, if those tell the columns apart."""
    used = [file.headings[column] for column in match.used]
    if not file.has_headings or "" in used or len(set(used)) < len(used):
        return None
    inputs = {
        name: [file.headings[column] for column in feed] for name, feed in match.feeds.items()
    }
    return Headings(inputs, None if match.label is None else file.headings[match.label])
