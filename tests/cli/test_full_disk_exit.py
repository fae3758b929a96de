"""A command that hits a full disk prints one line and exits 3."""

import errno
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from helpers import TOOL

from triton_parity.core import InputError, files

FULL = Path("/dev/full")
pytestmark = pytest.mark.skipif(not FULL.exists(), reason="needs /dev/full")


def over_quota(_):
    raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))


def copy_a_tree(folder):
    (folder / "from").mkdir()
    (folder / "from" / "file").write_text("text")
    (folder / "to").mkdir()
    (folder / "to" / "file").symlink_to(FULL)
    shutil.copytree(folder / "from", folder / "to", dirs_exist_ok=True)


def save_with_torch(_):
    with FULL.open("wb", buffering=0) as file:
        torch.save(torch.ones(100_000), file)


def blame_the_input(_):
    try:
        FULL.write_text("text")
    except OSError:
        raise InputError("The model cannot be read.", "Check the path.") from None


WRITES = {
    "plain": lambda _: FULL.write_text("text"),
    "ours": lambda _: files.write_text(FULL, "text"),
    "quota": over_quota,
    "copytree": copy_a_tree,
    "torch": save_with_torch,
    "mislabelled": blame_the_input,
}


@pytest.mark.parametrize("name", WRITES)
def test_a_failed_write_is_one_line_however_it_is_wrapped(cli, monkeypatch, tmp_path, name):
    monkeypatch.setattr("triton_parity.serve.compose.export", WRITES[name])
    done = cli("serve", "--export-compose", tmp_path)
    assert done.code == 3
    (line,) = done.err.splitlines()
    assert os.strerror(errno.EDQUOT if name == "quota" else errno.ENOSPC) in line
    assert "Free some space" in line


def test_results_on_a_full_disk():
    with FULL.open("w") as full:
        done = subprocess.run([TOOL, "--version"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 3
    (line,) = done.stderr.splitlines()
    assert os.strerror(errno.ENOSPC) in line


def test_the_error_itself_on_a_full_disk():
    with FULL.open("w") as full:
        assert subprocess.run([TOOL, "--version"], stdout=full, stderr=full).returncode == 3
