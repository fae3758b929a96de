"""Graph passes that save memory traffic: in-place ReLU and add, and channels-last."""

import torch

from triton_parity.runtime.jit import graphs
from triton_parity.runtime.jit.graphs import Graph, Node, Value

_ADD = """
def add(x: Tensor, y: Tensor) -> Tensor:
    return x.add_(y) if x.shape == y.shape and x.dtype == y.dtype else x + y
"""
_CONVOLUTIONS = {"_convolution", "convolution", "conv2d"}
# These operators return new memory, which no other tensor shares.
_ALLOCATING = _CONVOLUTIONS | {"linear", "add"}


def reuse_memory(graph: Graph) -> None:
    """Let a ReLU or a sum write into an operand that nothing else reads."""
    rewritten: set[int] = set()
    for node in filter(_is_relu_or_plain_sum, graphs.walk(graph)):
        tensors = list(filter(graphs.is_tensor, node.inputs()))
        free = [value for value in tensors if _can_overwrite(value, node, rewritten)]
        if not free:
            continue
        operands = [free[0], *(value for value in tensors if value.unique() != free[0].unique())]
        with graph.insert_point_guard(node):
            if graphs.operator(node) == "relu":
                result = graph.insertNode(graph.create("aten::relu_", operands)).output()
            else:
                (result,) = graph.insertGraph(graphs.compiled(_ADD).add.graph, operands)
        nested = [inner for block in result.node().blocks() for inner in block.nodes()]
        for each in (result.node(), *nested):
            each.copyAttributes(node)
        rewritten.add(result.unique())
        node.output().replaceAllUsesWith(result)
        node.destroy()


def _is_relu_or_plain_sum(node: Node) -> bool:
    if graphs.operator(node) != "add":
        return graphs.operator(node) == "relu"
    has_two_tensors = sum(map(graphs.is_tensor, node.inputs())) == 2
    return has_two_tensors and graphs.constant(node.inputsAt(2)) == 1  # The factor `alpha`.


def _can_overwrite(value: Value, user: Node, rewritten: set[int]) -> bool:
    producer = value.node()
    if len(value.uses()) != 1 or producer.owningBlock() != user.owningBlock():
        return False
    return graphs.operator(producer) in _ALLOCATING or value.unique() in rewritten


def use_channels_last(graph: Graph) -> bool:
    """Store convolution weights channels-last, if that is safe. Return whether the graph changed.

    A `view` fails on that layout, so each becomes a `reshape`, which may copy. That is safe only
    if nothing writes through the view.
    """
    nodes = list(graphs.walk(graph))
    views = [node for node in nodes if graphs.operator(node) == "view"]
    convolutions = list(filter(_has_constant_2d_kernels, nodes))
    strided = any(graphs.operator(node) in ("view_as", "as_strided") for node in nodes)
    by_shape = all(view.inputsAt(1).type().kind() == "ListType" for view in views)
    if not convolutions or strided or not by_shape or not all(map(_is_read_only, views)):
        return False
    for node in convolutions:
        weight = graphs.constant(node.inputsAt(1))
        moved = torch.empty_like(weight, memory_format=torch.channels_last)
        if moved.stride() != weight.stride():
            with graph.insert_point_guard(node):
                graphs.replace_input(node, 1, graph.insertConstant(moved.copy_(weight)))
    for view in views:
        with graph.insert_point_guard(view):
            reshape = graph.insertNode(graph.create("aten::reshape", list(view.inputs())))
        view.output().replaceAllUsesWith(reshape.output())
        view.destroy()
    return True


def _has_constant_2d_kernels(node: Node) -> bool:
    weight = graphs.constant(node.inputsAt(1)) if graphs.operator(node) in _CONVOLUTIONS else None
    return isinstance(weight, torch.Tensor) and weight.dim() == 4


def _is_read_only(alias: Node) -> bool:
    users = [use.user for out in alias.outputs() if graphs.is_tensor(out) for use in out.uses()]
    return all(
        not graphs.is_in_place(user) and (graphs.computes(user) or _is_read_only(user))
        for user in users
    )
