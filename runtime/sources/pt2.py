"""Loading a `torch.export` (.pt2) file as a source."""

import io
import re
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from triton_parity.core.errors import InputError, first_line
from triton_parity.core.signature import TensorSpec
from triton_parity.runtime.formats import archives
from triton_parity.runtime.jit import script_io
from triton_parity.runtime.sources import weights
from triton_parity.runtime.sources.hubs import LoadedModel

# Runtime checks in an exported graph, which TorchScript cannot compile.
_CHECKS = ("_assert", "sym_constrain_range")


def read(path: Path, *, trusted: bool) -> tuple[Any, fx.GraphModule]:
    """Return the file's ExportedProgram, and a module that runs it without checking its inputs."""
    if not trusted:
        _refuse_pickles(path)
    if any(b"torch.ops.torchvision." in graph for _, graph in archives.members(path, ".json")):
        import torchvision  # noqa: F401
    try:
        with script_io.quiet(), path.open("rb") as file:
            program = torch.export.load(file)
            return program, program.module(check_guards=False)
    except Exception as error:  # The deserialiser raises many types.
        raise InputError(f"Cannot load the exported program {path}: {first_line(error)}") from None


def load(path: Path, *, trusted: bool) -> LoadedModel:
    program, module = read(path, trusted=trusted)
    nodes = [node for node in module.graph.nodes if node.op == "placeholder"]
    inputs = tuple(_input_spec(node, program, named=len(nodes) > 1) for node in nodes)
    try:
        with script_io.quiet():
            script = torch.jit.script(scriptable(module))
    except Exception:  # Tracing may still work.
        script = None
    return LoadedModel(module, tuple(spec for spec in inputs if spec), script=script)


def _refuse_pickles(path: Path) -> None:
    """Raise InputError if torch.export.load would silently fall back on full unpickling."""
    for name, raw in archives.members(path, "_config.json"):
        if re.search(rb'"use_pickle":\s*true', raw):
            raise weights.untrusted(path, classes=[], reason=f"{name} lists pickled objects")
    for name, raw in archives.members(path, ".pt"):
        try:
            if raw:
                torch.load(io.BytesIO(raw), map_location="cpu", weights_only=True)
        except Exception as error:  # Whatever stops the safe loader would reach the unsafe one.
            raise weights.untrusted(path, weights.refused_classes(error), reason=name) from None


def _input_spec(node: fx.Node, program: Any, *, named: bool) -> TensorSpec | None:
    value = node.meta.get("val")
    if not isinstance(value, torch.Tensor) or value.dtype not in script_io.TYPE_NAMES:
        return None
    shape: list[int] = []
    bounds: list[tuple[int, int]] = []
    steps: list[int] = []
    for size in value.shape[1:]:
        if not isinstance(size, torch.SymInt):
            shape.append(size)
            continue
        limits = program.range_constraints.get(size.node.expr)
        if limits is None or not limits.upper.is_Integer:
            shape.append(size.node.hint or 2)  # With no upper bound, keep the example's size.
            continue
        shape.append(-1)
        (symbol,) = size.node.expr.free_symbols
        step = int(size.node.expr.coeff(symbol))  # 8 for `8 * Dim(...)`, with or without an offset.
        low = int(limits.lower)
        steps.append(step)
        bounds.append((low if low > 0 else low + step, int(limits.upper)))
    return TensorSpec(
        name=str(node.target) if named else "",
        dtype=script_io.TYPE_NAMES[value.dtype],
        shape=tuple(shape),
        bounds=tuple(bounds),
        steps=tuple(steps) if max(steps, default=1) > 1 else (),
    )


def scriptable(module: fx.GraphModule) -> fx.GraphModule:
    """Copy an exported graph into a form that can be scripted. Tracing would fix its sizes."""
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in module.graph.nodes:
        if node.op == "call_function" and any(word in str(node.target) for word in _CHECKS):
            continue
        copy = copies[node] = graph.node_copy(node, copies.__getitem__)
        copy.type = None
        if isinstance(device := copy.kwargs.get("device"), torch.device):
            copy.update_kwarg("device", str(device))
        if node.target is torch.ops.aten.sym_size.int:
            copy.op, copy.target = "call_method", "size"
        elif hasattr(node.target, "overloadpacket"):
            copy.target = node.target.overloadpacket
        elif node.op == "output":
            leaves = pytree.tree_leaves(node.args)
            outputs = tuple(copies[each] for each in leaves if isinstance(each, fx.Node))
            copy.args = (outputs[0] if len(outputs) == 1 else outputs,)
    return fx.GraphModule(module, graph)
