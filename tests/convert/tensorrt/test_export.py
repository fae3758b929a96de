"""The export for TensorRT, which needs no Torch-TensorRT. Acceptance runs it on newer torch too."""

import networks
import pytest
import torch
import trt_models
from torch import nn
from torch.utils import _pytree as pytree

from triton_parity import convert
from triton_parity.convert.exporting import programs, shape_profile
from triton_parity.convert.exporting.unsupported import UnsupportedError
from triton_parity.core import shape_syntax
from triton_parity.core.datasets import synthetic
from triton_parity.core.precision import FP16
from triton_parity.core.signature import Signature
from triton_parity.runtime.jit import script_io
from triton_parity.runtime.simulation import simulate


def exported(artifact):
    return programs.program_of(artifact, artifact.signature, FP16)


@pytest.mark.parametrize("name", [name for name in trt_models.CASES if name != "scaled_size"])
def test_the_export_and_the_simulated_model_equal_the_model_at_both_ends(tmp_path, name):
    artifact = trt_models.trace(name, tmp_path)
    program, signature = exported(artifact), artifact.signature
    assert "float16" in str(program.graph)
    model = script_io.load(artifact.path)
    # An engine has no guards either: it takes whatever its profile admits.
    variants = (program.module(check_guards=False), simulate.build(artifact.path))
    for count, fractions in ((1, (0,)), (signature.batch_limit, (1, 0.6))):
        arrays = synthetic.random_inputs(signature.inputs, count, fractions=fractions)
        inputs = [torch.from_numpy(array) for array in arrays.values()]
        outputs = pytree.tree_leaves(model(*inputs))
        for variant in variants:
            for actual, expected in zip(pytree.tree_leaves(variant(*inputs)), outputs, strict=True):
                assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
                # Ten times FP16's rounding error.
                assert (actual - expected).norm() < 10 * 2**-11 * expected.norm()


def test_the_profile_has_only_sizes_on_the_steps():
    signature = Signature((shape_syntax.parse_input("3,32..64/32,9..73/8"),), (), 2)
    assert shape_profile.profile(signature) == [((1, 3, 32, 9), (2, 3, 64, 25), (2, 3, 64, 73))]


def test_a_size_that_the_export_cannot_follow_is_its_own_failure(tmp_path):
    with pytest.raises(UnsupportedError) as caught:
        exported(trt_models.trace("scaled_size", tmp_path))
    (unsupported,) = caught.value.operators
    assert (unsupported.stage, unsupported.operator) == ("export", "aten::Int")


def test_control_flow_is_the_exports_failure(tmp_path):
    artifact = convert.trace(
        networks.LoopsOverRows(), input_shape="6", max_batch_size=4, repo=tmp_path
    )
    with pytest.raises(UnsupportedError) as caught:
        exported(artifact)
    assert {(each.stage, each.operator) for each in caught.value.operators} == {
        ("export", "prim::Loop")
    }


def test_a_graph_that_holds_for_only_some_sizes_is_refused():
    class Short(nn.Module):
        def forward(self, x):
            return x * 2 if x.size(1) < 20 else x

    signature = Signature((shape_syntax.parse_input("x=4..32"),), ())
    program = torch.export.export(
        Short(), (torch.ones(1, 8),), dynamic_shapes=shape_profile.dynamic_shapes(signature)
    )
    with pytest.raises(UnsupportedError) as caught:
        shape_profile.require_declared_sizes(program, signature)
    assert "is 4..19, and 4..32 is declared" in caught.value.operators[0].reason


def test_an_exported_source_keeps_its_steps(tmp_path):
    height, width = (torch.export.Dim(name, min=2, max=8) for name in ("height", "width"))
    program = torch.export.export(
        trt_models.Skip(),
        (torch.ones(1, 3, 12, 16),),
        dynamic_shapes=({2: 4 * height, 3: 8 * width},),
    )
    torch.export.save(program, tmp_path / "skip.pt2")
    (spec,) = convert.trace(tmp_path / "skip.pt2", repo=tmp_path / "models").signature.inputs
    assert spec.sizes[1:] == (range(8, 33, 4), range(16, 65, 8))


def test_a_size_that_cannot_stay_variable_is_named(tmp_path):
    model = nn.LSTM(4, 5, batch_first=True)
    artifact = convert.trace(model, input_shape="input=2..20,4", repo=tmp_path)
    with pytest.raises(UnsupportedError) as caught:
        exported(artifact)
    assert "dimension 1 of 'input' variable" in caught.value.operators[0].reason
