"""Taking the activation quantisers out of an INT8 graph, whichever tool wrote it.

What is left computes the float model's activations, up to the rounding of its weights. Tensors keep
their names, and those that held integers now hold the numbers that the integers stood for.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from triton_parity.core import masked_outputs
from triton_parity.core.signature import Array
from triton_parity.runtime.onnx import library
from triton_parity.runtime.onnx.int8_plan import LAYERS

# For an integer operator: the float one, the positions of its operands, and that of its result's
# scale. Each operand is followed by its scale and its zero point.
_INTEGER_OPERATORS = {
    "QLinearConv": ("Conv", (0, 3), 6),
    "QLinearMatMul": ("MatMul", (0, 3), 6),
    "QGemm": ("Gemm", (0, 3), 7),
    "QLinearAdd": ("Add", (0, 3), 6),
    "QLinearMul": ("Mul", (0, 3), 6),
    "QLinearSigmoid": ("Sigmoid", (0,), 3),
    "QLinearSoftmax": ("Softmax", (0,), 3),
    "QLinearLeakyRelu": ("LeakyRelu", (0,), 3),
    "QLinearAveragePool": ("AveragePool", (0,), 3),
    "QLinearGlobalAveragePool": ("GlobalAveragePool", (0,), 3),
    "QLinearConcat": ("Concat", None, 0),
}
_PASSES_ON = {
    *("DequantizeLinear", "Identity", "Cast", "Reshape", "Flatten", "Transpose", "Squeeze"),
    *("Unsqueeze", "MaxPool", "Pad", "Slice", "Gather"),
}
_BIAS_POSITIONS = {"QLinearConv": 8, "QGemm": 6}
_INTEGER_ONLY_ATTRIBUTES = ("channels_last", "opset")
# A quantiser drops the ReLU or the Clip after these, if its own range does the same.
_BEFORE_ACTIVATIONS = {
    *("Conv", "ConvTranspose", "Gemm", "MatMul", "Add", "Sub", "Mul", "Div", "Concat", "MaxPool"),
    *("BatchNormalization", "InstanceNormalization", "LayerNormalization"),
}


@dataclass(frozen=True)
class Range:
    """The values that the integers of one activation can stand for."""

    tensor: str
    title: str  # Such as "the input of 'conv1'".
    low: float
    high: float
    is_main: bool = True  # Whether a convolution or a product reads it, or the model returns it.

    @property
    def holds_mask(self) -> bool:
        """Whether it stretches down to a mask's value, which leaves no steps for the others."""
        is_finite = math.isfinite(self.high - self.low)
        return not is_finite or self.low <= min(masked_outputs.THRESHOLD, -100 * self.high)


class Constants:
    """A graph's constant tensors, also where a node only passes one on."""

    def __init__(self, graph: Any) -> None:
        self.producers = {name: node for node in graph.node for name in node.output}
        self._stored = {each.name: each for each in graph.initializer}

    def get(self, name: str) -> Array | None:
        onnx, node = library.load("onnx"), self.producers.get(name)
        if name in self._stored:
            return np.asarray(onnx.numpy_helper.to_array(self._stored[name]))
        if node and node.op_type in ("Identity", "Cast"):
            value = self.get(node.input[0])
            types = [each.i for each in node.attribute if each.name == "to"]
            if value is None or not types:
                return value
            return value.astype(onnx.helper.tensor_dtype_to_np_dtype(types[0]))
        if node and node.op_type == "Constant":
            value = onnx.helper.get_attribute_value(node.attribute[0])
            is_tensor = isinstance(value, onnx.TensorProto)
            return np.asarray(onnx.numpy_helper.to_array(value) if is_tensor else value)
        return None


def result_scale_position(operator: str) -> int | None:
    """Return which input of an integer operator is its result's scale. The zero point follows."""
    return _INTEGER_OPERATORS[operator][2] if operator in _INTEGER_OPERATORS else None


def remove_quantisers(model: Any, *, relus_at_the_end: bool = True) -> list[Range]:
    """Rewrite a ModelProto in place. Return the main ranges in the graph's order, then the others.

    A quantiser stays if it is inside a branch or a loop, or finds its range while the model runs.
    A range that starts at 0 is taken to stand for a ReLU. Behind the last layers it may as well
    be a wrong one, and without `relus_at_the_end` it is taken for that.
    """
    rewriter = _Rewriter(model.graph, None if relus_at_the_end else _before_layers(model.graph))
    for node in model.graph.node:
        rewriter.add(node)
    for output in model.graph.output:
        rewriter.note_ranges(f"the output '{output.name}'", [output.name])
    del model.graph.node[:], model.graph.value_info[:]
    model.graph.node.extend(rewriter.nodes)
    others = (each for name, each in rewriter.unclamped.items() if name not in rewriter.ranges)
    return [*rewriter.ranges.values(), *others]


def _before_layers(graph: Any) -> set[str]:
    """Return the tensors that a convolution or a product depends on."""
    found: set[str] = set()
    for node in reversed(graph.node):
        if _float_operator(node) in LAYERS or not found.isdisjoint(node.output):
            found.update(node.input)
    return found


def _float_operator(node: Any) -> str:
    return str(_INTEGER_OPERATORS.get(node.op_type, [node.op_type])[0])


class _Rewriter:
    def __init__(self, graph: Any, may_be_relus: set[str] | None) -> None:
        self.nodes: list[Any] = []
        # By the quantiser's output: the main ranges, and all but those that a ReLU or Clip reads.
        self.ranges: dict[str, Range] = {}
        self.unclamped: dict[str, Range] = {}
        self._may_be_relus = may_be_relus  # None for any tensor.
        self._constants = Constants(graph)
        # The tensors that depend on an input, those behind a quantiser, and former integers.
        self._activations = {each.name for each in graph.input}
        self._activations -= {each.name for each in graph.initializer}
        self._behind: set[str] = set()
        self._floated: set[str] = set()
        # For a tensor that holds a quantiser's values, that quantiser's output and its range.
        self._sources: dict[str, tuple[str, float, float]] = {}

    def add(self, node: Any) -> None:
        inputs = set(node.input)
        if inputs & self._activations or node.op_type in ("If", "Loop"):
            self._activations.update(node.output)
        if inputs & self._behind:
            self._behind.update(node.output)

        if node.op_type in LAYERS:
            self.note_ranges(_input_of(node), node.input[:2])
        elif node.op_type in ("Relu", "Clip") and node.input[0] in self._sources:
            self.unclamped.pop(self._sources[node.input[0]][0], None)  # It may clip what they drop.
        elif node.op_type in _PASSES_ON and node.input[0] in self._sources:
            self._sources[node.output[0]] = self._sources[node.input[0]]

        if node.op_type == "QuantizeLinear" and node.input[0] in self._activations:
            if self._replace_quantiser(node, node.input[0], node.input[1:3]):
                return
        elif node.op_type in _INTEGER_OPERATORS:
            self._replace_operator(node)
            return
        elif inputs & self._floated and node.op_type not in ("Shape", "Size"):
            if node.op_type != "DequantizeLinear":
                self._floated.update(node.output)
            if node.op_type in ("DequantizeLinear", "Cast"):
                self._emit("Identity", node.input[:1], node.output[0])
                return
        self.nodes.append(node)

    def note_ranges(self, title: str, tensors: Sequence[str]) -> None:
        for tensor in filter(self._sources.__contains__, tensors):
            quantiser, low, high = self._sources[tensor]
            self.ranges.setdefault(quantiser, Range(tensor, title, low, high))

    def _emit(self, operator: str, inputs: Any, output: str = "", **attributes: Any) -> str:
        output = output or f"dequantised/{len(self.nodes)}"
        make_node = library.load("onnx").helper.make_node
        self.nodes.append(make_node(operator, list(inputs), [output], **attributes))
        return output

    def _replace_operator(self, node: Any) -> None:
        operator, positions, scale_at = _INTEGER_OPERATORS[node.op_type]
        given = [*node.input, *[""] * 9]
        helper = library.load("onnx").helper
        attributes = {
            each.name: helper.get_attribute_value(each)
            for each in node.attribute
            if each.name not in _INTEGER_ONLY_ATTRIBUTES
        }
        channel_axis = 0 if operator == "Conv" or attributes.get("transB") else -1
        operands = [
            given[at]
            if given[at] in self._floated
            else self._emit("DequantizeLinear", given[at : at + 3], axis=channel_axis)
            for at in positions or range(2, len(node.input), 3)
        ]
        if operator in LAYERS:
            self.note_ranges(_input_of(node), operands)
        if node.op_type in _BIAS_POSITIONS and (bias := given[_BIAS_POSITIONS[node.op_type]]):
            scale = self._emit("Mul", [given[1], given[4]])
            operands.append(self._emit("DequantizeLinear", [bias, scale], axis=0))
        result = self._emit(operator, operands, **attributes)
        scaling = given[scale_at : scale_at + 2]
        if not scaling[0]:
            self._emit("Identity", [result], node.output[0])
        elif not self._replace_quantiser(node, result, scaling):
            self._emit("QuantizeLinear", [result, *scaling], node.output[0])

    def _replace_quantiser(self, node: Any, tensor: str, scaling: Any) -> bool:
        """Pass `tensor` on as the node's output. Return False if it has no one constant range."""
        ends = self._ends(*scaling)
        if ends is None:
            return False
        low, high = ends
        producer = self._constants.producers.get(tensor, node)
        operator = _float_operator(producer)
        is_first = node.output[0] not in self._behind
        may_be_relu = self._may_be_relus is None or node.output[0] in self._may_be_relus
        is_input = producer.op_type == "QuantizeLinear"
        title = f"'{tensor}'" if is_input else f"the result of '{producer.name or tensor}'"
        if operator in _BEFORE_ACTIVATIONS and _is_written_bound(high - low):
            scale, arrays = self._constants.get(scaling[0]), library.load("onnx").numpy_helper
            values = (arrays.from_array(np.full_like(scale, end, shape=())) for end in ends)
            bounds = [self._emit("Constant", [], value=each) for each in values]
            tensor = self._emit("Clip", [tensor, *bounds])
        elif operator in _BEFORE_ACTIVATIONS and low == 0 and may_be_relu and not is_first:
            tensor = self._emit("Relu", [tensor])
        output = self._emit("Identity", [tensor], node.output[0])
        self._sources[output] = output, low, high
        self.unclamped[output] = Range(output, title, low, high, is_main=False)
        self._floated.add(output)
        self._behind.add(output)
        return True

    def _ends(self, scale_name: str, zero_name: str = "") -> tuple[float, float] | None:
        scale = self._constants.get(scale_name)
        zero = self._constants.get(zero_name) if zero_name else np.zeros((), np.uint8)
        if scale is None or zero is None or scale.size != 1 or zero.dtype.kind not in "iu":
            return None
        integers, step = np.iinfo(zero.dtype), float(scale.item())
        return (integers.min - zero.item()) * step, (integers.max - zero.item()) * step


def _input_of(layer: Any) -> str:
    return f"the input of '{layer.name or layer.output[0]}'"


def _is_written_bound(width: float) -> bool:
    """Return whether a range is as wide as a person would write it, such as ReLU6's 0 to 6."""
    return width < 100 and math.isclose(2 * width, round(2 * width), rel_tol=1e-6)
