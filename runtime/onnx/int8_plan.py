"""Which nodes of an FP32 graph INT8 takes over, and which tensors it rounds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from triton_parity.core import masked_outputs
from triton_parity.core.errors import InputError, listing
from triton_parity.runtime.onnx import editing, modules
from triton_parity.runtime.onnx.editing import Model, Node, Value
from triton_parity.runtime.simulation.twin import IntegerWeights

CONVOLUTIONS = ("Conv", "ConvTranspose")
LAYERS = (*CONVOLUTIONS, "Gemm", "MatMul")
# What ONNX Runtime's CPU kernels can do to integers on their way from one convolution to the next.
_LINKS = {
    *("Add", "Concat", "MaxPool", "AveragePool", "GlobalAveragePool", "Resize", "Pad", "Slice"),
    *("Relu", "Clip"),
}
_LINKS_OF_ALL_INPUTS = ("Add", "Concat")


@dataclass(frozen=True)
class Form:
    """One way to write INT8 into a graph. All have min-max ranges and a scale for each channel."""

    name: str
    # uint8 activations that stay integers between convolutions, 7-bit weights and INT32 biases.
    # Otherwise all is symmetric int8, and only what a layer reads is rounded.
    for_cpu: bool = False

    @property
    def weights(self) -> IntegerWeights:
        return IntegerWeights(largest=64) if self.for_cpu else IntegerWeights()


CPU = Form("cpu", for_cpu=True)
TENSORRT = Form("tensorrt")
TARGETS = {form.name: form for form in (CPU, TENSORRT)}


def form_named(target: str) -> Form:
    if target not in TARGETS:
        raise InputError(f"--target must be one of {listing(TARGETS)}, not '{target}'.")
    return TARGETS[target]


@dataclass(frozen=True)
class Plan:
    """What to quantise."""

    layers: list[Node]  # Convolutions and matrix products.
    links: list[Node]  # Operators that get integers and give integers.
    integer_outputs: list[Value]  # The layers' outputs that are integers too.
    # Layers' inputs that the layers must get a copy of, since others need them unrounded.
    copied: list[Value]


def layers(model: Model, *, with_products: bool = False) -> list[Node]:
    """Return the layers that have weights, in order, and perhaps the products of activations."""
    varying = editing.activations(model)

    def fits(node: Node) -> bool:
        operands = node.inputs[:2]
        if node.domain or node.op_type not in LAYERS or operands[0] not in varying:
            return False
        if not any(map(editing.is_fp32, operands)):
            return False
        if all(value is None or value.is_initializer() for value in node.inputs[1:]):
            return _has_channel_axis(node)
        return with_products and node.op_type == "MatMul"

    return list(filter(fits, model.graph))


def _has_channel_axis(layer: Node) -> bool:
    """Return whether one axis of the weights counts the channels, which get a scale each."""
    if layer.op_type == "ConvTranspose":
        return bool(layer.attributes.get_int("group", 1) == 1)
    return len(layer.inputs[1].const_value.shape) > 1


def operands(layer: Node) -> list[Value]:
    """Return the inputs of a layer that need a range."""
    return [value for value in layer.inputs[:2] if not value.is_initializer()]


def is_usable(extremes: tuple[float, float]) -> bool:
    """Return False for a range that a mask or an infinity leaves no steps in for other numbers."""
    is_finite = all(map(math.isfinite, extremes))
    return is_finite and masked_outputs.find_masks(np.array(extremes)) is None


def make(model: Model, form: Form, chosen: Sequence[Node], keep: Sequence[str] = ()) -> Plan:
    """Plan to quantise the chosen layers. Any other layer, and a kept module, computes in FP32."""
    quantised = set(chosen)
    inputs = list(dict.fromkeys(value for layer in chosen for value in operands(layer)))
    in_fp32 = {
        node
        for node in model.graph
        if node not in quantised and (node.op_type in LAYERS or modules.is_kept(node, keep))
    }
    exact = _needed_unrounded(model, in_fp32, quantised, set(inputs))
    integers: dict[Value, None] = {}
    links = []
    for node in model.graph if form.for_cpu else ():
        if node in in_fp32 or not exact.isdisjoint(node.outputs):
            continue
        if node in quantised and node.op_type == "Conv":
            integers[node.outputs[0]] = None
        elif _is_link(node) and all(value in integers for value in _linked_inputs(node)):
            integers[node.outputs[0]] = None
            links.append(node)

    def is_copied(value: Value) -> bool:
        readers = [node for node in value.consumers() if node in quantised]
        # An engine fuses a residual sum into a convolution only if both read the same integers.
        is_shared = any(node.op_type in CONVOLUTIONS for node in readers)
        return value not in integers and (value in exact or not is_shared)

    outputs = [value for value in integers if value.producer() in quantised]
    return Plan(list(chosen), links, outputs, list(filter(is_copied, inputs)))


def _is_link(node: Node) -> bool:
    if node.domain or node.op_type not in _LINKS or len(node.outputs) > 1:
        return False
    # The quantiser drops an activation, and lets the range do its work. A range must hold zero.
    bounds: list[Any] = [value.const_value if value else None for value in node.inputs[1:]]
    if node.op_type == "Clip":
        return len(bounds) == 2 and all(bounds) and bounds[0].numpy() <= 0 < bounds[1].numpy()
    is_filled = node.op_type == "Pad" and len(node.inputs) > 2 and node.inputs[2] is not None
    return not is_filled or (bounds[1] is not None and not bounds[1].numpy().any())


def _linked_inputs(link: Node) -> Sequence[Value]:
    return list(link.inputs if link.op_type in _LINKS_OF_ALL_INPUTS else link.inputs[:1])


def _needed_unrounded(
    model: Model, in_fp32: set[Node], quantised: set[Node], rounded_anyway: set[Value]
) -> set[Value]:
    """Return the model's outputs and what FP32 nodes read, each back to the layer that makes it.

    Rounding a convolution's output would undo keeping the layer that reads it after a ReLU.
    """
    varying = editing.activations(model)
    found: set[Value] = set(model.graph.outputs)
    for node in reversed(model.graph):
        inputs = {value for value in editing.reads(node) if value in varying}
        if node in in_fp32:
            found |= inputs
        elif node not in quantised and not found.isdisjoint(node.outputs):
            found |= inputs - rounded_anyway
    return found
