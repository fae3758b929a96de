"""Turning a trace's arithmetic on sizes back into arithmetic on numbers.

The tracer wraps each size in a tensor. Exported, those would be data that no shape may depend on.
"""

import torch

from triton_parity.runtime.jit import graphs
from triton_parity.runtime.jit.graphs import Graph, Node, Value

_OPERATORS = {
    "add": "add",
    "sub": "sub",
    "mul": "mul",
    "floor_divide": "floordiv",
    "remainder": "remainder",
}


def keep_as_numbers(graph: Graph) -> None:
    numbers: dict[int, Value] = {}

    def number(value: Value) -> Value | None:
        known = graphs.constant(value)
        if isinstance(known, torch.Tensor) and not known.dim() and known.dtype == torch.int64:
            known = int(known)
        return graph.insertConstant(known) if type(known) is int else numbers.get(value.unique())

    def insert(name: str, *operands: Value) -> Value:
        node = graph.insertNode(graph.create(f"aten::{name}", list(operands)))
        return node.output().setType(torch._C.IntType.get())

    for node in graphs.walk(graph):
        if node.kind() == "prim::NumToTensor" and node.input().type().kind() == "IntType":
            numbers[node.output().unique()] = node.input()
        elif any(value.unique() in numbers for value in node.inputs()):
            with graph.insert_point_guard(node):
                operands = [number(value) for value in list(node.inputs())[:2]]
                name = graphs.operator(node)
                if name in ("Int", "ScalarImplicit"):
                    node.output().replaceAllUsesWith(operands[0])
                elif name == "neg":
                    numbers[node.output().unique()] = insert(
                        "mul", operands[0], graph.insertConstant(-1)
                    )
                elif None not in operands and (plain := _integer_operator(node, operands)):
                    ordered = operands[::-1] if name == "rsub" else operands
                    numbers[node.output().unique()] = insert(plain, *ordered)
                    if name.endswith("_"):
                        # `n += 1`: the tracer reads the result from here on, and not the operand.
                        copy = graph.insertNode(
                            graph.create("prim::NumToTensor", [numbers[node.output().unique()]])
                        )
                        node.output().replaceAllUsesWith(copy.output())
                        numbers[copy.output().unique()] = numbers[node.output().unique()]
                        node.destroy()
    torch._C._jit_pass_dce(graph)


def _integer_operator(node: Node, operands: list[Value]) -> str | None:
    name, named = graphs.operator(node).rstrip("_"), graphs.named_inputs(node)
    if "alpha" in named and graphs.constant(named["alpha"]) != 1:
        return None
    if name == "div" and "rounding_mode" in named:
        mode = graphs.constant(named["rounding_mode"])
        rounds_down = mode == "floor" or (mode == "trunc" and all(map(_never_negative, operands)))
        return "floordiv" if rounds_down else None
    return "sub" if name == "rsub" else _OPERATORS.get(name)


def _never_negative(number: Value) -> bool:
    known, name = graphs.constant(number), graphs.operator(number.node())
    if known is not None:
        return bool(known >= 0)
    if name in ("add", "mul", "floordiv", "remainder"):
        return all(map(_never_negative, number.node().inputs()))
    return name in ("size", "numel")
