"""The compose file through the real `docker compose config`. No container is started."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from helpers import ROOT, program

from triton_parity.core import UnavailableError
from triton_parity.core.repository import Repository
from triton_parity.serve import compose


def resolved(folder, **variables):
    command = [program("docker-compose"), "--profile", "*", "config", "--format", "json"]
    done = subprocess.run(
        command, cwd=folder, env=os.environ | variables, capture_output=True, check=True
    )
    return json.loads(done.stdout)["services"]


def test_the_file_and_its_variables():
    services = resolved(
        ROOT,
        NGC_TAG="26.08",
        HTTP_PORT="9000",
        POLL_SECONDS="7",
        MODEL_REPOSITORY="/srv/m",
        HOST_UID="12",
        HOST_GID="34",
        GPU_ID="1",
    )
    server, converter = services["triton"], services["convert"]
    assert (server["image"], converter["image"]) == tuple(
        f"nvcr.io/nvidia/{n}:26.08-py3" for n in ("tritonserver", "pytorch")
    )
    assert {
        "--model-control-mode=poll",
        "--repository-poll-secs=7",
        "--exit-on-error=false",
    } <= set(server["command"])
    assert [(port["host_ip"], port["published"]) for port in server["ports"]] == [
        ("127.0.0.1", p) for p in ("9000", "8001", "8002")
    ]
    assert (server["volumes"][0]["source"], server["volumes"][0]["read_only"]) == ("/srv/m", True)
    assert server["deploy"]["resources"]["reservations"]["devices"][0]["device_ids"] == ["1"]
    assert "health/ready" in server["healthcheck"]["test"][-1] and converter["user"] == "12:34"
    assert "deploy" not in services["triton-cpu"]
    assert [name for name, service in services.items() if "profiles" not in service] == ["triton"]


def test_an_exported_file_brings_the_source_that_it_installs(cli, tmp_path):
    assert cli("serve", "--export-compose", tmp_path).code == 0
    source = Path(resolved(tmp_path)["convert"]["volumes"][1]["source"])
    assert (source / "triton_parity" / "convert" / "trt_worker.py").exists() and (
        source / "pyproject.toml"
    ).exists()
    (tmp_path / "docker-compose.yml").write_text("# mine")
    assert cli("serve", "--export-compose", tmp_path).code == 2


def test_our_own_compose_calls_are_ones_that_compose_accepts(tmp_path, monkeypatch):
    (tmp_path / ".env").write_text('NGC_TAG="26.08"\n')
    monkeypatch.chdir(tmp_path)
    with compose.project(Repository(tmp_path), HTTP_PORT=9100, GRPC_PORT=0) as project:
        project.command[:2] = [program("docker-compose")]
        server = json.loads(project.read("config", "--format", "json"))["services"]["triton"]
    assert server["image"].endswith(":26.08-py3") and server["volumes"][0]["source"] == str(
        tmp_path
    )


@pytest.mark.parametrize(
    ("runtimes", "engine"), [(None, "embedded"), (["runc"], "embedded"), (["nvidia"], "compose")]
)
def test_the_default_engine(monkeypatch, runtimes, engine):
    monkeypatch.setattr(compose, "_runtimes", lambda: runtimes)
    assert compose.default_engine() == engine
    if runtimes is None:
        with pytest.raises(UnavailableError, match="--engine embedded"):
            compose.require_docker(gpu=True)


def test_the_workflows_pass_actionlint():
    workflows = [
        *(ROOT / ".github" / "workflows").glob("*.yml"),
        ROOT / "examples" / "gpu-parity.yml",
    ]
    done = subprocess.run(
        [program("actionlint"), *workflows], cwd=ROOT, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (0, "")
