"""The child process that checks one model.

It reads a pickled job from standard input, and writes pickled events and log records to standard
output. A model's imports, global settings, memory and crashes all end with its process.
"""

import logging
import os
import pickle
import sys
import threading
from contextlib import suppress

from triton_parity.convert.ci.one_model import ModelCheck
from triton_parity.core import process_setup


class _Channel:
    """The pipe to the parent. All else that is written to standard output goes to stderr."""

    def __init__(self) -> None:
        self._pipe = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
        self._lock = threading.Lock()
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    def send(self, event: object) -> None:
        message = pickle.dumps(event)
        with self._lock:
            self._pipe.write(message)
            self._pipe.flush()


class _LogSender(logging.Handler):
    def __init__(self, channel: _Channel) -> None:
        super().__init__()
        self._channel = channel

    def emit(self, record: logging.LogRecord) -> None:
        self._channel.send((record.levelno, record.getMessage()))


def main() -> None:
    process_setup.apply()
    channel = _Channel()
    job, log_level = pickle.load(sys.stdin.buffer)
    logger = logging.getLogger("triton_parity")
    logger.addHandler(_LogSender(channel))
    logger.setLevel(log_level)
    logger.propagate = False
    status = 1
    with suppress(KeyboardInterrupt, BrokenPipeError):  # The parent was stopped.
        ModelCheck(job, channel.send).run()
        channel.send(None)
        status = 0
    sys.stdout.flush()
    os._exit(status)  # Do not wait for threads that the model's code has left running.


if __name__ == "__main__":
    main()
