"""Simulating FP16, BF16 and INT8 on an ONNX file: rounding, around FP32 kernels.

A real FP16 graph is no substitute. ONNX Runtime runs most of it in FP32 on a CPU, and drops the
casts in between. It keeps a cast down that is followed at once by a cast up.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from triton_parity.core.precision import BF16, FP16, INT8, Precision
from triton_parity.core.signature import Arrays
from triton_parity.runtime.onnx import editing, int8_plan, int8_rounding, library, modules, quantize
from triton_parity.runtime.onnx.editing import Model, Node, Value
from triton_parity.runtime.simulation.twin import IntegerWeights, samples_left_out

_TYPES = {FP16.name: "FLOAT16", BF16.name: "BFLOAT16"}
# As in the cast plan: low enough to mask, and adding a score to it cannot overflow.
_MASK_VALUE = -32768.0
# These only copy or select numbers. Their other inputs may be sizes, which must stay exact.
MOVES = {
    *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile"),
    *("Slice", "Split", "Concat", "Gather", "GatherND", "GatherElements", "Dropout"),
    *("Shape", "Size", "Cast", "CastLike", "If", "Loop", "Scan", "Relu", "MaxPool"),
}
# As in the cast plan: spectra, linear algebra and torchvision's operators stay in FP32.
IN_FP32 = {"DFT", "STFT", "Det", "NonMaxSuppression", "RoiAlign", "MaxRoiPool", "DeformConv"}
ROUNDED_INPUTS = {"Resize": 1, "Upsample": 1}  # The others are scales and regions.


def write(
    source: Path,
    file: Path,
    precision: Precision,
    keep: Sequence[str] = (),
    calibration: Sequence[Arrays] = (),
    *,
    weights: IntegerWeights | None = None,
    for_cpu: bool = False,
) -> None:
    """Write a simulation of an FP32 file, with the same inputs and outputs, or raise InputError.

    `keep` names the modules that stay in FP32. The rest is for INT8, which takes its ranges from
    `calibration`: batches from `feeds.of`. TensorRT's form rounds what each layer with weights
    reads. A CPU's also rounds what it writes, and the products of two activations, and its ranges
    leave out the most extreme batches.
    """
    style = int8_rounding.Style(weights or IntegerWeights(), not for_cpu, rounds_all=for_cpu)
    model = quantize.prepare(source) if precision is INT8 else editing.load_fp32(source)
    with editing.reporting_failures(f"Cannot simulate {precision} on {source.name}"):
        if precision is INT8:
            layers = int8_plan.layers(model, with_products=for_cpu)
            chosen = [layer for layer in layers if not modules.is_kept(layer, keep)]
            left_out = samples_left_out(len(calibration)) if for_cpu else 0
            ranges = int8_rounding.measure(model, style, calibration, left_out)
            int8_rounding.insert(chosen, style, ranges)
        else:
            editing.infer_types(model)
            clamp_masks(model, precision)
            _insert_rounding(model, precision, keep)
        editing.fix_names(model)
        library.load("onnx_ir.passes.common").RemoveUnusedNodesPass()(model)
    editing.save(model, file)


def _insert_rounding(model: Model, precision: Precision, keep: Sequence[str]) -> None:
    """Round what each operator reads and writes, except for arithmetic on sizes."""
    ir = library.load("onnx_ir")
    varying = editing.activations(model)
    rounded: set[Value] = set()

    def round_trip(value: Value) -> list[Node]:
        down = ir.node("Cast", [value], {"to": ir.DataType[_TYPES[precision.name]]})
        up = ir.node("Cast", down.outputs, {"to": ir.DataType.FLOAT})
        rounded.add(up.outputs[0])
        return [down, up]

    for node in list(model.graph.all_nodes()):
        if varying.isdisjoint(node.outputs) or modules.is_kept(node, keep):
            continue
        if node.op_type in MOVES or node.op_type in IN_FP32:
            if node.op_type in MOVES and rounded.issuperset(filter(editing.is_fp32, node.inputs)):
                rounded.update(node.outputs if node.inputs[0] in rounded else ())
            continue
        for index, value in enumerate(node.inputs[: ROUNDED_INPUTS.get(node.op_type)]):
            # A Python number has no dimensions, and FP16 kernels do not round it.
            is_number = (
                value not in varying and value and value.shape is not None and not value.shape
            )
            if editing.is_fp32(value) and value not in rounded and not is_number:
                casts = round_trip(value)
                node.prepend(casts)
                node.replace_input_with(index, casts[-1].outputs[0])
        for value in filter(editing.is_fp32, node.outputs):
            editing.put_after(value, round_trip(value))


def clamp_masks(model: Model, precision: Precision) -> None:
    """Replace constants that would round to minus infinity, such as -1e9, by _MASK_VALUE."""
    ir = library.load("onnx_ir")

    def clamped(tensor: Value) -> Value:
        if tensor.dtype != ir.DataType.FLOAT or not tensor.size:
            return tensor
        numbers = tensor.numpy()
        if numbers.min() >= -precision.max:
            return tensor
        overflows = np.isfinite(numbers) & (numbers < -precision.max)
        return ir.tensor(np.where(overflows, np.float32(_MASK_VALUE), numbers), name=tensor.name)

    for value in (value for each in model.graphs() for value in each.initializers.values()):
        if not any(node.op_type in int8_plan.LAYERS for node in value.consumers()):
            value.const_value = clamped(value.const_value)
    for node in model.graph.all_nodes():
        if node.op_type == "ConstantOfShape" and "value" in node.attributes:
            node.attributes["value"] = ir.AttrTensor(
                "value", clamped(node.attributes["value"].value)
            )
