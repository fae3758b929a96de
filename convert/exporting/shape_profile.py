"""The sizes that a program or an engine takes, and what torch.export is told about them."""

from typing import TYPE_CHECKING, Any

from triton_parity.convert.exporting import marks
from triton_parity.convert.exporting.unsupported import UnsupportedError
from triton_parity.core.datasets import synthetic
from triton_parity.core.signature import Signature, TensorSpec

if TYPE_CHECKING:
    from torch import Tensor

Shapes = tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]
_TO_NUMBER = ("aten._local_scalar_dense.default", "aten.item.default")
_DEFAULT_OPT_BATCH = 8


def allowed_sizes(spec: TensorSpec, signature: Signature) -> tuple[range, ...]:
    """Return the sizes that each dimension of an input may have, including the batch."""
    batch = range(1, signature.batch_limit + 1)
    return (batch, *spec.sizes) if spec.batch_axis else spec.sizes


def usual_batch(signature: Signature) -> int:
    """Return the batch size to tune for, if the user names none."""
    return min(_DEFAULT_OPT_BATCH, signature.batch_limit)


def profile(signature: Signature, opt_batch: int | None = None) -> list[Shapes]:
    """Return each input's smallest, optimal and largest shape, using only allowed sizes."""
    batch = opt_batch or usual_batch(signature)
    usual = synthetic.shapes_between(signature.inputs, 0.25)
    shapes = []
    for spec in signature.inputs:
        allowed = allowed_sizes(spec, signature)
        preferred = (batch, *usual[spec.name]) if spec.batch_axis else usual[spec.name]
        # Avoid the smallest size: it may shrink to 1 in the model, and export makes 1 a constant.
        best = tuple(
            sizes[1] if len(sizes) > 1 and size == sizes[0] else size
            for size, sizes in zip(preferred, allowed, strict=True)
        )
        low = tuple(sizes[0] for sizes in allowed)
        high = tuple(sizes[-1] for sizes in allowed)
        shapes.append((low, best, high))
    return shapes


def examples(
    signature: Signature, opt_batch: int | None = None, device: str = "cpu"
) -> "tuple[Tensor, ...]":
    """Return inputs of the optimal shape: Torch-TensorRT tunes for the shape that was exported."""
    from triton_parity.runtime.jit import script_io

    tensors = []
    for spec, (_, shape, _) in zip(signature.inputs, profile(signature, opt_batch), strict=True):
        batched = shape if spec.batch_axis else (1, *shape)
        fixed = TensorSpec(spec.name, spec.dtype, batched[1:], values=spec.values)
        array = synthetic.random_inputs([fixed], batched[0])[spec.name]
        tensors.append(script_io.to_torch(array.reshape(shape), device))
    return tuple(tensors)


def dynamic_shapes(signature: Signature) -> tuple[dict[int, Any], ...]:
    """Return the variable dimensions of each input, for torch.export.

    Some operators make export assume that a size is not 1. The range 1..2 would then become a
    constant, so such a dimension is exported as 1..3.
    """
    import torch

    return tuple(
        {
            axis: torch.export.Dim.DYNAMIC(min=sizes[0], max=max(sizes[-1], 3))
            for axis, sizes in enumerate(allowed_sizes(spec, signature))
            if len(sizes) > 1
        }
        for spec in signature.inputs
    )


def require_declared_sizes(program: Any, signature: Signature) -> None:
    """Refuse a range that export narrowed, as it does if an operator differs for some sizes."""
    nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    for spec, name in zip(signature.inputs, program.graph_signature.user_inputs, strict=True):
        exported, allowed = nodes[name].meta["val"].shape, allowed_sizes(spec, signature)
        for axis, (size, sizes) in enumerate(zip(exported, allowed, strict=True)):
            low, high = _bounds(size)
            # Torch-TensorRT reads a lower bound of 2 as 1. The check before publishing runs size 1.
            if low > max(sizes[0], 2) or high < sizes[-1]:
                raise UnsupportedError.of(
                    "torch.export",
                    f"the graph holds only where dimension {axis} of '{spec.name}' is "
                    f"{low}..{high}, and {sizes[0]}..{sizes[-1]} is declared",
                )


def require_sizes_as_numbers(program: Any) -> None:
    """Refuse a size that went through a tensor, where neither export nor TensorRT can follow it."""
    import torch

    from_data = set(program.graph_signature.user_inputs)
    for node in program.graph.nodes:
        sources = {each.name for each in node.all_input_nodes}
        if sources & from_data and "sym_" not in str(node.target):
            from_data.add(node.name)
        elif str(node.target) in _TO_NUMBER and isinstance(node.meta.get("val"), torch.SymInt):
            raise UnsupportedError.of(
                "aten::Int",
                "a size is computed from a variable size by more than +, -, *, // and %",
                marks.module_of(node),
            )


def _bounds(size: Any) -> tuple[Any, Any]:
    if isinstance(size, int):
        return size, size
    bounds = size.node.shape_env.bound_sympy(size.node.expr)
    return bounds.lower, bounds.upper
