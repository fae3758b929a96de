"""Exporting a PyTorch model as one flat graph, with a module path on each operator."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn

from triton_parity.convert.exporting import casting, marks, shape_profile
from triton_parity.core.signature import Signature
from triton_parity.runtime.jit import graphs
from triton_parity.runtime.sources.flatten_io import Call

_HIGHER_ORDER = torch.ops.higher_order


class _Served(nn.Module):
    """Takes the served inputs, and returns the served outputs."""

    def __init__(self, model: nn.Module, call: Call) -> None:
        super().__init__()
        self.add_module(graphs.WRAPPED, model)
        self._served_call = call

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(self._served_call.outputs(getattr(self, graphs.WRAPPED), inputs))


def export(model: nn.Module, call: Call, signature: Signature, *, sizes_of_one: bool) -> Any:
    """Return the model's program for the signature's sizes, or raise UnsupportedError."""
    inputs, shapes = shape_profile.examples(signature), shape_profile.dynamic_shapes(signature)
    with casting.reporting_failures(signature), casting.assuming(sizes_of_one=sizes_of_one):
        served = _Served(model, call)
        with torch.no_grad():
            program = torch.export.export(served, inputs, dynamic_shapes=(shapes,), strict=False)
        _inline_contexts(program.graph_module)
    shape_profile.require_declared_sizes(program, signature)
    return program


def mark_modules(program: Any, model: nn.Module, *, traced: bool) -> None:
    """Mark each operator with its module, under the name that the TorchScript file has for it.

    If the model holds a module under two names, a script has the one that it was called by, and a
    trace always has the last.
    """
    modules = dict(model.named_modules(prefix=graphs.WRAPPED, remove_duplicate=False))
    last_names = dict(_children(model, graphs.WRAPPED)) if traced else {}
    for node in program.graph.nodes:
        if node.op == "call_function":
            path = next((each for each in _callers(node) if each in modules), graphs.WRAPPED)
            marks.mark(node, graphs.user_path(last_names.get(modules[path], path)))


def _children(module: nn.Module, path: str) -> Iterator[tuple[nn.Module, str]]:
    for name, child in module.named_children():
        yield child, f"{path}.{name}"
        yield from _children(child, f"{path}.{name}")


def _callers(node: fx.Node) -> Iterator[str]:
    """Yield the paths of the modules that were running when a node was made, innermost first."""
    for path, _class in reversed(node.meta.get("nn_module_stack", {}).values()):
        yield path


def _inline_contexts(module: fx.GraphModule) -> None:
    """Replace each block under `no_grad` or a disabled autocast by its operators. Export makes it
    one node, which would hide them from the cast plan."""
    for node in list(module.graph.nodes):
        if node.target is _HIGHER_ORDER.wrap_with_set_grad_enabled:
            _inline(module, node, *node.args[1:])
        elif node.target is _HIGHER_ORDER.wrap_with_autocast and not node.args[2]:
            _inline(module, node, *node.args[4:])
    module.recompile()


def _inline(module: fx.GraphModule, call: fx.Node, attribute: Any, *arguments: Any) -> None:
    graph, block = module.graph, operator.attrgetter(attribute.target)(module)
    _inline_contexts(block)
    inputs = dict(zip(block.graph.find_nodes(op="placeholder"), arguments, strict=True))
    with graph.inserting_before(call):
        results: Any = graph.graph_copy(block.graph, inputs)
    for item in list(call.users):
        result, name = results[item.args[1]], item.name
        item.replace_all_uses_with(result)
        graph.erase_node(item)
        if any(user.op == "output" for user in result.users):
            result.name = name  # The program's signature knows an output by its name.
    graph.erase_node(call)
    graph.erase_node(attribute)
    module.delete_submodule(attribute.target)
