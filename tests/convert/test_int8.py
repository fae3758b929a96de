import shlex
import shutil

import int8_models
import int8_recipes
import numpy as np
import onnx_graphs
import pytest
import torch
from helpers import tree
from int8_models import kernels, pixels, sentences
from torch import nn

from triton_parity import convert, validate
from triton_parity.core import InputError, RefusedError
from triton_parity.core.datasets import sample_hashes
from triton_parity.core.repository.store import Repository
from triton_parity.runtime.local import open_runner
from triton_parity.runtime.onnx import library
from triton_parity.validate import DataOptions, Location

onnx = library.load("onnx")


@pytest.fixture(scope="module")
def exported(shapes, tmp_path_factory):
    file = tmp_path_factory.mktemp("exported") / "model.onnx"
    return int8_recipes.export(shapes.model, [pixels(shapes, slice(2))], file)


@pytest.fixture
def with_onnx(repo, exported):
    convert.add(exported, name="onnx", repo=repo)
    return repo


def passes(repo, reference, candidate, data):
    return validate.compare(
        reference, candidate, data=data, location=Location(repo, "local")
    ).passed


def test_a_trace_becomes_integer_kernels_that_pass_on_other_samples(repo, shapes, cli, tmp_path):
    done = cli("convert", "int8", "--data", shapes.data, "--repo", repo)
    assert done.code == 0 and "7 of 7 layers" in done.err and "diagnose" not in done.err
    made = Repository(repo).get("int8")
    found = kernels(made.path, tmp_path)
    assert (found["QLinearConv"], found["QLinearAdd"], found["QGemm"]) == (6, 2, 1)
    calibration = made.manifest.options["calibration"]
    assert (made.manifest.precision, calibration["count"]) == ("int8", 256)
    assert len(set(calibration["samples"])) == 256
    assert passes(repo, "pt", "int8", [pixels(shapes, slice(800, 1000))])


def test_the_cpu_form_cannot_overflow_without_vnni(with_onnx, shapes):
    made = convert.int8("onnx", data=shapes.data, repo=with_onnx)
    stored = map(onnx.numpy_helper.to_array, onnx.load(made.path).graph.initializer)
    largest = max(np.abs(each.astype(int)).max() for each in stored if each.dtype == "i1")
    assert 2 * 255 * 60 < 2 * 255 * largest < 2**15


def test_the_tensorrt_form_is_symmetric_and_its_command_rebuilds_it(with_onnx, shapes, cli):
    made = convert.int8(
        "onnx",
        data=shapes.data,
        data_options=DataOptions(limit=64),
        target="tensorrt",
        keep_fp32=["8"],
        repo=with_onnx,
    )
    graph = onnx.load(made.path).graph
    stored = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
    zeros = [stored[node.input[2]] for node in graph.node if node.op_type.endswith("izeLinear")]
    assert zeros and all(each.dtype == "i1" and not each.any() for each in zeros)
    (head,) = (node for node in graph.node if node.op_type == "Gemm")
    assert stored[head.input[1]].dtype == "f4"
    assert cli(*shlex.split(made.manifest.rebuild_command("again")), "--repo", with_onnx).code == 0
    assert Repository(with_onnx).get("again").path.read_bytes() == made.path.read_bytes()


def test_several_inputs_of_any_length_are_read_once_as_a_stream(tmp_path):
    axes = {name: {0: "batch", 1: "length"} for name in ("tokens", "mask", "y")}
    example = sentences(2, 7)
    file = int8_recipes.export(
        int8_models.Attention(),
        example.values(),
        tmp_path / "m.onnx",
        inputs=example,
        outputs=["y"],
        axes=axes,
    )
    text = onnx_graphs.config("mask:INT64:-1 tokens:INT64:-1", "y:FP32:-1,5")
    onnx_graphs.put(tmp_path / "r", "plain", onnx.load(file), text)
    batches = [sentences(8, length, seed=length) for length in range(3, 12)]
    made = convert.int8("plain", data=iter(batches), repo=tmp_path / "r")
    hashes = [each for batch in batches for each in sample_hashes.of(batch)]
    assert made.manifest.options["calibration"] == {"count": 72, "data": None, "samples": hashes}
    longer = sentences(3, 40)
    expected, actual = (open_runner(x).run(longer)["y"] for x in (made.repo.get("plain"), made))
    assert 0.001 < np.linalg.norm(actual - expected) / np.linalg.norm(expected) < 0.05


def test_a_parent_with_no_config_and_tied_weights_keeps_one_use_exact(tmp_path):
    text = """(float[n,4] x) => (float[n,3] y, float[n,3] z) {
        y = MatMul(x, w)  minus = Neg(x)  z = MatMul(minus, w) }"""
    proto = onnx_graphs.model(text, weights=onnx_graphs.WEIGHTS / 3)
    proto.graph.node[2].name = "exact"
    onnx_graphs.put(tmp_path, "tied", proto, None)
    x = int8_models.vectors(40)[:, :4]
    made = convert.int8("tied", data=[x], keep_fp32=["exact"], repo=tmp_path)
    answer, expected = open_runner(made).run({"x": x[:4]}), x[:4] @ onnx_graphs.WEIGHTS / 3
    assert np.abs(answer["z"] + expected).max() < 1e-6 < np.abs(answer["y"] - expected).max() < 0.02


def test_a_hash_follows_a_samples_values_alone():
    batch = sentences(3, 5)
    renamed = {"b": batch["mask"][1:], "a": batch["tokens"][1:]}
    assert sample_hashes.of(renamed) == sample_hashes.of(batch)[1:]
    assert len(set(sample_hashes.of(batch))) == 3


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "Random inputs would give it wrong ranges"),
        ("--data nowhere", "does not exist"),
        ("--data DATA --target gpu", "one of cpu, tensorrt"),
        ("--data DATA --from fp16", "itself a variant"),
        ("--data DATA --from onnx --keep-fp32 2.frist", "Did you mean: 2.first"),
        ("--data DATA --from onnx --limit 0", "at least 1"),
        ("--data DATA --from onnx --name onnx", "same name"),
    ],
)
def test_bad_usage_publishes_nothing(with_onnx, shapes, cli, words, message):
    before = tree(with_onnx)
    given = [shapes.data if word == "DATA" else word for word in words.split()]
    done = cli("convert", "int8", *given, "--repo", with_onnx)
    assert (done.code, tree(with_onnx)) == (2, before) and message in done.err


def test_what_cannot_become_int8_is_refused(with_onnx, shapes, tmp_path, caplog):
    convert.int8("onnx", data=[pixels(shapes, [0, 0, 1])], repo=with_onnx)
    assert "only 2 distinct sample(s)" in caplog.text
    with pytest.raises(InputError, match="is INT8, and INT8 is made from an FP32 model"):
        convert.int8("int8", name="twice", data=shapes.data, repo=with_onnx)
    with pytest.raises(InputError, match="covers every layer"):
        convert.int8("onnx", data=shapes.data, keep_fp32=list("02358"), repo=with_onnx)
    with pytest.raises(InputError, match="no samples"):
        convert.int8("onnx", data=iter([]), repo=with_onnx)
    shutil.rmtree(with_onnx / "int8")
    proto = onnx_graphs.model("(float[n,4] x) => (float[n,4] y) { y = Relu(x) }")
    onnx_graphs.put(with_onnx, "bare", proto, onnx_graphs.config(outputs="y:FP32:4"))
    with pytest.raises(RefusedError, match="no layer that INT8 could take over"):
        convert.int8("bare", data=[np.ones((2, 4), "f4")], repo=with_onnx)
    assert not (with_onnx / "int8").exists()


def conv(inputs, outputs, **options):
    return nn.Conv2d(inputs, outputs, 3, padding=1, **options)


class Skips(nn.Module):
    """A sum of a result from before its ReLU, a concatenation, and a module called twice."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = conv(3, 8), conv(8, 8), conv(16, 2)

    def forward(self, x):
        x = self.a(x)
        return self.c(torch.cat([self.b(x.relu()) + x, self.b(x)], 1).relu())


@pytest.mark.parametrize("target", ["cpu", "tensorrt"])
@pytest.mark.parametrize(
    ("layers", "share"),
    [
        (lambda: [Skips()], "4 of 4"),
        (lambda: [conv(3, 8), nn.ConvTranspose2d(8, 4, 2, 2), conv(4, 2), nn.ReLU()], "3 of 3"),
        (lambda: [conv(3, 8), nn.ConvTranspose2d(8, 12, 2, 2, groups=2), conv(12, 2)], "2 of 3"),
        (lambda: [conv(3, 8), nn.ReLU6(), conv(8, 8, groups=8), nn.SiLU(), conv(8, 2)], "3 of 3"),
        (lambda: [conv(3, 8), nn.MaxPool2d(2), nn.Hardtanh(-0.1, 0.1), conv(8, 2)], "2 of 2"),
    ],
)
def test_other_shapes_of_network_are_only_rounded(tmp_path, cli, layers, share, target):
    torch.manual_seed(0)
    model, x = nn.Sequential(*layers()), torch.randn(32, 3, 8, 8)
    np.save(tmp_path / "x.npy", x)
    file = int8_recipes.export(model, [x], tmp_path / "m.onnx")
    onnx_graphs.put(tmp_path / "r", "m", onnx.load(file), None)
    words = ("--data", tmp_path / "x.npy", "--target", target, "--repo", tmp_path / "r")
    assert f"{share} layers" in cli("convert", "int8", "--from", "m", *words).err
    runner = open_runner(Repository(tmp_path / "r").get("int8"))
    actual = runner.run({"input__0": x[:4].numpy()})["output__0"]
    expected = model(x[:4]).detach().numpy()
    assert np.linalg.norm(actual - expected) < 0.04 * np.linalg.norm(expected)


def test_a_file_with_no_config_is_a_parent_and_a_simulated_reference(exported, shapes, tmp_path):
    (tmp_path / "bare" / "1").mkdir(parents=True)
    shutil.copy(exported, tmp_path / "bare" / "1")
    convert.int8("bare", data=[pixels(shapes, slice(128))], repo=tmp_path)
    data = [pixels(shapes, slice(800, 900))]
    report = validate.compare("bare", "int8", data=data, location=Location(tmp_path, "local"))
    assert report.passed, str(report)
    (source,) = report.candidates[0].limits.values()
    assert source.startswith("simulating INT8")
