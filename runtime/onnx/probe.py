"""Running an ONNX graph so as to see the tensors inside it."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from triton_parity.core import files
from triton_parity.core.errors import ModelError
from triton_parity.core.signature import Array, Arrays
from triton_parity.runtime.onnx import editing, library, sessions
from triton_parity.runtime.onnx.editing import Model, Node, Value

Range = tuple[float, float]
# Given a tensor, returns new nodes. The last one's output is read in the tensor's place.
Summary = Callable[[Value], list[Node]]


class Probe:
    """A graph, run with no fusions, that returns a summary of each of the given values.

    Summarising inside the graph means that no more than a few whole tensors exist at a time.
    """

    def __init__(self, model: Model, values: Sequence[Value], summary: Summary) -> None:
        graph, count = model.graph, len(model.graph.outputs)
        summaries = [summary(value) for value in values]
        added = [node for nodes in summaries for node in nodes]
        for number, node in enumerate(added):
            node.name = node.outputs[0].name = f"triton_parity_probe_{number}"
        self._names = [nodes[-1].outputs[0].name for nodes in summaries]
        graph.extend(added)
        graph.outputs.extend(nodes[-1].outputs[0] for nodes in summaries)
        try:
            with files.temporary_folder() as folder:
                editing.save(model, folder / "model.onnx")
                self._session = sessions.open_session(folder / "model.onnx", optimize=False)
        finally:
            while len(graph.outputs) > count:
                graph.outputs.pop()
            graph.remove(added, safe=True)
        self._inputs = {value.name: value.shape for value in graph.inputs}
        self._options = library.load("onnxruntime").RunOptions()
        self._options.log_severity_level = self._session.get_session_options().log_severity_level

    def run(self, feed: Arrays) -> list[Array]:
        """Return the summaries for one batch, or raise ModelError."""
        arrays = {}
        for name, shape in self._inputs.items():
            is_scalar = shape is not None and len(shape) == 0  # Triton gives it one dimension.
            arrays[name] = feed[name].reshape(-1)[:1].reshape(()) if is_scalar else feed[name]
        try:
            return list(self._session.run(self._names, arrays, self._options))
        except Exception as error:  # Its errors share no base class.
            raise ModelError(f"ONNX Runtime failed: {sessions.cause_of(error)}") from None


def ranges(
    model: Model, values: Sequence[Value], feeds: Iterable[Arrays], left_out: int = 0
) -> dict[str, Range]:
    """Return the smallest and the largest number in each FP32 value, by its name.

    Each end disregards the `left_out` feeds that go furthest.
    """
    probe = Probe(model, values, _extremes)
    outwards = np.array([-1, 1])
    furthest = np.zeros((left_out + 1, len(values), 2))
    for feed in feeds:  # NaN sorts last, and so is kept.
        furthest = np.sort([*furthest, outwards * np.array(probe.run(feed))], axis=0)[1:]
    lows, highs = (outwards * furthest[0]).T
    return {
        value.name: (float(low), float(high))
        for value, low, high in zip(values, lows, highs, strict=True)
    }


def constant(values: Array) -> Node:
    ir = library.load("onnx_ir")
    return ir.node("Constant", [], {"value": ir.tensor(values)})


def flattened(value: Value) -> list[Node]:
    """Return nodes that give a tensor's numbers in one row, with a zero so that it is not empty."""
    ir = library.load("onnx_ir")
    shape, zero = constant(np.array([-1], np.int64)), constant(np.zeros(1, np.float32))
    row = ir.node("Reshape", [value, *shape.outputs])
    return [shape, zero, row, ir.node("Concat", [*row.outputs, *zero.outputs], {"axis": 0})]


def _extremes(value: Value) -> list[Node]:
    ir, nodes = library.load("onnx_ir"), flattened(value)
    ends = [ir.node(operator, nodes[-1].outputs) for operator in ("ReduceMin", "ReduceMax")]
    return [*nodes, *ends, ir.node("Concat", [end.outputs[0] for end in ends], {"axis": 0})]
