"""Read a golden file, as a Runner that answers for its recorded inputs."""

import hashlib
import io
import json
import threading
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from triton_parity.core import files, stored_json
from triton_parity.core.datasets import npz
from triton_parity.core.datasets.batches import Batch, Dataset, join_arrays
from triton_parity.core.errors import InputError, UnavailableError, first_line
from triton_parity.core.signature import Array, Arrays
from triton_parity.core.triton import wire
from triton_parity.runtime.runner import (
    Identity,
    Provenance,
    SimulatedErrors,
    count_samples,
    rows,
)
from triton_parity.validate.golden import (
    FORMAT_VERSION,
    HEADER,
    Contents,
    Header,
    RecordedBatch,
    Samples,
    simulation_groups,
)
from triton_parity.validate.tolerance.noise import NoSimulationError

_MAX_CACHED_BATCHES = 16
_MAX_CACHED_BYTES = 256 * files.MIB
_RECORD_AGAIN = "Make one with: validate record MODEL --data DATA --output FILE"


def _sample_hashes(inputs: Arrays) -> list[bytes]:
    digests = [hashlib.blake2b(digest_size=16) for _ in range(count_samples(inputs))]
    for name in sorted(inputs):
        for row, digest in enumerate(digests):
            digest.update(str(inputs[name].shape[1:]).encode())
            digest.update(wire.encode_tensor(inputs[name][row : row + 1]))
    return [digest.digest() for digest in digests]


def _join_answers(parts: Sequence[Arrays]) -> dict[str, Array]:
    """Join samples' simulated answers. Leave out an output that they do not have in one shape."""
    return {
        name: np.concatenate([part[name] for part in parts])
        for name, first in parts[0].items()
        if all(name in part and part[name].shape == first.shape for part in parts)
    }


class Recording:
    """A golden file as a Runner. It answers only for samples that `dataset` has already read."""

    def __init__(self, archive: zipfile.ZipFile, path: Path) -> None:
        self._archive = archive
        self._path = path
        self._lock = threading.Lock()
        # By a sample's hash, the number of its batch and its row.
        self._index: dict[bytes, tuple[int, int]] = {}
        self._cached: dict[int, RecordedBatch] = {}  # By number, the most recently used last.
        fields = files.parse_versioned(archive.read(HEADER), path, FORMAT_VERSION)
        with stored_json.reading(path, _RECORD_AGAIN):
            header = self.header = stored_json.convert(fields, Header)
            contents = self._contents = stored_json.convert(fields, Contents)
            stored_json.check_signature(header.signature)
            stored_json.check_preprocessing(header.preprocessing)
            if header.meaning:
                stored_json.check_preprocessing(header.meaning.preprocessing)
            has_room_for_twins = 0 <= contents.twins <= len(archive.filelist)
            if not contents.batches or min(contents.sizes) < 1 or not has_room_for_twins:
                raise stored_json.DamageError("`batches` or `twins` is out of range")
        self.signature = header.signature
        self.identity = Identity(
            header.name,
            header.version,
            location=f"recorded in {path}",
            device=header.device,
            sha256=header.sha256,
            timed=False,
            stated_provenance=Provenance(
                description="recorded answers",
                preprocessing=header.preprocessing,
                labels=header.classes,
                weights_sha256=header.weights_sha256,
                libraries=contents.libraries,
                task=header.task,
                output_kinds=header.output_kinds,
            ),
            stated_meaning=header.meaning,
            fixed_data=self.dataset,
            fixed_edges=self.edges,
            stored_simulation=self.simulated_errors,
        )

    def dataset(self, limit: int | None) -> Dataset:
        """Return the recorded inputs, or the first `limit` of them."""
        total = sum(self._contents.batches)
        size = min(total, limit or total)

        def read() -> Iterator[Batch]:
            left = size
            for number in range(len(self._contents.batches)):
                batch = self._indexed(number)
                yield batch.take(range(min(left, len(batch))))
                left -= len(batch)
                if left <= 0:
                    return

        header = self.header
        description, notes = f"{header.data}, from {self._path}", dict(header.notes)
        return Dataset(description, size, read, header.generated, notes=notes)

    def edges(self) -> dict[str, Batch]:
        numbered = enumerate(self._contents.edges, len(self._contents.batches))
        return {title: self._indexed(number) for number, title in numbered}

    def _indexed(self, number: int) -> Batch:
        batch = self._batch(number).batch
        for row, key in enumerate(_sample_hashes(batch.inputs)):
            self._index[key] = (number, row)
        return batch

    def run(self, inputs: Arrays) -> dict[str, Array]:
        return join_arrays([rows(each.outputs, row) for each, row in self._look_up(inputs)])

    def simulated_errors(self, inputs: Arrays) -> SimulatedErrors:
        if not self._contents.twins:
            raise NoSimulationError("the golden file holds no simulated FP16 errors")
        outputs, errors, answers = [], [], []  # Each has an item for each sample.
        for recorded, row in self._look_up(inputs):
            assert recorded.simulated
            outputs.append(rows(recorded.outputs, row))
            errors.append([rows(each, row) for each in recorded.simulated.errors])
            answers.append([rows(each, row) for each in recorded.simulated.answers])
        return SimulatedErrors(
            join_arrays(outputs),
            [join_arrays(samples) for samples in zip(*errors, strict=True)],
            [_join_answers(samples) for samples in zip(*answers, strict=True)],
            self._contents.fp16_sums,
        )

    def _look_up(self, inputs: Arrays) -> Iterator[tuple[RecordedBatch, list[int]]]:
        """Yield each sample's batch and row. The row is a list, so that taking it makes a copy."""
        for key in _sample_hashes(inputs):
            if key not in self._index:
                raise UnavailableError(f"{self._path} holds no answer for that input.")
            number, row = self._index[key]
            yield self._batch(number), [row]

    def _batch(self, number: int) -> RecordedBatch:
        """Return a batch, through a cache of bounded size that always holds the latest."""
        with self._lock:
            cached = self._cached
            if number in cached:
                cached[number] = cached.pop(number)
                return cached[number]
            recorded = cached[number] = self._read_batch(number)
            while len(cached) > 1 and self._cache_is_full():
                del cached[next(iter(cached))]
            return recorded

    def _cache_is_full(self) -> bool:
        size = sum(each.nbytes for each in self._cached.values())
        return size > _MAX_CACHED_BYTES or len(self._cached) > _MAX_CACHED_BATCHES

    def _read_batch(self, number: int) -> RecordedBatch:
        with _reading(self._path):
            raw = self._archive.read(f"{number}/samples.json")
            samples = stored_json.convert(json.loads(raw), Samples)
            if not len(samples.names) == len(samples.labels) == self._contents.sizes[number]:
                raise ValueError(f"batch {number} lacks a name or a label for each sample")
            inputs, outputs = self._read_group(number, "input"), self._read_group(number, "output")
            return RecordedBatch(
                Batch(inputs, samples.names, np.array(samples.labels, np.int64)),
                outputs,
                self._read_simulated(number, outputs) if self._contents.twins else None,
            )

    def _read_simulated(self, number: int, outputs: dict[str, Array]) -> SimulatedErrors:
        contents = self._contents
        groups = simulation_groups(contents.twins, fp16_sums=contents.fp16_sums)
        errors = [self._read_group(number, group) for group in groups]
        answers = []
        if contents.twin_answers:
            answers = [self._read_group(number, f"{each}-answer", partial=True) for each in groups]
        return SimulatedErrors(outputs, errors, answers, contents.fp16_sums)

    def _read_group(self, number: int, group: str, *, partial: bool = False) -> dict[str, Array]:
        """Read an array for each input or output. With `partial`, some may be absent."""
        specs = self.signature.inputs if group == "input" else self.signature.outputs
        members = {spec.name: f"{number}/{group}-{index}" for index, spec in enumerate(specs)}
        arrays = {
            name: self._read_array(member)
            for name, member in members.items()
            if not partial or self._has_array(member)
        }
        if any(len(array) != self._contents.sizes[number] for array in arrays.values()):
            raise ValueError(f"batch {number} has another size than the header says")
        return arrays

    def _has_array(self, name: str) -> bool:
        return any(name + suffix in self._archive.NameToInfo for suffix in (".npy", ".strings"))

    def _read_array(self, name: str) -> Array:
        if f"{name}.strings" in self._archive.NameToInfo:
            return wire.decode(self._archive.read(f"{name}.strings"))[1][""]
        raw = self._archive.read(f"{name}.npy")
        return npz.StoredArray(io.BytesIO(raw), len(raw), f"{name} in {self._path}").all()


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (*npz.READ_ERRORS, KeyError, AttributeError, OverflowError) as error:
        message = f"{path} is not a golden file, or is damaged: {first_line(error)}"
        raise InputError(message, _RECORD_AGAIN) from None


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
