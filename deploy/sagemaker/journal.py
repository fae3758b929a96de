"""The requests that an async job has sent, so that an interrupted one need not send them again."""

import json
import os
import threading
from collections import Counter
from pathlib import Path

from triton_parity.core import files
from triton_parity.core.errors import InputError

FORMAT_VERSION = 1
Locations = tuple[str, str | None]


class Journal:
    """JSON lines: a header, then for each request its key, and where its answer or failure
    lands."""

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
        head, *lines = files.read_bytes(path, "journal", 1 << 30).split(b"\n")
        if files.parse_versioned(head, path, FORMAT_VERSION).get("endpoint") != endpoint:
            raise InputError(
                f"{path} is the journal of another endpoint.", "Name another --journal."
            )
        try:
            for key, locations in map(json.loads, lines[:-1]):
                self._sent[key] = locations and (locations[0], locations[1])
        except (ValueError, TypeError, IndexError, KeyError) as error:
            raise InputError(
                f"{path} is damaged: {error}.", "Delete it to start the job over."
            ) from None
        if lines and lines[-1]:  # A line that the interruption cut.
            os.truncate(path, path.stat().st_size - len(lines[-1]))

    def key(self, digest: str) -> str:
        """A request that is made twice is sent twice: the answers may differ."""
        with self._lock:
            self._seen[digest] += 1
            return f"{digest}-{self._seen[digest]}"

    def get(self, key: str) -> Locations | None:
        return self._sent.get(key)

    def put(self, key: str, locations: Locations | None) -> None:
        """None forgets a request, so that the next run sends it again."""
        if self._path:
            with self._lock, files.reporting_full_disk(self._path), self._path.open("a") as file:
                file.write(json.dumps([key, locations]) + "\n")
                file.flush()
                os.fsync(file.fileno())

    def finish(self) -> None:
        """Delete the journal, so that the next run does not reuse these results."""
        if self._path:
            self._path.unlink(missing_ok=True)
