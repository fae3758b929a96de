"""Linting engines against NVIDIA's releases, and the request sizes that the linter sends."""

import base64
import pickle
import zipfile

import pytest
import torch
from helpers import config
from torch import nn

from triton_parity import convert, validate
from triton_parity.core.triton import config as configs
from triton_parity.core.triton.releases import Release
from triton_parity.runtime.jit import script_io
from triton_parity.runtime.jit.executor import TorchScriptExecutor
from triton_parity.validate.linter import run_model


def plan_header(tensorrt):
    return b"ftrt" + bytes(20) + bytes([*tensorrt, 0, 0]) + bytes(40)


def engine_model(repo, abi, tensorrt):
    """A model with no manifest, laid out as a saved engine is. It holds no real plan."""
    (repo / "trt" / "1").mkdir(parents=True)
    (repo / "trt" / "config.pbtxt").write_text(config("input__0:FP32:4", "output__0:FP32:4"))
    plan = base64.b64encode(plan_header(tensorrt)).decode()
    fields = [abi, "engine", "0%8%6%0%NVIDIA A10G", plan, "x", "y", "0", "gASV", "linux_x86_64"]
    engine_class = b"\x80\x02c__torch__.torch.classes.tensorrt\nEngine\n"
    with zipfile.ZipFile(repo / "trt" / "1" / "model.pt", "w") as archive:
        archive.writestr("m/data.pkl", engine_class + pickle.dumps(fields, 2)[2:])
        archive.writestr("m/constants.pkl", pickle.dumps(()))
        archive.writestr("m/code/__torch__.py", f"engine : __torch__.{script_io.ENGINE_CLASS}")
    return repo / "trt"


@pytest.mark.parametrize(
    ("tag", "torch_version", "abi", "tensorrt", "python"),
    [
        ("23.04", (2, 1), "4", "8", "3.8"),
        ("23.05", (2, 1), "4", "8", "3.10"),
        ("25.04", (2, 7), "7", "10", "3.12"),
        ("25.09", (2, 9), "7", "10", "3.12"),
        ("26.01", (2, 10), "7", "10", "3.12"),
        ("26.02", (2, 11), "8", "10", "3.12"),
        ("26.05", (2, 12), "8", "10.16", "3.12"),
        ("26.06", (2, 13), "9", "11.0", "3.12"),
        ("26.08", (2, 14), "9", "11", "3.12"),
        ("26.09", (2, 14), "10", "11", "3.12"),
        ("26.10", (2, 15), "10", "11.4", "3.12"),
        ("27.03", None, None, None, "3.12"),
    ],
)
def test_the_library_versions_of_a_release(tag, torch_version, abi, tensorrt, python):
    release = Release.parse(tag)
    actual = (release.newest_torch, release.engine_abi, release.tensorrt, release.python)
    assert actual == (torch_version, abi, tensorrt, python)


@pytest.mark.parametrize(
    ("abi", "tensorrt", "release", "cause"),
    [
        ("10", (11, 1), "25.04", "has ABI 7"),
        ("10", (11, 1), "26.03", "has ABI 8"),
        ("10", (11, 1), "26.05", "has ABI 8"),
        ("10", (11, 1), "26.07", "has ABI 9"),
        ("9", (10, 16), "26.07", "has TensorRT 11"),
        ("8", (10, 16), "26.05", None),
    ],
)
def test_an_engine_with_no_recorded_tag(tmp_path, abi, tensorrt, release, cause):
    findings = validate.lint(engine_model(tmp_path, abi, tensorrt), run=False, release=release)
    if cause is None:
        assert findings == []
    else:
        (finding,) = findings
        assert (finding.rule, finding.severity) == ("engine", "error")
        assert cause in finding.message


def test_a_plan_has_no_abi_so_its_tensorrt_decides(tmp_path):
    (tmp_path / "trt" / "1").mkdir(parents=True)
    text = config().replace("pytorch_libtorch", "tensorrt_plan")
    (tmp_path / "trt" / "config.pbtxt").write_text(text)
    (tmp_path / "trt" / "1" / "model.plan").write_bytes(plan_header((11, 1)))
    (finding,) = validate.lint(tmp_path / "trt", release="25.04")
    assert finding.rule == "engine"
    assert "has TensorRT 10" in finding.message


def test_an_engine_that_this_machine_cannot_load_is_not_run(tmp_path, monkeypatch):
    """As on a host with another Torch-TensorRT: the import works, and the load then fails."""
    folder = engine_model(tmp_path, "10", (11, 4))
    monkeypatch.setattr(script_io, "_load_engine_runtime", lambda *_: None)
    (finding,) = run_model.check(configs.parse(config()), folder / "1" / "model.pt")
    assert (finding.rule, finding.severity) == ("not-run", "warning")
    assert "TensorRT 11.4" in finding.message
    assert "cannot load" in finding.message


def test_an_engine_in_an_unknown_layout_is_not_run(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "model.pt", "w") as archive:
        archive.writestr("m/constants.pkl", pickle.dumps(()))
        archive.writestr("m/code/__torch__.py", f"engine : __torch__.{script_io.ENGINE_CLASS}")
    monkeypatch.setattr(script_io, "_load_engine_runtime", lambda *_: None)
    (finding,) = run_model.check(configs.parse(config()), tmp_path / "model.pt")
    assert (finding.rule, finding.severity) == ("not-run", "warning")


def test_a_file_with_no_engine_that_does_not_load_is_an_error(tmp_path):
    with zipfile.ZipFile(tmp_path / "model.pt", "w") as archive:
        archive.writestr("m/constants.pkl", pickle.dumps(()))
    (finding,) = run_model.check(configs.parse(config()), tmp_path / "model.pt")
    assert (finding.rule, finding.severity) == ("model-file", "error")


def test_a_model_for_the_cpu_is_run_there_on_a_host_with_a_gpu(tmp_path, monkeypatch):
    artifact = convert.trace(nn.Linear(4, 2), input_shape="4", repo=tmp_path)
    on_cpu = configs.copy(artifact.config)
    on_cpu.ClearField("instance_group")
    on_cpu.instance_group.add(kind="KIND_CPU")
    monkeypatch.setattr(script_io, "default_device", lambda: "cuda:99")
    assert list(run_model.check(on_cpu, artifact.path)) == []


class Patches(nn.Module):
    """Takes heights in steps of 12, and widths in steps of 40."""

    def forward(self, x):
        rows = x.reshape(x.size(0), x.size(1) // 12, 12, x.size(2) // 40, 40)
        return torch.stack([rows.mean((1, 2, 3, 4)), rows.amax((1, 2, 3, 4))], 1)


@pytest.mark.parametrize("batch", [0, 4])
def test_only_declared_sizes_are_sent(tmp_path, monkeypatch, batch):
    artifact = convert.trace(
        Patches(), input_shape="24..96/12,120..200/40", max_batch_size=batch, repo=tmp_path
    )
    sent, forward = set(), TorchScriptExecutor.forward

    def recording_forward(self, inputs):
        sent.add(tuple(inputs["input__0"].shape[1:]))
        return forward(self, inputs)

    monkeypatch.setattr(TorchScriptExecutor, "forward", recording_forward)
    assert list(run_model.check(artifact.config, artifact.path)) == []
    assert sent == {(24, 120), (48, 160)}
