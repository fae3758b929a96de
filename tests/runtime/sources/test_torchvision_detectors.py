"""torchvision's detectors are served with tensors in and out, and give their own boxes."""

import numpy as np
import pytest
import torch
from torchvision.models.detection import FCOS
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import batched_nms

from triton_parity import convert
from triton_parity.core.errors import InputError
from triton_parity.runtime.local import open_runner
from triton_parity.runtime.simulation import simulate


def test_a_detector_is_padded_to_its_limit_and_resizes_as_in_python(tmp_path):
    torch.manual_seed(0)
    backbone = torch.nn.Conv2d(3, 32, 32, 32)
    backbone.out_channels = 32
    anchors = AnchorGenerator(((32,),), ((1.0,),))
    model = FCOS(backbone, 3, 100, 160, anchor_generator=anchors, detections_per_img=60).eval()
    model.score_thresh = 0.01
    # Scripted, torchvision would scale this size to another than it does in Python.
    artifact = convert.trace(
        model,
        input_shape="3,88,103",
        max_batch_size=2,
        labels=["cat", "dog", "bird"],
        export=False,
        repo=tmp_path,
    )
    assert (artifact.labels, artifact.manifest.task) == (("cat", "dog", "bird"), "object-detection")
    assert artifact.manifest.preprocessing.std == (1,)

    images = torch.rand(2, 3, 88, 103)
    answer = open_runner(artifact, "cpu").run({"images": images.numpy()})
    for row, image in enumerate(images):
        with torch.no_grad():
            (expected,) = model([image])
        (count,) = answer["num_detections"][row]
        assert 0 < count < 60
        for name, values in expected.items():
            np.testing.assert_allclose(answer[name][row, :count], values, atol=1e-4)
            assert not answer[name][row, count:].any()

    with pytest.raises(InputError, match="scripted torchvision detector"):
        convert.trace(torch.jit.script(model), repo=tmp_path)


class Suppress(torch.nn.Module):
    def forward(self, boxes):
        return batched_nms(boxes, torch.tensor([0.9, 0.8]), torch.tensor([90, 90]), 0.5)


def test_fp16_suppresses_boxes_of_a_class_with_a_high_number(tmp_path):
    torch.jit.script(Suppress()).save(tmp_path / "model.pt")
    boxes = torch.tensor([[0.0, 0, 800, 800], [1, 1, 800, 800]])
    assert simulate.build(tmp_path / "model.pt")(boxes).tolist() == [0]
