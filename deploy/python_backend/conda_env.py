"""Packing a handler's dependencies with conda-pack, for the server's version of Python."""

import logging
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from triton_parity.convert import publishing
from triton_parity.core import files
from triton_parity.core.errors import InputError, UnavailableError, first_line, missing_extra
from triton_parity.core.triton import python_env

log = logging.getLogger(__name__)


def pack_environment(requirements: files.StrPath, output: files.StrPath, *, python: str) -> Path:
    """Build and pack a conda-forge environment for a Python model, and return `output`.

    Args:
        requirements: A requirements file, which pip installs.
        output: The .tar.gz file to write.
        python: The server's version of Python, such as "3.12".
    """
    requirements_file = files.require_file(requirements, "requirements file").resolve()
    if not re.fullmatch(r"3\.[0-9]{1,2}", python):
        raise InputError(f"--python takes a version such as 3.12, not '{python}'.")
    if sys.platform != "linux":
        raise UnavailableError("An environment for Triton must be packed on Linux.")
    manager = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if manager is None:
        raise UnavailableError("Packing needs micromamba or conda on the PATH.", "Install one.")
    try:
        import conda_pack
    except ImportError:
        raise missing_extra("conda-pack", "pack") from None
    log.info("Packing %s for Python %s. This takes a minute or so.", requirements, python)
    with publishing.workspace() as work:
        prefix = work / "environment"
        create = [manager, "create", "--yes", "--prefix", str(prefix)]
        channel = ["--override-channels", "--channel", "conda-forge"]
        _run([*create, *channel, f"python={python}", "pip"], requirements_file)
        # Triton's stub needs numpy, and corrupts arrays under numpy 2. Python 3.13 has no numpy 1.
        numpy = "numpy<2" if int(python.removeprefix("3.")) < 13 else "numpy"
        pip = [str(prefix / "bin" / "python"), "-m", "pip"]
        _run([*pip, "install", "-r", str(requirements_file), numpy], requirements_file)
        packed = work / "packed.tar.gz"
        try:
            conda_pack.pack(
                prefix=str(prefix), output=str(packed), compress_level=1, ignore_missing_files=True
            )
        except conda_pack.CondaPackException as error:
            raise UnavailableError(f"conda-pack failed: {first_line(error)}") from None
        python_env.check(packed, python)
        # Copy the file: conda-pack gives it permissions that keep the server's user out.
        with files.replacing(output) as temporary:
            shutil.copyfile(packed, temporary)
    return Path(output)


def _run(command: list[str], requirements: Path) -> None:
    # Hide the user's own packages, or pip would count them as installed.
    hidden = ("PYTHONPATH", "PIP_CONSTRAINT")
    variables = {name: value for name, value in os.environ.items() if name not in hidden}
    done = subprocess.run(
        command,
        cwd=requirements.parent,
        env=variables | {"PYTHONNOUSERSITE": "True"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode:
        tail = "".join(f"\n  {line}" for line in (done.stderr or done.stdout).splitlines()[-5:])
        raise UnavailableError(
            f"{Path(command[0]).name} could not build the environment:{tail}",
            f"Check {requirements}.",
        )
