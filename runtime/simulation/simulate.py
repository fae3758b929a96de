"""The FP16 twin: the cast plan run as rounding to FP16 around FP32 kernels.

It shows what FP16 does to a model's numbers, on any machine. It is not a TensorRT engine.
"""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from triton_parity.core.precision import (
    FP16,
)
from triton_parity.runtime.jit import graphs, memory_passes
from triton_parity.runtime.jit.graphs import Graph, Value
from triton_parity.runtime.jit.script_io import Script
from triton_parity.runtime.simulation import cast_plan

# These give FP16 values back when they are given FP16 values.
_EXACT = {"relu", "relu_", "max_pool2d", "max_pool1d", "neg", "abs", "flip", "embedding"}
# These return new memory, which can be rounded where it lies.
_FRESH = (cast_plan.MATH - {"einsum"}) | {"add", "sub", "mul", "div", "batch_norm", "layer_norm"}

# The copy keeps the JIT's fusers from dropping the round trip.
_ROUNDING = """
def rounded(x: Tensor) -> Tensor:
    if x.is_floating_point():
        x = torch.empty_like(x).copy_(x.half())
    return x

def round_in_place(x: Tensor) -> Tensor:
    if x.is_floating_point():
        x.copy_(x.half())
    return x
"""


@functools.cache
def _rounding() -> Any:
    return torch.jit.CompilationUnit(_ROUNDING)


def build(path: Path, keep: Sequence[str] = (), *, fold: bool = True) -> Script:
    module = cast_plan.planned(path, keep, fold=fold)
    graph = module.forward.graph
    # These two pay for the rounding.
    memory_passes.use_channels_last(graph)
    memory_passes.reuse_memory(graph)
    insert_rounding(graph)
    return module


def insert_rounding(graph: Graph) -> None:
    """Round what each FP16 operator reads and writes. Rounding less would hide overflows."""
    exact: set[int] = set()
    for node in graphs.walk(graph):
        name = graphs.operator(node)
        exact.update(value.unique() for value in node.inputs() if _exact_either_way(value, exact))
        if not graphs.computes(node):
            if name and node.inputsSize() and node.inputsAt(0).unique() in exact:
                exact.update(value.unique() for value in node.outputs())
            continue
        if cast_plan.precision_of(node) != FP16.name:
            continue
        mutates = "!" in node.schema().partition(",")[0]
        settled = name in _EXACT and (not mutates or node.inputsAt(0).unique() in exact)
        with graph.insert_point_guard(node):
            for at, value in enumerate(list(node.inputs())):
                if at or not mutates:
                    node.replaceInput(at, _rounded_input(graph, value, exact))
        for value in filter(graphs.is_tensor, list(node.outputs())):
            if not settled:
                value = _round_output(graph, value, in_place=mutates or name in _FRESH)
            exact.add(value.unique())


def _exact_either_way(value: Value, exact: set[int]) -> bool:
    blocks = list(value.node().blocks()) if value.node().kind() == "prim::If" else []
    results = (list(block.outputs())[value.offset()] for block in blocks)
    return bool(blocks) and all(result.unique() in exact for result in results)


def _rounded_input(graph: Graph, value: Value, exact: set[int]) -> Value:
    known = graphs.constant(value)
    if isinstance(known, torch.Tensor):
        # A traced Python number has no dimensions, and FP16 kernels take it at full width.
        if not known.is_floating_point() or not known.dim():
            return value
        return graph.insertConstant(known.half().to(known.dtype))
    if str(value.type()) == "List[Tensor]" and isinstance(known, list):
        items = [_rounded_input(graph, graph.insertConstant(item), exact) for item in known]
        return (
            graph.insertNode(graph.create("prim::ListConstruct", items))
            .output()
            .setType(value.type())
        )
    if not graphs.is_tensor(value) or value.unique() in exact:
        return value
    return graph.insertGraph(_rounding().rounded.graph, [value])[0]


def _round_output(graph: Graph, value: Value, *, in_place: bool) -> Value:
    uses = [(use.user, use.offset) for use in value.uses()]
    function = _rounding().round_in_place if in_place else _rounding().rounded
    with graphs.after(graph, value.node()):
        (result,) = graph.insertGraph(function.graph, [value])
    for user, offset in uses:
        user.replaceInput(offset, result)
    return result
