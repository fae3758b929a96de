"""How many threads a model may compute on, for a library that does not work that out itself."""

import math
import os
from contextlib import suppress
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")
_CPUS = Path("/sys/devices/system/cpu")


def usable() -> int:
    """Return OMP_NUM_THREADS, or else the cores that this process and its container may use."""
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if requested.isdecimal() and int(requested) > 0:
        return int(requested)
    cores = _physical_cores()
    return min(cores, _quota() or cores)


def _physical_cores() -> int:
    """Count the hyperthreads of one core once: they share its arithmetic units."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    allowed = os.sched_getaffinity(0)
    try:
        return len({(_CPUS / f"cpu{n}/topology/thread_siblings_list").read_text() for n in allowed})
    except OSError:
        return len(allowed)


def _quota() -> int | None:
    """Return the container's CPU limit, rounded up, from version 2 or 1 of cgroups."""
    for names in (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")):
        with suppress(OSError, ValueError):  # With no limit, the quota is "max" or -1.
            quota, period = map(int, " ".join((_CGROUP / n).read_text() for n in names).split())
            if quota > 0:
                return math.ceil(quota / period)
    return None
