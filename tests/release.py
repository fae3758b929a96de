"""The released code, exported from git and run in a separate process."""

import io
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

COMMIT = "f59f58f"
ROOT = Path(__file__).parents[1]
PACKAGES = ("core", "runtime", "serve", "validate", "convert", "deploy", "cli", "data")

# The editable install can supply any module that the export lacks, so each one's origin is checked.
_CHECK_ORIGIN = """
import atexit, os, sys

@atexit.register
def check_origin():
    for name, module in list(sys.modules.items()):
        if name.startswith("triton_parity.") and not module.__file__.startswith({folder!r}):
            print(name, "is not the release's:", module.__file__, file=sys.stderr, flush=True)
            os._exit(99)
"""


def export(folder):
    """Unpack the release into `folder`, or skip the test if the clone lacks its commit."""
    if not shutil.which("git"):
        pytest.skip("needs git")
    archive = subprocess.run(["git", "archive", COMMIT], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs the commit {COMMIT}, which is not in this clone")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder / "source", filter="data")
    (folder / "triton_parity").mkdir()
    for package in PACKAGES:
        (folder / "triton_parity" / package).symlink_to(folder / "source" / package)
    return folder


def run_python(code, *arguments, release=None, cwd=None, variables=None):
    """Run `code` with today's package, or with the exported `release`, and return its output."""
    environment = os.environ | (variables or {})
    if release:
        environment["PYTHONPATH"] = os.pathsep.join([str(release), str(ROOT / "tests")])
        code = _CHECK_ORIGIN.format(folder=str(release)) + code
    command = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, f"{arguments}\n{done.stdout}\n{done.stderr}"
    return done.stdout
