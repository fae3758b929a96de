"""The entry points, and the one place where an exception becomes a message and an exit code."""

import ctypes
import errno
import gc
import importlib.metadata
import io
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, NoReturn

import typer

from triton_parity.cli import commands, console, convert, defaults, deploy, repository, validate
from triton_parity.cli.demo import demo
from triton_parity.cli.options import refuse_empty
from triton_parity.cli.serve import serve
from triton_parity.core import InputError, ParityError, UnavailableError, files
from triton_parity.core.errors import first_line

app = commands.group("Convert a PyTorch model for Triton, and prove that its outputs still match.")
repository.register(convert.app)
app.add_typer(convert.app, name="convert")
app.add_typer(validate.app, name="validate")
app.add_typer(deploy.app, name="deploy")
commands.command(app)(serve)
commands.command(app)(demo)

INTERRUPTED = 130
# Parameters of glibc's mallopt.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def _show_version(asked: bool) -> None:
    if asked:
        console.say("triton-parity", importlib.metadata.version("triton-parity"))
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    pass


def run(arguments: Sequence[str], group: typer.Typer = app, name: str = "triton-parity") -> int:
    """Run a command line and return its exit code. Errors are printed, not raised."""
    debug = "--debug" in arguments
    try:
        with console.showing_logs(debug):
            command = typer.main.get_command(group)
            all_commands = command if group is app else typer.main.get_command(app)
            refuse_empty(arguments)
            default_map = defaults.default_map(command, all_commands, arguments)
            command(list(arguments), name, default_map=default_map)
    except SystemExit as stop:
        return stop.code if isinstance(stop.code, int) else UnavailableError.exit_code
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception as error:  # Python would exit 1, which must only mean a failed check.
        shown = _as_full_disk_error(error) or _as_parity_error(error)
        with suppress(OSError):  # Standard error may be on the full disk too.
            if debug:
                traceback.print_exc()
            console.say("Error:", shown.message, to=console.err)
            if shown.hint:
                console.say(shown.hint, to=console.err)
        return shown.exit_code
    return 0


def _as_full_disk_error(error: Exception) -> UnavailableError | None:
    """Return a one-line error if a full disk is anywhere in the exception's chain of causes."""
    cause: BaseException | None = error
    while cause is not None and not _is_full_disk(cause):
        cause = cause.__cause__ or cause.__context__
    if cause is None:
        return None
    if isinstance(error, UnavailableError):
        return UnavailableError(" ".join(str(error).splitlines()))
    advice = "Free some space, or write to another disk."
    if isinstance(cause, OSError) and cause.strerror:
        target = cause.filename2 or cause.filename or "a file"
        return UnavailableError(f"Cannot write {target}: {cause.strerror}. {advice}")
    return UnavailableError(f"A write failed: {first_line(cause).rstrip('.')}. {advice}")


def _is_full_disk(error: BaseException) -> bool:
    if files.is_disk_full(error):
        return True
    # torch, safetensors and shutil.copytree drop the errno, and keep only its text.
    texts = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT))
    return not isinstance(error, ParityError) and any(text in str(error) for text in texts)


def _as_parity_error(error: Exception) -> ParityError:
    """Give any exception a message and an exit code. A wrong path counts as bad input."""
    if isinstance(error, ParityError):
        return error
    if isinstance(error, OSError) and error.filename:
        wrong_path = FileNotFoundError | FileExistsError | NotADirectoryError | IsADirectoryError
        kind = InputError if isinstance(error, wrong_path | PermissionError) else UnavailableError
        return kind(f"{error.filename}: {error.strerror}.")
    message = f"{type(error).__name__}: {first_line(error)}"
    return UnavailableError(message, "Run again with --debug to see the traceback.")


def _start(group: typer.Typer, name: str) -> NoReturn:
    # Treat both signals as Ctrl-C, so that servers are stopped and partial files removed. SIGINT
    # needs a handler too, because a shell starts background jobs with SIGINT ignored.
    for each in (signal.SIGINT, signal.SIGTERM):
        signal.signal(each, signal.default_int_handler)
    with suppress(AttributeError, OSError, TypeError):
        # Make glibc reuse freed memory: page faults halve the speed of CPU inference.
        for setting in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(setting, 1 << 30)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # For names in an ASCII locale.
    # Collect garbage less often: scanning torch's objects takes a third of its import time.
    gc.set_threshold(200_000)
    code = run(sys.argv[1:], group, name)
    if code in (UnavailableError.exit_code, INTERRUPTED):
        # Exit without joining threads, which may be stuck in a call that cannot be aborted.
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError):  # Flushing fails if the stream is on a full disk.
                stream.flush()
        os._exit(code)
    # Skip the garbage collection at exit, which takes a second with torch loaded.
    gc.freeze()
    sys.exit(code)


def main() -> NoReturn:
    _start(app, "triton-parity")


def convert_main() -> NoReturn:
    _start(convert.app, "convert")


def validate_main() -> NoReturn:
    _start(validate.app, "validate")
