"""Packages that conflict with this project's, each in a virtual environment of its own."""

import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from filelock import FileLock

FOLDER = Path(os.environ["TRITON_PARITY_CACHE"], "test-environments")
PACKAGES = {"kserve": "kserve==0.21.0", "mlserver": "mlserver==1.7.0"}


def variables():
    """This process's variables, without those that point into the main environment."""
    kept = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    return kept | {"PIP_CONSTRAINT": os.devnull, "OTEL_SDK_DISABLED": "true"}


def python_with(package):
    """The Python of an environment that has this package. Skips the test if it cannot be built."""
    folder = FOLDER / f"{package}-{sys.implementation.cache_tag}"
    python, marker = folder / "bin" / "python", folder / PACKAGES[package]
    FOLDER.mkdir(parents=True, exist_ok=True)
    with FileLock(FOLDER / f"{package}.lock"):
        if not marker.exists():
            venv.create(folder, clear=True, symlinks=True, with_pip=True)
            command = [python, "-m", "pip", "install", "--quiet", "--no-compile", PACKAGES[package]]
            done = subprocess.run(command, env=variables(), capture_output=True, text=True)
            if done.returncode:
                pytest.skip(f"pip cannot install {package}: {done.stderr.strip()[-300:]}")
            marker.touch()
    return python
