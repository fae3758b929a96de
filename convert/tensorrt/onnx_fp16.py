"""Rewriting an FP32 ONNX graph in FP16, for a file whose PyTorch model is not at hand.

It casts where `runtime/onnx/simulate` rounds. ONNX Runtime's own rewriter would cast to FP16
between the operators of a kept module too, which is where such a module overflows.
"""

from collections.abc import Sequence
from pathlib import Path

from triton_parity.core.errors import InputError, suggest
from triton_parity.core.precision import FP16
from triton_parity.runtime.onnx import editing, library, modules, quantize, simulate
from triton_parity.runtime.onnx.editing import Model, Node, Value


def write(source: Path, file: Path, keep: Sequence[str] = ()) -> None:
    """Write the graph in FP16. Its inputs and outputs, and the modules in `keep`, stay in FP32."""
    model = quantize.prepare(source)
    _check_kept_names(model, keep)
    with editing.reporting_failures(f"Cannot rewrite {source} in FP16"):
        editing.infer_types(model)
        simulate.clamp_masks(model, FP16)
        _insert_casts(model, keep)
        library.load("onnx_ir.passes.common").RemoveUnusedNodesPass()(model)
        editing.fix_names(model)
    editing.save(model, file)


def _check_kept_names(model: Model, keep: Sequence[str]) -> None:
    nodes = list(model.graph.all_nodes())
    for name in keep:
        if not any(modules.selects(name, node) for node in nodes):
            paths = (modules.with_parents(modules.module_of(each)) or [each.name] for each in nodes)
            raise InputError(
                f"The graph has no module or node '{name}'.",
                suggest(name, dict.fromkeys(path for each in paths for path in each)),
            )


def _insert_casts(model: Model, keep: Sequence[str]) -> None:
    """Cast each FP16 operator's results back up. The next such operator reads past that cast."""
    ir = library.load("onnx_ir")
    varying = editing.activations(model)
    in_fp16: dict[Value, Value] = {}  # For each result that was cast up, the result itself.
    for node in list(model.graph.all_nodes()):
        if varying.isdisjoint(node.outputs) or modules.is_kept(node, keep) or _needs_fp32(node):
            continue
        operands = node.inputs[: simulate.ROUNDED_INPUTS.get(node.op_type)]
        floats = {index: value for index, value in enumerate(operands) if editing.is_fp32(value)}
        only_moves_fp32 = node.op_type in simulate.MOVES and not in_fp16.keys() >= {
            *floats.values()
        }
        if not floats or only_moves_fp32:
            continue
        for index, value in floats.items():
            if value in in_fp16:
                node.replace_input_with(index, in_fp16[value])
            else:
                down = _cast(value, ir.DataType.FLOAT16, node)
                node.prepend(down)
                node.replace_input_with(index, down.outputs[0])
        for value in filter(editing.is_fp32, node.outputs):
            up = _cast(value, ir.DataType.FLOAT, node)
            editing.put_after(value, [up])
            value.type = ir.TensorType(ir.DataType.FLOAT16)
            in_fp16[up.outputs[0]] = value


def _cast(value: Value, dtype: int, for_node: Node) -> Node:
    mark = {modules.MODULE: modules.name_of(for_node)}
    return library.load("onnx_ir").node("Cast", [value], {"to": dtype}, metadata_props=mark)


def _needs_fp32(node: Node) -> bool:
    """Return whether a node has no FP16 form, or types that the cast of an input would not set."""
    if node.domain or node.op_type in (*simulate.IN_FP32, "Cast") or editing.bodies(node):
        return True
    return any(
        value.dtype is None for value in (*node.inputs, *node.outputs) if value and value.name
    )
