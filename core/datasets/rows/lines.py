"""Reading a text file's lines as rows of one column."""

from collections.abc import Iterator
from pathlib import Path

from triton_parity.core import files
from triton_parity.core.datasets.rows.row_file import Row, RowFile


def open_lines(path: Path) -> RowFile:
    """Open the lines that are not blank, as the column `text`."""
    file = files.TextFile(path, "data")

    def read() -> Iterator[Row]:
        for number, line in enumerate(file.lines(), 1):
            if text := line.strip():
                yield Row(number, (text,))

    return RowFile(path, ("text",), read)
