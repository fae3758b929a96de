"""Getting a published model as a `torch.export` program, in the precision of a variant.

There are two routes. One starts from the export that `convert trace` stored. The other, for a
version without a usable one, starts from the TorchScript file and torch's private converter.
"""

import logging
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

from torch import fx

from triton_parity.convert.exporting import casting, folding, plan, stored
from triton_parity.convert.exporting.unsupported import UnsupportedError
from triton_parity.core.errors import InputError
from triton_parity.core.precision import FP32, Precision
from triton_parity.core.repository.store import Artifact
from triton_parity.core.signature import Signature
from triton_parity.runtime.simulation import cast_plan

log = logging.getLogger(__name__)

Route = Literal["export", "converter"]
_ROUTE = "route"


def program_of(
    parent: Artifact,
    signature: Signature,
    precision: Precision = FP32,
    keep: Sequence[str] = (),
    *,
    opt_batch: int | None = None,
    use_export: bool = True,
) -> Any:
    """Return an ExportedProgram on the CPU that holds the cast plan's casts.

    It takes the signature's inputs in order, and returns its outputs in order, in their own types.
    Its example has `opt_batch` rows. Raises UnsupportedError if the model is not one fixed graph.
    """
    if use_export and (graph := _stored_graph(parent, signature)) is not None:
        fold = partial(folding.fold, precision=precision)
        try:
            plan.assign(graph.graph, keep, precision)
            return _made_by("export", casting.export(graph, signature, opt_batch, fold))
        except UnsupportedError as error:
            log.info("The export fails at %s, so TorchScript is converted.", error.operators[0])
        except InputError:
            # A script also knows a module that is called by another method than forward(). If the
            # name is simply wrong, the other route says so.
            log.debug("The export lacks a module to keep in FP32.", exc_info=True)

    from triton_parity.convert.exporting import converter

    module = cast_plan.load_planned(parent.path, keep, precision=precision)
    with casting.reporting_failures(signature):
        graph = converter.to_fx(module)
    return _made_by("converter", casting.export(graph, signature, opt_batch))


def route_of(program: Any) -> Route:
    """Return what a program from `program_of` was made from."""
    route: Route = program.graph_module.meta[_ROUTE]
    return route


def _made_by(route: Route, program: Any) -> Any:
    program.graph_module.meta[_ROUTE] = route
    return program


def _stored_graph(parent: Artifact, signature: Signature) -> fx.GraphModule | None:
    path = stored.file_of(parent, signature)
    if path is None:
        return None
    try:
        with casting.silenced():
            graph: fx.GraphModule = stored.load(path)
    except InputError as error:
        log.info("The export is not used, and TorchScript is converted. %s", error.message)
        return None
    return graph
