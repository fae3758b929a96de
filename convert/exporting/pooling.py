"""Adaptive average pooling for images of any size, as in VGG, AlexNet and PSPNet.

torch's ONNX exporter and AOTInductor both keep the windows of the example's size, with no error.
"""

from typing import Any

import torch
from torch import Tensor

_ATEN = torch.ops.aten
_OPERATORS = (
    _ATEN.adaptive_avg_pool1d.default,
    _ATEN.adaptive_avg_pool2d.default,
    _ATEN.adaptive_avg_pool3d.default,
)


def for_any_size(program: Any) -> Any:
    """Return the program with such pooling as matrix products, or itself if it has none."""
    pools = (node for node in program.graph.nodes if node.target in _OPERATORS)
    if not any(_windows_vary(node.args[0].meta["val"], node.args[1]) for node in pools):
        return program
    return program.run_decompositions(dict.fromkeys(_OPERATORS, _as_products))


def _windows_vary(image: Tensor, counts: list[Any]) -> bool:
    pairs = zip(image.shape[-len(counts) :], counts, strict=True)
    return any(not isinstance(size, int) and not _is_one(count) for size, count in pairs)


def _is_one(count: Any) -> bool:
    return isinstance(count, int) and count == 1


def _as_products(image: Tensor, counts: list[Any]) -> Tensor:
    """Window i of n covers the positions from floor(i * size / n) to ceil((i + 1) * size / n)."""
    for axis, count in enumerate(counts, start=-len(counts)):
        size = image.shape[axis]
        position = torch.arange(size, device=image.device)[:, None]
        window = torch.arange(count, device=image.device)
        inside = ((position + 1) * count > window * size) & (position * count < (window + 1) * size)
        weights = inside.float() / inside.sum(0)
        image = (image.movedim(axis, -1) @ weights.to(image.dtype)).movedim(-1, axis)
    return image.contiguous()
