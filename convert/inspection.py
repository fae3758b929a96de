"""`convert inspect`: describing a model file, with no GPU, no torch and no unpickling."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from triton_parity.core import files
from triton_parity.core.datasets.processor import Processor
from triton_parity.core.repository import manifest as manifests
from triton_parity.core.repository import model_files, store
from triton_parity.core.repository.manifest import Manifest
from triton_parity.core.repository.store import Repository
from triton_parity.runtime import formats
from triton_parity.runtime.formats import archives, detect
from triton_parity.runtime.formats.format import Contents
from triton_parity.runtime.formats.tensorrt_engine import EngineInfo


@dataclass(frozen=True)
class FileInfo:
    """What `inspect` read from a file. `forward` is that method's TorchScript declaration,
    `pickled` names what unpickling would call, and `manifest` is set only if its hash matches.
    `details` are the format's own facts as text, such as an ONNX file's inputs and opset.
    `processor` lists the files of the tokenizer or other processor that is stored beside it."""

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
    details: dict[str, str] = field(default_factory=dict)
    processor: tuple[str, ...] = ()


def inspect(path: files.StrPath, *, repo: files.StrPath = store.DEFAULT) -> FileInfo:
    """Describe a model file without loading it.

    Args:
        path: A file, a model's or a version's folder, or a model's name.
        repo: The model repository in which to look up a name.
    """
    file = _locate(files.as_path(path, "model"), Repository(repo))
    kind, digest = detect.kind_of(file), model_files.sha256(file)
    beside = file.with_name(manifests.FILE)
    # Do not parse another tool's manifest.json, which will not hold this file's hash.
    is_ours = beside.is_file() and digest.encode() in beside.read_bytes()
    manifest = Manifest.read(beside) if is_ours else None
    file_format = formats.named(kind)
    contents = file_format.describe(file) if file_format else Contents()
    processor = Processor.of_version(file.parent)
    return FileInfo(
        path=str(file),
        kind=kind,
        description=detect.description(kind),
        size=file.stat().st_size,
        sha256=digest,
        forward=contents.forward,
        engines=contents.engines,
        pickled=_pickled_globals(file) if kind == "checkpoint" else (),
        tensors=len(detect.safetensors_names(file)) if kind == "safetensors" else None,
        manifest=manifest if manifest and manifest.sha256 == digest else None,
        details=dict(contents.details),
        processor=tuple(processor.files) if processor else (),
    )


def _locate(path: Path, repo: Repository) -> Path:
    if path.name == model_files.ONNX_FILE:
        path = model_files.main_file(path)
    if path.is_dir():
        folder = path.resolve()
        if folder.name.isdecimal():
            return Repository(folder.parents[1]).get(f"{folder.parent.name}:{folder.name}").path
        return Repository(folder.parent).get(folder.name).path
    is_model_name = not path.exists() and str(path).partition(":")[0] in repo.names()
    return repo.get(str(path)).path if is_model_name else path


def _pickled_globals(file: Path) -> tuple[str, ...]:
    with file.open("rb") as stream:
        # torch's older format is pickles in a row: three headers, and then the saved object.
        pickles: list[bytes | BinaryIO] = [stream] * 4
        if stream.read(2) == b"PK":
            pickles = [raw for _, raw in archives.members(file, "/data.pkl")]
        stream.seek(0)
        words = [word for each in pickles for word in archives.pickled_words(each)]
    return tuple(sorted({text for kind, text in words if kind == "global"}))
