"""Packed Python environments, which the Python backend takes through EXECUTION_ENV_PATH."""

import re
import tarfile
import zlib
from pathlib import Path

from triton_parity.core.errors import InputError
from triton_parity.core.triton.config import Config, parameters

KEY = "EXECUTION_ENV_PATH"
MODEL_FOLDER = "$$TRITON_MODEL_DIRECTORY"
MAX_MEMBERS = 2_000_000
_ACTIVATE = "bin/activate"


def _key_paths(path: Path) -> list[str]:
    """Return the activation script and a path in site-packages, where the environment has them."""
    if path.is_dir():
        paths = (*path.glob(_ACTIVATE), *path.glob("lib/python3.*/site-packages"))
        return [each.relative_to(path).as_posix() for each in paths]
    names: list[str] = []
    try:
        with tarfile.open(path) as archive:
            for count, member in enumerate(archive):
                name = member.name.removeprefix("./")
                has_packages = any("/site-packages" in each for each in names)
                if name == _ACTIVATE or ("/site-packages" in name and not has_packages):
                    names.append(name)
                if len(names) == 2 or count > MAX_MEMBERS:
                    break
    except (tarfile.TarError, OSError, EOFError, zlib.error) as error:
        message = f"Cannot read the environment {path}: {error}."
        raise InputError(message, "Pack it with conda-pack.") from None
    return names


def check(path: Path, python: str | None) -> None:
    """Raise InputError unless Triton can activate the environment with this version of Python."""
    names = _key_paths(path)
    if _ACTIVATE not in names:
        raise InputError(f"The environment {path} has no bin/activate.", "Pack it with conda-pack.")
    matches = (re.match(r"lib/python(3\.\d+)/site-packages", name) for name in names)
    versions = [match[1] for match in matches if match]
    if python and versions and python not in versions:
        raise InputError(
            f"The environment {path} has Python {versions[0]}, and the server's stub needs "
            f"{python}: the load would hang, or fail to find its modules.",
            f"Pack it again with --python {python}.",
        )


def check_model(config: Config, folder: Path, python: str | None) -> None:
    """Check the environment that a model's config names, if it lies in the model's folder."""
    path = parameters(config).get(KEY, "")
    if path.startswith(MODEL_FOLDER):
        own_stub = (folder / "triton_python_backend_stub").exists()
        check(folder / path.removeprefix(MODEL_FOLDER).lstrip("/"), None if own_stub else python)
    elif path.startswith("$"):
        raise InputError(f"{KEY} is '{path}'.", f"Begin it with {MODEL_FOLDER}.")
