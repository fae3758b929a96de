"""Running an INT8 file without its quantisers, to see the activations that its ranges must hold."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from triton_parity.core.signature import Array
from triton_parity.core.triton.config import Config
from triton_parity.runtime.executor import Executor
from triton_parity.runtime.onnx import dequantise, editing, graph, library, probe
from triton_parity.runtime.onnx.editing import Node, Value


@dataclass(frozen=True)
class Activations:
    """Figures on the tensors that have a range, each as [calls, tensors]."""

    lowest: Array
    highest: Array
    squares: Array  # The sum of the squared values.
    cut_squares: Array  # The same, of what the range cuts off them.
    cut_count: Array  # The number of values that lie outside the range.
    count: Array

    @property
    def peaks(self) -> Array:
        return np.asarray(np.maximum(self.highest, -self.lowest).clip(min=0))

    @property
    def is_finite(self) -> Array:
        """For each tensor, whether it always was."""
        return np.asarray(np.isfinite(self.squares).all(0))

    def of(self, tensors: Array) -> "Activations":
        return Activations(*(figures[:, tensors] for figures in vars(self).values()))


class Dequantised(Executor):
    """Computes in floats, with the file's rounded weights. Raises InputError for a bad file."""

    def __init__(self, config: Config, path: Path, *, relus_at_the_end: bool = True) -> None:
        super().__init__(config, "cpu")
        self._calls: list[Array] = []
        self._outputs = [each.name for each in config.output]
        with editing.reporting_failures(f"Cannot take the quantisers out of {path.name}"):
            proto = graph.load(path, with_data=True)
            self.ranges = dequantise.remove_quantisers(proto, relus_at_the_end=relus_at_the_end)
            model = library.load("onnx_ir").from_proto(proto)
            values = {value.name: value for node in model.graph for value in node.outputs}
            pending = iter(self.ranges)  # The outputs follow these.

            def summary(value: Value) -> list[Node]:
                if within := next(pending, None):
                    return _figures(value, within)
                return [library.load("onnx_ir").node("Identity", [value])]

            tensors = (each.tensor for each in self.ranges)
            probed = [values[name] for name in (*tensors, *self._outputs)]
            self._probe = probe.Probe(model, probed, summary)

    def forward(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        arrays, count = self._probe.run(inputs), len(self.ranges)
        self._calls.append(np.array(arrays[:count], np.float64).reshape(count, -1))
        return dict(zip(self._outputs, map(np.atleast_1d, arrays[count:]), strict=True))

    def activations(self, last: int = 0) -> Activations:
        """Return the figures of all calls so far, or of that many of the last."""
        return Activations(*np.moveaxis(np.stack(self._calls[-last:]), -1, 0))


def _figures(value: Value, within: dequantise.Range) -> list[Node]:
    """Return nodes that compute the fields of Activations."""
    ir = library.load("onnx_ir")
    nodes = [ir.node("Cast", [value], {"to": ir.DataType.FLOAT})]

    def add(operator: str, *inputs: Value, **attributes: object) -> Value:
        nodes.append(ir.node(operator, inputs, attributes))
        return nodes[-1].outputs[0]

    def number(of: float) -> Value:
        with np.errstate(over="ignore"):  # A mask's range may end just beyond FP32's.
            nodes.append(probe.constant(np.array([of], np.float32)))
        return nodes[-1].outputs[0]

    nodes += probe.flattened(nodes[0].outputs[0])
    bare, row = (node.outputs[0] for node in nodes[-2:])  # The second ends in a zero.
    # Up to half a step beyond its ends, a range only rounds.
    margin = (within.high - within.low) / 255 / 2
    kept = add("Min", add("Max", row, number(within.low - margin)), number(within.high + margin))
    cut = add("Sub", row, kept)
    add(
        "Concat",
        add("ReduceMin", add("Concat", bare, number(np.inf), axis=0)),
        add("ReduceMax", add("Concat", bare, number(-np.inf), axis=0)),
        add("ReduceSumSquare", row),
        add("ReduceSumSquare", cut),
        add("ReduceL1", add("Sign", cut)),
        add("Cast", add("Shape", row), to=ir.DataType.FLOAT),
        axis=0,
    )
    return nodes
