"""Translating a published model to an ONNX graph in memory, by either of torch's two exporters."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest import mock

import torch

from triton_parity.convert.exporting import casting, marks, plan, pooling, programs, shape_profile
from triton_parity.convert.exporting.unsupported import UnsupportedError
from triton_parity.core.errors import first_line
from triton_parity.core.precision import Precision
from triton_parity.core.repository.store import Artifact
from triton_parity.core.signature import Signature
from triton_parity.runtime.jit import onnx_export
from triton_parity.runtime.onnx import modules
from triton_parity.runtime.onnx.editing import Model

_EXPORTER = "torch.onnx.export"
# How each of the two exporters says that it lacks an operator.
_NO_OPERATOR = re.compile(
    r"No ONNX function found for <OpOverload\(op='\w+\.(\w+)|the operator '\w+::(\w+)' to ONNX"
)


@contextmanager
def quiet() -> Iterator[None]:
    """Hide what the exporters log. On an error, the older one prints its whole graph from C++."""
    with casting.silenced(), mock.patch.object(torch._C, "_jit_onnx_log"):
        yield


def from_program(
    parent: Artifact, signature: Signature, precision: Precision, keep: Sequence[str], opset: int
) -> tuple[Model, str]:
    """Translate the program that holds the cast plan's casts. Also return the program's route."""
    if signature.max_batch_size == 1:  # Triton refuses a fixed batch size, even if it is 1.
        signature = replace(signature, max_batch_size=2)
    program = programs.program_of(parent, signature, precision, keep)
    route = programs.route_of(program)
    with _reporting_failures(program):
        with casting.as_exported(program):
            program = pooling.for_any_size(program)
        for node in program.graph.nodes:
            # The exporter hands this key on to the ONNX nodes, and drops the cast plan's own mark.
            module = marks.module_of(node)
            node.meta["nn_module_stack"] = {module: (module, "Module")}
        exported = torch.onnx.export(program, opset_version=opset, optimize=False, verbose=False)
    assert exported is not None
    model = exported.model
    # The exporter keeps its own opset, with no error, where it cannot lower a graph.
    if (written := model.opset_imports[""]) > opset:
        reason = f"it writes opset {written}, and the image that NGC_TAG names loads {opset}"
        raise UnsupportedError.of(_EXPORTER, reason)
    modules.mark(model)
    return model, route


def from_torchscript(parent: Artifact, signature: Signature, opset: int) -> Model:
    """Use torch's older exporter. It takes loops, branches and LSTMs, but has no cast plan."""
    with _reporting_failures():
        examples = shape_profile.examples(signature)
        return onnx_export.translate(parent.path, signature, examples, opset)


@contextmanager
def _reporting_failures(program: Any = None) -> Iterator[None]:
    try:
        yield
    except (OSError, MemoryError):
        raise
    except Exception as error:  # The exporters raise many types, each around the one before.
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        reason = re.sub(r"\x1b\[[\d;]*m", "", first_line(cause))
        if lacking := _NO_OPERATOR.search(reason):
            raise _no_operator(lacking[1] or lacking[2], program) from None
        raise UnsupportedError.of(_EXPORTER, reason) from None


def _no_operator(name: str, program: Any) -> UnsupportedError:
    nodes = program.graph.nodes if program else ()
    places = (marks.module_of(node) for node in nodes if plan.operator_name(node) == name)
    return UnsupportedError.of(f"aten::{name}", "it has no ONNX form", next(places, ""))
