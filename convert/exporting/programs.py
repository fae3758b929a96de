"""Getting a published model as a `torch.export` program, in the precision of a variant."""

from collections.abc import Sequence
from typing import Any

from triton_parity.convert.exporting import casting, converter
from triton_parity.core.precision import FP32, Precision
from triton_parity.core.repository.store import Artifact
from triton_parity.core.signature import Signature
from triton_parity.runtime.simulation import cast_plan

_ROUTE = "route"


def program_of(
    parent: Artifact,
    signature: Signature,
    precision: Precision = FP32,
    keep: Sequence[str] = (),
    *,
    opt_batch: int | None = None,
) -> Any:
    """Return an ExportedProgram on the CPU that holds the cast plan's casts.

    It takes the signature's inputs in order, and returns its outputs in order, in their own types.
    Its example has `opt_batch` rows. Raises UnsupportedError if the model is not one fixed graph.
    """
    module = cast_plan.load_planned(parent.path, keep, precision=precision)
    with casting.reporting_failures(signature):
        graph = converter.to_fx(module)
    program = casting.export(graph, signature, opt_batch)
    program.graph_module.meta[_ROUTE] = "converter"
    return program


def route_of(program: Any) -> str:
    """Return what a program from `program_of` was made from: "export" or "converter"."""
    return str(program.graph_module.meta[_ROUTE])
