"""Running a model in FP32 and as its twin side by side, and watching every operator."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from triton_parity.core.precision import (
    FP16,
)
from triton_parity.runtime.jit import graphs, script_io
from triton_parity.runtime.simulation import cast_plan, simulate


@dataclass
class Reading:
    """One operator over all batches. `error` is the worst batch's, relative to its FP32 result."""

    module: str
    operator: str
    precision: str
    peak: float = 0
    values: int = 0
    vanished: int = 0
    error: float = 0


class Probe:
    def __init__(self, path: Path, keep: Sequence[str]) -> None:
        self._exact, self.readings = self._instrument(path, keep, rounded=False)
        self._rounded, _ = self._instrument(path, keep, rounded=True)

    @staticmethod
    def _instrument(path: Path, keep: Sequence[str], *, rounded: bool) -> tuple[Any, list[Reading]]:
        """A function that returns each operator's number, and a copy of its result."""
        graph = cast_plan.planned(path, keep).forward.graph.copy()
        nodes = [node for node in graphs.walk(graph) if graphs.computes(node)]

        def insert(kind: str, inputs: list[Any], result: Any) -> Any:
            return graph.insertNode(graph.create(kind, inputs)).output().setType(result)

        lists: list[Any] = [torch._C.ListType.ofInts(), torch._C.ListType.ofTensors()]
        with graph.insert_point_guard(next(graph.nodes())):
            numbers, copies = (insert("prim::ListConstruct", [], kind) for kind in lists)
            none = graph.insertConstant(None)
        readings = []
        for number, node in enumerate(nodes):
            result = next(filter(graphs.is_tensor, node.outputs()))
            with graphs.after(graph, node):
                copy = insert("aten::clone", [result, none], torch._C.TensorType.get())
                insert("aten::append", [numbers, graph.insertConstant(number)], lists[0])
                insert("aten::append", [copies, copy], lists[1])
            name = graphs.operator(node).strip("_")
            readings.append(
                Reading(graphs.path_of(node) or "", name, cast_plan.precision_of(node) or FP16.name)
            )
        if rounded:
            simulate.insert_rounding(graph)
        graph.eraseOutput(0)
        graph.registerOutput(
            insert("prim::TupleConstruct", [numbers, copies], torch._C.TupleType(lists))
        )
        graph.eraseInput(0)
        return torch._C._create_function_from_graph("probed", graph), readings

    def add(self, inputs: Sequence[Tensor]) -> None:
        with torch.no_grad(), script_io.optimizing(False), script_io.quiet():
            exact, rounded = (
                zip(*function(*(each.clone() for each in inputs)), strict=True)
                for function in (self._exact, self._rounded)
            )
            for (number, one), (other_number, other) in zip(exact, rounded, strict=False):
                if number != other_number or one.shape != other.shape:
                    break  # FP16 took another branch.
                if one.is_floating_point() and one.numel():
                    _update(self.readings[number], one, other)


def _update(reading: Reading, exact: Tensor, rounded: Tensor) -> None:
    finite = exact.isfinite()
    exact, rounded = exact.where(finite, 0), rounded.where(finite, 0)
    sizes = exact.abs()
    reading.peak = max(reading.peak, float(sizes.max()))
    reading.values += int(sizes.count_nonzero())
    reading.vanished += int(((sizes > 0) & (sizes < FP16.underflow_limit)).count_nonzero())
    norm = torch.linalg.vector_norm
    error = float(
        norm(rounded - exact, dtype=torch.float64) / (float(norm(exact, dtype=torch.float64)) or 1)
    )
    reading.error = max(reading.error, math.inf if math.isnan(error) else error)
