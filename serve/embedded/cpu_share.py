"""Sharing the CPU between the embedded server's model instances.

Each instance is a process with a thread pool of its own. Two busy pools of full size spend their
time waiting on each other, so each takes its share of the cores while others are at work.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

VARIABLE = "TRITON_PARITY_ACTIVITY"
_RECENT_SECONDS = 0.25
# Looking takes as long as a small model's whole pass.
_LOOK_EVERY_SECONDS = 0.05


class CoreShare:
    """An instance counts as busy while its file in the server's activity folder is fresh."""

    def __init__(self, enabled: bool) -> None:
        folder = os.environ.get(VARIABLE)
        self._mine = Path(folder, str(os.getpid())) if folder and enabled else None
        self._cores = torch.get_num_threads()
        self._last_pass = self._last_look = 0.0

    @contextmanager
    def share(self) -> Iterator[None]:
        started = time.time()
        if self._mine and abs(started - self._last_look) > _LOOK_EVERY_SECONDS:
            self._last_look = started
            with suppress(OSError):
                # Dated ahead by one pass, so that a slow model stays fresh while it runs.
                self._mine.touch()
                os.utime(self._mine, (started, started + self._last_pass))
                times = [entry.stat().st_mtime for entry in os.scandir(self._mine.parent)]
                busy = sum(each > started - _RECENT_SECONDS for each in times)
                threads = max(1, self._cores // max(busy, 1))
                if threads != torch.get_num_threads():
                    torch.set_num_threads(threads)
        yield
        self._last_pass = time.time() - started
