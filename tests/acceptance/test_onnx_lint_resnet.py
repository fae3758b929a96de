"""Lint on the ResNet-20, as other people's exporters and quantisers write it."""

import numpy as np
import pytest
from int8_recipes import export, put, quantise

from triton_parity import validate
from triton_parity.core.repository.store import Repository

pytestmark = pytest.mark.acceptance


def test_only_the_recipes_with_8_bit_integer_kernels_are_warned_of(resnet, tmp_path):
    import torch

    repo = tmp_path / "models"
    repo.mkdir()
    (repo / "pt").symlink_to(resnet.repo / "pt")
    samples = np.random.default_rng(0).standard_normal((8, 3, 32, 32), np.float32)
    model = torch.jit.load(Repository(repo).get("pt").path)
    source = export(model, [samples], tmp_path / "fp32.onnx")
    put(repo, "fp32", source)
    for recipe in ("uint8", "7-bit", "qoperator", "defaults", "tensorrt", "dynamic"):
        put(repo, recipe, quantise(source, tmp_path / f"{recipe}.onnx", recipe, samples))
    assert {(each.model, each.rule) for each in validate.lint(repo)} == {
        ("uint8", "onnx-int8-saturation"),
        ("qoperator", "onnx-int8-saturation"),
        ("defaults", "onnx-int8-saturation"),
        ("dynamic", "rows-mixed"),
    }
