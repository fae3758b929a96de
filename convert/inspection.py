"""`convert inspect`: what a model file is, with no GPU, no torch and no unpickling."""

from dataclasses import dataclass
from pathlib import Path

from triton_parity.core import files
from triton_parity.core.repository import manifest as manifests
from triton_parity.core.repository import store
from triton_parity.core.repository.manifest import Manifest
from triton_parity.core.repository.store import Repository
from triton_parity.runtime import formats
from triton_parity.runtime.formats import archives, detect
from triton_parity.runtime.formats.format import Contents
from triton_parity.runtime.formats.tensorrt_engine import EngineInfo


@dataclass(frozen=True)
class FileInfo:
    """`forward` is the method as TorchScript declares it. `pickled` are the classes that
    unpickling would call. `manifest` is the one beside the file, if it is this file's."""

    path: str
    kind: str
    description: str
    size: int
    sha256: str
    forward: str | None = None
    engines: tuple[EngineInfo, ...] = ()
    pickled: tuple[str, ...] = ()
    tensors: int | None = None
    manifest: Manifest | None = None


def inspect(path: files.StrPath, *, repo: files.StrPath = store.DEFAULT) -> FileInfo:
    """`path` is a file, a model's or a version's folder, or a model's name."""
    file = _locate(files.as_path(path, "model"), Repository(repo))
    kind, digest = detect.kind_of(file), files.sha256(file)
    beside = file.with_name(manifests.FILE)
    # Another tool's manifest.json does not hold this file's hash.
    is_ours = beside.is_file() and digest.encode() in beside.read_bytes()
    manifest = Manifest.read(beside) if is_ours else None
    file_format = formats.named(kind)
    contents = file_format.describe(file) if file_format else Contents()
    return FileInfo(
        str(file),
        kind,
        detect.DESCRIPTIONS[kind],
        file.stat().st_size,
        digest,
        contents.forward,
        contents.engines,
        _pickled(file) if kind == "checkpoint" else (),
        len(detect.safetensors_names(file)) if kind == "safetensors" else None,
        manifest if manifest and manifest.sha256 == digest else None,
    )


def _locate(path: Path, repo: Repository) -> Path:
    if path.is_dir():
        folder = path.resolve()
        if folder.name.isdecimal():
            return Repository(folder.parents[1]).get(f"{folder.parent.name}:{folder.name}").path
        return Repository(folder.parent).get(folder.name).path
    named = not path.exists() and str(path).partition(":")[0] in repo.names()
    return repo.get(str(path)).path if named else path


def _pickled(file: Path) -> tuple[str, ...]:
    with file.open("rb") as stream:
        zipped = stream.read(2) == b"PK"
        stream.seek(0)
        # The old format is five pickles in a row, and then the tensors.
        sources = (
            [raw for _, raw in archives.members(file, "/data.pkl")] if zipped else [stream] * 4
        )
        names = {
            text
            for each in sources
            for sort, text in archives.pickled_words(each)
            if sort == "global"
        }
    return tuple(sorted(names))
