"""Recognising which outputs hold a detector's boxes, scores and classes, and reading them out."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from triton_parity.core.signature import Array, Arrays
from triton_parity.validate.measure import metrics, output_kinds

# More rows than this, unless they are sorted or vary in number, are a dense head's fixed anchors.
_MAX_UNSORTED_ROWS = 1000
_MAX_PACKED_COLUMNS = 64
_MIN_SORTED_PAIRS = 8  # Fewer neighbouring scores can be in order by chance.
_PADDING_SCORES = (0, -1)

CORNERS = "x1, y1, x2, y2"
CENTRE_AND_SIZE = "centre x, centre y, width, height"
CORNER_AND_SIZE = "left, top, width, height"


@dataclass(frozen=True)
class Field:
    """Where one part of each detection is: an output, or some of its columns."""

    output: str
    columns: tuple[int, ...] | None = None
    axis: int = 0  # The axis of one sample that counts detections.

    def read(self, answer: Arrays, row: int) -> Array:
        """Return one sample's values, as [detections, values]."""
        values = metrics.flat(np.moveaxis(answer[self.output][row], self.axis, 0))
        return values if self.columns is None else values[:, self.columns]


@dataclass(frozen=True)
class Detected:
    """One sample's detections, without any padding."""

    boxes: Array  # [N, 4], as the model returns them.
    corners: Array  # [N, 4], as x1, y1, x2, y2.
    scores: Array  # [N]
    labels: Array  # [N]
    attributes: dict[str, Array]  # By output, [N, values] of masks, keypoints and the like.
    # A row that scores less is no detection, and is kept only to be matched with one.
    threshold: float = -math.inf
    floor: float | None = None  # The score below which no row is kept, if that is known.

    def take(self, rows: Array) -> "Detected":
        return replace(
            self,
            boxes=self.boxes[rows],
            corners=self.corners[rows],
            scores=self.scores[rows],
            labels=self.labels[rows],
            attributes={name: each[rows] for name, each in self.attributes.items()},
        )

    def best_first(self) -> "Detected":
        """Return the rows that reach the threshold, in order of their scores."""
        order = np.argsort(-self.scores, kind="stable")
        return self.take(order[~(self.scores[order] < self.threshold)])

    @property
    def is_finite(self) -> bool:
        parts = (self.boxes, self.scores, self.labels, *self.attributes.values())
        return all(np.isfinite(each).all() for each in parts)


@dataclass(frozen=True)
class DetectionLayout:
    boxes: Field
    scores: Field
    labels: Field | None = None
    attributes: tuple[Field, ...] = ()
    count: str | None = None  # The output that says how many rows are real.
    box_format: str = CORNERS

    @property
    def row_outputs(self) -> tuple[str, ...]:
        fields = (self.boxes, self.scores, self.labels, *self.attributes)
        return tuple(dict.fromkeys(each.output for each in fields if each))

    @property
    def outputs(self) -> tuple[str, ...]:
        return (*self.row_outputs, self.count) if self.count else self.row_outputs

    @property
    def description(self) -> str:
        return f"Boxes were read as {self.box_format}."

    def can_read(self, answer: Arrays, like: Arrays) -> bool:
        """Return whether an answer has the shapes of `like`, apart from its number of rows."""
        for name in self.outputs:
            if name not in answer or answer[name].dtype.hasobject:
                return False
            own, other = answer[name].shape, like[name].shape
            fixed = 1 if any(each.output == name and each.axis for each in self.attributes) else 2
            if (len(own), own[fixed:]) != (len(other), other[fixed:]):
                return False
        fields = filter(None, (self.boxes, self.scores, self.labels, *self.attributes))
        return len({answer[each.output].shape[1 + each.axis] for each in fields}) == 1

    def read(self, answer: Arrays, row: int) -> Detected:
        scores = self.scores.read(answer, row)[:, 0].astype("f8")
        labels = self.labels.read(answer, row)[:, 0] if self.labels else np.zeros(len(scores))
        real = ~np.isin(scores, _PADDING_SCORES) & ~np.isneginf(scores) & (labels != -1)
        if self.count:
            real &= np.arange(len(scores)) < answer[self.count][row].reshape(-1)[0]
        boxes = self.boxes.read(answer, row)[real].astype("f8")
        return Detected(
            boxes,
            corners(boxes, self.box_format),
            scores[real],
            labels[real].astype("f8"),
            {each.output: each.read(answer, row)[real] for each in self.attributes},
        )


def recognise(
    answers: Sequence[Arrays], rows_vary: frozenset[str], given: Mapping[str, str]
) -> DetectionLayout | None:
    """Find detections among the outputs: in separate ones, or packed into the rows of one."""
    names = [
        name
        for name, values in answers[0].items()
        if given.get(name, output_kinds.DETECTIONS) == output_kinds.DETECTIONS
        and not values.dtype.hasobject
    ]
    for name in names:
        values = answers[0][name]
        if values.dtype.kind != "f" or values.ndim != 3 or not _has_one_width(answers, name):
            continue
        layout = _separate(answers, name, names) if values.shape[2] == 4 else _packed(answers, name)
        if layout is None:
            continue
        layout = replace(layout, count=_count_output(answers, layout, names))
        is_stated = any(each in given for each in layout.outputs)
        if is_stated or name in rows_vary or _is_convincing(answers, layout):
            boxes = np.concatenate([each.boxes for each in _read_all(answers, layout)])
            return replace(layout, box_format=box_format(boxes))
    return None


def box_format(boxes: Array) -> str:
    positions, sizes = boxes[:, :2], boxes[:, 2:]
    if (sizes >= positions).all():
        return CORNERS
    # Read as centres, these boxes would have over a quarter of their size outside the image.
    is_outside = (positions < sizes / 4).any(1)
    return CORNER_AND_SIZE if is_outside.mean() > 0.1 else CENTRE_AND_SIZE


def corners(boxes: Array, box_format: str) -> Array:
    if box_format == CORNERS:
        return boxes
    positions, sizes = boxes[:, :2], boxes[:, 2:]
    starts = positions if box_format == CORNER_AND_SIZE else positions - sizes / 2
    return np.hstack([starts, starts + sizes])


def _has_one_width(answers: Sequence[Arrays], name: str) -> bool:
    return len({answer[name].shape[2:] for answer in answers}) == 1


def _read_all(answers: Sequence[Arrays], layout: DetectionLayout) -> list[Detected]:
    boxes = layout.boxes.output
    return [layout.read(answer, row) for answer in answers for row in range(len(answer[boxes]))]


def _column(answers: Sequence[Arrays], name: str, column: int = 0) -> list[Array]:
    """Return one column of each sample's rows."""
    return [metrics.flat(sample)[:, column] for answer in answers for sample in answer[name]]


def _is_whole(column: Sequence[Array]) -> bool:
    return all(each.dtype.kind != "f" or (each == np.round(each)).all() for each in column)


def _is_score(column: Sequence[Array]) -> bool:
    in_range = all((((each >= 0) & (each <= 1)) | (each == -1)).all() for each in column)
    return in_range and not _is_whole(column)


def _is_sorted(column: Sequence[Array]) -> bool:
    falls = sum(int(np.count_nonzero(each[1:] < each[:-1])) for each in column)
    return falls >= _MIN_SORTED_PAIRS and all((each[1:] <= each[:-1]).all() for each in column)


def _is_named(name: str, pattern: str) -> bool:
    return bool(re.search(pattern, name, re.IGNORECASE))


def _separate(answers: Sequence[Arrays], boxes: str, names: list[str]) -> DetectionLayout | None:
    beside = [
        name
        for name in names
        if name != boxes
        and all(answer[name].shape[1:2] == answer[boxes].shape[1:2] for answer in answers)
        and _has_one_width(answers, name)
        and not _is_named(name, "^num|count")
    ]
    single = [name for name in beside if answers[0][name].shape[2:] in ((), (1,))]
    floats = [name for name in single if answers[0][name].dtype.kind == "f"]
    named = [name for name in floats if _is_named(name, "score|conf")]
    scores = next(iter(named or [n for n in floats if _is_score(_column(answers, n))]), None)
    if scores is None:
        return None
    whole = [name for name in single if name != scores and _is_whole(_column(answers, name))]
    labels = next((name for name in whole if answers[0][name].dtype.kind != "b"), None)
    attributes = tuple(Field(name) for name in beside if name not in (scores, labels))
    return DetectionLayout(
        Field(boxes), Field(scores), Field(labels) if labels else None, attributes
    )


def _packed(answers: Sequence[Arrays], name: str) -> DetectionLayout | None:
    """Read rows such as (x1, y1, x2, y2, score, class), or (image, class, score, x1, ...)."""
    width = answers[0][name].shape[2]
    if not 4 < width <= _MAX_PACKED_COLUMNS or _is_named(name, "logit"):
        return None
    columns = [_column(answers, name, index) for index in range(width)]
    if not any(map(len, columns[0])):
        return None
    whole = [index for index in range(width) if _is_whole(columns[index])]
    in_range = [index for index in range(width) if _is_score(columns[index])]
    in_order = [index for index in in_range if _is_sorted(columns[index])]
    scores = next(iter(in_order or [index for index in in_range if index >= 4] or in_range), None)
    rest = [index for index in range(width) if index != scores and index not in whole]
    if scores is None or len(rest) < 4 or rest[3] - rest[0] != 3:
        return None
    # Of an image's index and a class, the class comes later.
    labels = Field(name, (whole[-1],)) if whole else None
    attributes = (Field(name, tuple(rest[4:])),) if rest[4:] else ()
    return DetectionLayout(Field(name, tuple(rest[:4])), Field(name, (scores,)), labels, attributes)


def _count_output(
    answers: Sequence[Arrays], layout: DetectionLayout, names: list[str]
) -> str | None:
    for name in names:
        if name in layout.outputs or answers[0][name].shape[1:] not in ((), (1,)):
            continue
        counts = np.concatenate([answer[name].reshape(-1) for answer in answers])
        found = [len(each.scores) for each in _read_all(answers, layout)]
        is_named = _is_named(name, "num|count|valid") and _is_whole([counts])
        if is_named or np.array_equal(counts, found):
            return name
    return None


def _is_convincing(answers: Sequence[Arrays], layout: DetectionLayout) -> bool:
    """Return whether the rows are chosen detections, and not fixed anchors or something else."""
    if layout.count or _is_sorted([each.scores for each in _read_all(answers, layout)]):
        return True
    _, rows, width = answers[0][layout.boxes.output].shape
    has_boxes_and_classes = layout.labels is not None and width in (4, 6, 7)
    is_named = width == 4 and _is_named(layout.boxes.output, "box")
    return rows <= _MAX_UNSORTED_ROWS and (has_boxes_and_classes or is_named)
