"""A repository, a golden file and a server cache that the release made still work."""

import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import release
import torch

pytestmark = pytest.mark.acceptance

MAIN = "from triton_parity.cli.main import main; main()"
RESULTS = "triton-parity-results.json"


def run(folder, command, *, code=None):
    """Run a command in `folder` with today's code, or with the exported release in `code`."""
    variables = {"TRITON_PARITY_CACHE": str(folder / "cache")}
    return release.run_python(MAIN, *command.split(), release=code, cwd=folder, variables=variables)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def stamps(folder):
    """Return what tells each file from a new download of it, without reading the whole server."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != "complete")
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in files}


@pytest.fixture(scope="module")
def made_by_release(real_server, shapes, tmp_path_factory):
    """A folder in which the release has made `model_repository`, `pt.golden` and `cache`."""
    code = release.export(tmp_path_factory.mktemp("release"))
    folder = tmp_path_factory.mktemp("user")
    # A copy of the server that the other tests use saves a download.
    for server in Path(os.environ["TRITON_PARITY_CACHE"]).glob("server-*"):
        shutil.copytree(server, folder / "cache" / server.name, symlinks=True)
    torch.save(shapes.model.state_dict(), folder / "weights.pt")
    shutil.copy(shapes.data, folder / "shapes.npz")
    for command in (
        "convert trace triton_parity.cli.demo_model:network --weights weights.pt "
        "--input-shape 3,32,32 --max-batch-size 16 --mean 0.3,0.3,0.3 --std 0.25,0.25,0.25",
        "convert fp16",
        "validate record pt --data shapes.npz --limit 200 --local -o pt.golden",
        "validate compare pt fp16 --data shapes.npz --limit 200 --start-server",
    ):
        run(folder, command, code=code)
    shutil.copytree(folder / "model_repository", folder / "original")
    return folder


@pytest.fixture
def old(made_by_release):
    """That folder, with the repository as the release left it.

    The folder is reused and not copied, since the cache's path is part of its environment's key.
    """
    folder = made_by_release
    repo = folder / "model_repository"
    shutil.rmtree(repo)
    shutil.copytree(folder / "original", repo)
    return SimpleNamespace(folder=folder, repo=repo, files=contents(repo))


def assert_only_results_changed(old):
    assert contents(old.repo) | {RESULTS: b""} == old.files | {RESULTS: b""}


def result_of(old, command):
    """Run a command with today's code, and return its JSON result."""
    run(old.folder, f"{command} --json result.json")
    return json.loads((old.folder / "result.json").read_text())


def listed(old, repo):
    rows = result_of(old, f"convert list --repo {repo}")["versions"]
    return {row["name"]: (row["version"], row["served"], row["verdict"]) for row in rows}


def test_the_repository_is_listed_with_its_verdict(old):
    assert listed(old, "model_repository") == {"pt": (1, True, None), "fp16": (1, True, "pass")}
    assert contents(old.repo) == old.files


def test_the_repository_lints_clean(old):
    assert result_of(old, "validate lint")["findings"] == []
    assert contents(old.repo) == old.files


def test_the_golden_file_is_a_reference(old):
    golden = (old.folder / "pt.golden").read_bytes()

    report = result_of(old, "validate compare pt.golden fp16 --local")

    assert (report["verdict"], report["samples"]) == ("pass", 200)
    statuses = {check["name"]: check["status"] for check in report["candidates"][0]["checks"]}
    assert statuses["lineage"] == "pass"
    assert (old.folder / "pt.golden").read_bytes() == golden
    assert_only_results_changed(old)


def test_the_old_verdict_promotes(old):
    run(old.folder, "convert promote --to production")

    assert listed(old, "production") == {"pt": (1, True, None), "fp16": (1, True, "pass")}
    promoted = contents(old.folder / "production")
    for path in ("pt/1/model.pt", "pt/1/manifest.json", "fp16/1/model.pt", "fp16/1/manifest.json"):
        assert promoted[path] == old.files[path]
    assert contents(old.repo) == old.files


def test_the_server_starts_from_the_old_cache(old):
    cache = old.folder / "cache"
    (environment,) = cache.glob("environment-*")
    # Today's code repairs the environment in place. Were it made again, this file would be gone.
    (environment / "made-by-the-release").touch()
    servers = {server: stamps(server) for server in cache.glob("server-*")}

    report = result_of(old, "validate compare pt fp16 --data shapes.npz --limit 200 --start-server")

    assert report["verdict"] == "pass"
    assert list(cache.glob("environment-*")) == [environment]
    assert (environment / "made-by-the-release").exists()
    assert {server: stamps(server) for server in cache.glob("server-*")} == servers
    assert_only_results_changed(old)
