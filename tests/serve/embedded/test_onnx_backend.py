"""What NVIDIA's onnxruntime backend loads and refuses, put to both lint and the real server."""

import re
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import tritonclient.http as triton
from onnx_graphs import AFFINE, WEIGHTS, config, model, parameter, put, relocate

from triton_parity import validate
from triton_parity.core import UnavailableError
from triton_parity.serve import EmbeddedServer
from triton_parity.serve.embedded import model_control

ONE_INSTANCE = "\ninstance_group { count: 1 }"
X = np.random.default_rng(0).normal(size=(3, 4)).astype("f4")
TWO_INPUTS = "(float[n,4] x, float[n,4] z) => (float[n,3] y) { s = Add(x, z) y = MatMul(s, w) }"
FIXED_BATCH = "(float[1,4] x) => (float[1,3] y) { y = MatMul(x, w) }"
ANY_WIDTH = "(float[n,k] x) => (float[n,3] y) { y = MatMul(x, w) }"
# It declares a variable batch, and ONNX Runtime infers a batch of 1.
SUMS_THE_BATCH = """(float[n,4] x) => (float[n,3] y) <int64[1] axes = {0}>
    { p = MatMul(x, w) y = ReduceSum(p, axes) }"""
MIXES_THE_BATCH = """(float[n,4] x) => (float[n,3] y) <int64[1] axes = {0}>
    { p = MatMul(x, w) s = ReduceSum(p, axes) size = Shape(p) y = Expand(s, size) }"""
FP16_INSIDE = """(float[n,4] x) => (float[n,3] y)
    { a = Cast<to=10>(x) b = Cast<to=10>(w) p = MatMul(a, b) y = Cast<to=1>(p) }"""
QUANTIZED = """(float[n,4] x) => (float[n,3] y) <float step = {0.02}, int8 zero = {0}>
    { q = QuantizeLinear(x, step, zero) d = DequantizeLinear(q, step, zero) y = MatMul(d, w) }"""
SEQUENCE = "(float[n,4] x) => (seq(float[n,4]) y) { y = SequenceConstruct(x) }"


@dataclass(frozen=True)
class Row:
    """`rule` is lint's error, and `reason` is in both its message and the server's refusal."""

    text: str | None
    graph: str = AFFINE
    rule: str | None = None
    reason: str | None = None
    file: str = "model.onnx"
    data: str | None = None


ROWS = {
    "sound": Row(config()),
    "input_name": Row(config("INPUT__0:FP32:4"), AFFINE, "onnx-name", "allowed inputs are: x"),
    "output_name": Row(config(outputs="output__0:FP32:3"), AFFINE, "onnx-name", "outputs are: y"),
    "input_type": Row(config("x:FP16:4"), AFFINE, "onnx-data-type", "TYPE_FP16 for input"),
    "output_type": Row(config(outputs="y:FP64:3"), AFFINE, "onnx-data-type", "TYPE_FP64 for out"),
    "input_size": Row(config("x:FP32:5"), AFFINE, "onnx-shape", "gives it [-1, 5]"),
    "output_size": Row(config(outputs="y:FP32:2"), AFFINE, "onnx-shape", "gives it [-1, 2]"),
    "missing_input": Row(config(), TWO_INPUTS, "onnx-input-count", "model provides 2"),
    "any_input_size": Row(config("x:FP32:-1"), AFFINE, "onnx-shape", "gives it [-1, -1]"),
    "any_output_size": Row(config(outputs="y:FP32:-1"), AFFINE, "onnx-shape", "it [-1, -1]"),
    "narrowed_input": Row(config(), ANY_WIDTH),
    "narrowed_output": Row(
        config(outputs="y:FP32:4"),
        "(float[n,k] x) => (float[n,k] y) { y = Relu(x) }",
        "onnx-shape",
        "output 'y' has the shape [-1, -1]",
    ),
    "fixed_batch": Row(config(), FIXED_BATCH, "onnx-batch", "first size of 'x' must vary"),
    "inferred_batch": Row(config(), SUMS_THE_BATCH, "onnx-batch", "infers the shape [1, 3]"),
    "unbatched": Row(config("x:FP32:-1,4", "y:FP32:-1,3", 0)),
    "unbatched_short": Row(config(batch=0), AFFINE, "onnx-shape", "gives it [4]"),
    "no_config": Row(None),
    "no_tensors_fixed": Row(config("", ""), FIXED_BATCH, "onnx-batch", "'x' must vary"),
    "backend_alone": Row(config().replace('platform: "onnxruntime_onnx', 'backend: "onnxruntime')),
    "fp16_inside": Row(config(), FP16_INSIDE),
    "quantized": Row(config(), QUANTIZED),
    "data_beside": Row(config(), data="weights.bin"),
    "data_in_folder": Row(config(), file="model.onnx/model.onnx", data="weights.bin"),
    "data_missing": Row(config(), AFFINE, "onnx-data-file", "does not exist", data="gone.bin"),
    "data_outside": Row(config(), AFFINE, "onnx-data-file", "outside its folder", data="out.bin"),
    "mixes_the_batch": Row(config(extra="dynamic_batching {}"), MIXES_THE_BATCH, "rows-mixed"),
    "sequence": Row(config(outputs="y:FP32:4"), SEQUENCE, "onnx-data-type", "does not support"),
    "bad_mode": Row(
        config(extra=parameter("execution_mode", 2)), AFFINE, "onnx-parameter-value", "mode is 2"
    ),
}


@pytest.fixture(scope="module")
def repo(tmp_path_factory):
    root = tmp_path_factory.mktemp("onnx-rows")
    for name, row in ROWS.items():
        text = row.text and row.text + ONE_INSTANCE
        put(root, name, model(row.graph), text, file=row.file, data=row.data)
    (root / "data_missing/1/gone.bin").unlink()
    (root / "data_outside/1/out.bin").rename(root / "data_outside/out.bin")
    relocate(root / "data_outside/1/model.onnx", "../out.bin")
    return root


@pytest.fixture(scope="module")
def findings(repo):
    return validate.lint(repo)


@pytest.fixture(scope="module")
def served(real_server, repo):
    """A server that completes configs, and a quicker one that does not."""
    with (
        EmbeddedServer(repo, models=["no_config"]) as completing,
        EmbeddedServer(repo, models=[]) as plain,
    ):
        yield lambda name: completing if name.startswith("no_") else plain


def client_of(server):
    return triton.InferenceServerClient(server.url.removeprefix("http://"))


def infer(server, name, **arrays):
    inputs = [
        triton.InferInput(key, array.shape, triton.np_to_triton_dtype(array.dtype))
        for key, array in arrays.items()
    ]
    for each, array in zip(inputs, arrays.values(), strict=True):
        each.set_data_from_numpy(array)
    with client_of(server) as client:
        return client.infer(name, inputs)


@pytest.mark.parametrize("name", ROWS)
def test_lint_and_the_server_agree_with_nvidias_backend(name, repo, findings, served):
    row, server = ROWS[name], served(name)
    found = [each for each in findings if each.model == name]
    assert {(each.severity, each.rule) for each in found} == {("error", row.rule)} - {
        ("error", None)
    }
    if row.reason:
        assert any(row.reason in each.message for each in found)
        with pytest.raises(UnavailableError, match=re.escape(row.reason)):
            model_control.load(server.url, name, repo)
        return
    model_control.load(server.url, name, repo)
    expected = X @ WEIGHTS
    if name == "mixes_the_batch":
        expected = np.tile(expected.sum(0), (3, 1))
    tolerance = {"fp16_inside": 2e-3, "quantized": 0.03}.get(name, 1e-6)
    np.testing.assert_allclose(infer(server, name, x=X).as_numpy("y"), expected, atol=tolerance)
    if name not in ("sound", "no_config"):
        model_control.unload(server.url, name)


def test_only_a_config_without_tensors_is_given_batching(repo, served):
    model_control.load(served("sound").url, "sound", repo)
    with client_of(served("no_config")) as client:
        completed = client.get_model_config("no_config")
    with client_of(served("sound")) as client:
        full = client.get_model_config("sound")
    assert (completed["max_batch_size"], "dynamic_batching" in completed) == (4, True)
    assert [(each["name"], each["dims"]) for each in completed["input"]] == [("x", [4])]
    assert (full["max_batch_size"], "dynamic_batching" in full) == (8, False)


def test_the_backend_loads_no_torch(served):
    server = served("no_config")
    infer(server, "no_config", x=X)
    tasks = Path(f"/proc/{server._process.pid}/task").glob("*/children")
    stubs = [pid for each in tasks for pid in each.read_text().split()]
    libraries = "".join(Path(f"/proc/{pid}/maps").read_text() for pid in stubs)
    assert "onnxruntime_pybind11_state" in libraries
    assert "libtorch" not in libraries


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="strings need numpy 1")
def test_strings_and_unusual_number_types_pass_through(real_server, tmp_path):
    graph = """(string[n,2] text, bool[n] flag, float16[n,1] half, uint64[n,1,2] big)
        => (string[n,2] a, bool[n] b, float16[n,1] c, uint64[n,2,1] d)
        { a = Identity(text) b = Not(flag) c = Identity(half) d = Transpose<perm=[0,2,1]>(big) }"""
    put(tmp_path, "types", model(graph), 'backend: "onnxruntime"' + ONE_INSTANCE)
    text = np.array([[b"a", "größe".encode()], [b"", b"d"]], dtype=object)
    half, big = np.array([[1.5], [-2]], "f2"), np.array([[[2**63 + 1, 2]], [[3, 4]]], "u8")
    with EmbeddedServer(tmp_path) as server:
        reply = infer(
            server, "types", text=text, flag=np.array([[True], [False]]), half=half, big=big
        )
    assert reply.as_numpy("a").tolist() == text.tolist()
    assert reply.as_numpy("b").tolist() == [[False], [True]]
    assert reply.as_numpy("c").tolist() == half.tolist()
    assert reply.as_numpy("d").tolist() == big.transpose(0, 2, 1).tolist()


def test_an_unbatched_graph_takes_and_returns_scalars(repo, served):
    graph = "(float[4] x, float k) => (float y) { p = Mul(x, k) y = ReduceSum<keepdims=0>(p) }"
    put(repo, "scalars", model(graph), config("x:FP32:4 k:FP32:1", "y:FP32:1", 0, ONE_INSTANCE))
    server = served("scalars")
    model_control.load(server.url, "scalars", repo)
    reply = infer(server, "scalars", x=np.arange(4, dtype="f4"), k=np.array([2], "f4"))
    assert reply.as_numpy("y").tolist() == [12]


def test_an_output_may_be_empty(repo, served):
    graph = "(float[k] x) => (int64[1,m] y) { y = NonZero(x) }"
    put(repo, "finds", model(graph), config("x:FP32:-1", "y:INT64:1,-1", 0, ONE_INSTANCE))
    server = served("finds")
    model_control.load(server.url, "finds", repo)
    for values, expected in (([0, 0], [[]]), ([0, 5, 7], [[1, 2]])):
        assert infer(server, "finds", x=np.array(values, "f4")).as_numpy("y").tolist() == expected
