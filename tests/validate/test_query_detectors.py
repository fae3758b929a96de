"""The verdict on DETR-style outputs: class scores and a box for each query."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytest
from helpers import failed

from triton_parity import validate
from triton_parity.core import Signature, TensorSpec
from triton_parity.validate import Identity, Policy
from triton_parity.validate.kinds import layout, values

QUERIES, CLASSES, OBJECTS = 20, 6, 3
NAMES = ("logits", "pred_boxes", "last_hidden_state")


def scenes(count=12, objects=OBJECTS):
    """For each query: its logits, with no object last, and its box. The first ones are objects."""
    rng = np.random.default_rng(0)
    logits = rng.normal(-7, 1, (count, QUERIES, CLASSES + 1))
    logits[..., -1] = 1
    chosen = rng.integers(0, CLASSES, (count, objects, 1))
    np.put_along_axis(logits[:, :objects], chosen, rng.uniform(2, 4, chosen.shape), -1)
    centres, sizes = rng.uniform(0.2, 0.8, (2, count, QUERIES, 2))
    return np.concatenate([logits, centres, sizes / 3], -1).astype("f4")


@dataclass
class Detector:
    change: Callable | None = None  # Given one sample's logits, boxes and states.
    softmax: bool = True
    names: tuple = NAMES
    dtype: str = "f2"
    identity = Identity("detector", timed=False)

    @property
    def signature(self):
        widths = (CLASSES + self.softmax, 4, 8)
        pairs = zip(self.names, widths, strict=True)
        outputs = tuple(TensorSpec(name, "FP32", (QUERIES, width)) for name, width in pairs)
        return Signature((TensorSpec("x", "FP32", (QUERIES, CLASSES + 5)),), outputs, 0)

    def run(self, inputs):
        rows = inputs["x"].astype(self.dtype).astype("f4")
        outputs = (rows[..., : CLASSES + self.softmax], rows[..., -4:], rows[..., :8] * 2)
        if self.change:
            self.change(*(each[0] for each in outputs))
        return dict(zip(self.names, outputs, strict=True))


def compare(change=None, data=None, kinds=None, **form):
    reference, candidate = Detector(dtype="f4", **form), Detector(change, **form)
    policy = Policy(output_kinds=kinds or {})
    data = scenes() if data is None else data
    return validate.compare(reference, candidate, data=[data], policy=policy).candidates[0]


def move_empty_queries(logits, boxes, states):
    boxes[OBJECTS:] = boxes[OBJECTS:][::-1]
    logits[OBJECTS:, :CLASSES] -= 1
    states[OBJECTS:] += 1


def shift(logits, boxes, states):
    boxes[:, 0] += 0.01


def scale(logits, boxes, states):
    boxes[:, 2:] *= 1.05


def swap_x_and_y(logits, boxes, states):
    boxes[:] = boxes[:, [1, 0, 3, 2]]


def classes_off_by_one(logits, boxes, states):
    logits[:, :CLASSES] = np.roll(logits[:, :CLASSES], 1, 1)


def lower_scores(logits, boxes, states):
    logits[:, :CLASSES] -= 0.3


def other_states(logits, boxes, states):
    states *= 1.05


def nan_in_an_empty_query(logits, boxes, states):
    boxes[-1, 0] = np.nan


FAULTS = (
    shift,
    scale,
    swap_x_and_y,
    classes_off_by_one,
    lower_scores,
    other_states,
    nan_in_an_empty_query,
)


@pytest.mark.parametrize("names", [NAMES, ("output__0", "output__1", "output__2")])
@pytest.mark.parametrize("softmax", [True, False])
def test_queries_that_detect_nothing_do_not_count(softmax, names):
    result = compare(move_empty_queries, softmax=softmax, names=names)
    assert failed(result) == set()
    assert ("last class is no object" if softmax else "a sigmoid") in " ".join(result.notes)


def test_the_queries_may_come_in_another_order():
    def reverse(*outputs):
        for each in outputs:
            each[:] = each[::-1].copy()

    assert failed(compare(reverse)) == set()


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(("softmax", "objects"), [(True, OBJECTS), (False, OBJECTS), (True, 0)])
def test_faults_fail_even_where_nothing_is_detected(fault, softmax, objects):
    assert failed(compare(fault, scenes(objects=objects), softmax=softmax))


def test_fp16_passes_where_nothing_is_detected_and_the_report_says_so():
    result = compare(data=scenes(objects=0))
    assert failed(result) == set()
    assert "detects nothing" in " ".join(result.notes)


@pytest.mark.parametrize(
    ("place", "amount"),
    [
        ((0, 0, slice(CLASSES)), -20),
        ((0, -1, 0), 20),
        ((0, 0, slice(CLASSES)), -3.5),
        ((1, 0, 0), 0.04),
    ],
    ids=["lost", "added", "rescored", "moved"],
)
def test_one_detection_in_one_sample_is_enough_to_fail(place, amount):
    data = scenes()

    def change(*outputs):
        if np.allclose(outputs[1], data[5, :, -4:], atol=1e-3):
            outputs[place[0]][place[1:]] += amount

    result = compare(change, data)
    assert failed(result) == {"lost-boxes"}
    overlay = result.evidence.overlays[result.evidence.worst[0].sample.names[0]]
    assert len(overlay.expected.boxes) == OBJECTS
    assert overlay.expected.differing or overlay.actual.differing


def test_a_score_that_crosses_the_threshold_is_no_lost_box():
    data = scenes()
    data[:, 0, :CLASSES] = -30
    data[:, 0, 0] = 1 + np.log(0.1 / 0.9) + 1e-5

    def just_below(logits, boxes, states):
        logits[0, 0] -= 1e-3

    assert failed(compare(just_below, data)) == set()


@pytest.mark.parametrize("output", NAMES)
def test_the_kind_can_be_undone(output):
    assert "worst-error" in failed(compare(move_empty_queries, kinds={output: "values"}))


def test_boxes_in_pixels_are_a_dense_head_unless_the_kind_is_given():
    rows = scenes(1)
    rows[..., -4:] *= 640
    model = Detector(dtype="f4")
    answer = model.run({"x": rows})
    assert layout.detected(model.signature, answer, 0, {}) is None
    _, (found,) = layout.detected(model.signature, answer, 0, {"pred_boxes": "detections"})
    assert sorted(found.labels) == sorted(rows[0, :OBJECTS, :CLASSES].argmax(1))
    assert list(found.scores) == sorted(found.scores, reverse=True)


@pytest.mark.parametrize(("answer", "faults"), [(np.inf, 0), (65504, 0), (3, 1), (np.nan, 1)])
def test_the_largest_float_marks_an_unused_anchor(answer, faults):
    expected = np.array([[1, np.finfo("f4").max]], "f4")
    aligned = values.align(expected, np.array([[1, answer]], "f4"))
    assert not aligned.errors.any()
    assert aligned.mask_faults.tolist() == [faults]
