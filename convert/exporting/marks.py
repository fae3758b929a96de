"""The mark on each operator of a graph: the module that it came from, and its planned precision.

torch carries a node's `custom` metadata through every export, decomposition and save.
"""

from typing import Any

from triton_parity.core.precision import Precision, precision_named


def origin(node: Any) -> dict[str, str]:
    """Return an FX node's "module" and "precision" by name. A node outside the plan has neither."""
    return dict(node.meta.get("custom", {}))


def module_of(node: Any) -> str:
    """Return the path of the module that a node came from, or "" for the model's own forward()."""
    return origin(node).get("module", "")


def precision_of(node: Any) -> Precision | None:
    name = origin(node).get("precision")
    return precision_named(name) if name else None


def mark(node: Any, module: str, precision: Precision | None = None) -> None:
    node.meta["custom"] = {"module": module} | ({"precision": precision.name} if precision else {})
