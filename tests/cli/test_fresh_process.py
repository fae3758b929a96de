"""The installed commands in processes of their own, where pytest has imported nothing."""

import subprocess

from helpers import TOOL

MODEL = """
import sys

import torchvision
import yaml
from parts.widths import CLASSES

sys.modules["blocked_on_purpose"] = None


def build():
    return torchvision.models.shufflenet_v2_x0_5(num_classes=CLASSES)
"""


def run(folder, *words):
    return subprocess.run([TOOL, *map(str, words)], cwd=folder, capture_output=True, text=True)


def test_a_model_file_may_import_other_libraries(tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts" / "widths.py").write_text("CLASSES = 4")
    (tmp_path / "my_model.py").write_text(MODEL)
    done = run(tmp_path, "convert", "trace", "my_model.py:build")
    assert done.returncode == 0, done.stderr
    assert "output__0 FP32 [4]" in done.stdout
