"""Choosing what a file of rows is to a model: texts, a list of images, or a table of numbers."""

import math
import re
from pathlib import Path

from triton_parity.core import files
from triton_parity.core.datasets import image_folder, images, preprocessing
from triton_parity.core.datasets.audio import clips
from triton_parity.core.datasets.batches import Dataset, DataSpec
from triton_parity.core.datasets.rows import columns, formats
from triton_parity.core.datasets.rows.row_file import RowFile
from triton_parity.core.datasets.tables import matching
from triton_parity.core.datasets.tables import reader as tables
from triton_parity.core.datasets.text import encoding, roles
from triton_parity.core.datasets.text import reader as texts
from triton_parity.core.errors import InputError, listing

_PEEK_BYTES = 64 << 10
_WORDS = re.compile(r"[^\W\d_]{2,}[,;]? [^\W\d_]+[,;]? [^\W\d_]|[^\W\d_\x00-\u2fff]{6}")
_NUMBER = re.compile(r"\d+(?:\.\d+)?")
# A CSV with this many numbers in a line may be the pixels of an image.
_FEWEST_PIXELS = 16


def open_rows(path: Path, data_spec: DataSpec) -> Dataset:
    inputs = data_spec.signature.inputs
    is_csv = formats.is_delimited(path)
    lines = _first_lines(path, data_spec, is_csv=is_csv)
    names_images = any(_names_file(line, images.SUFFIXES) for line in lines)
    order = preprocessing.layout(inputs[0].shape) if len(inputs) == 1 else None
    takes_files = len(inputs) == 1 and inputs[0].dtype == "BYTES" and inputs[0].name != "text"
    if names_images and (order or takes_files) and not encoding.has_tokenizer(data_spec):
        return image_folder.open_image_list(path, data_spec)
    if not data_spec.columns:
        _refuse_lists_of_files(path, lines, data_spec)
    if texts.takes_text(data_spec) and (is_csv or not _is_tokenised(path, data_spec)):
        return texts.open_texts(path, data_spec)
    has_sentences = 2 * sum(bool(_WORDS.search(line)) for line in lines) >= max(len(lines), 1)
    most_numbers = max((len(_NUMBER.findall(line)) for line in lines), default=0)
    if order in ("CHW", "HWC") and (has_sentences or most_numbers < _FEWEST_PIXELS):
        return image_folder.open_image_list(path, data_spec)
    if has_sentences and path.suffix.lower() == ".txt" and not any("\t" in line for line in lines):
        raise _text_error(path, data_spec)
    file = tables.open_file(path, data_spec)
    if not data_spec.columns and _is_only_text(file, data_spec, has_sentences=has_sentences):
        raise _text_error(path, data_spec)
    return tables.open_table(file, data_spec)


def _is_only_text(file: RowFile, data_spec: DataSpec, *, has_sentences: bool) -> bool:
    """Return whether a file has text, and numbers only such as a label or a rating."""
    inputs = data_spec.signature.inputs
    if any(spec.dtype == "BYTES" for spec in inputs):
        return False
    others = columns.others(file, ())
    numeric = [column for column in others if matching.holds_numbers(file, column)]
    given = matching.width(file, numeric)
    if not numeric or not has_sentences or len(numeric) == len(others):
        return bool(others) and not numeric
    if all(map(roles.holds_tokens, inputs)) and -1 in inputs[0].shape:
        return given == len(numeric)  # No cell is a list of token ids.
    return given == 1 and sum(abs(math.prod(spec.shape)) for spec in inputs) > 1


def _first_lines(path: Path, data_spec: DataSpec, *, is_csv: bool) -> list[str]:
    """Return the first rows as rough text, which is enough to see what kind of thing they hold."""
    if not is_csv:
        rows = formats.open_rows(path, data_spec).first
        return ["\t".join(str(cell)[:1000] for cell in row.cells) for row in rows]
    with files.reporting_read_errors(path, "data"), path.open("rb") as file:
        start = file.read(_PEEK_BYTES).replace(b"\0", b"")
    return [line for line in start.decode(errors="ignore").splitlines() if line.strip()]


def _names_file(line: str, suffixes: tuple[str, ...]) -> bool:
    return any(cell.strip(" \"'").lower().endswith(suffixes) for cell in re.split("[\t,;|]", line))


def _refuse_lists_of_files(path: Path, lines: list[str], data_spec: DataSpec) -> None:
    """Refuse paths with at most a label each. Beside a text or numbers, a path is only an id."""
    for what, suffixes in (("images", images.SUFFIXES), ("clips", clips.SUFFIXES)):
        listed = [line for line in lines if _names_file(line, suffixes)]
        is_bare = all(len(re.split("[\t,;| ]+", line.strip())) <= 2 for line in listed)
        if 2 * len(listed) >= len(lines) and listed and is_bare:
            inputs = data_spec.signature.inputs
            takes = "text" if texts.takes_text(data_spec) else listing(inputs)
            hint = "Check the model and the data."
            if what == "clips" and inputs[0].is_float and len(inputs[0].shape) < 3:
                hint = "If it takes a waveform, pass --sample-rate with the rate that it expects."
            raise InputError(f"{path} lists {what}, and the model takes {takes}.", hint)


def _is_tokenised(path: Path, data_spec: DataSpec) -> bool:
    """Return whether a file has a column of numbers for each input, and so needs no tokenizer."""
    file = formats.open_rows(path, data_spec)
    return not data_spec.columns and all(
        any(isinstance(file.first[0].cells[n], list) for n in columns.matching(file, spec.name))
        for spec in data_spec.signature.inputs
    )


def _text_error(path: Path, data_spec: DataSpec) -> InputError:
    inputs = data_spec.signature.inputs
    if any(map(roles.holds_tokens, inputs)):
        message = f"{path} holds text, and no tokenizer is stored with the model."
        return InputError(message, encoding.GIVE_A_TOKENIZER)
    message = f"{path} holds text, and the model takes numbers: {listing(inputs)}."
    return InputError(message, "Give it a table of numbers, or an .npz file.")
