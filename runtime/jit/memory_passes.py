"""Making a frozen graph kinder to memory, without changing what it computes."""

import functools
from typing import Any

import torch

from triton_parity.runtime.jit import graphs
from triton_parity.runtime.jit.graphs import Graph, Node, Value

_ADD = """
def add(x: Tensor, y: Tensor) -> Tensor:
    return x.add_(y) if x.shape == y.shape and x.dtype == y.dtype else x + y
"""
# Each returns memory that nothing else refers to.
_FRESH = {"_convolution", "convolution", "conv2d", "linear", "add"}


@functools.cache
def _snippets() -> Any:
    return torch.jit.CompilationUnit(_ADD)


def reuse_memory(graph: Graph) -> None:
    """Let a ReLU or a sum write into an operand that nothing else reads."""

    def spare(value: Value, user: Node) -> bool:
        maker = value.node()
        if len(value.uses()) != 1 or maker.owningBlock() != user.owningBlock():
            return False
        return graphs.operator(maker) in _FRESH or value.unique() in made

    made: set[int] = set()
    for node in graphs.walk(graph):
        name, operands = graphs.operator(node), list(node.inputs())
        tensors = [value for value in operands if graphs.is_tensor(value)]
        free = [value for value in tensors if name in ("relu", "add") and spare(value, node)]
        if not free or (name == "add" and (len(tensors) != 2 or graphs.constant(operands[2]) != 1)):
            continue
        with graph.insert_point_guard(node):
            if name == "relu":
                result = graph.insertNode(graph.create("aten::relu_", free)).output()
            else:
                other = tensors[tensors[0].unique() == free[0].unique()]
                (result,) = graph.insertGraph(_snippets().add.graph, [free[0], other])
        for each in (result.node(), *(n for b in result.node().blocks() for n in b.nodes())):
            each.copyAttributes(node)
        made.add(result.unique())
        node.output().replaceAllUsesWith(result)
        node.destroy()


def use_channels_last(graph: Graph) -> bool:
    """Returns false, and changes nothing, if there is nothing to gain or it is not safe.

    A `view` fails on that layout, so each becomes a `reshape`, which may copy. That is the same
    only where nothing writes through the view.
    """
    nodes = list(graphs.walk(graph))
    views = [node for node in nodes if graphs.operator(node) == "view"]
    convolutions = [
        (node, weight)
        for node in nodes
        if graphs.operator(node) in ("_convolution", "convolution", "conv2d")
        if isinstance(weight := graphs.constant(node.inputsAt(1)), torch.Tensor)
        if weight.dim() == 4
    ]
    strided = any(graphs.operator(node) in ("view_as", "as_strided") for node in nodes)
    by_shape = all(view.inputsAt(1).type().kind() == "ListType" for view in views)
    if not convolutions or strided or not by_shape or not all(map(_only_read, views)):
        return False
    for node, weight in convolutions:
        with graph.insert_point_guard(node):
            moved = torch.empty_like(weight, memory_format=torch.channels_last).copy_(weight)
            node.replaceInput(1, graph.insertConstant(moved))
    for view in views:
        with graph.insert_point_guard(view):
            reshape = graph.insertNode(graph.create("aten::reshape", list(view.inputs())))
        view.output().replaceAllUsesWith(reshape.output())
        view.destroy()
    return True


def _only_read(alias: Node) -> bool:
    users = [use.user for out in alias.outputs() if graphs.is_tensor(out) for use in out.uses()]
    return all(
        "!" not in user.schema() and (graphs.computes(user) or _only_read(user)) for user in users
    )
