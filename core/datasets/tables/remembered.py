"""The headings of the table that a model was traced with, which are stored with its version.

A vector of features has no names, so nothing else could tell that a later file has its columns in
another order.
"""

from dataclasses import asdict, dataclass, field
from pathlib import Path

import msgspec

from triton_parity.core import files
from triton_parity.core.datasets import processor as processors
from triton_parity.core.datasets.processor import Processor
from triton_parity.core.errors import InputError

_FILE = "columns.json"
_FORMAT_VERSION = 1
_MAX_BYTES = 4 * files.MIB


@dataclass(frozen=True)
class Headings:
    """The headings of the columns that feed each input, by its name, and that of the labels."""

    inputs: dict[str, list[str]] = field(default_factory=dict)
    label: str | None = None


def save(headings: Headings, version_folder: Path) -> Processor:
    folder = version_folder / processors.FOLDER
    files.write_json(folder / _FILE, {"format_version": _FORMAT_VERSION, **asdict(headings)})
    return Processor(folder)


def forget(version_folder: Path) -> None:
    (version_folder / processors.FOLDER / _FILE).unlink(missing_ok=True)


def is_stored(processor: Processor) -> bool:
    return (processor.folder / _FILE).is_file()


def load(processor: Processor | None) -> Headings:
    if processor is None or not is_stored(processor):
        return Headings()
    path = processor.folder / _FILE
    raw = files.read_bytes(path, "list of columns", _MAX_BYTES)
    try:
        return msgspec.convert(files.parse_versioned(raw, path, _FORMAT_VERSION), Headings)
    except msgspec.ValidationError as error:
        raise InputError(f"{path} is damaged: {error}.", "Restore it, or delete it.") from None
