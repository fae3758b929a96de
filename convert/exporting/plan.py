"""Writing the cast plan onto the graph of a stored export."""

from collections.abc import Sequence

import torch
from torch import fx

from triton_parity.convert.exporting import marks
from triton_parity.core.precision import Precision
from triton_parity.runtime.simulation import cast_rules
from triton_parity.runtime.simulation.cast_rules import Operator


def assign(graph: fx.Graph, keep: Sequence[str], precision: Precision) -> None:
    """Give each operator its precision. The graph must still hold the model's own `.float()`
    calls, which a decomposition drops."""
    nodes = [node for node in graph.nodes if node.op == "call_function"]
    operators = [_as_operator(node) for node in nodes]
    cast_rules.require_operators_in(keep, {each.path for each in operators})
    planned = cast_rules.precisions(operators, keep, precision)
    for node, each in zip(nodes, planned, strict=True):
        marks.mark(node, marks.module_of(node), each)


def operator_name(node: fx.Node) -> str:
    """Return `conv2d` for `aten.conv2d.default`, or "" for a node that is not a tensor operator."""
    return _kind(node).partition("::")[2]


def _kind(node: fx.Node) -> str:
    return node.target._schema.name if isinstance(node.target, torch._ops.OpOverload) else ""


def _as_operator(node: fx.Node) -> Operator:
    arguments = (each for each in node.args if isinstance(each, fx.Node))
    return Operator(
        kind=_kind(node),
        path=marks.module_of(node) if _kind(node) else None,
        inputs=node.all_input_nodes,
        tensors=[each for each in arguments if not _is_number(each)],
        outputs=[node],
        widens=_widens(node),
    )


def _is_number(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | int | float)


def _widens(node: fx.Node) -> bool:
    if operator_name(node) not in cast_rules.WIDENING:
        return False
    assert isinstance(node.target, torch._ops.OpOverload)
    names = [argument.name for argument in node.target._schema.arguments]
    given = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
    # `.to(device)` also records a type, which the model did not ask for.
    return "device" not in names and given.get("dtype") in (torch.float32, torch.float64)
