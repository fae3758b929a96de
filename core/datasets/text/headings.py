"""Finding which columns hold a text, or a pair of texts, and which holds the labels."""

import logging
import re
from dataclasses import dataclass

from triton_parity.core import tasks
from triton_parity.core.datasets import csv_rows, labels
from triton_parity.core.datasets.batches import DataSpec
from triton_parity.core.datasets.rows import columns
from triton_parity.core.datasets.rows.row_file import RowFile
from triton_parity.core.datasets.text import encoding
from triton_parity.core.errors import InputError

log = logging.getLogger(__name__)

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
_LABELS = ("gold_label", "sentiment", "polarity", "intent", "emotion", "topic")
USUAL = (*_SINGLE, *(word for pair in _PAIRS for word in pair), *_LABELS)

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


def choose(file: RowFile, data_spec: DataSpec) -> TextColumns:
    given = tuple(columns.find(file, heading) for heading in data_spec.columns)
    if len(given) > 2:
        raise InputError(f"--column was given {len(given)} times. A sample is one text or a pair.")
    label = columns.label_column(file, data_spec, given)
    texts = given or _by_headings(file, data_spec, label)
    if label is None and data_spec.label_column is None:
        label = _likely_labels(file, data_spec, texts)
    texts = texts or _by_content(file, data_spec, label)
    return TextColumns(texts, label if has_classes(data_spec) else None)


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
        return [each for each in filled if not _holds_classes(file, each, data_spec)] or filled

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
    found = _prose(file, label) if len(file.headings) > 1 else [0]
    wanted = texts_wanted(data_spec)
    # A line of JSON such as ["a", "b"] can only be a pair. Two columns might be a title and a text.
    is_list = not file.has_headings and not file.delimiter and wanted is None
    if len(found) != 1 and not (len(found) == 2 and (wanted == 2 or is_list)):
        raise _ambiguous(file, wanted)
    if len(file.headings) > 1:
        log.info("Taking the text of %s from column %s.", file.path, columns.titles(file, found))
    return tuple(found)


def _ambiguous(file: RowFile, wanted: int | None) -> InputError:
    return InputError(columns.ambiguous(file, "the text", "--column").message, _NAME_THEM[wanted])


def _values(file: RowFile, column: int) -> list[str]:
    return [text for row in file.first if (text := row.text(column).strip())]


def _holds_text(file: RowFile, column: int) -> bool:
    cells = (row.cells[column] for row in file.first)
    return any(isinstance(cell, str | bytes) for cell in cells) and any(
        re.search(r"[^\d\s.,:/+\-eE]", value) for value in _values(file, column)
    )


def _prose(file: RowFile, label: int | None) -> list[int]:
    """Return the columns of text. Beside any with several words, single words are ids or tags."""
    texts = [each for each in columns.others(file, [label]) if _holds_text(file, each)]
    of_words = [each for each in texts if any(" " in value for value in _values(file, each))]
    return of_words or texts


def _holds_classes(file: RowFile, column: int, data_spec: DataSpec) -> bool:
    names = set(_values(file, column))
    return bool(names) and len(labels.match_by_name(names, data_spec.classes)) == len(names)


def _likely_labels(file: RowFile, data_spec: DataSpec, texts: tuple[int, ...]) -> int | None:
    """Find a column of labels that is not headed `label`: by its class names, or as the rest."""
    others = columns.others(file, texts) if len(file.headings) > 1 else []
    found = [each for each in others if _holds_classes(file, each, data_spec)]
    found = found or [each for each in columns.headed(file, _LABELS) if each in others][:1]
    if not found and not file.has_headings:
        classes = set(range(max(data_spec.class_count or 0, 2)))
        found = [
            each
            for each in others
            if set(map(csv_rows.whole_number, _values(file, each))) <= classes
        ]
    if len(found) > 1 and has_classes(data_spec):
        raise columns.ambiguous(file, "the labels", "--label-column")
    if found and has_classes(data_spec):
        log.info("Taking the labels of %s from column %s.", file.path, file.title(found[0]))
    return found[0] if found else None
