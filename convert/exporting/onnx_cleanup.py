"""Making an exporter's ONNX graph fit to ship: its names, its constants and its metadata."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from triton_parity.core.signature import Signature, TensorSpec
from triton_parity.runtime.onnx import library
from triton_parity.runtime.onnx.editing import Model
from triton_parity.runtime.onnx.modules import MODULE

BATCH = "batch"


def clean(model: Model, signature: Signature) -> None:
    """Edit the model, whose inputs and outputs are in the signature's order."""
    passes = library.load("onnx_ir.passes.common")
    _name_axes(model, signature)
    with np.errstate(over="ignore"):  # A weight too large for FP16 fails the check that follows.
        library.load("onnxscript.optimizer").optimize_ir(model, should_fold=_should_fold)
    _name_tensors(model, signature)
    _name_nodes(model)
    passes.NameFixPass()(model)
    _drop_metadata(model)


def _should_fold(node: Any) -> bool | None:
    """Store weights in FP16 whatever their size. None leaves a node to the optimiser's rules."""
    float16 = library.load("onnx_ir").DataType.FLOAT16
    return True if node.op_type == "Cast" and node.attributes["to"].value == float16 else None


def _values(model: Model) -> Iterator[Any]:
    for graph in model.graphs():
        yield from graph.inputs
        yield from graph.initializers.values()
        for node in graph:
            yield from node.outputs


def _declared_shape(spec: TensorSpec, signature: Signature) -> list[int | str]:
    """Return a tensor's whole shape, with a name for each size that varies."""
    batch: list[int | str] = [BATCH if signature.max_batch_size else 1] if spec.batch_axis else []
    stem = re.sub(r"\W", "_", spec.name)
    sizes = enumerate(spec.shape, start=len(batch))
    return batch + [f"{stem}_dim{axis}" if size == -1 else size for axis, size in sizes]


def _name_axes(model: Model, signature: Signature) -> None:
    """Replace symbols such as `s21`. Two sizes share a name only if they must be equal."""
    ir = library.load("onnx_ir")
    names: dict[str, str] = {}
    for value, spec in zip(model.graph.inputs, signature.inputs, strict=True):
        for size, declared in zip(value.shape, _declared_shape(spec, signature), strict=True):
            if isinstance(declared, str) and not isinstance(size, int) and size.value:
                names.setdefault(size.value, declared)

    def renamed(size: Any) -> Any:
        if isinstance(size, int) or not size.value:
            return size
        return names.get(size.value) or re.sub(r"\w+", lambda m: names.get(m[0], m[0]), size.value)

    for value in _values(model):
        if value.shape is not None:
            value.shape = ir.Shape([renamed(size) for size in value.shape])


def _name_tensors(model: Model, signature: Signature) -> None:
    """Give the inputs and outputs the signature's names, and the outputs its shapes."""
    ir, graph = library.load("onnx_ir"), model.graph
    specs = (*signature.inputs, *signature.outputs)
    for value, spec in zip((*graph.inputs, *graph.outputs), specs, strict=True):
        value.name = spec.name
    of_inputs = {size.value for v in graph.inputs for size in v.shape if not isinstance(size, int)}
    for value, spec in zip(graph.outputs, signature.outputs, strict=True):
        shape = _declared_shape(spec, signature)
        if value.shape is not None and len(value.shape) == len(shape):
            for axis, size in enumerate(value.shape):
                if shape[axis] != BATCH and isinstance(shape[axis], str) and str(size) in of_inputs:
                    shape[axis] = str(size)
        value.shape = ir.Shape(shape)


def _name_nodes(model: Model) -> None:
    """Name each node `MODULE/OPERATOR`, and its weights and results after it.

    A node that the optimiser made takes the module of the node that it feeds.
    """
    nodes = list(model.graph.all_nodes())
    for node in reversed(nodes):
        if MODULE not in node.metadata_props:
            users = (user for value in node.outputs for user in value.consumers())
            modules = (user.metadata_props.get(MODULE, "") for user in users)
            node.metadata_props[MODULE] = next(modules, "")
    seen: Counter[str] = Counter()
    for node in nodes:
        name = f"{node.metadata_props[MODULE]}/{node.op_type}"
        node.name = f"{name}_{seen[name]}" if seen[name] else name
        seen[name] += 1
    named = {*model.graph.inputs, *model.graph.outputs}
    for node in nodes:
        weights = [
            (i, v) for i, v in enumerate(node.inputs) if v is not None and v.is_initializer()
        ]
        for side, values in (("input", weights), ("output", list(enumerate(node.outputs)))):
            for index, value in values:
                if value.name and value not in named:  # An unused optional output has no name.
                    value.name = f"{node.name}_{side}_{index}"
                    named.add(value)


def _drop_metadata(model: Model) -> None:
    """Drop the exporter's notes, which hold stack traces and so the paths of this machine."""
    for each in (model, *model.graphs(), *_values(model)):
        each.metadata_props.clear()
        each.doc_string = None
    for node in model.graph.all_nodes():
        module = node.metadata_props[MODULE]
        node.metadata_props.clear()
        node.metadata_props[MODULE] = module
        node.doc_string = None
