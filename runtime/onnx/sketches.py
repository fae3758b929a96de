"""A sample of the numbers in every tensor of a running graph, to compare it with another graph."""

from dataclasses import dataclass

import numpy as np

from triton_parity.core import masked_outputs
from triton_parity.core.signature import Array, Arrays
from triton_parity.runtime.onnx import dequantise, editing, library, probe
from triton_parity.runtime.onnx.editing import Model, Node, Value

# Tensors of one size are read at the same places: these, modulo that size.
_PLACES = np.random.default_rng(0).integers(1 << 40, size=4096)
_NOT_FINITE = 1e30


@dataclass(frozen=True)
class Sketch:
    size: int  # How many numbers the whole tensor has.
    numbers: Array

    def error_of(self, other: "Sketch") -> float:
        """Return the rms difference, as a fraction of this tensor's rms."""
        if other.size != self.size:
            return np.inf
        difference = np.linalg.norm(other.numbers - self.numbers)
        return float(difference / (np.linalg.norm(self.numbers) or 1 / _NOT_FINITE))


def take(model: Model, feed: Arrays) -> dict[Value, Sketch]:
    """Run the graph, and sketch each activation that holds real numbers, in order."""
    editing.infer_types(model)
    varying = editing.activations(model)
    computed = (value for node in model.graph for value in node.outputs if value.name)
    values = [v for v in (*model.graph.inputs, *computed) if v in varying and _is_real(v)]
    if not values:
        return {}
    rows = probe.Probe(model, values, _sample).run(feed)
    return {value: _sketch(row) for value, row in zip(values, rows, strict=True)}


def _scaling(value: Value) -> list[Value]:
    """Return the scale and the zero point of an integer operator's result, if it is one."""
    node = value.producer()
    position = dequantise.result_scale_position(node.op_type) if node else None
    given = node.inputs[position : position + 2] if position is not None else ()
    return [each for each in given if each is not None]


def _is_real(value: Value) -> bool:
    ir, node = library.load("onnx_ir"), value.producer()
    if _scaling(value) or (node and node.op_type == "DequantizeLinear"):
        return True
    floats = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.DOUBLE)
    return isinstance(value.type, ir.TensorType) and value.dtype in floats


def _sample(value: Value) -> list[Node]:
    """Return nodes that give the tensor's size, and then its numbers at _PLACES."""
    ir = library.load("onnx_ir")
    to_fp32 = {"to": ir.DataType.FLOAT}
    if scaling := _scaling(value):
        real = ir.node("DequantizeLinear", [value, *scaling])
    else:
        real = ir.node("Cast", [value], to_fp32)
    row = probe.flattened(real.outputs[0])
    size, places = ir.node("Shape", row[-1].outputs), probe.constant(_PLACES)
    wrapped = ir.node("Mod", [*places.outputs, *size.outputs])
    picked = ir.node("Gather", [*row[-1].outputs, *wrapped.outputs])
    count = ir.node("Cast", size.outputs, to_fp32)
    joined = ir.node("Concat", [*count.outputs, *picked.outputs], {"axis": 0})
    return [real, *row, size, places, wrapped, picked, count, joined]


def _sketch(row: Array) -> Sketch:
    numbers = row[1:].astype(np.float64)
    if (masks := masked_outputs.find_masks(numbers)) is not None:
        numbers[masks] = 0
    numbers[~np.isfinite(numbers)] = _NOT_FINITE
    return Sketch(int(row[0]) - 1, numbers)  # `flattened` added one number.
