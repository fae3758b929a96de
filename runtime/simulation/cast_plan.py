"""The cast plan: which operators of a model compute in FP16, and which stay in FP32.

The plan is written onto the nodes of the model's frozen graph. The twin turns it into rounding,
and `convert trt` turns it into casts.
"""

from collections.abc import Sequence
from pathlib import Path

import torch

from triton_parity.core.errors import InputError, first_line, suggest
from triton_parity.core.precision import (
    FP16,
    FP32,
    Precision,
)
from triton_parity.runtime.jit import graphs, script_io
from triton_parity.runtime.jit.graphs import Graph, Node
from triton_parity.runtime.jit.script_io import Script

# Masks hold values such as -1e9. Half of FP16's range still masks, and adding a score to it
# cannot overflow.
MASK_VALUE = -32768.0
MATH = {
    *("_convolution", "convolution", "_convolution_mode", "conv1d", "conv2d", "conv3d"),
    *("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
    *("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum"),
    "scaled_dot_product_attention",
}
_WIDENING = {"to", "softmax", "log_softmax", "sum", "mean", "cumsum"}
# PyTorch has no FP16 kernels for these, or only for some sizes and devices.
_NO_FP16 = {
    *("cdist", "pdist", "quantile", "nanquantile", "histc", "matrix_exp", "cholesky_solve"),
    *("inverse", "pinverse", "det", "logdet", "slogdet", "svd", "qr", "cholesky", "lu_solve"),
    *("cholesky_inverse", "triangular_solve"),
}
_LINEAR_ALGEBRA_WITH_FP16 = {"linalg_norm", "linalg_vector_norm", "linalg_cross", "linalg_vecdot"}
_ON_COMPLEX = {"stft", "istft", "complex", "polar", "view_as_complex"}
_FLOAT32, _FLOAT64 = 6, 7  # torch's ScalarType numbers.
_PRECISION = "precision"


def precision_of(node: Node) -> str | None:
    return str(node.s(_PRECISION)) if node.hasAttribute(_PRECISION) else None


def module_names(module: Script) -> list[str]:
    return list(filter(None, (graphs.user_path(name) for name, _ in module.named_modules())))


def check_keep(module: Script, keep: Sequence[str], path: Path) -> None:
    names = module_names(module)
    if keep and not names and not hasattr(module, "training"):
        raise InputError(
            f"{path} is frozen, so it has no module names to keep in FP32.",
            "Run `convert trace` on the model's source, or on a file that is not frozen.",
        )
    for name in keep:
        if name not in names:
            raise InputError(f"The model has no module '{name}'.", suggest(name, names))


def planned(
    path: Path, keep: Sequence[str] = (), *, precision: Precision = FP16, fold: bool = True
) -> Script:
    """The model in `path`, frozen, with a module path and a precision on every operator."""
    module = script_io.load(path)
    check_keep(module, keep, path)
    try:
        with script_io.quiet():
            graphs.inline_with_paths(module)
            _assign(module.forward.graph, keep, precision)
            ran = {graphs.path_of(node) for node in graphs.walk(module.forward.graph)}
            frozen = graphs.freeze(module)
    except RuntimeError as error:
        raise InputError(f"Cannot plan casts for {path}: {first_line(error)}") from None
    for name in keep:
        if not any(graphs.inside(each, name) for each in ran if each):
            raise InputError(
                f"No operator of the traced model lies in '{name}', "
                "so keeping it would do nothing.",
                "Name the module whose forward() does the work.",
            )
    graph = frozen.forward.graph
    _fill_gaps(graph, precision)
    if fold and _can_fold(graph):
        torch._C._jit_pass_fold_frozen_conv_bn(graph)
    _clamp_masks(graph)
    return frozen


def _assign(graph: Graph, keep: Sequence[str], precision: Precision) -> None:
    """A model's own `.float()` holds for what is computed from it inside the same module, up to
    a convolution or matrix product whose other operand was not widened too. So does the FP32 of
    an FFT, whose squares would soon overflow."""
    widened: dict[int, str] = {}
    for node in graphs.walk(graph):
        name, path = graphs.operator(node), graphs.path_of(node)
        tensors = [value.unique() for value in node.inputs() if graphs.is_tensor(value)]
        inputs = [value.unique() for value in node.inputs()]
        owners = [widened[each] for each in inputs if each in widened]
        owners = [owner for owner in owners if path is None or graphs.inside(path, owner)]
        if (name in _WIDENING and _widens(node)) or name in _ON_COMPLEX or name.startswith("fft_"):
            owners.append(path or "")
        elif name in (*MATH, "type_as") and not set(tensors[:2]) <= widened.keys():
            owners = []
        if owners:
            widened.update({value.unique(): min(owners, key=len) for value in node.outputs()})
        if name and path is not None:
            kept = (
                owners or _needs_fp32(node) or any(graphs.inside(path, module) for module in keep)
            )
            node.s_(_PRECISION, FP32.name if kept else precision.name)


def _needs_fp32(node: Node) -> bool:
    name = graphs.operator(node)
    if name.startswith("linalg_"):
        return name not in _LINEAR_ALGEBRA_WITH_FP16
    # torch's own autocast runs torchvision's operators in FP32 too.
    return name in _NO_FP16 or node.kind().startswith("torchvision::")


def _widens(node: Node) -> bool:
    named = graphs.named_inputs(node)
    # A traced `.to(device)` records the type too, without meaning it.
    if "dtype" not in named or "device" in named:
        return False
    return graphs.constant(named["dtype"]) in (_FLOAT32, _FLOAT64)


def _fill_gaps(graph: Graph, precision: Precision) -> None:
    """Freezing rewrites a few nodes; each takes after the operator before it."""
    operators = [node for node in graphs.walk(graph) if graphs.operator(node)]
    last = next((node for node in operators if precision_of(node)), None)
    for node in operators:
        if precision_of(node) is None:
            graphs.set_path(node, (last and graphs.path_of(last)) or "")
            node.s_(_PRECISION, (last and precision_of(last)) or precision.name)
        last = node


def _can_fold(graph: Graph) -> bool:
    """TensorRT fuses BatchNorm into its convolution, unless their precisions differ."""
    return all(
        precision_of(node.inputsAt(0).node()) in (None, precision_of(node))
        for node in graphs.walk(graph)
        if graphs.operator(node) == "batch_norm"
    )


def _clamp_masks(graph: Graph) -> None:
    for node in graphs.walk(graph):
        if precision_of(node) is None or graphs.operator(node) in MATH - {
            "scaled_dot_product_attention"
        }:
            continue
        for at, value in enumerate(list(node.inputs())):
            known = graphs.constant(value)
            clamped: torch.Tensor | float | None
            if isinstance(known, torch.Tensor) and known.is_floating_point():
                huge = known.isfinite() & (known < -FP16.max)
                clamped = known.masked_fill(huge, MASK_VALUE) if huge.any() else None
            else:
                huge_scalar = isinstance(known, float) and -float("inf") < known < -FP16.max
                clamped = MASK_VALUE if huge_scalar else None
            if clamped is not None and _reaches_fp16(node):
                with graph.insert_point_guard(node):
                    node.replaceInput(at, graph.insertConstant(clamped))


def _reaches_fp16(node: Node, depth: int = 6) -> bool:
    """A mask is often built in FP32, a few steps before the FP16 operator that uses it."""
    if precision_of(node) == FP16.name:
        return True
    if not depth or graphs.operator(node) in ("softmax", "log_softmax"):
        return False
    return any(_reaches_fp16(use.user, depth - 1) for out in node.outputs() for use in out.uses())
