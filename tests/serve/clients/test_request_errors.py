"""An executor's errors reach a client as plain text, which must still read as the model's fault."""

import pytest
import torch

from triton_parity.core import ModelError
from triton_parity.core.triton import config as configs
from triton_parity.runtime.jit.executor import TorchScriptExecutor
from triton_parity.serve.clients.request_errors import Cause, cause_of

INPUTS = ("a__0", "b__1")


def declared(*names):
    return [{"name": name, "data_type": "TYPE_FP32", "dims": [3]} for name in names]


@pytest.mark.parametrize(
    ("returned", "inputs", "output", "words"),
    [
        pytest.param("a.view(7)", INPUTS, "y__0", "invalid for input", id="forward raises"),
        pytest.param("{'y': a}", INPUTS, "y__0", "dict", id="not a tensor"),
        pytest.param("a", INPUTS, "y__1", "y__1", id="missing output"),
        pytest.param("a.double()", INPUTS, "y__0", "FP64", id="wrong type"),
        pytest.param("a.sum()", INPUTS, "y__0", "scalar", id="scalar"),
        pytest.param("a[:1]", INPUTS, "y__0", "rows", id="too few rows"),
        pytest.param("a", ("a__0", "b__2"), "y__0", "b__2", id="input index too high"),
        pytest.param("a", ("a__0", "b__0"), "y__0", "b__0", id="input index repeated"),
    ],
)
def test_each_error_of_an_executor_is_a_model_fault(returned, inputs, output, words):
    class Model(torch.nn.Module):  # A class for each case: forward() can be defined only once.
        pass

    module = torch.jit.script(Model())
    module.define(f"def forward(self, a, b):\n    return {returned}\n")
    config = configs.new(max_batch_size=2, input=declared(*inputs), output=declared(output))
    request = {name: torch.ones(2, 3) for name in inputs}

    (error,) = TorchScriptExecutor(config, module).execute([request])

    assert isinstance(error, ModelError)
    assert words in error.message  # The case provoked the error that it is named for.
    assert cause_of(error.message) is Cause.MODEL_FAULT
