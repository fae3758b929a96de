"""TensorRT's parser and builder on ResNet-20, as ONNX in FP32, FP16 and INT8, with no GPU."""

import json
import os
import shutil
import subprocess

import other_torch
import pytest
import torch
from helpers import TOOL

from triton_parity import convert
from triton_parity.convert import EngineOptions
from triton_parity.convert.tensorrt import compile as trt_compile
from triton_parity.convert.tensorrt import onnx_network, worker
from triton_parity.core import RefusedError
from triton_parity.core.repository.store import Repository
from triton_parity.runtime.onnx import sessions

pytestmark = [
    pytest.mark.acceptance,
    pytest.mark.skipif(onnx_network.library_name() is None, reason="needs the trt-check extra"),
]


@pytest.fixture(scope="module")
def repo(resnet, tmp_path_factory):
    repo = tmp_path_factory.mktemp("from_onnx")
    shutil.copytree(resnet.repo / "pt", repo / "pt")
    exported = convert.onnx(repo=repo)
    convert.onnx(name="half", precision="fp16", repo=repo)
    convert.add(exported.path, name="added", repo=repo)
    convert.int8("onnx", data=resnet.data, target="tensorrt", repo=repo)
    return repo


@pytest.mark.parametrize(
    ("parent", "keep", "counts"),
    [
        ("onnx", (), {"fp16": 20, "fp32": 0}),
        ("half", (), {"fp16": 20, "fp32": 0}),
        ("added", ("layer2.0", "linear"), {"fp16": 17, "fp32": 3}),
    ],
)
def test_the_network_that_the_parser_builds(repo, parent, keep, counts):
    network = convert.trt_dry_run(parent, options=EngineOptions(keep_fp32=keep), repo=repo)
    assert (network.math_layers, network.batch, network.not_built) == (counts, (1, 8, 64), "")
    assert [each["precision"] for each in (*network.inputs, *network.outputs)] == ["fp32", "fp32"]


@pytest.mark.parametrize("newer", [False, True])
def test_int8_is_built_or_names_the_tensorrt_that_it_needs(repo, tmp_path, newer):
    variables = {"PYTHONPATH": other_torch.search_path("rtx-1.7")} if newer else {}
    words = ("convert", "trt", "--from", "int8", "--dry-run", "--json", tmp_path / "network.json")
    done = subprocess.run(
        [TOOL, *words, "--repo", repo], env=os.environ | variables, capture_output=True, text=True
    )
    network = json.loads((tmp_path / "network.json").read_text())
    assert network["math_layers"] == {"int8": 20, "fp16": 0, "fp32": 0}
    is_old = network["libraries"].get("tensorrt-rtx", "").startswith("1.6.")
    assert not (newer and is_old)
    assert done.returncode == (3 if is_old else 0), done.stderr
    assert ("TensorRT-RTX 1.7.1 or later" in done.stderr) == is_old


def test_the_check_of_an_int8_plan_allows_other_kernels_and_no_fault(repo, tmp_path):
    """Without its optimiser, ONNX Runtime rounds elsewhere than with it, as an engine would."""
    parent = Repository(repo).get("int8")
    job = trt_compile._make_job(parent, "trt", EngineOptions())
    session = sessions.open_session(parent.path, optimize=False)

    def sound(x):
        return torch.from_numpy(session.run(None, {"input__0": x.numpy()})[0])

    worker.verify(sound, "cpu", parent, job, tmp_path)
    with pytest.raises(RefusedError, match="not the same model"):
        worker.verify(lambda x: sound(x.flip(1)), "cpu", parent, job, tmp_path)
