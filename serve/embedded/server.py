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
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Self

from triton_parity.core.errors import InputError, UnavailableError
from triton_parity.core.files import MIB, StrPath
from triton_parity.core.repository.store import Artifact, Repository
from triton_parity.core.triton import config as configs
from triton_parity.core.triton import python_env
from triton_parity.runtime import formats
from triton_parity.serve import server_log
from triton_parity.serve.embedded import install, listening_ports, repository_view

log = logging.getLogger(__name__)

HOST = "127.0.0.1"
START_SECONDS = 600
_PORT_HINT = "Stop what uses it, or pass another --http-port."
# prctl(PR_SET_PDEATHSIG, SIGTERM): the kernel stops the server even if this process is killed.
_DIE_WITH_PARENT = (
    "import ctypes, os, sys; ctypes.CDLL(None).prctl(1, 15); os.execv(sys.argv[1], sys.argv[1:])"
)


def claim_port(port: int) -> int:
    """Return `port` if it is free, or any free port if `port` is 0."""
    with socket.socket() as sock:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            sock.bind((HOST, port))
        except (OSError, OverflowError) as error:
            raise UnavailableError(f"Cannot listen on port {port}: {error}.", _PORT_HINT) from None
        return int(sock.getsockname()[1])


def _is_shell_safe(path: Path | str) -> bool:
    """Return whether a path needs no quoting. Triton passes paths unquoted to bash."""
    return shlex.quote(str(path)) == str(path)


def _shell_safe_path(path: Path, link: Path) -> Path:
    """Return `path` if it needs no quoting. Otherwise create `link` to it, and return the link."""
    if _is_shell_safe(path):
        return path
    link.symlink_to(path)
    return link


def _has_complete_config(artifact: Artifact) -> bool:
    """Return whether our own backend runs the model, under a config that names its tensors."""
    config = artifact.config
    file_format = formats.for_config(config, configs.backend(config))
    return bool(file_format and file_format.load and config.input and config.output)


def _with_steps(repo: Repository, models: Sequence[str]) -> list[str]:
    """Return the names, and those of the models that Triton loads for the ensembles among them."""
    known = {artifact.name: artifact.config for artifact in repo.current()}
    names = list(models)
    for name in names:  # The list grows during the loop.
        steps = known[name].ensemble_scheduling.step if name in known else ()
        names += {step.model_name for step in steps}.difference(names)
    return names


class EmbeddedServer:
    """NVIDIA's tritonserver on loopback, running for the length of a `with` block.

    Args:
        repo: The model repository to serve.
        http_port: The HTTP port, or 0 for any free port.
        grpc_port: The gRPC port, 0 for any free port, or None for no gRPC.
        metrics_port: The metrics port, 0 for any free port, or None for no metrics.
        poll_seconds: How often the server checks the repository for changes.
        models: The only models to load. With these, the server does not poll.
        gpu: Whether to use a GPU, if there is one.
        log_file: Where to keep the server's log. By default it is deleted at the end.
        while_starting: Called after each launch of the server, to use the time while models load.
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
        while_starting: Callable[[], object] | None = None,
    ) -> None:
        self._repository = Repository(repo).require()
        self._requested_ports = {"http": http_port, "grpc": grpc_port, "metrics": metrics_port}
        self._ports: dict[str, int] = {}
        self._control_flags = (
            ["--model-control-mode=poll", f"--repository-poll-secs={poll_seconds}"]
            if models is None
            else ["--model-control-mode=explicit", *(f"--load-model={name}" for name in models)]
        )
        self._models = models
        self._log_file = log_file
        self._while_starting = while_starting
        self._variables = {} if gpu else {"CUDA_VISIBLE_DEVICES": ""}
        self._cleanup = ExitStack()

    @property
    def url(self) -> str:
        """The HTTP URL of the running server."""
        return f"http://{HOST}:{self._ports['http']}"

    @property
    def grpc_url(self) -> str | None:
        """The gRPC URL of the running server, or None if gRPC is off."""
        return f"grpc://{HOST}:{self._ports['grpc']}" if "grpc" in self._ports else None

    def log(self) -> str:
        """Return the last MiB of the server's log."""
        with self._log_path.open("rb") as file:
            file.seek(max(0, self._log_path.stat().st_size - MIB))
            return file.read().decode(errors="replace")

    def check_running(self) -> None:
        """Raise UnavailableError, with the end of the log, if the server has exited."""
        status = self._process.poll()
        if status is None:
            return
        hint = f"A config can crash the server. Run: validate lint {self._repository.path}"
        if server_log.reports_busy_port(self.log()):
            hint = _PORT_HINT
        tail = server_log.tail(self.log())
        raise UnavailableError(f"Triton ended with status {status}. Its log ends:\n{tail}", hint)

    def __enter__(self) -> Self:
        installation = install.ensure_installed()
        self._check_python_models()
        attempts_left = 3
        while True:
            with ExitStack() as stack:
                self._start(installation, stack)
                if self._while_starting:
                    self._while_starting()
                try:
                    self._wait_for_ports()
                except UnavailableError:
                    # Another job can take a free port while the models load.
                    attempts_left -= 1
                    can_retry = attempts_left > 0 and 0 in self._requested_ports.values()
                    if can_retry and server_log.reports_failed_service(self.log()):
                        continue
                    raise
                self._cleanup = stack.pop_all()
                return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def _check_python_models(self) -> None:
        """Check for problems that would make a load hang, or that Triton would not report."""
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
        requested = self._requested_ports.items()
        self._ports = {service: claim_port(port) for service, port in requested if port is not None}
        parent = None if _is_shell_safe(tempfile.gettempdir()) else "/tmp"
        folder = tempfile.TemporaryDirectory(prefix="triton-parity-", dir=parent)
        scratch = Path(stack.enter_context(folder))
        models = self._folder_to_serve(scratch, stack)
        environment = _shell_safe_path(installation.environment.resolve(), scratch / "environment")
        packages = _shell_safe_path(installation.packages.resolve(), scratch / "server")
        installation = replace(installation, packages=packages, environment=environment)
        (scratch / "activity").mkdir()
        self._variables["TRITON_PARITY_ACTIVITY"] = str(scratch / "activity")
        self._log_path = Path(self._log_file or scratch / "server.log")
        self._log_path.parent.mkdir(parents=True, exist_ok=True)
        shm_prefix = f"{scratch.name}_"
        command = [*installation.command, *self._flags(models, shm_prefix)]
        # The kernel signals when the parent *thread* ends, so only the main thread may ask.
        if threading.current_thread() is threading.main_thread():
            command = [sys.executable, "-ISc", _DIE_WITH_PARENT, *command]
        # The stub imports our backend as `model`, and looks for that in the current folder first.
        hides_backend = Path("model.py").exists() or Path("model", "__init__.py").exists()
        with self._log_path.open("wb") as output:
            self._process = subprocess.Popen(
                command,
                cwd=scratch if hides_backend else None,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=installation.variables() | self._variables,
                start_new_session=True,
            )
        stack.callback(self._stop, shm_prefix)

    def _folder_to_serve(self, scratch: Path, stack: ExitStack) -> Path:
        """Return a view of the repository if a model needs another config here, or later may."""
        root = self._repository.path.resolve()
        if self._models is not None:
            names = _with_steps(self._repository, self._models)
            replaced = (repository_view.replaced_config(root / name) for name in names)
            if all(config is None for config in replaced):
                return _shell_safe_path(root, scratch / "models")
        # The view's path ends with the real one, so that `ps` and the log name the repository.
        name = f"view{root}" if _is_shell_safe(root) else "models"
        view = repository_view.RepositoryView(self._repository, scratch, name)
        stack.enter_context(view.following())
        return view.path

    def _flags(self, models: Path, shm_prefix: str) -> list[str]:
        flags = [
            *self._control_flags,
            f"--model-repository={models}",
            "--exit-on-error=false",
            "--strict-readiness=false",
            "--exit-timeout-secs=5",
            f"--backend-config=python,shm-region-prefix-name={shm_prefix}",
            f"--cache-config=local,size={64 * MIB}",
        ]
        if not self._needs_auto_complete():
            flags.append("--disable-auto-complete-config")
        for service in self._requested_ports:
            if service in self._ports:
                flags += [f"--{service}-address={HOST}", f"--{service}-port={self._ports[service]}"]
            else:
                flags.append(f"--allow-{service}=false")
        return flags

    def _needs_auto_complete(self) -> bool:
        """To complete a config, Triton starts Python a second time, which takes seconds."""
        if self._models is None:
            return True
        complete = {each.name for each in self._repository.current() if _has_complete_config(each)}
        return not complete.issuperset(self._models)

    def _wait_for_ports(self) -> None:
        """Wait until every port listens. Triton's log reports a start before the port is bound."""
        deadline = time.monotonic() + START_SECONDS
        while not listening_ports.ports_of(self._process.pid).issuperset(self._ports.values()):
            self.check_running()
            if time.monotonic() > deadline:
                tail = server_log.tail(self.log())
                raise UnavailableError(f"Triton did not start in {START_SECONDS} s:\n{tail}")
            time.sleep(0.02)

    def _stop(self, shm_prefix: str) -> None:
        """Stop the server. One that polls may have other clients, so it gets time to finish."""
        try:
            if self._models is None:
                self._process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    self._process.wait(8)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            for region in Path("/dev/shm").glob(f"{shm_prefix}*"):
                region.unlink(missing_ok=True)
