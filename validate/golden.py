"""Golden files: inputs with the reference's answers, which stand in for the reference and the data.

A zip of `golden.json` and, for each batch, a folder of `.npy` arrays. Nothing in it is pickled.
In the file, `twin` is the word for a simulated FP16 model.
"""

import json
import os
import zipfile
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

from triton_parity.core import files
from triton_parity.core.datasets.batches import Batch
from triton_parity.core.datasets.preprocessing import Preprocessing
from triton_parity.core.errors import InputError
from triton_parity.core.repository.manifest import library_versions, now
from triton_parity.core.repository.store import Repository
from triton_parity.core.signature import Array, Signature
from triton_parity.core.triton import wire
from triton_parity.runtime.runner import (
    Meaning,
    SimulatedErrors,
)
from triton_parity.validate import places

FORMAT_VERSION = 1
HEADER = "golden.json"
SUFFIX = ".golden"


@dataclass(frozen=True, kw_only=True)
class Header:
    """The model and the data that were recorded. `generated` is true for random inputs."""

    name: str
    version: str | None = None
    device: str = "unknown"
    sha256: str | None = None
    weights_sha256: str | None = None
    signature: Signature
    preprocessing: Preprocessing | None = None
    classes: tuple[str, ...] = ()
    meaning: Meaning | None = None  # The model's own. Options can change the two fields above.
    data: str = "recorded data"
    generated: bool
    task: str | None = None
    output_kinds: dict[str, str] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)  # The data's, complete once they are read.


@dataclass(frozen=True)
class Contents:
    """The rest of `golden.json`: the size of each batch, and which simulations every batch has."""

    batches: tuple[int, ...]
    twins: int = 0  # The number of ordinary simulations. Earlier releases read only these.
    fp16_sums: bool = False  # Whether there is one more, with FP16 sums.
    twin_answers: bool = False  # Whether `SimulatedErrors.answers` were stored.
    # Batches that follow those of the data, made from them at other sizes: titles and sizes.
    edges: dict[str, int] = field(default_factory=dict)
    libraries: dict[str, str] = field(default_factory=dict)

    @property
    def sizes(self) -> tuple[int, ...]:
        return (*self.batches, *self.edges.values())


@dataclass(frozen=True)
class Samples:
    """A batch's `samples.json`."""

    names: tuple[str, ...]
    labels: tuple[int, ...]


@dataclass(frozen=True)
class RecordedBatch:
    batch: Batch
    outputs: dict[str, Array]
    simulated: SimulatedErrors | None = None
    edge: str | None = None  # The title of the edge that it is, if it is not of the data.

    @property
    def nbytes(self) -> int:
        groups = [self.batch.inputs, self.outputs]
        if self.simulated:
            groups += [*self.simulated.errors, *self.simulated.answers]
        return sum(array.nbytes for group in groups for array in group.values())


def _ordinary_count(simulated: SimulatedErrors | None) -> int:
    if simulated is None:
        return 0
    return len(simulated.errors) - 1 if simulated.last_has_fp16_sums else len(simulated.errors)


def simulation_groups(twins: int, *, fp16_sums: bool) -> list[str]:
    """Return the name under which each simulation's arrays are stored."""
    groups = [f"twin{index}" for index in range(twins)]
    return [*groups, "sums"] if fp16_sums else groups


def names_golden_file(model: object, repo: Repository) -> bool:
    """Return whether a model argument is the path of a golden file, and not a model's name."""
    if not isinstance(model, str):
        return isinstance(model, os.PathLike)
    if "://" in model:
        return False
    if model.endswith(SUFFIX):
        return True
    if places.has_place(model):
        return False
    if "/" in model or os.sep in model:
        return True
    return Path(model).is_file() and not (repo.path / model).is_dir()


def write(path: files.StrPath, header: Header, batches: Iterable[RecordedBatch]) -> int:
    """Write a golden file, and return its number of samples. A failure keeps an earlier file."""
    sizes: list[int] = []
    edges: dict[str, int] = {}
    twins: list[int] = []
    has_fp16_sums, has_answers = [], []
    with (
        files.replacing(path) as temporary,
        zipfile.ZipFile(temporary, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
    ):
        for recorded in batches:
            simulated = recorded.simulated
            if recorded.edge and simulated is None and all(twins):
                continue  # It would cost the data their simulated errors.
            _write_batch(archive, len(sizes) + len(edges), recorded, header.signature)
            if recorded.edge:
                edges[recorded.edge] = len(recorded.batch)
            else:
                sizes.append(len(recorded.batch))
            twins.append(_ordinary_count(simulated))
            has_fp16_sums.append(bool(simulated and simulated.last_has_fp16_sums))
            has_answers.append(bool(simulated and simulated.answers))
        if not sizes:
            raise InputError("The data hold no samples.")
        fields = {
            "format_version": FORMAT_VERSION,
            **asdict(header),
            "batches": sizes,
            "edges": edges,
            "twins": min(twins),
            "fp16_sums": all(has_fp16_sums),
            "twin_answers": all(has_answers),
            "libraries": library_versions(),
            "created": now(),
        }
        archive.writestr(HEADER, json.dumps(fields, indent=2))
    return sum(sizes)


def _write_batch(
    archive: zipfile.ZipFile, number: int, recorded: RecordedBatch, signature: Signature
) -> None:
    groups = {"input": recorded.batch.inputs, "output": recorded.outputs}
    if simulated := recorded.simulated:
        count = _ordinary_count(simulated)
        names = simulation_groups(count, fp16_sums=simulated.last_has_fp16_sums)
        groups.update(zip(names, simulated.errors, strict=True))
        groups.update(zip((f"{name}-answer" for name in names), simulated.answers, strict=False))
    for group, arrays in groups.items():
        specs = signature.inputs if group == "input" else signature.outputs
        for index, spec in enumerate(specs):
            if spec.name in arrays:
                _write_array(archive, f"{number}/{group}-{index}", arrays[spec.name])
    samples = {"names": recorded.batch.names, "labels": recorded.batch.labels.tolist()}
    archive.writestr(f"{number}/samples.json", json.dumps(samples))


def _write_array(archive: zipfile.ZipFile, name: str, array: Array) -> None:
    if array.dtype.hasobject:
        archive.writestr(f"{name}.strings", wire.encode_request({"": array})[0])
        return
    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
        np.save(member, array, allow_pickle=False)
