"""Finding declared sizes at which an export's assumptions about sizes do not hold.

Export follows one side of each `if` on a size, and notes the condition as a guard. Most guards
come from torch's own operators and change no value, so a broken one is only a size to test.
"""

from collections.abc import Iterator
from typing import Any

import torch

from triton_parity.convert.exporting import shape_profile
from triton_parity.core.signature import Signature

Shapes = tuple[tuple[int, ...], ...]
_SIZES_PER_AXIS = 128


def unguarded_shapes(program: Any, signature: Signature) -> list[Shapes]:
    """Return, for each guard that a declared size breaks, the inputs' shapes with such a size."""
    nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    shapes = [nodes[name].meta["val"].shape for name in program.graph_signature.user_inputs]
    variable: list[tuple[Any, range]] = [
        (size.node, sizes)
        for spec, shape in zip(signature.inputs, shapes, strict=True)
        for size, sizes in zip(shape, shape_profile.allowed_sizes(spec, signature), strict=True)
        if isinstance(size, torch.SymInt)
    ]
    if not variable:
        return []
    environment = variable[0][0].shape_env
    allowed = {node.expr: sizes for node, sizes in variable}
    example = {node.expr: int(node.hint) for node, _ in variable}
    conditions = dict.fromkeys(environment.replace(guard.expr) for guard in environment.guards)
    found = (
        tuple(tuple(_size_at(size, point) for size in shape) for shape in shapes)
        for condition in conditions
        if condition.free_symbols <= allowed.keys()
        for point in _breaking_points(condition, allowed, example)
    )
    return list(dict.fromkeys(found))


def _size_at(size: Any, point: dict[Any, int]) -> int:
    return point[size.node.expr] if isinstance(size, torch.SymInt) else int(size)


def _breaking_points(
    condition: Any, allowed: dict[Any, range], example: dict[Any, int]
) -> Iterator[dict[Any, int]]:
    """Move one size of the example at a time, and yield the first point that fails for each."""
    import sympy  # type: ignore[import-untyped]

    named = [abs(int(n)) + step for n in condition.atoms(sympy.Integer) for step in (-1, 0, 1)]
    for symbol in sorted(condition.free_symbols, key=str):
        sizes = allowed[symbol]
        spread = sizes[:: len(sizes) // _SIZES_PER_AXIS + 1]
        candidates = {*sizes[:_SIZES_PER_AXIS], *spread, *(each for each in named if each in sizes)}
        for size in sorted(candidates):
            point = example | {symbol: size}
            if not condition.xreplace({key: sympy.Integer(n) for key, n in point.items()}):
                yield point
                break
