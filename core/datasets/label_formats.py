"""Parsing class names from lines, a table, JSON or a Python literal."""

import ast
import json
import numbers
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from triton_parity.core import files
from triton_parity.core.datasets import csv_rows
from triton_parity.core.datasets.csv_rows import Row, Table
from triton_parity.core.errors import InputError, listing

MAX_BYTES = 16 * files.MIB
MAX_TABLE_ROWS = 500_000
# Python's parser takes a few hundred times the size of its input.
MAX_PYTHON_CHARACTERS = 2 * files.MIB
_WHAT = "label file"
_INDEX_HEADINGS = {"index", "idx", "id", "classid", "classindex", "labelid", "no", "number"}
_NAME_HEADINGS = (
    "name", "classname", "labelname", "displayname", "classnames", "names", "label", "class",
    "category", "labels", "classes",
)  # fmt: skip
_HEADINGS = {*_INDEX_HEADINGS, *_NAME_HEADINGS}
# A table's headings may follow a title, within this many rows of the top.
_HEADING_ROWS = 10

_CODE_FENCE = re.compile(r"^```\w*$", re.MULTILINE)
# `classes = `, `CLASSES: list[str] = ` or `names: `, before a bracket.
_ASSIGNMENT = re.compile(r"[^\W\d][\w.]*[ \t]*(?::[^=\n]{1,80}=|=|:)\s*(?=[\w.]*[\[({])")
# `np.array([...], dtype=...)`, `dict_keys([...])` and the like.
_CALL = re.compile(r"[\w.]+\(\s*([\[({].*[\])}])\s*(?:,\s*dtype=[^\n]*)?\)", re.DOTALL)
_QUOTED = re.compile(
    r"""[ub]?(?:'((?:[^'\\\n]|\\.)+)'|"((?:[^"\\\n]|\\.)+)")"""
    r"|\u2018([^\u2019\n]+)\u2019|\u201c([^\u201d\n]+)\u201d"
)
_NUMBER_FIRST = re.compile(
    r"""[\[(#]?(?P<number>[0-9]{1,9})
    (?: \s*[:,;=|)\]]\s* | \.\s+ | \s+(?:[-\u2013\u2014]|->|=>)\s+ | \s+ )
    (?P<name>\S.*)""",
    re.VERBOSE,
)
# `1.cat`. Padded numbers are left out: `001.Albatross` is how some data sets name a class.
_NUMBER_AND_DOT = re.compile(r"(?P<number>0|[1-9][0-9]{0,8})[.\u3001](?P<name>[^\W\d].*)")
_NUMBER_LAST = re.compile(r"(?P<name>.+?)[:,;=\t] *(?P<number>[0-9]{1,9}),?")


def read_file(path: Path) -> list[str]:
    """Return the names in a label file, by class index."""
    if path.suffix.lower() in (".csv", ".tsv"):
        table = Table(path, _WHAT, MAX_BYTES, is_row=lambda parts: len(parts) > 1)
        literal = _literal_in(table.text)
        return _from_table(table) if literal is None else _from_literal(literal, path)
    text = _CODE_FENCE.sub("", files.read_text(path, _WHAT, MAX_BYTES))
    literal = _literal_in(text)
    if literal or path.suffix.lower() == ".json":
        return _from_literal(literal or text, path)
    return _from_lines(text, path)


def from_object(parsed: Any, where: object) -> list[str]:
    """Return the names in a list, or in a map between indexes and names, by class index."""
    for key in ("id2label", "labels", "classes", "names"):
        if isinstance(parsed, Mapping) and isinstance(parsed.get(key), Mapping | list | tuple):
            parsed = parsed[key]
    if isinstance(parsed, set | frozenset):
        hint = 'Write them as a list, in the order of the model\'s outputs: ["cat", "dog"].'
        raise InputError(f"In {where}, the names are a set, which has no order.", hint)
    if isinstance(parsed, list | tuple):
        if parsed and all(_is_index_and_name(item) for item in parsed):
            return _by_index(parsed, where)
        return [_name(item, where) for item in parsed]
    if not isinstance(parsed, Mapping):
        raise _wrong_structure_error(where)
    if all(_is_integer(value) for value in parsed.values()):
        return _by_index([(int(index), str(name)) for name, index in parsed.items()], where)
    pairs = []
    for key, value in parsed.items():
        index = csv_rows.whole_number(str(key))
        if index is None:
            raise _wrong_structure_error(where)
        pairs.append((index, _name(value, where)))
    return _by_index(pairs, where)


def _is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _is_index_and_name(item: Any) -> bool:
    is_pair = isinstance(item, list | tuple) and len(item) == 2
    return is_pair and _is_integer(item[0]) and isinstance(item[1], str)


def _name(value: Any, where: object) -> str:
    # ImageNet's usual map holds [synset, name].
    if isinstance(value, list | tuple) and 1 <= len(value) <= 2 and isinstance(value[-1], str):
        value = value[-1]
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if not (isinstance(value, str) or _is_integer(value)):
        raise _wrong_structure_error(where)
    return str(value)


def _wrong_structure_error(where: object) -> InputError:
    return InputError(
        f"In {where}, there is neither a list of names nor a map between indexes and names.",
        'Write ["cat", "dog"], {"0": "cat", "1": "dog"} or {"cat": 0, "dog": 1}.',
    )


def _by_index(pairs: Sequence[tuple[int, str]], where: object) -> list[str]:
    """Order names by their numbers, which must be 0, 1, 2 and so on."""
    indexes = sorted(index for index, _ in pairs)
    count = len(pairs)
    if indexes == list(range(count)):
        return [name for _, name in sorted(pairs, key=lambda pair: pair[0])]
    if indexes == list(range(1, count + 1)):
        # Either every number is one too high, or class 0 (often the background) was left out.
        raise InputError(
            f"In {where}, the classes are numbered from 1 to {count}, and a model counts its "
            "outputs from 0: there is no 0.",
            "Number them from 0, or add class 0 if the model has one. If the numbers are part of "
            "the names, write the names as a JSON list.",
        )
    missing = sorted(set(range(count)) - set(indexes))
    raise InputError(
        f"In {where}, the {count} classes are not numbered 0 to {count - 1}: "
        f"there is no {listing(missing)}.",
        "Give each class its place in the model's output, counting from 0. If the numbers are "
        "part of the names, write the names as a JSON list.",
    )


def _literal_in(text: str) -> str | None:
    """Return the JSON or Python list, tuple or dict that the text holds, or None."""
    text = re.sub(r"\A(?:\s*#[^\n]*\n)+", "", text).strip().removesuffix(";")
    if in_yaml := re.search(r"^names: *(\[[^\[\]]*\])$", text, re.MULTILINE):
        return in_yaml[1]
    if assignment := _ASSIGNMENT.match(text):
        text = text[assignment.end() :]
    if call := _CALL.fullmatch(text):
        text = call[1]
    if re.match(r"""\{|[\[(]\s*(?:[\[({#\u2018\u201c]|[ub]?["'])""", text):
        return text
    # `[cat, dog]`, but not a list of lines that begins with `[PAD]` and ends with `[MASK]`.
    return text if re.fullmatch(r"\[[^\[\]]*\]|\([^()]*\)", text) else None


def _from_literal(text: str, path: Path) -> list[str]:
    try:
        return from_object(json.loads(text), path)
    except (ValueError, RecursionError) as error:
        problem = f"The {_WHAT} {path} is not valid JSON, nor a Python list or dict: {error}."
    hint = "Correct it, or write one name on each line."
    if len(text) > MAX_PYTHON_CHARACTERS:
        raise InputError(problem, hint)
    is_sequence = (text[:1], text[-1:]) in (("[", "]"), ("(", ")"))
    inner = text[1:-1] if is_sequence else None
    # numpy prints no commas, and Python would join such names into one.
    if inner is not None and _QUOTED.search(inner) and not _QUOTED.sub("", inner).strip():
        return _quoted_names(inner)
    try:
        return from_object(ast.literal_eval(text), path)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if inner is None:
            raise InputError(problem, hint) from None
    if _is_all_quoted(inner):
        return _quoted_names(inner)
    if re.search(r"""["'\u2018\u201c\[\]{}#]""", inner):
        raise InputError(problem, hint)
    return [name.strip() for name in re.split(r"[,\n]", inner) if name.strip()]


def _is_all_quoted(text: str) -> bool:
    """Return whether the text is quoted names, with nothing but separators between them."""
    return bool(_QUOTED.search(text)) and not _QUOTED.sub("", text).strip(",; \t\n")


def _quoted_names(text: str) -> list[str]:
    names = ("".join(groups) for groups in _QUOTED.findall(text))
    return [re.sub(r"""\\(['"\\])""", r"\1", name) for name in names]


def _from_lines(text: str, path: Path) -> list[str]:
    lines = [line.strip() for line in text.split("\n")]
    lines = [line for line in lines if line and not line.startswith("# ")]
    if len(lines) > 1 and re.fullmatch(r"(?i)(names|labels|classes|class_names):", lines[0]):
        del lines[0]  # The key of a YAML list or map.
    if _is_all_quoted("\n".join(lines)):
        return _quoted_names("\n".join(lines))
    if len(lines) == 1:
        lines = [name.strip() for name in re.split(r"[,;\t]", lines[0]) if name.strip()]
    return _without_markers(lines, path)


def _without_markers(lines: list[str], path: Path) -> list[str]:
    """Remove the bullet or the class number that every line has, if they all have one."""
    if all(re.match(r"[-*\u2022]\s+\S", line) for line in lines):
        return [_unquoted(line[1:].strip()) for line in lines]
    for pattern in (_NUMBER_FIRST, _NUMBER_AND_DOT, _NUMBER_LAST):
        if not all(pattern.fullmatch(line) for line in lines):
            continue
        matches = filter(None, map(pattern.fullmatch, lines))
        pairs = [(int(match["number"]), _unquoted(match["name"].strip())) for match in matches]
        if _is_numbering(pairs, lines):
            return _by_index(pairs, path)
    return lines


def _unquoted(name: str) -> str:
    return _quoted_names(name)[0] if _QUOTED.fullmatch(name.removesuffix(",")) else name


def _is_numbering(pairs: Sequence[tuple[int, str]], lines: Sequence[str]) -> bool:
    """Return whether the numbers count the classes, and are not part of names such as `2 stars`."""
    if len({name.removesuffix("s") for _, name in pairs}) == 1:
        return False
    indexes = [index for index, _ in pairs]
    if all(re.match(r"[0-9]+(\t|[:)]\s|\. )\s*[^\W\d]", line) for line in lines):
        return True  # In `7: cat` the number is never part of the name.
    if len(set(indexes)) < len(indexes) and indexes != sorted(indexes):
        return False  # `1 cent`, `2 cent`, `1 euro`.
    # Numbering begins at 0 or 1, and has few gaps. `0 to 5`, `5 to 10` and `1:1`, `4:3` have many.
    return min(indexes) <= 1 and max(indexes) <= 1.5 * len(indexes)


def _from_table(table: Table) -> list[str]:
    rows = list(islice(table, MAX_TABLE_ROWS + 1))
    if len(rows) > MAX_TABLE_ROWS:
        message = f"The {_WHAT} {table.path} has more than {MAX_TABLE_ROWS:,} rows."
        raise InputError(message, "Check that this is the file that you meant.")
    if len(rows) <= 1:
        return _from_one_row(table, rows[0]) if rows else []
    headings, rows = _split_headings(rows)
    columns = sorted({column for row in rows for column in row.used_columns})
    if len(columns) <= 1:
        if len(headings) > 1 and columns and _heading_at(headings, columns[0]) in _INDEX_HEADINGS:
            message = f"In {table.path}, only the column of class numbers is filled in."
            raise InputError(message, "Add each class's name.")
        names = [_single_line_name(table, row, column) for row in rows for column in columns]
        return _without_markers(names, table.path)
    name_column, index_column = _choose_columns(headings, rows, columns, table.path)
    if index_column is not None:
        return _numbered_names(rows, name_column, index_column, table.path)
    for row in rows:
        if not row.cell(name_column):
            raise _not_a_class_error(row, table.path)
    return [_single_line_name(table, row, name_column) for row in rows]


def _from_one_row(table: Table, row: Row) -> list[str]:
    names = [_single_line_name(table, row, column) for column in row.used_columns]
    if set(map(csv_rows.heading, names)) <= _HEADINGS:
        return []
    return _without_markers(list(map(_unquoted, names)), table.path)


def _numbered_names(rows: list[Row], name_column: int, index_column: int, path: Path) -> list[str]:
    pairs = []
    for row in rows:
        index = csv_rows.whole_number(row.cell(index_column))
        if index is None or not row.cell(name_column):
            raise _not_a_class_error(row, path)
        pairs.append((index, row.cell(name_column)))
    return _by_index(pairs, path)


def _single_line_name(table: Table, row: Row, column: int) -> str:
    """Return a cell's name. Without class numbers, a line break in it means an unclosed quote."""
    if "\n" in row.cell(column):
        raise table.unclosed_quote_error(row.line)
    return row.cell(column)


def _not_a_class_error(row: Row, path: Path) -> InputError:
    return InputError(
        f"Line {row.line} of {path} is not a class number and a name: "
        f"{listing(filter(None, row.cells))}.",
        "Remove it, or put the headings 'index,name' above the classes.",
    )


def _split_headings(rows: list[Row]) -> tuple[list[str], list[Row]]:
    """Return the column headings, if there are any, and the rows below them."""
    for index, row in enumerate(rows[:_HEADING_ROWS]):
        words = [csv_rows.heading(cell) for cell in row.cells]
        has_numbers = any(csv_rows.whole_number(cell) is not None for cell in row.cells)
        # Below a title, a row of one word is more likely a class than a heading.
        could_be_headings = index == 0 or len(row.used_columns) > 1
        if could_be_headings and _HEADINGS.intersection(words) and not has_numbers:
            return words, rows[index + 1 :]
    return [], rows


def _heading_at(headings: Sequence[str], column: int) -> str:
    return headings[column] if column < len(headings) else ""


def _numeric_columns(rows: Sequence[Row]) -> list[int]:
    counts = Counter[int]()
    for row in rows:
        for column in row.used_columns:
            if csv_rows.whole_number(row.cells[column]) is not None:
                counts[column] += 1
    return sorted(column for column, count in counts.items() if count > len(rows) / 2)


def _choose_columns(
    headings: Sequence[str], rows: Sequence[Row], columns: Sequence[int], path: Path
) -> tuple[int, int | None]:
    """Return the column of the names, and that of the class numbers if there is one."""
    numeric = _numeric_columns(rows)
    textual = [column for column in columns if column not in numeric]
    titled = [c for word in _NAME_HEADINGS for c in textual if _heading_at(headings, c) == word]
    if not titled and len(textual) != 1:
        hint = "Give it the heading 'name', and the numbers the heading 'index'."
        raise InputError(f"Cannot tell which column of {path} holds the class names.", hint)
    indexed = [column for column in numeric if _heading_at(headings, column) in _INDEX_HEADINGS]
    return (titled or textual)[0], next(iter(indexed or numeric), None)
