"""The dry run and the whole compile worker with no GPU, on several releases of torch."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack

import other_torch
import pytest
import torch
import transformers
import trt_models
from helpers import ROOT, TOOL

from triton_parity import convert, validate
from triton_parity.convert import EngineOptions
from triton_parity.convert.tensorrt import compile as trt_compile
from triton_parity.convert.tensorrt import library
from triton_parity.convert.tensorrt.job import JobResult
from triton_parity.core.repository import store
from triton_parity.core.triton import releases
from triton_parity.validate import Location

pytestmark = pytest.mark.acceptance
converters = pytest.mark.skipif(library.flavour() is None, reason="needs the trt-check extra")

STAND_IN = [sys.executable, str(ROOT / "tests" / "programs" / "trt_stand_in.py")]
INSTALLED = ".".join(torch.__version__.split(".")[:2])
WITH_CONVERTERS = [pytest.param(INSTALLED, marks=converters, id="installed"), "2.11", "2.12"]
PLAN, FALLBACK = EngineOptions(format="plan"), EngineOptions(allow_fallback=True)
# Each model, its options, and the operators that PyTorch keeps.
JOBS = [
    ("device_and_type", EngineOptions("fp32"), set()),
    ("steps", EngineOptions(), set()),
    ("resized", EngineOptions(), set()),
    ("size_as_float", EngineOptions(), set()),  # Torch-TensorRT takes only the converter's graph.
    ("echoes", PLAN, set()),
    ("inverse", FALLBACK, {"aten::linalg_inv_ex"}),
    ("stft", FALLBACK, {"aten::_fft_r2c"}),
]
# Torch-TensorRT 2.12 lacks converters for a write into a slice, and for an LSTM's state.
NEWER_JOBS = [("batch_of_two", EngineOptions(), set()), ("recurrent_state", PLAN, set())]


def run(release, *command):
    """Run a command with this release of torch, and return what it printed."""
    environment = dict(os.environ)
    if release != INSTALLED:
        environment["PYTHONPATH"] = other_torch.search_path(release)
    done = subprocess.run(command, env=environment, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, (done.stdout + done.stderr)[-4000:]
    return done.stdout


@pytest.mark.parametrize("release", WITH_CONVERTERS)
def test_the_dry_run(release, tmp_path):
    trt_models.trace("steps", tmp_path)
    report = tmp_path / "network.json"
    run(release, TOOL, "convert", "trt", "--dry-run", "--repo", tmp_path, "--json", report)
    network = json.loads(report.read_text())
    assert network["libraries"]["torch"].startswith(f"{release}.")
    assert network["route"] == "export" or release != INSTALLED
    assert (network["math_layers"], network["unsupported"]) == ({"fp16": 2, "fp32": 0}, [])
    (given,) = network["inputs"]
    sizes = [given[key] for key in ("min", "opt", "max")]
    assert sizes == [[1, 3, 4, 8], [4, 3, 8, 16], [4, 3, 16, 32]]


@pytest.mark.parametrize("release", WITH_CONVERTERS)
def test_the_compile_worker_with_only_the_engine_replaced(release, tmp_path):
    """The models are traced by the installed torch, as on a host that compiles in a container."""
    jobs = JOBS if release in ("2.11", "2.12") else JOBS + NEWER_JOBS
    with ExitStack() as stack:
        parents, folders = [], []
        for name, options, _ in jobs:
            parents.append(trt_models.trace(name, tmp_path / name))
            job = trt_compile._make_job(parents[-1], "trt", options)
            folders.append(stack.enter_context(trt_compile._job_folder(parents[-1], job)))
        run(release, *STAND_IN, *folders)
        results = [JobResult.read(folder) for folder in folders]
    errors = {job[0]: each.error for job, each in zip(jobs, results, strict=True) if each.error}
    assert not errors
    for (name, options, kept), parent, result in zip(jobs, parents, results, strict=True):
        network = result.network
        left = {each.operator for each in network.unsupported}
        assert network.libraries["torch"].startswith(f"{release}.")
        assert network.engines, name
        assert kept <= left, name
        assert bool(left) == bool(kept), name
        if options.format == "plan":
            specs = (*parent.signature.inputs, *parent.signature.outputs)
            names = [each["name"] for each in (*network.inputs, *network.outputs)]
            assert names == [spec.name for spec in specs]


def test_the_export_on_the_torch_of_the_default_image():
    """It is also the last with torch.jit.trace and torch.jit.load."""
    release = "{}.{}".format(*releases.Release(releases.DEFAULT).newest_torch)
    version = run(release, sys.executable, "-c", "import torch; print(torch.__version__)")
    assert version.startswith(f"{release}.")
    tests = ("tests/convert/tensorrt/test_export.py", "tests/convert/exporting")
    run(release, sys.executable, "-m", "pytest", "-q", *tests)


@pytest.mark.parametrize("release", ["2.11", "2.15"])
def test_tracing_on_the_oldest_and_the_newest_torch(release):
    """The search for branches and the custom functions rest on torch's private APIs."""
    tests = (
        "tests/convert/capture/test_branches.py",
        "tests/convert/capture/test_model_kinds.py",
        "tests/runtime/jit/test_device_passes.py",
    )
    run(release, sys.executable, "-m", "pytest", "-q", *tests)


@converters
def test_the_command_publishes_what_the_worker_made(tmp_path, monkeypatch, cli):
    trt_models.trace("fft", tmp_path)
    monkeypatch.setattr(trt_compile, "WORKER", STAND_IN)
    words = ("convert", "trt", "--engine", "embedded", "--repo", tmp_path)
    refused = cli(*words)
    assert refused.code == 1
    assert "aten::_fft_r2c" in refused.err
    assert "Rewrite" in refused.err
    assert not (tmp_path / "trt").exists()
    done = cli(*words, "--allow-fallback")
    assert done.code == 0
    assert "Published trt:1" in done.out
    assert "1 FP16 and 0 FP32" in done.out


@converters
def test_a_model_that_only_the_export_takes_gets_an_engine(tmp_path):
    model = trt_models.After(lambda x: x.flatten(2)[:, :, : x.size(2) ** 2 // 4].sum(2))
    artifact = convert.trace(model, input_shape=trt_models.VARIABLE, repo=tmp_path)
    network = convert.trt_dry_run(repo=tmp_path)
    assert (network.route, network.engines, network.unsupported) == ("export", 1, ())
    (artifact.folder / store.EXPORT).unlink()
    assert not convert.trt_dry_run(repo=tmp_path).exported


def gpt2():
    sizes = {"n_embd": 16, "n_head": 2, "n_layer": 2, "n_positions": 32}
    config = transformers.GPT2Config(vocab_size=64, use_cache=False, **sizes)
    return transformers.GPT2LMHeadModel(config)


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=2, use_cache=False, **sizes)
    return transformers.LlamaForCausalLM(config)


@converters
@pytest.mark.parametrize(("build", "products"), [(gpt2, 9), (llama, 15)])
def test_language_models_become_one_engine_and_a_simulated_model(tmp_path, build, products):
    torch.manual_seed(0)
    text = ["input_ids=1..32:int64", "attention_mask=1..32:int64"]
    convert.trace(build(), input_shape=text, max_batch_size=2, repo=tmp_path)
    network = convert.trt_dry_run(repo=tmp_path)
    assert (network.route, network.engines, network.unsupported) == ("export", 1, ())
    assert network.math_layers == {"fp16": products, "fp32": 0}
    assert network.attention_layers == {"fp16": 2, "fp32": 0}
    assert [(each["min"], each["max"]) for each in network.inputs] == [([1, 1], [2, 32])] * 2
    convert.fp16(repo=tmp_path)
    assert validate.compare("pt", "fp16", location=Location(tmp_path, "local")).passed


@converters
def test_torchvisions_operators_load_in_each_fresh_process(tmp_path):
    trt_models.trace("torchvision", tmp_path)
    for words in ("convert fp16", "convert freeze", "validate lint"):
        run(INSTALLED, TOOL, *words.split(), "--repo", tmp_path)
    said = run(
        INSTALLED, TOOL, "convert", "trt", "--dry-run", "--allow-fallback", "--repo", tmp_path
    )
    for name in ("nms", "roi_align", "deform_conv2d"):
        assert f"TensorRT does not support torchvision::{name}" in said
