"""A file that was captured on the CPU must run on a GPU."""

import pytest
import torch
from torch import nn
from torch.nn.utils import rnn

from triton_parity import convert
from triton_parity.core.errors import ModelError, UnavailableError
from triton_parity.core.signature import Signature, TensorSpec
from triton_parity.runtime.jit import graphs
from triton_parity.runtime.local import ModuleRunner


class Packs(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(4, 5, batch_first=True)

    def forward(self, x, lengths, **_):  # The keywords keep it from being scripted.
        packed = rnn.pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
        padded, kept = rnn.pad_packed_sequence(self.gru(packed)[0], batch_first=True)
        return padded.sum(1) / kept.to(x.device)[:, None]


class Folds(nn.Module):
    def forward(self, x, size):
        size *= 2
        return x.reshape(-1, size, 2)


class ScalesASize(nn.Module):
    def __init__(self):
        super().__init__()
        self.folds = Folds()

    def forward(self, x):
        steps = x.size(1)
        steps *= 4
        return x.reshape(-1, steps), self.folds(x, x.size(1))


SHAPES = {Packs: ["x=6,4", "lengths=():int64"], ScalesASize: "2..9,4"}
INPUTS = {
    Packs: lambda: (torch.randn(3, 6, 4), torch.tensor([2, 6, 3])),
    ScalesASize: lambda: (torch.randn(3, 7, 4),),
}


def publish(model, repo):
    return convert.trace(model, input_shape=SHAPES[type(model)], max_batch_size=4, repo=repo).path


def test_lengths_reach_the_packing_on_the_cpu(tmp_path):
    model, inputs = Packs(), INPUTS[Packs]()
    file = torch.jit.load(publish(model, tmp_path))
    graph = file.inlined_graph
    (packing,) = graph.findAllNodes("aten::_pack_padded_sequence")
    assert packing.inputsAt(1).node().kind() == "aten::cpu"
    torch.testing.assert_close(file(*inputs), model(*inputs))


def test_no_tensor_constant_is_written_into_a_size(tmp_path):
    file = torch.jit.load(publish(ScalesASize(), tmp_path))
    graph = file.inlined_graph
    for node in graph.findAllNodes("aten::mul_"):
        assert not torch.is_tensor(graphs.constant(node.inputsAt(1)))
    shapes = [each.shape for each in file(torch.empty(3, 7, 4, device="meta"))]
    assert shapes == [(3, 28), (3, 14, 2)]


@pytest.mark.cuda
@pytest.mark.parametrize("kind", SHAPES)
def test_the_file_runs_on_a_gpu(tmp_path, kind):
    model, inputs = kind(), INPUTS[kind]()
    file = torch.jit.load(publish(model, tmp_path), map_location="cuda")
    actual = file(*(each.cuda() for each in inputs))
    torch.testing.assert_close(actual, model(*inputs), check_device=False, atol=1e-2, rtol=1e-2)


def test_running_out_of_memory_is_no_fault_of_the_model():
    signature = Signature((TensorSpec("x", "FP32", (1,)),), (TensorSpec("y", "FP32", (1,)),))
    runner = ModuleRunner(lambda x: x.new_empty(2**60), signature, "greedy")
    with pytest.raises(UnavailableError, match="ran out of memory") as caught:
        runner.run({"x": torch.ones(1, 1).numpy()})
    assert not isinstance(caught.value, ModelError)
