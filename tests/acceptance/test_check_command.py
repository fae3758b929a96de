"""`triton-parity check` over whole projects, on the real server."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from ci_project import OVERFLOWS_FP16, REPORTS, read_reports, table, write_source, write_weights
from helpers import ROOT, tree

from triton_parity.convert import ModelSpec, VariantSpec
from triton_parity.convert.ci import builds
from triton_parity.convert.tensorrt import compile as trt_compile
from triton_parity.convert.tensorrt import library
from triton_parity.core.repository.store import Repository
from triton_parity.serve import EmbeddedServer

pytestmark = pytest.mark.acceptance

NOISY = """
import torch

class Net(torch.nn.Module):
    def forward(self, x):
        return x + torch.rand_like(x)
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")


def test_five_models_from_one_file(real_server, shapes, cli, tmp_path, monkeypatch):
    for width, name in enumerate(("plain", "two_variants", "eager"), 2):
        write_source(name, width)
    write_source("faulty", gain=OVERFLOWS_FP16)
    shutil.copy(shapes.repo / "pt" / "1" / "model.pt", "shapes.pt")
    shutil.copy(shapes.data, "shapes.npz")
    Path("pyproject.toml").write_text(
        "[tool.triton-parity]\nmax-batch-size = 8\n"
        + table("plain")
        + table("faulty", "variants = ['fp16']")
        + table("two_variants", "variants = ['fp16', 'freeze']")
        + table("eager", "variants = ['fp16']", "eager = true", "arg = {offset = 1}")
        + "[tool.triton-parity.models.shapes]\nsource = 'shapes.pt'\ndata = 'shapes.npz'\n"
        + f"mean = {list(shapes.steps.mean)}\nstd = {list(shapes.steps.std)}\n"
        + f"labels = {list(shapes.classes)}\nmin_top1 = 0.8\nlimit = 200\nvariants = ['fp16']"
    )
    done = cli("check", *REPORTS)
    document, statuses = read_reports()
    assert (done.code, done.err.count("Started Triton")) == (1, 1)
    assert [each["verdict"] for each in document["models"]] == ["pass", "fail", *["pass"] * 3]
    assert document["converted"] == list(statuses)
    assert (len(statuses), statuses["eager"], statuses["shapes"]) == (10, "pass", "reference")

    # The second run is in a checkout elsewhere, from one of its subfolders.
    moved = Path(shutil.move(Path.cwd(), tmp_path / "other checkout"))
    monkeypatch.chdir(moved / "plain")
    before = tree(moved / "model_repository")
    assert cli("check", *REPORTS).code == 1
    document, again = read_reports()
    assert (document["converted"], again) == ([], statuses)
    assert tree(moved / "model_repository") == before

    (moved / "faulty" / "gain.txt").write_text("1")
    assert cli("check", "faulty", "plain", "--local", *REPORTS).code == 0
    assert read_reports()[0]["converted"] == ["faulty", "faulty.fp16"]
    monkeypatch.chdir(moved)
    assert cli("convert", "promote", "--to", "production").code == 0
    assert Repository("production").names() == sorted(statuses)


def test_a_running_server_is_judged_on_each_new_version(real_server, cli):
    write_source("net")
    Path("pyproject.toml").write_text(table("net", "variants = ['fp16']"))
    Path("model_repository").mkdir()
    with EmbeddedServer("model_repository") as server:
        for version in (1, 2):
            write_weights("net/weights.pt", seed=version)
            assert cli("check", "--url", server.url, "--wait", 300, *REPORTS).code == 0
            report = read_reports()[0]["models"][0]["outcomes"][1]["report"]
            (candidate,) = report["candidates"]
            assert (candidate["version"], candidate["location"]) == (str(version), server.url)
    assert cli("check", "--url", server.url, *REPORTS).code == 3
    assert read_reports()[1] == {"net": "error", "net.fp16": "error"}


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_what_is_refused_or_needs_a_gpu_hides_nothing(real_server, cli):
    write_source("net")
    write_source("on_gpu")
    Path("noisy.py").write_text(NOISY)
    Path("pyproject.toml").write_text(
        "[tool.triton-parity.models.noisy]\nsource = 'noisy.py:Net'\ninput-shape = 4\n"
        + table("on_gpu", "device = 'gpu'")
        + table("net", "variants = ['trt', {kind='fp16', name='gpu', device='gpu'}, 'fp16']")
    )
    assert cli("check", *REPORTS).code == 1
    document, statuses = read_reports()
    assert statuses == {
        "noisy": "refused",
        "on_gpu": "error",
        "net": "reference",
        "net.trt": "error",
        "net.gpu": "error",
        "net.fp16": "pass",
    }
    trt, gpu = (each["problem"] for each in document["models"][2]["outcomes"][1:3])
    assert (trt["step"], gpu["step"]) == ("convert", "load")
    assert "needs an NVIDIA GPU" in trt["message"]
    assert "staging" not in trt["hint"]


def test_fewer_samples_do_not_end_a_failure(cli):
    write_source("net", gain=100)
    inputs = np.random.default_rng(0).normal(size=(64, 4)).astype("f4")
    inputs[-1] *= 10_000  # Only the last sample overflows.
    np.save("inputs.npy", inputs)
    lines = ("variants = ['fp16']", "data = 'inputs.npy'")
    for limit, status in ((64, "fail"), (32, "refused")):
        Path("pyproject.toml").write_text(table("net", *lines, f"limit = {limit}"))
        assert cli("check", "--local", *REPORTS).code == 1
        assert read_reports()[1] == {"net": "reference", "net.fp16": status}


@pytest.mark.skipif(library.flavour() is None, reason="needs the trt-check extra")
def test_an_engine_is_compiled_once(monkeypatch):
    stand_in = [sys.executable, str(ROOT / "tests" / "programs" / "trt_stand_in.py")]
    monkeypatch.setattr(trt_compile, "WORKER", stand_in)
    write_source("net")
    variant = VariantSpec("trt", keep_fp32=["last"])
    model = ModelSpec("net", "net/model.py:Net", [variant], input_shape="4", max_batch_size=4)
    parent = builds.update_model(model, Repository("models")).artifact
    first, second = (
        builds.update_variant(model, "net.trt", variant, parent, "embedded") for _ in range(2)
    )
    assert (first.reason, second.reason) == ("no earlier build", None)
    assert (second.artifact.version, second.artifact.manifest.keep_fp32) == (1, ("last",))
