"""Turning a trace's arithmetic on sizes back into arithmetic on numbers.

The tracer wraps each size in a tensor. Export would treat it as data, on which no shape may depend.
"""

import torch

from triton_parity.runtime.jit import graphs
from triton_parity.runtime.jit.graphs import Graph, Node, Value

_INT = torch._C.IntType.get()


def keep_as_numbers(graph: Graph) -> None:
    """Redo each integer operation on a wrapped size with plain integers."""
    numbers: dict[int, Value] = {}  # For each tensor that wraps a size, the same size as an int.
    for node in graphs.walk(graph):
        if node.kind() == "prim::NumToTensor" and node.input().type().kind() == "IntType":
            numbers[node.output().unique()] = node.input()
        elif any(value.unique() in numbers for value in node.inputs()):
            with graph.insert_point_guard(node):
                _redo_on_numbers(graph, node, numbers)
    graphs.remove_dead_code(graph)


def _redo_on_numbers(graph: Graph, node: Node, numbers: dict[int, Value]) -> None:
    name = graphs.operator(node)
    operands = [_as_number(graph, value, numbers) for value in list(node.inputs())[:2]]
    if name in ("Int", "ScalarImplicit"):
        node.output().replaceAllUsesWith(operands[0])
    elif name == "neg":
        factors = [operands[0], graph.insertConstant(-1)]
        numbers[node.output().unique()] = graphs.insert(graph, "aten::mul", factors, _INT)
    elif None not in operands and (plain := _integer_operator(node, operands)):
        ordered = operands[::-1] if name == "rsub" else operands
        result = graphs.insert(graph, f"aten::{plain}", ordered, _INT)
        numbers[node.output().unique()] = result
        if name.endswith("_"):
            # After `n += 1` a trace reads the result and not the operand, so the write can go.
            wrapped = graph.insertNode(graph.create("prim::NumToTensor", [result])).output()
            node.output().replaceAllUsesWith(wrapped)
            numbers[wrapped.unique()] = result
            node.destroy()


def _as_number(graph: Graph, value: Value, numbers: dict[int, Value]) -> Value | None:
    known = graphs.constant(value)
    if isinstance(known, torch.Tensor) and not known.dim() and known.dtype == torch.int64:
        known = int(known)
    return graph.insertConstant(known) if type(known) is int else numbers.get(value.unique())


def _integer_operator(node: Node, operands: list[Value]) -> str | None:
    name, named = graphs.operator(node).rstrip("_"), graphs.named_inputs(node)
    if "alpha" in named and graphs.constant(named["alpha"]) != 1:
        return None
    if name == "div" and "rounding_mode" in named:
        mode = graphs.constant(named["rounding_mode"])
        rounds_down = mode == "floor" or (mode == "trunc" and all(map(_never_negative, operands)))
        return "floordiv" if rounds_down else None
    if name in ("add", "sub", "mul", "remainder"):
        return name
    return {"rsub": "sub", "floor_divide": "floordiv"}.get(name)


def _never_negative(number: Value) -> bool:
    known, name = graphs.constant(number), graphs.operator(number.node())
    if known is not None:
        return bool(known >= 0)
    if name in ("add", "mul", "floordiv", "remainder"):
        return all(map(_never_negative, number.node().inputs()))
    return name in ("size", "numel")
