"""Translating a published model to an ONNX graph in memory, by either of torch's two exporters."""

import ast
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from typing import Any

import torch

from triton_parity.convert.exporting import casting, marks, programs, shape_profile
from triton_parity.convert.exporting.unsupported import UnsupportedError
from triton_parity.core import files
from triton_parity.core.errors import first_line
from triton_parity.core.precision import Precision
from triton_parity.core.repository.store import Artifact
from triton_parity.core.signature import Signature
from triton_parity.runtime.jit import graphs, script_io
from triton_parity.runtime.onnx import library

Model = Any  # onnx_ir.Model
# The key in a node's `metadata_props` for the path of the module that it came from.
MODULE = "module"


@contextmanager
def quiet() -> Iterator[None]:
    """Hide what the exporters log and print. The older one prints its whole graph on an error."""
    with casting.silenced(), redirect_stdout(io.StringIO()):
        yield


def from_program(
    parent: Artifact, signature: Signature, precision: Precision, keep: Sequence[str], opset: int
) -> tuple[Model, str]:
    """Translate the program that holds the cast plan's casts. Also return the program's route."""
    if signature.max_batch_size == 1:  # Triton refuses a fixed batch size, even if it is 1.
        signature = replace(signature, max_batch_size=2)
    program = programs.program_of(parent, signature, precision, keep)
    for node in program.graph.nodes:
        # The exporter hands this key on to the ONNX nodes, and drops the cast plan's own mark.
        module = marks.origin(node).get("module", "")
        node.meta["nn_module_stack"] = {module: (module, "Module")}
    with _reporting_failures():
        exported = torch.onnx.export(program, opset_version=opset, optimize=False, verbose=False)
    assert exported is not None
    for node in exported.model.graph.all_nodes():
        if scopes := node.metadata_props.get("pkg.torch.onnx.name_scopes"):
            node.metadata_props[MODULE] = "".join(ast.literal_eval(scopes)[-2:-1])
    return exported.model, programs.route_of(program)


def from_torchscript(parent: Artifact, signature: Signature, opset: int) -> Model:
    """Use torch's older exporter. It takes loops, branches and LSTMs, but has no cast plan."""
    ir = library.load("onnx_ir")
    module, examples = script_io.load(parent.path), shape_profile.examples(signature)
    axes = {}
    for number, spec in enumerate(signature.inputs):
        batch = [-1 if signature.max_batch_size else 1] if spec.batch_axis else []
        varying = [axis for axis, size in enumerate([*batch, *spec.shape]) if size == -1]
        axes[f"input_{number}"] = {axis: f"size_{number}_{axis}" for axis in varying}
    with files.temporary_folder() as folder, _reporting_failures():
        file = folder / "model.onnx"
        torch.onnx.export(
            module,
            examples,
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
        node.metadata_props[MODULE] = _module_in_name(node.name or "", known)
    return model


def _module_in_name(node: str, known: set[str]) -> str:
    """Return `head.2` for `/head/2/Gemm`. A module's second call is `/head/2_1/Gemm`."""
    path = ""
    for scope in node.split("/")[1:-1]:
        children = (f"{path}.{each}".lstrip(".") for each in (scope, re.sub(r"_\d+$", "", scope)))
        path = next((each for each in children if each in known), path)
    return graphs.user_path(path)


@contextmanager
def _reporting_failures() -> Iterator[None]:
    try:
        yield
    except (OSError, MemoryError):
        raise
    except Exception as error:  # The exporters raise many types, each around the one before.
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        reason = re.sub(r"\x1b\[[\d;]*m", "", first_line(cause))
        raise UnsupportedError.of("torch.onnx.export", reason) from None
