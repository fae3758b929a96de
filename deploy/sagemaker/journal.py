"""A record of the requests that an async job has sent, so that an interrupted job can resume."""

import json
import os
import threading
from collections import Counter
from pathlib import Path

import msgspec

from triton_parity.core import files
from triton_parity.core.errors import InputError

FORMAT_VERSION = 1
# The S3 URIs at which SageMaker writes a request's output, and its failure.
Locations = tuple[str, str | None]


class _StoredLocations(msgspec.Struct, array_like=True):
    output: str
    failure: str | None = None


class _Entry(msgspec.Struct, array_like=True):
    key: str
    locations: _StoredLocations | None = None


class Journal:
    """A file of JSON lines: a header, then one entry for each request. With no path, a no-op."""

    def __init__(self, path: Path | None, endpoint: str) -> None:
        self._path, self._lock = path, threading.Lock()
        self._sent: dict[str, Locations | None] = {}
        self._seen = Counter[str]()
        if path is None:
            return
        if not path.exists():
            files.write_text(
                path, json.dumps({"format_version": FORMAT_VERSION, "endpoint": endpoint}) + "\n"
            )
        header, *lines = files.read_bytes(path, "journal", 1024 * files.MIB).split(b"\n")
        if files.parse_versioned(header, path, FORMAT_VERSION).get("endpoint") != endpoint:
            raise InputError(f"{path} is another endpoint's journal.", "Name another --journal.")
        try:
            for line in lines[:-1]:
                entry = msgspec.json.decode(line, type=_Entry)
                stored = entry.locations
                self._sent[entry.key] = (stored.output, stored.failure) if stored else None
        except (msgspec.DecodeError, ValueError) as error:
            raise InputError(f"{path} is damaged: {error}.", "Delete it to start over.") from None
        if lines and lines[-1]:  # The job was interrupted while it wrote this line.
            os.truncate(path, path.stat().st_size - len(lines[-1]))

    def key(self, digest: str) -> str:
        """Return a new key for a request. Equal requests get different keys: replies may differ."""
        with self._lock:
            self._seen[digest] += 1
            return f"{digest}-{self._seen[digest]}"

    def get(self, key: str) -> Locations | None:
        return self._sent.get(key)

    def put(self, key: str, locations: Locations | None) -> None:
        """Record a request. With None, remove it, so that the next run sends it again."""
        if self._path:
            with self._lock, files.reporting_full_disk(self._path), self._path.open("a") as file:
                file.write(json.dumps([key, locations]) + "\n")
                file.flush()
                os.fsync(file.fileno())

    def finish(self) -> None:
        """Delete the journal, so that the next run does not reuse these results."""
        if self._path:
            self._path.unlink(missing_ok=True)
