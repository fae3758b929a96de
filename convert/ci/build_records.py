"""What each model that `check` published was made from, so that it is made again only on a change.

The records share one plain file at the top of the repository, where Triton ignores it. They hold
hashes and relative paths, and no times, so they stay true in a restored cache or another checkout.
"""

import hashlib
import importlib.metadata
import json
import logging
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from triton_parity.core import files, stored_json
from triton_parity.core.errors import InputError, listing
from triton_parity.core.repository.store import Artifact, Repository
from triton_parity.core.triton import config as configs
from triton_parity.validate.reports.report import plain

log = logging.getLogger(__name__)

FILE = "triton-parity-builds.json"
FORMAT_VERSION = 1
_MAX_BYTES = 64 * files.MIB


@dataclass(frozen=True)
class BuildRecord:
    version: int
    published: str  # The hash of the version's files and its config.
    settings: dict[str, str] = field(default_factory=dict)  # The hash of each, by its name.
    files: dict[str, str] = field(default_factory=dict)  # The hash of each file the source read.
    libraries: dict[str, str] = field(default_factory=dict)  # Versions, by distribution.
    folder: str = ""  # The folder that the paths in `files` started from.


def hash_value(value: object) -> str:
    text = json.dumps(plain(value), sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()


def hash_path(path: Path) -> str | None:
    """Return the hash of a file or of all files in a folder, or None if there is neither."""
    if not path.is_dir():
        return files.sha256(path) if path.is_file() else None
    inside = (each for each in path.rglob("*") if each.is_file() and each.suffix != ".pyc")
    return hash_value({each.relative_to(path).as_posix(): files.sha256(each) for each in inside})


def hash_published(artifact: Artifact) -> str:
    paths = artifact.content | {f"../{configs.FILE}": artifact.folder.parent / configs.FILE}
    return hash_value({name: hash_path(path) for name, path in paths.items()})


def installed_versions(distributions: Iterable[str]) -> dict[str, str]:
    versions = {}
    for name in distributions:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def reason_to_convert(repo: Repository, name: str, settings: Mapping[str, str]) -> str | None:
    """Say why `name` has to be converted, or return None if its served version is up to date."""
    record = read(repo).get(name)
    if record is None:
        return "no earlier build"
    changed = [
        key
        for key in {**settings, **record.settings}
        if settings.get(key) != record.settings.get(key)
    ]
    changed += [path for path, digest in record.files.items() if _hash_now(path, record) != digest]
    installed = installed_versions(record.libraries)
    changed += [each for each, old in record.libraries.items() if installed.get(each) != old]
    if changed:
        return f"{listing(dict.fromkeys(changed), 4)} changed"
    with suppress(InputError):
        served = repo.get(name)
        if (served.version, hash_published(served)) == (record.version, record.published):
            return None
    return "its files in the repository changed"


def _hash_now(relative: str, record: BuildRecord) -> str | None:
    path = Path(relative)
    if path.parts[:1] == ("..",) and not path.exists():
        # A file outside the project need not have moved with it.
        path = Path(record.folder, path).resolve()
    return hash_path(path)


def read(repo: Repository) -> dict[str, BuildRecord]:
    """Return the records by model name. A damaged file counts as empty: it only saves time."""
    path = repo.path / FILE
    if not path.exists():
        return {}
    try:
        raw = files.read_bytes(path, "record of builds", _MAX_BYTES)
        document = files.parse_versioned(raw, path, FORMAT_VERSION)
        with stored_json.reading(path, ""):
            return stored_json.convert(
                document.get("builds", {}), dict[str, BuildRecord], "$.builds"
            )
    except InputError as error:
        log.warning("%s It is ignored, so every model is converted again.", error.message)
        return {}


def save(repo: Repository, name: str, record: BuildRecord) -> None:
    with repo.locked():
        builds = {key: asdict(each) for key, each in (read(repo) | {name: record}).items()}
        files.write_json(repo.path / FILE, {"format_version": FORMAT_VERSION, "builds": builds})
