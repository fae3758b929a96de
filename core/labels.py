"""Class names: reading them, and matching the data's labels to them."""

import json
import logging
import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from triton_parity.core import files, tables
from triton_parity.core.errors import InputError, listing, suggest

log = logging.getLogger(__name__)

MAX_BYTES = 16 * files.MIB
_WHAT = "label file"
_INDEX_HEADINGS = {"index", "idx", "id", "classid", "classindex", "labelid", "no", "number"}
_NAME_HEADINGS = (
    *("name", "classname", "labelname", "displayname", "classnames", "names"),
    *("label", "class", "category", "labels", "classes"),
)


def read_labels(source: files.StrPath) -> tuple[str, ...]:
    """Names by class index, from text, CSV, a JSON list or map, or the word `cifar10`."""
    path = Path(source)
    if str(source) == "cifar10" and not path.is_file():
        shipped = resources.files("triton_parity.data") / "cifar10_classes.txt"
        return tuple(shipped.read_text().split())
    text = files.read_text(path, _WHAT, MAX_BYTES).strip()
    if path.suffix.lower() == ".json" or re.match(r'\{|\[\s*["\[{]', text):
        names = _from_json(text, path)
    elif path.suffix.lower() in (".csv", ".tsv"):
        names = _from_table(path)
    else:
        names = _from_lines(text, path)
    if not names:
        raise InputError(f"The {_WHAT} {path} holds no names.", "Write one name on each line.")
    return clean(names)


def resolve(labels: files.StrPath | Iterable[str]) -> tuple[str, ...]:
    return read_labels(labels) if isinstance(labels, str | os.PathLike) else clean(labels)


def clean(names: Iterable[str]) -> tuple[str, ...]:
    """One line each, since Triton reads its label file by lines."""
    return tuple(unicodedata.normalize("NFC", " ".join(name.split())) for name in names)


def _by_index(pairs: Sequence[tuple[int, str]], path: Path) -> list[str]:
    numbers = sorted(number for number, _ in pairs)
    if numbers != list(range(len(pairs))):
        missing = sorted(set(range(len(pairs))) - set(numbers))
        raise InputError(
            f"In {path}, the {len(pairs)} classes are not numbered 0 to {len(pairs) - 1}: "
            f"there is no {listing(missing)}.",
            "Give each class its place in the model's output, counting from 0.",
        )
    return [name for _, name in sorted(pairs)]


def _from_lines(text: str, path: Path) -> list[str]:
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    lines = [line for line in lines if not line.startswith("# ")]
    if len(lines) == 1:
        return [name for name in re.split(r"[,;\t]", lines[0]) if name.strip()]
    matches = [re.fullmatch(r"([0-9]{1,9})\s*[:,;\t ]\s*(\S.*)", line) for line in lines]
    pairs = [(int(match[1]), match[2]) for match in matches if match]
    if len(pairs) == len(lines) and {number for number, _ in pairs} == set(range(len(pairs))):
        return _by_index(pairs, path)
    return lines


def _from_table(path: Path) -> list[str]:
    rows = tables.read_rows(path, _WHAT, MAX_BYTES)
    if len(rows) <= 1:
        names = [cell for _, cells in rows for cell in cells]
        return (
            [] if set(map(tables.heading, names)) <= {*_INDEX_HEADINGS, *_NAME_HEADINGS} else names
        )
    headings: list[str] = []
    for at, (_, cells) in enumerate(rows[:10]):
        words = [tables.heading(cell) for cell in cells]
        named = any(word in _NAME_HEADINGS or word in _INDEX_HEADINGS for word in words)
        textual = all(tables.whole_number(cell) is None for cell in cells)
        if named and textual and (at == 0 or sum(map(bool, cells)) > 1):
            headings, rows = words, rows[at + 1 :]
            break
    columns = list(zip(*(cells for _, cells in rows), strict=True))
    numbers = [[tables.whole_number(cell) for cell in column] for column in columns]
    numeric = [at for at, found in enumerate(numbers) if found.count(None) < len(found) / 2]
    texts = [at for at in range(len(columns)) if at not in numeric]
    titled = [at for word in _NAME_HEADINGS for at in texts if headings[at : at + 1] == [word]]
    if len(columns) == 1:
        return list(columns[0])
    if not titled and len(texts) != 1:
        raise InputError(
            f"Cannot tell which column of {path} holds the class names.",
            "Give it the heading 'name', and the numbers the heading 'index'.",
        )
    column = (titled or texts)[0]
    index = next((at for at in numeric if set(headings[at : at + 1]) & _INDEX_HEADINGS), None)
    index = numeric[0] if index is None and numeric else index
    pairs = []
    for at, (line, cells) in enumerate(rows):
        number = at if index is None else numbers[index][at]
        if number is None or not cells[column]:
            raise InputError(
                f"Line {line} of {path} is not a class number and a name: {listing(cells)}.",
                "Remove it, or put the headings 'index,name' above the classes.",
            )
        pairs.append((number, cells[column]))
    return _by_index(pairs, path)


def _from_json(text: str, path: Path) -> list[str]:
    try:
        found: Any = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"The {_WHAT} {path} is not valid JSON: {error}.") from None
    for key in ("id2label", "labels", "classes", "names"):
        if isinstance(found, dict) and isinstance(found.get(key), dict | list):
            found = found[key]
    shape = InputError(
        f"The {_WHAT} {path} is neither a list of names nor a map between indexes and names.",
        'Write ["cat", "dog"], {"0": "cat", "1": "dog"} or {"cat": 0, "dog": 1}.',
    )

    def name(value: Any) -> str:
        # ImageNet's usual map holds [synset, name].
        value = value[-1] if isinstance(value, list) and value else value
        if type(value) not in (str, int):
            raise shape
        return str(value)

    if isinstance(found, list):
        return [name(value) for value in found]
    if not isinstance(found, dict):
        raise shape
    if all(type(value) is int for value in found.values()):
        return _by_index([(value, key) for key, value in found.items()], path)
    numbers = [tables.whole_number(key) for key in found]
    if None in numbers:
        raise shape
    return _by_index(
        [(n or 0, name(v)) for n, v in zip(numbers, found.values(), strict=True)], path
    )


def _key(name: str) -> str:
    return " ".join(re.sub(r"[_-]", " ", unicodedata.normalize("NFKC", name).casefold()).split())


def by_name(found: Iterable[str], classes: Sequence[str]) -> dict[str, int]:
    """Those of `found` that name exactly one class, in full or by a synonym after a comma."""
    exact: dict[str, set[int]] = {}
    loose: dict[str, set[int]] = {}
    synonyms: dict[str, set[int]] = {}
    for index, name in enumerate(classes):
        exact.setdefault(name, set()).add(index)
        loose.setdefault(_key(name), set()).add(index)
        for synonym in name.split(","):
            synonyms.setdefault(_key(synonym), set()).add(index)
    hits = {n: exact.get(n) or loose.get(_key(n)) or synonyms.get(_key(n), set()) for n in found}
    return {name: min(indexes) for name, indexes in hits.items() if len(indexes) == 1}


def match_classes(
    found: Iterable[str], classes: Sequence[str], count: int | None, where: object
) -> dict[str, int] | None:
    """The class index of each name in the data, or None if nothing says which it is."""
    names = sorted(set(found))
    matched = by_name(names, classes)
    if len(matched) == len(names):
        return matched
    numbers = {name: tables.whole_number(name) for name in names if name not in matched}
    if None not in numbers.values():
        return matched | {name: number or 0 for name, number in numbers.items()}
    unknown = [name for name, number in numbers.items() if number is None]
    if matched or len(unknown) < len(numbers):
        raise InputError(
            f"In {where}, no one class of the model is called {listing(map(repr, unknown))}.",
            suggest(unknown[0], classes) or "Pass --labels with the model's class names.",
        )
    if len(names) == count:
        log.warning(
            "No class names match those in %s, so they are numbered in sorted order, as "
            "ImageFolder does. Pass --labels if the model's order is another.",
            where,
        )
        return {name: index for index, name in enumerate(names)}
    log.warning(
        "%s has %d class names (%s) that match none of the model's, so accuracy is not "
        "measured. Pass --labels to name the model's classes.",
        *(where, len(names), listing(names, 3)),
    )
    return None
