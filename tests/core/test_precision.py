import pytest
import torch

from triton_parity.core import InputError
from triton_parity.core.precision import (
    BF16,
    FP16,
    FP32,
    INT8,
    PRECISIONS,
    coarsest,
    precision_named,
)
from triton_parity.runtime.jit.script_io import torch_type


@pytest.mark.parametrize("precision", [each for each in PRECISIONS if each.is_float], ids=str)
def test_torch_agrees_on_each_precisions_range_and_rounding(precision):
    dtype = torch_type(precision)
    assert precision.max == torch.finfo(dtype).max
    assert precision.rounding_error == torch.finfo(dtype).eps / 2
    near_zero = torch.tensor([0.9, 1.1], dtype=torch.float64) * precision.underflow_limit
    assert (near_zero.to(dtype) == 0).tolist() == [True, False]


def test_the_list_goes_from_coarse_to_fine():
    factors = [each.noise_factor for each in PRECISIONS]
    assert factors == sorted(factors, reverse=True)
    assert coarsest(FP32, BF16, FP16) is BF16
    assert coarsest(BF16, INT8) is INT8


def test_an_unknown_name_gets_a_suggestion():
    with pytest.raises(InputError, match="fp16"):
        precision_named("fp17")
