"""Reading images as data: one file, a folder (flat or by class), or a list in a CSV file."""

from collections import deque
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from triton_parity.core import files
from triton_parity.core.datasets import csv_rows, file_sets, images, preprocessing
from triton_parity.core.datasets.batches import Batch, Dataset, DataSpec
from triton_parity.core.datasets.csv_rows import Row, Table
from triton_parity.core.datasets.file_sets import FileKind, SampleFile
from triton_parity.core.datasets.rows import columns, formats
from triton_parity.core.datasets.rows.row_file import shorten
from triton_parity.core.datasets.text import encoding
from triton_parity.core.datasets.to_inputs import prepare_image
from triton_parity.core.errors import InputError, listing

MAX_CSV_BYTES = 256 * files.MIB
# A CSV's headings may be up to this many rows above its first image.
_HEADING_ROWS = 50
_PATH_HEADINGS = ("path", "file", "filename", "image", "imagepath")
_IMAGE_STARTS = (b"\x89PNG", b"\xff\xd8\xff", b"RIFF")
_IMAGES = FileKind("images", images.SUFFIXES, images.UnreadableImageError)


def has_images(folder: Path) -> bool:
    return any(_IMAGES.is_name(file.name) for file in file_sets.walk(folder))


def is_image_or_folder(path: Path, head: bytes) -> bool:
    return path.is_dir() or path.suffix.lower() in images.SUFFIXES or head.startswith(_IMAGE_STARTS)


def open_image_or_folder(path: Path, data_spec: DataSpec) -> Dataset:
    found = file_sets.list_folder(path, _IMAGES) if path.is_dir() else [SampleFile(path, path.name)]
    return _open_images(found, data_spec, path)


def open_image_list(path: Path, data_spec: DataSpec) -> Dataset:
    """Open the images that a list names, each with its label if there is a column of them."""
    if data_spec.columns or data_spec.label_column or not formats.is_delimited(path):
        return _open_images(_by_headings(path, data_spec), data_spec, path)
    table = Table(path, "data list", MAX_CSV_BYTES, is_row=_names_an_image)
    headings, first = _find_first_image(table)
    path_column = next(index for index, cell in enumerate(first.cells) if _IMAGES.is_name(cell))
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
        image = file_sets.locate(row.cell(path_column), path.parent)
        if image is None:
            cells = listing(repr(cell) for cell in row.cells if cell)
            hint = "Paths are taken from the list's own folder. Correct the line, or remove it."
            raise InputError(f"Line {row.line} of {path} names no file that exists: {cells}.", hint)
        image_files.append(SampleFile(image, row.cell(path_column).replace("\\", "/"), label))
    return _open_images(image_files, data_spec, path)


def _by_headings(path: Path, data_spec: DataSpec) -> list[SampleFile]:
    file = formats.open_rows(path, data_spec, _PATH_HEADINGS, comments=True)
    if any(isinstance(cell, dict) and "bytes" in cell for cell in file.first[0].cells):
        message = f"{path} holds the images themselves, and only paths are read from a list."
        raise InputError(message, "Write the images out as files, and give --data their folder.")
    found = [columns.find(file, heading) for heading in data_spec.columns] or [
        column
        for column in range(len(file.headings))
        if _IMAGES.is_name(file.first[0].text(column))
    ]
    if not found:
        raise _no_images_error(path)
    if len(found) > 1:
        raise columns.ambiguous(file, "the images' paths", "--column")
    labelled = columns.label_column(file, data_spec, found)
    image_files = []
    for row in file.rows():
        name = row.text(found[0])
        if (image := file_sets.locate(name, path.parent)) is None:
            message = f"{file.where(row, found[0])} names no file that exists: {shorten(name)!r}."
            raise InputError(message, "Paths are taken from the list's own folder.")
        label = "" if labelled is None else row.text(labelled)
        image_files.append(SampleFile(image, name.replace("\\", "/"), label))
    return image_files


def _no_images_error(path: Path) -> InputError:
    return InputError(
        f"No cell of {path} names an image file, and the model takes images.",
        "Write 'path,label' on each line. If the model is meant for texts or for a table, convert "
        "it with their --input-shape.",
    )


def _names_an_image(cells: Sequence[str]) -> bool:
    return any(map(_IMAGES.is_name, cells))


def _as_headings(row: Row) -> list[str]:
    return [csv_rows.heading(cell) for cell in row.cells]


def _find_first_image(table: Table) -> tuple[list[list[str]], Row]:
    """Return the rows that may be headings, nearest first, and the first row with an image."""
    above: deque[Row] = deque(maxlen=_HEADING_ROWS)
    for row in table:
        if _names_an_image(row.cells):
            return [_as_headings(each) for each in reversed(above)], row
        above.append(row)
    raise _no_images_error(table.path)


def _label_column(
    table: Table, headings: Sequence[list[str]], first: Row, path_column: int
) -> int | None:
    """Return the column that is headed as the labels, or else the only one beside the paths."""
    for words in headings:
        for word in columns.LABEL_HEADINGS:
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


def _open_images(image_files: Iterable[SampleFile], data_spec: DataSpec, where: Path) -> Dataset:
    specs = data_spec.signature.inputs
    if encoding.has_tokenizer(data_spec) and all(not spec.is_float for spec in specs):
        message = f"{where} holds images, and the model takes text."
        raise InputError(message, "Give --data a .txt, CSV, JSON Lines or Parquet file of texts.")
    if len(specs) != 1:
        message = f"{where} holds images, and the model has {len(specs)} inputs."
        raise InputError(message, "Give --data an .npz file with one array for each input.")
    (spec,) = specs
    takes_encoded_files = spec.dtype == "BYTES"
    if not takes_encoded_files:
        preprocessing.geometry(spec)  # Raises unless the input is an image.

    def to_sample(file: SampleFile, label: int) -> Batch:
        pixels = images.read_image(file.path)
        if takes_encoded_files:
            shape = (1,) * (len(spec.shape) + 1)
            inputs = {spec.name: np.array([file.path.read_bytes()], object).reshape(shape)}
        else:
            inputs = prepare_image(pixels, data_spec, file.path)
        return Batch(inputs, (file.name,), np.array([label]))

    return file_sets.open_files(image_files, _IMAGES, to_sample, data_spec, where)
