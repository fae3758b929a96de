"""Simulating INT8 in an FP32 graph: numbers are rounded to 8-bit steps, and stay floats.

It shares no arithmetic with ONNX Runtime's quantiser, whose files it helps to judge.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from triton_parity.core.signature import Array, Arrays
from triton_parity.runtime.onnx import editing, int8_plan, library, probe
from triton_parity.runtime.onnx.editing import Model, Node, Value
from triton_parity.runtime.simulation.twin import IntegerWeights

ROUNDED = "_as_read"  # Ends the name of the rounded copy of an activation that a layer reads.
# A kernel applies these before it rounds its result.
_FUSED = {"Relu", "Clip"}


@dataclass(frozen=True)
class Style:
    """What is rounded, and how."""

    weights: IntegerWeights
    symmetric: bool  # Activations get 127 steps on each side of zero, and not 255 over their range.
    # Also round each layer's result, and the products of two activations, as in attention.
    rounds_all: bool = False


def measure(
    model: Model, style: Style, calibration: Iterable[Arrays], left_out: int = 0
) -> dict[str, probe.Range]:
    """Return the range of each activation that this style rounds, by its name."""
    values: list[Value] = []
    for layer in int8_plan.layers(model, with_products=style.rounds_all):
        values += [*int8_plan.operands(layer), *_rounded_results(layer, style)]
    return probe.ranges(model, list(dict.fromkeys(values)), calibration, left_out) if values else {}


def insert(
    layers: Sequence[Node],
    style: Style,
    ranges: Mapping[str, probe.Range],
    switches: Sequence[Value] = (),
) -> None:
    """Round around these layers. A layer that has a switch is rounded only while that is true."""
    # Rounding a result moves its name, so all ranges are looked up first.
    of_operands = [[ranges[each.name] for each in int8_plan.operands(layer)] for layer in layers]
    for number, layer in enumerate(layers):
        if not all(map(int8_plan.is_usable, of_operands[number])):
            continue
        switch = switches[number] if switches else None
        extremes = iter(of_operands[number])
        for index, value in enumerate(layer.inputs[:2]):
            if value.is_initializer():
                nodes = [probe.constant(_rounded_weights(layer, style.weights))]
            else:
                nodes = _rounding(value, next(extremes), style)
                nodes[-1].outputs[0].name = f"{value.name}{ROUNDED}"
            nodes = _switched(nodes, value, switch)
            layer.prepend(nodes)
            layer.replace_input_with(index, nodes[-1].outputs[0])
        for value in _rounded_results(layer, style):
            if int8_plan.is_usable(ranges[value.name]):
                nodes = _rounding(value, ranges[value.name], style)
                editing.put_after(value, _switched(nodes, value, switch))


def _rounded_results(layer: Node, style: Style) -> list[Value]:
    result = layer.outputs[0]
    readers = {node.op_type for node in result.consumers()}
    is_fused = readers and readers <= _FUSED and not result.is_graph_output()
    return [result] if style.rounds_all and not is_fused else []


def _rounding(value: Value, extremes: probe.Range, style: Style) -> list[Node]:
    ir, (low, high) = library.load("onnx_ir"), extremes
    if style.symmetric:
        step = max(-low, high) / 127 or 1
        zero = 128
    else:
        step = (high - low) / 255 or 1
        zero = round(-low / step)
    constants = [probe.constant(np.array(each, np.float32)) for each in (step, -zero, 255 - zero)]
    size, lowest, highest = (node.outputs[0] for node in constants)
    steps = ir.node("Div", [value, size])
    whole = ir.node("Round", steps.outputs)
    clipped = ir.node("Clip", [*whole.outputs, lowest, highest])
    return [*constants, steps, whole, clipped, ir.node("Mul", [*clipped.outputs, size])]


def _switched(nodes: list[Node], original: Value, switch: Value | None) -> list[Node]:
    if switch is None:
        return nodes
    return [*nodes, library.load("onnx_ir").node("Where", [switch, *nodes[-1].outputs, original])]


def _rounded_weights(layer: Node, form: IntegerWeights) -> Array:
    weights = layer.inputs[1].const_value.numpy()
    others = None
    if form.per_channel:
        channels = _channel_axis(layer) % weights.ndim
        others = tuple(axis for axis in range(weights.ndim) if axis != channels)
    peaks = np.abs(weights).max(others, keepdims=True, initial=0)
    steps = np.where(peaks > 0, peaks / form.largest, 1)
    return np.asarray(np.rint(weights / steps) * steps, np.float32)


def _channel_axis(layer: Node) -> int:
    """Return the axis of the weights along which a layer's results lie."""
    if layer.op_type == "Conv" or layer.attributes.get_int("transB", 0):
        return 0
    return 1 if layer.op_type == "ConvTranspose" else -1
