"""`convert onnx`: the file that it writes, and what it refuses to publish."""

import shlex

import networks
import numpy as np
import pytest
import torch
from helpers import config, put
from onnx_graphs import onnx
from torch import nn

from triton_parity import convert, validate
from triton_parity.convert.exporting import onnx_cleanup
from triton_parity.core import InputError, RefusedError
from triton_parity.core.repository import model_files
from triton_parity.core.repository.store import Repository
from triton_parity.runtime.local import open_runner
from triton_parity.runtime.onnx import editing, sessions
from triton_parity.validate import Location

TEXT = ("tokens=1..16:int64", "mask=1..16:int64")
FLOAT, HALF = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16


def traced(build, repo, shape="6", batch=4, **options):
    torch.manual_seed(0)
    model = build().eval()
    convert.trace(model, input_shape=shape, max_batch_size=batch, repo=repo, **options)
    return model


def shapes_of(values):
    return {
        each.name: [dim.dim_param or dim.dim_value for dim in each.type.tensor_type.shape.dim]
        for each in values
    }


def test_the_file_has_the_signatures_names_and_sizes(exports, tmp_path):
    model = traced(networks.Tokens, tmp_path, TEXT)
    artifact = convert.onnx(repo=tmp_path)

    proto = onnx.load(artifact.path)
    onnx.checker.check_model(proto, full_check=True)
    inputs, outputs = shapes_of(proto.graph.input), shapes_of(proto.graph.output)
    assert inputs == {"tokens": ["batch", "tokens_dim1"], "mask": ["batch", "tokens_dim1"]}
    assert list(outputs) == [spec.name for spec in artifact.signature.outputs]
    assert list(outputs.values()) == [["batch", 8], ["batch", "tokens_dim1"]]
    assert (proto.opset_import[0].version, proto.ir_version) == (20, 10)
    assert networks.__file__.encode() not in artifact.path.read_bytes()
    assert {each.name for each in artifact.folder.iterdir()} == {"manifest.json", "model.onnx"}
    assert (artifact.manifest.options["route"], artifact.manifest.parent.name) == ("export", "pt")
    assert artifact.signature == Repository(tmp_path).get("pt").signature
    assert validate.lint(tmp_path / "onnx", run=False, release="24.10") == []

    tokens, mask = torch.randint(50, (3, 11)), (torch.arange(11) < 7).long().repeat(3, 1)
    answer, _ = sessions.open_session(artifact.path).run(
        None, {"tokens": tokens.numpy(), "mask": mask.numpy()}
    )
    np.testing.assert_allclose(answer, model(tokens, mask)["embedding"].detach(), atol=1e-6)


def test_fp16_stores_large_weights_in_fp16_and_is_rebuilt_by_its_command(cli, tmp_path):
    traced(
        lambda: nn.Sequential(nn.Linear(600, 600), nn.ReLU(), nn.Linear(600, 5)), tmp_path, "600"
    )
    artifact = convert.onnx(name="half", precision="fp16", keep_fp32=["2"], repo=tmp_path)

    graph = onnx.load(artifact.path).graph
    weights = {tuple(sorted(each.dims)): each.data_type for each in graph.initializer}
    assert (weights[600, 600], weights[5, 600]) == (HALF, FLOAT)
    assert [node.op_type for node in graph.node].count("Cast") == 2
    assert {each.type.tensor_type.elem_type for each in (*graph.input, *graph.output)} == {FLOAT}

    command = artifact.manifest.rebuild_command("half")
    assert command == "convert onnx --from pt --name half --keep-fp32 2 --precision fp16"
    assert cli(*shlex.split(command), "--repo", tmp_path).code == 0
    assert Repository(tmp_path).get("half:2").manifest.sha256 == artifact.manifest.sha256


def test_an_overflow_that_only_a_gpu_would_show_is_refused(tmp_path):
    traced(networks.Overflows, tmp_path)
    with pytest.raises(RefusedError, match="fails in simulated FP16") as refusal:
        convert.onnx(precision="fp16", repo=tmp_path)
    assert f"validate diagnose pt --repo {tmp_path}" in refusal.value.hint
    assert not (tmp_path / "onnx").exists()
    assert convert.onnx(precision="fp16", keep_fp32=["norm"], repo=tmp_path).version == 1


def test_a_file_that_differs_from_its_parent_is_not_published(tmp_path, monkeypatch):
    def clean_and_spoil(model, signature, clean=onnx_cleanup.clean):
        clean(model, signature)
        next(node for node in model.graph if node.op_type == "Relu").op_type = "Abs"

    traced(networks.LoopsOverRows, tmp_path, batch=0)
    monkeypatch.setattr(onnx_cleanup, "clean", clean_and_spoil)
    with pytest.raises(RefusedError, match=r"(?s)not the same model as pt:1.*typical-error"):
        convert.onnx(repo=tmp_path)
    assert Repository(tmp_path).names() == ["pt"]


def test_a_large_model_keeps_its_weights_beside_the_graph(tmp_path, monkeypatch):
    traced(lambda: nn.Linear(6, 64), tmp_path)
    monkeypatch.setattr(editing, "EXTERNAL_DATA_ABOVE", 1000)
    artifact = convert.onnx(repo=tmp_path)
    assert (artifact.folder / "model.onnx.data").stat().st_size >= 6 * 64 * 4
    assert artifact.manifest.sha256 == model_files.sha256(artifact.path)
    assert validate.compare("pt", "onnx", location=Location(tmp_path, "local")).passed


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(6, 4, batch_first=True)

    def forward(self, x, unused):
        return self.lstm(x)[0]


@pytest.mark.parametrize(
    ("build", "shape", "cause"),
    [
        (networks.RareBranch, "6", "control flow that depends on the input"),
        (Recurrent, ("x=1..9,6", "unused=2"), "cannot keep dimension 1 of 'x' variable"),
    ],
)
def test_what_export_refuses_is_written_in_fp32_only(tmp_path, build, shape, cause):
    traced(build, tmp_path, shape)
    artifact = convert.onnx(repo=tmp_path)
    assert artifact.manifest.options["route"] == "torchscript"
    with pytest.raises(RefusedError, match=cause) as refusal:
        convert.onnx(precision="fp16", repo=tmp_path)
    assert "drop --precision" in refusal.value.hint


def test_adaptive_pooling_takes_every_size(tmp_path):
    model = traced(lambda: nn.AdaptiveAvgPool2d((3, 4)), tmp_path, "2,2..24,2..24")
    session = sessions.open_session(convert.onnx(repo=tmp_path).path)
    for size in range(2, 25):
        image = torch.randn(2, 2, size, 26 - size)
        (answer,) = session.run(None, {"input__0": image.numpy()})
        np.testing.assert_allclose(answer, model(image), atol=1e-6)


@pytest.mark.parametrize("batch", [0, 1])
def test_a_batch_limit_of_one_or_none(tmp_path, batch):
    traced(networks.Structured, tmp_path, batch=batch)
    artifact = convert.onnx(repo=tmp_path)
    assert artifact.signature == Repository(tmp_path).get("pt").signature
    assert validate.lint(tmp_path / "onnx", run=False) == []


def test_a_torchscript_file_with_no_manifest(tmp_path):
    class Subtracts(nn.Module):
        def forward(self, a, b):
            return a - b

    put(tmp_path, "pt", Subtracts(), config("b:FP32:4 a:FP32:4", "y__0:FP32:4", 8))
    runner = open_runner(convert.onnx(repo=tmp_path))
    answer = runner.run({"a": np.full((2, 4), 5, "f4"), "b": np.ones((2, 4), "f4")})
    assert answer["y__0"].tolist() == [[4] * 4] * 2


@pytest.mark.parametrize(("tag", "limits"), [("22.12", (15, 8)), ("23.10", (19, 9))])
def test_the_opset_is_one_that_the_release_loads(repo, monkeypatch, tag, limits):
    monkeypatch.setenv("NGC_TAG", tag)
    proto = onnx.load(convert.onnx(repo=repo).path)
    assert (proto.opset_import[0].version, proto.ir_version) == limits
    assert validate.lint(repo / "onnx", run=False, release=tag) == []


def test_an_operator_with_no_onnx_form_is_named(cli, tmp_path):
    traced(networks.Unconvertible, tmp_path)
    done = cli("convert", "onnx", "--repo", tmp_path)
    assert (done.code, done.out) == (1, "")
    assert "aten::lgamma in module 'special' (it has no ONNX form)" in done.err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int8"}, "convert int8"),
        ({"precision": "bf16"}, "one of fp32, fp16"),
        ({"keep_fp32": ["head"]}, "does nothing in FP32"),
        ({"precision": "fp16", "keep_fp32": ["nonsense"]}, "nonsense"),
        ({"parent": "fp16"}, "Pass --from pt"),
        ({"name": "pt"}, "that same name"),
        ({"data": "nowhere.npz"}, "does not exist"),
    ],
)
def test_bad_options(repo, options, message):
    with pytest.raises(InputError, match=message):
        convert.onnx(repo=repo, **options)
    assert not (repo / "onnx").exists()


def test_the_check_on_data_is_no_verdict(cli, repo, shapes, tmp_path):
    assert cli("convert", "onnx", "--data", shapes.data, "--limit", 32, "--repo", repo).code == 0
    assert Repository(repo).get("onnx").labels == tuple(shapes.classes)
    assert cli("convert", "promote", "onnx", "--to", tmp_path / "live", "--repo", repo).code == 1
