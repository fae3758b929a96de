"""Calibrating an FP32 graph once, and writing it in INT8 with ONNX Runtime's quantiser."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from triton_parity.core.errors import InputError, suggest
from triton_parity.core.signature import Arrays
from triton_parity.runtime.onnx import editing, int8_plan, library, modules, probe
from triton_parity.runtime.onnx.editing import Model, Node, Value
from triton_parity.runtime.onnx.int8_plan import Form, Plan

CALIBRATION_SAMPLES = 256  # Unless the user sets a limit.
CALIBRATION_BATCH_SIZE = 8


def prepare(path: Path) -> Model:
    """Load a graph and simplify it as an engine would: fold BatchNorm, and transposed weights."""
    model = editing.load_fp32(path)
    modules.mark(model)
    ir, passes = library.load("onnx_ir"), library.load("onnx_ir.passes.common")
    with editing.reporting_failures(f"Cannot simplify the graph of {path.name}"):
        ir.external_data.load_to_model(model)
        passes.IdentityEliminationPass()(model)
        _optimize(model)
    return model


def _optimize(model: Model) -> None:
    def should_fold(node: Node) -> bool | None:
        return True if node.op_type == "Transpose" else None  # None leaves it to the optimiser.

    # A fused node gets the module of its last part, such as the BatchNorm, and no telling name.
    first_parts = {
        (node.op_type, node.inputs[0], node.inputs[1].name): node
        for node in model.graph
        if node.op_type in int8_plan.LAYERS
    }
    library.load("onnxscript.optimizer").optimize_ir(model, should_fold=should_fold)
    for node in model.graph:
        if node.op_type in int8_plan.LAYERS:
            original = first_parts.get((node.op_type, node.inputs[0], node.inputs[1].name), node)
            node.name = original.name
            node.metadata_props[modules.MODULE] = modules.module_of(original)
    editing.fix_names(model)


class Quantizer:
    """An FP32 graph from `prepare`, and the ranges of its tensors on the calibration batches."""

    def __init__(self, model: Model, form: Form, calibration: Iterable[Arrays]) -> None:
        self.model, self.form = model, form
        possible = int8_plan.layers(model)
        plan = int8_plan.make(model, form, possible)
        values = [value for layer in possible for value in int8_plan.operands(layer)]
        values += [*plan.integer_outputs, *(link.outputs[0] for link in plan.links)]
        values = list(dict.fromkeys(values))
        self.ranges = probe.ranges(model, values, calibration) if values else {}
        self.layers = [
            layer
            for layer in possible
            if all(
                int8_plan.is_usable(self.ranges[each.name]) for each in int8_plan.operands(layer)
            )
        ]
        # The layers that read a mask or an infinity, which leaves no steps for the other numbers.
        self.unusable = [layer for layer in possible if layer not in self.layers]

    @property
    def layer_count(self) -> int:
        """How many layers have weights, including those that INT8 cannot take over."""
        varying = editing.activations(self.model)
        return sum(
            node.op_type in (*int8_plan.LAYERS, "LSTM", "GRU", "RNN")
            and sum(value in varying for value in node.inputs[:2]) == 1
            for node in self.model.graph.all_nodes()
        )

    def layers_without(self, keep: Sequence[str]) -> list[Node]:
        return [layer for layer in self.layers if not modules.is_kept(layer, keep)]

    def write(self, file: Path, keep: Sequence[str] = ()) -> None:
        """Write the graph with every layer in INT8, except those that `keep` selects."""
        ir = library.load("onnx_ir")
        names = {layer.name for layer in self.layers_without(keep)}
        model = self.model.clone()
        chosen = [node for node in model.graph if node.name in names]
        if chosen:
            plan = int8_plan.make(model, self.form, chosen, keep)
            with editing.reporting_failures("ONNX Runtime cannot quantise the graph"):
                model = ir.from_proto(_quantize(model, self.form, plan, dict(self.ranges)))
                _tidy(model)
        editing.save(model, file)


def check_kept_names(model: Model, keep: Sequence[str]) -> None:
    """Raise InputError for a name that selects no layer."""
    layers = [node for node in model.graph.all_nodes() if node.op_type in int8_plan.LAYERS]
    for name in keep:
        if not any(modules.selects(name, layer) for layer in layers):
            paths = (
                modules.with_parents(modules.module_of(each)) or [each.name] for each in layers
            )
            raise InputError(
                f"The model has no convolution or matrix product in '{name}', so keeping it in "
                "FP32 would do nothing.",
                suggest(name, dict.fromkeys(path for each in paths for path in each)),
            )


def _quantize(model: Model, form: Form, plan: Plan, ranges: dict[str, probe.Range]) -> Any:
    """Return the quantised ModelProto. The quantiser rounds a tensor for all of its readers."""
    ir, quantization = library.load("onnx_ir"), library.load("onnxruntime.quantization")
    copies = {_copy_for_layers(value, plan): value for value in plan.copied}
    for layer in plan.layers:
        _copy_shared_weights(layer)
    editing.fix_names(model)
    ranges |= {copy.name: ranges[value.name] for copy, value in copies.items()}
    for value in (*copies, *(value for node in model.graph for value in node.outputs)):
        if value.name in ranges:
            value.dtype = ir.DataType.FLOAT
    proto = ir.to_proto(model)
    # The types are known, so the quantiser need not write the model out to infer them.
    library.load("onnxruntime.quantization.quant_utils").add_infer_metadata(proto)

    nodes = (*plan.layers, *plan.links)
    tensors = {
        name: quantization.TensorData(lowest=np.float32(low), highest=np.float32(high))
        for name, (low, high) in ranges.items()
    }
    types = quantization.QuantType
    quantizer = quantization.QDQQuantizer(
        proto,
        per_channel=True,
        # An x86 CPU without VNNI adds pairs of uint8 x int8 products in 16 bits, which overflow
        # unless the weights have 7 bits.
        reduce_range=form.for_cpu,
        weight_qType=types.QInt8,
        activation_qType=types.QUInt8 if form.for_cpu else types.QInt8,
        tensors_range=quantization.TensorsData(quantization.CalibrationMethod.MinMax, tensors),
        nodes_to_quantize=[node.name for node in nodes],
        nodes_to_exclude=[],
        op_types_to_quantize=sorted({node.op_type for node in nodes}),
        extra_options={
            "ActivationSymmetric": not form.for_cpu,
            "WeightSymmetric": True,
            "QuantizeBias": form.for_cpu,
            "OpTypesToExcludeOutputQuantization": int8_plan.LAYERS,
        },
    )
    for value in plan.integer_outputs:
        quantizer.quantize_activation_tensor(value.name)
    return quantizer.quantize_model()


def _copy_for_layers(value: Value, plan: Plan) -> Value:
    readers = [layer for layer in plan.layers if value in layer.inputs]
    copy = editing.insert(readers[0], "Identity", [value])
    copy.name = f"{value.name}_copy"
    for use in value.uses():
        if use.node in readers:
            use.node.replace_input_with(use.idx, copy)
    return copy


def _copy_shared_weights(layer: Node) -> None:
    """Give a layer its own weights. Tied ones may be needed in FP32, or along another axis."""
    ir = library.load("onnx_ir")
    for index, value in enumerate(layer.inputs):
        if value is not None and value.is_initializer() and len(value.uses()) > 1:
            name = f"{value.name}_of_{layer.name}_{index}"
            own = ir.val(name, const_value=ir.tensor(value.const_value.numpy(), name=name))
            layer.graph.register_initializer(own)
            layer.replace_input_with(index, own)


def _tidy(model: Model) -> None:
    passes = library.load("onnx_ir.passes.common")
    passes.TopologicalSortPass()(model)
    passes.IdentityEliminationPass()(model)
    passes.RemoveUnusedNodesPass()(model)
    model.metadata_props.pop("onnx.infer", None)
