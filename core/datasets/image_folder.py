"""Image files: in a folder, flat or by class, or listed in a CSV."""

import logging
import os
import unicodedata
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from pathlib import Path

import numpy as np

from triton_parity.core import files
from triton_parity.core.datasets import csv_rows, images, labels, preprocessing
from triton_parity.core.datasets.batches import NO_LABEL, Batch, Dataset, DataSpec
from triton_parity.core.datasets.csv_rows import Row, Table
from triton_parity.core.datasets.to_inputs import Conformer, prepare_pixels
from triton_parity.core.errors import InputError, listing
from triton_parity.core.signature import Array

log = logging.getLogger(__name__)

MAX_CSV_BYTES = 256 * files.MIB
# How far above the first image a CSV's headings are looked for.
_HEADING_ROWS = 50
# This many unreadable images are left out even where they are more than a tenth.
_ALWAYS_TOLERATED = 3
_LABEL_HEADINGS = (
    *("label", "class", "target", "category", "classname", "labelname"),
    *("classid", "labelid", "classindex", "labels", "y"),
)


@dataclass(frozen=True, slots=True)
class Entry:
    path: Path
    name: str
    label: str = ""


def _hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "$RECYCLE.BIN", "@eaDir")


def _is_image_name(text: str) -> bool:
    return f".{text.rpartition('.')[2].lower()}" in images.SUFFIXES and "." in text


def list_folder(root: Path) -> list[Entry]:
    def fail(error: OSError) -> None:
        raise InputError(f"Cannot list {error.filename}: {error.strerror}.")

    found: list[Path] = []
    others: list[Path] = []
    seen = set()
    for folder, children, names in os.walk(root, onerror=fail, followlinks=True):
        real = Path(folder).resolve()
        if real in seen:
            children.clear()
            continue
        seen.add(real)
        children[:] = sorted(child for child in children if not _hidden(child))
        for name in sorted(names):
            if _hidden(name) or name.lower() in ("thumbs.db", "desktop.ini"):
                continue
            relative = Path(folder, name).relative_to(root)
            (found if _is_image_name(name) else others).append(relative)
    if others:
        log.info("Passed over in %s, as not images: %s.", root, listing(others, 3))
    if not found:
        raise InputError(f"There are no images in {root}.", "Check the path.")
    # Class folders may lie under one that holds them all, such as `test`.
    depth = len(Path(os.path.commonpath([path.parent for path in found])).parts)
    if depth and all(len(path.parts) == depth + 1 for path in found):
        depth -= 1
    return [
        Entry(
            root / path, path.as_posix(), path.parts[depth] if len(path.parts) > depth + 1 else ""
        )
        for path in found
    ]


def list_table(path: Path) -> list[Entry]:
    """Return the images that a CSV names, each with its label if there is a column of them."""
    table = Table(path, "data list", MAX_CSV_BYTES, is_row=_names_an_image)
    headings, first = _find_first_image(table)
    path_column = next(at for at, cell in enumerate(first.cells) if _is_image_name(cell))
    label_column = _label_column(table, headings, first, path_column)
    entries = []
    for row in table:
        if row.line < first.line:
            continue
        # Files that were joined repeat their headings.
        if not _names_an_image(row.cells) and _as_headings(row) in headings:
            continue
        label = "" if label_column is None else row.cell(label_column)
        if "\n" in label or "\n" in row.cell(path_column):
            raise table.open_quote(row.line)
        image = _locate(row.cell(path_column), path.parent)
        if image is None:
            cells = listing(repr(cell) for cell in row.cells if cell)
            raise InputError(
                f"Line {row.line} of {path} names no file that exists: {cells}.",
                "Paths are taken from the list's own folder. Correct the line, or remove it.",
            )
        entries.append(Entry(image, row.cell(path_column).replace("\\", "/"), label))
    return entries


def _names_an_image(cells: Sequence[str]) -> bool:
    return any(map(_is_image_name, cells))


def _as_headings(row: Row) -> list[str]:
    return [csv_rows.heading(cell) for cell in row.cells]


def _find_first_image(table: Table) -> tuple[list[list[str]], Row]:
    """Return the rows that may be headings, nearest first, and the first row with an image."""
    above: deque[Row] = deque(maxlen=_HEADING_ROWS)
    for row in table:
        if _names_an_image(row.cells):
            return [_as_headings(each) for each in reversed(above)], row
        above.append(row)
    raise InputError(
        f"No cell of {table.path} names an image file.", "Write 'path,label' on each line."
    )


def _label_column(
    table: Table, headings: Sequence[list[str]], first: Row, path_column: int
) -> int | None:
    """Return the column that is headed as the labels, or else the only one beside the paths."""
    for words in headings:
        for word in _LABEL_HEADINGS:
            if word in words:
                return words.index(word)
    others: set[int] = set()
    for row in table:
        if row.line >= first.line:
            others.update(column for column in row.used_columns if column != path_column)
        if len(others) > 1:
            raise InputError(
                f"Cannot tell which column of {table.path} holds the labels.",
                "Give it the heading 'label'.",
            )
    return next(iter(others), None)


def _locate(cell: str, folder: Path) -> Path | None:
    """Find the file that a cell names, from the list's folder or else from the current one."""
    name = cell.replace("\\", "/")
    spellings = (cell, name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD")))
    places = (base / each for base in (folder, Path()) for each in spellings)
    # Unlike Path.is_file, this is false for names too long to be a path.
    return next((place for place in places if os.path.isfile(place)), None)  # noqa: PTH113


def _too_many_unreadable(count: int, total: int) -> bool:
    """Whether the rest no longer stands for the data: over a tenth, or half of a small set."""
    return count > max(_ALWAYS_TOLERATED, total // 10) or 2 * count >= total


def open_images(entries: Sequence[Entry], wanted: DataSpec, where: Path) -> Dataset:
    specs = wanted.signature.inputs
    if len(specs) != 1:
        raise InputError(
            f"{where} holds images, and the model has {len(specs)} inputs.",
            "Give --data an .npz file with one array for each input.",
        )
    encoded = specs[0].dtype == "BYTES"
    if not encoded:
        preprocessing.geometry(specs[0])
    found = {entry.label for entry in entries if entry.label and wanted.labelled}
    classes = labels.match_classes(found, wanted.classes, wanted.class_count, where) or {}
    if wanted.limit is not None and wanted.limit < len(entries):
        groups: dict[str, list[Entry]] = {}
        for entry in entries:
            groups.setdefault(entry.label, []).append(entry)
        entries = [e for e in chain(*zip_longest(*groups.values())) if e][: wanted.limit]
    skipped: list[str] = []

    def read() -> Iterator[Batch]:
        skipped.clear()
        for entry in entries:
            try:
                pixels = images.read_image(entry.path)
            except images.UnreadableImageError as error:
                skipped.append(entry.name)
                if len(entries) == 1:
                    raise
                if _too_many_unreadable(len(skipped), len(entries)):
                    raise InputError(
                        f"At least {len(skipped):,} of the {len(entries):,} images in {where} "
                        f"cannot be read, which is too many to leave out. {error.message}",
                        "Repair, convert or remove them.",
                    ) from None
                log.warning("%s It is left out.", error.message)
                continue
            label = np.array([classes.get(entry.label, NO_LABEL)])
            if encoded:
                shape = (1,) * (len(specs[0].shape) + 1)
                inputs = {specs[0].name: np.array([entry.path.read_bytes()], object).reshape(shape)}
            else:
                inputs = prepare_image(pixels, wanted, entry.path)
            yield Batch(inputs, (entry.name,), label)

    return Dataset(str(where), len(entries), read, skipped=skipped)


def prepare_image(pixels: Array, wanted: DataSpec, where: object) -> dict[str, Array]:
    spec = wanted.signature.inputs[0]
    array = prepare_pixels(pixels[None], spec, wanted.preprocessing, where)
    return Conformer(DataSpec(wanted.signature, preprocessed=True), where)({spec.name: array})
