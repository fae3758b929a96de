"""Translating a TorchScript file to an ONNX graph, with torch's older exporter.

It takes loops, branches and LSTMs, and is quick. It has no cast plan, so the graph stays FP32.
"""

import re
from collections.abc import Sequence
from pathlib import Path

import torch

from triton_parity.core import files
from triton_parity.core.signature import Signature
from triton_parity.runtime.jit import graphs, script_io
from triton_parity.runtime.onnx import library, modules
from triton_parity.runtime.onnx.editing import Model


def translate(
    path: Path, signature: Signature, examples: Sequence[torch.Tensor], opset: int
) -> Model:
    """Return the graph, with each node's module noted. The exporter raises errors of many types.

    The signature's inputs and the examples are in the order of forward()'s arguments.
    """
    ir, module = library.load("onnx_ir"), script_io.load(path)
    axes = {}
    for number, spec in enumerate(signature.inputs):
        batch = [-1 if signature.max_batch_size else 1] if spec.batch_axis else []
        varying = [axis for axis, size in enumerate([*batch, *spec.shape]) if size == -1]
        axes[f"input_{number}"] = {axis: f"size_{number}_{axis}" for axis in varying}
    with files.temporary_folder() as folder:
        file = folder / "model.onnx"
        torch.onnx.export(
            module,
            tuple(examples),
            str(file),
            dynamo=False,
            opset_version=opset,
            input_names=list(axes),
            dynamic_axes=axes,
        )
        model = ir.external_data.load_to_model(ir.load(file))
    # The exporter drops an input that the model ignores, and clients still send it.
    kept = {value.name: value for value in model.graph.inputs}
    model.graph.inputs.clear()
    for (name, varying_axes), example in zip(axes.items(), examples, strict=True):
        shape = [varying_axes.get(axis, size) for axis, size in enumerate(example.shape)]
        unused = ir.val(name, ir.tensor(example.numpy()).dtype, shape)
        model.graph.inputs.append(kept.get(name, unused))
    known = {name for name, _ in module.named_modules()}
    for node in model.graph.all_nodes():
        node.metadata_props[modules.MODULE] = _module_in_name(node.name or "", known)
    return model


def _module_in_name(node: str, known: set[str]) -> str:
    """Return `head.2` for `/head/2/Gemm`. A module's second call is `/head/2_1/Gemm`."""
    path = ""
    for scope in node.split("/")[1:-1]:
        children = (f"{path}.{each}".lstrip(".") for each in (scope, re.sub(r"_\d+$", "", scope)))
        path = next((each for each in children if each in known), path)
    return graphs.user_path(path)
