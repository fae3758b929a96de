"""Finding which columns hold a text, or a pair of texts, and which holds the labels."""

import re
from dataclasses import dataclass

from triton_parity.core import tasks
from triton_parity.core.datasets import csv_rows
from triton_parity.core.datasets.batches import DataSpec
from triton_parity.core.datasets.rows import columns
from triton_parity.core.datasets.rows.row_file import RowFile, shorten
from triton_parity.core.datasets.text import encoding
from triton_parity.core.errors import InputError

_SINGLE = (
    "text", "texts", "sentence", "sentences", "review", "review_text", "review_body", "content",
    "comment", "comment_text", "message", "tweet", "utterance", "body", "document", "passage",
    "input", "input_text", "prompt", "query", "question",
)  # fmt: skip
_ASKED = ("query", "query_text", "question", "anchor", "claim")
_FOUND = (
    "passage", "passage_text", "document", "doc", "context", "paragraph", "text", "sentence",
    "content", "answer", "response", "positive", "evidence",
)  # fmt: skip
_PAIRS = (
    ("text", "text_pair"),
    ("premise", "hypothesis"),
    ("prompt", "response"),
    *((f"{word}1", f"{word}2") for word in ("sentence", "sent", "text", "question", "s")),
    *((f"{word}_a", f"{word}_b") for word in ("sentence", "text")),
    *((first, second) for first in _ASKED for second in _FOUND),
)
_LABELS = columns.TEXT_LABEL_HEADINGS
# These are headings too, but beside another column of text they may not be the one that is meant.
_OTHERS = ("title", "headline", "summary", "description", "feedback")
USUAL = (*_SINGLE, *(word for pair in _PAIRS for word in pair), *_LABELS, *_OTHERS)

_OF_ONE_TEXT = (tasks.SENTENCE_SIMILARITY, tasks.TOKEN_CLASSIFICATION)
_NAME_THEM = {
    1: "The model takes one text at a time. Pass --column with one of those.",
    2: "Pass --column twice, for the two texts of a pair.",
    None: "Pass --column with one of those, or twice for a pair.",
}


@dataclass(frozen=True)
class TextColumns:
    texts: tuple[int, ...]
    label: int | None
    notes: dict[str, str]  # How the file was read, where its headings do not settle that.


def choose(file: RowFile, data_spec: DataSpec) -> TextColumns:
    given = tuple(columns.find(file, heading) for heading in data_spec.columns)
    if len(given) > 2:
        raise InputError(f"--column was given {len(given)} times. A sample is one text or a pair.")
    label = columns.label_column(file, data_spec, given)
    texts = given or _by_headings(file, data_spec, label)
    if label is None and data_spec.label_column is None:
        label = _likely_labels(file, data_spec, texts)
    notes = dict(file.notes)
    if not texts:
        texts = _by_content(file, data_spec, label)
        if columns.others(file, [*texts, label]) or (len(file.headings) > 1 and file.notes):
            notes["text"] = (
                f"The text was taken from column {columns.titles(file, texts)} of "
                f"{len(file.headings)}. --column chooses another."
            )
    label = label if has_classes(data_spec) else None
    is_plain = data_spec.label_column or label in columns.headed(file, ["label", "labels"])
    if label is not None and not is_plain:
        notes["labels"] = f"The labels were taken from column {file.title(label)}."
    return TextColumns(texts, label, notes)


def has_classes(data_spec: DataSpec) -> bool:
    """Return whether the model may give each text a class, so that a label can be of use."""
    per_text = any(len(spec.shape) < 2 for spec in data_spec.signature.outputs)
    return data_spec.labelled and per_text and data_spec.task not in _OF_ONE_TEXT


def texts_wanted(data_spec: DataSpec) -> int | None:
    if encoding.takes_raw_text(data_spec.signature):
        return len(data_spec.signature.inputs)
    if data_spec.task in _OF_ONE_TEXT:
        return 1
    return 2 if data_spec.task == tasks.TEXT_RANKING else None


def _by_headings(file: RowFile, data_spec: DataSpec, label: int | None) -> tuple[int, ...]:
    def headed(*words: str) -> list[int]:
        found = [column for column in columns.headed(file, words) if column != label]
        # `sentence` or `question` may head a number, and `answer` a class.
        filled = [each for each in found if _holds_text(file, each)]
        return [
            each for each in filled if not columns.holds_classes(file, each, data_spec)
        ] or filled

    pairs = [
        (first, second)
        for words in _PAIRS
        if len(both := headed(*words)) > 1
        for first in headed(words[0])
        for second in headed(words[1])
        if first in both and second in both
    ]
    wanted, singles = texts_wanted(data_spec), headed(*_SINGLE)
    if len(pairs) == 1 and wanted != 1:
        return pairs[0]
    if wanted == 2 and not pairs and len(_prose(file, label)) == 2:
        return ()
    if pairs or len(singles) > 1:
        raise _ambiguous(file, wanted)
    return tuple(singles)


def _by_content(file: RowFile, data_spec: DataSpec, label: int | None) -> tuple[int, ...]:
    if len(file.headings) == 1:
        is_headed = label == 0 or columns.headed(file, _LABELS)
        if is_headed or columns.holds_classes(file, 0, data_spec) or not _holds_text(file, 0):
            raise InputError(
                f"{file.path} has only a column of labels or numbers, and no texts.",
                "Add a column headed 'text'. If these are the texts, pass --column 1.",
            )
        return (0,)
    if file.may_be_sentences and label is None:
        raise _sentences_error(file)
    found = _prose(file, label)
    wanted = texts_wanted(data_spec)
    # A line of JSON such as ["a", "b"] can only be a pair. Two columns might be a title and a text.
    is_list = not file.has_headings and not file.delimiter and wanted is None
    if len(found) != 1 and not (len(found) == 2 and (wanted == 2 or is_list)):
        raise _ambiguous(file, wanted)
    return tuple(found)


def _sentences_error(file: RowFile) -> InputError:
    row = next((row for row in file.first if row.text(1)), file.first[0])
    cells = ", ".join(repr(shorten(row.text(column), 40)) for column in (0, 1))
    return InputError(
        f"{file.where(row)}: cannot tell whether {file.delimiter!r} is part of the text, or "
        f"separates the cells {cells}.",
        "If each line is one text, make the first line the heading 'text', or save the file as "
        ".txt. If there are columns, pass --column with the number of the one that has the text.",
    )


def _ambiguous(file: RowFile, wanted: int | None) -> InputError:
    return InputError(columns.ambiguous(file, "the text", "--column").message, _NAME_THEM[wanted])


def _holds_text(file: RowFile, column: int) -> bool:
    cells = (row.cells[column] for row in file.first)
    return any(isinstance(cell, str | bytes) for cell in cells) and any(
        re.search(r"[^\d\s.,:/+\-eE]", value) for value in columns.values(file, column)
    )


def _prose(file: RowFile, label: int | None) -> list[int]:
    """Return the columns of text. Beside any with several words, single words are ids or tags."""
    texts = [each for each in columns.others(file, [label]) if _holds_text(file, each)]
    of_words = [each for each in texts if any(" " in value for value in columns.values(file, each))]
    return of_words or texts


def _likely_labels(file: RowFile, data_spec: DataSpec, texts: tuple[int, ...]) -> int | None:
    """Find a column of labels that is not headed `label`: by its class names, or as the rest."""
    others = columns.others(file, texts) if len(file.headings) > 1 else []
    found = [each for each in others if columns.holds_classes(file, each, data_spec)]
    found = found or [each for each in columns.headed(file, _LABELS) if each in others][:1]
    if not found and not file.has_headings:
        classes = set(range(max(data_spec.class_count or 0, 2)))
        found = [
            each
            for each in others
            if set(map(csv_rows.whole_number, columns.values(file, each))) <= classes
        ]
    if len(found) > 1 and has_classes(data_spec):
        raise columns.ambiguous(file, "the labels", "--label-column")
    return found[0] if found else None
