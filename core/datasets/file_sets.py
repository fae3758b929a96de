"""Data with one file for each sample: finding the files, their classes, and leaving some out."""

import logging
import os
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, zip_longest
from pathlib import Path

from triton_parity.core.datasets import labels
from triton_parity.core.datasets.batches import NO_LABEL, Batch, Dataset, DataSpec
from triton_parity.core.datasets.rows.columns import NO_COLUMN
from triton_parity.core.errors import InputError, listing

log = logging.getLogger(__name__)

# This many unreadable files are left out even if they are more than a tenth of the data.
_ALWAYS_TOLERATED = 3
# Where Hugging Face's imagefolder and audiofolder keep their labels.
_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")


@dataclass(frozen=True)
class FileKind:
    """Images or clips. A file that raises `unreadable` is left out; other errors end the run."""

    plural: str
    suffixes: tuple[str, ...]
    unreadable: type[InputError]

    def is_name(self, text: str) -> bool:
        return text.lower().endswith(self.suffixes)


@dataclass(frozen=True, slots=True)
class SampleFile:
    path: Path
    name: str
    label: str | int = ""  # A class's name, or its index if that is already known.


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "$RECYCLE.BIN", "@eaDir")


def walk(root: Path) -> Iterator[Path]:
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


@dataclass(frozen=True)
class _Folder:
    """Only the files' names are kept, since a path takes several times their memory."""

    root: Path
    names: list[str]
    depth: int  # How many folders lie between the root and the class folders.

    def __iter__(self) -> Iterator[SampleFile]:
        for name in self.names:
            folders = name.split("/")[self.depth : -1]
            yield SampleFile(self.root / name, name, folders[0] if folders else "")


def list_folder(root: Path, kind: FileKind) -> Iterable[SampleFile]:
    """Return the files under `root`, each labelled with its class folder if it has one."""
    names = [path.as_posix() for path in walk(root)]
    if others := [name for name in names if not kind.is_name(name)]:
        log.info("Skipped in %s, as not %s: %s.", root, kind.plural, listing(others, most=3))
    names = list(filter(kind.is_name, names))
    if not names:
        raise InputError(f"There are no {kind.plural} in {root}.", "Check the path.")
    # The class folders may share a parent, such as `test`.
    parents = {name.rpartition("/")[0] for name in names}
    depth = len(Path(os.path.commonpath(list(parents))).parts)
    if depth and len(parents) == 1:
        depth -= 1  # All files are in one folder, which is then their class.
    return _Folder(root, names, depth)


def locate(cell: str, folder: Path) -> Path | None:
    """Find the file that a cell names, from the list's folder or else from the current one."""
    name = cell.replace("\\", "/")
    spellings = (cell, name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD")))
    places = (base / each for base in (folder, Path()) for each in spellings)
    # Unlike Path.is_file, this is false for names too long to be a path.
    return next((place for place in places if os.path.isfile(place)), None)  # noqa: PTH113


def _too_many_unreadable(count: int, total: int) -> bool:
    """Return whether too many files are unreadable: over a tenth, or half of a small set."""
    return count > max(_ALWAYS_TOLERATED, total // 10) or 2 * count >= total


def _take_evenly(found: Iterable[SampleFile], count: int) -> list[SampleFile]:
    """Return `count` files, taking one from each class in turn."""
    by_label: dict[str | int, list[SampleFile]] = {}
    for file in found:
        if len(of_class := by_label.setdefault(file.label, [])) < count:
            of_class.append(file)
    in_turn = chain.from_iterable(zip_longest(*by_label.values()))
    return [file for file in in_turn if file is not None][:count]


def open_files(
    found: Iterable[SampleFile],
    kind: FileKind,
    to_sample: Callable[[SampleFile, int], Batch],
    data_spec: DataSpec,
    where: Path,
) -> Dataset:
    """Open files as batches of one. `found` is gone through several times, and is not kept."""
    counts = Counter(file.label for file in found)
    labelled = data_spec.labelled and (data_spec.label_column or "").lower() != NO_COLUMN
    names = {label for label in counts if isinstance(label, str) and label and labelled}
    classes = labels.match_classes(names, data_spec.classes, data_spec.class_count, where) or {}
    total = counts.total()
    if data_spec.limit is not None and data_spec.limit < total:
        found, total = _take_evenly(found, data_spec.limit), data_spec.limit
    skipped: list[str] = []

    def read() -> Iterator[Batch]:
        skipped.clear()
        for file in found:
            label = classes.get(file.label, NO_LABEL) if isinstance(file.label, str) else file.label
            try:
                sample = to_sample(file, label)
            except kind.unreadable as error:
                skipped.append(file.name)
                if total == 1:
                    raise
                if _too_many_unreadable(len(skipped), total):
                    raise InputError(
                        f"At least {len(skipped):,} of the {total:,} {kind.plural} in {where} "
                        f"cannot be read, which is too many to leave out. {error.message}",
                        error.hint or "Repair, convert or remove them.",
                    ) from None
                log.warning("%s It is left out.", error.message)
                continue
            yield sample

    notes = {
        name: f"{name} was not read. To use its labels, pass --data {where / name}."
        for name in _METADATA
        if labelled and (where / name).is_file()
    }
    return Dataset(str(where), total, read, skipped=skipped, notes=notes)
