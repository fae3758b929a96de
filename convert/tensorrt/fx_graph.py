"""From a frozen TorchScript module to an FX graph whose operators carry the cast plan.

This rests on torch's private TorchScript-to-FX converter, which only this file touches.
"""

import operator
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._export import converter

from triton_parity.convert.tensorrt.job import Unsupported
from triton_parity.core.errors import first_line
from triton_parity.runtime.jit import graphs, script_io, size_passes
from triton_parity.runtime.jit.graphs import Graph, Node
from triton_parity.runtime.simulation import cast_plan

# torch's own operators on numbers would turn a variable size into a constant.
_ON_SIZES = {
    **{
        f"aten.{name}.int": getattr(operator, name)
        for name in ("add", "sub", "mul", "floordiv", "neg")
    },
    "aten.remainder.int": operator.mod,
}


class UnsupportedError(Exception):
    """The model cannot be exported as one fixed graph. TensorRT has not seen it."""

    def __init__(self, found: Sequence[Unsupported]) -> None:
        self.found = tuple(found)

    @classmethod
    def at(cls, operator: str, module: str, reason: str) -> "UnsupportedError":
        return cls([Unsupported(operator, module, reason, stage="export")])


def origin(node: fx.Node) -> dict[str, str]:
    """The module and the precision that the cast plan gave a node's operator."""
    return dict(node.meta.get("custom", {}))


def to_fx(module: script_io.Script) -> fx.GraphModule:
    """Convert a module from `castplan.planned`, whose graph is edited on the way."""
    graph = module.forward.graph
    _drop_assertions(graph)
    _refuse_control_flow(graph)
    size_passes.keep_as_numbers(graph)
    _split_tensor_lists(graph)
    for at, node in enumerate(n for n in graphs.walk(graph) if n.kind() == "prim::Constant"):
        # The converter makes attributes of these names, and `a.b` would clash with `a.b.1`.
        node.output().setDebugName(f"constant_{at}")
    lifted, names = converter.get_block_to_lifted_attrs(graph)
    with mock.patch.dict(converter.kind_to_standard_operators, {"aten::len": _length}):
        return _Converter(graph, {}, {}, lifted, {}, {}, names).convert()


def _length(value: Any) -> Any:
    """len() would fix the batch size."""
    return value.size(0) if hasattr(value, "size") else len(value)


class _Converter(converter.TS2FXGraphConverter):
    def convert_node(self, node: Node) -> None:
        # Before torch 2.13, reversed() gives an iterable here that is no iterator.
        last = next(iter(reversed(self.fx_graph.nodes)), None)
        module = graphs.path_of(node)
        try:
            super().convert_node(node)
        except RuntimeError as error:
            reason = first_line(error.__cause__ or error)
            raise UnsupportedError.at(node.kind(), module or "", reason) from None
        for made in reversed(self.fx_graph.nodes):
            if made is last:
                break
            made.target = _ON_SIZES.get(str(made.target), made.target)
            if precision := cast_plan.precision_of(node):
                made.meta["custom"] = {"module": module, "precision": precision}

    def convert_prim_Constant(self, node: Node) -> None:
        """torch's converter reads a device as a string, a bool as an int, and no complex number."""
        value = node.output().toIValue()
        if isinstance(value, torch.device | bool | complex):
            self.name_to_constant[node.output().debugName()] = value
        else:
            super().convert_prim_Constant(node)

    def convert_prim_device(self, node: Node) -> None:
        """The whole export is on the CPU, and is moved to the GPU afterwards."""
        self.name_to_constant[node.output().debugName()] = torch.device("cpu")


def _drop_assertions(graph: Graph) -> None:
    """A scripted model checks its input's rank and the like, which an engine does by itself."""
    for node in reversed(list(graphs.walk(graph))):
        if node.kind() == "prim::If" and not node.outputsSize():
            inner = [each for block in node.blocks() for each in graphs.walk(block)]
            if not any("!" in each.schema() or each.kind() == "prim::SetAttr" for each in inner):
                node.destroy()
    torch._C._jit_pass_dce(graph)


def _refuse_control_flow(graph: Graph) -> None:
    found = []
    for node in graphs.walk(graph):
        if node.kind() in graphs.CONTROL_FLOW:
            reason = "control flow that depends on the input"
            if line := graphs.source_line(node):
                reason += f", at {line}"
            module = graphs.path_of(node) or ""
            found.append(Unsupported(node.kind(), module, reason, stage="export"))
    if found:
        raise UnsupportedError(list(dict.fromkeys(found)))


def _split_tensor_lists(graph: Graph) -> None:
    """Freezing makes one constant of a list, such as an LSTM's weights, which FX cannot hold."""
    for node in graphs.walk(graph):
        if node.kind() != "prim::Constant":
            continue
        items = node.output().toIValue()
        if isinstance(items, list | tuple) and any(torch.is_tensor(item) for item in items):
            with graph.insert_point_guard(node):
                constants = [graph.insertConstant(item) for item in items]
                made = graph.insertNode(graph.create("prim::ListConstruct", constants))
            node.output().replaceAllUsesWith(made.output().setType(node.output().type()))
            node.destroy()
