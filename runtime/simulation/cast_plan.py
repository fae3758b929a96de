"""The cast plan: which operators of a model compute in FP16, and which stay in FP32.

`cast_rules` decides, and the plan is written onto the nodes of the model's frozen graph.
The simulated FP16 model turns it into rounding, and `convert trt` turns it into casts.
"""

from collections.abc import Sequence
from pathlib import Path

import torch

from triton_parity.core.errors import InputError, first_line, suggest
from triton_parity.core.precision import FP16, Precision, precision_named
from triton_parity.runtime.jit import graphs, script_io
from triton_parity.runtime.jit.graphs import Graph, Node
from triton_parity.runtime.jit.script_io import Script
from triton_parity.runtime.simulation import cast_rules

CONVOLUTIONS = cast_rules.CONVOLUTIONS
MATH = cast_rules.MATH
_WIDE_SCALAR_TYPES = (6, 7)  # torch's ScalarType numbers for float32 and float64.
_PRECISION = "precision"


def precision_of(node: Node) -> Precision | None:
    return precision_named(node.s(_PRECISION)) if node.hasAttribute(_PRECISION) else None


def check_kept_names(module: Script, keep: Sequence[str], path: Path) -> None:
    """Raise InputError for a name in `keep` that is not a module of the file at `path`."""
    names = list(filter(None, (graphs.user_path(name) for name, _ in module.named_modules())))
    if keep and not names and not hasattr(module, "training"):
        raise InputError(
            f"{path} is frozen, so it has no module names to keep in FP32.",
            "Run `convert trace` on the model's source, or on a file that is not frozen.",
        )
    for name in keep:
        if name not in names:
            raise InputError(f"The model has no module '{name}'.", suggest(name, names))


def load_planned(
    path: Path, keep: Sequence[str] = (), *, precision: Precision = FP16, fold: bool = True
) -> Script:
    """Load and freeze a model, with a module path and a precision on every operator. `keep` names
    the modules that stay in FP32, and `fold` folds BatchNorm into convolutions."""
    module = script_io.load(path)
    check_kept_names(module, keep, path)
    try:
        with script_io.quiet():
            graphs.inline_with_paths(module)
            _assign(module.forward.graph, keep, precision)
            used = {graphs.path_of(node) for node in graphs.walk(module.forward.graph)}
            frozen = graphs.freeze(module)
    except RuntimeError as error:
        raise InputError(f"Cannot plan casts for {path}: {first_line(error)}") from None
    cast_rules.require_operators_in(keep, used)
    graph = frozen.forward.graph
    _fill_gaps(graph, precision)
    if fold:
        fold_batch_norm(graph)
    _clamp_masks(graph, precision)
    return frozen


def copy_planned(module: Script) -> Script:
    """Return a copy of a module from `load_planned` that shares its weights."""
    with script_io.quiet():
        copied = graphs.copy_frozen(module)
    _fill_gaps(copied.forward.graph, FP16)
    return copied


def fold_batch_norm(graph: Graph) -> bool:
    """Fold BatchNorm into convolutions where TensorRT would. Return whether the graph changed."""
    before = len(_batch_norms(graph))
    if before and _can_fold(graph):
        torch._C._jit_pass_fold_frozen_conv_bn(graph)
    return len(_batch_norms(graph)) < before


def bytes_to_fold(graph: Graph) -> int:
    """Return the size of the weights that folding BatchNorm would copy."""
    layers = (node.inputsAt(0).node() for node in _batch_norms(graph))
    convolutions = (layer for layer in layers if graphs.operator(layer) in CONVOLUTIONS)
    weights = (graphs.constant(layer.inputsAt(1)) for layer in convolutions)
    return sum(weight.nbytes for weight in weights if weight is not None)


def _batch_norms(graph: Graph) -> list[Node]:
    return [node for node in graphs.walk(graph) if graphs.operator(node) == "batch_norm"]


def _assign(graph: Graph, keep: Sequence[str], precision: Precision) -> None:
    nodes = list(graphs.walk(graph))
    planned = cast_rules.precisions(map(_as_operator, nodes), keep, precision)
    for node, each in zip(nodes, planned, strict=True):
        if graphs.operator(node) and graphs.path_of(node) is not None:
            node.s_(_PRECISION, each.name)


def _as_operator(node: Node) -> cast_rules.Operator:
    return cast_rules.Operator(
        kind=node.kind(),
        path=graphs.path_of(node),
        inputs=[value.unique() for value in node.inputs()],
        tensors=[value.unique() for value in filter(graphs.is_tensor, node.inputs())],
        outputs=[value.unique() for value in node.outputs()],
        widens=_widens(node),
    )


def _widens(node: Node) -> bool:
    named = graphs.named_inputs(node) if graphs.operator(node) in cast_rules.WIDENING else {}
    # A traced `.to(device)` also records a type, which the model did not ask for.
    if "dtype" not in named or "device" in named:
        return False
    return graphs.constant(named["dtype"]) in _WIDE_SCALAR_TYPES


def _fill_gaps(graph: Graph, precision: Precision) -> None:
    """Give each node that freezing rewrote the module and precision of the operator before it."""
    operators = [node for node in graphs.walk(graph) if graphs.operator(node)]
    path = ""
    if first := next(filter(precision_of, operators), None):  # Nodes before it get its plan too.
        operators.insert(0, first)
    for node in operators:
        if planned := precision_of(node):
            path, precision = graphs.path_of(node) or "", planned
        else:
            graphs.set_path(node, path)
            node.s_(_PRECISION, precision.name)


def _can_fold(graph: Graph) -> bool:
    """Return whether each BatchNorm has its input's precision. Only then does TensorRT fuse it."""
    return all(
        precision_of(node.inputsAt(0).node()) in (None, precision_of(node))
        for node in _batch_norms(graph)
    )


def _clamp_masks(graph: Graph, precision: Precision) -> None:
    """Replace mask constants that would overflow the precision, as -1e9 does FP16."""
    for node in graphs.walk(graph):
        if precision_of(node) is None or graphs.operator(node) in cast_rules.MATH_WITHOUT_MASK:
            continue
        for index, value in enumerate(list(node.inputs())):
            clamped = cast_rules.clamped_mask(graphs.constant(value), precision)
            if clamped is not None and cast_rules.mask_reaches(node, precision, _describe):
                with graph.insert_point_guard(node):
                    node.replaceInput(index, graph.insertConstant(clamped))


def _describe(node: Node) -> tuple[str, Precision | None, list[Node]]:
    users = [use.user for value in node.outputs() for use in value.uses()]
    return graphs.operator(node), precision_of(node), users
