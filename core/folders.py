"""Image files: in a folder, flat or by class, or listed in a CSV."""

import logging
import os
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from pathlib import Path

import numpy as np

from triton_parity.core import files, images, labels, preprocessing, tables
from triton_parity.core.conform import Conformer
from triton_parity.core.errors import InputError, listing
from triton_parity.core.samples import NO_LABEL, Batch, Dataset, Wanted
from triton_parity.core.signature import Array

log = logging.getLogger(__name__)

MAX_CSV_BYTES = 256 * files.MIB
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
    rows = tables.read_rows(path, "data list", MAX_CSV_BYTES)
    start = next((at for at, (_, row) in enumerate(rows) if any(map(_is_image_name, row))), None)
    if start is None:
        raise InputError(
            f"No cell of {path} names an image file.", "Write 'path,label' on each line."
        )
    first = rows[start][1]
    column = next(at for at, cell in enumerate(first) if _is_image_name(cell))
    above = [[tables.heading(cell) for cell in row] for _, row in reversed(rows[:start])]
    titled = [row.index(word) for row in above for word in _LABEL_HEADINGS if word in row]
    others = [
        at for at in range(len(first)) if at != column and any(r[at] for _, r in rows[start:])
    ]
    if not titled and len(others) > 1:
        raise InputError(
            f"Cannot tell which column of {path} holds the labels.", "Give it the heading 'label'."
        )
    label = next(iter(titled or others), None)
    entries = []
    for line, row in rows[start:]:
        if [tables.heading(cell) for cell in row] in above:
            continue
        name = row[column].replace("\\", "/")
        spellings = (row[column], name, *(unicodedata.normalize(f, name) for f in ("NFC", "NFD")))
        places = (base / each for base in (path.parent, Path()) for each in spellings)
        # Unlike Path.is_file, this is false for names too long to be a path.
        image = next((place for place in places if os.path.isfile(place)), None)  # noqa: PTH113
        if image is None:
            raise InputError(
                f"Line {line} of {path} names no file that exists: {listing(map(repr, row))}.",
                "Paths are taken from the list's own folder. Correct the line, or remove it.",
            )
        entries.append(Entry(image, name, "" if label is None else row[label]))
    return entries


def open_images(entries: Sequence[Entry], wanted: Wanted, where: Path) -> Dataset:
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
                if len(skipped) == len(entries):
                    raise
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


def prepare_image(pixels: Array, wanted: Wanted, where: object) -> dict[str, Array]:
    spec = wanted.signature.inputs[0]
    try:
        array = preprocessing.prepare(pixels[None], spec, wanted.preprocessing)
    except InputError as error:
        raise InputError(f"{where}: {error.message}", error.hint) from None
    return Conformer(Wanted(wanted.signature, preprocessed=True), where)({spec.name: array})
