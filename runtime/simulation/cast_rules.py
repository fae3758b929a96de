"""The rules of the cast plan, apart from any kind of graph.

`cast_plan` applies them to TorchScript, and `convert/exporting` to a `torch.export` program.
"""

import math
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from triton_parity.core.errors import InputError
from triton_parity.core.precision import FP32, Precision
from triton_parity.runtime.jit import graphs

CONVOLUTIONS = {
    *("_convolution", "convolution", "_convolution_mode", "conv1d", "conv2d", "conv3d"),
    *("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
}
MATH = {
    *CONVOLUTIONS,
    *("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum"),
    "scaled_dot_product_attention",
}
MATH_WITHOUT_MASK = MATH - {"scaled_dot_product_attention"}
# The operators whose `dtype` argument can widen a value.
WIDENING = {"to", "softmax", "log_softmax", "sum", "mean", "cumsum"}
# PyTorch has no FP16 kernels for these, or only for some sizes and devices.
_NO_FP16 = {
    *("cdist", "pdist", "quantile", "nanquantile", "histc", "matrix_exp", "cholesky_solve"),
    *("inverse", "pinverse", "det", "logdet", "slogdet", "svd", "qr", "cholesky", "lu_solve"),
    *("cholesky_inverse", "triangular_solve"),
}
_LINEAR_ALGEBRA_WITH_FP16 = {"linalg_norm", "linalg_vector_norm", "linalg_cross", "linalg_vecdot"}
_ON_COMPLEX = {"stft", "istft", "complex", "polar", "view_as_complex"}
# These read none of a tensor's values. An export has constants for most of them.
_MEASURES = {"size", "sym_size", "numel", "sym_numel", "dim", "len", "shape", "device", "dtype"}
_MASK_STEPS = 6


@dataclass(frozen=True)
class Operator:
    """A node of a graph, as the rules see it. Its values are anything that tells them apart."""

    kind: str  # Such as `aten::conv2d`.
    path: str | None  # The module that it came from. None for a node that only passes values on.
    inputs: Sequence[Hashable]
    tensors: Sequence[Hashable]  # The inputs that are single tensors, in order.
    outputs: Sequence[Hashable]
    widens: bool = False  # Whether the model asks for its result in FP32 or FP64.

    @property
    def name(self) -> str:
        return self.kind.partition("::")[2]


def precisions(
    operators: Iterable[Operator], keep: Sequence[str], precision: Precision
) -> Iterator[Precision]:
    """Yield the precision of each operator. They must come in the order of execution."""
    widened: dict[Hashable, str] = {}  # For each value that stays FP32, the module that widened it.
    operators = list(operators)
    shifted = _class_offsets(operators)
    for operator in operators:
        widened_by = _widening_module(operator, widened)
        if widened_by is not None:
            widened.update(dict.fromkeys(operator.outputs, widened_by))
        kept = any(graphs.is_inside(operator.path or "", module) for module in keep)
        kept = kept or not shifted.isdisjoint(operator.outputs)
        yield FP32 if kept or widened_by is not None or _needs_fp32(operator) else precision


def _class_offsets(operators: Sequence[Operator]) -> set[Hashable]:
    """Return the values with which torchvision's `batched_nms` moves each class's boxes apart.

    It adds the class's number times the largest coordinate. With COCO's classes, FP16 would round
    that to 32 pixels, or overflow.
    """
    made_by = {value: operator for operator in operators for value in operator.outputs}
    found: set[Hashable] = set()
    for operator in operators:
        value, chain = next(iter(operator.tensors), None), {}
        while operator.kind == "torchvision::nms" and value in made_by:
            step = made_by[value]
            chain[step.name] = value
            if step.name not in ("add", "unsqueeze", "slice") or not step.tensors:
                break
            value = step.tensors[-1]
        if {"add", "unsqueeze", "mul"} <= chain.keys():
            found.update(chain.values())
    return found


def _widening_module(operator: Operator, widened: dict[Hashable, str]) -> str | None:
    """Return the outermost module whose own widening to FP32 covers an operator, if there is one.

    A model's `.float()` covers what is computed from it in the same module, until a convolution or
    matrix product whose other operand was not widened. So does an FFT, whose squares overflow FP16.
    """
    name, path = operator.name, operator.path
    if name in _MEASURES:
        return None
    modules = [widened[value] for value in operator.inputs if value in widened]
    modules = [module for module in modules if path is None or graphs.is_inside(path, module)]
    if operator.widens or name in _ON_COMPLEX or name.startswith("fft_"):
        modules.append(path or "")
    elif name in (*MATH, "type_as") and not set(operator.tensors[:2]) <= widened.keys():
        return None
    return min(modules, key=len, default=None)


def _needs_fp32(operator: Operator) -> bool:
    if operator.name.startswith("linalg_"):
        return operator.name not in _LINEAR_ALGEBRA_WITH_FP16
    # torch's own autocast runs torchvision's operators in FP32 too.
    return operator.name in _NO_FP16 or operator.kind.startswith("torchvision::")


def require_operators_in(keep: Sequence[str], paths: Collection[str | None]) -> None:
    """Refuse to keep a module in FP32 that none of the operators with these `paths` is in."""
    for name in keep:
        if not any(graphs.is_inside(each, name) for each in paths if each):
            raise InputError(
                f"No operator of the traced model is in '{name}', so keeping it would do nothing.",
                "Name the module whose forward() does the work.",
            )


def mask_value(precision: Precision) -> float:
    """Return what stands for -1e9 and the like. Half of a type's range still masks, and adding a
    score to it cannot overflow."""
    return -(2.0 ** math.floor(math.log2(precision.max)))


def clamped_mask(constant: Any, precision: Precision) -> torch.Tensor | float | None:
    """Return a constant without the negative values that overflow, or None if it has none."""
    if precision == FP32 or not precision.is_float:
        return None
    lowest = -precision.max
    if isinstance(constant, torch.Tensor) and constant.is_floating_point():
        if not constant.numel() or constant.min() >= lowest:  # This test takes no memory.
            return None
        overflows = constant.isfinite() & (constant < lowest)
        return constant.masked_fill(overflows, mask_value(precision)) if overflows.any() else None
    if isinstance(constant, float) and -math.inf < constant < lowest:
        return mask_value(precision)
    return None


def mask_reaches(
    node: Any,
    precision: Precision,
    describe: Callable[[Any], tuple[str, Precision | None, Iterable[Any]]],
    steps: int = _MASK_STEPS,
) -> bool:
    """Return whether an operator in `precision` is within `steps`. A mask is often built in FP32.

    `describe` gives a node's operator, its planned precision, and the nodes that use its result.
    """
    name, planned, users = describe(node)
    if planned == precision:
        return True
    if not steps or name in ("softmax", "log_softmax"):
        return False
    return any(mask_reaches(user, precision, describe, steps - 1) for user in users)
