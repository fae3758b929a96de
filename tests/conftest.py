import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

# Before the package is imported. The server's download is kept between runs.
os.environ.setdefault("TRITON_PARITY_CACHE", str(Path(sys.prefix, "test-cache")))
# Thread pools that outnumber the cores spin on each other, and take several times as long.
if workers := int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0)):
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, os.cpu_count() // workers)))
for variable in (
    "TRITON_URL",
    "TRITON_PARITY_REPO",
    "NGC_TAG",
    "COMPOSE_PROJECT_NAME",
    "FORCE_COLOR",
):
    os.environ.pop(variable, None)

from helpers import SHARED

from triton_parity import convert
from triton_parity.cli import demo_model, main
from triton_parity.convert import publishing
from triton_parity.convert.capture import pipeline
from triton_parity.core import Preprocessing
from triton_parity.serve import EmbeddedServer
from triton_parity.serve.embedded import install

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")
PUBLISH_WITH_EXPORT = pipeline._publish_with_export


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu", action="store_true", help="Fail the GPU tests, not skip them."
    )
    parser.addoption(
        "--ngc-images",
        metavar="TAG",
        help="Run the compose tests on this machine's Docker, with NVIDIA's images of this tag.",
    )


def pytest_configure(config):
    """No test reaches this machine's own Docker engine unless it is asked to."""
    if not config.getoption("--ngc-images"):
        os.environ["DOCKER_HOST"] = f"unix://{Path(sys.prefix, 'no-docker.sock')}"
        os.environ.pop("DOCKER_CONTEXT", None)


def publish_without_export(target, file, manifest, _model, _expected, processor):
    return publishing.publish(target, file, manifest, processor=processor)


def pytest_runtest_setup(item):
    import torch

    from triton_parity.convert.tensorrt import library

    # An export takes longer than the trace of a small model, so most tests go without.
    exports = "exports" in item.fixturenames or item.get_closest_marker("acceptance")
    pipeline._publish_with_export = PUBLISH_WITH_EXPORT if exports else publish_without_export

    lacks = None
    if item.get_closest_marker("tensorrt") and library.flavour() != "regular":
        lacks = "Torch-TensorRT"
    if any(map(item.get_closest_marker, ("cuda", "tensorrt"))) and not torch.cuda.is_available():
        lacks = "a CUDA device"
    if lacks:
        (pytest.fail if item.config.getoption("--require-gpu") else pytest.skip)(f"needs {lacks}")
    if "real_server" in item.fixturenames and (reason := install.unsupported_reason()):
        pytest.skip(f"NVIDIA's server cannot run here: {reason}")


@pytest.fixture
def exports():
    """Marks a test in which `convert.trace` also exports, as it does for a user."""


@pytest.fixture(scope="session")
def real_server():
    """Marks a test as one that starts NVIDIA's binary."""
    install.ensure_installed()


@pytest.fixture(scope="session")
def shared():
    if not (SHARED / "cifar10").is_dir():
        pytest.skip(f"needs the reference material in {SHARED}")
    sys.dont_write_bytecode = True
    return SHARED


@pytest.fixture
def cli(capfd):
    def run(*words):
        capfd.readouterr()
        code = main.run([str(word) for word in words])
        out, err = capfd.readouterr()
        assert "Traceback" not in err or "--debug" in words or "replay" in err + str(words)
        return SimpleNamespace(code=code, out=out, err=err)

    return run


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """A trained classifier as `pt` (batched) and `one` (not), `fp16`, and 1,000 images."""
    folder = tmp_path_factory.mktemp("shapes")
    model, (images, labels) = demo_model.train(), demo_model.draw(1000, seed=1)
    np.savez(folder / "shapes.npz", images=images, labels=labels)
    steps, repo = Preprocessing(demo_model.MEAN, demo_model.STD), folder / "models"
    for name, limit in (("pt", 16), ("one", 0)):
        convert.trace(
            model,
            name=name,
            max_batch_size=limit,
            labels=demo_model.CLASSES,
            preprocessing=steps,
            export=False,
            repo=repo,
        )
    convert.fp16(repo=repo)
    return SimpleNamespace(
        model=model,
        repo=repo,
        data=folder / "shapes.npz",
        images=images,
        labels=labels,
        steps=steps,
        classes=demo_model.CLASSES,
    )


@pytest.fixture
def repo(shapes, tmp_path):
    """A private copy of that repository, with no results noted in it."""
    ignore = shutil.ignore_patterns("*results.json")
    return Path(shutil.copytree(shapes.repo, tmp_path / "models", ignore=ignore))


@pytest.fixture(scope="session")
def server(real_server, shapes):
    with EmbeddedServer(shapes.repo, grpc_port=0) as running:
        yield running
