"""Reading clips as data: one file, a folder (flat or by class), or a list of paths."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from triton_parity.core import tasks
from triton_parity.core.datasets import file_sets, images
from triton_parity.core.datasets.audio import clips
from triton_parity.core.datasets.audio.front_end import takes_audio
from triton_parity.core.datasets.audio.samples import ClipReader
from triton_parity.core.datasets.batches import Batch, Dataset, DataSpec
from triton_parity.core.datasets.file_sets import FileKind, SampleFile
from triton_parity.core.datasets.rows import columns, formats, label_cells
from triton_parity.core.datasets.rows.lines import open_lines
from triton_parity.core.datasets.rows.row_file import Row, RowFile, shorten
from triton_parity.core.errors import InputError

log = logging.getLogger(__name__)

CLIPS = FileKind("clips", clips.SUFFIXES, clips.UnreadableClipError)
PATH_HEADINGS = (
    "path", "file", "filename", "filepath", "audio", "audiopath", "audiofile", "audiofilepath",
    "wav", "wavpath", "wavfilename", "clip",
)  # fmt: skip
# How many of a folder's files show what it holds.
_FIRST_FILES = 200


def matches(path: Path, head: bytes, data_spec: DataSpec) -> bool:
    """Return whether to read a path as audio. Clips always are, so that errors speak of them."""
    if takes_audio(data_spec) and (path.is_dir() or formats.has_rows(path)):
        return True
    return is_clip(path, head) or is_clip_folder(path)


def is_clip(path: Path, head: bytes) -> bool:
    is_wav = head.startswith((b"RIFF", b"RF64")) and head[8:12] == b"WAVE"
    return is_wav or head.startswith(b"fLaC") or (path.is_file() and CLIPS.is_name(path.name))


def is_clip_folder(path: Path) -> bool:
    """Return whether a folder holds clips and no images."""
    if not path.is_dir() or not any(
        CLIPS.is_name(file.name) for file in islice(file_sets.walk(path), _FIRST_FILES)
    ):
        return False
    return not any(file.name.lower().endswith(images.SUFFIXES) for file in file_sets.walk(path))


def open_audio(path: Path, data_spec: DataSpec) -> Dataset:
    """Open a clip, a folder of clips, or a file of rows or lines that names clips."""
    data_spec = for_labels(data_spec)
    found: Iterable[SampleFile]
    notes: dict[str, str] = {}
    if path.is_dir():
        found = file_sets.list_folder(path, CLIPS)
    elif formats.has_rows(path):
        found = listed = _open_list(path, data_spec)
        notes.update(listed.file.notes)
    else:
        found = [SampleFile(path, path.name)]
    reader = ClipReader(data_spec, path, notes)

    def to_sample(file: SampleFile, label: int) -> Batch:
        return reader.sample(file.path, file.name, label)

    dataset = file_sets.open_files(found, CLIPS, to_sample, data_spec, path)
    notes.update(dataset.notes)

    def read() -> Iterator[Batch]:
        reader.start_pass()
        yield from dataset.read()

    return replace(dataset, read=read, notes=notes)


def for_labels(data_spec: DataSpec) -> DataSpec:
    """Turn labels off for a model that answers frame by frame. They are speakers or transcripts."""
    answers_per_clip = any(
        sum(size != 1 for size in spec.shape) <= 1 for spec in data_spec.signature.outputs
    )
    if answers_per_clip and data_spec.task != tasks.SPEECH_RECOGNITION:
        return data_spec
    if data_spec.labelled and data_spec.label_column not in (None, columns.NO_COLUMN):
        log.warning("The model gives no class for a whole clip, so --label-column has no effect.")
    return replace(data_spec, labelled=False)


@dataclass(frozen=True)
class _ClipList:
    """The clips that a file names. The file is read again for each pass."""

    file: RowFile
    column: int
    label_of: Callable[[Row], int]

    def __iter__(self) -> Iterator[SampleFile]:
        for row in self.file.rows():
            cell = row.text(self.column).strip().strip('"')  # Windows' "Copy as path" quotes it.
            path = file_sets.locate(cell, self.file.path.parent)
            if path is None:
                problem = f"there is no file {shorten(cell)!r}" if cell else "the path is missing"
                column = self.column if len(self.file.headings) > 1 else None
                raise InputError(
                    f"{self.file.where(row, column)}: {problem}.",
                    "Paths are taken from the list's own folder. Correct the line, or remove it.",
                )
            yield SampleFile(path, shorten(cell.replace("\\", "/")), self.label_of(row))


def _names_clip(row: Row, column: int) -> bool:
    return CLIPS.is_name(row.text(column).strip().strip('"'))


def _open_list(path: Path, data_spec: DataSpec) -> _ClipList:
    file = open_lines(path) if path.suffix.lower() == ".txt" else None
    if file is None or not all(_names_clip(row, 0) for row in file.first):
        file = formats.open_rows(path, data_spec, PATH_HEADINGS, comments=True)
    column = _path_column(file, data_spec)
    labelled = _label_column(file, data_spec, column) if data_spec.labelled else None
    # --limit is spread over the classes, so the labels of all rows are needed.
    label_of = label_cells.reader(file, labelled, replace(data_spec, limit=None))
    return _ClipList(file, column, label_of)


def _path_column(file: RowFile, data_spec: DataSpec) -> int:
    if len(data_spec.columns) > 1:
        message = f"--column was given {len(data_spec.columns)} times, and a sample is one clip."
        raise InputError(message, "Give it once, for the column with the clips' paths.")
    if data_spec.columns:
        return columns.find(file, data_spec.columns[0])
    every = range(len(file.headings))
    found = [column for column in every if any(_names_clip(row, column) for row in file.first)]
    if len(found) > 1:
        # A list often has a clip's name beside its path.
        top = file.first[0]
        exist = [each for each in found if file_sets.locate(top.text(each), file.path.parent)]
        found = exist or found
    if len(found) > 1:
        raise columns.ambiguous(file, "the clips' paths", "--column")
    if found:
        return found[0]
    if any(isinstance(cell, dict) and "bytes" in cell for cell in file.first[0].cells):
        message = f"{file.path} holds the sound itself, and only paths are read from a list."
        raise InputError(message, "Write the clips out as files, and give --data their folder.")
    raise InputError(
        f"The model takes audio, and no column of {file.path} names a WAV or FLAC file. "
        f"{columns.describe(file)}",
        "List each clip's path with its suffix, or give --data the clips' folder.",
    )


def _label_column(file: RowFile, data_spec: DataSpec, path_column: int) -> int | None:
    """Return the column that is headed as labels, or else the one that holds only class names."""
    headed = columns.label_column(file, data_spec, [path_column])
    if headed is not None or data_spec.label_column is not None:
        return headed
    others = columns.others(file, [path_column])
    named = [column for column in others if columns.holds_classes(file, column, data_spec)]
    if len(named) == 1:
        return named[0]
    is_pair = len(others) == 1 and not file.has_headings
    if is_pair and all(len(cell.split()) <= 2 for cell in columns.values(file, others[0])):
        return others[0]  # `path,label`, and not a transcript.
    if others:
        message = "No column of %s is headed as labels. To measure accuracy, pass --label-column."
        log.info(message, file.path)
    return None
