"""Reading a model repository the way Triton does."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from triton_parity.core import files
from triton_parity.core.datasets.processor import Processor
from triton_parity.core.errors import InputError, listing, suggest
from triton_parity.core.files import StrPath
from triton_parity.core.repository import manifest as manifests
from triton_parity.core.repository import model_files
from triton_parity.core.repository.manifest import Manifest
from triton_parity.core.signature import Signature
from triton_parity.core.triton import config as configs
from triton_parity.core.triton import input_bounds
from triton_parity.core.triton.config import Config

DEFAULT = "model_repository"
LOCK = ".triton-parity.lock"
LABELS = "labels.txt"
# The model as a `torch.export` program. Conversions start from it, and it is never shipped.
EXPORT = "export.pt2"
# The folder in which a version from `deploy python` keeps the ONNX model that it wraps.
WRAPPED_GRAPH = "graph"
MAX_LABEL_BYTES = 64 * files.MIB
# The config that a version was last served with, kept in its folder when another takes over.
LAST_CONFIG = "last-config.pbtxt"
# Marks a version that was rolled back from, so that it is served again only if it is named.
REJECTED = "rolled-back"
# Begins the name of an empty file that stands for a failure which the results file had no room for.
UNSAVED_FAILURE = "failed-compare"
_MAX_NAME_BYTES = 200
# `Path` turns the two slashes of a URL into one.
_URL = re.compile(r"[a-z][a-z0-9+.-]+:/", re.IGNORECASE)


def check_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.+-]*", name) or len(name.encode()) > _MAX_NAME_BYTES:
        hint = "Use letters, digits, '_', '-' and '.', beginning with a letter or a digit."
        raise InputError(f"{name!r} cannot be a model's name.", hint)
    return name


def repo_flag(repo: StrPath) -> list[str]:
    """Return the words that name a repository in a suggested command. The default needs none."""
    return [] if Path(repo) == Path(DEFAULT) else ["--repo", os.fspath(repo)]


def split_reference(reference: str) -> tuple[str, int | None]:
    """Split `NAME` or `NAME:VERSION` into the name and the version, if there is one."""
    name, colon, version = reference.partition(":")
    if colon and not re.fullmatch(r"[0-9]{1,18}", version):
        raise InputError(f"In '{reference}', the version is not a number.", "Write NAME:VERSION.")
    return check_name(name), int(version) if colon else None


def version_number(folder: str) -> int | None:
    """Return the version that Triton reads from a folder's name: 2 for `2.tmp`, None for `02`."""
    match = re.match(r"\s*[+-]?[0-9]+", folder)
    has_leading_zero = folder.startswith("0") and folder != "0"
    return int(match[0]) if match and not has_leading_zero else None


def versions(folder: Path) -> list[int]:
    """Return the versions in a model's folder, oldest first."""
    if not folder.is_dir():
        return []
    numbers = {version_number(child.name) for child in folder.iterdir() if child.is_dir()}
    return sorted(number for number in numbers if number is not None)


def trusted_versions(folder: Path) -> list[int]:
    """Return the versions that were not rolled back from, oldest first."""
    return [number for number in versions(folder) if not (folder / str(number) / REJECTED).exists()]


def served_versions(config: Config, present: Sequence[int]) -> list[int]:
    policy = config.version_policy
    if policy.HasField("specific"):
        return [version for version in present if version in policy.specific.versions]
    if policy.HasField("all"):
        return list(present)
    count = policy.latest.num_versions if policy.HasField("latest") else 1
    return list(present[-count:]) if count else []


def infer_backend(config: Config, folder: Path | None) -> str:
    """Return the backend as Triton finds it: from the config, or else the model file's name."""
    if config.platform or config.backend:
        return configs.backend(config)
    names = {config.default_model_filename}
    if folder and not config.default_model_filename:
        names = {path.name for path in folder.glob("[0-9]*/*")}
    known = {**configs.DEFAULT_FILES, "tensorflow": "model.savedmodel"}
    return next((backend for backend, file in known.items() if file in names), "")


@dataclass(frozen=True)
class Artifact:
    """One version of a model in a repository. `str()` gives `NAME:VERSION`.

    Attributes:
        name: The model's name.
        version: The version's number.
        folder: The version's folder.
        config: The Triton `ModelConfig` message that this version is, or was last, served with.
        manifest: How the model file was made. None if this tool did not publish it.
    """

    name: str
    version: int
    folder: Path
    config: Config
    manifest: Manifest | None

    @property
    def repo(self) -> "Repository":
        """The repository that holds this version."""
        return Repository(self.folder.parent.parent)

    @property
    def path(self) -> Path:
        """The model file's path. For ONNX in a folder of its own, that of the graph in it."""
        name = configs.model_filename(self.config, configs.backend(self.config))
        if name is None:  # The config names no backend. As Triton does, go by the files present.
            present = (n for n in configs.DEFAULT_FILES.values() if (self.folder / n).exists())
            name = next(present, "model.pt")
        return model_files.main_file(self.folder / name)

    @property
    def is_whole(self) -> bool:
        """False if the model file is missing, as after a promotion to a bucket that was killed."""
        return self.path.exists() or self.config.platform == "ensemble"

    @property
    def content(self) -> dict[str, Path]:
        """The version's files by their paths in its folder, without this tool's notes on it."""
        notes = (LAST_CONFIG, REJECTED, EXPORT)
        found = {}
        for folder, children, names in os.walk(self.folder, followlinks=True):
            children[:] = [child for child in children if child != "__pycache__"]
            for name in names:
                path = Path(folder, name)
                if path.is_file() and name not in notes and not name.startswith(UNSAVED_FAILURE):
                    found[path.relative_to(self.folder).as_posix()] = path
        return found

    @property
    def signature(self) -> Signature:
        """The config's inputs and outputs, with the manifest's bounds if the two agree."""
        return configs.signature_of(self.config, self.manifest.signature if self.manifest else None)

    @property
    def labels(self) -> tuple[str, ...]:
        """The class names by index, from the manifest or else the config's label file."""
        if self.manifest:
            return self.manifest.labels
        for output in self.config.output:
            path = self.folder.parent / output.label_filename
            if output.label_filename and path.is_file():  # `validate lint` reports a missing file.
                return tuple(files.read_text(path, "label file", MAX_LABEL_BYTES).splitlines())
        return ()

    @property
    def processor(self) -> Processor | None:
        """The tokenizer, feature extractor or image processor that is stored with it, if any."""
        return Processor.of_version(self.folder)

    def __str__(self) -> str:
        return f"{self.name}:{self.version}"


class Repository:
    """A Triton model repository: the folder at `path`, which need not exist yet."""

    def __init__(self, path: StrPath = DEFAULT) -> None:
        self.path = files.as_path(path, "model repository")
        if _URL.match(os.fspath(path)):
            raise InputError(
                "The model repository must be a folder here, and this one is a URL.",
                "Only `convert promote --to`, `convert list`, `convert rollback` and "
                "`deploy kserve` take a bucket, as s3://BUCKET/PREFIX.",
            )

    def require(self) -> "Repository":
        if not self.path.is_dir():
            message = f"The model repository {self.path} does not exist."
            raise InputError(message, "Pass --repo, or make one with: convert trace SOURCE")
        return self

    def names(self) -> list[str]:
        folders = self.path.iterdir() if self.path.is_dir() else ()
        return sorted(folder.name for folder in folders if folder.is_dir())

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the write lock. It is a plain file at the top level, which Triton ignores."""
        self.path.mkdir(parents=True, exist_ok=True)
        with FileLock(self.path / LOCK):
            yield

    def get(self, reference: str) -> Artifact:
        """Return `NAME:VERSION`, or for `NAME` the newest served version. Raises InputError."""
        name, version = split_reference(reference)
        folder = self.require().path / name
        if not folder.is_dir():
            hint = suggest(name, self.names()) or "Make one with: convert trace SOURCE"
            raise InputError(f"There is no model '{name}' in {self.path}.", hint)
        has_config = (folder / configs.FILE).exists()
        config = configs.read(folder / configs.FILE) if has_config else configs.new()
        present = versions(folder)
        served = served_versions(config, present)
        if version is None and not served:
            raise InputError(f"'{name}' has no version to serve.", f"Run: validate lint {folder}")
        if version is None:
            version = served[-1]
        if version not in present:
            raise InputError(f"'{name}' has no version {version}.", f"It has: {listing(present)}.")
        folder /= str(version)
        has_manifest = (folder / manifests.FILE).exists()
        manifest = Manifest.read(folder / manifests.FILE) if has_manifest else None
        if version not in served and (folder / LAST_CONFIG).exists():
            config = configs.read(folder / LAST_CONFIG)
        elif version not in served and manifest:
            configs.set_signature(config, manifest.signature)
        elif version not in served:  # The bounds are those of the served version.
            config.parameters.pop(input_bounds.KEY, None)
        return Artifact(name, version, folder, config, manifest)

    def find(self, reference: str) -> Artifact | None:
        """Like `get`, but return None if the model or the version does not exist."""
        name, version = split_reference(reference)
        present = versions(self.path / name)
        if not present or (version is not None and version not in present):
            return None
        return self.get(reference)

    def current(self) -> list[Artifact]:
        """Return the served version of every model that can be read."""
        artifacts = []
        for name in self.names():
            with suppress(InputError):
                artifacts.append(self.get(name))
        return artifacts

    def damaged(self) -> dict[str, InputError]:
        """Return the models that `current` leaves out although they have versions, and why."""
        errors = {}
        for name in self.names():
            if versions(self.path / name):
                try:
                    self.get(name)
                except InputError as error:
                    errors[name] = error
        return errors

    def readable(self) -> list[Artifact]:
        """Like `current`, but raise InputError if that would leave a damaged model out."""
        damaged = self.damaged()
        if damaged:
            lines = (f"'{name}' cannot be read. {each.message}" for name, each in damaged.items())
            raise InputError("\n".join(lines), next(iter(damaged.values())).hint)
        return self.current()

    def variants_of(self, name: str) -> list[Artifact]:
        variants = []
        for artifact in self.current():
            parent = artifact.manifest.parent if artifact.manifest else None
            if parent and parent.name == name and artifact.name != name:
                variants.append(artifact)
        return variants
