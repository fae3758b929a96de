"""A disk cache of simulated errors, so that repeating a comparison needs no torch.

The key covers everything that the errors depend on, so deleting the cache changes only the time.
"""

import hashlib
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import metadata, resources
from pathlib import Path
from typing import Any

import numpy as np

from triton_parity.core import files
from triton_parity.core.datasets import npz
from triton_parity.core.repository import model_files
from triton_parity.core.repository.manifest import library_versions
from triton_parity.core.repository.store import Artifact
from triton_parity.core.signature import Arrays
from triton_parity.core.triton import config as configs
from triton_parity.core.triton import wire
from triton_parity.runtime.runner import SimulatedErrors, Simulation
from triton_parity.runtime.simulation.twin import Twin

_MAX_ENTRIES = 512
_MAX_ENTRY_BYTES = 2 * files.MIB


def source_files() -> list[Path]:
    """Return the files of our own code that simulated errors can depend on."""
    packages = ("core", "runtime", "validate.tolerance")
    folders = [Path(str(resources.files(f"triton_parity.{name}"))) for name in packages]
    return [path for folder in folders for path in sorted(folder.rglob("*.py"))]


def may_hold(artifact: Artifact) -> bool:
    """Return whether the cache was written to after the model's file, so may have its errors."""
    with suppress(OSError):
        return (files.cache_folder() / "twins").stat().st_mtime >= artifact.path.stat().st_mtime
    return False


def _onnx_runtime_version() -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version("onnxruntime")
    return None


class CachedSimulation:
    """A Simulation that calls `build` only once an input is missing from the cache."""

    def __init__(
        self,
        artifact: Artifact,
        twin: Twin,
        build: Callable[[], Simulation],
        calibration: Sequence[Arrays] = (),
    ) -> None:
        self._build = build
        self._simulation: Simulation | None = None
        self._folder = files.cache_folder() / "twins"
        depends_on = [
            model_files.sha256(artifact.path),
            configs.render(artifact.config),
            repr(twin),
            library_versions(),
            _onnx_runtime_version(),
            [files.sha256(path) for path in source_files()],
        ]
        self._key = hashlib.sha256(json.dumps(depends_on).encode())
        for inputs in calibration:
            self._key.update(wire.encode_request(inputs)[0])

    def __call__(self, inputs: Arrays) -> SimulatedErrors:
        key = self._key.copy()
        key.update(wire.encode_request(inputs)[0])
        path = self._folder / f"{key.hexdigest()}.npz"
        with suppress(*npz.READ_ERRORS, KeyError):
            return _read(path)
        self._simulation = self._simulation or self._build()
        simulated = self._simulation(inputs)
        with suppress(OSError):
            _write(path, simulated)
        return simulated


def _read(path: Path) -> SimulatedErrors:
    with path.open("rb") as file, np.load(file) as stored:
        names = stored["names"].tolist()
        fp32_outputs, *groups = (
            {
                name: stored[key]
                for index, name in enumerate(names)
                if (key := f"{group}-{index}") in stored
            }
            for group in range(int(stored["groups"]))
        )
        count, has_fp16_sums = int(stored["simulations"]), bool(stored["fp16_sums"])
    return SimulatedErrors(fp32_outputs, groups[:count], groups[count:], has_fp16_sums)


def _write(path: Path, simulated: SimulatedErrors) -> None:
    """Store an entry, unless it is large or holds strings. A full cache loses its older half."""
    names = list(simulated.fp32_outputs)
    groups = [simulated.fp32_outputs, *simulated.errors, *simulated.answers]
    arrays: dict[str, Any] = {
        f"{number}-{index}": group[name]
        for number, group in enumerate(groups)
        for index, name in enumerate(names)
        if name in group
    }
    is_large = sum(array.nbytes for array in arrays.values()) > _MAX_ENTRY_BYTES
    if is_large or any(array.dtype.hasobject for array in arrays.values()):
        return
    with files.replacing(path) as temporary, temporary.open("wb") as file:
        np.savez(
            file,
            names=names,
            groups=len(groups),
            simulations=len(simulated.errors),
            fp16_sums=simulated.last_has_fp16_sums,
            **arrays,
        )
    entries = list(path.parent.glob("*.npz"))
    if len(entries) > _MAX_ENTRIES:
        entries.sort(key=lambda entry: entry.stat().st_mtime)
        for entry in entries[: _MAX_ENTRIES // 2]:
            entry.unlink()
