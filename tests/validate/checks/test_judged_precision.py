"""The precision at which a candidate is judged, with BF16 on either side."""

import copy

import pytest
import torch
from helpers import failed

from triton_parity import convert, validate
from triton_parity.validate import DataOptions, Location, Policy


class InBf16(torch.nn.Module):
    def __init__(self, model, factor=1.0, returns=torch.float32):
        super().__init__()
        self.model, self.factor = copy.deepcopy(model).bfloat16(), factor
        self.returns = returns

    def forward(self, x):
        return self.model(x.bfloat16()).to(self.returns) * self.factor


class InHalf(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x).half()


@pytest.fixture(scope="module")
def judge(shapes, tmp_path_factory):
    repo = tmp_path_factory.mktemp("bf16")
    for name, model in (
        ("fp32", shapes.model),
        ("bf16", InBf16(shapes.model)),
        ("half", InHalf(shapes.model)),
        ("bf16_half", InBf16(shapes.model, returns=torch.float16)),
        ("scaled", InBf16(shapes.model, 1.2)),
    ):
        options = {"input_shape": "3,32,32", "max_batch_size": 4, "preprocessing": shapes.steps}
        convert.trace(model, name=name, repo=repo, **options)

    def run(reference, candidate, precision=None):
        (result,) = validate.compare(
            reference,
            candidate,
            data=shapes.data,
            data_options=DataOptions(limit=64),
            location=Location(repo, "local"),
            policy=Policy(precision=precision),
        ).candidates
        return result

    return run


@pytest.mark.parametrize(
    "pair", [("fp32", "bf16"), ("bf16", "fp32"), ("bf16", "bf16"), ("half", "bf16_half")]
)
def test_bf16_on_either_side_sets_the_limits(judge, pair):
    result = judge(*pair)
    assert result.precision == "bf16"
    # The two were traced apart, so their weights' hashes differ.
    assert failed(result) - {"lineage"} == set()


@pytest.mark.parametrize("reference", ["fp32", "bf16"])
def test_a_fault_in_a_bf16_model_still_fails(judge, reference):
    assert "typical-error" in failed(judge(reference, "scaled"))


def test_bf16_fails_where_fp16_is_asked_for(judge):
    assert "typical-error" in failed(judge("fp32", "bf16", "fp16"))
