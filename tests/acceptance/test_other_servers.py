"""The real kserve and mlserver packages, which have none of Triton's extensions."""

import socket
import subprocess
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import own_environment
import pytest
import torch
from helpers import ROOT, failed, wait_until
from PIL import Image

from triton_parity import convert, serve, validate
from triton_parity.core import InputError, ParityError, Preprocessing
from triton_parity.serve.clients import request_errors
from triton_parity.serve.embedded.server import claim_port

pytestmark = pytest.mark.acceptance
CLASSES = ("ant", "bee", "cat", "dog", "eel")


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    torch.manual_seed(0)
    nn = torch.nn
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 32), nn.ReLU(), nn.Linear(32, 5)).eval()
    np.savez(folder / "weights.npz", **{k: v.numpy() for k, v in model.state_dict().items()})
    convert.trace(
        model,
        input_shape="3,8,8",
        max_batch_size=8,
        labels=CLASSES,
        preprocessing=Preprocessing((0.5, 0.4, 0.3), (0.2, 0.2, 0.2)),
        repo=folder / "models",
    )
    pixels = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)
    Image.fromarray(pixels).save(folder / "image.png")
    return SimpleNamespace(folder=folder, repo=folder / "models", image=folder / "image.png")


@pytest.fixture(scope="module", params=["kserve", "mlserver"])
def running(request, small):
    package, ports = request.param, {"http": claim_port(0), "grpc": claim_port(0)}
    python, log = own_environment.python_with(package), small.folder / f"{package}.log"
    program, weights = ROOT / "tests/programs/oip_server.py", small.folder / "weights.npz"
    command = [python, program, package, weights, *map(str, ports.values())]
    with log.open("w") as output:
        process = subprocess.Popen(
            command, cwd=small.folder, env=own_environment.variables(), stdout=output, stderr=output
        )

    def answers():
        assert process.poll() is None, log.read_text()
        with suppress(OSError, ParityError):
            for port in ports.values():
                socket.create_connection(("127.0.0.1", port)).close()
            with serve.connect("raises", f"127.0.0.1:{ports['http']}", repo=small.repo):
                return True

    try:
        wait_until(answers, 180)
        yield SimpleNamespace(package=package, ports=ports)
    finally:
        process.kill()
        process.wait()


@pytest.fixture(params=["http", "grpc"])
def url(request, running, monkeypatch):
    monkeypatch.setattr(request_errors, "RETRY_PAUSES", (0.01,))
    return f"{request.param}://127.0.0.1:{running.ports[request.param]}"


def verdict(small, url, name):
    with serve.connect(name, url, repo=small.repo) as served:
        assert served.identity.served_config is None
        location = validate.Location(small.repo, "local")
        return validate.compare("pt", [served], location=location).candidates[0]


def current(running, name):
    """mlserver has two versions of `sound`."""
    return f"{name}:v1.2-rc" if running.package == "mlserver" and name != "pt" else name


@pytest.mark.parametrize("name", ["pt", "sound", "small"])
def test_a_sound_model_passes(small, running, url, name):
    assert failed(verdict(small, url, current(running, name))) == set()


@pytest.mark.parametrize("name", ["bgr", "leaky", "nan", "raises"])
def test_a_faulty_model_fails(small, url, name):
    result = verdict(small, url, name)
    assert result.verdict == "fail"
    assert "contract" not in failed(result)
    assert ("answers" in failed(result)) == (name == "raises") or name == "nan"


def test_a_version_is_reached_or_refused(small, running, url):
    if running.package == "mlserver":
        result = verdict(small, url, "sound:2024-01-old")
        assert (result.version, result.verdict) == ("2024-01-old", "fail")
    with pytest.raises(InputError, match=r"no version 7|ignores the version"):
        verdict(small, url, "sound:7")


def test_a_missing_model_is_named_without_waiting(small, url, cli):
    done = cli("validate", "compare", "pt", "absent", "--url", url, "--repo", small.repo)
    assert done.code == 2
    assert "There is no model 'absent'" in done.err
    assert "Waiting" not in done.err


def test_the_commands(small, url, cli, tmp_path):
    where, golden = ("--url", url, "--repo", small.repo), tmp_path / "pt.golden"
    assert cli("validate", "record", "pt", "-o", golden, *where).code == 0
    assert cli("validate", "compare", golden, "pt", "--local", "--repo", small.repo).code == 0
    assert cli("validate", "compare", golden, "bgr", *where).code == 1

    served = cli("validate", "predict", "pt", small.image, *where)
    local = cli("validate", "predict", "pt", small.image, "--local", "--repo", small.repo)
    ranked = [sorted(CLASSES, key=done.out.index) for done in (served, local)]
    assert ranked[0] == ranked[1]

    done = cli("validate", "profile", "pt", "--window", 0.05, "--concurrency", 2, *where)
    assert done.code == 0
    assert "server times cannot be read" in done.err

    done = cli("validate", "lint", "--url", url)
    assert done.code == 3
    assert "no configs to lint" in done.err
