"""Generated Python-backend models: wrapped artifacts, functions, ensembles and handlers."""

import io
import json
import os
import runpy
import shutil
import subprocess
import sys
from types import ModuleType

import networks
import numpy as np
import pytest
import torch
import torchvision
from helpers import config, constant_model, put
from PIL import Image

from triton_parity import convert, deploy, validate
from triton_parity.core import InputError, Preprocessing, UnavailableError
from triton_parity.core.datasets import images
from triton_parity.core.datasets.batches import DataSpec
from triton_parity.core.datasets.readers import open_data
from triton_parity.deploy.python_backend import python_models
from triton_parity.serve import EmbeddedServer, Endpoint, connect
from triton_parity.validate import DataOptions, Location

FUNCTIONS = """
from helper import LIMIT

def add_sub(INPUT0, INPUT1):
    if INPUT0.max() > LIMIT:
        raise ValueError("too large")
    return INPUT0 + INPUT1, INPUT0 - INPUT1
"""
CODE_LIKE_TEXT = 'x"""\'\\ {{ 7 * 7 }}'


def test_functions_load_with_no_config_and_a_config_may_only_lower_the_limit(
    real_server, tmp_path, cli
):
    (tmp_path / "f.py").write_text(FUNCTIONS)
    (tmp_path / "helper.py").write_text("LIMIT = 100")
    repo = tmp_path / "models"
    for name, limit in (("nobatch", 0), ("batch", 4), ("lower", 4), ("higher", 4)):
        inputs = ("--input", "INPUT0=4", "--input", "INPUT1=4")
        options = ("--name", name, "--max-batch-size", limit, "--repo", repo)
        done = cli("deploy", "python", f"{tmp_path}/f.py:add_sub", *inputs, *options)
        assert done.code == 0, done.err
    assert not list(repo.glob("*/config.pbtxt"))
    (tmp_path / "helper.py").unlink()
    for name, limit in (("lower", 2), ("higher", 8)):
        (repo / name / "config.pbtxt").write_text(f"max_batch_size: {limit}")
    with EmbeddedServer(repo) as server:
        for name, limit in (("nobatch", 0), ("batch", 4), ("lower", 2)):
            a, b = np.random.default_rng(0).random((2, max(limit, 1), 4), "f4")
            with connect(name, server.url, repo=repo) as model:
                assert model.config.max_batch_size == limit
                with pytest.raises(UnavailableError, match="too large"):
                    model.run({"INPUT0": a + 1000, "INPUT1": b})
                np.testing.assert_equal(
                    model.run({"INPUT0": a, "INPUT1": b}), {"OUTPUT0": a + b, "OUTPUT1": a - b}
                )
        with (
            pytest.raises(UnavailableError, match="takes 4 at most"),
            connect("higher", server.url, repo=repo),
        ):
            pass


def test_artifacts_and_ensembles(real_server, repo, shapes, cli, tmp_path):
    convert.trace(networks.Structured(), input_shape="6", name="many", repo=repo)
    for name in ("pt", "many"):
        deploy.python_model(name, repo=repo)
    convert.trace(
        shapes.model,
        name="one",
        labels=[f"{CODE_LIKE_TEXT} {c}" for c in shapes.classes],
        repo=repo,
    )
    deploy.ensemble(repo=repo)
    assert deploy.ensemble(top=3, repo=repo).version == 2
    deploy.ensemble("one", name="single", repo=repo)
    with pytest.raises(InputError, match="another kind"):
        deploy.python_model("pt", name="fp16", repo=repo)
    assert validate.lint(repo, run=False) == []
    Image.fromarray(shapes.images[0]).save(tmp_path / "a.png")
    true_label = shapes.classes[shapes.labels[0]]
    with EmbeddedServer(
        repo, models=["pt", "many", "pt_python", "many_python", "classify", "single"]
    ) as server:
        location = Location(repo, server=Endpoint(server.url))
        assert validate.compare(
            "pt", "pt_python", data=shapes.data, data_options=DataOptions(50), location=location
        ).passed
        assert validate.compare(
            "many", "many_python", data_options=DataOptions(50), location=location
        ).passed
        direct, whole, single = (
            validate.predict(n, tmp_path / "a.png", location=location).guesses
            for n in ("pt", "classify", "single")
        )
        assert [(g.label, g.probability) for g in whole] == [
            (g.label, pytest.approx(g.probability, abs=1e-5)) for g in direct[:3]
        ]
        assert (whole[0].label, single[0].label) == (true_label, f"{CODE_LIKE_TEXT} {true_label}")
        assert validate.compare(
            "classify", "classify", data=tmp_path / "a.png", location=location
        ).passed
        with (
            connect("classify", server.url, repo=repo) as model,
            pytest.raises(UnavailableError, match="identify image"),
        ):
            model.run({"image": np.array([[b"not an image"]], object)})


def test_the_generated_preprocessing_is_the_manifests(real_server, tmp_path):
    model = torch.nn.Sequential(
        torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.LazyLinear(2)
    )
    cases = {
        "cropped": (
            "3,20,20",
            Preprocessing((0.1, 0.2, 0.3), (0.5, 0.4, 0.3), (23,), None, "bicubic"),
            False,
        ),
        "grey": ("1,12,20", Preprocessing((0.5,), (0.5,)), False),
        "pixels": ("3,20,20", Preprocessing((0.5,), (0.5,), (30, 24)), True),
    }
    artifacts = {}
    for name, (shape, steps, embed) in cases.items():
        artifacts[name] = convert.trace(
            model,
            input_shape=shape,
            name=name,
            labels=["a", "b"],
            preprocessing=steps,
            embed_preprocessing=embed,
            repo=tmp_path,
        )
        deploy.ensemble(name, name=f"{name}_e", repo=tmp_path)
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (41, 67, 4), np.uint8))
    image.save(buffer := io.BytesIO(), "PNG")
    with EmbeddedServer(tmp_path, models=[f"{name}_e_preprocess" for name in cases]) as server:
        for name, artifact in artifacts.items():
            expected = next(
                open_data([image], DataSpec(artifact.signature, cases[name][1])).read()
            ).inputs["input__0"]
            with connect(f"{name}_e_preprocess", server.url, repo=tmp_path) as step:
                actual = step.run({"image": np.array([buffer.getvalue()], object)})["pixels"]
            np.testing.assert_array_equal(actual.ravel(), expected.ravel(), strict=True)


@pytest.fixture
def load_generated(monkeypatch):
    """Return a function that runs a generated model.py outside Triton, and returns its globals."""
    monkeypatch.setitem(sys.modules, "triton_python_backend_utils", ModuleType("utils"))
    return lambda folder: runpy.run_path(folder / "model.py")


def test_the_generated_preprocessing_decodes_every_mode_as_the_data_reader_does(
    repo, load_generated
):
    deploy.ensemble("pt", repo=repo)
    decode = load_generated(repo / "classify_preprocess" / "1")["decode"]

    def tiff(image):
        buffer = io.BytesIO()
        image.save(buffer, "TIFF")
        return buffer.getvalue()

    ramp = np.linspace(0, 1, 64).reshape(8, 8)
    scales = [("u2", 65535), ("i4", 255), ("i4", 65535), ("f4", 1), ("f4", 300), ("u1", 255)]
    cases = [Image.fromarray((ramp * scale).astype(dtype)) for dtype, scale in scales]
    cases += [cases[-1].convert(mode) for mode in ("1", "P", "LA", "RGBA", "CMYK")]
    for image in cases:
        expected = images.read_image(io.BytesIO(tiff(image)))
        np.testing.assert_array_equal(decode(tiff(image)), expected, err_msg=image.mode)
    with pytest.raises(ValueError, match="NaN"):
        decode(tiff(Image.fromarray(np.full((2, 2), np.nan, "f4"))))


def test_a_plan_cannot_be_wrapped(tmp_path, cli):
    text = config().replace("pytorch_libtorch", "tensorrt_plan")
    folder = put(tmp_path, "plan", constant_model(1), text)
    (folder / "1" / "model.plan").write_bytes(b"ftrt" + bytes(20) + bytes([10, 16, 0, 0]))
    done = cli("deploy", "python", "plan", "--repo", tmp_path)
    assert done.code == 2
    assert "handles only TorchScript and ONNX, so it cannot wrap plan:1" in done.err
    assert "TensorRT" in done.err


def test_torch_tensorrt_is_imported_for_a_user_with_no_account(
    repo, tmp_path, monkeypatch, load_generated
):
    """A stand-in looks the user up on import, as the library does."""
    pwd = pytest.importorskip("pwd")
    monkeypatch.setattr(python_models.tensorrt_engine, "engines_in", lambda _: ["an engine"])
    model = load_generated(deploy.python_model("pt", repo=repo).folder)["TritonPythonModel"]()
    (tmp_path / "torch_tensorrt.py").write_text(
        "import os, pwd\nUSER = pwd.getpwuid(os.getuid())[0]"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "torch_tensorrt", None)  # So that the import is undone.
    del sys.modules["torch_tensorrt"]
    no_accounts = {}.__getitem__
    monkeypatch.setattr(pwd, "getpwuid", no_accounts)
    model.initialize({"model_instance_kind": "CPU"})
    user = sys.modules["torch_tensorrt"].USER
    assert user == f"uid{os.getuid()}"
    assert pwd.getpwuid is no_accounts


MMS = """
import json, os
from mms.service import PredictionException

state = {}

def handle(data, context):
    if data is None:
        folder = context.system_properties["model_dir"]
        state["word"] = open(os.path.join(folder, "word.txt")).read()
        return None
    body = data[0]["body"]
    if body == b"teapot":
        raise PredictionException("short and stout", 418)
    context.set_response_content_type(0, "application/json")
    kind = context.get_request_header(0, "Content-Type")
    return [{"said": state["word"] + body.decode(), "as": kind}]
"""
CLASSY = """
class Service:
    def initialize(self, context):
        self.factor = 2
    def handle(self, data, context):
        return [str(data[0]["body"]["n"] * self.factor)]
"""
TOOLKIT = """
import os
from model import scale

def model_fn(model_dir, context):
    return float(open(os.path.join(model_dir, "factor")).read())

def predict_fn(data, model):
    return scale(data, model)
"""


def test_handlers_answer_unchanged(real_server, tmp_path, cli):
    files = {
        "mms/model_handler.py": MMS,
        "mms/word.txt": "hello ",
        "classy/service.py": CLASSY,
        "toolkit/code/inference.py": TOOLKIT,
        "toolkit/code/model.py": "def scale(data, factor): return data * factor",
        "toolkit/factor": "3",
        "body": "[1, 2]",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    repo = tmp_path / "models"
    deploy.handler(tmp_path / "mms/model_handler.py", name="mms", repo=repo)
    deploy.handler(tmp_path / "classy/service.py", name="classy", decode=True, repo=repo)
    script = tmp_path / "toolkit/code/inference.py"
    done = cli("deploy", "handler", script, "--name", "toolkit", "--repo", repo)
    assert done.code == 0, done.err
    with pytest.raises(InputError, match="no entry point"):
        deploy.handler(tmp_path / "toolkit/code/model.py", repo=repo)
    with EmbeddedServer(repo) as server:

        def call(name, body, content_type, **more):
            return deploy.call_handler(
                name,
                body,
                content_type=content_type,
                location=Location(repo, server=Endpoint(server.url)),
                **more,
            )

        reply = call("mms", "wörld\0".encode(), "text/plain")
        assert (reply.status, reply.content_type) == (200, "application/json")
        assert json.loads(reply.body) == {"said": "hello wörld\0", "as": "text/plain"}
        statuses = [call("mms", body, "x/y").status for body in (b"teapot", b"\xff", b"")]
        assert statuses == [418, 503, 200]
        assert call("classy", b'{"n": 21}', "application/json").body == b"42"
        assert call("toolkit", b"1,2", "text/csv", accept="text/csv").body == b"3.0\n6.0\n"
        words = (
            "deploy",
            "call",
            "toolkit",
            tmp_path / "body",
            "--url",
            server.url,
            "--repo",
            repo,
        )
        assert cli(*words, "--content-type", "application/json").out == "[3.0, 6.0]"
        assert cli(*words).code == 1


def test_an_environment_for_another_python_is_caught_before_a_load(real_server, tmp_path, cli):
    for name in ("env/bin/activate", "env/lib/python3.8/site-packages/x.py", "h/handler.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(CLASSY)
    packed, repo = (
        shutil.make_archive(tmp_path / "packed", "gztar", tmp_path / "env"),
        tmp_path / "models",
    )
    words = (
        "deploy",
        "handler",
        tmp_path / "h/handler.py",
        "--environment",
        packed,
        "--repo",
        repo,
    )
    assert "has Python 3.8, and the server's stub needs 3.12" in cli(*words).err
    assert cli(*words, "--python", "3.8").code == 0
    assert (
        "$$TRITON_MODEL_DIRECTORY/1/environment.tar.gz"
        in (repo / "handler" / "config.pbtxt").read_text()
    )
    assert (
        "would hang"
        in cli(
            "deploy", "call", "handler", tmp_path / "h/handler.py", "--start-server", "--repo", repo
        ).err
    )
    assert (
        "execution-env"
        in cli("deploy", "package", "handler", "-o", tmp_path / "m.tar.gz", "--repo", repo).err
    )


class Pools(torch.nn.Module):
    def forward(self, x):
        return torchvision.ops.roi_align(x, torch.tensor([[0.0, 0, 0, 3, 3]]), 2).flatten(1)


@pytest.mark.acceptance
def test_a_file_with_torchvisions_operators_loads_in_a_new_process(real_server, tmp_path):
    convert.trace(Pools(), input_shape="2,4,4", repo=tmp_path)
    deploy.python_model("pt", repo=tmp_path)
    x = torch.rand(1, 2, 4, 4)
    with (
        EmbeddedServer(tmp_path, models=["pt_python"]) as server,
        connect("pt_python", server.url, repo=tmp_path) as model,
    ):
        (actual,) = model.run({"input__0": x.numpy()}).values()
    np.testing.assert_allclose(actual, Pools()(x), atol=1e-6)
    code = (
        "import sys, numpy; from triton_parity.deploy import *\n"
        "runner = PyTritonAdapter(Package.load(repo=sys.argv[1])).runner; runner.activate()\n"
        "print(runner.infer({'input__0': numpy.ones((2, 4, 4), 'f4')})['output__0'].sum())"
    )
    assert float(subprocess.check_output([sys.executable, "-c", code, tmp_path])) == 8


@pytest.mark.parametrize(
    ("cpu_only", "calls"), [(False, ["select cuda:1", "load cuda:1"]), (True, ["load cpu"])]
)
def test_an_instance_selects_its_gpu_before_it_loads(
    repo, monkeypatch, load_generated, cpu_only, calls
):
    path = repo / "pt" / "1" / "manifest.json"
    manifest = json.loads(path.read_text())
    manifest["options"]["cpu_only"] = cpu_only
    path.write_text(json.dumps(manifest))
    generated = deploy.python_model("pt", repo=repo).folder
    events = []
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: events.append(f"select {device}"))
    monkeypatch.setattr(
        torch.jit, "load", lambda _, map_location: events.append(f"load {map_location}")
    )
    model = load_generated(generated)["TritonPythonModel"]()
    model.initialize({"model_instance_kind": "GPU", "model_instance_device_id": "1"})
    assert events == calls
