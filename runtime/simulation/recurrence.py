"""Rewriting recurrent layers as loops that round their state, as an engine's loop does.

PyTorch runs a whole sequence in one operator, so rounding around it would leave the state in FP32.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from triton_parity.core.precision import BF16, FP16, Precision
from triton_parity.runtime.jit import graphs
from triton_parity.runtime.jit.graphs import Graph, Node, Value
from triton_parity.runtime.simulation import cast_plan

# One step of each operator. `x` is the input times its weights, and `r` the state times its own.
# The gates are rounded too. With a gate near 1, that error can be several times the state's own.
_STEPS = {
    "rnn_tanh": "h = torch.tanh(rounded(x + r))",
    "rnn_relu": "h = torch.relu(x + r)",
    "gru": """
        x_reset, x_keep, x_new = x.chunk(3, 1)
        r_reset, r_keep, r_new = r.chunk(3, 1)
        new = rounded(torch.tanh(x_new + gate(x_reset + r_reset) * r_new))
        h = new + gate(x_keep + r_keep) * rounded(h - new)""",
    "lstm": """
        admit, keep, new, emit = (x + r).chunk(4, 1)
        c = rounded(gate(keep) * c + gate(admit) * torch.tanh(new))
        h = gate(emit) * torch.tanh(c)""",
}
_PROJECTION = "h = torch.ops.aten.linear(h, w_hr)"
# One layer in one direction. Only an LSTM uses `c`. The copy keeps the JIT's fusers from dropping
# the round trip.
_LAYER = """
def rounded(x: Tensor) -> Tensor:
    return torch.empty_like(x).copy_(x.to(torch.{dtype}))

def gate(x: Tensor) -> Tensor:
    return rounded(torch.sigmoid(x))

def layer(sequence: Tensor, h: Tensor, c: Tensor, w_ih: Tensor, w_hh: Tensor,
          b_ih: Optional[Tensor], b_hh: Optional[Tensor], w_hr: Tensor):
    inputs = torch.ops.aten.linear(sequence, w_ih, b_ih)
    h, c = rounded(h), rounded(c)
    outputs: List[Tensor] = []
    for x in inputs.unbind({time}):
        r = torch.ops.aten.linear(h, w_hh, b_hh)
        {step}
        {projection}
        h = rounded(h)
        outputs.append(h)
    return torch.stack(outputs, {time}), h, c
"""
_FLAGS = ("has_biases", "num_layers", "dropout", "train", "bidirectional", "batch_first")


@dataclass(frozen=True)
class _Layers:
    """A recurrent operator's constant arguments."""

    operator: str
    precision: Precision
    weights: list[list[Value]]  # For each layer and direction, in the order of the states.
    has_biases: bool
    directions: int
    time_axis: int


def rewrite_as_loops(graph: Graph) -> None:
    """Rewrite each FP16 or BF16 recurrent operator, unless it is packed or applies dropout.

    The loops' matrix products get the operator's precision, for the rounding that follows.
    """
    for node in graphs.walk(graph):
        if not _is_recurrent_in(node, FP16, BF16):
            continue
        existing = set(graphs.walk(graph))
        with graph.insert_point_guard(node):
            layers = _read_layers(graph, node)
            if layers is None:
                continue
            results = _insert_layers(graph, graphs.named_inputs(node), layers)
        for added in graphs.walk(graph):
            if added not in existing and graphs.operator(added) == "linear":
                added.copyAttributes(node)
        for old, new in zip(node.outputs(), results, strict=False):
            old.replaceAllUsesWith(new)
        graphs.destroy(node)


def sum_lengths(node: Node) -> list[int]:
    """Return the number of terms in each matrix product of an FP16 recurrent operator."""
    if not _is_recurrent_in(node, FP16):
        return []
    weights = graphs.named_inputs(node)["params"]
    known = graphs.constant(weights) or map(graphs.constant, weights.node().inputs())
    return [each.size(1) for each in known if isinstance(each, torch.Tensor) and each.dim() == 2]


def _is_recurrent_in(node: Node, *precisions: Precision) -> bool:
    return graphs.operator(node) in _STEPS and cast_plan.precision_of(node) in precisions


def _read_layers(graph: Graph, node: Node) -> _Layers | None:
    named = graphs.named_inputs(node)
    flags = {name: graphs.constant(named[name]) for name in _FLAGS if name in named}
    if len(flags) < len(_FLAGS) or None in flags.values() or (flags["train"] and flags["dropout"]):
        return None
    weights = graphs.list_items(graph, named["params"])
    if weights is None:
        return None
    directions = 2 if flags["bidirectional"] else 1
    each = len(weights) // (flags["num_layers"] * directions)
    return _Layers(
        graphs.operator(node),
        cast_plan.precision_of(node) or FP16,
        weights=[weights[start : start + each] for start in range(0, len(weights), each)],
        has_biases=bool(flags["has_biases"]),
        directions=directions,
        time_axis=1 if flags["batch_first"] else 0,
    )


def _insert_layers(graph: Graph, named: dict[str, Value], layers: _Layers) -> list[Value]:
    """Return the output sequence, and the last `h` and `c` of every layer."""
    sequence, last_h, last_c = named["input"], [], []
    states = _initial_states(graph, named["hx"], layers)
    for first in range(0, len(layers.weights), layers.directions):
        outputs = []
        for direction in range(layers.directions):
            weights, backwards = layers.weights[first + direction], direction == 1
            steps = _reversed(graph, sequence, layers) if backwards else sequence
            output, h, c = _insert_layer(graph, [steps, *next(states)], weights, layers)
            outputs.append(_reversed(graph, output, layers) if backwards else output)
            last_h.append(h)
            last_c.append(c)
        sequence = _join(graph, "aten::cat", outputs, axis=2)
    return [sequence, *(_join(graph, "aten::stack", each, axis=0) for each in (last_h, last_c))]


def _initial_states(graph: Graph, given: Value, layers: _Layers) -> Iterator[list[Value]]:
    """Yield `h` and `c` for each layer and direction."""
    states = [given, given]
    if layers.operator == "lstm":
        positions = map(graph.insertConstant, range(2))
        states = [graphs.insert(graph, "aten::__getitem__", [given, each]) for each in positions]
    for index in range(len(layers.weights)):
        row = [graph.insertConstant(0), graph.insertConstant(index)]
        yield [graphs.insert(graph, "aten::select", [state, *row]) for state in states]


def _insert_layer(
    graph: Graph, sequence_and_state: list[Value], weights: list[Value], layers: _Layers
) -> list[Value]:
    biases = weights[2:4] if layers.has_biases else [graph.insertConstant(None)] * 2
    has_projection = len(weights) % 2 == 1  # It follows the pairs of weights and of biases.
    source = _LAYER.format(
        dtype=layers.precision.dtype.name,
        time=layers.time_axis,
        step=_STEPS[layers.operator].strip(),
        projection=_PROJECTION if has_projection else "",
    )
    arguments = [*sequence_and_state, *weights[:2], *biases, weights[-1]]
    (result,) = graph.insertGraph(graphs.compiled_inline(source, "layer"), arguments)
    return list(result.node().inputs())  # The items of the tuple.


def _reversed(graph: Graph, sequence: Value, layers: _Layers) -> Value:
    return graphs.insert(graph, "aten::flip", [sequence, graph.insertConstant([layers.time_axis])])


def _join(graph: Graph, kind: str, tensors: list[Value], *, axis: int) -> Value:
    listed = graphs.insert(graph, "prim::ListConstruct", tensors, graphs.TENSOR_LIST)
    return graphs.insert(graph, kind, [listed, graph.insertConstant(axis)])
