"""Reading a Parquet file, or a folder of them, a few rows at a time."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from triton_parity.core import files
from triton_parity.core.datasets.batches import chunk_rows
from triton_parity.core.datasets.rows.row_file import Row, RowFile
from triton_parity.core.errors import InputError, first_line, listing, missing_extra

MAGIC = b"PAR1"
SUFFIXES = (".parquet", ".parq", ".pq")
# With a buffer, pyarrow reads a page of each column at a time, and not a whole row group.
_BUFFER_BYTES = 64 << 10
# About how many times larger a value is in Python than in the file.
_EXPANSION = 8


def shards(folder: Path) -> list[Path]:
    """Return the Parquet files directly in a folder."""
    visible = (path for path in folder.iterdir() if not path.name.startswith((".", "_")))
    return sorted(path for path in visible if path.suffix.lower() in SUFFIXES and path.is_file())


def open_parquet(path: Path) -> RowFile:
    parts = shards(path) if path.is_dir() else [path]
    with _opened(parts[0]) as file:
        headings = tuple(file.schema_arrow.names)
        class_names = _class_names(file.schema_arrow.metadata or {})

    def read() -> Iterator[Row]:
        for part in parts:
            shard = "" if part == path else part.name
            for number, cells in enumerate(_cells(part, headings), 1):
                yield Row(number, cells, shard)

    return RowFile(path, headings, read, unit="Row", class_names=class_names)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        import pyarrow
        from pyarrow.parquet import ParquetFile
    except ImportError:
        raise missing_extra("pyarrow", "parquet") from None
    try:
        files.refuse_lfs_pointer(path, "data")
        # pyarrow is given an open file, since it would take some paths for URLs.
        with path.open("rb") as source:
            yield ParquetFile(source, buffer_size=_BUFFER_BYTES, pre_buffer=False)
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        message = f"Cannot read {path} as Parquet: {first_line(error).rstrip('.')}."
        raise InputError(message, "Check that the file is whole, or save it again.") from None


def _cells(path: Path, headings: tuple[str, ...]) -> Iterator[tuple[Any, ...]]:
    with _opened(path) as file:
        if tuple(names := file.schema_arrow.names) != headings:
            raise InputError(
                f"{path} has the columns {listing(names)}; the first file has {listing(headings)}.",
                "Give --data one file, or a folder with the shards of one table.",
            )
        for index in range(file.num_row_groups):
            group = file.metadata.row_group(index)
            step = chunk_rows(_EXPANSION * group.total_byte_size // max(group.num_rows, 1))
            for batch in file.iter_batches(step, [index], use_threads=False):
                yield from zip(*map(_values, batch.columns), strict=True)


def _values(column: Any) -> list[Any]:
    import pyarrow

    # Python has no type for the nanoseconds that pandas writes.
    if pyarrow.types.is_temporal(column.type):
        column = column.cast(pyarrow.string())
    return list(column.to_pylist())


def _class_names(metadata: dict[bytes, bytes]) -> dict[str, list[str]]:
    """Return the names that Hugging Face's `datasets` stores for columns of class numbers."""
    try:
        features = json.loads(metadata[b"huggingface"])["info"]["features"]
        return {
            key: list(map(str, each["names"])) for key, each in features.items() if "names" in each
        }
    except (KeyError, TypeError, ValueError, AttributeError):
        return {}
