"""Running a compile job in the compose file's `convert` service."""

import ast
import logging
import os
import subprocess
import sys
import uuid
from pathlib import Path

from triton_parity.core import files
from triton_parity.core.errors import InputError
from triton_parity.core.repository.store import Repository
from triton_parity.core.triton.releases import DEFAULT, Release
from triton_parity.serve import compose

log = logging.getLogger(__name__)

# The first PyTorch image with torch 2.11, which this tool needs.
OLDEST = Release("26.02")
_INDEX_SETTINGS = ("index-url", "extra-index-url", "trusted-host", "proxy")


def require_supported_tag() -> None:
    """Refuse an image in which this tool cannot be installed, before Docker pulls it."""
    try:
        release = Release.parse(compose.tag())
    except InputError:
        return  # A custom image. Its version of torch is unknown.
    if release < OLDEST:
        raise InputError(
            f"NGC_TAG is {release}, and compiling needs {OLDEST} or later: the torch in earlier "
            "images is older than 2.11.",
            f"Set NGC_TAG to a later tag, such as {DEFAULT}, for the converter and the server.",
        )


def replay(job: Path, *, onnx: bool = False) -> int:
    """Run `convert replay` on the job's folder in a container, and return its exit status.

    With `onnx`, the container also installs the extra that runs an ONNX parent.
    """
    require_supported_tag()
    compose.require_docker(gpu=True)
    tag = compose.tag()
    log.info("Compiling in nvcr.io/nvidia/pytorch:%s-py3, which matches the server.", tag)
    wheels = files.cache_folder().resolve() / f"wheels-{tag}"
    wheels.mkdir(parents=True, exist_ok=True)
    options = ["--volume", f"{job.resolve()}:/job", "--volume", f"{wheels}:/wheels"]
    if onnx:
        options += ["-e", "TRITON_PARITY_EXTRAS=[onnx]"]
    settings = pip_settings()
    certificate = Path(settings["cert"]).expanduser() if "cert" in settings else None
    if certificate and certificate.exists():
        options += ["--volume", f"{certificate.resolve()}:/pip-cert:ro", "-e", "PIP_CERT=/pip-cert"]
    variables = compose.user_variables()
    variables |= {_variable(key): settings[key] for key in _INDEX_SETTINGS if key in settings}
    # Do not use COMPOSE_PROJECT_NAME: the `down` below would stop that project's server.
    name = f"triton-parity-job-{uuid.uuid4().hex[:12]}"
    with compose.project(Repository(job / "repository"), name, **variables) as project:
        try:
            return project.run("run", "--rm", "-T", *options, "convert", "replay", "/job")
        finally:
            project.run("--profile", "tools", "down", "--remove-orphans")


def pip_settings() -> dict[str, str]:
    """Return pip's index settings on this machine, from its variables and configuration files."""
    command = [sys.executable, "-m", "pip", "config", "list"]
    listed = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    configured = dict(line.split("=", 1) for line in listed.splitlines() if "=" in line)
    settings = {}
    for key in (*_INDEX_SETTINGS, "cert"):
        quoted = configured.get(f"install.{key}") or configured.get(f"global.{key}") or "''"
        value = os.environ.get(_variable(key)) or ast.literal_eval(quoted)
        if value:
            settings[key] = " ".join(value.split())
    return settings


def _variable(key: str) -> str:
    return f"PIP_{key.upper().replace('-', '_')}"
