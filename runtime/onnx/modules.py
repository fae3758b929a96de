"""Which of the user's modules an ONNX node came from, as far as its exporter has said."""

import ast
from collections.abc import Sequence
from contextlib import suppress

from triton_parity.runtime.onnx.editing import Model, Node

# The key in a node's `metadata_props` under which our own files have the module's path.
MODULE = "module"
_TORCH_SCOPES = "pkg.torch.onnx.name_scopes"


def module_of(node: Node) -> str:
    """Return a path such as `layer1.0.conv1`. It is empty for the root, and if it is not known."""
    if MODULE in node.metadata_props:
        return str(node.metadata_props[MODULE])
    with suppress(KeyError, ValueError, SyntaxError, TypeError):
        return "".join(ast.literal_eval(node.metadata_props[_TORCH_SCOPES])[-2:-1])
    return _from_scopes((node.name or "").split("/")[:-1]) or _from_weight(node)


def name_of(node: Node) -> str:
    """Return the name by which `--keep-fp32` selects a node."""
    return module_of(node) or str(node.name)


def mark(model: Model) -> None:
    """Note each node's module on it, where it survives renaming and fusion."""
    for node in model.graph.all_nodes():
        node.metadata_props[MODULE] = module_of(node)


def selects(name: str, node: Node) -> bool:
    """Return whether `--keep-fp32 NAME` covers a node. A node with no module goes by its name."""
    return name == node.name or f"{module_of(node)}.".startswith(f"{name}.")


def is_kept(node: Node, keep: Sequence[str]) -> bool:
    return any(selects(name, node) for name in keep)


def with_parents(path: str) -> list[str]:
    """Return `a`, `a.b` and `a.b.c` for `a.b.c`."""
    parts = path.split(".") if path else []
    return [".".join(parts[: count + 1]) for count in range(len(parts))]


def _from_scopes(scopes: Sequence[str]) -> str:
    """torch's older exporter repeats a container's name: `/layer1/layer1.0/conv1/Conv`."""
    parts: list[str] = []
    for scope in filter(None, scopes):
        if parts and scope.startswith(f"{parts[-1]}."):
            parts.pop()
        parts.append(scope)
    return ".".join(parts)


def _from_weight(node: Node) -> str:
    names = (value.name for value in node.inputs if value is not None and value.is_initializer())
    return next((name.removesuffix(".weight") for name in names if name.endswith(".weight")), "")
