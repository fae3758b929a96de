"""NVIDIA's tritonserver as a child process, on loopback."""

import logging
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Self

from triton_parity.core.errors import InputError, UnavailableError
from triton_parity.core.files import StrPath
from triton_parity.core.repository.store import Repository
from triton_parity.core.triton import python_env
from triton_parity.serve.embedded import install, listening_ports

log = logging.getLogger(__name__)

HOST = "127.0.0.1"
START_SECONDS = 600
_PORT_HINT = "Stop what uses it, or pass another --http-port."
# Has the kernel end the server even when this process is killed outright.
_DIE_WITH_PARENT = (
    "import ctypes, os, sys; ctypes.CDLL(None).prctl(1, 15); os.execv(sys.argv[1], sys.argv[1:])"
)


def claim_port(port: int) -> int:
    """`port` if it is free, or for 0 any free one."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, port))
        except (OSError, OverflowError) as error:
            raise UnavailableError(
                f"Cannot listen on port {port}: {error}.",
                _PORT_HINT,
            ) from None
        return int(probe.getsockname()[1])


def _is_plain(path: Path | str) -> bool:
    """Triton starts its Python stub through bash, with the paths unquoted in the command."""
    return shlex.quote(str(path)) == str(path)


def _plain_path(path: Path, link: Path) -> Path:
    """`path` itself if bash would read it rightly, and otherwise `link`, made to lead there."""
    if _is_plain(path):
        return path
    link.symlink_to(path)
    return link


class EmbeddedServer:
    """A context manager. A port of 0 means any free one, and None turns the service off.

    It polls the repository, unless `models` names the only ones to load. It uses a GPU if there
    is one, unless `gpu` is false.
    """

    def __init__(
        self,
        repo: StrPath,
        *,
        http_port: int = 0,
        grpc_port: int | None = None,
        metrics_port: int | None = None,
        poll_seconds: int = 1,
        models: Sequence[str] | None = None,
        gpu: bool = True,
        log_file: StrPath | None = None,
    ) -> None:
        self._repository = Repository(repo).require()
        self._asked = {"http": http_port, "grpc": grpc_port, "metrics": metrics_port}
        self._ports: dict[str, int] = {}
        self._control = (
            ["--model-control-mode=poll", f"--repository-poll-secs={poll_seconds}"]
            if models is None
            else ["--model-control-mode=explicit", *(f"--load-model={name}" for name in models)]
        )
        self._models = models
        self._log_file = log_file
        self._variables = {} if gpu else {"CUDA_VISIBLE_DEVICES": ""}
        self._cleanup = ExitStack()

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self._ports['http']}"

    @property
    def grpc_url(self) -> str | None:
        return f"grpc://{HOST}:{self._ports['grpc']}" if "grpc" in self._ports else None

    def log(self) -> str:
        """The end of the server's log."""
        with self._log_path.open("rb") as file:
            file.seek(max(0, self._log_path.stat().st_size - (1 << 20)))
            return file.read().decode(errors="replace")

    def check_running(self) -> None:
        if (status := self._process.poll()) is not None:
            tail = "\n".join(self.log().splitlines()[-8:])
            hint = f"A config can kill the server. Run: validate lint {self._repository.path}"
            if "already in use" in tail:
                hint = _PORT_HINT
            raise UnavailableError(
                f"Triton ended with status {status}. Its log ends:\n{tail}", hint
            )

    def __enter__(self) -> Self:
        installation = install.ensure_installed()
        self._check_python_models()
        attempts = 3
        while True:
            with ExitStack() as stack:
                self._start(installation, stack)
                try:
                    self._wait()
                except UnavailableError:
                    # Another job can take a free port while the models load.
                    attempts -= 1
                    if attempts and 0 in self._asked.values() and "failed to start" in self.log():
                        continue
                    raise
                self._cleanup = stack.pop_all()
                return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def _check_python_models(self) -> None:
        """Faults that Triton would show as a load that hangs, or not at all."""
        for artifact in self._repository.current():
            if self._models is not None and artifact.name not in self._models:
                continue
            if sys.version_info >= (3, 13) and (artifact.folder / "model.py").exists():
                log.warning(
                    "On Python 3.13 this server silently corrupts the arrays of %s. Use 3.12.",
                    artifact,
                )
            try:
                python_env.check_model(artifact.config, artifact.folder.parent, install.PYTHON)
            except InputError as error:
                if self._models is not None:
                    raise
                log.warning("%s", error)

    def _start(self, installation: install.Installation, stack: ExitStack) -> None:
        self._ports = {k: claim_port(port) for k, port in self._asked.items() if port is not None}
        parent = None if _is_plain(tempfile.gettempdir()) else "/tmp"
        folder = tempfile.TemporaryDirectory(prefix="triton-parity-", dir=parent)
        scratch = Path(stack.enter_context(folder))
        models = _plain_path(self._repository.path.resolve(), scratch / "models")
        environment = _plain_path(installation.environment.resolve(), scratch / "environment")
        packages = _plain_path(installation.packages.resolve(), scratch / "server")
        installation = replace(installation, packages=packages, environment=environment)
        (scratch / "activity").mkdir()
        self._variables["TRITON_PARITY_ACTIVITY"] = str(scratch / "activity")
        self._log_path = Path(self._log_file or scratch / "server.log")
        self._log_path.parent.mkdir(parents=True, exist_ok=True)
        command = [
            *installation.command,
            *self._control,
            f"--model-repository={models}",
            "--exit-on-error=false",
            "--strict-readiness=false",
            "--exit-timeout-secs=5",
            f"--backend-config=python,shm-region-prefix-name={scratch.name}_",
            f"--cache-config=local,size={64 << 20}",
        ]
        for service in self._asked:
            if service in self._ports:
                command += [
                    f"--{service}-address={HOST}",
                    f"--{service}-port={self._ports[service]}",
                ]
            else:
                command.append(f"--allow-{service}=false")
        # The kernel's signal comes when the parent *thread* ends.
        if threading.current_thread() is threading.main_thread():
            command = [sys.executable, "-ISc", _DIE_WITH_PARENT, *command]
        with self._log_path.open("wb") as output:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=installation.variables() | self._variables,
                start_new_session=True,
            )
        stack.callback(self._stop, f"{scratch.name}_*")

    def _wait(self) -> None:
        """Triton logs that a service has started before it binds the port, which can fail."""
        deadline = time.monotonic() + START_SECONDS
        while not listening_ports.ports_of(self._process.pid).issuperset(self._ports.values()):
            self.check_running()
            if time.monotonic() > deadline:
                tail = "\n".join(self.log().splitlines()[-8:])
                raise UnavailableError(f"Triton did not start in {START_SECONDS} s:\n{tail}")
            time.sleep(0.05)

    def _stop(self, regions: str) -> None:
        """A polling server may have other clients, whose requests get a moment to finish."""
        try:
            if self._models is None:
                self._process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    self._process.wait(8)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            for region in Path("/dev/shm").glob(regions):
                region.unlink(missing_ok=True)
