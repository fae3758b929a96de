"""What the embedded server loads, from where, and what it says of a model that does not load."""

import os
import shutil
import site
import socket
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchvision
from helpers import config, constant_model, put

from triton_parity.core import UnavailableError, files
from triton_parity.serve import EmbeddedServer, connect, watch
from triton_parity.serve.embedded import install, instance_device, listening_ports
from triton_parity.serve.embedded import server as embedded

UNUSUAL_NAME = "josé's (模型) $x"
ADDS_A_FILE = """
import os
import triton_python_backend_utils as pb_utils
from increments import STEP

class TritonPythonModel:
    def initialize(self, args):
        with open(os.path.join(args["model_repository"], "größe.txt")) as file:
            self.offset = float(file.read()) + STEP

    def execute(self, requests):
        values = [each.inputs()[0].as_numpy() + self.offset for each in requests]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", each)]) for each in values]
"""


class Suppression(torch.nn.Module):
    def forward(self, boxes: torch.Tensor, scores: torch.Tensor):
        return torchvision.ops.nms(boxes, scores, 0.5)


def test_torchvisions_operators_are_served_from_an_unusual_path(real_server, tmp_path):
    repo = tmp_path / UNUSUAL_NAME / "repo"
    put(repo, "nms", Suppression(), config("boxes:FP32:3,4 scores:FP32:3", "kept:INT64:-1"))
    boxes = np.array([[[0, 0, 9, 9], [0, 0, 9, 8], [20, 20, 29, 29]]], "f4")
    with EmbeddedServer(repo) as server, connect("nms", server.url, repo=repo) as model:
        answer = model.run({"boxes": boxes, "scores": np.array([[0.2, 0.9, 0.5]], "f4")})
    assert answer["kept"].tolist() == [[1, 2]]


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="Python models need numpy 1")
def test_python_its_packages_the_cache_and_tmpdir_may_be_under_such_a_path_too(
    real_server, tmp_path, monkeypatch
):
    home, packages = tmp_path / UNUSUAL_NAME, install.ensure_installed().packages
    shutil.copytree(packages, home / "cache" / packages.name, copy_function=link_unless_small)
    for folder in ("packages", "tmp", "bin"):
        (home / folder).mkdir()
    (home / "lib").symlink_to(Path(sys.base_prefix, "lib"))
    monkeypatch.setattr(sys, "_base_executable", shutil.copy(sys.executable, home / "bin"))
    (home / "packages" / "increments.py").write_text("STEP = 1")
    sites = [str(home / "packages"), *site.getsitepackages()]
    monkeypatch.setattr(site, "getsitepackages", lambda: sites)
    monkeypatch.setattr(tempfile, "tempdir", str(home / "tmp"))
    monkeypatch.setenv("TRITON_PARITY_CACHE", str(home / "cache"))
    text = config().replace('platform: "pytorch_libtorch"', 'backend: "python"')
    folder = put(home / "repo", "adds", constant_model(0), text)
    (folder / "1" / "model.py").write_text(ADDS_A_FILE, encoding="utf-8")
    (folder / "größe.txt").write_text("10")
    with (
        EmbeddedServer(home / "repo") as server,
        connect("adds", server.url, repo=home / "repo") as model,
    ):
        assert model.run({"x": np.array([[1, 2, 3, 4]], "f4")})["y"].tolist() == [[12, 13, 14, 15]]


def link_unless_small(source, target):
    if Path(source).stat().st_size > 1 << 20:
        Path(target).symlink_to(source)
    else:
        shutil.copy2(source, target)


def ensemble(step):
    maps = 'input_map { key: "x" value: "x" } output_map { key: "y" value: "y" }'
    extra = f'ensemble_scheduling {{ step {{ model_name: "{step}" model_version: -1 {maps} }} }}'
    return config(extra=extra).replace("pytorch_libtorch", "ensemble")


FAULTS = {
    "typo": (config(extra="max_bach_size: 2"), '5:14: Message type "inference.ModelConfig" has no'),
    "unclosed": (config(extra="instance_group {"), "5:17: Expected identifier"),
    "renamed": (config(extra='name: "größe"'), "for model 'größe', directory name must equal"),
    "pinned": (
        config(extra="version_policy { specific { versions: [3] } }"),
        "version 3 is specified for model 'pinned', but the version directory is not present",
    ),
    "plan": (
        config().replace("pytorch_libtorch", "tensorrt_plan"),
        "unable to find backend library for backend 'tensorrt'",
    ),
    "chain": (ensemble("typo"), "contains models that are not available or ambiguous: typo"),
}


def test_tritons_reason_is_shown_for_each_model_that_did_not_load(real_server, tmp_path, cli):
    repo = tmp_path / UNUSUAL_NAME
    for name, (text, _) in FAULTS.items():
        put(repo, name, constant_model(1), text)
    with EmbeddedServer(repo) as server, closing(watch.changes(server, repo)) as changes:
        shown = {state.name: state.reason for state in next(changes)}
        # Another fault in the same model is shown, and nothing else is repeated.
        files.write_text(repo / "unclosed" / "config.pbtxt", config(extra="max_batsh_size: 2"))
        (changed,) = next(changes)
        assert "max_batsh_size" in changed.reason
    for name, (_, reason) in FAULTS.items():
        assert reason in shown[name]
    # The others are refused before a server starts. `typo` is loaded as a step of `chain`.
    done = cli("validate", "compare", "renamed", "plan", "chain", "--start-server", "--repo", repo)
    assert done.code == 3
    for name in ("renamed", "plan", "chain", "typo"):
        (line,) = (each for each in done.err.splitlines() if f"could not load '{name}'" in each)
        assert FAULTS[name][1] in line
    assert f"{repo}/typo/config.pbtxt" in done.err


def test_every_port_listens_once_the_server_has_started(real_server, tmp_path):
    metrics = embedded.claim_port(0)
    with EmbeddedServer(tmp_path, grpc_port=0, metrics_port=metrics, models=[]) as server:
        others = [int(url.rpartition(":")[2]) for url in (server.url, server.grpc_url)]
        for port in (metrics, *others):
            socket.create_connection((embedded.HOST, port)).close()


@pytest.mark.parametrize("service", ["http_port", "grpc_port", "metrics_port"])
def test_a_port_that_is_taken_during_the_start_is_an_error(
    real_server, tmp_path, monkeypatch, service
):
    """Triton logs that it has started before it tries to bind the port."""
    with socket.create_server((embedded.HOST, 0)) as other:
        taken, claim = other.getsockname()[1], embedded.claim_port
        monkeypatch.setattr(embedded, "claim_port", lambda port: port or claim(0))
        with (
            pytest.raises(UnavailableError, match=f"{taken}' already in use") as raised,
            EmbeddedServer(tmp_path, models=[], **{service: taken}),
        ):
            pass
    assert "--http-port" in raised.value.hint


def test_only_the_listening_ports_of_the_process_count():
    with socket.create_server((embedded.HOST, 0)) as ours, socket.socket() as idle:
        idle.bind((embedded.HOST, 0))
        ports = listening_ports.ports_of(os.getpid())
        assert ours.getsockname()[1] in ports
        assert idle.getsockname()[1] not in ports
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
            assert listening_ports.ports_of(other.pid) == set()


@pytest.mark.parametrize(
    ("cuda", "cause"), [("13.0", "driver 580"), ("12.8", "driver 525"), (None, "without CUDA")]
)
def test_a_gpu_that_torch_cannot_use_fails_the_load(monkeypatch, cuda, cause):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    with pytest.raises(UnavailableError, match=cause) as raised:
        instance_device.select("GPU", 0)
    assert "--cpu" in raised.value.hint
    assert instance_device.select("CPU", 0) == "cpu"


def test_an_instances_gpu_is_the_current_one_before_its_model_loads(monkeypatch, tmp_path):
    """The backend outside Triton, with torch's calls to CUDA recorded."""
    events = []
    stub = SimpleNamespace(get_model_dir=lambda: tmp_path, TritonModelException=RuntimeError)
    monkeypatch.setitem(sys.modules, "triton_python_backend_utils", stub)
    monkeypatch.delitem(sys.modules, "triton_parity.serve.embedded.backend", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "set_device", events.append)

    def load(_path, device):
        events.append(device)
        raise UnavailableError("loaded")

    monkeypatch.setattr("triton_parity.runtime.jit.script_io.load", load)
    from triton_parity.serve.embedded.backend import TritonPythonModel

    instance = {"model_instance_kind": "GPU", "model_instance_device_id": "2"}
    with pytest.raises(RuntimeError, match="loaded"):
        TritonPythonModel().initialize({"model_config": "{}", **instance})
    assert events == [2, "cuda:2"]
