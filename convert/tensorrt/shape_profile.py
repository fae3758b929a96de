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


def _allowed(spec: TensorSpec, signature: Signature) -> tuple[range, ...]:
    """The sizes of each dimension of the tensor that the model gets."""
    batch = range(1, signature.batch_limit + 1)
    return (batch, *spec.sizes) if spec.batch_axis else spec.sizes


def profile(signature: Signature, options: EngineOptions) -> list[Shapes]:
    """Each input's smallest, optimal and largest shape. All three are sizes that it allows."""
    _, batch, _ = options.batches(signature)
    usual = synthetic.shapes_between(signature.inputs, 0.25)
    found = []
    for spec in signature.inputs:
        allowed = _allowed(spec, signature)
        wanted = (batch, *usual[spec.name]) if spec.batch_axis else usual[spec.name]
        # Export takes a size of 1 for a constant, and a size that is one step may shrink to 1.
        best = tuple(
            sizes[1] if len(sizes) > 1 and size == sizes[0] else size
            for size, sizes in zip(wanted, allowed, strict=True)
        )
        low, high = (tuple(sizes[end] for sizes in allowed) for end in (0, -1))
        found.append((low, best, high))
    return found


def examples(
    signature: Signature, options: EngineOptions, device: str = "cpu"
) -> tuple[Tensor, ...]:
    """Inputs of the optimal shape: Torch-TensorRT tunes for the shape that was exported."""
    tensors = []
    for spec, (_, shape, _) in zip(signature.inputs, profile(signature, options), strict=True):
        whole = shape if spec.batch_axis else (1, *shape)
        fixed = TensorSpec(spec.name, spec.dtype, whole[1:], values=spec.values)
        array = synthetic.random_inputs([fixed], whole[0])[spec.name]
        tensors.append(script_io.to_torch(array.reshape(shape), device))
    return tuple(tensors)


def dynamic_shapes(signature: Signature) -> tuple[dict[int, Any], ...]:
    """The variable dimensions of each input, for torch.export.

    Some operators make export assume that a size is not 1. That would leave one size of 1..2, and
    so a constant. Such a dimension is exported as 1..3.
    """
    return tuple(
        {
            at: torch.export.Dim.DYNAMIC(min=sizes[0], max=max(sizes[-1], 3))
            for at, sizes in enumerate(_allowed(spec, signature))
            if len(sizes) > 1
        }
        for spec in signature.inputs
    )


def require_declared_sizes(program: Any, signature: Signature) -> None:
    """Export silently narrows a range where an operator works differently for a part of it."""
    nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    for spec, name in zip(signature.inputs, program.graph_signature.user_inputs, strict=True):
        exported = nodes[name].meta["val"].shape
        for at, (size, sizes) in enumerate(zip(exported, _allowed(spec, signature), strict=True)):
            low, high = _bounds(size)
            # Torch-TensorRT reads a lower bound of 2 as 1, and the check before publishing runs it.
            if low > max(sizes[0], 2) or high < sizes[-1]:
                raise UnsupportedError.at(
                    "torch.export",
                    "",
                    f"the graph holds only where dimension {at} of '{spec.name}' is "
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
            raise UnsupportedError.at(
                "aten::Int",
                fx_graph.origin(node).get("module", ""),
                "a size is computed from a variable size by more than +, -, *, // and %",
            )


def _bounds(size: Any) -> tuple[Any, Any]:
    if isinstance(size, int):
        return size, size
    bounds = size.node.shape_env.bound_sympy(size.node.expr)
    return bounds.lower, bounds.upper
