"""Opening `--data`. To read a new kind of file, write a reader and choose it in `_reader_for`."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from triton_parity.core import files
from triton_parity.core.datasets import (
    cifar,
    image_folder,
    iterables,
    non_finite,
    npz,
    rows_by_model,
    synthetic,
    unsupported,
)
from triton_parity.core.datasets.audio import reader as audio
from triton_parity.core.datasets.audio.front_end import takes_audio
from triton_parity.core.datasets.batches import Dataset, DataSpec
from triton_parity.core.datasets.rows import formats
from triton_parity.core.datasets.tables import python_data as python_tables
from triton_parity.core.datasets.tables import reader as tables
from triton_parity.core.datasets.text.encoding import takes_text
from triton_parity.core.errors import InputError

Data = files.StrPath | Iterable[Any]

_SUPPORTED = (
    "--data takes images or clips (a file, a folder or a list), texts or a table (.txt, CSV, TSV, "
    "JSON Lines or Parquet), .npy, .npz, CIFAR-10 batches, or 'cifar10'."
)


def require_data(data: Data | None) -> None:
    """Raise InputError for a path that does not exist. Call this before starting a server."""
    is_path = isinstance(data, str | os.PathLike) and data != "cifar10"
    if is_path and not files.as_path(str(data), "data").exists():
        raise InputError(f"The data {data} does not exist.", _SUPPORTED)


def open_data(data: Data | None, data_spec: DataSpec, *, allow_non_finite: bool = False) -> Dataset:
    """Open data as a stream of model inputs. With None, these are repeatable random inputs.

    Reading a sample with NaN or infinity raises InputError, unless `allow_non_finite` is set.
    """
    if data_spec.limit is not None and data_spec.limit < 1:
        raise InputError(f"--limit must be at least 1, not {data_spec.limit}.")
    if data is None:
        return synthetic.generated(data_spec)
    may_be_table = not (takes_text(data_spec) or takes_audio(data_spec))
    if isinstance(data, str | os.PathLike):
        path = files.as_path(data, "data")
        if data == "cifar10" and not path.exists():
            path = cifar.download()
        dataset = _open_path(path, data_spec)
        if dataset.size == 0:
            raise InputError(f"{path} holds no samples.")
    elif may_be_table and (rows := python_tables.as_rows(data, data_spec)):
        dataset = tables.open_table(rows, data_spec)
    else:
        dataset = iterables.open_iterable(data, data_spec)
    return dataset if allow_non_finite else non_finite.refuse(dataset)


def _open_path(path: Path, data_spec: DataSpec) -> Dataset:
    head = b""
    if path.is_file():
        files.refuse_lfs_pointer(path, "data")
        with path.open("rb") as file:
            head = file.read(16)  # Enough for any magic number.
    elif not path.is_dir():
        raise InputError(f"The data {path} does not exist.", _SUPPORTED)
    return _reader_for(path, head, data_spec)(path, data_spec)


def _reader_for(
    path: Path, head: bytes, data_spec: DataSpec
) -> Callable[[Path, DataSpec], Dataset]:
    """Choose by the path, a file's first bytes and the model. Name each kind in _SUPPORTED too."""
    if path.is_file():
        unsupported.refuse_file(path, head)
    if cifar.is_cifar_folder(path, head):
        return cifar.open_cifar
    if npz.is_array_file(path, head):
        return npz.open_arrays
    if audio.matches(path, head, data_spec):
        return audio.open_audio
    if formats.has_rows(path) and not (path.is_dir() and image_folder.has_images(path)):
        return rows_by_model.open_rows
    if image_folder.is_image_or_folder(path, head):
        if path.is_dir():
            unsupported.refuse_folder_of_rows(path)
        return image_folder.open_image_or_folder
    if cifar.may_be_batch_file(path, head):
        return cifar.open_cifar
    raise InputError(f"{path} is not a supported kind of data.", _SUPPORTED)
