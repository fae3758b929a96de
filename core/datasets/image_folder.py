"""Reading images as data: one file, a folder (flat or by class), or a list in a CSV file."""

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
from triton_parity.core.datasets.to_inputs import prepare_image
from triton_parity.core.errors import InputError, listing

log = logging.getLogger(__name__)

MAX_CSV_BYTES = 256 * files.MIB
# A CSV's headings may be up to this many rows above its first image.
_HEADING_ROWS = 50
# This many unreadable images are left out even if they are more than a tenth of the data.
_ALWAYS_TOLERATED = 3
_LABEL_HEADINGS = (
    "label", "class", "target", "category", "classname", "labelname", "classid", "labelid",
    "classindex", "labels", "y",
)  # fmt: skip
_IMAGE_STARTS = (b"\x89PNG", b"\xff\xd8\xff", b"RIFF")


@dataclass(frozen=True, slots=True)
class ImageFile:
    path: Path
    name: str
    label: str = ""


def is_image_list(path: Path, _head: bytes) -> bool:
    return path.is_file() and path.suffix.lower() in (".csv", ".tsv", ".txt")


def is_image_or_folder(path: Path, head: bytes) -> bool:
    return path.is_dir() or path.suffix.lower() in images.SUFFIXES or head.startswith(_IMAGE_STARTS)


def open_image_or_folder(path: Path, data_spec: DataSpec) -> Dataset:
    image_files = _list_folder(path) if path.is_dir() else [ImageFile(path, path.name)]
    return _open_images(image_files, data_spec, path)


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "$RECYCLE.BIN", "@eaDir")


def _is_image_name(text: str) -> bool:
    return text.lower().endswith(images.SUFFIXES)


def _walk(root: Path) -> Iterator[Path]:
    """Yield the visible files under `root`, relative to it. Each linked folder is entered once."""

    def fail(error: OSError) -> None:
        raise InputError(f"Cannot list {error.filename}: {error.strerror}.")

    seen = set()
    for folder, children, names in os.walk(root, onerror=fail, followlinks=True):
        real = Path(folder).resolve()
        if real in seen:
            children.clear()
            continue
        seen.add(real)
        children[:] = sorted(child for child in children if not _is_hidden(child))
        for name in sorted(names):
            if not _is_hidden(name) and name.lower() not in ("thumbs.db", "desktop.ini"):
                yield Path(folder, name).relative_to(root)


def _list_folder(root: Path) -> list[ImageFile]:
    """Return the images under `root`, each labelled with its class folder if it has one."""
    paths = list(_walk(root))
    if others := [path for path in paths if not _is_image_name(path.name)]:
        log.info("Skipped in %s, as not images: %s.", root, listing(others, most=3))
    paths = [path for path in paths if _is_image_name(path.name)]
    if not paths:
        raise InputError(f"There are no images in {root}.", "Check the path.")
    # The class folders may share a parent, such as `test`.
    depth = len(Path(os.path.commonpath([path.parent for path in paths])).parts)
    if depth and all(len(path.parts) == depth + 1 for path in paths):
        depth -= 1  # All images are in one folder, which is then their class.
    image_files = []
    for path in paths:
        label = path.parts[depth] if len(path.parts) > depth + 1 else ""
        image_files.append(ImageFile(root / path, path.as_posix(), label))
    return image_files


def open_image_list(path: Path, data_spec: DataSpec) -> Dataset:
    """Open the images that a CSV names, each with its label if there is a column of them."""
    table = Table(path, "data list", MAX_CSV_BYTES, is_row=_names_an_image)
    headings, first = _find_first_image(table)
    path_column = next(index for index, cell in enumerate(first.cells) if _is_image_name(cell))
    label_column = _label_column(table, headings, first, path_column)
    image_files = []
    for row in table:
        if row.line < first.line:
            continue
        # A list that was joined from several files repeats its headings.
        if not _names_an_image(row.cells) and _as_headings(row) in headings:
            continue
        label = "" if label_column is None else row.cell(label_column)
        if "\n" in label or "\n" in row.cell(path_column):
            raise table.unclosed_quote_error(row.line)
        image = _locate(row.cell(path_column), path.parent)
        if image is None:
            cells = listing(repr(cell) for cell in row.cells if cell)
            hint = "Paths are taken from the list's own folder. Correct the line, or remove it."
            raise InputError(f"Line {row.line} of {path} names no file that exists: {cells}.", hint)
        image_files.append(ImageFile(image, row.cell(path_column).replace("\\", "/"), label))
    return _open_images(image_files, data_spec, path)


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
    message = f"No cell of {table.path} names an image file."
    raise InputError(message, "Write 'path,label' on each line.")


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
            message = f"Cannot tell which column of {table.path} holds the labels."
            raise InputError(message, "Give it the heading 'label'.")
    return next(iter(others), None)


def _locate(cell: str, folder: Path) -> Path | None:
    """Find the file that a cell names, from the list's folder or else from the current one."""
    name = cell.replace("\\", "/")
    spellings = (cell, name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD")))
    places = (base / each for base in (folder, Path()) for each in spellings)
    # Unlike Path.is_file, this is false for names too long to be a path.
    return next((place for place in places if os.path.isfile(place)), None)  # noqa: PTH113


def _too_many_unreadable(count: int, total: int) -> bool:
    """Return whether too many images are unreadable: over a tenth, or half of a small set."""
    return count > max(_ALWAYS_TOLERATED, total // 10) or 2 * count >= total


def _take_evenly(image_files: Sequence[ImageFile], count: int) -> list[ImageFile]:
    """Return `count` images, taking one from each class in turn."""
    by_label: dict[str, list[ImageFile]] = {}
    for file in image_files:
        by_label.setdefault(file.label, []).append(file)
    in_turn = chain.from_iterable(zip_longest(*by_label.values()))
    return [file for file in in_turn if file is not None][:count]


def _open_images(image_files: Sequence[ImageFile], data_spec: DataSpec, where: Path) -> Dataset:
    specs = data_spec.signature.inputs
    if len(specs) != 1:
        message = f"{where} holds images, and the model has {len(specs)} inputs."
        raise InputError(message, "Give --data an .npz file with one array for each input.")
    (spec,) = specs
    takes_encoded_files = spec.dtype == "BYTES"
    if not takes_encoded_files:
        preprocessing.geometry(spec)  # Raises unless the input is an image.
    names = {file.label for file in image_files if file.label and data_spec.labelled}
    classes = labels.match_classes(names, data_spec.classes, data_spec.class_count, where) or {}
    if data_spec.limit is not None and data_spec.limit < len(image_files):
        image_files = _take_evenly(image_files, data_spec.limit)
    total = len(image_files)
    skipped: list[str] = []

    def read() -> Iterator[Batch]:
        skipped.clear()
        for file in image_files:
            try:
                pixels = images.read_image(file.path)
            except images.UnreadableImageError as error:
                skipped.append(file.name)
                if total == 1:
                    raise
                if _too_many_unreadable(len(skipped), total):
                    raise InputError(
                        f"At least {len(skipped):,} of the {total:,} images in {where} "
                        f"cannot be read, which is too many to leave out. {error.message}",
                        "Repair, convert or remove them.",
                    ) from None
                log.warning("%s It is left out.", error.message)
                continue
            if takes_encoded_files:
                shape = (1,) * (len(spec.shape) + 1)
                inputs = {spec.name: np.array([file.path.read_bytes()], object).reshape(shape)}
            else:
                inputs = prepare_image(pixels, data_spec, file.path)
            yield Batch(inputs, (file.name,), np.array([classes.get(file.label, NO_LABEL)]))

    return Dataset(str(where), total, read, skipped=skipped)
