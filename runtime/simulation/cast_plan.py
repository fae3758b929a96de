"""The cast plan: which operators of a model compute in FP16, and which stay in FP32.

The plan is written onto the nodes of the model's frozen graph. The simulated FP16 model turns it
into rounding, and `convert trt` turns it into casts.
"""

from collections.abc import Sequence
from pathlib import Path

import torch

from triton_parity.core.errors import InputError, first_line, suggest
from triton_parity.core.precision import FP16, FP32, Precision, precision_named
from triton_parity.runtime.jit import graphs, script_io
from triton_parity.runtime.jit.graphs import Graph, Node, Value
from triton_parity.runtime.jit.script_io import Script

# Masks hold values such as -1e9. Half of FP16's range still masks, and adding a score to it
# cannot overflow.
MASK_VALUE = -32768.0
CONVOLUTIONS = {
    *("_convolution", "convolution", "_convolution_mode", "conv1d", "conv2d", "conv3d"),
    *("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
}
MATH = {
    *CONVOLUTIONS,
    *("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum"),
    "scaled_dot_product_attention",
}
_MATH_WITHOUT_MASK = MATH - {"scaled_dot_product_attention"}
_WIDENING = {"to", "softmax", "log_softmax", "sum", "mean", "cumsum"}
# PyTorch has no FP16 kernels for these, or only for some sizes and devices.
_NO_FP16 = {
    *("cdist", "pdist", "quantile", "nanquantile", "histc", "matrix_exp", "cholesky_solve"),
    *("inverse", "pinverse", "det", "logdet", "slogdet", "svd", "qr", "cholesky", "lu_solve"),
    *("cholesky_inverse", "triangular_solve"),
}
_LINEAR_ALGEBRA_WITH_FP16 = {"linalg_norm", "linalg_vector_norm", "linalg_cross", "linalg_vecdot"}
_ON_COMPLEX = {"stft", "istft", "complex", "polar", "view_as_complex"}
_WIDE_SCALAR_TYPES = (6, 7)  # torch's ScalarType numbers for float32 and float64.
_PRECISION = "precision"


def precision_of(node: Node) -> Precision | None:
    return precision_named(node.s(_PRECISION)) if node.hasAttribute(_PRECISION) else None


def _check_kept_names(module: Script, keep: Sequence[str], path: Path) -> None:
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
    _check_kept_names(module, keep, path)
    try:
        with script_io.quiet():
            graphs.inline_with_paths(module)
            _assign(module.forward.graph, keep, precision)
            used = {graphs.path_of(node) for node in graphs.walk(module.forward.graph)}
            frozen = graphs.freeze(module)
    except RuntimeError as error:
        raise InputError(f"Cannot plan casts for {path}: {first_line(error)}") from None
    for name in keep:
        if not any(graphs.is_inside(each, name) for each in used if each):
            raise InputError(
                f"No operator of the traced model is in '{name}', so keeping it would do nothing.",
                "Name the module whose forward() does the work.",
            )
    graph = frozen.forward.graph
    _fill_gaps(graph, precision)
    if fold:
        fold_batch_norm(graph)
    _clamp_masks(graph)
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
    widened: dict[int, str] = {}  # For each value that must stay FP32, the module that widened it.
    for node in graphs.walk(graph):
        widened_by = _widening_module(node, widened)
        if widened_by is not None:
            widened.update({value.unique(): widened_by for value in node.outputs()})
        path = graphs.path_of(node)
        if graphs.operator(node) and path is not None:
            kept = any(graphs.is_inside(path, module) for module in keep)
            stays_fp32 = kept or widened_by is not None or _needs_fp32(node)
            node.s_(_PRECISION, FP32.name if stays_fp32 else precision.name)


def _widening_module(node: Node, widened: dict[int, str]) -> str | None:
    """Return the outermost module whose own widening to FP32 covers this node, if there is one.

    A model's `.float()` covers what is computed from it in the same module, until a convolution or
    matrix product whose other operand was not widened. So does an FFT, whose squares overflow FP16.
    """
    name, path = graphs.operator(node), graphs.path_of(node)
    tensors = [value.unique() for value in filter(graphs.is_tensor, node.inputs())]
    modules = [widened[value.unique()] for value in node.inputs() if value.unique() in widened]
    modules = [module for module in modules if path is None or graphs.is_inside(path, module)]
    if _widens(node) or name in _ON_COMPLEX or name.startswith("fft_"):
        modules.append(path or "")
    elif name in (*MATH, "type_as") and not set(tensors[:2]) <= widened.keys():
        return None
    return min(modules, key=len, default=None)


def _needs_fp32(node: Node) -> bool:
    name = graphs.operator(node)
    if name.startswith("linalg_"):
        return name not in _LINEAR_ALGEBRA_WITH_FP16
    # torch's own autocast runs torchvision's operators in FP32 too.
    return name in _NO_FP16 or node.kind().startswith("torchvision::")


def _widens(node: Node) -> bool:
    named = graphs.named_inputs(node) if graphs.operator(node) in _WIDENING else {}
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


def _clamp_masks(graph: Graph) -> None:
    """Replace mask constants that would overflow FP16, such as -1e9, by MASK_VALUE."""
    for node in graphs.walk(graph):
        if precision_of(node) is None or graphs.operator(node) in _MATH_WITHOUT_MASK:
            continue
        for index, value in enumerate(list(node.inputs())):
            clamped = _clamped_constant(value)
            if clamped is not None and _reaches_fp16(node):
                with graph.insert_point_guard(node):
                    node.replaceInput(index, graph.insertConstant(clamped))


def _clamped_constant(value: Value) -> torch.Tensor | float | None:
    known = graphs.constant(value)
    if isinstance(known, torch.Tensor) and known.is_floating_point():
        if not known.numel() or known.min() >= -FP16.max:  # This test takes no memory.
            return None
        overflows = known.isfinite() & (known < -FP16.max)
        return known.masked_fill(overflows, MASK_VALUE) if overflows.any() else None
    return MASK_VALUE if isinstance(known, float) and -float("inf") < known < -FP16.max else None


def _reaches_fp16(node: Node, depth: int = 6) -> bool:
    """Return whether an FP16 operator is within `depth` steps. A mask is often built in FP32."""
    if precision_of(node) == FP16:
        return True
    if not depth or graphs.operator(node) in ("softmax", "log_softmax"):
        return False
    return any(_reaches_fp16(use.user, depth - 1) for out in node.outputs() for use in out.uses())
