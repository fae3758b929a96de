"""Reading texts or pairs of texts: the lines of a .txt, or the rows of a file with columns."""

from collections.abc import Callable, Iterator
from pathlib import Path

from triton_parity.core import tasks
from triton_parity.core.datasets.batches import Batch, Dataset, DataSpec
from triton_parity.core.datasets.rows import label_cells
from triton_parity.core.datasets.rows.formats import open_rows
from triton_parity.core.datasets.rows.lines import open_lines
from triton_parity.core.datasets.rows.row_file import Row, RowFile
from triton_parity.core.datasets.text import headings, samples
from triton_parity.core.datasets.text.encoding import takes_text
from triton_parity.core.datasets.text.samples import TextSample
from triton_parity.core.errors import InputError

__all__ = ["open_texts", "takes_text"]


def open_texts(path: Path, data_spec: DataSpec) -> Dataset:
    file = open_file(path, data_spec)
    chosen = headings.choose(file, data_spec)
    label_of = _labels(file, chosen.label, data_spec)
    notes = dict(chosen.notes)

    def sample(row: Row) -> TextSample:
        texts = tuple(text_of(file, row, column) for column in chosen.texts)
        return TextSample(file.name(row), texts, label_of(row))

    def read() -> Iterator[Batch]:
        return samples.batches(map(sample, file.rows(data_spec.limit)), data_spec, notes)

    return Dataset(str(path), file.count(data_spec.limit), read, notes=notes)


def text_of(file: RowFile, row: Row, column: int) -> str:
    cell = row.cells[column]
    if isinstance(cell, list | dict):
        kind = "a list" if isinstance(cell, list) else "an object"
        raise InputError(
            f"{file.where(row, column)} holds {kind}, and not a text.",
            "Give each text as one string, and each text of a pair its own column.",
        )
    return "" if cell != cell else row.text(column)  # pandas has NaN for a missing text.


def _labels(file: RowFile, column: int | None, data_spec: DataSpec) -> Callable[[Row], int]:
    try:
        return label_cells.reader(file, column, data_spec)
    except InputError:
        if data_spec.task == tasks.TEXT_RANKING:  # Its labels are grades, in any words.
            return label_cells.reader(file, None, data_spec)
        raise


def open_file(path: Path, data_spec: DataSpec) -> RowFile:
    if path.suffix.lower() == ".txt" and not data_spec.columns:
        lines = open_lines(path)
        # Spreadsheets give that suffix to columns that are separated by tabs.
        with_tabs = sum("\t" in row.text(0) for row in lines.first)
        if 2 * with_tabs <= len(lines.first):
            return lines
    return open_rows(path, data_spec, headings.USUAL)
