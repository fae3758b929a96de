"""Reading numbers as people and spreadsheets write them, and never guessing what 1,234 means."""

import re
import unicodedata
from functools import cached_property
from typing import Any

from triton_parity.core.datasets.rows.row_file import Row, RowFile, shorten
from triton_parity.core.errors import InputError

Number = int | float

_INTEGER = re.compile(r"[-+]?[0-9]{1,30}")
_PLAIN = re.compile(r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_PLAIN_CHARACTERS = re.compile(r"[-+0-9.eE]*")
# Either a number with three decimals, or one in the thousands.
_AMBIGUOUS = re.compile(r"[-+]?[1-9][0-9]{0,2}([.,])[0-9]{3}")
# By decimal mark. Digits are grouped in threes, or as in India.
_WRITTEN_WITH = {
    mark: re.compile(
        r"[-+]?(?=[.,]?[0-9])"
        rf"(?:[0-9]*|[1-9][0-9]{{0,2}}([{other} '])(?:[0-9]{{2,3}}\1)*[0-9]{{3}})"
        rf"(?:[{mark}][0-9]*)?(?:[eE][-+]?[0-9]+)?"
    )
    for mark, other in (".,", ",.")
}
# What Excel puts around a number to keep it as text, and signs of currency.
_DECORATION = re.compile(r"""^(?:'|=?")|"$|\s*[$€£¥₹]\s*""")
_ONES = str.maketrans("23456789", "1" * 8)
_BOOLEANS = {"true": 1, "false": 0}
_NOT_FINITE = re.compile(r"(?i)[-+]?(nan|inf|infinity)")
MISSING_HINT = "Fill in the value, or remove the row. Only an .npz file can give a model NaN."


def _bare(text: str) -> str:
    if _PLAIN.fullmatch(text):
        return text
    # Not NFKC for all of it, which would read 10² as 102.
    wide = (unicodedata.normalize("NFKC", c) if c.isspace() or c > "\uff00" else c for c in text)
    return _DECORATION.sub("", "".join(wide).replace("\u2212", "-").replace("\u2019", "'")).strip()


def _marks(text: str) -> list[str]:
    """Return the decimal marks with which a bare text is a number."""
    return [mark for mark, form in _WRITTEN_WITH.items() if form.fullmatch(text)]


def is_number(cell: Any) -> bool:
    if not isinstance(cell, str):
        return hasattr(cell, "__float__")
    return bool(_PLAIN.fullmatch(cell) or cell.lower() in _BOOLEANS or _marks(_bare(cell)))


def items_of(cell: Any) -> list[Any] | None:
    """Return the items of a cell that holds a list, also one written as `[1, 2]` or `1 2`."""
    if isinstance(cell, list):
        return cell
    if not isinstance(cell, str):
        return None
    if cell.startswith("[") and cell.endswith("]"):
        return re.split(r"\s*,\s*|\s+", re.sub(r"[\[\]]", " ", cell).strip())
    parts = cell.split()
    is_list = len(parts) > 1 and all(map(_PLAIN.fullmatch, parts)) and not is_number(cell)
    return parts if is_list else None


class NumberReader:
    """Reads the cells of one file. Its first rows show whether it has decimal points or commas."""

    def __init__(self, file: RowFile, used: list[int]) -> None:
        self._file, self._used = file, used
        # By column, the mark that an ambiguous cell was read with, and where that cell is.
        self._assumed: dict[int, tuple[str, Row]] = {}
        self._shown: dict[int, set[str]] = {}

    def plain(self, cells: list[Any]) -> list[float] | None:
        """Return the cells as floats if none needs a closer look. This is only for speed."""
        kinds = set(map(type, cells))
        if kinds == {str}:
            text = "".join(cells)
            if not _PLAIN_CHARACTERS.fullmatch(text) or (
                "." in text and self._marks_in_file != {"."}
            ):
                return None
        elif not kinds <= {int, float}:
            return None
        try:
            return list(map(float, cells))
        except (ValueError, OverflowError):
            return None

    def __call__(self, cell: Any, row: Row, column: int) -> Number:
        if not isinstance(cell, str):
            if isinstance(cell, int | float):
                return cell
            if hasattr(cell, "__float__"):  # A decimal, or one of numpy's numbers.
                return float(cell)
            raise self._not_a_number_error(cell, row, column)
        if _INTEGER.fullmatch(cell):
            return int(cell)
        is_plain = _PLAIN.fullmatch(cell) and not _AMBIGUOUS.fullmatch(cell)
        if is_plain and column not in self._assumed:
            return float(cell)
        text = cell if is_plain else _bare(cell)
        if text.lower() in _BOOLEANS:
            return _BOOLEANS[text.lower()]
        marks = _marks(text)
        if not marks:
            raise self._not_a_number_error(cell, row, column)
        if _AMBIGUOUS.fullmatch(text):
            mark = self._assume(text, row, column)
        else:
            mark = marks[0]
            if len(marks) == 1 and column in self._assumed and self._assumed[column][0] != mark:
                raise self._ambiguous_error(self._assumed[column][1], column)
        digits = re.sub(rf"[^-+0-9eE{mark}]", "", text).replace(",", ".")
        return int(digits) if _INTEGER.fullmatch(digits) else float(digits)

    def _assume(self, text: str, row: Row, column: int) -> str:
        """Return the decimal mark of a number such as 1,234, as the numbers around it have it."""
        if column not in self._assumed:
            shown = self._marks_in(column) or self._marks_in_file
            # Files with semicolons come from the countries that write 1.234 for 1234.
            if not shown and "." in text and self._file.delimiter != ";":
                shown = {"."}
            if len(shown) != 1:
                raise self._ambiguous_error(row, column)
            self._assumed[column] = (min(shown), row)
        return self._assumed[column][0]

    def _marks_in(self, column: int) -> set[str]:
        if column not in self._shown:
            cells = (row.cells[column] for row in self._file.first)
            # Only the form of a number matters, and a column has few forms.
            forms = {cell.translate(_ONES) for cell in cells if isinstance(cell, str)}
            found = (_marks(_bare(form)) for form in forms)
            self._shown[column] = {marks[0] for marks in found if len(marks) == 1}
        return self._shown[column]

    @cached_property
    def _marks_in_file(self) -> set[str]:
        return {mark for column in self._used for mark in self._marks_in(column)}

    def _ambiguous_error(self, row: Row, column: int) -> InputError:
        return InputError(
            f"{self._file.where(row, column)}: cannot tell whether the mark in "
            f"{shorten(row.text(column), 40)!r} sets off decimals or thousands.",
            "Save the numbers with a decimal point, commas between the cells, and no separator of "
            "thousands.",
        )

    def _not_a_number_error(self, cell: Any, row: Row, column: int) -> InputError:
        place, text = self._file.where(row, column), "" if cell is None else str(cell)
        if not text:
            return InputError(f"{place} is empty.", MISSING_HINT)
        hint = "Correct the cell, or choose the columns with --column."
        if _NOT_FINITE.fullmatch(text) or text.upper() in ("NA", "N/A", "#N/A", "NULL", "?", "-"):
            hint = MISSING_HINT
        elif text.endswith("%"):
            hint = "Write it as the model takes it: 12% may be 0.12 or 12."
        elif not any(is_number(each.cells[column]) for each in self._file.first):
            hint = "Encode the column as numbers, as for training, or choose others with --column."
        return InputError(f"{place}: {shorten(text, 60)!r} is not a number.", hint)
