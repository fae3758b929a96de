"""Reading texts from a Python iterable: strings, pairs or dicts, with or without labels."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any

from triton_parity.core.datasets import csv_rows, labels
from triton_parity.core.datasets.batches import NO_LABEL, Batch, DataSpec
from triton_parity.core.datasets.rows.row_file import Row, RowFile, shorten
from triton_parity.core.datasets.text import encoding, headings, reader, roles, samples
from triton_parity.core.datasets.text.encoding import Texts
from triton_parity.core.datasets.text.samples import TextSample
from triton_parity.core.errors import InputError, suggest

_FIRST_ITEMS = 200
_RAW_INPUTS = (["text"], ["text", "text_pair"])
_FORMS = (
    "Yield strings, pairs of strings, either of them with a label, or dicts by heading. "
    'A list of strings is not taken for a batch: yield {"text": batch}.'
)


def is_text(item: Any, data_spec: DataSpec) -> bool:
    """Return whether data that start with this item are text, and not the model's inputs."""
    inputs = data_spec.signature.inputs
    if encoding.takes_raw_text(data_spec.signature):
        # Any other model of strings is given the items as they are, like arrays.
        return [spec.name for spec in inputs] in _RAW_INPUTS and starts_with_string(item)
    if isinstance(item, Mapping) and any(spec.name in item for spec in inputs):
        is_raw = all(starts_with_string(item[spec.name]) for spec in inputs if spec.name in item)
        return is_raw and encoding.has_tokenizer(data_spec)
    has_token_input = roles.holds_tokens(inputs[0]) and not isinstance(item, Mapping)
    return starts_with_string(item) and (encoding.has_tokenizer(data_spec) or has_token_input)


def starts_with_string(item: Any) -> bool:
    if isinstance(item, Mapping):
        return any(map(starts_with_string, item.values()))
    if isinstance(item, tuple | list):
        return bool(item) and starts_with_string(item[0])
    return isinstance(item, str)


def batches(items: Iterable[Any], data_spec: DataSpec, notes: dict[str, str]) -> Iterator[Batch]:
    singles = (single for item in items for single in unbatched(item))
    first = list(islice(singles, _FIRST_ITEMS))
    stream = islice(chain(first, singles), data_spec.limit)
    if all(isinstance(item, Mapping) for item in first):
        split = _by_headings(first, stream, data_spec, notes)
    else:
        split = (_by_position(item, data_spec) for item in stream)
    has_classes = headings.has_classes(data_spec)
    found = (
        TextSample(
            f"data[{n}]", texts, class_of(label, n, data_spec, _FORMS) if has_classes else NO_LABEL
        )
        for n, (texts, label) in enumerate(split)
    )
    return samples.batches(found, data_spec, notes)


def _is_column(value: Any) -> bool:
    return isinstance(value, tuple | list) or getattr(value, "ndim", 0) > 0


def unbatched(item: Any) -> Iterable[Any]:
    """Split a batch, as a DataLoader makes it: a dict or a list of columns of one length."""
    if not isinstance(item, Mapping | tuple | list):
        return [item]
    parts = list(item.values() if isinstance(item, Mapping) else item)
    if not all(map(_is_column, parts)) or len(set(map(len, parts))) != 1:
        return [item]
    rows = zip(*parts, strict=True)
    return (
        (dict(zip(item, row, strict=True)) for row in rows) if isinstance(item, Mapping) else rows
    )


def _plain(value: Any) -> Any:
    """Return one of numpy's or torch's scalars as Python's."""
    return value.tolist() if hasattr(value, "tolist") else value


def _by_headings(
    first: list[Any], items: Iterable[Any], data_spec: DataSpec, notes: dict[str, str]
) -> Iterator[tuple[Texts, Any]]:
    keys = list(dict.fromkeys(key for item in first for key in item))

    def rows(some: Iterable[Any]) -> Iterator[Row]:
        for number, item in enumerate(some):
            if not isinstance(item, Mapping):
                raise InputError(f"data[{number}] is not a dict, as the first items are.", _FORMS)
            yield Row(number, [_plain(item.get(key)) for key in keys])

    file = RowFile(Path("the data"), tuple(map(str, keys)), lambda: rows(first), unit="Item")
    chosen = headings.choose(file, data_spec)
    notes.update(chosen.notes)
    for row in rows(items):
        texts = tuple(reader.text_of(file, row, column) for column in chosen.texts)
        yield texts, None if chosen.label is None else row.cells[chosen.label]


def _by_position(item: Any, data_spec: DataSpec) -> tuple[Texts, Any]:
    parts = list(item) if isinstance(item, tuple | list) else [item]
    label = None
    if len(parts) == 2 and isinstance(parts[0], tuple | list):
        parts, label = list(parts[0]), parts[1]
    elif len(parts) in (2, 3):
        last = parts[-1]
        is_class = isinstance(last, str) and labels.match_by_name([last], data_spec.classes)
        takes_one = [spec.dtype for spec in data_spec.signature.inputs] == ["BYTES"]
        if is_class or takes_one or not isinstance(last, str):
            label = parts.pop()
    if len(parts) not in (1, 2) or not all(isinstance(part, str) for part in parts):
        shown = shorten(repr(item), 80)
        raise InputError(f"An item of the data is not a text or a pair: {shown}.", _FORMS)
    return tuple(map(str, parts)), _plain(label)


def class_of(label: Any, number: int, data_spec: DataSpec, hint: str = "") -> int:
    if label is None or label == "":
        return NO_LABEL
    text = str(int(label) if isinstance(label, bool) else label)
    if isinstance(label, str) and (named := labels.match_by_name([text], data_spec.classes)):
        return named[text]
    index = csv_rows.whole_number(text)
    if index is None and isinstance(label, str) and data_spec.classes:
        message = f"data[{number}]: no one class of the model is called {shorten(text, 60)!r}."
        raise InputError(message, f"{suggest(text, data_spec.classes)} {hint}".strip())
    # A model with one output may be given scores, which are no classes.
    is_score = index is not None and index > 1 and data_spec.class_count == 1
    return NO_LABEL if index is None or is_score else max(index, NO_LABEL)
