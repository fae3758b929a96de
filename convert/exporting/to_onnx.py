"""Translating a published model to an ONNX graph in memory, by either of torch's two exporters."""

import ast
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from triton_parity.convert.exporting import marks, programs
from triton_parity.core.precision import Precision
from triton_parity.core.repository.store import Artifact
from triton_parity.core.signature import Signature

Model = Any  # onnx_ir.Model
# The key in a node's `metadata_props` for the path of the module that it came from.
MODULE = "module"


def from_program(
    parent: Artifact, signature: Signature, precision: Precision, keep: Sequence[str], opset: int
) -> Model:
    """Translate the model's `torch.export` program, which holds the cast plan's casts."""
    if signature.max_batch_size == 1:  # Triton refuses a fixed batch size, even if it is 1.
        signature = replace(signature, max_batch_size=2)
    program = programs.program_of(parent, signature, precision, keep)
    for node in program.graph.nodes:
        # The exporter hands this key on to the ONNX nodes, and drops the cast plan's own mark.
        module = marks.origin(node).get("module", "")
        node.meta["nn_module_stack"] = {module: (module, "Module")}
    exported = torch.onnx.export(program, opset_version=opset, optimize=False, verbose=False)
    assert exported is not None
    for node in exported.model.graph.all_nodes():
        if scopes := node.metadata_props.get("pkg.torch.onnx.name_scopes"):
            node.metadata_props[MODULE] = "".join(ast.literal_eval(scopes)[-2:-1])
    return exported.model
