"""Thread pools for requests. Their threads end with the `with` block, even if a server hangs."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager

# How long to wait, on leaving the block, for calls that cannot be aborted (a model in process).
GRACE_SECONDS = 5.0

_current = threading.local()


class _Workers:
    """The threads of one block, and for each thread a function that aborts its request."""

    def __init__(self) -> None:
        self.threads: list[threading.Thread] = []
        self.aborts: dict[int, Callable[[], object]] = {}
        self.ended = threading.Event()
        self.lock = threading.Lock()

    def register(self) -> None:
        _current.workers = self
        self.threads.append(threading.current_thread())


@contextmanager
def request_pools(*sizes: int) -> Iterator[list[ThreadPoolExecutor]]:
    """Yield a pool of each size. Leaving the block aborts their requests, and joins the threads."""
    workers = _Workers()
    pools = [ThreadPoolExecutor(size, "triton-parity-request", workers.register) for size in sizes]
    try:
        yield pools
    finally:
        for pool in pools:
            pool.shutdown(wait=False, cancel_futures=True)
        with workers.lock:
            workers.ended.set()
            for abort in workers.aborts.values():
                abort()
        deadline = time.monotonic() + GRACE_SECONDS
        for thread in workers.threads:
            thread.join(max(0, deadline - time.monotonic()))


def abort_with(abort: Callable[[], object]) -> None:
    """Register a function that aborts this thread's request. Outside a pool, do nothing."""
    if workers := getattr(_current, "workers", None):
        with workers.lock:
            if workers.ended.is_set():
                abort()
                raise CancelledError
            workers.aborts[threading.get_ident()] = abort


def finished() -> None:
    """Unregister this thread's abort function, because its connection may now be reused."""
    if workers := getattr(_current, "workers", None):
        with workers.lock:
            workers.aborts.pop(threading.get_ident(), None)


def pause(seconds: float) -> None:
    """Sleep before a retry. Raises CancelledError if this thread's pool ends meanwhile."""
    workers = getattr(_current, "workers", None)
    if workers is None:
        time.sleep(seconds)
    elif workers.ended.wait(seconds):
        raise CancelledError
