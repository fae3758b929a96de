"""The compose file's `convert` service, in real containers."""

import json
import os
import signal
import subprocess

import pytest
from base_image import LEFT_OUT
from helpers import ROOT, TOOL, wait_until
from images import BANNER, INDEX
from jobs import TIMEOUT_SECONDS, by_hand

from triton_parity.serve import compose as compose_file

pytestmark = pytest.mark.compose

# Only root can give files away. Another user's own id is most likely unknown to the image too.
USER = (54321, 54322) if os.getuid() == 0 else (os.getuid(), os.getgid())
RUN = ("run", "--rm", "-T", "convert")


@pytest.fixture
def as_user(repo):
    """The variables for a user who owns the repository, and lets nobody else into it."""
    for path in (repo, *repo.rglob("*")):
        os.chown(path, *USER)
    repo.chmod(0o700)
    return {"MODEL_REPOSITORY": repo, "HOST_UID": USER[0], "HOST_GID": USER[1]}


def test_a_dry_run_as_a_user_that_the_image_does_not_know(engine, repo, as_user):
    with by_hand(engine, ROOT, **as_user) as compose:
        lookup = compose("run", "--rm", "-T", "--entrypoint=id", "convert", "-un", check=False)
        assert USER[0] == 1000 or "cannot find name for user ID" in lookup.stderr
        compose(*RUN, "trt", "--dry-run", "--json", "/models/network.json")
    network = json.loads((repo / "network.json").read_text())
    assert network["unsupported"] == []
    assert network["math_layers"]["fp16"] > 0
    assert network["math_layers"]["fp32"] == 0


def test_what_an_exported_file_publishes_belongs_to_the_user(engine, repo, as_user, tmp_path):
    with by_hand(engine, compose_file.export(tmp_path / "compose").parent, **as_user) as compose:
        compose(*RUN, "fp16", "--name", "inside")
    assert (repo / "inside" / "1" / "model.pt").is_file()
    assert {(path.stat().st_uid, path.stat().st_gid) for path in repo.rglob("*")} == {USER}


@pytest.mark.usefixtures("own_images")
def test_it_starts_through_the_images_entrypoint_and_prints_only_results(engine, as_user):
    with by_hand(engine, ROOT, **as_user) as compose:
        done = compose(*RUN, "list")
    assert BANNER in done.stderr
    assert "unbound variable" not in done.stderr
    assert done.stdout.split()[0] == "Version"  # The first heading of the table.


@pytest.mark.usefixtures("own_images")
def test_a_compile_takes_the_hosts_index_and_needs_it_only_once(engine, repo, tmp_path):
    """With no GPU, the job gets as far as the worker's own refusal, which the host then shows."""
    settings, cache = tmp_path / "pip.conf", tmp_path / "cache"
    variables = {
        "PIP_CONFIG_FILE": str(settings),
        "PIP_INDEX_URL": "",
        "TRITON_PARITY_CACHE": str(cache),
    }

    def compile_with(index):
        settings.write_text(f"[global]\nindex-url = {index}\n")
        words = (TOOL, "convert", "trt", "--engine=compose", "--repo", repo)
        done = engine.run(*words, variables=variables, check=False)
        assert done.returncode == 3, done.stderr
        return done.stderr.rpartition("Error: ")[2]

    assert "The compiler ended with status 1" in compile_with("file:///nowhere")
    assert "needs an NVIDIA GPU" in compile_with(INDEX)
    kept = {path.name.partition("-")[0] for path in (cache / "wheels-local").iterdir()}
    assert kept == {*LEFT_OUT, "setuptools"}
    assert "needs an NVIDIA GPU" in compile_with("file:///nowhere")


def test_an_interrupted_compile_leaves_no_container(engine, repo):
    words = (TOOL, "convert", "trt", "--engine=compose", "--repo", repo)
    process = engine.start(*words, stdin=subprocess.DEVNULL)
    try:
        running = ("ps", "--quiet", "--filter", "name=triton-parity-job")
        (container,) = wait_until(lambda: engine.docker(*running).split(), TIMEOUT_SECONDS)
        variables = engine.docker("inspect", "--format", "{{json .Config.Env}}", container)
    finally:
        process.send_signal(signal.SIGTERM)
        status = process.wait(120)
    assert status == 130
    assert f"NGC_TAG={engine.variables['NGC_TAG']}" in json.loads(variables)
    assert container not in engine.docker("ps", "--all", "--quiet")
