"""The verdict on outputs that are no plain class scores: each kind's faults, and its look-alikes.

The models are numpy functions. A sound candidate rounds its input, its scores and its outputs to
FP16. No file can be simulated here, so these are the verdicts of a run with no files.
"""

from dataclasses import dataclass

import numpy as np
import pytest
from helpers import failed

from triton_parity import validate
from triton_parity.core import InputError, Signature, TensorSpec
from triton_parity.core.signature import triton_type
from triton_parity.validate import Identity, Policy

RNG = np.random.default_rng(0)
WEIGHTS = (RNG.normal(size=(12, 400)) / 12**0.5).astype("f4")
ROWS = RNG.normal(size=(300, 12)).astype("f4")


def half(values):
    return values.astype("f2").astype("f4")


@dataclass
class Model:
    """`head` turns 400 scores for each sample into the outputs."""

    head: object
    signature: Signature
    rounds: bool = False
    identity = Identity("model", timed=False)

    def run(self, inputs):
        if not self.rounds:
            return self.head(inputs["x"] @ WEIGHTS)
        answer = self.head(half(half(inputs["x"]) @ half(WEIGHTS)))
        with np.errstate(over="ignore"):
            return {k: half(v) if v.dtype.kind == "f" else v for k, v in answer.items()}


def compare(head, change=None, *, rows_vary=False, data=ROWS, policy=None):
    """Judge `head` in FP16, with `change` applied to its outputs."""
    outputs = tuple(
        TensorSpec(name, triton_type(v.dtype), (-1, *v.shape[2:]) if rows_vary else v.shape[1:])
        for name, v in head(ROWS[:1] @ WEIGHTS).items()
    )
    signature = Signature((TensorSpec("x", "FP32", (12,)),), outputs, 0 if rows_vary else 8)

    def changed(scores):
        answer = head(scores)
        changes = change(answer) if change else {}
        return answer | {name: each.astype(answer[name].dtype) for name, each in changes.items()}

    candidate = Model(changed, signature, rounds=True)
    report = validate.compare(Model(head, signature), candidate, data=[data], policy=policy)
    return report.candidates[0]


def sigmoid(values):
    return 1 / (1 + np.exp(-values))


def anchors(z):
    """[samples, 40 anchors, 4 pixel coordinates and 3 scores]"""
    cells = z[:, :280].reshape(-1, 40, 7)
    corner = sigmoid(cells[..., :2]) * 40 + np.arange(40, dtype="f4")[:, None] * 100
    size = 40 + sigmoid(cells[..., 2:4]) * 40
    return {"y": np.concatenate([corner, corner + size, sigmoid(cells[..., 4:] * 2 - 3)], -1)}


def best_boxes(z, count=6):
    cells = anchors(z)["y"]
    order = np.argsort(-cells[..., 4:].max(-1), 1)[:, :count]
    cells = np.take_along_axis(cells, order[..., None], 1)
    scores = cells[..., 4:]
    return {"a": cells[..., :4], "b": scores.max(-1), "c": scores.argmax(-1)}


def packed_boxes(z):
    """Rows of box, score and class, with zeros in place of those under the threshold."""
    boxes, scores, labels = best_boxes(z, 20).values()
    rows = np.concatenate([boxes, scores[..., None], labels[..., None].astype("f4")], -1)
    return {"y": rows * (scores[..., None] > 0.5)}


def found_boxes(z):
    rows = packed_boxes(z)["y"][0]
    return {"y": rows[rows[:, 4] > 0][None]}


def class_map(z):
    """Class 2 has about one pixel in 500."""
    scores = z.reshape(-1, 20, 20)
    return {"y": (scores > 0).astype(int) + (scores > 3.2)}


def masked(constant):
    is_masked = np.arange(10) % 3 == 0
    return lambda z: {"y": np.where(is_masked, np.float32(constant), z[:, :10] * 30)}


def in_column(index, change):
    def apply(answer):
        values = answer["y"].copy()
        values[..., index] = change(values[..., index])
        return {"y": values}

    return apply


def on(name, change):
    return lambda answer: {name: change(answer[name])}


HEADS = {
    "anchors": (anchors, "values"),
    "anchors, channels first": (lambda z: {"y": anchors(z)["y"].transpose(0, 2, 1)}, "values"),
    "best boxes": (best_boxes, "detections"),
    "packed boxes": (packed_boxes, "detections"),
    "found boxes": (found_boxes, "detections"),
    "class map": (class_map, "class-map"),
    "class map as floats": (lambda z: {"y": class_map(z)["y"].astype("f4")}, "class-map"),
    "flags": (lambda z: {"y": z[:, :40] > np.linspace(0, 1.6, 40)}, "class-map"),
    "ranking": (lambda z: {"y": np.argsort(-z, 1)[:, :12]}, "ranking"),
    "labels": (lambda z: {"y": sigmoid(z[:, :8] - np.arange(8, dtype="f4"))}, "sigmoid"),
    "pixels": (
        lambda z: {"y": (z * 30 + 128).clip(0, 255).astype("u1").reshape(-1, 20, 20)},
        "values",
    ),
    "offset": (lambda z: {"y": z[:, :1] * 6 + 900}, "values"),
    "heavy tail": (lambda z: {"y": np.exp(z[:, :1] * 2)}, "values"),
    "-inf masks": (masked(-np.inf), "logits"),
    "-1e9 masks": (masked(-1e9), "logits"),
    "-1e4 masks": (masked(-1e4), "logits"),
    "found rows": (lambda z: {"y": z[z > 1.5][None]}, "values"),
}
VARYING = ("found boxes", "found rows")

FAULTS = {
    "scores halved": ("anchors", in_column(5, lambda v: v / 2), "column-error"),
    "scores capped": ("anchors", in_column(4, lambda v: v.clip(max=0.7)), "value-error"),
    "a channel zeroed": (
        "anchors, channels first",
        on("y", lambda y: y * (np.arange(7) != 6)[:, None]),
        "column-error",
    ),
    "boxes moved": ("best boxes", on("a", lambda boxes: boxes + 30), "changed-boxes"),
    "boxes rescored": ("best boxes", on("b", lambda scores: scores * 0.9), "score-error"),
    "a class relabelled": ("best boxes", on("c", lambda c: c.clip(max=1)), "changed-boxes"),
    "packed classes shifted": ("packed boxes", in_column(5, lambda c: c + 1), "changed-boxes"),
    "nothing found": ("packed boxes", on("y", np.zeros_like), "lost-boxes"),
    "the best box lost": ("found boxes", on("y", lambda y: y[:, 1:]), "box-count"),
    "a rare class lost": ("class map", on("y", lambda y: y.clip(max=1)), "changed-classes"),
    "a rare flag lost": ("flags", in_column(39, np.zeros_like), "changed-classes"),
    "two ranks swapped": (
        "ranking",
        on("y", lambda y: y[:, [1, 0, *range(2, 12)]]),
        "ranking-order",
    ),
    "other items": ("ranking", on("y", lambda y: y + 400 * (np.arange(12) > 7)), "ranking-overlap"),
    "a rare label doubled": ("labels", in_column(7, lambda p: p * 1.5), "column-error"),
    "pixels brighter": ("pixels", on("y", lambda y: y.clip(max=250) + 4), "typical-error"),
    "signal too small": ("offset", on("y", lambda y: (y - 900) * 0.9 + 900), "signal-gain"),
    "signal lost": ("offset", on("y", lambda y: y * 0 + 900), "signal-error"),
    "small values raised": ("heavy tail", on("y", lambda y: y.clip(min=0.1)), "magnitude-error"),
    "a mask lost": ("-inf masks", in_column(3, np.zeros_like), "masks"),
    "a fault beside masks": ("-1e4 masks", in_column(1, lambda v: v * 1.05), "worst-error"),
    "a row lost": ("found rows", on("y", lambda y: y[:, 1:]), "row-count"),
}


@pytest.mark.parametrize("name", HEADS)
def test_fp16_passes_and_the_kind_is_recognised(name):
    head, kind = HEADS[name]
    result = compare(head, rows_vary=name in VARYING)
    assert failed(result) == set()
    assert set(result.evidence.kinds.values()) == {kind}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_fails_its_check(fault):
    name, change, check = FAULTS[fault]
    assert check in failed(compare(HEADS[name][0], change, rows_vary=name in VARYING))


def test_the_order_of_detections_does_not_matter():
    reverse = lambda answer: {name: values[:, ::-1] for name, values in answer.items()}  # noqa: E731
    result = compare(best_boxes, reverse)
    assert failed(result) == set()
    overlay = result.evidence.overlays[result.evidence.worst[0].sample.names[0]]
    assert overlay.expected.boxes.shape[1] == 4 and overlay.actual.captions[0].startswith("class")


def test_a_precision_that_destroys_the_signal_fails():
    result = compare(lambda z: {"y": z[:, :1] * 0.03 + 52.5})
    assert failed(result) == {"signal-error"}
    assert "offset" in result.causes[0]


def test_large_negative_values_are_no_masks():
    def head(z):
        return {"y": np.hstack([z[:, :1] * 300 - 15000, sigmoid(z[:, 1:2])])}

    assert failed(compare(head)) == set()
    assert "typical-error" in failed(compare(head, in_column(0, lambda v: v * 2)))


def test_the_report_counts_the_masks_that_it_excused():
    assert "1,200 masked values of y agree" in " ".join(compare(masked(-np.inf)).notes)


def test_a_run_with_no_files_says_what_it_cannot_see():
    assert "A golden file mends" in " ".join(compare(anchors).notes)


def test_a_kind_can_be_corrected():
    result = compare(best_boxes, policy=Policy(output_kinds={"a": "values"}))
    assert result.evidence.kinds["a"] == "values"
    with pytest.raises(InputError, match="cannot be read as detections"):
        compare(class_map, policy=Policy(output_kinds={"y": "detections"}))


def test_a_tolerance_for_a_check_that_is_not_made_is_reported():
    result = compare(best_boxes, policy=Policy(tolerances={"worst-error": 1}))
    assert "worst-error had no effect" in " ".join(result.warnings)


def test_one_sigmoid_gets_accuracy():
    labels = ((ROWS @ WEIGHTS)[:, 0] > 0).astype(int)
    head = lambda z: {"y": sigmoid(z[:, :1])}  # noqa: E731
    assert compare(head, data=(ROWS, labels)).top1 > 0.99
    result = compare(head, on("y", lambda p: p / 2), data=(ROWS, labels))
    assert {"accuracy-drop", "decision-margin"} <= failed(result)


def test_a_failure_to_name_a_cause_costs_nothing_else(monkeypatch, caplog):
    def broken(*_):
        raise ValueError("no cause today")

    monkeypatch.setattr("triton_parity.validate.explain.causes.recognise", broken)
    result = compare(anchors, on("y", lambda y: y * 2))
    assert (result.verdict, result.causes) == ("fail", ())
    assert "Could not name a cause" in caplog.text


@pytest.mark.parametrize("kind", ["class-map", "ranking"])
def test_fractions_cannot_be_given_a_kind_of_whole_numbers(kind):
    with pytest.raises(InputError, match="holds fractions"):
        compare(anchors, policy=Policy(output_kinds={"y": kind}))


def test_a_tolerance_under_the_wrong_output_names_the_right_one():
    result = compare(best_boxes, policy=Policy(tolerances={"b.score-error": 1}))
    assert "that check goes by a" in " ".join(result.warnings)


@pytest.mark.parametrize(
    ("head", "change", "cause"),
    [
        (HEADS["labels"][0], lambda p: np.log(p / (1 - p)), "Sigmoid missing"),
        (HEADS["labels"][0], sigmoid, "One sigmoid too many"),
        (lambda z: {"y": z[:, :10]}, np.sort, "The same values in another order"),
    ],
)
def test_the_cause_is_named(head, change, cause):
    assert compare(head, on("y", change)).causes[0].startswith(cause)


def test_a_lost_mask_is_not_called_identical():
    head = masked(-np.inf)
    signature = Signature((TensorSpec("x", "FP32", (12,)),), (TensorSpec("y", "FP32", (10,)),), 8)
    report = validate.compare(Model(head, signature), Model(masked(0), signature), data=[ROWS])
    assert failed(report.candidates[0]) == {"masks"}
    assert report.candidates[0].warnings == ()
