"""Reading clips from a Python iterable: paths or decoded sound, alone, with labels or in dicts."""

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


def _is_decoded(value: Any) -> bool:
    """Return whether a value is sound with its rate, as Hugging Face's `datasets` gives it."""
    return isinstance(value, Mapping) and "array" in value and "sampling_rate" in value


def _is_source(value: Any) -> bool:
    return isinstance(value, str | os.PathLike) or _is_decoded(value)


def _is_clip(value: Any) -> bool:
    return _is_decoded(value) or (_is_source(value) and reader.CLIPS.is_name(str(value)))


def is_audio(item: Any, data_spec: DataSpec) -> bool:
    """Return whether data that start with this item are clips, and not the model's inputs."""
    single = next(iter(unbatched(item)), None)
    if isinstance(single, Mapping) and not _is_decoded(single):
        names = (spec.name for spec in data_spec.signature.inputs)
        has_inputs = any(name in single and not _is_decoded(single[name]) for name in names)
        return takes_audio(data_spec) and not has_inputs and any(map(_is_source, single.values()))
    first = single[0] if isinstance(single, tuple | list) and single else single
    if takes_audio(data_spec):
        return _is_source(first)
    return _is_clip(first) and any(spec.is_float for spec in data_spec.signature.inputs)


def batches(items: Iterable[Any], data_spec: DataSpec, notes: dict[str, str]) -> Iterator[Batch]:
    clip_reader = ClipReader(data_spec, "The data", notes)
    has_classes = reader.for_labels(data_spec).labelled
    found = (
        clip for item in items for single in unbatched(item) for clip in _split(single, data_spec)
    )
    for number, (clip, label) in enumerate(islice(found, data_spec.limit)):
        plain = label.tolist() if hasattr(label, "tolist") else label
        index = class_of(plain, number, data_spec) if has_classes else NO_LABEL
        if _is_decoded(clip):
            yield clip_reader.of_array(
                clip["array"], clip["sampling_rate"], f"data[{number}]", index
            )
        else:
            yield clip_reader.sample(files.require_file(clip, "clip"), shorten(str(clip)), index)


def _split(item: Any, data_spec: DataSpec) -> list[tuple[Any, Any]]:
    """Return the clips in an item, each with its label or None."""
    if isinstance(item, Mapping) and not _is_decoded(item):
        keys = [key for key in data_spec.columns or item if _is_clip(item.get(key))]
        heading = data_spec.label_column or to_inputs.label_key(list(map(str, item)), keys)
        if len(keys) == 1:
            return [(item[keys[0]], None if heading == columns.NO_COLUMN else item.get(heading))]
    else:
        parts = list(item) if isinstance(item, tuple | list) else [item]
        if all(map(_is_clip, parts)) or (len(parts) == 1 and _is_source(parts[0])):
            return [(part, None) for part in parts]
        if len(parts) == 2 and _is_source(parts[0]):
            return [(parts[0], parts[1])]
    raise InputError(
        f"An item of the data does not name one clip: {shorten(repr(item), 80)}.",
        "Yield paths, pairs of a path and a label, or dicts that hold one path.",
    )
