"""Opening a file of rows in any of its formats."""

from collections.abc import Iterable
from pathlib import Path

from triton_parity.core.datasets.batches import DataSpec
from triton_parity.core.datasets.rows import columns, delimited, json_lines, parquet
from triton_parity.core.datasets.rows.row_file import RowFile

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
SUFFIXES = (".csv", ".tsv", ".tab", ".txt", *JSON_SUFFIXES, *parquet.SUFFIXES)


def has_rows(path: Path) -> bool:
    """Return whether a path is a file of rows or lines, or a folder of Parquet shards."""
    if path.is_dir():
        return bool(parquet.shards(path))
    return path.suffix.lower() in SUFFIXES or _is_parquet(path)


def is_delimited(path: Path) -> bool:
    return not _is_parquet(path) and path.suffix.lower() not in JSON_SUFFIXES


def _is_parquet(path: Path) -> bool:
    if path.is_dir() or path.suffix.lower() in parquet.SUFFIXES:
        return True
    with path.open("rb") as file:
        return file.read(5) == parquet.MAGIC + b"\x15"  # The first page's header follows.


def open_rows(
    path: Path, data_spec: DataSpec, usual: Iterable[str] = (), *, comments: bool = False
) -> RowFile:
    """Open CSV, TSV, JSON Lines or Parquet.

    In a CSV, the `usual` headings help to tell the line of headings from titles and data. With
    `comments`, its lines that begin with `# ` are left out, which would be wrong for sentences.
    """
    if _is_parquet(path):
        return parquet.open_parquet(path)
    if path.suffix.lower() in JSON_SUFFIXES:
        return json_lines.open_json_lines(path)
    given = [*data_spec.columns, data_spec.label_column or ""]
    # A number may be a column's place, and the first row of data may hold it.
    named = [word for word in given if not word.isdecimal() and word != columns.NO_COLUMN]
    # A lone "y" may be a label that means yes.
    known = [*usual, *named, "id", *(word for word in columns.LABEL_HEADINGS if word != "y")]
    return delimited.open_delimited(path, known, data_spec.classes, comments=comments)
