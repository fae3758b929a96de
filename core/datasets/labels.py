"""Class names: reading them, and matching the data's labels to them."""

import logging
import os
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from importlib import resources

from triton_parity.core import files
from triton_parity.core.datasets import csv_rows, label_formats
from triton_parity.core.errors import InputError, listing, suggest

log = logging.getLogger(__name__)


def read_labels(source: files.StrPath) -> tuple[str, ...]:
    """Return names by class index, from a label file or the word `cifar10`."""
    path = files.as_path(source, "label file")
    if str(source) == "cifar10" and not path.is_file():
        shipped = resources.files("triton_parity.data") / "cifar10_classes.txt"
        return tuple(shipped.read_text().split())
    if re.match(r"[\[({].*[\])}]$", str(source), re.DOTALL) and not os.path.isfile(path):  # noqa: PTH113
        raise InputError(
            "--labels takes the path of a file, and was given the names themselves.",
            "Put them in a file, one name on each line.",
        )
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
    """One line each, since Triton reads its label file by lines."""
    return tuple(unicodedata.normalize("NFC", " ".join(name.split())) for name in names)


def _key(name: str) -> str:
    return " ".join(re.sub(r"[_-]", " ", unicodedata.normalize("NFKC", name).casefold()).split())


def by_name(found: Iterable[str], classes: Sequence[str]) -> dict[str, int]:
    """Those of `found` that name exactly one class, in full or by a synonym after a comma."""
    exact: dict[str, set[int]] = {}
    loose: dict[str, set[int]] = {}
    synonyms: dict[str, set[int]] = {}
    for index, name in enumerate(classes):
        exact.setdefault(name, set()).add(index)
        loose.setdefault(_key(name), set()).add(index)
        for synonym in name.split(","):
            synonyms.setdefault(_key(synonym), set()).add(index)
    hits = {n: exact.get(n) or loose.get(_key(n)) or synonyms.get(_key(n), set()) for n in found}
    return {name: min(indexes) for name, indexes in hits.items() if len(indexes) == 1}


def match_classes(
    found: Iterable[str], classes: Sequence[str], count: int | None, where: object
) -> dict[str, int] | None:
    """The class index of each name in the data, or None if nothing says which it is."""
    names = sorted(set(found))
    matched = by_name(names, classes)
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
            "ImageFolder does. Pass --labels if the model's order is another.",
            where,
        )
        return {name: index for index, name in enumerate(names)}
    log.warning(
        "%s has %d class names (%s) that match none of the model's, so accuracy is not "
        "measured. Pass --labels to name the model's classes.",
        *(where, len(names), listing(names, 3)),
    )
    return None
