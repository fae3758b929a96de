"""The entry points, and the one place where an exception becomes a message and an exit code."""

import gc
import importlib.metadata
import io
import os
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
    deploy,
    repository,
    validate,
    variants,
)
from triton_parity.cli.check import check
from triton_parity.cli.demo import demo
from triton_parity.cli.options import refuse_empty
from triton_parity.cli.serve import serve
from triton_parity.core import UnavailableError, any_error, process_setup

app = commands.group("Convert a PyTorch model for Triton, and prove that its outputs still match.")
variants.register(convert.app)
repository.register(convert.app)
app.add_typer(convert.app, name="convert")
app.add_typer(validate.app, name="validate")
app.add_typer(deploy.app, name="deploy")
commands.command(app)(check)
commands.command(app)(serve)
commands.command(app)(demo)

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
        shown = any_error.describe(error)
        with suppress(OSError):  # Standard error may be on the full disk too.
            if debug:
                traceback.print_exc()
            console.say("Error:", shown.message, to=console.err)
            if shown.hint:
                console.say(shown.hint, to=console.err)
        return shown.exit_code
    return 0


def _start(group: typer.Typer, name: str) -> NoReturn:
    process_setup.apply()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # For names in an ASCII locale.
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
