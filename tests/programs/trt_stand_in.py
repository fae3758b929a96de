"""`python trt_stand_in.py JOB`: the whole compile worker on a CPU, with only the engine replaced.

Torch-TensorRT's partitioner and converters make the real network. In the engine's place, an opaque
operator runs that part of the graph in PyTorch, and checks its inputs against the profile.
Saving, loading and the check before publishing all run as they are. No TensorRT engine is built.
"""

import copy
import sys
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils import _pytree as pytree

from triton_parity.convert.tensorrt import build, library, network, worker

torch_tensorrt = library.import_library()

from torch_tensorrt.dynamo import _compiler  # noqa: E402
from torch_tensorrt.dynamo.conversion import _conversion  # noqa: E402
from torch_tensorrt.dynamo.conversion._TRTInterpreter import TRTInterpreter  # noqa: E402


@dataclass
class Part:
    """A part of the graph, with what its network says of its inputs and outputs."""

    graph: torch.nn.Module
    specs: list
    input_names: list[str]
    output_names: list[str]


PARTS: list[Part] = []


def add_part(module, inputs, settings):
    graph = copy.deepcopy(module)
    types = _conversion.infer_module_output_dtypes(module, truncate_double=True)
    interpreter = TRTInterpreter(module, inputs, output_dtypes=types, compilation_settings=settings)
    interpreter._construct_trt_network_def()
    net = interpreter.ctx.net
    input_names = [net.get_input(index).name for index in range(net.num_inputs)]
    output_names = [net.get_output(index).name for index in range(net.num_outputs)]
    PARTS.append(Part(graph, list(inputs), input_names, output_names))
    return len(PARTS) - 1


@torch.library.custom_op("stand_in::run", mutates_args=())
def run(inputs: list[torch.Tensor], number: int) -> list[torch.Tensor]:
    part, arguments = PARTS[number], []
    for tensor, spec in zip(inputs, part.specs, strict=True):
        sizes = tensor.reshape(-1).tolist() if spec.is_shape_tensor else list(tensor.shape)
        if isinstance(spec.shape, dict):
            bounds = zip(spec.shape["min_shape"], sizes, spec.shape["max_shape"], strict=True)
            assert all(low <= size <= high for low, size, high in bounds), "outside the profile"
        else:
            assert sizes == list(spec.shape), "outside the profile"
        arguments.append(sizes[0] if spec.is_shape_tensor else tensor)
    outputs = pytree.tree_leaves(part.graph(*arguments))
    assert len(outputs) == len(part.output_names), "the network lacks an output"
    return [torch.as_tensor(each).clone() for each in outputs]


class StandIn(torch.nn.Module):
    """Takes and returns what TorchTensorRTModule does."""

    def __init__(self, number):
        super().__init__()
        self.number = number

    def set_output_tensors_as_unowned(self, _enabled):
        pass

    def forward(self, *inputs):
        tensors = [each if torch.is_tensor(each) else torch.tensor(each) for each in inputs]
        outputs = run(tensors, self.number)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


def convert_module(module, inputs, settings, **_):
    return StandIn(add_part(module, inputs, settings))


def build_plan(module, inputs, settings, **_):
    number = add_part(module, inputs, settings)
    return SimpleNamespace(serialized_engine=str(number).encode(), aliased_io={})


def load_plan(serialized_engine, input_binding_names, output_binding_names):
    part = PARTS[int(serialized_engine)]
    assert (part.input_names, part.output_names) == (input_binding_names, output_binding_names)
    return StandIn(int(serialized_engine))


environment = {"gpu": "no GPU", "libraries": network.libraries()}
with (
    mock.patch.object(worker, "_require_tools"),
    mock.patch.object(build, "DEVICE", "cpu"),
    mock.patch.object(build, "environment", return_value=environment),
    mock.patch.object(_compiler, "to_torch_device", return_value="cpu"),
    mock.patch.object(_compiler, "convert_module", convert_module),
    mock.patch.object(_compiler, "interpret_module_to_result", build_plan),
    mock.patch.object(torch_tensorrt.runtime, "TorchTensorRTModule", load_plan),
):
    for folder in sys.argv[1:]:
        worker.main(Path(folder))
