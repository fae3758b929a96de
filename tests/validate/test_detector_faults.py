"""The verdict on a detector with NMS, for faults that change only a few of its boxes."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from helpers import failed
from torchvision.ops import batched_nms

from triton_parity import validate
from triton_parity.core import Signature, TensorSpec
from triton_parity.validate import Identity
from triton_parity.validate.kinds import boxes as box_layouts

SIGNATURE = Signature((TensorSpec("x", "FP32", (8, 6)),), (TensorSpec("y", "FP32", (-1, 6)),), 0)


def scenes(count):
    """Eight objects. In every tenth scene, a weak one of another class covers the first."""
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, 20, (count, 8, 2)) + np.arange(8)[:, None] * 100
    scores, labels = rng.uniform(0.6, 1, (count, 8, 1)), rng.integers(0, 3, (count, 8, 1))
    rows = np.concatenate([corners, corners + 50, scores, labels], -1)
    rows[::10, 7, :4] = rows[::10, 0, :4] + 3
    rows[::10, 7, 4] = rng.uniform(0.3, 0.5, len(rows[::10]))
    rows[::10, 7, 5] = (rows[::10, 0, 5] + 1) % 3
    return rows.astype("f4")


@dataclass
class Detector:
    threshold: float = 0.3
    by_class: bool = True
    first_class: int = 0
    dtype: str = "f2"
    signature = SIGNATURE
    identity = Identity("detector", timed=False)

    def run(self, inputs):
        rows = torch.from_numpy(inputs["x"][0].astype(self.dtype).astype("f4"))
        rows = rows[rows[:, 4] > self.threshold]
        kept = rows[batched_nms(rows[:, :4], rows[:, 4], rows[:, 5] * self.by_class, 0.5)]
        kept[:, 5] += self.first_class
        return {"y": kept.numpy()[None]}


def compare(candidate, count=300, reference=None):
    reference = reference or Detector(dtype="f4")
    return validate.compare(reference, candidate, data=[scenes(count)]).candidates[0]


def test_fp16_passes():
    assert failed(compare(Detector())) == set()


@pytest.mark.parametrize(
    ("candidate", "cause"),
    [(Detector(by_class=False), "Fewer boxes"), (Detector(0.55), "another score threshold")],
)
def test_boxes_that_are_only_ever_lost_fail_although_they_are_few(candidate, cause):
    result = compare(candidate)
    assert failed(result) == {"box-count"}
    assert (
        result.failed_checks[0].detail == "the candidate has 2,370 boxes, and the reference 2,400"
    )
    assert cause in result.causes[0]
    overlay = result.evidence.overlays[result.evidence.worst[0].sample.names[0]]
    assert (overlay.expected.differing, overlay.actual.differing) == ({7}, set())


def test_boxes_that_are_only_ever_added_fail_too():
    result = compare(Detector(), reference=Detector(by_class=False, dtype="f4"))
    assert failed(result) == {"box-count"}
    assert "More boxes" in result.causes[0]


def test_other_classes_fail_on_one_image_and_no_tolerance_is_offered():
    result = compare(Detector(first_class=1), count=1)
    assert failed(result) == {"changed-boxes"}
    assert "of 8 are relabelled" in result.causes[0]
    assert result.would_pass == {}
    assert "even a gross fault can pass" in " ".join(result.warnings)


@pytest.mark.parametrize(
    "encode",
    [
        lambda low, high: [low, high],
        lambda low, high: [(low + high) / 2, high - low],
        lambda low, high: [low, high - low],
    ],
)
def test_each_format_of_boxes_gives_the_same_corners(encode):
    low, high = np.sort(np.random.default_rng(0).uniform(0, 300, (2, 5, 12, 2)), axis=0)
    scores = np.tile(np.linspace(0.9, 0.4, 12), (5, 1))
    answer = {"boxes": np.concatenate(encode(low, high), -1), "scores": scores}
    layout = box_layouts.recognise([answer], frozenset(), {})
    np.testing.assert_allclose(layout.read(answer, 0).corners, np.hstack([low[0], high[0]]))
