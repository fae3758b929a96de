"""Terminal output: results go to standard output; progress, logs and errors to standard error."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from triton_parity.validate.reports.render import printable

# Markup is off, so that brackets in a user's names and labels print unchanged.
out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)

# The colour of a table cell, or of one argument of `say`, that is exactly one of these words.
_STYLES = {
    **dict.fromkeys(("pass", "PASS", "READY", "ok"), "green"),
    **dict.fromkeys(("fail", "FAIL", "UNAVAILABLE", "error", "broken"), "bold red"),
    **dict.fromkeys(("ERROR", "REFUSED"), "bold red"),
    **dict.fromkeys(("warning", "Warning:"), "yellow"),
    "Error:": "bold red",
}
_PROGRESS_LINE_SECONDS = 5
_MIN_WRAPPED_WIDTH = 24
_LOG_WIDTH = 1000


def _text(value: object) -> Text:
    word = printable(str(value))
    return Text(word, style=_STYLES.get(word, ""))


def say(*parts: object, to: Console = out) -> None:
    to.print(Text(" ").join(map(_text, parts)))


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table without its empty columns. Cells are wrapped only on a terminal."""
    cells = [list(map(_text, row)) for row in rows]
    used = [index for index in range(len(headings)) if any(row[index] for row in cells)]
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for index in used:
        width = max(row[index].cell_len for row in cells)
        grid.add_column(headings[index], overflow="fold", no_wrap=width < _MIN_WRAPPED_WIDTH)
    for row in cells:
        grid.add_row(*(row[index] for index in used))
    renderer = out if out.is_terminal else Console(width=_LOG_WIDTH)
    for line in renderer.render_lines(grid, pad=False):
        text = Text.assemble(*((segment.text, segment.style or "") for segment in line))
        text.rstrip()
        out.print(text)


class _LogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = ["Warning:"] if record.levelno >= logging.WARNING else []
        say(*prefix, record.getMessage(), to=err)


@contextmanager
def showing_logs(debug: bool) -> Iterator[None]:
    logger, handler = logging.getLogger("triton_parity"), _LogHandler()
    old_level, old_propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG if debug else logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(old_level)
        logger.propagate = old_propagate


@contextmanager
def progress(verb: str) -> Iterator[Callable[[int, int | None], None]]:
    """Yield a progress callback: it draws a bar on a terminal, and prints lines in a log."""
    if err.is_terminal:
        columns = (verb, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
        with Progress(*columns, console=err, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(verb, total=None)
            yield lambda done, total: bar.update(task, completed=done, total=total)
        return
    last_printed = time.monotonic()

    def print_line(done: int, total: int | None) -> None:
        nonlocal last_printed
        if time.monotonic() - last_printed > _PROGRESS_LINE_SECONDS or done == total:
            last_printed = time.monotonic()
            count = f"{done:,} of {total:,}" if total else f"{done:,}"
            say(f"{verb}: {count} samples", to=err)

    yield print_line
