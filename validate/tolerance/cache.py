"""Remembering the twins' errors, so that a repeat run on the same reference and data needs no
torch.

The key covers all that the errors depend on, so deleting the cache changes nothing but the time.
"""

import hashlib
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from triton_parity.core import files
from triton_parity.core.datasets import npz
from triton_parity.core.repository.manifest import library_versions
from triton_parity.core.repository.store import Artifact
from triton_parity.core.signature import Arrays
from triton_parity.core.triton import config as configs
from triton_parity.core.triton import wire
from triton_parity.validate.tolerance.simulated_errors import Rounded, Rounding

MAX_ENTRIES, MAX_ENTRY_BYTES = 512, 2 * files.MIB


class CachedRounding:
    def __init__(
        self, artifact: Artifact, keep: Sequence[str], make: Callable[[], Rounding]
    ) -> None:
        self._make = make
        self._rounding: Rounding | None = None
        self._folder = files.cache_folder() / "twins"
        code = sorted(Path(str(resources.files("triton_parity.runtime"))).rglob("*.py"))
        facts = [
            files.sha256(artifact.path),
            configs.render(artifact.config),
            keep,
            library_versions(),
        ]
        self._key = hashlib.sha256(json.dumps([facts, list(map(files.sha256, code))]).encode())

    def __call__(self, inputs: Arrays) -> Rounded:
        key = self._key.copy()
        key.update(wire.encode_request(inputs)[0])
        path = self._folder / f"{key.hexdigest()}.npz"
        with suppress(*npz.DAMAGE, KeyError), path.open("rb") as file, np.load(file) as stored:
            names, groups = stored["names"].tolist(), range(int(stored["groups"]))
            base, *errors = ({n: stored[f"{g}-{at}"] for at, n in enumerate(names)} for g in groups)
            return Rounded(base, errors)
        self._rounding = self._rounding or self._make()
        found = self._rounding(inputs)
        with suppress(OSError):
            self._store(path, found)
        return found

    def _store(self, path: Path, found: Rounded) -> None:
        groups = [found.base, *found.errors]
        named: dict[str, Any] = {
            f"{g}-{at}": group[name]
            for g, group in enumerate(groups)
            for at, name in enumerate(found.base)
        }
        if sum(a.nbytes for a in named.values()) > MAX_ENTRY_BYTES or any(
            a.dtype.hasobject for a in named.values()
        ):
            return
        with files.replacing(path) as temporary, temporary.open("wb") as file:
            np.savez(file, names=list(found.base), groups=len(groups), **named)
        entries = list(self._folder.glob("*.npz"))
        if len(entries) > MAX_ENTRIES:
            for old in sorted(entries, key=lambda entry: entry.stat().st_mtime)[: MAX_ENTRIES // 2]:
                old.unlink()
