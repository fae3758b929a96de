"""Publishes a file, and is killed with SIGKILL at its Nth rename."""

import os
import shutil
import signal
import sys
from pathlib import Path

from triton_parity.convert import publishing
from triton_parity.core.repository.manifest import Manifest
from triton_parity.core.repository.store import Repository

version, repo, renames_left = Path(sys.argv[1]), Repository(sys.argv[2]), int(sys.argv[3])


def count(event, _):
    global renames_left
    if event != "os.rename":
        return
    renames_left -= 1
    if renames_left < 0:
        os.kill(os.getpid(), signal.SIGKILL)


file = Path(shutil.copy(version / "model.pt", repo.path.parent))
sys.addaudithook(count)
publishing.publish(publishing.Target(repo, "pt"), file, Manifest.read(version / "manifest.json"))
