"""The compose file through the real `docker compose config`. tests/containers starts it."""

import json
import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import ROOT, program
from scenarios import resolved

from triton_parity import convert
from triton_parity.convert.tensorrt.job import EngineOptions, JobResult, Network
from triton_parity.core import UnavailableError
from triton_parity.core.repository.store import Repository
from triton_parity.serve import compile_in_container, compose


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
    assert server["image"] == "nvcr.io/nvidia/tritonserver:26.08-py3"
    assert converter["image"] == "nvcr.io/nvidia/pytorch:26.08-py3"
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
    assert "health/ready" in server["healthcheck"]["test"][-1]
    assert converter["user"] == "12:34"
    assert "deploy" not in services["triton-cpu"]
    assert [name for name, service in services.items() if "profiles" not in service] == ["triton"]


def test_an_exported_file_brings_the_source_that_it_installs(cli, tmp_path):
    assert cli("serve", "--export-compose", tmp_path).code == 0
    source = Path(resolved(tmp_path)["convert"]["volumes"][1]["source"])
    assert (source / "triton_parity" / "convert" / "tensorrt" / "worker.py").exists()
    assert (source / "pyproject.toml").exists()
    (tmp_path / "docker-compose.yml").write_text("# mine")
    assert cli("serve", "--export-compose", tmp_path).code == 2


def test_our_own_compose_calls_are_ones_that_compose_accepts(tmp_path, monkeypatch):
    (tmp_path / ".env").write_text('NGC_TAG="26.08"\n')
    monkeypatch.chdir(tmp_path)
    with compose.project(Repository(tmp_path), HTTP_PORT=9100, GRPC_PORT=0) as project:
        project.command[:2] = [program("docker-compose")]
        server = json.loads(project.read("config", "--format", "json"))["services"]["triton"]
    assert server["image"].endswith(":26.08-py3")
    assert server["volumes"][0]["source"] == str(tmp_path)


@pytest.mark.parametrize(
    ("runtimes", "engine"), [(None, "embedded"), (["runc"], "embedded"), (["nvidia"], "compose")]
)
def test_the_default_engine(monkeypatch, runtimes, engine):
    monkeypatch.setattr(compose, "_docker_info", {"Runtimes": runtimes}.get)
    assert compose.default_engine() == engine
    if runtimes is None:
        with pytest.raises(UnavailableError, match="--engine embedded"):
            compose.require_docker(gpu=True)


@pytest.mark.parametrize(
    ("usage", "added"),
    [
        ("--http-port", []),
        ("--http-max-input-size <integer>", ["--http-max-input-size=2147483647"]),
    ],
)
def test_the_http_limit_is_raised_where_the_server_has_the_option(tmp_path, usage, added):
    binary = tmp_path / "tritonserver"
    binary.write_text(f'#!/bin/sh\n[ "$1" = --help ] && echo "  {usage}" >&2 && exit 1\necho "$@"')
    binary.chmod(0o755)
    command = [word.replace("$$", "$") for word in resolved(ROOT)["triton"]["command"]]
    path = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    given = subprocess.check_output(command, env=path, text=True).split()
    assert given == [*command[command.index("tritonserver") + 1 :], *added]


def test_the_cpu_server_is_given_no_gpu():
    services = resolved(ROOT)
    assert services["triton-cpu"]["environment"] == {"NVIDIA_VISIBLE_DEVICES": "void"}
    assert "environment" not in services["triton"]


@pytest.fixture
def compose_calls(monkeypatch, tmp_path):
    """Record each Compose call and its resolved services, instead of running it."""
    calls = []

    def run(project, *words):
        project.command[: project.command.index("--file")] = [program("docker-compose")]
        seen = json.loads(project.read("--profile", "*", "config", "--format", "json"))
        calls.append(SimpleNamespace(words=words, name=seen["name"], **seen["services"]))
        return 0

    (tmp_path / "repository").mkdir()
    monkeypatch.setattr(compose, "_docker_info", {"Runtimes": ["nvidia"]}.get)
    monkeypatch.setattr(compose.Project, "run", run)
    return calls


@pytest.mark.parametrize(
    ("security", "user", "namespace"),
    [
        (["name=seccomp,profile=default"], "4321:4322", None),
        (["name=seccomp,profile=default", "name=rootless"], "0:0", None),
        (["name=userns"], "4321:4322", "host"),
    ],
)
def test_the_converter_acts_as_this_user(
    compose_calls, monkeypatch, tmp_path, security, user, namespace
):
    monkeypatch.setattr(
        compose, "_docker_info", {"Runtimes": ["nvidia"], "SecurityOptions": security}.get
    )
    monkeypatch.setattr(os, "getuid", lambda: 4321)
    monkeypatch.setattr(os, "getgid", lambda: 4322)
    compile_in_container.replay(tmp_path)
    service = compose_calls[0].convert
    assert (service["user"], service.get("userns_mode")) == (user, namespace)


def test_each_compile_has_a_project_of_its_own(compose_calls, monkeypatch, tmp_path):
    monkeypatch.setenv("COMPOSE_PROJECT_NAME", "mine")
    compile_in_container.replay(tmp_path)
    compile_in_container.replay(tmp_path)
    first_run, first_down, second_run, _ = (call.name for call in compose_calls)
    assert first_run == first_down
    assert len({"mine", first_run, second_run}) == 3


def test_the_converter_gets_pips_index_and_certificate(compose_calls, monkeypatch, tmp_path):
    settings, certificate = tmp_path / "pip.conf", tmp_path / "authority.pem"
    certificate.touch()
    settings.write_text(
        f"[global]\ncert = {certificate}\nindex-url = file:///global\ntrusted-host = from-file\n"
        "[install]\nindex-url = file:///install\nextra-index-url =\n  file:///a\n  file:///b\n"
    )
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", str(settings))
    monkeypatch.setenv("PIP_TRUSTED_HOST", "from-variable")
    compile_in_container.replay(tmp_path)
    variables = compose_calls[0].convert["environment"]
    assert variables["PIP_INDEX_URL"] == "file:///install"
    assert variables["PIP_EXTRA_INDEX_URL"] == "file:///a file:///b"
    assert variables["PIP_TRUSTED_HOST"] == "from-variable"
    assert f"{certificate}:/pip-cert:ro" in compose_calls[0].words


@pytest.mark.parametrize("tag", ["24.10", "25.09", "26.01"])
def test_an_image_with_too_old_a_torch_is_refused_before_docker_is_called(
    compose_calls, repo, cli, monkeypatch, tag
):
    monkeypatch.setenv("NGC_TAG", tag)
    done = cli("convert", "trt", "--engine", "compose", "--repo", repo)
    assert done.code == 2
    assert f"NGC_TAG is {tag}, and compiling needs 26.02 or later" in done.err
    assert compose_calls == []


@pytest.mark.parametrize("tag", ["26.02", "27.01", "our-own"])
def test_later_and_unknown_images_are_tried(compose_calls, monkeypatch, tmp_path, tag):
    monkeypatch.setenv("NGC_TAG", tag)
    compile_in_container.replay(tmp_path)
    assert compose_calls[0].convert["image"] == f"nvcr.io/nvidia/pytorch:{tag}-py3"


@pytest.mark.parametrize(("in_service", "recorded"), [(True, "26.05"), (False, None)])
def test_an_engine_built_in_the_service_records_its_tag(repo, monkeypatch, in_service, recorded):
    """The worker's side needs a GPU, so its report is given here."""

    def worker(folder, _engine):
        (folder / "model.plan").write_bytes(b"ftrt" + bytes(20) + bytes([10, 16, 0, 0]))
        return JobResult(network=Network((1, 8, 16)), environment=machine)

    machine = {"gpu": "a card", "libraries": {}}
    monkeypatch.setattr("triton_parity.convert.tensorrt.compile.run_job", worker)
    monkeypatch.setenv("NGC_TAG", "26.05")
    if in_service:
        given = resolved(ROOT)["convert"]["environment"]
        for name in ("NGC_TAG", "TRITON_PARITY_IN_IMAGE"):
            monkeypatch.setenv(name, given[name])
    built = convert.trt(options=EngineOptions(format="plan"), engine="embedded", repo=repo)
    assert built.manifest.options["ngc_tag"] == recorded


def test_the_workflows_pass_actionlint():
    workflows = [
        *(ROOT / ".github" / "workflows").glob("*.yml"),
        ROOT / "examples" / "gpu-parity.yml",
    ]
    done = subprocess.run(
        [program("actionlint"), *workflows], cwd=ROOT, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (0, "")
