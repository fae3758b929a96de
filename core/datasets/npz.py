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
from triton_parity.core.datasets.batches import NO_LABEL, Batch, Dataset, DataSpec, chunk_rows
from triton_parity.core.errors import InputError, first_line
from triton_parity.core.signature import Array

log = logging.getLogger(__name__)

MAX_READ_BYTES = 1 << 30
MAX_EXPANSION = 200
DAMAGE = (
    *(ValueError, EOFError, OSError, RuntimeError, SyntaxError, TypeError, tokenize.TokenError),
    *(zipfile.BadZipFile, zlib.error),
)


def check_expansion(archive: zipfile.ZipFile, where: object) -> None:
    unpacked = sum(member.file_size for member in archive.infolist())
    packed = sum(member.compress_size for member in archive.infolist())
    if unpacked > MAX_READ_BYTES and unpacked > MAX_EXPANSION * packed:
        raise InputError(
            f"{where} would expand from {packed:,} to {unpacked:,} bytes. "
            f"Above 1 GiB the limit is {MAX_EXPANSION} times.",
            "If it is real data, save it uncompressed.",
        )


class Column:
    """One stored array, read a few rows at a time."""

    def __init__(self, file: IO[bytes], size: int, where: str) -> None:
        self._file, self._where = file, where
        first = np.lib.format.read_magic(file) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0
        shape, self._fortran, self.dtype = read(file)
        self.shape: tuple[int, ...] = shape or (1,)
        self._whole: Array | None = None
        if self.dtype.hasobject:
            raise InputError(
                f"{where} holds pickled Python objects, which are never loaded.",
                "Save it as an array of numbers or of strings.",
            )
        needed = math.prod(self.shape) * self.dtype.itemsize
        if min(self.shape) < 0 or needed > size - file.tell():
            raise InputError(
                f"{where} is cut short: {self.dtype} {list(shape)} needs {needed:,} bytes, "
                f"and it has {size - file.tell():,}."
            )

    @property
    def row_bytes(self) -> int:
        return int(math.prod(self.shape[1:]) * self.dtype.itemsize)

    def _read(self, rows: int) -> Array:
        if rows * self.row_bytes > MAX_READ_BYTES:
            raise InputError(
                f"{self._where} would need {rows * self.row_bytes:,} bytes at once; the limit is "
                "1 GiB.",
                "Store smaller samples, in C order.",
            )
        flat = np.frombuffer(self._file.read(rows * self.row_bytes), self.dtype)
        return flat.reshape((rows, *self.shape[1:]), order="F" if self._fortran else "C")

    def rows(self, count: int) -> Array:
        """The next `count` rows."""
        if not self._fortran:
            return self._read(count)
        whole = self._read(self.shape[0]) if self._whole is None else self._whole
        self._whole = whole[count:]
        return whole[:count]

    def all(self) -> Array:
        return self.rows(self.shape[0])


@contextmanager
def _columns(path: Path, wanted: DataSpec) -> Iterator[tuple[dict[str, Column], Array | None]]:
    """The arrays that feed the inputs, and every sample's class index."""
    try:
        with ExitStack() as stack:
            specs = wanted.signature.inputs
            with path.open("rb") as probe:
                zipped = probe.read(2) == b"PK"
            if not zipped:
                keys = to_inputs.choose_keys(["one array"], wanted, path)
                only = Column(stack.enter_context(path.open("rb")), path.stat().st_size, str(path))
                columns, classes = dict.fromkeys(keys, only), None
            else:
                archive = stack.enter_context(zipfile.ZipFile(path))
                check_expansion(archive, path)
                members = {
                    m.filename[:-4]: m for m in archive.infolist() if m.filename[-4:] == ".npy"
                }

                def column(key: str) -> Column:
                    file = stack.enter_context(archive.open(members[key]))
                    return Column(file, members[key].file_size, f"'{key}' in {path}")

                keys = to_inputs.choose_keys(members, wanted, path)
                columns = {name: column(key) for name, key in keys.items()}
                names: list[str] = []
                for key in set(to_inputs.CLASS_KEYS) & set(members):
                    try:
                        names = _texts(column(key).all())
                    except InputError as error:
                        log.warning("%s Its class names are not used.", error.message)
                stored = to_inputs.label_key(members, keys.values())
                classes = (
                    class_indexes(column(stored).all(), names, wanted, path) if stored else None
                )
            if all(to_inputs.is_one_sample(columns[spec.name].shape, spec) for spec in specs):
                for each in columns.values():
                    each.shape = (1, *each.shape)
            yield columns, classes
    except DAMAGE as error:
        raise InputError(f"Cannot read {path}: {first_line(error)}.", "Save it again.") from None


def _texts(array: Array) -> list[str]:
    return [item.decode() if isinstance(item, bytes) else str(item) for item in array.flat]


def class_indexes(stored: Array, names: list[str], wanted: DataSpec, where: object) -> Array | None:
    """The model's class indexes for labels that are indexes, names or one-hot rows."""
    if not wanted.labelled:
        return None
    if stored.dtype.kind in "SU":
        texts = _texts(stored)
        matched = labels.match_classes(texts, wanted.classes, wanted.class_count, where)
        return None if matched is None else np.array([matched[text] for text in texts])
    if stored.ndim == 2 and stored.shape[1] > 1 and np.isin(stored, (0, 1)).all():
        stored = stored.argmax(1) if (stored.sum(1) == 1).all() else stored
    one_number_each = stored.size == len(stored) and stored.dtype.kind in "fiub"
    known = np.isfinite(stored) if one_number_each else None
    if known is None or (stored[known] % 1 != 0).any():
        log.info("The labels in %s are not classes, so accuracy is not measured.", where)
        return None
    if not known.all():  # As pandas stores a column of classes with gaps.
        log.warning(
            "%d label(s) in %s are NaN or infinite, so those samples count as unlabelled.",
            *(np.count_nonzero(~known), where),
        )
        stored = np.where(known, stored, NO_LABEL)
    indexes = np.maximum(stored.reshape(-1).astype(np.int64), NO_LABEL)
    matched = labels.by_name(names, wanted.classes)
    if names and len(matched) == len(names) and indexes.max(initial=0) < len(names):
        return np.asarray(np.array([*(matched[name] for name in names), NO_LABEL])[indexes])
    return indexes


def open_arrays(path: Path, wanted: DataSpec) -> Dataset:
    with _columns(path, wanted) as (columns, classes):
        counts = {name: column.shape[0] for name, column in columns.items()}
    if classes is not None:
        counts["labels"] = len(classes)
    if len(set(counts.values())) > 1:
        raise InputError(f"The arrays in {path} differ in their number of samples: {counts}.")
    size = min(*counts.values(), wanted.limit or math.inf)

    def read() -> Iterator[Batch]:
        fit = to_inputs.Conformer(wanted, path)
        with _columns(path, wanted) as (columns, classes):
            step = chunk_rows(sum(column.row_bytes for column in columns.values()))
            for start in range(0, int(size), step):
                stop = min(start + step, int(size))
                inputs = fit({name: each.rows(stop - start) for name, each in columns.items()})
                names = tuple(f"{path.name}[{row}]" for row in range(start, stop))
                if classes is None:
                    yield Batch.unlabelled(inputs, names)
                else:
                    yield Batch(inputs, names, classes[start:stop])

    return Dataset(str(path), int(size), read)
