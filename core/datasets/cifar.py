"""CIFAR-10's own batch files. Their pickles are parsed, and none of their code is run."""

import codecs
import io
import pickle
import pickletools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from triton_parity.core import files
from triton_parity.core.datasets import labels, npz
from triton_parity.core.datasets.batches import Batch, Dataset, DataSpec, rebatch
from triton_parity.core.datasets.to_inputs import Conformer
from triton_parity.core.errors import InputError, UnavailableError, first_line
from triton_parity.core.signature import Array

MAX_BYTES = 512 * files.MIB
RECORD = 1 + 3 * 32 * 32


class _Inert:
    """Stands in for numpy's constructors, and only keeps what it is given."""

    def __init__(self, *parts: Any) -> None:
        self.parts = parts

    def __setstate__(self, state: Any) -> None:
        self.parts = (*self.parts, *state)

    def one(self, kind: type | tuple[type, ...]) -> Any:
        return [part for part in self.parts if isinstance(part, kind)][-1]

    def array(self) -> Array:
        code = self.one(_Inert).parts[0]
        dtype = np.dtype(code.decode() if isinstance(code, bytes) else code)
        fortran = any(part is True or part == "F" for part in self.parts)
        flat = np.frombuffer(self.one((bytes, bytearray)), dtype)
        return flat.reshape(self.one(tuple), order="F" if fortran else "C")


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.split(".")[0] == "numpy":
            return _Inert
        if (module, name) == ("_codecs", "encode"):
            return lambda text, _encoding: codecs.latin_1_encode(text)[0]
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and no code in it is run")


def _unpickle(raw: bytes) -> tuple[Array, Array]:
    for opcode, argument, _ in pickletools.genops(raw):
        # The unpickler allocates its memo up to whatever index it is told.
        if opcode.name.endswith("PUT") and int(argument or 0) > len(raw):
            raise pickle.UnpicklingError("a memo index lies beyond the file")
    found = _Unpickler(io.BytesIO(raw), encoding="bytes").load()
    table = {key.decode() if isinstance(key, bytes) else key: found[key] for key in found}
    stored = table["labels"]
    if not isinstance(stored, _Inert) and any(type(label) is not int for label in stored):
        raise ValueError("its labels are not numbers")
    classes = stored.array() if isinstance(stored, _Inert) else np.array(stored, np.int64)
    return table["data"].array().view(np.uint8).reshape(len(classes), 3, 32, 32), classes


def _load(path: Path) -> tuple[Array, Array]:
    raw = files.read_bytes(path, "CIFAR batch", MAX_BYTES)
    if raw and len(raw) % RECORD == 0 and raw[0] < 10:
        records = np.frombuffer(raw, np.uint8).reshape(-1, RECORD)
        return records[:, 1:].reshape(-1, 3, 32, 32), records[:, 0]
    if not raw.startswith((b"\x80", b"(", b"}")):
        raise InputError(
            f"{path} is no CIFAR-10 batch: its {len(raw):,} bytes are not whole "
            f"records of {RECORD}."
        )
    try:
        return _unpickle(raw)
    except Exception as error:  # A damaged pickle can raise anything.
        raise InputError(f"{path} is no CIFAR-10 batch: {first_line(error)}.") from None


def batch_files(folder: Path) -> list[Path]:
    """The test batch of an unpacked CIFAR-10 archive, or else its training batches."""
    for name in ("test_batch", "test_batch.bin", "data_batch_?", "data_batch_?.bin"):
        if found := sorted([*folder.glob(name), *folder.glob(f"cifar-10-batches-*/{name}")]):
            return found[:1] if name.startswith("test") else found
    return []


def download() -> Path:
    from torchvision.datasets import CIFAR10

    root = files.cache_folder() / "cifar10"
    try:
        CIFAR10(root, train=False, download=True)
    except (OSError, RuntimeError) as error:
        if isinstance(error, OSError) and files.is_disk_full(error):
            hint = "Free some space, or point TRITON_PARITY_CACHE at another disk."
            raise files.DiskFullError(f"CIFAR-10 to {root}", error, hint) from None
        raise UnavailableError(
            f"Could not download CIFAR-10: {first_line(error)}",
            "Download and unpack it yourself, and pass its folder to --data.",
        ) from None
    return root


def open_cifar(paths: Sequence[Path], wanted: DataSpec) -> Dataset:
    total = sum(len(_load(path)[1]) for path in paths)
    size = min(total, wanted.limit or total)
    names = list(labels.read_labels("cifar10"))

    def read() -> Iterator[Batch]:
        left = size
        key = wanted.signature.inputs[0].name
        for path in paths:
            pixels, stored = (array[:left] for array in _load(path))
            left -= len(stored)
            classes = npz.class_indexes(stored, names, wanted, path)
            rows = tuple(f"{path.name}[{row}]" for row in range(len(stored)))
            whole = Batch({key: pixels}, rows, stored if classes is None else classes)
            fit = Conformer(wanted, path)
            for batch in rebatch([whole], 64):
                yield Batch(fit(batch.inputs), batch.names, batch.labels)

    return Dataset(", ".join(map(str, paths)), size, read)
