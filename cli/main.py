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

from triton_parity.cli import (
    commands,
    console,
    convert,
    defaults,
    demo,
    deploy,
    repository,
    serve,
    validate,
)
from triton_parity.core import InputError, ParityError, UnavailableError, files
from triton_parity.core.errors import first_line

app = commands.group(
    "Convert a PyTorch model for Triton, and prove that it is still the same model."
)
repository.register(convert.app)
app.add_typer(convert.app, name="convert")
app.add_typer(validate.app, name="validate")
app.add_typer(deploy.app, name="deploy")
commands.command(app)(serve.serve)
commands.command(app)(demo.demo)

INTERRUPTED = 130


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
    debug = "--debug" in arguments
    try:
        with console.showing_notes(debug):
            command = typer.main.get_command(group)
            everything = command if group is app else typer.main.get_command(app)
            command(
                list(arguments),
                name,
                default_map=defaults.default_map(command, everything, list(arguments)),
            )
    except SystemExit as done:
        return done.code if isinstance(done.code, int) else UnavailableError.exit_code
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception as error:  # Exit code 1 must never mean a crash.
        shown = _full_disk(error) or _explain(error)
        with suppress(OSError):  # Standard error may be on the full disk too.
            if debug:
                traceback.print_exc()
            console.say("Error:", shown.message, to=console.err)
            if shown.hint:
                console.say(shown.hint, to=console.err)
        return shown.exit_code
    return 0


def _full_disk(error: Exception) -> UnavailableError | None:
    """One line for a write that ran out of space, in whatever a library has wrapped it."""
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
    # torch, safetensors and shutil.copytree pass on only the system's words.
    words = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT))
    return not isinstance(error, ParityError) and any(each in str(error) for each in words)


def _explain(error: Exception) -> ParityError:
    if isinstance(error, ParityError):
        return error
    if isinstance(error, OSError) and error.filename:
        wrong_path = FileNotFoundError | FileExistsError | NotADirectoryError | IsADirectoryError
        kind = InputError if isinstance(error, wrong_path | PermissionError) else UnavailableError
        return kind(f"{error.filename}: {error.strerror}.")
    return UnavailableError(
        f"{type(error).__name__}: {first_line(error)}", "--debug shows where it happened."
    )


def _start(group: typer.Typer, name: str) -> NoReturn:
    # As Ctrl-C, so that servers are stopped and half-made files removed. A shell starts
    # background jobs with SIGINT ignored.
    for each in (signal.SIGINT, signal.SIGTERM):
        signal.signal(each, signal.default_int_handler)
    with suppress(AttributeError, OSError, TypeError):
        # glibc's M_TRIM_THRESHOLD and M_MMAP_THRESHOLD. Page faults halve CPU inference's speed.
        for setting in (-1, -3):
            ctypes.CDLL(None).mallopt(setting, 1 << 30)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # For names in an ASCII locale.
    # Importing torch makes a million objects, and a third of its time goes on scanning them.
    gc.set_threshold(200_000)
    code = run(sys.argv[1:], group, name)
    if code in (UnavailableError.exit_code, INTERRUPTED):
        # Threads may still be in a call that cannot be aborted.
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError):  # A stream on a full disk still holds what it could not write.
                stream.flush()
        os._exit(code)
    # Spares the second that Python would spend collecting torch's objects on its way out.
    gc.freeze()
    sys.exit(code)


def main() -> NoReturn:
    _start(app, "triton-parity")


def convert_main() -> NoReturn:
    _start(convert.app, "convert")


def validate_main() -> NoReturn:
    _start(validate.app, "validate")
