"""Graph passes that let a file captured on the CPU run on any device.

Loading onto a GPU moves the weights and the tensor constants. Sizes stay on the CPU.
"""

import torch

from triton_parity.runtime.jit import graphs, size_passes
from triton_parity.runtime.jit.graphs import Graph, Node
from triton_parity.runtime.jit.script_io import Script

# For each operator, the argument that it takes on the CPU only.
_CPU_ARGUMENTS = {"_pack_padded_sequence": "lengths", "tensor_split": "tensor_indices_or_sections"}
_IN_PLACE_ARITHMETIC = {"add_", "sub_", "mul_", "div_", "floor_divide_", "remainder_", "pow_"}


def make_portable(module: Script, *, traced: bool) -> None:
    """Edit the graphs so that tensors follow the input's device, unless needed on the CPU."""
    graphs.follow_input_device(module)
    for _, graph in graphs.methods(module):
        if any(map(_may_write_into_a_size, graphs.walk(graph))):
            size_passes.keep_as_numbers(graph)
        for node in graphs.walk(graph):
            if _may_write_into_a_size(node):
                _use_a_plain_number(graph, node)
            elif graphs.operator(node) in _CPU_ARGUMENTS:
                _move_cpu_argument(graph, node)
            elif traced and graphs.operator(node) == "_pad_packed_sequence":
                _move_lengths_back(graph, node)


def _may_write_into_a_size(node: Node) -> bool:
    if graphs.operator(node) not in _IN_PLACE_ARITHMETIC:
        return False
    target = node.inputsAt(0)
    return graphs.is_tensor(target) and not target.type().dim()


def _use_a_plain_number(graph: Graph, node: Node) -> None:
    """Turn the 2 of `n *= 2` back into a number, where `n` is a size passed in as a CPU tensor."""
    known = graphs.constant(node.inputsAt(1))
    if isinstance(known, torch.Tensor) and known.dim() == 0:
        known = known.item()
    if isinstance(known, int | float) and graphs.is_tensor(node.inputsAt(1)):
        with graph.insert_point_guard(node):
            operands = list(node.inputs())
            operands[1] = graph.insertConstant(known)
            node.output().replaceAllUsesWith(graphs.insert(graph, node.kind(), operands))
        node.destroy()


def _move_cpu_argument(graph: Graph, node: Node) -> None:
    value = graphs.named_inputs(node).get(_CPU_ARGUMENTS[graphs.operator(node)])
    if value is not None and value.node().kind() != "aten::cpu":
        with graph.insert_point_guard(node):
            node.replaceInputWith(value, graphs.insert(graph, "aten::cpu", [value]))


def _move_lengths_back(graph: Graph, node: Node) -> None:
    """Move an unpacked sequence's lengths to the input's device. Unpacking returns them on the
    CPU, but the tensors that they are combined with now follow the input."""
    padded, lengths = node.outputs()
    if not lengths.uses():
        return
    with graphs.after(graph, node):
        device = graphs.insert(graph, "prim::device", [padded], torch._C.DeviceObjType.get())
        none, false = graph.insertConstant(None), graph.insertConstant(False)
        moved = graphs.insert(graph, "aten::to", [lengths, device, none, false, false])
    lengths.replaceAllUsesAfterNodeWith(moved.node(), moved)
