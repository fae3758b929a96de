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


def _names(path: Path) -> list[str]:
    if path.is_dir():
        found = (*path.glob("bin/activate"), *path.glob("lib/python3.*/site-packages"))
        return [each.relative_to(path).as_posix() for each in found]
    names: list[str] = []
    try:
        with tarfile.open(path) as archive:
            for count, member in enumerate(archive):
                name = member.name.removeprefix("./")
                if name == "bin/activate" or (
                    "/site-packages" in name and not any("/site-packages" in n for n in names)
                ):
                    names.append(name)
                if len(names) == 2 or count > MAX_MEMBERS:
                    break
    except (tarfile.TarError, OSError, EOFError, zlib.error) as error:
        raise InputError(
            f"Cannot read the environment {path}: {error}.", "Pack it with conda-pack."
        ) from None
    return names


def check(path: Path, python: str | None) -> None:
    """Raise unless Triton can activate it, with a stub that was built for `python`."""
    names = _names(path)
    if "bin/activate" not in names:
        raise InputError(f"The environment {path} has no bin/activate.", "Pack it with conda-pack.")
    versions = [
        m[1] for name in names if (m := re.match(r"lib/python(3\.\d+)/site-packages", name))
    ]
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
