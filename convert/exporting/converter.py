"""Converting a frozen TorchScript module to an FX graph whose operators carry the cast plan.

Only this file uses torch's private TorchScript-to-FX converter.
"""

import operator
import re
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._export import converter

from triton_parity.convert.exporting import marks
from triton_parity.convert.exporting.unsupported import Unsupported, UnsupportedError
from triton_parity.core.errors import first_line
from triton_parity.runtime.jit import graphs, script_io, size_passes
from triton_parity.runtime.jit.graphs import Graph, Node
from triton_parity.runtime.simulation import cast_plan

# torch's own operators on numbers would turn a variable size into a constant.
_ON_SIZES = {
    "aten.add.int": operator.add,
    "aten.sub.int": operator.sub,
    "aten.mul.int": operator.mul,
    "aten.floordiv.int": operator.floordiv,
    "aten.neg.int": operator.neg,
    "aten.remainder.int": operator.mod,
}


def to_fx(module: script_io.Script) -> fx.GraphModule:
    """Convert a module from `cast_plan.load_planned`. This edits the module's graph."""
    graph = module.forward.graph
    _drop_assertions(graph)
    _refuse_control_flow(graph)
    size_passes.keep_as_numbers(graph)
    _split_tensor_lists(graph)
    constants = (node for node in graphs.walk(graph) if node.kind() == "prim::Constant")
    for index, node in enumerate(constants):
        # The converter makes attributes of these names, and `a.b` would clash with `a.b.1`.
        node.output().setDebugName(f"constant_{index}")
    lifted, names = converter.get_block_to_lifted_attrs(graph)
    with mock.patch.dict(converter.kind_to_standard_operators, {"aten::len": _length}):
        return _Converter(graph, {}, {}, lifted, {}, {}, names).convert()


def _length(value: Any) -> Any:
    """Replace len(), which would turn a variable batch size into a constant."""
    return value.size(0) if hasattr(value, "size") else len(value)


class _Converter(converter.TS2FXGraphConverter):
    def convert_node(self, node: Node) -> None:
        # Before torch 2.13, reversed() returns an iterable here, not an iterator.
        last = next(iter(reversed(self.fx_graph.nodes)), None)
        module = graphs.path_of(node)
        try:
            super().convert_node(node)
        except RuntimeError as error:
            reason = first_line(error.__cause__ or error)
            raise UnsupportedError.of(node.kind(), reason, module or "") from None
        for added in reversed(self.fx_graph.nodes):
            if added is last:
                break
            added.target = _ON_SIZES.get(str(added.target), added.target)
            _keep_resize_whole(added)
            if precision := cast_plan.precision_of(node):
                marks.mark(added, module or "", precision)

    def convert_prim_Constant(self, node: Node) -> None:
        """Keep devices, bools and complex numbers, which torch's converter misreads or rejects."""
        value = node.output().toIValue()
        if isinstance(value, torch.device | bool | complex):
            self.name_to_constant[node.output().debugName()] = value
        else:
            super().convert_prim_Constant(node)

    def convert_prim_device(self, node: Node) -> None:
        """Answer "cpu": the whole export runs there, and is moved to the GPU afterwards."""
        self.name_to_constant[node.output().debugName()] = torch.device("cpu")


def _keep_resize_whole(node: fx.Node) -> None:
    """Give a resize the overload that an export of the model has. torch would take the traced one
    apart, and the cast plan would then round its pixel coordinates."""
    if not re.fullmatch(r"aten\._?upsample_\w+\.default", str(node.target)) or node.kwargs:
        return
    assert isinstance(node.target, torch._ops.OpOverload)
    whole = node.target.overloadpacket.vec
    count = len(whole._schema.arguments) - 1  # Its last one holds all the scales.
    if all(scale is None for scale in node.args[count:]):
        node.target, node.args = whole, (*node.args[:count], None)


def _drop_assertions(graph: Graph) -> None:
    """Remove a scripted model's input checks, such as of the rank. An engine makes its own."""
    for node in reversed(list(graphs.walk(graph))):
        if node.kind() != "prim::If" or node.outputsSize():
            continue
        inner = [each for block in node.blocks() for each in graphs.walk(block)]
        if not any(graphs.is_in_place(each) or each.kind() == "prim::SetAttr" for each in inner):
            node.destroy()
    graphs.remove_dead_code(graph)


def _refuse_control_flow(graph: Graph) -> None:
    unsupported = []
    for node in graphs.walk(graph):
        if node.kind() in graphs.CONTROL_FLOW:
            reason = "control flow that depends on the input"
            if line := graphs.source_line(node):
                reason += f", at {line}"
            module = graphs.path_of(node) or ""
            unsupported.append(Unsupported(node.kind(), module, reason, stage="export"))
    if unsupported:
        raise UnsupportedError(list(dict.fromkeys(unsupported)))


def _split_tensor_lists(graph: Graph) -> None:
    """Split each constant list of tensors, such as an LSTM's weights, which FX cannot hold."""
    for node in graphs.walk(graph):
        if node.kind() != "prim::Constant":
            continue
        items = node.output().toIValue()
        if isinstance(items, list | tuple) and any(torch.is_tensor(item) for item in items):
            with graph.insert_point_guard(node):
                constants = [graph.insertConstant(item) for item in items]
                rebuilt = graph.insertNode(graph.create("prim::ListConstruct", constants))
            node.output().replaceAllUsesWith(rebuilt.output().setType(node.output().type()))
            node.destroy()
