"""Reading JSON Lines: an object, a list or a single value on each line."""

import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from triton_parity.core import files
from triton_parity.core.datasets.rows.row_file import Row, RowFile, numbered
from triton_parity.core.errors import InputError

# The columns are the keys of this many lines.
_HEADING_LINES = 1000
_FORM = 'Write one JSON value on each line, such as {"text": "Good.", "label": 1}.'
_FROM_ARRAY = "If the file is one JSON array, convert it: jq -c '.[]' FILE.json > FILE.jsonl"


def open_json_lines(path: Path) -> RowFile:
    file = files.TextFile(path, "data")
    keys: dict[str, None] = {}
    width = 0
    for number, value in islice(_values(file), _HEADING_LINES):
        if _is_whole_frame(value):
            raise InputError(
                f"Line {number} of {path} is a whole table, as pandas' to_json() writes it.",
                'Save it with to_json(FILE, orient="records", lines=True).',
            )
        if isinstance(value, dict):
            keys.update(dict.fromkeys(value))
        elif isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
            raise InputError(f"Line {number} of {path} is a whole array of objects.", _FROM_ARRAY)
        elif not width:
            width = len(value) if isinstance(value, list) else 1

    def read() -> Iterator[Row]:
        for number, value in _values(file):
            if isinstance(value, dict) != bool(keys):
                problem = "is not an object, as other lines are" if keys else "is an object"
                raise InputError(f"Line {number} of {path} {problem}.", _FORM)
            if keys:
                yield Row(number, [value.get(key) for key in keys])
                continue
            cells = value if isinstance(value, list) else [value]
            if len(cells) != width:
                message = f"Line {number} of {path} has {len(cells)} values; the first has {width}."
                raise InputError(message, "Give every line the same number of values.")
            yield Row(number, cells)

    return RowFile(path, tuple(keys) or numbered(width), read, has_headings=bool(keys))


def _is_whole_frame(value: Any) -> bool:
    """Return whether a value is a DataFrame in the orient columns, index, split or table."""
    if not isinstance(value, dict) or not value:
        return False
    if value.keys() in ({"columns", "index", "data"}, {"columns", "data"}, {"schema", "data"}):
        return True
    if not all(isinstance(part, dict) and part for part in value.values()):
        return False
    return any(all(map(str.isdecimal, keys)) for keys in (value, next(iter(value.values()))))


def _values(file: files.TextFile) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(file.lines(), 1):
        text = line.strip()
        if not text or text.startswith(("```", "#", "//")):
            continue
        try:
            yield number, json.loads(text.removesuffix(","), strict=False)
        except json.JSONDecodeError as error:
            cause = f"{error.msg.removesuffix(' at')} at character {error.colno}"
            message = f"Line {number} of {file.path} is not JSON: {cause}."
            if text.startswith(("[", "{")) and text.endswith(("[", "{", "},")):
                message = f"Line {number} of {file.path} begins JSON that spans several lines."
            raise InputError(message, _FROM_ARRAY if text.startswith("[") else _FORM) from None
        except (ValueError, RecursionError):
            message = (
                f"Line {number} of {file.path} has too long a number, or is nested too deeply."
            )
            raise InputError(message, _FORM) from None
