"""The embedded server's cache: damaged files are repaired, and intact ones are kept."""

import os
import runpy
import shutil
import subprocess
import sys
from types import ModuleType

import numpy as np
import pytest
from helpers import ROOT, config, constant_model, program, put

from triton_parity.core import UnavailableError
from triton_parity.serve import EmbeddedServer, connect
from triton_parity.serve.embedded import install

BINARY = "pytriton/tritonserver/bin/tritonserver"
RECORD = "nvidia_pytriton-0.7.0.dist-info/RECORD"
MODULE = "pytriton/__init__.py"
SITE = f"lib/python{install.PYTHON}/site-packages"


@pytest.fixture
def downloads(real_server, tmp_path, monkeypatch):
    """Give the test its own cache, and list the downloads. Each links to the real cache's files."""
    intact, folders = install.ensure_installed().packages, []

    def download(folder):
        folders.append(folder)
        ignore = shutil.ignore_patterns("complete")
        shutil.copytree(intact, folder, copy_function=os.symlink, ignore=ignore)

    monkeypatch.setenv("TRITON_PARITY_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(install, "_download", download)
    return folders


def rewrite(path, change):
    """Replace a file rather than edit it, because it may be a link into the real cache."""
    content = change(path.read_bytes())
    path.unlink()
    path.write_bytes(content)


READ_ERRORS = {
    "missing": lambda path: path.unlink(),
    "cut": lambda path: rewrite(path, lambda raw: raw[: len(raw) // 4]),
    "zeroed": lambda path: rewrite(path, lambda raw: bytes(len(raw))),
}


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        (BINARY, "cut"),
        (RECORD, "cut"),
        (RECORD, "missing"),
        (MODULE, "missing"),
        (MODULE, "zeroed"),
    ],
)
def test_a_damaged_server_is_installed_again(downloads, file, damage, caplog):
    packages = install.ensure_installed().packages
    intact = (packages / file).read_bytes()
    # Files' dates are too coarse to tell two writes in one millisecond apart.
    checked_at = (packages / "complete").stat().st_mtime - 1
    os.utime(packages / "complete", (checked_at, checked_at))
    READ_ERRORS[damage](packages / file)
    install.ensure_installed()
    assert (packages / file).read_bytes() == intact
    assert "is damaged" in caplog.text
    install.ensure_installed()
    assert len(downloads) == 2


@pytest.mark.parametrize("damage", READ_ERRORS)
def test_a_damaged_environment_is_repaired_with_no_download(downloads, damage):
    environment = install.ensure_installed().environment
    for file in (
        "backends/python/triton_python_backend_stub",
        "backends/python/libtriton_python.so",
        "backends/pytorch/model.py",
        f"{SITE}/user.pth",
        "bin/python3",
        "pyvenv.cfg",
    ):
        path = environment / file
        intact, mode = path.read_bytes(), path.stat().st_mode
        READ_ERRORS[damage](path)
        install.ensure_installed()
        assert path.read_bytes() == intact, file
        assert path.stat().st_mode == mode, file
    assert len(downloads) == 1


def test_a_binary_that_lost_its_run_bit_gets_it_back(downloads):
    binary = install.ensure_installed().packages / BINARY
    rewrite(binary, bytes)
    assert not os.access(binary, os.X_OK)
    install.ensure_installed()
    assert os.access(binary, os.X_OK)
    assert len(downloads) == 1


# backends/pytorch/model.py, as release 0.1.0 wrote it into users' caches.
RELEASED_BACKEND = "from triton_parity.serve.backend import TritonPythonModel\n"


def test_the_backend_file_of_the_first_release_still_imports(tmp_path, monkeypatch):
    (tmp_path / "model.py").write_text(RELEASED_BACKEND)
    monkeypatch.setitem(sys.modules, "triton_python_backend_utils", ModuleType("utils"))
    for name in ("triton_parity.serve.backend", "triton_parity.serve.embedded.backend"):
        monkeypatch.setitem(sys.modules, name, None)  # So that the import is undone afterwards.
        del sys.modules[name]
    imported = runpy.run_path(tmp_path / "model.py")["TritonPythonModel"]
    assert imported is sys.modules["triton_parity.serve.embedded.backend"].TritonPythonModel


def test_new_caches_get_the_backend_file_of_the_first_release(downloads):
    environment = install.ensure_installed().environment
    assert (environment / "backends/pytorch/model.py").read_text() == RELEASED_BACKEND


def assert_serves(repo):
    put(repo, "pt", constant_model(1), config())
    with EmbeddedServer(repo, models=["pt"]) as server, connect("pt", server.url, repo=repo) as pt:
        assert pt.run({"x": np.array([[1, 2, 3, 4]], "f4")})["y"].tolist() == [[2, 3, 4, 5]]


@pytest.mark.acceptance
def test_a_cache_of_the_first_release_serves_offline_and_is_repaired_online(
    real_server, tmp_path, monkeypatch
):
    monkeypatch.setenv("TRITON_PARITY_CACHE", str(tmp_path / "cache"))
    command = [program("git"), "show", "f59f58f:serve/install.py"]
    source = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    if not source:
        pytest.skip("needs the project's history")
    subprocess.run([sys.executable, "-c", f"{source}\nensure_installed()"], check=True)
    with monkeypatch.context() as offline:
        offline.setenv("PIP_NO_INDEX", "1")
        assert_serves(tmp_path / "before")
        READ_ERRORS["cut"](install.ensure_installed().packages / BINARY)
        with pytest.raises(UnavailableError, match="pip could not install"):
            install.ensure_installed()
    assert_serves(tmp_path / "after")


def test_looking_for_pip_leaves_setuptools_importable():
    """AOTInductor imports setuptools, perhaps after this process has installed the server."""
    code = (
        "from triton_parity.serve.embedded import install\n"
        "assert install._has_pip()\n"
        "import setuptools"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
