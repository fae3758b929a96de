"""Sharing the CPU between the embedded server's model instances.

Each instance is a process with its own thread pool. Two full-size pools that run at once slow each
other down, so an instance uses only its share of the cores while others are busy. One
whose threads cannot be changed still counts as busy, so that the others make room for it.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from triton_parity.runtime.executor import Executor

VARIABLE = "TRITON_PARITY_ACTIVITY"
_RECENT_SECONDS = 0.25
# Counting the busy instances takes as long as a small model's forward pass, so do it seldom.
_CHECK_EVERY_SECONDS = 0.05


class CoreShare:
    """Sets an instance's thread count. A busy instance keeps a recent file in a shared folder."""

    def __init__(self, executor: Executor) -> None:
        folder = os.environ.get(VARIABLE)
        self._marker = (
            Path(folder, str(os.getpid())) if folder and executor.device == "cpu" else None
        )
        self._executor = executor
        self._cores = executor.adjustable_threads
        self._pass_seconds = self._last_check = 0.0

    @contextmanager
    def share(self) -> Iterator[None]:
        started = time.time()
        if self._marker and abs(started - self._last_check) > _CHECK_EVERY_SECONDS:
            self._last_check = started
            with suppress(OSError):
                # Date the file one pass ahead, so that a slow model counts as busy until it ends.
                self._marker.touch()
                os.utime(self._marker, (started, started + self._pass_seconds))
                self._take_share(self._marker.parent, started)
        yield
        self._pass_seconds = time.time() - started

    def _take_share(self, folder: Path, now: float) -> None:
        if self._cores is None:
            return
        busy = sum(entry.stat().st_mtime > now - _RECENT_SECONDS for entry in os.scandir(folder))
        threads = max(1, self._cores // max(busy, 1))
        if threads != self._executor.adjustable_threads:
            self._executor.set_threads(threads)
