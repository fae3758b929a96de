"""Running Triton and the converter in NVIDIA's images, through Docker Compose."""

import hashlib
import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import resources
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, Self

from triton_parity.core import files
from triton_parity.core.errors import InputError, UnavailableError
from triton_parity.core.repository.store import Repository
from triton_parity.core.triton import releases
from triton_parity.serve import server_log

Engine = Literal["embedded", "compose"]
FILE = "docker-compose.yml"
_SOURCE = "triton-parity-source"
_PACKAGES = ("core", "runtime", "serve", "validate", "convert", "deploy", "cli", "data")


def tag() -> str:
    """Return NGC_TAG as Compose finds it: in the environment, or else in `.env`."""
    if given := os.environ.get("NGC_TAG"):
        return given
    lines = Path(".env").read_text(errors="replace").splitlines() if Path(".env").is_file() else []
    values = [line.partition("=")[2] for line in lines if line.startswith("NGC_TAG=")]
    return values[-1].partition("#")[0].strip("\"' ") if values else releases.DEFAULT


def surrounding_tag() -> str | None:
    """Return the tag of this process's image, if it runs in the `convert` service."""
    return tag() if os.environ.get("TRITON_PARITY_IN_IMAGE") else None


def _docker_info(field: str) -> list[str] | None:
    """Return the names in one field of `docker info`, or None if Docker does not answer."""
    try:
        command = ["docker", "info", "--format", "{{json ." + field + "}}"]
        done = subprocess.run(command, capture_output=True, timeout=20, check=True)
        return list(json.loads(done.stdout))
    except (OSError, subprocess.SubprocessError, ValueError, TypeError):
        return None


def user_variables() -> dict[str, str]:
    """Return the variables that make the `convert` service read and write files as this user."""
    if sys.platform == "win32":
        return {}
    security = _docker_info("SecurityOptions") or []
    if "name=rootless" in security:
        # Rootless Docker maps the container's root, and no other id, to this user.
        return {"HOST_UID": "0", "HOST_GID": "0"}
    variables = {"HOST_UID": str(os.getuid()), "HOST_GID": str(os.getgid())}
    if "name=userns" in security:
        # With userns-remap, no id in the container maps to this user, so turn remapping off.
        variables["USERNS_MODE"] = "host"
    return variables


def default_engine() -> Engine:
    return "compose" if "nvidia" in (_docker_info("Runtimes") or ()) else "embedded"


def require_docker(*, gpu: bool) -> None:
    runtimes = _docker_info("Runtimes")
    if runtimes is None:
        raise UnavailableError("No Docker engine answers.", "Start it, or use --engine embedded.")
    if gpu and "nvidia" not in runtimes and not shutil.which("nvidia-smi"):
        raise UnavailableError(
            "Docker has no NVIDIA runtime, and this machine shows no GPU.",
            "Install the NVIDIA Container Toolkit. `serve --cpu` runs without a GPU.",
        )


def export(folder: files.StrPath) -> Path:
    """Write the compose file, and beside it the copy of this tool that it installs."""
    target = Path(folder) / FILE
    text = (resources.files("triton_parity.data") / FILE).read_text()
    text = text.replace("${TRITON_PARITY_SOURCE:-.}", f"${{TRITON_PARITY_SOURCE:-./{_SOURCE}}}")
    if target.exists() and target.read_text(errors="replace") != text:
        raise InputError(f"{target} exists, and differs.", "Move it, or export to another folder.")
    _copy_source(Path(folder) / _SOURCE)
    files.write_text(target, text)
    return target


def _copy_source(folder: Path) -> None:
    """Copy the installed tool into `folder`, as a project that pip can install."""
    for package in _PACKAGES:
        shutil.copytree(
            str(resources.files(f"triton_parity.{package}")),
            folder / "triton_parity" / package,
            ignore=shutil.ignore_patterns("__pycache__"),
            dirs_exist_ok=True,
        )
    installed = importlib.metadata.distribution("triton-parity")
    dependencies = [each for each in installed.requires or () if "extra ==" not in each]
    scripts = "".join(f'{each.name} = "{each.value}"\n' for each in installed.entry_points)
    files.write_text(
        folder / "pyproject.toml",
        '[build-system]\nrequires = ["setuptools>=77"]\n'
        'build-backend = "setuptools.build_meta"\n\n'
        f'[project]\nname = "triton-parity"\nversion = "{installed.version}"\n'
        f"dependencies = {json.dumps(dependencies)}\n\n[project.scripts]\n{scripts}\n"
        '[tool.setuptools.package-data]\n"*" = ["*"]\n',
    )


class Project:
    """The `docker compose` command line for one repository.

    The default `name` is COMPOSE_PROJECT_NAME, or else a hash of the repository and variables.
    """

    def __init__(
        self, folder: Path, repository: Repository, variables: dict[str, object], name: str | None
    ) -> None:
        path = repository.require().path.resolve()
        digest = hashlib.sha256(f"{path} {variables}".encode()).hexdigest()[:10]
        self.name = name or os.environ.get("COMPOSE_PROJECT_NAME") or f"triton-parity-{digest}"
        file = str(export(folder))
        self.command = ["docker", "compose", "--file", file, "--project-name", self.name]
        self.variables = {**os.environ, "NGC_TAG": tag(), "MODEL_REPOSITORY": str(path)}
        self.variables |= {key: str(value) for key, value in variables.items()}

    def read(self, *arguments: str) -> str:
        """Run a Compose command, and return its standard output."""
        command = [*self.command, *arguments]
        done = subprocess.run(command, env=self.variables, capture_output=True, check=False)
        return done.stdout.decode(errors="replace")

    def run(self, *arguments: str) -> int:
        """Run a Compose command with its output on standard error, and return its exit status."""
        command = [*self.command, *arguments]
        return subprocess.run(command, env=self.variables, stdout=2, check=False).returncode


@contextmanager
def project(
    repository: Repository, name: str | None = None, /, **variables: object
) -> Iterator[Project]:
    with TemporaryDirectory(prefix="triton-parity-") as folder:
        yield Project(Path(folder), repository, variables, name)


class ComposeServer:
    """Triton in a container, used like EmbeddedServer. For a port of 0, Docker picks one."""

    def __init__(self, compose: Project, *, gpu: bool) -> None:
        self._compose, self._gpu = compose, gpu
        self._service = "triton" if gpu else "triton-cpu"
        self.url = f"http://127.0.0.1:{compose.variables['HTTP_PORT']}"
        port = compose.variables["GRPC_PORT"]
        self.grpc_url = f"grpc://127.0.0.1:{port}" if port != "0" else None

    def log(self) -> str:
        return self._compose.read(
            "logs", "--no-color", "--no-log-prefix", "--tail", "5000", self._service
        )

    def check_running(self) -> None:
        if not self._compose.read("ps", "--quiet", "--status", "running", self._service).strip():
            tail = server_log.tail(self.log())
            raise UnavailableError(f"Triton's container is not running. Its log ends:\n{tail}")

    def __enter__(self) -> Self:
        require_docker(gpu=self._gpu)
        # If this project is running already, `up` would replace its server and `down` stop it.
        if self._compose.read("--profile", "*", "ps", "--quiet", "--status", "running").strip():
            name = self._compose.name
            raise UnavailableError(
                f"The compose project '{name}' is running already.",
                f"Set another COMPOSE_PROJECT_NAME and --http-port, or stop it: "
                f"docker compose --project-name {name} down",
            )
        try:
            if self._compose.run("up", "--wait", self._service):
                self.check_running()
                raise UnavailableError("`docker compose up` failed; its output is above.")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._compose.run("--profile", "cpu", "down")
