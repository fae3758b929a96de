"""Finding which columns of a table feed each input of a model, and which has the labels."""

import logging
import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from triton_parity.core.datasets import csv_rows
from triton_parity.core.datasets.batches import DataSpec
from triton_parity.core.datasets.rows import columns
from triton_parity.core.datasets.rows.row_file import RowFile
from triton_parity.core.datasets.tables import column_option, numbers
from triton_parity.core.datasets.tables.remembered import Headings
from triton_parity.core.errors import InputError, listing
from triton_parity.core.signature import TensorSpec

log = logging.getLogger(__name__)

Feeds = dict[str, list[int]]


@dataclass(frozen=True)
class Match:
    """The columns that feed each input, in order, and the column of the labels."""

    feeds: Feeds
    label: int | None
    in_order: tuple[str, ...] = ()  # The inputs that got their columns by place alone.

    @property
    def used(self) -> list[int]:
        return list(dict.fromkeys(column for each in self.feeds.values() for column in each))


def match(file: RowFile, data_spec: DataSpec, traced: Headings) -> Match:
    """Match by --column, else by the headings that were traced, by name, or as the rest."""
    specs = data_spec.signature.inputs
    feeds, given = column_option.parse(file, data_spec.columns, [spec.name for spec in specs])
    label = None
    if data_spec.label_column is not None:
        label = columns.label_column(file, data_spec)
    pool = given or [column for column in range(len(file.headings)) if column != label]
    for spec in specs:
        if spec.name not in feeds:
            found = [] if given else _as_traced(file, spec, traced)
            if found := found or _by_name(file, spec, pool, is_alone=len(specs) == 1):
                feeds[spec.name] = found
    used = Match(feeds, None).used
    if data_spec.label_column is None:
        label = _label_column(file, data_spec, traced, [*used, *given])
    unfed = [spec for spec in specs if spec.name not in feeds]
    if unfed:
        if given:
            feeds |= _in_turn(file, unfed, [column for column in given if column not in used])
        else:
            rest, label = _the_rest(file, data_spec, unfed, used, label)
            feeds |= _in_turn(file, unfed, rest)
            if traced.inputs and file.has_headings:
                message = "%s has none of the headings that were traced, so its order is trusted."
                log.warning(message, file.path)
    for spec in specs:
        if not _fits(file, feeds[spec.name], [spec]):
            raise _count_error(file, feeds[spec.name], [spec], "Correct --column.")
    in_order = () if given else tuple(spec.name for spec in unfed)
    return Match({spec.name: feeds[spec.name] for spec in specs}, label, in_order)


def _size(spec: TensorSpec) -> int | None:
    return None if -1 in spec.shape else math.prod(spec.shape)


def _count(cell: Any) -> int:
    items = numbers.items_of(cell)
    return 1 if items is None else sum(map(_count, items))


def width(file: RowFile, chosen: Sequence[int]) -> int:
    """Return how many values these columns have in the first row."""
    return sum(_count(file.first[0].cells[column]) for column in chosen)


def _fits(file: RowFile, chosen: Sequence[int], specs: Sequence[TensorSpec]) -> bool:
    sizes = [_size(spec) for spec in specs]
    if None in sizes or any(spec.dtype == "BYTES" for spec in specs):
        return bool(chosen)
    return width(file, chosen) == sum(size or 0 for size in sizes)


def holds_numbers(file: RowFile, column: int) -> bool:
    cells = (row.cells[column] for row in file.first)
    return any(
        numbers.is_number((numbers.items_of(cell) or [cell])[0]) or isinstance(cell, list)
        for cell in cells
    )


def _as_traced(file: RowFile, spec: TensorSpec, traced: Headings) -> list[int]:
    headings = traced.inputs.get(spec.name, []) if file.has_headings else []
    if len(headings) > 1 and _size(spec) not in (None, len(headings)):
        return []  # They are an earlier version's, or some of them head lists.
    places = {heading: column for column, heading in enumerate(file.headings)}
    is_unique = len(places) == len(file.headings)
    found = [
        [places[heading]] if is_unique and heading in places else columns.matching(file, heading)
        for heading in headings
    ]
    if not any(found):
        return []
    if missing := [repr(h) for h, each in zip(headings, found, strict=True) if not each]:
        raise InputError(
            f"{file.path} lacks {listing(missing)}, which fed the input '{spec.name}' when the "
            f"model was traced. {columns.describe(file)}",
            "Add or rename the column, or name all of the input's columns with --column.",
        )
    if repeated := next((each for each in found if len(each) > 1), None):
        raise columns.repeated_error(file, repeated, "--column")
    return [column for (column,) in found]


def _by_name(file: RowFile, spec: TensorSpec, pool: Sequence[int], *, is_alone: bool) -> list[int]:
    """Return the column that is headed as the input is named, or those such as NAME_0, NAME_1."""
    if not file.has_headings:
        return []
    allowed = set(pool)
    whole = [column for column in columns.matching(file, spec.name) if column in allowed]
    if len(whole) > 1:
        raise columns.repeated_error(file, whole, "--column")
    is_list = bool(whole) and numbers.items_of(file.first[0].cells[whole[0]]) is not None
    if whole and (is_list or _size(spec) == 1 or spec.dtype == "BYTES"):
        return whole
    form = re.compile(rf"(?i){re.escape(spec.name)}(?:[ _.:\[-]*(\d{{1,9}})\]?|[_.:]+.+)")
    found = {column: part for column in pool if (part := form.fullmatch(file.headings[column]))}
    parts = list(found)
    if all(part[1] for part in found.values()):
        parts.sort(key=lambda column: int(found[column][1]))
    if _size(spec) is None:
        # Alone, an input of any size takes every column, also those beside `x` or `x_1`.
        return [] if is_alone else parts or whole
    return parts if _fits(file, parts, [spec]) else []


def _label_column(
    file: RowFile, data_spec: DataSpec, traced: Headings, used: Collection[int]
) -> int | None:
    """Find the labels by their heading, or else as the one column of the model's class names."""
    found = columns.matching(file, traced.label) if traced.label and file.has_headings else []
    if found and found[0] not in used:
        return found[0]
    if (headed := columns.label_column(file, data_spec, used)) is not None:
        return headed
    for column in columns.others(file, used) if data_spec.classes else ():
        if not holds_numbers(file, column) and columns.holds_classes(file, column, data_spec):
            return column
    return None


def _the_rest(
    file: RowFile,
    data_spec: DataSpec,
    unfed: Sequence[TensorSpec],
    used: Sequence[int],
    label: int | None,
) -> tuple[list[int], int | None]:
    """Return the unused columns for the one input that has none yet, and the labels' column."""
    if len(unfed) > 1 and file.has_headings:
        raise InputError(
            f"No column of {file.path} is named for the inputs "
            f"{listing(repr(spec.name) for spec in unfed)}. {columns.describe(file)}",
            f"Name each input's columns, as in: --column {unfed[0].name}=HEADING,HEADING",
        )
    taken = {*used, label}
    unused = [n for n in range(len(file.headings)) if n not in taken]
    rest = [column for column in unused if not columns.is_row_number(file, column)]
    numeric = [column for column in rest if holds_numbers(file, column)]
    if _fits(file, numeric, unfed):
        return numeric, label
    # Reading these names the first cell that is not a number.
    if _fits(file, rest, unfed):
        return rest, label
    is_guess = label is not None and data_spec.label_column is None
    # Beside `x`, `y` is a coordinate. Any other column that is one too few is missing.
    if is_guess and label is not None and columns.headed(file, ["x"]):
        both = sorted([*numeric, label])
        if csv_rows.heading(file.headings[label]) == "y" and _fits(file, both, unfed):
            return both, None
    extra = width(file, numeric) - sum(_size(spec) or 0 for spec in unfed)
    word = "HEADING" if file.has_headings else "NUMBER"
    hints = []
    if extra == 1 and label is None:
        hints.append(f"If one of them holds the labels, pass --label-column {word}.")
    if extra > 0:
        hints.append(f"To choose the model's columns, in its order: --column {word},{word}")
    elif extra == -1 and is_guess:
        hints.append("If the model takes the column of labels too, pass --label-column none.")
    raise _count_error(file, numeric, unfed, " ".join(hints) or "Add the missing columns.")


def _in_turn(file: RowFile, specs: Sequence[TensorSpec], pool: Sequence[int]) -> Feeds:
    """Give each input as many of the columns as it takes, in order."""
    if not _fits(file, pool, specs):
        raise _count_error(file, pool, specs, "Correct --column.")
    feeds, left = {}, list(pool)
    for spec in specs[:-1]:
        count = 1
        while count < len(left) and width(file, left[:count]) < (_size(spec) or 1):
            count += 1
        feeds[spec.name], left = left[:count], left[count:]
    return feeds | {specs[-1].name: left}


def _count_error(
    file: RowFile, chosen: Sequence[int], specs: Sequence[TensorSpec], hint: str
) -> InputError:
    sizes = [_size(spec) for spec in specs]
    wanted = "numbers" if None in sizes else f"{sum(size or 0 for size in sizes):,} number(s)"
    found = f"{width(file, chosen):,}, in the columns {columns.titles(file, chosen)}"
    taken = set(chosen)
    others = [column for column in range(len(file.headings)) if column not in taken]
    return InputError(
        f"The model takes {wanted} for {listing(specs)}, and {file.path} gives "
        f"{found if chosen else 'none'}."
        + (f" Not counted: {columns.titles(file, others)}." if others else ""),
        hint,
    )
