"""The sizes that an engine takes: its profile, and what torch.export is told about them."""

from typing import Any

import torch
from torch import Tensor

from triton_parity.convert.tensorrt import fx_graph
from triton_parity.convert.tensorrt.fx_graph import UnsupportedError
from triton_parity.convert.tensorrt.job import EngineOptions
from triton_parity.core.datasets import synthetic
from triton_parity.core.signature import Signature, TensorSpec
from triton_parity.runtime.jit import script_io

Shapes = tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]
_TO_NUMBER = (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.item.default)


def _allowed_sizes(spec: TensorSpec, signature: Signature) -> tuple[range, ...]:
    """Return the sizes that each dimension of an input may have, including the batch."""
    batch = range(1, signature.batch_limit + 1)
    return (batch, *spec.sizes) if spec.batch_axis else spec.sizes


def profile(signature: Signature, options: EngineOptions) -> list[Shapes]:
    """Return each input's smallest, optimal and largest shape, using only allowed sizes."""
    _, batch, _ = options.batches(signature)
    usual = synthetic.shapes_between(signature.inputs, 0.25)
    shapes = []
    for spec in signature.inputs:
        allowed = _allowed_sizes(spec, signature)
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
    signature: Signature, options: EngineOptions, device: str = "cpu"
) -> tuple[Tensor, ...]:
    """Return inputs of the optimal shape: Torch-TensorRT tunes for the shape that was exported."""
    tensors = []
    for spec, (_, shape, _) in zip(signature.inputs, profile(signature, options), strict=True):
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
    return tuple(
        {
            axis: torch.export.Dim.DYNAMIC(min=sizes[0], max=max(sizes[-1], 3))
            for axis, sizes in enumerate(_allowed_sizes(spec, signature))
            if len(sizes) > 1
        }
        for spec in signature.inputs
    )


def require_declared_sizes(program: Any, signature: Signature) -> None:
    """Refuse a range that export narrowed, as it does if an operator differs for some sizes."""
    nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    for spec, name in zip(signature.inputs, program.graph_signature.user_inputs, strict=True):
        exported, allowed = nodes[name].meta["val"].shape, _allowed_sizes(spec, signature)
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
    from_data = set(program.graph_signature.user_inputs)
    for node in program.graph.nodes:
        sources = {each.name for each in node.all_input_nodes}
        if sources & from_data and "sym_" not in str(node.target):
            from_data.add(node.name)
        elif node.target in _TO_NUMBER and isinstance(node.meta.get("val"), torch.SymInt):
            raise UnsupportedError.of(
                "aten::Int",
                "a size is computed from a variable size by more than +, -, *, // and %",
                fx_graph.origin(node).get("module", ""),
            )


def _bounds(size: Any) -> tuple[Any, Any]:
    if isinstance(size, int):
        return size, size
    bounds = size.node.shape_env.bound_sympy(size.node.expr)
    return bounds.lower, bounds.upper
