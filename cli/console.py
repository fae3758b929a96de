"""Results go to standard output; progress, notes and errors to standard error."""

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

# Users' text is never markup.
out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)

_STYLES = {
    **dict.fromkeys(("pass", "PASS", "READY", "ok"), "green"),
    **dict.fromkeys(("fail", "FAIL", "UNAVAILABLE", "error", "broken"), "bold red"),
    **dict.fromkeys(("warning", "Warning:"), "yellow"),
    "Error:": "bold red",
}
_LOG_SECONDS = 5


def _text(value: object) -> Text:
    word = printable(str(value))
    return Text(word, style=_STYLES.get(word, ""))


def say(*parts: object, to: Console = out) -> None:
    to.print(Text(" ").join(map(_text, parts)))


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Columns that are empty throughout are left out. In a log, nothing is wrapped."""
    cells = [list(map(_text, row)) for row in rows]
    used = [at for at in range(len(headings)) if any(row[at] for row in cells)]
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for at in used:
        grid.add_column(
            headings[at], overflow="fold", no_wrap=max(len(row[at]) for row in cells) < 24
        )
    for row in cells:
        grid.add_row(*(row[at] for at in used))
    wide = out if out.is_terminal else Console(width=1000)
    for line in wide.render_lines(grid, pad=False):
        text = Text.assemble(*((segment.text, segment.style or "") for segment in line))
        text.rstrip()
        out.print(text)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = ["Warning:"] * (record.levelno >= logging.WARNING)
        say(*prefix, record.getMessage(), to=err)


@contextmanager
def showing_notes(debug: bool) -> Iterator[None]:
    logger, handler = logging.getLogger("triton_parity"), _Notes()
    before = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG if debug else logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(before[0])
        logger.propagate = before[1]


@contextmanager
def progress(verb: str) -> Iterator[Callable[[int, int | None], None]]:
    """A bar on a terminal, and a line now and then in a log."""
    if err.is_terminal:
        columns = (verb, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
        with Progress(*columns, console=err, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(verb, total=None)
            yield lambda done, total: bar.update(task, completed=done, total=total)
        return
    last = time.monotonic()

    def line(done: int, total: int | None) -> None:
        nonlocal last
        if time.monotonic() - last > _LOG_SECONDS or done == total:
            last = time.monotonic()
            say(f"{verb}: {done:,}{f' of {total:,}' if total else ''} samples", to=err)

    yield line
