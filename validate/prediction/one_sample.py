"""Reading the one sample that `predict` is given: a file, one row of a file, or what was typed."""

import os
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from triton_parity.core import files, tasks
from triton_parity.core.datasets import non_finite
from triton_parity.core.datasets.audio import front_end
from triton_parity.core.datasets.batches import NO_LABEL, DataSpec
from triton_parity.core.datasets.readers import open_data, require_data
from triton_parity.core.datasets.rows import formats
from triton_parity.core.datasets.rows.row_file import Row, RowFile, numbered
from triton_parity.core.datasets.tables.reader import open_table
from triton_parity.core.datasets.text import encoding, headings, roles, samples
from triton_parity.core.datasets.text import reader as text_reader
from triton_parity.core.errors import InputError, listing
from triton_parity.core.signature import Arrays
from triton_parity.validate.reports import sample_names

T = TypeVar("T")

# The end of a sample's name in a report: a row's line, or an array's index.
_PICK = re.compile(r"(.+?)(:[0-9]+|\[[0-9]+\])")
_KINDS = "a FILE, --text or --row"


@dataclass(frozen=True)
class Request:
    """What the user gave. One of `path`, `texts` and `row` is set."""

    path: files.StrPath | None = None
    pick: str = ""  # Such as `:12` or `[4]`.
    texts: tuple[str, ...] = ()
    row: RowFile | None = None

    @classmethod
    def of(
        cls,
        path: files.StrPath | None,
        text: str | Sequence[str] | None,
        row: str | Mapping[str, float] | Sequence[float] | None,
    ) -> "Request":
        """Check what can be checked before a server is started."""
        count = sum(each is not None for each in (path, text, row))
        if count != 1:
            found = f"was given {count} of those" if count else "was given none"
            raise InputError(f"predict takes one sample, as {_KINDS}, and {found}.")
        if text is not None:
            return cls(texts=_checked_texts(text))
        if row is not None:
            return cls(row=_as_file(row))
        assert path is not None
        picked = _PICK.fullmatch(os.fspath(path))
        exists = os.path.exists  # Path.exists() raises for a sentence, which is too long a name.
        if picked and not exists(path) and exists(picked[1]):
            return cls(picked[1], picked[2])
        if " " in os.fspath(path).strip() and not exists(path):
            raise InputError(f"The file {path} does not exist.", "A text goes after --text.")
        require_data(path)
        return cls(path)


@dataclass(frozen=True)
class Sample:
    """A batch of one, and the file or the texts that it was made from."""

    inputs: Arrays
    path: Path | None = None
    texts: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


def read(request: Request, data_spec: DataSpec) -> Sample:
    if request.texts:
        return _of_texts(request.texts, data_spec)
    if request.row:
        return _of_row(request.row, data_spec)
    assert request.path is not None
    path = Path(request.path)
    has_lines = path.suffix.lower() == ".txt" or formats.has_rows(path)
    if has_lines and encoding.takes_text(data_spec):
        file = text_reader.open_file(path, data_spec)
        columns = headings.choose(file, data_spec).texts
        row = _pick(request, ((file.name(row), row) for row in file.rows()), file.count())
        return _of_texts(tuple(text_reader.text_of(file, row, each) for each in columns), data_spec)
    dataset = open_data(request.path, data_spec, allow_non_finite=True)
    named = ((sample_names.place(each.names[0]), each) for each in dataset.batches(1))
    batch = _pick(request, named, dataset.size)
    (batch,) = non_finite.refuse(replace(dataset, read=lambda: iter([batch]))).read()
    notes = () if request.pick else tuple(dataset.notes.values())
    return Sample(batch.inputs, path, notes=notes)


def _pick(request: Request, named: Iterable[tuple[str, T]], size: int | None) -> T:
    """Return the sample that the request names, or else the only one."""
    places: list[str] = []
    for place, sample in named:
        if place.endswith(request.pick) and (request.pick or size == 1):
            return sample
        places = [*places[:1], place]
        if not request.pick:
            break
    if not places:
        raise InputError(f"{request.path} holds no sample that can be read.")
    first = _PICK.fullmatch(places[0])
    hint = f"Give one of the files, such as {places[0]}."
    if first:
        hint = f"Name one, as in: {shlex.quote(f'{request.path}{first[2]}')}"
    if request.pick:
        found = f"Its samples go from {places[0]} to {places[-1]}."
        raise InputError(f"There is no sample {request.path}{request.pick}. {found}", hint)
    raise InputError(f"{request.path} holds {size} samples, and predict takes one.", hint)


def _checked_texts(text: str | Sequence[str]) -> tuple[str, ...]:
    texts = (text,) if isinstance(text, str) else tuple(text)
    if len(texts) not in (1, 2) or not all(isinstance(each, str) for each in texts):
        raise InputError(f"--text takes one string, or two for a pair, not {listing(texts)}.")
    for each in texts:
        if not each.strip():
            raise InputError("--text is empty.")
        if re.search("[\ud800-\udfff]", each):
            raise InputError("--text is not UTF-8.", "Set the terminal to UTF-8, or give a file.")
    return texts


def _of_texts(texts: tuple[str, ...], data_spec: DataSpec) -> Sample:
    inputs = data_spec.signature.inputs
    may_take_text = encoding.takes_text(data_spec) or any(map(roles.holds_tokens, inputs))
    if front_end.takes_audio(data_spec) or not may_take_text:
        message = f"The model takes {listing(inputs)}, and no text."
        raise InputError(message, "Give it a file in place of --text.")
    wanted = headings.texts_wanted(data_spec)
    if len(texts) == 1 and (wanted == 2 or data_spec.task == tasks.QUESTION_ANSWERING):
        raise InputError("The model takes a pair of texts.", "Give --text twice.")
    if len(texts) == 2 and wanted == 1:
        raise InputError("The model takes one text, and not a pair.", "Give --text once.")
    notes: dict[str, str] = {}
    given = [samples.TextSample("the sample", texts, NO_LABEL)]
    batch = next(samples.batches(given, data_spec, notes), None)
    if batch is None:
        raise InputError("The text has nothing that the model's tokenizer keeps.")
    cut: tuple[str, ...] = ()
    if "cut" in notes:
        limit = encoding.Encoder(data_spec).max_length
        cut = (f"The {'pair' if len(texts) == 2 else 'text'} was cut to {limit} tokens.",)
    return Sample(batch.inputs, texts=texts, notes=cut)


def _of_row(row: RowFile, data_spec: DataSpec) -> Sample:
    if encoding.takes_text(data_spec):
        raise InputError("The model takes text, and no row of numbers.", "Pass --text.")
    takes_images = data_spec.processor and data_spec.processor.has_image_processor
    if takes_images or front_end.takes_audio(data_spec):
        message = f"The model takes {listing(data_spec.signature.inputs)}, and no row of numbers."
        raise InputError(message, "Give it a file in place of --row.")
    try:
        return Sample(next(non_finite.refuse(open_table(row, data_spec)).read()).inputs)
    except InputError as error:
        raise InputError(error.message.removeprefix("Line 1 of "), error.hint) from None


def _as_file(row: str | Mapping[str, float] | Sequence[float]) -> RowFile:
    """Return a typed row as a file of one, to be matched to the inputs as any file is."""
    names: tuple[str, ...] = ()
    cells: list[object]
    if isinstance(row, str):
        parts = [[word.strip() for word in cell.rsplit("=", 1)] for cell in row.split(",")]
        names = tuple(part[0] for part in parts if len(part) == 2)
        cells = [part[-1] for part in parts]
    elif isinstance(row, Mapping):
        names, cells = tuple(map(str, row)), [np.asarray(each).tolist() for each in row.values()]
    else:
        cells = [np.asarray(each).tolist() for each in row]
    if not cells or len(names) not in (0, len(cells)):
        raise InputError(
            "--row takes numbers, with a heading for each of them or for none.",
            "Write 41,5.2 or age=41,income=5.2, with a point for decimals.",
        )
    rows = [Row(1, cells)]
    return RowFile(Path("--row"), names or numbered(len(cells)), rows.__iter__, bool(names))
