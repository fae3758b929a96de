"""Class names: reading them, and matching the data's labels to them."""

import logging
import os
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from importlib import resources

import numpy as np

from triton_parity.core import files
from triton_parity.core.datasets import csv_rows, label_formats
from triton_parity.core.datasets.batches import NO_LABEL, DataSpec
from triton_parity.core.errors import InputError, listing, suggest
from triton_parity.core.signature import Array

log = logging.getLogger(__name__)


def read_labels(source: files.StrPath) -> tuple[str, ...]:
    """Return names by class index, from a label file or the word `cifar10`."""
    path = files.as_path(source, "label file")
    if str(source) == "cifar10" and not path.is_file():
        shipped = resources.files("triton_parity.data") / "cifar10_classes.txt"
        return tuple(shipped.read_text().split())
    if re.match(r"[\[({].*[\])}]$", str(source), re.DOTALL) and not os.path.isfile(path):  # noqa: PTH113
        message = "--labels takes the path of a file, and was given the names themselves."
        raise InputError(message, "Put them in a file, one name on each line.")
    names = label_formats.read_file(path)
    if not names:
        raise InputError(f"The label file {path} holds no names.", "Write one name on each line.")
    return clean(names)


def resolve(labels: files.StrPath | Iterable[str]) -> tuple[str, ...]:
    """Return names by class index, from a path, a sequence, or a map of indexes and names."""
    if isinstance(labels, str | os.PathLike):
        return read_labels(labels)
    given = labels if isinstance(labels, Mapping | set | frozenset) else list(labels)
    return clean(label_formats.from_object(given, "the labels"))


def clean(names: Iterable[str]) -> tuple[str, ...]:
    """Normalise names to one line each, since Triton reads its label file by lines."""
    return tuple(unicodedata.normalize("NFC", " ".join(name.split())) for name in names)


def _loose_key(name: str) -> str:
    return " ".join(re.sub(r"[_-]", " ", unicodedata.normalize("NFKC", name).casefold()).split())


def match_by_name(data_names: Iterable[str], classes: Sequence[str]) -> dict[str, int]:
    """Return the index of each name that matches exactly one class, in full or by a synonym."""
    exact: dict[str, set[int]] = {}
    loose: dict[str, set[int]] = {}
    synonyms: dict[str, set[int]] = {}
    for index, name in enumerate(classes):
        exact.setdefault(name, set()).add(index)
        loose.setdefault(_loose_key(name), set()).add(index)
        for synonym in name.split(","):
            synonyms.setdefault(_loose_key(synonym), set()).add(index)
    matched = {}
    for name in data_names:
        key = _loose_key(name)
        indexes = exact.get(name) or loose.get(key) or synonyms.get(key, set())
        if len(indexes) == 1:
            matched[name] = min(indexes)
    return matched


def match_classes(
    data_names: Iterable[str], classes: Sequence[str], count: int | None, where: object
) -> dict[str, int] | None:
    """Return the model's class index for each name in the data, or None if none can be matched."""
    names = sorted(set(data_names))
    matched = match_by_name(names, classes)
    if len(matched) == len(names):
        return matched
    numbers = {name: csv_rows.whole_number(name) for name in names if name not in matched}
    if None not in numbers.values():
        return matched | {name: number or 0 for name, number in numbers.items()}
    unknown = [name for name, number in numbers.items() if number is None]
    if matched or len(unknown) < len(numbers):
        raise InputError(
            f"In {where}, no one class of the model is called {listing(map(repr, unknown))}.",
            suggest(unknown[0], classes) or "Pass --labels with the model's class names.",
        )
    if len(names) == count:
        log.warning(
            "No class names match those in %s, so they are numbered in sorted order, as "
            "ImageFolder does. Pass --labels if the model's order differs.",
            where,
        )
        return {name: index for index, name in enumerate(names)}
    log.warning(
        "%s has %d class names (%s) that match none of the model's, so accuracy is not "
        "measured. Pass --labels to name the model's classes.",
        where,
        len(names),
        listing(names, most=3),
    )
    return None


def strings_of(array: Array) -> list[str]:
    return [item.decode() if isinstance(item, bytes) else str(item) for item in array.flat]


def class_indexes(
    stored: Array, names: list[str], data_spec: DataSpec, where: object
) -> Array | None:
    """Convert indexes into `names`, class names or one-hot rows to the model's class indexes."""
    if not data_spec.labelled:
        return None
    if stored.dtype.kind in "SU":
        texts = strings_of(stored)
        matched = match_classes(texts, data_spec.classes, data_spec.class_count, where)
        return None if matched is None else np.array([matched[text] for text in texts])
    indexes = _numbers_as_indexes(stored, where)
    if indexes is None:
        return None
    matched = match_by_name(names, data_spec.classes)
    if names and len(matched) == len(names) and indexes.max(initial=0) < len(names):
        # NO_LABEL is -1, so it indexes the last entry and stays NO_LABEL.
        model_indexes = np.array([matched[name] for name in names] + [NO_LABEL])
        return np.asarray(model_indexes[indexes])
    return indexes


def _numbers_as_indexes(stored: Array, where: object) -> Array | None:
    is_binary_matrix = stored.ndim == 2 and stored.shape[1] > 1 and np.isin(stored, (0, 1)).all()
    if is_binary_matrix and (stored.sum(1) == 1).all():
        stored = stored.argmax(1)
    one_number_each = stored.size == len(stored) and stored.dtype.kind in "fiub"
    if not one_number_each or (stored[np.isfinite(stored)] % 1 != 0).any():
        log.info("The labels in %s are not classes, so accuracy is not measured.", where)
        return None
    missing = ~np.isfinite(stored)
    if missing.any():  # pandas stores a column of classes with gaps in this way.
        message = "%d label(s) in %s are NaN or infinite, so those samples count as unlabelled."
        log.warning(message, np.count_nonzero(missing), where)
        stored = np.where(missing, NO_LABEL, stored)
    return np.asarray(np.maximum(stored.reshape(-1).astype(np.int64), NO_LABEL))
