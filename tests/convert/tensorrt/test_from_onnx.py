"""`convert trt` from an ONNX parent, with TensorRT-RTX's real parser and builder."""

import json
import shlex
import shutil

import networks
import numpy as np
import onnx_graphs as graphs
import pytest
import torch
from helpers import tree

from triton_parity import convert
from triton_parity.convert import EngineOptions
from triton_parity.convert.tensorrt import build, library, onnx_fp16, onnx_network, worker
from triton_parity.convert.tensorrt import compile as trt_compile
from triton_parity.convert.tensorrt.job import FP16_GRAPH, Job
from triton_parity.core import InputError, RefusedError, UnavailableError
from triton_parity.runtime.onnx import library as onnx_library
from triton_parity.runtime.onnx import sessions
from triton_parity.serve import compile_in_container

pytestmark = [
    pytest.mark.skipif(onnx_network.library_name() is None, reason="needs the trt-check extra"),
    pytest.mark.filterwarnings("ignore:.*Timing cache operations are no-ops"),
]
onnx = onnx_library.load("onnx")

# The squares exceed FP16, and the scores have a mask of FP32's lowest value.
NORMED = """(float[n,4] x) => (float[n,3] y) <float loud = {3000}, float low = {-3e38}> {
    ["/norm/Mul"] a = Mul(x, loud)
    ["/norm/Mul_1"] b = Mul(a, a)
    axes = Constant<value_ints = [1]>()
    ["/norm/ReduceMean"] c = ReduceMean(b, axes)
    ["/norm/Sqrt"] d = Sqrt(c)
    ["/norm/Div"] e = Div(a, d)
    ["/head/MatMul"] f = MatMul(e, w)
    masked = Less(f, loud)
    g = Where(masked, low, f)
    h = Softmax(g)
    y = Add(h, f)
}"""


@pytest.fixture(autouse=True)
def worker_in_process(monkeypatch):
    """From ONNX, the worker patches nothing, so it can do without a process of its own."""
    monkeypatch.setattr(trt_compile, "_run_worker", lambda folder, _echo: worker.main(folder))


@pytest.fixture
def stand_in(monkeypatch):
    """With no GPU, ONNX Runtime runs the graph that the plan was really built from."""

    def load(file, signature, _options):
        file.write_bytes(b"ftrt" + file.read_bytes()[4:])  # Nothing publishes a plan marked as RTX.
        rewritten = file.parent / FP16_GRAPH
        own = file.parent / "repository" / "pt" / "1" / "model.onnx"
        session = sessions.open_session(rewritten if rewritten.exists() else own)

        def run(*inputs):
            arrays = {s.name: x.numpy() for s, x in zip(signature.inputs, inputs, strict=True)}
            outputs = session.run([spec.name for spec in signature.outputs], arrays)
            return tuple(torch.from_numpy(each) * load.scale for each in outputs)

        return run

    load.scale = 1
    monkeypatch.setattr(worker, "_require_tools", lambda _job: None)
    monkeypatch.setattr(library, "import_library", lambda: None)
    monkeypatch.setattr(build, "environment", lambda: {"gpu": "no GPU", "libraries": {}})
    monkeypatch.setattr(build, "DEVICE", "cpu")
    monkeypatch.setattr(build, "load", load)
    return load


@pytest.fixture(scope="module")
def variants(tmp_path_factory):
    """A small network as `pt`, `onnx`, and `int8` in the form for a CPU."""
    folder = tmp_path_factory.mktemp("from_onnx")
    torch.manual_seed(0)
    np.save(folder / "samples.npy", np.random.default_rng(0).normal(size=(64, 6)).astype("f4"))
    repo = folder / "models"
    model = networks.Overflows(careful=True)
    convert.trace(model, input_shape="6", max_batch_size=4, export=False, repo=repo)
    convert.onnx(repo=repo)
    convert.int8("onnx", data=folder / "samples.npy", keep_fp32=["head"], repo=repo)
    return repo


def by_hand(repo, text=graphs.AFFINE, config=None, **more):
    graphs.put(repo, "own", graphs.model(text), config or graphs.config(), **more)
    return repo


def dry_run(repo, parent="own", **options):
    return convert.trt_dry_run(parent, options=EngineOptions(**options), repo=repo)


def test_our_fp32_file_gives_an_fp16_network_with_its_models_cast_plan(variants, cli, tmp_path):
    before, report = tree(variants), tmp_path / "network.json"
    words = ("--from", "onnx", "--keep-fp32", "head", "--opt-batch", 3, "--json", report)
    done = cli("convert", "trt", "--dry-run", "--repo", variants, *words)
    assert done.code == 0
    assert "1 FP16 and 1 FP32" in done.out
    network = json.loads(report.read_text())
    assert (network["route"], network["batch"]) == ("onnx", [1, 3, 4])
    assert {each["precision"] for each in network["inputs"] + network["outputs"]} == {"fp32"}
    # The model's own `.float()` leaves no sign in the FP32 file.
    assert {each["precision"] for each in network["layers"] if each["module"] == "norm"} == {"fp32"}
    assert tree(variants) == before


def test_our_file_is_rewritten_once_its_model_is_gone(variants, tmp_path):
    shutil.copytree(variants / "onnx", tmp_path / "onnx")
    assert dry_run(tmp_path, "onnx", keep_fp32=("body",)).math_layers == {"fp16": 1, "fp32": 1}


@pytest.mark.parametrize(("precision", "counts"), [("fp16", (1, 0)), ("fp32", (0, 1))])
@pytest.mark.parametrize("data", [None, "weights/w.bin"])
def test_a_file_from_elsewhere_is_built_in_either_precision(tmp_path, precision, counts, data):
    network = dry_run(by_hand(tmp_path, data=data), precision=precision)
    assert (tuple(network.math_layers.values()), network.unsupported) == (counts, ())
    assert network.inputs == (
        {"name": "x", "precision": "fp32", "min": [1, 4], "opt": [8, 4], "max": [8, 4]},
    )


def test_an_added_file_keeps_its_own_names_and_drops_other_outputs(variants, tmp_path):
    repo = shutil.copytree(variants, tmp_path / "models")
    text = "(float[n,6] a) => (float[n,3] b, float[n,6] c) { b = MatMul(a, w) c = Relu(a) }"
    proto = graphs.model(text, weights=np.ones((6, 3), "f4"))
    convert.add(graphs.save(proto, tmp_path / "theirs.onnx", "w.bin"), name="theirs", repo=repo)
    network = dry_run(repo, "theirs")
    assert [each["name"] for each in (*network.inputs, *network.outputs)] == ["a", "b"]
    assert network.math_layers == {"fp16": 1, "fp32": 0}


def test_a_kept_module_does_not_overflow_between_its_operators(tmp_path):
    source = graphs.save(graphs.model(NORMED), tmp_path / "fp32.onnx")
    x = {"x": np.random.default_rng(0).normal(size=(5, 4)).astype("f4")}
    evaluator = onnx_library.load("onnx.reference").ReferenceEvaluator  # It has real FP16.
    (expected,) = evaluator(str(source)).run(None, x)

    def error(keep):
        onnx_fp16.write(source, tmp_path / "fp16.onnx", keep)
        onnx.checker.check_model(tmp_path / "fp16.onnx", full_check=True)
        with np.errstate(all="ignore"):
            (actual,) = evaluator(str(tmp_path / "fp16.onnx")).run(None, x)
        assert actual.dtype == np.float32
        return np.abs(actual - expected).max()

    assert 0 < error(["norm"]) < 0.005
    assert error([]) > 0.1
    with pytest.raises(InputError, match="no module or node 'nrom'") as caught:
        error(["nrom"])
    assert "norm" in caught.value.hint


def test_the_cpu_form_of_int8_is_refused_with_commands_that_work(variants, cli, tmp_path):
    repo = shutil.copytree(variants, tmp_path / "models")
    refused = cli("convert", "trt", "--from", "int8", "--dry-run", "--repo", repo)
    assert refused.code == 1
    assert "form for a CPU" in refused.err
    make, then = (shlex.split(line.partition(": ")[2]) for line in refused.err.splitlines()[-2:])
    assert cli(*make).code == 0
    done = cli(*then, "--dry-run")
    assert "1 INT8, 0 FP16 and 1 FP32" in done.out
    assert done.code == 0 or "TensorRT-RTX 1.7.1 or later" in done.err


@pytest.mark.parametrize(
    ("options", "flag"),
    [
        ({"precision": "fp32"}, "--precision fp32"),
        ({"keep_fp32": ("body",)}, "--keep-fp32"),
        ({"allow_fallback": True}, "--allow-fallback"),
    ],
)
def test_an_option_that_would_do_nothing_is_an_error(variants, options, flag):
    with pytest.raises(InputError) as caught:
        dry_run(variants, "int8", **options)
    assert f"Drop {flag}" in caught.value.hint


def test_a_graph_with_fp16_only_in_its_weights_is_not_called_fp16(tmp_path):
    text = "(float[n,4] x) => (float[n,3] y) { v = Cast<to = 1>(w) y = MatMul(x, v) }"
    proto = graphs.model(text, weights=graphs.WEIGHTS.astype("f2"))
    graphs.put(tmp_path, "own", proto, graphs.config())
    with pytest.raises(RefusedError, match="None of the network's 1"):
        dry_run(tmp_path)


def test_an_operator_that_the_parser_lacks_is_named_with_its_module(tmp_path, cli):
    text = '(float[n,k,3,3] x) => (float[n,k] y) { ["/volume/Det"] y = Det(x) }'
    by_hand(tmp_path, text, graphs.config("x:FP32:-1,3,3", "y:FP32:-1"))
    words = ("convert", "trt", "--from", "own", "--dry-run", "--repo", tmp_path)
    unbounded = cli(*words)
    assert unbounded.code == 2
    with (tmp_path / "own" / "config.pbtxt").open("a") as config:
        config.write("parameters" + unbounded.err.partition("parameters")[2])
    done = cli(*words)
    assert done.code == 1
    assert "TensorRT does not support onnx::Det in module 'volume'" in done.out
    assert "--allow-fallback" not in done.out


def test_a_config_whose_batch_has_no_limit_is_warned_of(tmp_path, caplog):
    by_hand(tmp_path, config=graphs.config("x:FP32:-1,4", "y:FP32:-1,3", batch=0))
    assert dry_run(tmp_path).inputs[0]["max"] == [1, 4]
    assert "one sample at a time" in caplog.text


def test_a_type_that_tensorrt_would_change_is_refused(tmp_path):
    text = "(double[n,4] x) => (double[n,4] y) { y = Neg(x) }"
    network = dry_run(by_hand(tmp_path, text, graphs.config("x:FP64:4", "y:FP64:4")))
    assert network.is_refused(EngineOptions())


def test_a_plan_is_checked_published_and_not_built_twice(tmp_path, stand_in):
    def publish(**more):
        return convert.trt("own", engine="embedded", repo=tmp_path, **more)

    by_hand(tmp_path, data="w.bin")
    artifact = publish()
    assert (artifact.config.platform, artifact.manifest.precision) == ("tensorrt_plan", "fp16")
    assert sorted(artifact.content) == ["manifest.json", "model.plan"]
    assert artifact.signature == artifact.repo.get("own").signature
    assert publish().version == 1
    (tmp_path / "own" / "1" / "w.bin").write_bytes((2 * graphs.WEIGHTS).tobytes())
    assert publish().version == 2
    stand_in.scale = 1.02
    with pytest.raises(RefusedError, match="not the same model"):
        publish(force=True)


def test_a_graph_that_only_a_gpu_runs_gets_a_dry_run_and_no_build(variants, tmp_path):
    repo = shutil.copytree(variants, tmp_path / "models")
    text = """(float[n,6] x) => (float[n,3] y) {
        a = Cast<to = 16>(x) v = Cast<to = 16>(w) b = MatMul(a, v) y = Cast<to = 1>(b) }"""
    file = graphs.save(graphs.model(text, weights=np.ones((6, 3), "f4")), tmp_path / "bf16.onnx")
    convert.add(file, name="bf16", repo=repo)
    assert dry_run(repo, "bf16").math_layers == {"bf16": 1, "fp16": 0, "fp32": 0}
    with pytest.raises(UnavailableError, match="checked against its parent"):
        convert.trt("bf16", engine="embedded", repo=repo)


def test_the_container_gets_the_graph_its_data_and_the_onnx_extra(tmp_path, monkeypatch):
    seen = {}

    def replay(folder, *, onnx):
        seen.update(onnx=onnx, job=Job.read(folder), files=set(tree(folder)))
        raise RefusedError("There is no Docker here.")

    monkeypatch.setattr(compile_in_container, "replay", replay)
    with pytest.raises(RefusedError, match="no Docker"):
        convert.trt("own", engine="compose", repo=by_hand(tmp_path, data="w.bin"))
    assert seen["onnx"]
    assert (seen["job"].options.format, seen["job"].precision) == ("plan", "fp16")
    assert {FP16_GRAPH, "repository/pt/1/model.onnx", "repository/pt/1/w.bin"} <= seen["files"]
