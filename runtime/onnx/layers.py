"""Finding the first layer at which two ONNX graphs part.

Tensors are paired by their numbers, since two exporters share no names and fuse other operators. A
tensor is *off* if the reference has none like it. That alone is harmless: it may be a step that the
reference takes in another way. So the search starts at the outputs, and follows off tensors back to
a node whose inputs still agree.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

from triton_parity.runtime.onnx import editing, int8_rounding, modules
from triton_parity.runtime.onnx.editing import Model, Node, Value
from triton_parity.runtime.onnx.sketches import Sketch

Sketches = Mapping[Value, Sketch]

_LAYER_WORDS = ("Conv", "Gemm", "MatMul")  # Also in the names of their integer and fused forms.
# Pooling and residual sums dilute an error, so it is followed down to this share of the limit.
_DILUTED = 0.5
_CLEARLY_OFF = 2  # In limits.
_CONVERSIONS = ("QuantizeLinear", "DequantizeLinear", "Cast", "Identity")


@dataclass(frozen=True)
class Parting:
    """The first layer whose result is not the reference's, although its inputs still are.

    Attributes:
        layer: The node's name in the candidate's graph, or its result's if it has none.
        operator: Its ONNX operator.
        module: The module that it came from, if the file says so.
        description: All of this in words, with the reference's layer at that place.
    """

    layer: str
    operator: str
    module: str
    description: str

    def __str__(self) -> str:
        return self.description


def rounding_errors(exact: Sketches, simulated: Sketches) -> dict[Value, float]:
    """Return each tensor's error in a simulation, which has kept the tensors' names."""
    by_name = {value.name: sketch for value, sketch in simulated.items()}
    errors: dict[Value, float] = {}
    for value in reversed(list(exact)):
        names = by_name.keys() & {value.name, f"{value.name}{int8_rounding.ROUNDED}"}
        if names:
            errors[value] = max(exact[value].error_of(by_name[name]) for name in names)
        else:  # It was folded into what reads it.
            results = (each for node in value.consumers() for each in node.outputs)
            errors[value] = max((errors.get(each, 0) for each in results), default=0)
    return errors


def first_parting(
    candidate: Model,
    outputs: Collection[str],
    actual: Sketches,
    expected: Sketches,
    limit: Callable[[Value], float],
) -> Parting | None:
    """Return where the named outputs first go wrong, or None if they agree with the reference.

    `limit` gives the error that rounding explains in each of the reference's tensors.
    """
    # For each of the candidate's tensors, how far it is from each of the reference's, in limits.
    distances = {
        value: {other: its.error_of(sketch) / limit(other) for other, its in expected.items()}
        for value, sketch in actual.items()
    }
    nearest = {value: min(each.values(), default=math.inf) for value, each in distances.items()}
    # A mask leaves only zeros, and its shape depends on the exporter.
    nearest |= {v: 0 for v in actual if not (actual[v].numbers.any() or v.is_graph_output())}
    results = [value for value in candidate.graph.outputs if value.name in outputs]
    wrong = _leading_to(candidate, results, lambda v: nearest.get(v, math.inf) > _DILUTED)
    # Every exporter has the outputs and what layers read. If those agree, nothing went wrong.
    read = (v for node in candidate.graph if _is_layer(node) for v in editing.reads(node))
    landmarks = wrong.intersection((*results, *read))
    # An early tensor that is barely off does not explain a later one that is far off.
    peak = max((nearest[value] for value in landmarks if value in nearest), default=0)
    threshold = min(max(1, peak / 2), _CLEARLY_OFF)
    far_off = {value for value in wrong if nearest.get(value, math.inf) > threshold}
    # On its way to a landmark, an error may shrink for a while, though not to within the limit.
    beyond = _leading_to(candidate, landmarks & far_off, lambda v: nearest.get(v, math.inf) > 1)
    off = beyond & far_off

    tainted: set[Value] = set()
    after_layer: set[Value] = set()
    starts = []
    for node in candidate.graph:
        inputs = set(editing.reads(node))
        if _is_layer(node) or inputs & after_layer:
            after_layer.update(node.outputs)
        if inputs & tainted:
            tainted.update(wrong.intersection(node.outputs))
        elif found := [value for value in node.outputs if value in off and value in actual]:
            tainted.update(found)
            starts.append(found[0])
    if not starts:
        return None
    # Another start may be harmless and only feed what is wrong anyway, as a mask's arithmetic does.
    first = min(starts, key=lambda v: (not _is_layer(v.producer()), v not in after_layer))
    partners = {
        v: [o for o, far in each.items() if far <= threshold] for v, each in distances.items()
    }
    return _describe(first, partners, actual, expected)


def _leading_to(model: Model, ends: Iterable[Value], is_off: Callable[[Value], bool]) -> set[Value]:
    """Return the tensors from which a path of off tensors leads to one of `ends`."""
    varying = editing.activations(model)
    found = set(filter(is_off, ends))
    for node in reversed(model.graph):
        if not found.isdisjoint(node.outputs):
            found.update(v for v in editing.reads(node) if v in varying and is_off(v))
    return found


def _is_layer(node: Node) -> bool:
    return any(word in node.op_type for word in _LAYER_WORDS)


def _title(node: Node) -> str:
    name, module = node.name or node.outputs[0].name, modules.module_of(node)
    return f"'{name}' ({node.op_type}{f' in {module}' if module else ''})"


def _describe(
    value: Value, partners: Mapping[Value, list[Value]], actual: Sketches, expected: Sketches
) -> Parting:
    node = value.producer()
    if node.op_type in _CONVERSIONS:
        source = value
        while source.producer() and source.producer().op_type in _CONVERSIONS:
            source = source.producer().inputs[0]
        before = source.producer()
        if before and source not in actual:  # It gives integers, which only now can be read.
            node, text = before, _title(before)
        else:
            start = _title(before) if before else f"the input '{source.name}'"
            end = next(map(_title, _readers(value)), "the output")
            text = f"the rounding between {start} and {end}"
            node = next(_readers(value), before or node)
    else:
        text = _title(node)
        if other := _counterpart(value, partners, actual, expected):
            module = modules.module_of(other)
            if module != modules.module_of(node) or not _is_same_kind(node, other):
                text += f", where the reference has {other.op_type} in {module or other.name}"
    name = node.name or node.outputs[0].name
    return Parting(name, node.op_type, modules.module_of(node), text)


def _readers(value: Value) -> Iterator[Node]:
    """Yield the nodes that compute with a tensor, layers first, looking through conversions."""
    for node in sorted(value.consumers(), key=lambda each: not _is_layer(each)):
        yield from _readers(node.outputs[0]) if node.op_type in _CONVERSIONS else [node]


def _is_same_kind(node: Node, other: Node) -> bool:
    is_same = node.op_type.removeprefix("QLinear") == other.op_type.removeprefix("QLinear")
    return is_same or (_is_layer(node) and _is_layer(other))


def _counterpart(
    value: Value, partners: Mapping[Value, list[Value]], actual: Sketches, expected: Sketches
) -> Node | None:
    """Return the reference's node that reads the same numbers as the one that computes `value`."""
    node = value.producer()
    sources: list[Value] = []
    for source in editing.reads(node):
        while source not in partners and source.producer() and source.producer().inputs:
            source = source.producer().inputs[0]
        sources += partners.get(source, ())
    others = [
        each for source in sources for each in _readers(source) if each.outputs[0] in expected
    ]
    return min(
        others,
        key=lambda each: (
            not _is_same_kind(node, each),
            expected[each.outputs[0]].error_of(actual[value]),
        ),
        default=None,
    )
