"""Reading clips from a Python iterable: paths, alone or with labels, or dicts that hold them."""

import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from triton_parity.core import files
from triton_parity.core.datasets import to_inputs
from triton_parity.core.datasets.audio import reader
from triton_parity.core.datasets.audio.front_end import takes_audio
from triton_parity.core.datasets.audio.samples import ClipReader
from triton_parity.core.datasets.batches import NO_LABEL, Batch, DataSpec
from triton_parity.core.datasets.rows import columns
from triton_parity.core.datasets.rows.row_file import shorten
from triton_parity.core.datasets.text.python_data import class_of, unbatched
from triton_parity.core.errors import InputError


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _names_clip(value: Any) -> bool:
    return _is_path(value) and reader.CLIPS.is_name(str(value))


def is_audio(item: Any, data_spec: DataSpec) -> bool:
    """Return whether data that start with this item are clips, and not the model's inputs."""
    single = next(iter(unbatched(item)), None)
    if isinstance(single, Mapping):
        has_inputs = any(spec.name in single for spec in data_spec.signature.inputs)
        return takes_audio(data_spec) and not has_inputs and any(map(_is_path, single.values()))
    first = single[0] if isinstance(single, tuple | list) and single else single
    if takes_audio(data_spec):
        return _is_path(first)
    return _names_clip(first) and any(spec.is_float for spec in data_spec.signature.inputs)


def batches(items: Iterable[Any], data_spec: DataSpec, notes: dict[str, str]) -> Iterator[Batch]:
    clip_reader = ClipReader(data_spec, "The data", notes)
    has_classes = reader.for_labels(data_spec).labelled
    found = (
        clip for item in items for single in unbatched(item) for clip in _split(single, data_spec)
    )
    for number, (path, label) in enumerate(islice(found, data_spec.limit)):
        plain = label.tolist() if hasattr(label, "tolist") else label
        index = class_of(plain, number, data_spec) if has_classes else NO_LABEL
        yield clip_reader.sample(files.require_file(path, "clip"), shorten(str(path)), index)


def _split(item: Any, data_spec: DataSpec) -> list[tuple[Any, Any]]:
    """Return the paths in an item, each with its label or None."""
    if isinstance(item, Mapping):
        keys = [key for key in data_spec.columns or item if _names_clip(item.get(key))]
        heading = data_spec.label_column or to_inputs.label_key(list(map(str, item)), keys)
        if len(keys) == 1:
            return [(item[keys[0]], None if heading == columns.NO_COLUMN else item.get(heading))]
    else:
        parts = list(item) if isinstance(item, tuple | list) else [item]
        if all(map(_names_clip, parts)) or (len(parts) == 1 and _is_path(parts[0])):
            return [(part, None) for part in parts]
        if len(parts) == 2 and _is_path(parts[0]):
            return [(parts[0], parts[1])]
    raise InputError(
        f"An item of the data does not name one clip: {shorten(repr(item), 80)}.",
        "Yield paths, pairs of a path and a label, or dicts that hold one path.",
    )
