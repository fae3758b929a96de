"""Naming the cause when `--data` is a kind of file that no reader takes."""

from collections import Counter
from itertools import islice
from pathlib import Path

from triton_parity.core.datasets import file_sets, image_folder
from triton_parity.core.datasets.rows import formats
from triton_parity.core.errors import InputError, listing

_SPREADSHEETS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers")
_PACKED_SUFFIXES = (".gz", ".tgz", ".bz2", ".xz", ".zst", ".tar", ".7z")
_PACKED_STARTS = (b"\x1f\x8b", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"7z\xbc\xaf")
_OTHER_TABLES = (".arrow", ".feather", ".orc", ".avro", ".h5", ".hdf5", ".sqlite", ".db", ".arff")
_TEXT_TABLES = (".csv", ".tsv", ".txt")
_FIRST_FILES = 1000


def refuse_file(path: Path, head: bytes) -> None:
    suffix = path.suffix.lower()
    is_office = head.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0"))
    if suffix in _SPREADSHEETS or (suffix in _TEXT_TABLES and is_office):
        problem = (
            "is a spreadsheet's own file" if suffix in _SPREADSHEETS else "is packed, as .xlsx is"
        )
        raise InputError(f"{path} {problem}.", "Save the sheet as CSV UTF-8.")
    if suffix in _PACKED_SUFFIXES or head.startswith(_PACKED_STARTS):
        raise InputError(f"{path} is compressed, or an archive.", "Unpack it first.")
    if suffix in _OTHER_TABLES:
        raise InputError(f"{path}: {suffix} files are not read.", "Save it as Parquet or CSV.")


def refuse_folder_of_rows(path: Path) -> None:
    """Refuse a folder that has files of rows or of text, and no images."""
    if image_folder.has_images(path):
        return
    found = [
        file
        for file in islice(file_sets.walk(path), _FIRST_FILES)
        if file.suffix.lower() in formats.SUFFIXES
    ]
    if not found:
        return
    hint = "Give --data one of those files. Only Parquet shards are read as a folder."
    if Counter(file.suffix.lower() for file in found)[".txt"] > 1:
        hint = "Give --data one file, with a text on each line or in each row of a CSV."
    raise InputError(
        f"{path} is a folder with no images or clips. It holds {listing(found, 4)}.", hint
    )
