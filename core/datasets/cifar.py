"""Reading CIFAR-10's batch files, binary or pickled. No code in a pickle is run."""

import codecs
import io
import pickle
import pickletools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from triton_parity.core import files
from triton_parity.core.datasets import labels
from triton_parity.core.datasets.batches import Batch, Dataset, DataSpec, rebatch
from triton_parity.core.datasets.to_inputs import InputConverter
from triton_parity.core.errors import InputError, UnavailableError, first_line
from triton_parity.core.signature import Array

MAX_BYTES = 512 * files.MIB
_IMAGE_SHAPE = (3, 32, 32)
_CLASS_COUNT = 10
# A record of the binary format is one byte for the label, then the pixels.
_RECORD_BYTES = 1 + 3 * 32 * 32
_PICKLE_STARTS = (b"\x80", b"(", b"}")


class _NumpyStub:
    """Replaces numpy's constructors while unpickling, and only records their arguments."""

    def __init__(self, *parts: Any) -> None:
        self.parts = parts

    def __setstate__(self, state: Any) -> None:
        self.parts = (*self.parts, *state)

    def last_of(self, kind: type | tuple[type, ...]) -> Any:
        return [part for part in self.parts if isinstance(part, kind)][-1]

    def array(self) -> Array:
        code = self.last_of(_NumpyStub).parts[0]
        dtype = np.dtype(code.decode() if isinstance(code, bytes) else code)
        fortran = any(part is True or part == "F" for part in self.parts)
        flat = np.frombuffer(self.last_of((bytes, bytearray)), dtype)
        return flat.reshape(self.last_of(tuple), order="F" if fortran else "C")


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.split(".")[0] == "numpy":
            return _NumpyStub
        if (module, name) == ("_codecs", "encode"):
            return lambda text, _encoding: codecs.latin_1_encode(text)[0]
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and no code in it is run")


def _unpickle(raw: bytes) -> tuple[Array, Array]:
    for opcode, argument, _ in pickletools.genops(raw):
        # The unpickler allocates its memo up to whatever index it is told.
        if opcode.name.endswith("PUT") and int(argument or 0) > len(raw):
            raise pickle.UnpicklingError("a memo index lies beyond the file")
    loaded = _Unpickler(io.BytesIO(raw), encoding="bytes").load()
    table = {key.decode() if isinstance(key, bytes) else key: loaded[key] for key in loaded}
    stored = table["labels"]
    if not isinstance(stored, _NumpyStub) and any(type(label) is not int for label in stored):
        raise ValueError("its labels are not numbers")
    classes = stored.array() if isinstance(stored, _NumpyStub) else np.array(stored, np.int64)
    return table["data"].array().view(np.uint8).reshape(len(classes), *_IMAGE_SHAPE), classes


def _load(path: Path) -> tuple[Array, Array]:
    """Return a batch file's pixels and labels."""
    raw = files.read_bytes(path, "CIFAR batch", MAX_BYTES)
    if raw and len(raw) % _RECORD_BYTES == 0 and raw[0] < _CLASS_COUNT:
        records = np.frombuffer(raw, np.uint8).reshape(-1, _RECORD_BYTES)
        return records[:, 1:].reshape(-1, *_IMAGE_SHAPE), records[:, 0]
    if not raw.startswith(_PICKLE_STARTS):
        problem = f"its {len(raw):,} bytes are not whole records of {_RECORD_BYTES}"
        raise InputError(f"{path} is not a CIFAR-10 batch: {problem}.")
    try:
        return _unpickle(raw)
    except Exception as error:  # A damaged pickle can raise anything.
        raise InputError(f"{path} is not a CIFAR-10 batch: {first_line(error)}.") from None


def _batch_files(folder: Path) -> list[Path]:
    """Return the test batch of an unpacked CIFAR-10 archive, or else its training batches."""
    for name in ("test_batch", "test_batch.bin", "data_batch_?", "data_batch_?.bin"):
        paths = sorted([*folder.glob(name), *folder.glob(f"cifar-10-batches-*/{name}")])
        if paths:
            return paths[:1] if name.startswith("test") else paths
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
        hint = "Download and unpack it yourself, and pass its folder to --data."
        raise UnavailableError(f"Could not download CIFAR-10: {first_line(error)}", hint) from None
    return root


def is_cifar_folder(path: Path, _head: bytes) -> bool:
    return path.is_dir() and bool(_batch_files(path))


def may_be_batch_file(path: Path, head: bytes) -> bool:
    return path.suffix.lower() == ".bin" or head.startswith(_PICKLE_STARTS) or "batch" in path.name


def open_cifar(source: Path, data_spec: DataSpec) -> Dataset:
    paths = _batch_files(source) if source.is_dir() else [source]
    total = sum(len(_load(path)[1]) for path in paths)
    size = min(total, data_spec.limit or total)
    names = list(labels.read_labels("cifar10"))

    def read() -> Iterator[Batch]:
        remaining = size
        input_name = data_spec.signature.inputs[0].name
        for path in paths:
            pixels, stored = (array[:remaining] for array in _load(path))
            remaining -= len(stored)
            classes = labels.class_indexes(stored, names, data_spec, path)
            rows = tuple(f"{path.name}[{row}]" for row in range(len(stored)))
            whole = Batch({input_name: pixels}, rows, stored if classes is None else classes)
            to_model_inputs = InputConverter(data_spec, path)
            for batch in rebatch([whole], sizes=64):
                yield Batch(to_model_inputs(batch.inputs), batch.names, batch.labels)

    return Dataset(", ".join(map(str, paths)), size, read)
