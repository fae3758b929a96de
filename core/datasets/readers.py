"""`--data`: telling what it is, and opening it."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from triton_parity.core import files
from triton_parity.core.datasets import (
    cifar,
    image_folder,
    images,
    non_finite,
    npz,
    synthetic,
    to_inputs,
)
from triton_parity.core.datasets.batches import Batch, Dataset, DataSpec
from triton_parity.core.errors import InputError, first_line
from triton_parity.core.signature import Array

Data = files.StrPath | Iterable[Any]

_KINDS = (
    "--data takes an image, a folder, a CSV of paths and labels, .npy, .npz, "
    "CIFAR-10 batches, or 'cifar10'."
)


def require_data(data: Data | None) -> None:
    """Lets a mistyped path fail before a server is started or waited for."""
    named = isinstance(data, str | os.PathLike) and data != "cifar10"
    if named and not files.as_path(str(data), "data").exists():
        raise InputError(f"The data {data} does not exist.", _KINDS)


def open_data(data: Data | None, wanted: DataSpec, *, allow_non_finite: bool = False) -> Dataset:
    """Open data as a stream of model inputs. With None, these are repeatable random inputs.

    Reading a sample with NaN or infinity raises InputError, unless `allow_non_finite` is set.
    """
    if wanted.limit is not None and wanted.limit < 1:
        raise InputError(f"--limit must be at least 1, not {wanted.limit}.")
    if data is None:
        return synthetic.generated(wanted)
    if isinstance(data, str | os.PathLike):
        path = files.as_path(data, "data")
        if data == "cifar10" and not path.exists():
            path = cifar.download()
        dataset = _open_path(path, wanted)
        if dataset.size == 0:
            raise InputError(f"{path} holds no samples.")
    else:
        dataset = _open_iterable(data, wanted)
    return dataset if allow_non_finite else non_finite.refuse(dataset)


def _open_path(path: Path, wanted: DataSpec) -> Dataset:
    if path.is_dir():
        if batches := cifar.batch_files(path):
            return cifar.open_cifar(batches, wanted)
        return image_folder.open_images(image_folder.list_folder(path), wanted, path)
    if not path.is_file():
        raise InputError(f"The data {path} does not exist.", _KINDS)
    files.refuse_lfs_pointer(path, "data")
    with path.open("rb") as file:
        head = file.read(16)
    suffix = path.suffix.lower()
    if head.startswith((b"\x93NUMPY", b"PK\3\4", b"PK\5\6")):
        return npz.open_arrays(path, wanted)
    if suffix in (".csv", ".tsv", ".txt"):
        return image_folder.open_images(image_folder.list_table(path), wanted, path)
    if suffix in images.SUFFIXES or head.startswith((b"\x89PNG", b"\xff\xd8\xff", b"RIFF")):
        return image_folder.open_images([image_folder.Entry(path, path.name)], wanted, path)
    if suffix == ".bin" or head.startswith((b"\x80", b"(", b"}")) or "batch" in path.name:
        return cifar.open_cifar([path], wanted)
    raise InputError(f"{path} is no kind of data that can be read.", _KINDS)


def _array(value: Any) -> Array:
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        if str(value.dtype) == "torch.bfloat16":  # numpy has no such type.
            value = value.float()
    try:
        return np.asarray(value)
    except ValueError as error:
        raise InputError(f"An item of the data is no array: {first_line(error)}") from None


def _split_item(item: Any, wanted: DataSpec) -> tuple[list[Any], Any]:
    """The values for the model's inputs, in order, and the label or None."""
    count = len(wanted.signature.inputs)
    if isinstance(item, Mapping):
        keys = to_inputs.choose_keys(list(item), wanted, "An item of the data")
        label = to_inputs.label_key(list(item), keys.values())
        return [item[key] for key in keys.values()], item[label] if label else None
    parts = list(item) if isinstance(item, tuple | list) else [item]
    if len(parts) == 2 and isinstance(parts[0], Mapping | tuple):
        return _split_item(parts[0], wanted)[0], parts[1]
    if len(parts) not in (count, count + 1):
        raise InputError(
            f"An item of the data has {len(parts)} parts, and the model has {count} inputs.",
            "Yield a value for each input and perhaps a label, or a dict by input name.",
        )
    return parts[:count], parts[count] if len(parts) > count else None


def _open_iterable(data: Iterable[Any], wanted: DataSpec) -> Dataset:
    """Items are samples or batches: arrays, tensors, images or paths, with or without labels."""
    specs = wanted.signature.inputs

    def read() -> Iterator[Batch]:
        fit, done = to_inputs.Conformer(wanted, "The data"), 0
        for item in [data] if isinstance(data, Mapping) else data:
            values, label = _split_item(item, wanted)
            if isinstance(values[0], Image.Image):
                inputs = image_folder.prepare_image(images.pixels_of(values[0]), wanted, "An image")
            elif isinstance(values[0], str | os.PathLike) and specs[0].dtype != "BYTES":
                pixels = images.read_image(files.as_path(values[0], "image"))
                inputs = image_folder.prepare_image(pixels, wanted, values[0])
            else:
                raw = {spec.name: _array(value) for spec, value in zip(specs, values, strict=True)}
                if all(to_inputs.is_one_sample(raw[spec.name].shape, spec) for spec in specs):
                    raw = {name: array[None] for name, array in raw.items()}
                inputs = fit(raw)
            count = len(inputs[specs[0].name])
            batch = Batch.unlabelled(inputs, (f"data[{done + row}]" for row in range(count)))
            if label is not None:
                stored = _array(label).reshape(count, -1)
                classes = npz.class_indexes(stored, [], wanted, "the data")
                batch = batch if classes is None else Batch(inputs, batch.names, classes)
            if wanted.limit is not None and done + count >= wanted.limit:
                yield batch.take(range(wanted.limit - done))
                return
            done += count
            yield batch

    return Dataset(type(data).__name__, None, read)
