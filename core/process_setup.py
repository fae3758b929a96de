"""Settings for a process that this tool owns: the command line, or a worker."""

import ctypes
import gc
import signal
from contextlib import suppress

# Parameters of glibc's mallopt.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def apply() -> None:
    # Treat both signals as Ctrl-C, so that servers are stopped and partial files removed. SIGINT
    # needs a handler too, because a shell starts background jobs with SIGINT ignored.
    for each in (signal.SIGINT, signal.SIGTERM):
        signal.signal(each, signal.default_int_handler)
    with suppress(AttributeError, OSError, TypeError):
        # Make glibc reuse freed memory: page faults halve the speed of CPU inference.
        for setting in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(setting, 1 << 30)
    # Collect garbage less often: scanning torch's objects takes a third of its import time.
    gc.set_threshold(200_000)
