"""Translating a TorchScript file to an ONNX graph, with torch's older exporter.

It takes loops, branches and LSTMs, and is quick. It has no cast plan, so the graph stays FP32.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from triton_parity.core import files
from triton_parity.core.signature import Signature
from triton_parity.runtime.jit import graphs, script_io
from triton_parity.runtime.onnx import library, modules
from triton_parity.runtime.onnx.editing import Model, Node


def translate(
    path: Path,
    signature: Signature,
    examples: Sequence[torch.Tensor],
    opset: int,
    *,
    fold: bool = True,
) -> Model:
    """Return the graph, with each node's module noted. The exporter raises errors of many types.

    The signature's inputs and the examples are in the order of forward()'s arguments. `fold`
    merges constants, and so loses the weights' names, which tell modules of one name apart.
    """
    ir, module = library.load("onnx_ir"), script_io.load(path)
    axes = {}
    for number, spec in enumerate(signature.inputs):
        batch = [-1 if signature.max_batch_size else 1] if spec.batch_axis else []
        varying = [axis for axis, size in enumerate([*batch, *spec.shape]) if size == -1]
        axes[f"input_{number}"] = {axis: f"size_{number}_{axis}" for axis in varying}
    # On an error, the exporter prints its whole graph from C++.
    with (
        files.temporary_folder() as folder,
        mock.patch.object(torch._C, "_jit_onnx_log"),
        _ranked_unflatten(opset),
    ):
        file = folder / "model.onnx"
        torch.onnx.export(
            module,
            tuple(examples),
            str(file),
            dynamo=False,
            opset_version=opset,
            input_names=list(axes),
            dynamic_axes=axes,
            do_constant_folding=fold,
        )
        model = ir.external_data.load_to_model(ir.load(file))
    # The exporter drops an input that the model ignores, and clients still send it.
    kept = {value.name: value for value in model.graph.inputs}
    model.graph.inputs.clear()
    for (name, varying_axes), example in zip(axes.items(), examples, strict=True):
        shape = [varying_axes.get(axis, size) for axis, size in enumerate(example.shape)]
        unused = ir.val(name, ir.tensor(example.numpy()).dtype, shape)
        model.graph.inputs.append(kept.get(name, unused))
    _note_modules(model, [name for name, _ in module.named_modules()])
    return model


@contextmanager
def _ranked_unflatten(opset: int) -> Iterator[None]:
    """Tell the exporter the rank of what `unflatten` gives. nn.MultiheadAttention fails without."""
    from torch.onnx._internal.torchscript_exporter.symbolic_opset13 import unflatten

    def ranked(graph: Any, tensor: Any, dim: Any, sizes: Any) -> Any:
        result, rank = unflatten(graph, tensor, dim, sizes), tensor.type().dim()
        if sizes.node().kind() == "prim::ListConstruct":
            count = sizes.node().inputsSize()
        else:
            (count,) = sizes.type().sizes() or [None]
        if rank is None or count is None:
            return result
        return result.setType(tensor.type().with_sizes([None] * (rank + count - 1)))

    torch.onnx.utils.register_custom_op_symbolic("aten::unflatten", ranked, opset)
    try:
        yield
    finally:
        torch.onnx.utils.unregister_custom_op_symbolic("aten::unflatten", opset)


def _note_modules(model: Model, known: Sequence[str]) -> None:
    """Where a node's name fits several modules, its weights decide, or else the node before it."""
    previous = ""
    for node in model.graph.all_nodes():
        fitting = _modules_that_fit(tuple((node.name or "").split("/")[1:-1]), known)
        owners = [name.rpartition(".")[0] for name in _weight_names(node)]
        path = max(fitting, key=lambda x: (x in owners, _shared_parents(x, previous)))
        if path in owners:
            previous = path
        node.metadata_props[modules.MODULE] = graphs.user_path(path)


def _shared_parents(path: str, other: str) -> int:
    return len(set(modules.with_parents(path)) & set(modules.with_parents(other)))


def _modules_that_fit(scopes: Sequence[str], known: Sequence[str]) -> list[str]:
    """Return `head.2` for `/head/2/Gemm`, and for its second call, `/head/2_1/Gemm`.

    A name leaves out the modules that are never called, such as a ModuleList.
    """
    paths = [""]
    for scope in scopes:
        endings = (f".{scope}", "." + re.sub(r"_\d+$", "", scope))
        starts = tuple(f".{path}." if path else "." for path in paths)
        inside = [each for each in known if f".{each}".startswith(starts)]
        named = [each for each in inside if f".{each}".endswith(endings)]
        paths = sorted(named, key=lambda each: each.count(".")) or paths
    return paths


def _weight_names(node: Node) -> Iterator[str]:
    for value in node.inputs:
        if value is not None and value.is_initializer():
            yield value.name
        elif value is not None and value.producer() and value.producer().op_type == "Transpose":
            yield from _weight_names(value.producer())
