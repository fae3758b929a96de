"""Golden files: inputs with the reference's answers, which stand in for the reference and the data.

A zip of `golden.json` and, for each batch, a folder of `.npy` arrays. Nothing in it is pickled.
"""

import functools
import hashlib
import io
import json
import os
import threading
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

from triton_parity.core import files, stored_json
from triton_parity.core.datasets import npz
from triton_parity.core.datasets.batches import Batch, Dataset, join_arrays
from triton_parity.core.datasets.preprocessing import Preprocessing
from triton_parity.core.errors import InputError, UnavailableError, first_line
from triton_parity.core.repository.manifest import library_versions, now
from triton_parity.core.repository.store import Repository
from triton_parity.core.signature import Array, Arrays, Signature
from triton_parity.core.triton import wire
from triton_parity.runtime.runner import Identity, count_samples, rows
from triton_parity.validate.tolerance.simulated_errors import Rounded

FORMAT_VERSION = 1
HEADER = "golden.json"
SUFFIX = ".golden"
_RECORD_AGAIN = "Make one with: validate record MODEL --data DATA --output FILE"


@dataclass(frozen=True)
class Header:
    name: str
    version: str | None
    device: str
    sha256: str | None
    weights_sha256: str | None
    signature: Signature
    preprocessing: Preprocessing | None
    classes: tuple[str, ...]
    data: str
    generated: bool


@dataclass(frozen=True)
class _Contents:
    """The rest of `golden.json`: the size of each batch, and how many twins' errors it has."""

    batches: tuple[int, ...]
    twins: int
    libraries: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class _Samples:
    """A batch's `samples.json`."""

    names: tuple[str, ...]
    labels: tuple[int, ...]


@dataclass(frozen=True)
class Entry:
    batch: Batch
    outputs: dict[str, Array]
    twin_errors: list[dict[str, Array]]


def names_golden_file(model: object, repo: Repository) -> bool:
    """Whether a model, as a command or `compare` is given it, is the path of a golden file."""
    if not isinstance(model, str):
        return isinstance(model, os.PathLike)
    if "://" in model:
        return False
    if "/" in model or os.sep in model or model.endswith(SUFFIX):
        return True
    return Path(model).is_file() and not (repo.path / model).is_dir()


def write(path: files.StrPath, header: Header, entries: Iterable[Entry]) -> int:
    """Returns the number of samples. A failure leaves an earlier file as it was."""
    sizes: list[int] = []
    twins = 0
    with (
        files.replacing(path) as temporary,
        zipfile.ZipFile(temporary, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
    ):
        for number, entry in enumerate(entries):
            groups = {"input": entry.batch.inputs, "output": entry.outputs}
            groups |= {f"twin{at}": errors for at, errors in enumerate(entry.twin_errors)}
            for group, named in groups.items():
                specs = header.signature.inputs if group == "input" else header.signature.outputs
                for at, spec in enumerate(specs):
                    _write_array(archive, f"{number}/{group}-{at}", named[spec.name])
            about = {"names": entry.batch.names, "labels": entry.batch.labels.tolist()}
            archive.writestr(f"{number}/samples.json", json.dumps(about))
            twins = min(twins, len(entry.twin_errors)) if sizes else len(entry.twin_errors)
            sizes.append(len(entry.batch))
        if not sizes:
            raise InputError("The data hold no samples.")
        fields = {
            "format_version": FORMAT_VERSION,
            **asdict(header),
            "batches": sizes,
            "twins": twins,
        }
        fields |= {"libraries": library_versions(), "created": now()}
        archive.writestr(HEADER, json.dumps(fields, indent=2))
    return sum(sizes)


def _write_array(archive: zipfile.ZipFile, name: str, array: Array) -> None:
    if array.dtype.hasobject:
        archive.writestr(f"{name}.strings", wire.encode_request({"": array})[0])
        return
    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
        np.save(member, array, allow_pickle=False)


def _keys(inputs: Arrays) -> list[bytes]:
    digests = [hashlib.blake2b(digest_size=16) for _ in range(count_samples(inputs))]
    for name in sorted(inputs):
        for row, digest in enumerate(digests):
            digest.update(str(inputs[name].shape[1:]).encode())
            digest.update(wire.encode_tensor(inputs[name][row : row + 1]))
    return [digest.digest() for digest in digests]


class Recording:
    """A Runner that answers for the samples that it holds, once they have been read."""

    def __init__(self, archive: zipfile.ZipFile, path: Path) -> None:
        self._archive, self._path, self._lock = archive, path, threading.Lock()
        self._places: dict[bytes, tuple[int, int]] = {}
        self._entry = functools.lru_cache(8)(self._read_entry)
        fields = files.parse_versioned(archive.read(HEADER), path, FORMAT_VERSION)
        with stored_json.reading(path, _RECORD_AGAIN):
            self.header = stored_json.convert(fields, Header)
            contents = stored_json.convert(fields, _Contents)
            stored_json.check_signature(self.header.signature)
            stored_json.check_preprocessing(self.header.preprocessing)
            if min(contents.batches, default=0) < 1 or contents.twins < 0:
                raise stored_json.DamageError("its counts of samples and twins are out of range")
        self._sizes = contents.batches
        self.twins = contents.twins
        self.libraries = contents.libraries
        self.signature = self.header.signature
        own = self.header
        self.identity = Identity(
            own.name, own.version, f"recorded in {path}", own.device, own.sha256, timed=False
        )

    def _array(self, name: str) -> Array:
        if f"{name}.strings" in self._archive.NameToInfo:
            return wire.decode(self._archive.read(f"{name}.strings"))[1][""]
        raw = self._archive.read(f"{name}.npy")
        return npz.Column(io.BytesIO(raw), len(raw), f"{name} in {self._path}").all()

    def _read_entry(self, number: int) -> Entry:
        def group(name: str) -> dict[str, Array]:
            specs = self.signature.inputs if name == "input" else self.signature.outputs
            found = {
                spec.name: self._array(f"{number}/{name}-{at}") for at, spec in enumerate(specs)
            }
            if any(len(array) != self._sizes[number] for array in found.values()):
                raise ValueError(f"batch {number} has another size than the header says")
            return found

        with self._lock, _reading(self._path):
            raw = self._archive.read(f"{number}/samples.json")
            about = stored_json.convert(json.loads(raw), _Samples)
            if not len(about.names) == len(about.labels) == self._sizes[number]:
                raise ValueError(f"batch {number} lacks a name or a label for each sample")
            batch = Batch(group("input"), about.names, np.array(about.labels, np.int64))
            return Entry(batch, group("output"), [group(f"twin{at}") for at in range(self.twins)])

    def dataset(self, limit: int | None) -> Dataset:
        size = min(sum(self._sizes), limit or sum(self._sizes))

        def read() -> Iterator[Batch]:
            left = size
            for number in range(len(self._sizes)):
                batch = self._entry(number).batch
                self._places |= {key: (number, row) for row, key in enumerate(_keys(batch.inputs))}
                yield batch.take(range(min(left, len(batch))))
                if (left := left - len(batch)) <= 0:
                    return

        return Dataset(f"{self.header.data}, from {self._path}", size, read, self.header.generated)

    def _find(self, inputs: Arrays, twin: int | None) -> dict[str, Array]:
        parts = []
        for key in _keys(inputs):
            if key not in self._places:
                raise UnavailableError(f"{self._path} holds no answer for that input.")
            number, row = self._places[key]
            entry = self._entry(number)
            parts.append(rows(entry.outputs if twin is None else entry.twin_errors[twin], [row]))
        return join_arrays(parts)

    def run(self, inputs: Arrays) -> dict[str, Array]:
        return self._find(inputs, None)

    def rounding(self, inputs: Arrays) -> Rounded:
        return Rounded(self.run(inputs), [self._find(inputs, at) for at in range(self.twins)])


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (*npz.DAMAGE, KeyError, AttributeError, OverflowError) as error:
        raise InputError(
            f"{path} is no golden file, or is damaged: {first_line(error)}",
            _RECORD_AGAIN,
        ) from None


@contextmanager
def opened(path: Path) -> Iterator[Recording]:
    path = files.require_file(path, "golden file")
    files.refuse_lfs_pointer(path, "golden file")
    with _reading(path):
        archive = zipfile.ZipFile(path)
    with archive:
        with _reading(path):
            npz.check_expansion(archive, path)
            if max(member.file_size for member in archive.infolist()) > 2 * npz.MAX_READ_BYTES:
                raise ValueError("one batch is above 2 GiB")
            recording = Recording(archive, path)
        yield recording
