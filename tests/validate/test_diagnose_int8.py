import shlex

import int8_models
import int8_recipes
import networks
import numpy as np
import pytest
import torch
from torch import nn

from triton_parity import convert, validate


@pytest.fixture
def outlier(tmp_path):
    """That model as `pt`, and as a foreign file, with samples to calibrate on and to compare on."""
    repo, model = tmp_path / "models", int8_models.Outlier()
    convert.trace(model, input_shape="8", max_batch_size=8, repo=repo)
    file = int8_recipes.export(model, [int8_models.vectors(2)], tmp_path / "m.onnx")
    int8_recipes.put(repo, "file", file)
    for seed, name in enumerate(("seen.npy", "unseen.npy")):
        np.save(tmp_path / name, int8_models.vectors(200, seed))
    return repo


@pytest.mark.parametrize(("parent", "target"), [("pt", "cpu"), ("file", "tensorrt")])
def test_it_finds_the_outlier_layer_and_its_command_passes(outlier, cli, tmp_path, parent, target):
    seen, where = tmp_path / "seen.npy", ("--repo", outlier)
    words = ("--from", parent, "--name", "small", "--target", target, "--data", seen)
    made = cli("convert", "int8", *words, *where)
    assert made.code == 0 and f"validate diagnose small --data {seen}" in made.err
    compare = ("validate", "compare", parent, "small", "--local", "--data", tmp_path / "unseen.npy")
    assert cli(*compare, *where).code == 1

    done = cli("validate", "diagnose", "small", "--data", seen, *where)
    (command,) = (line.strip() for line in done.out.splitlines() if line.startswith("  convert "))
    assert done.code == 0 and command.count("--keep-fp32") == 1 and "--keep-fp32 reader" in command
    assert ("--target tensorrt" in command) == (target == "tensorrt")
    assert cli(*shlex.split(command)).code == 0
    assert cli(*compare, *where).code == 0


def test_a_sound_model_needs_nothing_kept(shapes):
    options = validate.DataOptions(limit=100)
    found = validate.diagnose(
        precision="int8", data=shapes.data, data_options=options, repo=shapes.repo
    )
    assert (found.keep_fp32, len(found.layers)) == ((), 7)
    assert all(0.001 < each.error < 0.05 for each in found.layers)
    words = ["convert", "int8", "--data", shapes.data, "--limit", 100, "--repo", shapes.repo]
    assert found.commands == (shlex.join(map(str, words)),)


def test_a_model_whose_only_layer_breaks_has_no_remedy(tmp_path, cli):
    x = np.random.default_rng(0).standard_normal((64, 32), "f4")
    x[:, 0] = 4000
    np.save(tmp_path / "x.npy", x)
    convert.trace(int8_models.Outlier().reader, input_shape="32", repo=tmp_path / "m")
    words = ("--precision", "int8", "--data", tmp_path / "x.npy", "--repo", tmp_path / "m")
    done = cli("validate", "diagnose", *words)
    assert done.code == 1 and "Found no set of layers" in done.out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--precision int8", "cannot be diagnosed on random inputs"),
        ("--precision int4", "one of fp16, int8"),
        ("--target cpu", "applies only to INT8"),
        ("file --precision fp16", "needs the PyTorch model"),
        ("file pt", "pt:1 is not an ONNX file"),
    ],
)
def test_bad_usage(outlier, cli, words, message):
    done = cli("validate", "diagnose", *words.split(), "--repo", outlier)
    assert done.code == 2 and message in done.err


def test_commands_rebuild_the_diagnosed_variant_and_replace_no_other_model(tmp_path):
    for name in ("pt", "trt"):
        convert.trace(networks.Overflows(), name=name, input_shape="6", repo=tmp_path)
    convert.fp16(name="half", repo=tmp_path)
    commands = validate.diagnose("half", repo=tmp_path).commands
    assert [shlex.split(each)[-1] for each in commands] == ["pt_trt", "half"]


class TwoLists(nn.Module):
    def __init__(self):
        super().__init__()
        self.late = nn.ModuleList([nn.Linear(6, 6, bias=False)])
        self.early = nn.ModuleList([int8_models.Outlier()])
        self.middle = nn.ModuleList([nn.Linear(6, 6)])

    def forward(self, x):
        return self.late[0](self.middle[0](self.early[0](x)))


def test_layers_in_module_lists_get_their_whole_paths(tmp_path):
    convert.trace(TwoLists(), input_shape="3,8", max_batch_size=8, repo=tmp_path)
    data = [int8_models.vectors(192).reshape(64, 3, 8)]
    found = validate.diagnose(precision="int8", data=data, repo=tmp_path)
    assert [each.module for each in found.layers] == [
        *("early.0.stem", "early.0.reader", "early.0.head", "middle.0", "late.0")
    ]
    assert found.keep_fp32 == ("early.0.reader",)


def test_it_reads_torchs_own_attention_at_any_length(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True))
    convert.trace(model, input_shape="2..6,8", max_batch_size=4, repo=tmp_path)
    data = [int8_models.vectors(192).reshape(48, 4, 8)]
    found = validate.diagnose(precision="int8", data=data, repo=tmp_path)
    assert [each.module for each in found.layers] == ["0.self_attn", "0.linear1", "0.linear2"]


class Hyperbolic(int8_models.Outlier):
    """Only torch's newer exporter has `asinh`."""

    def forward(self, x):
        return super().forward(x.asinh())


def test_a_trace_that_the_older_exporter_refuses_is_read_through_its_onnx_variant(tmp_path, cli):
    np.save(tmp_path / "x.npy", int8_models.vectors(100))
    convert.trace(Hyperbolic(), input_shape="8", max_batch_size=8, repo=tmp_path / "m")
    words = ("--precision", "int8", "--data", tmp_path / "x.npy", "--repo", tmp_path / "m")
    refused = cli("validate", "diagnose", *words)
    assert (refused.code, refused.out) == (2, "") and "convert onnx --from pt" in refused.err
    convert.onnx(repo=tmp_path / "m")
    assert "--keep-fp32 reader" in cli("validate", "diagnose", *words).out
