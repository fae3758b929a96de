"""Streaming samples out of `.npy` and `.npz` files, which are never unpickled."""

import logging
import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from triton_parity.core.datasets import labels, to_inputs
from triton_parity.core.datasets.batches import Batch, Dataset, DataSpec, chunk_rows
from triton_parity.core.errors import InputError, first_line
from triton_parity.core.signature import Array

log = logging.getLogger(__name__)

MAX_READ_BYTES = 1 << 30
MAX_EXPANSION = 200
# What numpy and zipfile raise on a damaged file.
READ_ERRORS = (
    ValueError, EOFError, OSError, RuntimeError, SyntaxError, TypeError, tokenize.TokenError,
    zipfile.BadZipFile, zlib.error,
)  # fmt: skip


def check_expansion(archive: zipfile.ZipFile, where: object) -> None:
    """Raise InputError for a decompression bomb."""
    unpacked = sum(member.file_size for member in archive.infolist())
    packed = sum(member.compress_size for member in archive.infolist())
    if unpacked > MAX_READ_BYTES and unpacked > MAX_EXPANSION * packed:
        raise InputError(
            f"{where} would expand from {packed:,} to {unpacked:,} bytes. "
            f"Above 1 GiB the limit is {MAX_EXPANSION} times.",
            "If it is real data, save it uncompressed.",
        )


class StoredArray:
    """One stored array, read a few rows at a time."""

    def __init__(self, file: IO[bytes], size: int, where: str) -> None:
        self._file, self._where = file, where
        if np.lib.format.read_magic(file) == (1, 0):
            shape, self._fortran, self.dtype = np.lib.format.read_array_header_1_0(file)
        else:
            shape, self._fortran, self.dtype = np.lib.format.read_array_header_2_0(file)
        self.shape: tuple[int, ...] = shape or (1,)
        self._unread: Array | None = None
        if self.dtype.hasobject:
            message = f"{where} holds pickled Python objects, which are never loaded."
            raise InputError(message, "Save it as an array of numbers or of strings.")
        needed = math.prod(self.shape) * self.dtype.itemsize
        present = size - file.tell()
        if min(self.shape) < 0 or needed > present:
            problem = f"{self.dtype} {list(shape)} needs {needed:,} bytes, and it has {present:,}"
            raise InputError(f"{where} is cut short: {problem}.")

    @property
    def row_bytes(self) -> int:
        return int(math.prod(self.shape[1:]) * self.dtype.itemsize)

    def _read(self, rows: int) -> Array:
        size = rows * self.row_bytes
        if size > MAX_READ_BYTES:
            message = f"{self._where} would need {size:,} bytes at once; the limit is 1 GiB."
            raise InputError(message, "Store smaller samples, in C order.")
        flat = np.frombuffer(self._file.read(size), self.dtype)
        return flat.reshape((rows, *self.shape[1:]), order="F" if self._fortran else "C")

    def rows(self, count: int) -> Array:
        """Read the next `count` rows. An array in Fortran order has to be loaded whole for this."""
        if not self._fortran:
            return self._read(count)
        unread = self._read(self.shape[0]) if self._unread is None else self._unread
        self._unread = unread[count:]
        return unread[:count]

    def all(self) -> Array:
        return self.rows(self.shape[0])


# The array for each of the model's inputs, and each sample's class index if there are labels.
_Contents = tuple[dict[str, StoredArray], Array | None]


@contextmanager
def _open_columns(path: Path, data_spec: DataSpec, *, with_labels: bool) -> Iterator[_Contents]:
    try:
        with ExitStack() as stack:
            file = stack.enter_context(path.open("rb"))
            if file.peek(2).startswith(b"PK"):
                columns, classes = _open_archive(path, data_spec, stack, with_labels=with_labels)
            else:
                keys = to_inputs.choose_keys(["one array"], data_spec, path)
                columns = dict.fromkeys(keys, StoredArray(file, path.stat().st_size, str(path)))
                classes = None
            specs = data_spec.signature.inputs
            if all(to_inputs.is_one_sample(columns[spec.name].shape, spec) for spec in specs):
                for column in columns.values():
                    column.shape = (1, *column.shape)
            yield columns, classes
    except READ_ERRORS as error:
        raise InputError(f"Cannot read {path}: {first_line(error)}.", "Save it again.") from None


def _open_archive(
    path: Path, data_spec: DataSpec, stack: ExitStack, *, with_labels: bool
) -> _Contents:
    archive = stack.enter_context(zipfile.ZipFile(path))
    check_expansion(archive, path)
    arrays = (member for member in archive.infolist() if member.filename.endswith(".npy"))
    members = {member.filename.removesuffix(".npy"): member for member in arrays}

    def open_column(key: str) -> StoredArray:
        file = stack.enter_context(archive.open(members[key]))
        return StoredArray(file, members[key].file_size, f"'{key}' in {path}")

    keys = to_inputs.choose_keys(members, data_spec, path)
    columns = {name: open_column(key) for name, key in keys.items()}
    if not with_labels:
        return columns, None
    class_names: list[str] = []
    for key in set(to_inputs.CLASS_KEYS) & set(members):
        try:
            class_names = labels.strings_of(open_column(key).all())
        except InputError as error:
            log.warning("%s Its class names are not used.", error.message)
    label_key = to_inputs.label_key(members, keys.values())
    if label_key is None:
        return columns, None
    return columns, labels.class_indexes(open_column(label_key).all(), class_names, data_spec, path)


def is_array_file(_path: Path, head: bytes) -> bool:
    return head.startswith((b"\x93NUMPY", b"PK\3\4", b"PK\5\6"))


def open_arrays(path: Path, data_spec: DataSpec) -> Dataset:
    with _open_columns(path, data_spec, with_labels=True) as (columns, classes):
        counts = {name: column.shape[0] for name, column in columns.items()}
    if classes is not None:
        counts["labels"] = len(classes)
    if len(set(counts.values())) > 1:
        raise InputError(f"The arrays in {path} differ in their number of samples: {counts}.")
    total = min(counts.values())
    size = min(total, data_spec.limit or total)

    def read() -> Iterator[Batch]:
        to_model_inputs = to_inputs.InputConverter(data_spec, path)
        with _open_columns(path, data_spec, with_labels=False) as (columns, _):
            step = chunk_rows(sum(column.row_bytes for column in columns.values()))
            for start in range(0, size, step):
                stop = min(start + step, size)
                arrays = {name: column.rows(stop - start) for name, column in columns.items()}
                inputs = to_model_inputs(arrays)
                names = tuple(f"{path.name}[{row}]" for row in range(start, stop))
                if classes is None:
                    yield Batch.unlabelled(inputs, names)
                else:
                    yield Batch(inputs, names, classes[start:stop])

    return Dataset(str(path), size, read)
