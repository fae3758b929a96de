"""Detectors, from `convert trace` to a served verdict on the photographs of scikit-image."""

import json
import shutil
import subprocess
from importlib import resources

import pytest
import torch
import torchvision
from helpers import TOOL, put
from PIL import Image

from triton_parity.core.repository.store import Repository
from triton_parity.core.triton import config as configs

pytestmark = pytest.mark.acceptance

# The moon and the logo have queries that detect nothing, and whose boxes FP16 moves far.
PHOTOGRAPHS = (
    *("astronaut.png", "camera.png", "chelsea.png", "coffee.png"),
    *("motorcycle_left.png", "rocket.jpg", "moon.png", "logo.png"),
)


@pytest.fixture
def run(tmp_path):
    (tmp_path / "photos").mkdir()
    for name in PHOTOGRAPHS:
        shutil.copy(resources.files("skimage") / "data" / name, tmp_path / "photos")

    def command(line, code=0):
        words = [TOOL, *line.split(), "--repo", "models"]
        done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert done.returncode == code, done.stdout + done.stderr
        return done.stdout

    return command


def put_beside(traced, name, module):
    config = configs.copy(traced.config)
    config.name = name
    config.ClearField("parameters")
    put(traced.path.parents[2], name, module, str(config))


def failed_checks(run, folder, candidates):
    run(f"validate compare pt {candidates} --data photos --start-server --json report.json", code=1)
    report = json.loads((folder / "report.json").read_text())
    return {
        each["name"]: {check["name"] for check in each["checks"] if check["status"] == "fail"}
        for each in report["candidates"]
    }


def test_detr(run, tmp_path):
    source = "hf:facebook/detr-resnet-50 --input-shape 3,256,320 --no-export"
    run(f"convert trace {source}")
    run("convert fp16")
    traced = Repository(tmp_path / "models").get("pt")
    outputs = {spec.name for spec in traced.signature.outputs}
    assert outputs == {"logits", "pred_boxes", "last_hidden_state", "encoder_last_hidden_state"}
    assert (len(traced.labels), traced.labels[17]) == (91, "cat")
    assert not any(each.label_filename for each in traced.config.output)
    assert "cat" in run("validate predict pt photos/chelsea.png --local")

    # The fault: every box is about 1% of the image too far to the right.
    shifted = torch.jit.load(traced.path)
    shifted.state_dict()["bbox_predictor.layers.2.bias"][0] += 0.04
    put_beside(traced, "shifted", shifted)
    failed = failed_checks(run, tmp_path, "fp16 shifted")
    assert failed["fp16"] == set()
    assert "box-error" in failed["shifted"]


def test_faster_rcnn(run, tmp_path):
    """Its weights are random, with BatchNorm fitted to the photographs so that they get through."""
    name = "fasterrcnn_mobilenet_v3_large_320_fpn"
    arguments = {"min_size": 128, "rpn_post_nms_top_n_test": 20, "box_score_thresh": 0.01}
    torch.manual_seed(0)
    model = torchvision.models.get_model(name, weights_backbone=None, **arguments).eval()
    photos = [Image.open(tmp_path / "photos" / each).convert("RGB") for each in PHOTOGRAPHS]
    images = [
        torchvision.transforms.functional.to_tensor(each.resize((128, 128))) for each in photos
    ]
    model.backbone.train()
    with torch.no_grad():
        for _ in range(50):
            model.backbone(model.transform(images)[0].tensors)
    torch.save(model.state_dict(), tmp_path / "weights.pt")

    options = " ".join(f"--arg {key}={value}" for key, value in arguments.items())
    source = f"torchvision:{name} --weights weights.pt {options} --max-batch-size 2 --no-export"
    run(f"convert trace {source}")
    run("convert fp16")
    traced = Repository(tmp_path / "models").get("pt")
    assert (traced.signature.inputs[0].shape, traced.labels[1]) == ((3, 128, 128), "person")

    # The fault: the classes are off by one.
    rolled = torch.jit.load(traced.path)
    for key, values in rolled.state_dict().items():
        if "cls_score" in key:
            values.copy_(values.roll(1, 0))
    put_beside(traced, "rolled", rolled)
    failed = failed_checks(run, tmp_path, "fp16 rolled")
    assert failed["fp16"] == set()
    assert "changed-boxes" in failed["rolled"]
