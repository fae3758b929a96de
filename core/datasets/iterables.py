"""Reading data from a Python iterable, such as a list of images or a DataLoader."""

import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any, cast

import numpy as np
from PIL import Image

from triton_parity.core import files
from triton_parity.core.datasets import images, labels, to_inputs
from triton_parity.core.datasets.audio import python_data as python_clips
from triton_parity.core.datasets.batches import Batch, Dataset, DataSpec
from triton_parity.core.datasets.text import python_data
from triton_parity.core.errors import InputError, first_line
from triton_parity.core.signature import Array


def open_iterable(data: Iterable[Any], data_spec: DataSpec) -> Dataset:
    """Open samples or batches: arrays, tensors, images, paths or texts, with or without labels."""
    specs = data_spec.signature.inputs
    notes: dict[str, str] = {}

    def read() -> Iterator[Batch]:
        rest = iter(_items(data))
        first = list(islice(rest, 1))
        if first and isinstance(first[0], Batch):  # Samples that another command has read.
            yield from chain(first, rest)
        elif first and python_clips.is_audio(first[0], data_spec):
            yield from python_clips.batches(chain(first, rest), data_spec, notes)
        elif first and python_data.is_text(first[0], data_spec):
            yield from python_data.batches(chain(first, rest), data_spec, notes)
        else:
            yield from read_arrays(chain(first, rest))

    def read_arrays(items: Iterable[Any]) -> Iterator[Batch]:
        to_model_inputs = to_inputs.InputConverter(data_spec, "The data")
        done = 0
        for item in items:
            values, label = _split_item(item, data_spec)
            first = values[0]
            if isinstance(first, Image.Image):
                inputs = to_inputs.prepare_image(images.pixels_of(first), data_spec, "An image")
            elif isinstance(first, str | os.PathLike) and specs[0].dtype != "BYTES":
                pixels = images.read_image(files.as_path(first, "image"))
                inputs = to_inputs.prepare_image(pixels, data_spec, first)
            else:
                arrays = {spec.name: _as_array(v) for spec, v in zip(specs, values, strict=True)}
                if all(to_inputs.is_one_sample(arrays[spec.name].shape, spec) for spec in specs):
                    arrays = {name: array[None] for name, array in arrays.items()}
                for spec, value in zip(specs, values, strict=True):
                    if not arrays[spec.name].ndim:
                        found = f"data[{done}] has one {type(value).__name__}"
                        raise InputError(f"{found}, and the model takes an array: {spec}.")
                inputs = to_model_inputs(arrays)
            count = len(inputs[specs[0].name])
            batch = Batch.unlabelled(inputs, (f"data[{done + row}]" for row in range(count)))
            if label is not None:
                stored = _as_array(label).reshape(count, -1)
                classes = labels.class_indexes(stored, [], data_spec, "the data")
                batch = batch if classes is None else Batch(inputs, batch.names, classes)
            if data_spec.limit is not None and done + count >= data_spec.limit:
                yield batch.take(range(data_spec.limit - done))
                return
            done += count
            yield batch

    return Dataset(type(data).__name__, size=None, read=read, notes=notes)


def _items(data: Any) -> Iterable[Any]:
    if isinstance(data, Mapping):
        return [data]
    if hasattr(data, "itertuples"):  # Iterating over a DataFrame would give its headings.
        rows = data.itertuples(index=False, name=None)
        return (dict(zip(map(str, data.columns), row, strict=True)) for row in rows)
    return cast(Iterable[Any], data)


def _split_item(item: Any, data_spec: DataSpec) -> tuple[list[Any], Any]:
    """Return an item's values for the model's inputs, in order, and its label or None."""
    count = len(data_spec.signature.inputs)
    if isinstance(item, Mapping):
        keys = to_inputs.choose_keys(list(item), data_spec, "An item of the data")
        label = to_inputs.label_key(list(item), keys.values())
        return [item[key] for key in keys.values()], item[label] if label else None
    parts = list(item) if isinstance(item, tuple | list) else [item]
    if len(parts) == 2 and isinstance(parts[0], Mapping | tuple):
        return _split_item(parts[0], data_spec)[0], parts[1]
    if len(parts) not in (count, count + 1):
        raise InputError(
            f"An item of the data has {len(parts)} parts, and the model has {count} inputs.",
            "Yield a value for each input and perhaps a label, or a dict by input name.",
        )
    return parts[:count], parts[count] if len(parts) > count else None


def _as_array(value: Any) -> Array:
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        if str(value.dtype) == "torch.bfloat16":  # numpy has no such type.
            value = value.float()
    try:
        return np.asarray(value)
    except ValueError as error:
        raise InputError(f"An item of the data is not an array: {first_line(error)}") from None
