"""A Docker engine for the tests alone, with its own namespaces, socket and data root."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from filelock import FileLock
from helpers import wait_until

# The engine's programs and images stay here between runs.
HOME = Path(sys.prefix, "containers")
DEBIAN_PACKAGES = ("docker.io", "containerd", "runc", "tini")

# It runs as process 1 of new namespaces, so all that it starts ends with it.
START = """
set -e
trap 'kill "$engine"; wait "$engine"; exit' TERM
mount -t tmpfs tmpfs /run
ip link set lo up
containerd --config "$1/containerd.toml" &
until [ -S /run/containerd/containerd.sock ]; do sleep 0.1; done
dockerd --config-file "$1/daemon.json" &
engine=$!
wait "$engine"
"""


@dataclass(frozen=True)
class Engine:
    """How to reach a Docker engine: `prefix` enters its network, and `variables` name it."""

    prefix: tuple[str, ...]
    variables: dict[str, str] = field(repr=False)

    def start(self, *words, variables=None, **options):
        command = [*self.prefix, *map(str, words)]
        return subprocess.Popen(command, env=self.variables | (variables or {}), **options)

    def run(self, *words, variables=None, check=True, cwd=None):
        done = subprocess.run(
            [*self.prefix, *map(str, words)],
            env=self.variables | (variables or {}),
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=3600,
        )
        assert done.returncode == 0 or not check, done.stdout + done.stderr
        return done

    def docker(self, *words):
        return self.run("docker", *words).stdout.strip()


@contextmanager
def private_engine():
    """Start an engine that has no network beyond its own loopback, and stop it afterwards."""
    if sys.platform != "linux" or os.geteuid() != 0:
        pytest.fail("A private Docker engine needs root on Linux.", pytrace=False)
    HOME.mkdir(exist_ok=True)
    with ExitStack() as stack:
        stack.enter_context(FileLock(HOME / "lock"))
        # Not under pytest's folder, since the path of a socket has to be short.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="engine-")))
        variables = _client_variables(folder)
        _write_settings(folder, variables)
        namespaces = ("--net", "--mount", "--pid", "--mount-proc", "--kill-child")
        command = ["setpriv", "--pdeathsig=KILL", "unshare", *namespaces, "sh", "-c", START]
        log = stack.enter_context((HOME / "engine.log").open("wb"))
        process = subprocess.Popen(
            [*command, "sh", folder], env=variables, stdout=log, stderr=log, start_new_session=True
        )
        stack.callback(_stop, process)
        engine = Engine(("nsenter", f"--net=/proc/{process.pid}/ns/net"), variables)

        def answers():
            assert process.poll() is None, (HOME / "engine.log").read_text()
            return engine.run("docker", "version", check=False).returncode == 0

        wait_until(answers)
        # A run that was killed leaves these in the data root.
        for container in engine.docker("ps", "--all", "--quiet").split():
            engine.docker("rm", "--force", container)
        engine.docker("network", "prune", "--force")
        yield engine


def _stop(process):
    try:
        if process.poll() is None:
            children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text()
            os.kill(int(children), signal.SIGTERM)
            process.wait(60)
    finally:
        process.kill()
        process.wait()


def _client_variables(folder):
    compose = Path(sys.prefix, "tools", "bin", "docker-compose")
    assert compose.exists(), "docker-compose is missing. Run: make test-compose"
    plugins = folder / "client" / "cli-plugins"
    plugins.mkdir(parents=True)
    (plugins / "docker-compose").symlink_to(compose)
    # Docker grants a GPU reservation if it finds this program, whose job is to add the devices.
    # This one adds none, so the compose file starts unchanged, in containers that have no GPU.
    hook = folder / "bin" / "nvidia-container-runtime-hook"
    hook.parent.mkdir()
    hook.symlink_to(shutil.which("true"))
    programs = [hook.parent, *_engine_programs(), os.environ["PATH"], "/usr/sbin"]
    ours = ("DOCKER_", "COMPOSE_", "PIP_")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    return inherited | {
        "PATH": os.pathsep.join(map(str, programs)),
        "DOCKER_HOST": f"unix://{folder}/docker.sock",
        "DOCKER_CONFIG": str(folder / "client"),
        "DOCKER_BUILDKIT": "0",
        "PIP_CONFIG_FILE": os.devnull,
    }


def _write_settings(folder, variables):
    path = variables["PATH"]
    settings = {
        "hosts": [variables["DOCKER_HOST"]],
        "data-root": str(HOME / "data"),
        "containerd": "/run/containerd/containerd.sock",
        "iptables": False,
        "ip-masq": False,
        "runtimes": {"nvidia": {"path": shutil.which("runc", path=path)}},
    }
    version = subprocess.check_output(["dockerd", "--version"], env=variables, text=True)
    if "version 20." in version:  # It would write this file to /etc/docker.
        settings["deprecated-key-path"] = str(folder / "key.json")
    (folder / "daemon.json").write_text(json.dumps(settings))
    (folder / "containerd.toml").write_text(
        f'version = 2\nroot = "{HOME / "containerd"}"\n'
        'disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]\n'
    )


def _engine_programs():
    """The folders to put on the PATH. Without an installed dockerd, Debian's is unpacked."""
    if shutil.which("dockerd"):
        return []
    unpacked = HOME / "programs"
    if not unpacked.exists():
        with tempfile.TemporaryDirectory(dir=HOME) as name:
            scratch = Path(name)
            (scratch / "lists" / "partial").mkdir(parents=True)
            apt = ["apt-get", "-qq", f"-oDir::State::Lists={scratch}/lists", f"-oDir::Cache={name}"]
            subprocess.run([*apt, "update"], check=True)
            subprocess.run([*apt, "download", *DEBIAN_PACKAGES], cwd=scratch, check=True)
            for package in scratch.glob("*.deb"):
                subprocess.run(["dpkg", "--extract", package, scratch / "programs"], check=True)
            (scratch / "programs").rename(unpacked)
    return [unpacked / "usr" / "bin", unpacked / "usr" / "sbin"]
