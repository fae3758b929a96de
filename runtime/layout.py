"""Moving a frozen graph's convolutions to the channels-last layout."""

import torch

from triton_parity.runtime import jitgraph
from triton_parity.runtime.jitgraph import Graph, Node


def use_channels_last(graph: Graph) -> bool:
    """Returns false, and changes nothing, if there is nothing to gain or it is not safe.

    A `view` fails on that layout, so each becomes a `reshape`, which may copy. That is the same
    only where nothing writes through the view.
    """
    nodes = list(jitgraph.walk(graph))
    views = [node for node in nodes if jitgraph.operator(node) == "view"]
    convolutions = [
        (node, weight)
        for node in nodes
        if jitgraph.operator(node) in ("_convolution", "convolution", "conv2d")
        if isinstance(weight := jitgraph.constant(node.inputsAt(1)), torch.Tensor)
        if weight.dim() == 4
    ]
    strided = any(jitgraph.operator(node) in ("view_as", "as_strided") for node in nodes)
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
    users = [use.user for out in alias.outputs() if jitgraph.is_tensor(out) for use in out.uses()]
    return all(
        "!" not in user.schema() and (jitgraph.computes(user) or _only_read(user)) for user in users
    )
