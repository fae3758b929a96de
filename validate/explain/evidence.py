"""The arrays that a report's figures are drawn from."""

from collections.abc import Sequence

import numpy as np

from triton_parity.core.signature import Arrays
from triton_parity.validate.checks.verdict import Measured, Observations
from triton_parity.validate.kinds import detections
from triton_parity.validate.kinds.boxes import DetectionLayout
from triton_parity.validate.kinds.layout import Layout
from triton_parity.validate.measure import output_kinds
from triton_parity.validate.reports.report import Drawing, Evidence, Overlay

_MOST_BOXES = 20
# A box is drawn if it scores at least this fraction of the sample's best.
_DRAWN_SCORE = 0.25
_MIN_MAP_SIDE = 8


def collect(seen: Observations, failed_edges: Sequence[Measured]) -> Evidence:
    run = seen.candidate
    worst = [each for edge in failed_edges for each in edge.candidate.worst_samples[:2]]
    worst += run.worst_samples or run.first_samples[:1]
    overlays = {}
    for each in worst:
        if overlay := _overlay(run.stats.layout, each.expected, each.actual, seen.classes):
            overlays[each.sample.names[0]] = overlay
    groups = [group for stats in run.stats.values.values() for group in stats.groups.values()]
    return Evidence(
        worst=tuple(worst),
        errors={name: stats.largest_error.values for name, stats in run.stats.values.items()},
        kinds=run.stats.layout.kinds,
        most_changed=tuple(
            each for group in groups for each in group.classes.most_changed.items[:1]
        ),
        overlays=overlays,
    )


def _overlay(
    layout: Layout, expected: Arrays, actual: Arrays, classes: Sequence[str]
) -> Overlay | None:
    if found := layout.detections:
        if not found.can_read(actual, expected):
            return None
        return Overlay(
            _boxes(found, expected, actual, classes), _boxes(found, actual, expected, classes)
        )
    before, after = _class_map(layout, expected, expected), _class_map(layout, actual, expected)
    return Overlay(before, after) if before and after else None


def _class_map(layout: Layout, answer: Arrays, like: Arrays) -> Drawing | None:
    for name, values in answer.items():
        if values.shape != like[name].shape or values.ndim < 3 or values.dtype.hasobject:
            continue
        if min(values.shape[-2:]) < _MIN_MAP_SIDE:
            continue
        kind, is_one_map = layout.kinds[name], values.shape[:-2] in ((1,), (1, 1))
        if kind == output_kinds.CLASS_MAP and is_one_map:
            return Drawing(class_map=np.nan_to_num(values).reshape(values.shape[-2:]).astype(int))
        if kind == output_kinds.SIGMOID and values.shape[:-2] == (1, 1):
            return Drawing(class_map=(values[0, 0] > output_kinds.SIGMOID_THRESHOLD).astype(int))
        if name in layout.values and values.ndim == 4 and not is_one_map:
            return Drawing(class_map=values[0].argmax(0))
    return None


def _boxes(
    layout: DetectionLayout, answer: Arrays, other: Arrays, classes: Sequence[str]
) -> Drawing:
    found = layout.read(answer, 0)
    if not found.is_finite:
        return Drawing(boxes=np.zeros((0, 4)))
    found = found.best_first()
    best = np.arange(len(found.scores))[:_MOST_BOXES]
    best = best[found.scores[best] >= _DRAWN_SCORE * found.scores.max(initial=0)]
    captions = []
    for label, score in zip(found.labels[best].astype(int), found.scores[best], strict=True):
        name = classes[label] if 0 <= label < len(classes) else f"class {label}"
        captions.append(f"{name} {score:.2f}" if layout.labels else f"{score:.2f}")
    differs = detections.differing(found, layout.read(other, 0))[best]
    differing = frozenset(np.flatnonzero(differs).tolist())
    return Drawing(found.corners[best], tuple(captions), differing=differing)
