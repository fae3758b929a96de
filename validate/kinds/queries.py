"""Detectors such as DETR, which return class scores and a box for each of a fixed set of queries.

Most queries detect nothing. Their boxes mean nothing, and rounding can move them far.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from triton_parity.core import masked_outputs
from triton_parity.core.signature import Array, Arrays
from triton_parity.validate.kinds import boxes as box_lists
from triton_parity.validate.kinds.boxes import Detected, DetectionLayout, Field
from triton_parity.validate.measure import output_kinds
from triton_parity.validate.measure.output_kinds import DETECTIONS

THRESHOLD = 0.1  # A query that scores less detects nothing.
# In data with no detection, the best queries stand in: this many, or this many for each sample.
_STAND_INS = 32
_STAND_INS_PER_SAMPLE = 4
_MAX_QUERIES = 1000  # More rows are a dense head's anchors.
# A logit above this is no background's if it goes through a sigmoid: it would score 0.27.
_LIKELY = -1


@dataclass(frozen=True, kw_only=True)
class QueryLayout(DetectionLayout):
    """`scores` has a column for each class. A query is a detection of its best class."""

    # The column that stands for no object, 0 or -1. Without one, each class has a sigmoid.
    no_object: int | None
    has_logits: bool
    threshold: float = THRESHOLD

    def best_classes(self, values: Array) -> tuple[Array, Array]:
        """Return each query's score and class, from [queries, classes]."""
        scores = values.astype("f8")
        if self.has_logits and self.no_object is None:
            with np.errstate(over="ignore"):
                scores = 1 / (1 + np.exp(-scores))
        elif self.has_logits:
            scores = output_kinds.softmax(scores)
        if self.no_object is not None:
            scores[:, self.no_object] = 0
        return scores.max(1), scores.argmax(1)

    def read(self, answer: Arrays, row: int) -> Detected:
        values = self.scores.read(answer, row)
        scores, labels = self.best_classes(values)
        boxes = self.boxes.read(answer, row).astype("f8")
        attributes = {each.output: each.read(answer, row) for each in self.attributes}
        # The other classes' scores count too. Minus infinity there is a mask.
        attributes[self.scores.output] = np.maximum(values, masked_outputs.THRESHOLD)
        is_finite = np.all([np.isfinite(each).all(1) for each in (boxes, *attributes.values())], 0)
        # A query just below the threshold is the same detection as one just above it.
        floor = self.threshold / 2
        with np.errstate(invalid="ignore"):
            corners = box_lists.corners(boxes, self.box_format)
        found = Detected(
            boxes, corners, scores, labels.astype("f8"), attributes, self.threshold, floor
        )
        return found.take((scores >= floor) | ~is_finite)

    @property
    def description(self) -> str:
        how = "a sigmoid for each class" if self.has_logits else "one for each class"
        if self.no_object is not None:
            place = "last" if self.no_object else "first"
            how = f"a softmax whose {place} class is no object"
        which = f"Only the queries that score {self.threshold:.2g} or more were judged."
        if self.threshold < THRESHOLD:
            which = (
                f"The reference detects nothing in the first samples, so its best queries were "
                f"judged, which score {self.threshold:.2g} or more. Images with objects prove more."
            )
        return f"{super().description} The scores of {self.scores.output} are {how}. {which}"


def recognise(
    answers: Sequence[Arrays], class_count: int, given: Mapping[str, str]
) -> QueryLayout | None:
    """Find boxes of [queries, 4] with scores of [queries, classes] beside them."""
    names = [
        name
        for name, values in answers[0].items()
        if given.get(name, DETECTIONS) == DETECTIONS
        and values.dtype.kind == "f"
        and values.ndim >= 3
        and values.size
        and len({answer[name].shape[1:] for answer in answers}) == 1
    ]
    tables = [name for name in names if answers[0][name].ndim == 3]
    wide_as_boxes = [name for name in tables if answers[0][name].shape[2] == 4]
    for boxes in _likeliest_first(wide_as_boxes, "box", given):
        count = answers[0][boxes].shape[1]
        beside = [name for name in tables if name != boxes and answers[0][name].shape[1] == count]
        for scores in _likeliest_first(beside, "logit|class|cls|score|prob", given)[:1]:
            is_stated = boxes in given or scores in given
            if layout := _layout(answers, boxes, scores, class_count, is_stated=is_stated):
                others = (name for name in names if name not in (boxes, scores))
                fields = (_by_query(name, answers[0][name].shape, count) for name in others)
                return replace(layout, attributes=tuple(filter(None, fields)))
    return None


def with_stand_ins(layout: QueryLayout, answers: Sequence[Arrays]) -> QueryLayout:
    """Lower the threshold if nothing reaches it, since no fault could then fail."""
    scores = layout.best_classes(_rows(answers, layout.scores.output))[0]
    best = np.sort(scores[scores > 0])[::-1]
    if not best.size or best[0] >= layout.threshold:
        return layout
    samples = sum(len(answer[layout.boxes.output]) for answer in answers)
    wanted = max(_STAND_INS, _STAND_INS_PER_SAMPLE * samples)
    return replace(layout, threshold=float(best[:wanted][-1]))


def _is_named(name: str, pattern: str) -> bool:
    return bool(re.search(pattern, name, re.IGNORECASE))


def _likeliest_first(names: Sequence[str], pattern: str, given: Mapping[str, str]) -> list[str]:
    return sorted(names, key=lambda name: (name not in given, not _is_named(name, pattern)))


def _rows(answers: Sequence[Arrays], name: str) -> Array:
    """Return the queries of all samples, as [queries, values]."""
    values = np.concatenate([answer[name] for answer in answers])
    return values.reshape(-1, values.shape[2])


def _layout(
    answers: Sequence[Arrays], boxes: str, scores: str, class_count: int, *, is_stated: bool
) -> QueryLayout | None:
    places, values = _rows(answers, boxes), _rows(answers, scores)
    is_finite = np.isfinite(places).all(1) & np.isfinite(values.max(1))
    places, values = places[is_finite], values[is_finite]
    if not len(values):
        return None
    has_logits = bool(values.min() < 0 or values.max() > 1)
    no_object = _no_object(values, class_count, has_logits=has_logits)
    box_format = box_lists.box_format(places)
    is_normalised = places.min() >= 0 and places.max() <= 1
    if is_normalised and (box_format != box_lists.CORNERS or boxes == "pred_boxes"):
        box_format = box_lists.CENTRE_AND_SIZE
    layout = QueryLayout(
        Field(boxes),
        Field(scores),
        labels=Field(scores),
        box_format=box_format,
        no_object=no_object,
        has_logits=has_logits,
    )
    is_named = _is_named(boxes, "box") and _is_named(scores, "logit")
    is_mostly_empty = np.median(layout.best_classes(values)[0]) < THRESHOLD and no_object != 0
    has_queries = is_normalised and 1 < answers[0][boxes].shape[1] <= _MAX_QUERIES
    return layout if is_stated or (has_queries and (is_named or is_mostly_empty)) else None


def _no_object(values: Array, class_count: int, *, has_logits: bool) -> int | None:
    """Return the column that most queries choose, if the scores go through a softmax."""
    width = values.shape[1]
    if width == 1 or not (has_logits or np.allclose(values.sum(1, dtype="f8"), 1, atol=5e-3)):
        return None
    chosen = values.argmax(1)
    for column in (-1, 0):
        if np.mean(chosen == column % width) > 0.5 and np.median(values[:, column]) > _LIKELY:
            return column
    return -1 if width == class_count + 1 or not has_logits else None


def _by_query(name: str, shape: tuple[int, ...], count: int) -> Field | None:
    """Return an output as a part of each query: its state or mask, or one for each layer."""
    # An encoder's rows are places in the image, however many there are.
    if _is_named(name, "encoder") or count not in shape[1:-1][:2]:
        return None
    return Field(name, axis=shape.index(count, 1) - 1)
