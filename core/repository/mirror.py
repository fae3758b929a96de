"""A bucket's repository as a local folder, so that commands treat the two alike.

The mirror has the configs, manifests, labels and results, and a stand-in for each other file. A
command changes the mirror as it would any repository, and `push` then sends what has changed.
"""

import logging
from contextlib import suppress
from pathlib import Path, PurePosixPath

from triton_parity.core import files
from triton_parity.core.errors import InputError, ParityError, listing
from triton_parity.core.repository import atomic_write, results, stand_ins, store
from triton_parity.core.repository import manifest as manifests
from triton_parity.core.repository.bucket import Bucket
from triton_parity.core.repository.store import Repository
from triton_parity.core.triton import config as configs

log = logging.getLogger(__name__)

_READ_NAMES = (results.FILE, manifests.FILE, store.REJECTED)
_READ_SUFFIXES = (".pbtxt", ".txt")


class Mirror:
    def __init__(self, bucket: Bucket, folder: Path) -> None:
        self.repo = Repository(folder)
        self._bucket, self._folder = bucket, folder
        folder.mkdir()
        self._etags = {key: etag for key, etag in bucket.etags().items() if _is_plain(key)}
        self._pull()
        self._pulled = self._hashes()
        self._versions = set(self._version_folders())
        self._pinned = {
            name: atomic_write.pinned_config(folder / name) for name in self.repo.names()
        }

    def _pull(self) -> None:
        others = []
        for key, etag in sorted(self._etags.items(), reverse=True):
            path = self._folder / key
            if key.endswith("/"):
                path.mkdir(parents=True, exist_ok=True)
            elif not path.is_dir():  # Some tools mark a folder with an empty object of its name.
                path.parent.mkdir(parents=True, exist_ok=True)
                if path.name in _READ_NAMES or path.suffix in _READ_SUFFIXES:
                    path.write_bytes(self._bucket.read(key, etag))
                else:
                    others.append(key)
        for key in others:
            path = self._folder / key
            digest = self._bucket.stated_sha256(key) or _manifests_hash(path) or self._etags[key]
            stand_ins.write(path, digest)

    def _hashes(self) -> dict[str, str]:
        paths = (path for path in self._folder.rglob("*") if path.is_file())
        keys = {path.relative_to(self._folder).as_posix(): path for path in paths}
        return {key: files.sha256(path) for key, path in keys.items() if key != store.LOCK}

    def _version_folders(self) -> list[str]:
        names = self.repo.names()
        return [f"{name}/{each}/" for name in names for each in store.versions(self._folder / name)]

    def push(self) -> None:
        """Send the changes: every model's files first, and then the configs that serve them.

        Each config is written only if nobody has changed it since it was read.
        """
        now = self._hashes()
        changed = [key for key, digest in now.items() if self._pulled.get(key) != digest]
        switches = sorted(key for key in changed if PurePosixPath(key).parts[1:] == (configs.FILE,))
        switched: list[str] = []
        try:
            self._send_files([key for key in changed if key not in switches])
            self._require_unchanged(switches)
            for key in switches:
                self._write(key)
                switched.append(_model(key))
        except ParityError as error:
            self._unmark([key for key in changed if _model(key) not in switched])
            state = "What it serves is unchanged."
            if switched:
                served = listing(map(self.repo.get, switched), most=100)
                state = f"It now serves {served}; the other models are unchanged."
            raise type(error)(f"{error.message} {state}", error.hint) from None
        for key in self._pulled.keys() - now.keys():
            self._bucket.delete(key)

    def _send_files(self, keys: list[str]) -> None:
        for folder in self._version_folders():
            if folder in self._versions:
                continue
            # Under a "latest" policy, Triton would load the new version from its first file on.
            if pinned := self._pinned.pop(_model(folder), None):
                self._write(f"{_model(folder)}/{configs.FILE}", pinned.encode())
            # This claims the number: of two promotions that chose it, the second stops here.
            self._bucket.write(folder, b"", replacing=None)
            inside = [key for key in keys if key.startswith(folder)]
            # The model file goes last, so that a version which has it is whole.
            model_file = self.repo.get(folder.rstrip("/").replace("/", ":")).path
            for key in sorted(inside, key=lambda each: self._folder / each == model_file):
                log.info("Uploading %s/%s", self._bucket.url, key)
                self._bucket.upload(key, self._folder / key)
            keys = [key for key in keys if key not in inside]
        for key in sorted(keys, key=lambda each: each != results.FILE):
            self._write(key)

    def _require_unchanged(self, keys: list[str]) -> None:
        """Find a conflict before the first model switches, if it is there by then."""
        for key in keys[1:]:
            if key in self._etags:
                self._bucket.read(key, self._etags[key])

    def _write(self, key: str, content: bytes | None = None) -> None:
        content = (self._folder / key).read_bytes() if content is None else content
        self._etags[key] = self._bucket.write(key, content, replacing=self._etags.get(key))

    def _unmark(self, keys: list[str]) -> None:
        """Take back the mark of a rollback that did not happen."""
        for key in keys:
            if key.endswith(f"/{store.REJECTED}") and key in self._etags:
                with suppress(ParityError):
                    self._bucket.delete(key)


def _model(key: str) -> str:
    return key.partition("/")[0]


def _is_plain(key: str) -> bool:
    """Return whether a key is a path inside the repository. S3 allows `..` and `//` too."""
    return all(part not in ("", ".", "..") for part in key.removesuffix("/").split("/"))


def _manifests_hash(path: Path) -> str | None:
    with suppress(InputError):
        manifest = manifests.Manifest.read(path.with_name(manifests.FILE))
        if manifest.file == path.name:
            return manifest.sha256
    return None
