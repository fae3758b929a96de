"""Measuring each operator's FP16 error, by running the FP32 and the simulated model together."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from triton_parity.core.precision import FP16
from triton_parity.runtime.jit import graphs, script_io
from triton_parity.runtime.simulation import cast_plan, simulate


@dataclass
class OperatorError:
    """The measurements of one operator over all batches. This is not an exception."""

    module: str
    operator: str
    precision: str  # The name of the precision that the cast plan gave it.
    peak: float = 0  # The largest finite magnitude in its FP32 results.
    values: int = 0  # How many values in those results were not zero.
    vanished: int = 0  # How many of the nonzero values would underflow to zero in FP16.
    error: float = 0  # The worst batch's RMS error, relative to the FP32 result.


class OperatorMonitor:
    """Runs batches through both models, keeping one OperatorError per operator in `readings`."""

    def __init__(self, path: Path, keep: Sequence[str]) -> None:
        self._fp32, self.readings = _instrument(path, keep, simulated=False)
        self._simulated, _ = _instrument(path, keep, simulated=True)

    def add(self, inputs: Sequence[Tensor]) -> None:
        with torch.no_grad(), script_io.optimizing(False), script_io.quiet():
            fp32 = zip(*self._fp32(*map(torch.clone, inputs)), strict=True)
            simulated = zip(*self._simulated(*map(torch.clone, inputs)), strict=True)
            for (index, expected), (actual_index, actual) in zip(fp32, simulated, strict=False):
                if index != actual_index or expected.shape != actual.shape:
                    break  # FP16 took another branch.
                if expected.is_floating_point() and expected.numel():
                    _update(self.readings[index], expected, actual)


def _instrument(
    path: Path, keep: Sequence[str], *, simulated: bool
) -> tuple[Any, list[OperatorError]]:
    """Return the model as a function that lists the index and the result of each operator that it
    runs, and an empty OperatorError for each index."""
    graph = cast_plan.load_planned(path, keep).forward.graph.copy()
    nodes = [node for node in graphs.walk(graph) if graphs.computes(node)]
    with graph.insert_point_guard(next(graph.nodes())):
        indices = graphs.insert(graph, "prim::ListConstruct", [], torch._C.ListType.ofInts())
        copies = graphs.insert(graph, "prim::ListConstruct", [], torch._C.ListType.ofTensors())
        none = graph.insertConstant(None)
    readings = []
    for index, node in enumerate(nodes):
        result = next(filter(graphs.is_tensor, node.outputs()))
        with graphs.after(graph, node):
            copy = graphs.insert(graph, "aten::clone", [result, none])
            number = graph.insertConstant(index)
            graphs.insert(graph, "aten::append", [indices, number], indices.type())
            graphs.insert(graph, "aten::append", [copies, copy], copies.type())
        name, precision = graphs.operator(node).strip("_"), cast_plan.precision_of(node) or FP16
        readings.append(OperatorError(graphs.path_of(node) or "", name, precision.name))
    if simulated:
        simulate.insert_rounding(graph)
    graph.eraseOutput(0)
    pair_type = torch._C.TupleType([indices.type(), copies.type()])
    graph.registerOutput(graphs.insert(graph, "prim::TupleConstruct", [indices, copies], pair_type))
    graph.eraseInput(0)  # `self`, which a frozen graph does not use.
    return torch._C._create_function_from_graph("instrumented", graph), readings


def _update(reading: OperatorError, expected: Tensor, actual: Tensor) -> None:
    finite = expected.isfinite()
    expected, actual = expected.where(finite, 0), actual.where(finite, 0)
    sizes = expected.abs()
    reading.peak = max(reading.peak, float(sizes.max()))
    reading.values += int(sizes.count_nonzero())
    reading.vanished += int(((sizes > 0) & (sizes < FP16.underflow_limit)).count_nonzero())
    scale = float(torch.linalg.vector_norm(expected, dtype=torch.float64)) or 1
    error = float(torch.linalg.vector_norm(actual - expected, dtype=torch.float64)) / scale
    reading.error = max(reading.error, math.inf if math.isnan(error) else error)
