"""Keeping sizes variable in the parts of a compiled model that are left to PyTorch.

Saving traces the compiled model, which would fix each size that those parts compute with. The
tracer leaves a scripted module as it is, so they are scripted first.
"""

import logging
from typing import Any

import torch
from torch import fx

from triton_parity.core.errors import first_line
from triton_parity.runtime.jit import script_io
from triton_parity.runtime.sources import pt2

log = logging.getLogger(__name__)


def script_parts(compiled: torch.nn.Module, device: str) -> None:
    """Replace each part that PyTorch runs, and that computes with sizes, by a scripted one."""
    for name, part in list(compiled.named_children()):
        if not isinstance(part, fx.GraphModule) or not any(map(_is_size, part.graph.nodes)):
            continue
        try:
            with script_io.quiet():
                setattr(compiled, name, torch.jit.script(_with_sizes_as_tensors(part, device)))
        except Exception as error:  # The part is then traced, and checked before publishing.
            log.warning("Cannot script %s: %s", name, first_line(error))


def _is_size(node: Any) -> bool:
    return isinstance(node, fx.Node) and isinstance(node.meta.get("val"), torch.SymInt)


def _with_sizes_as_tensors(part: fx.GraphModule, device: str) -> fx.GraphModule:
    """Make a part take and return sizes as tensors, like an engine: tracing follows no numbers."""
    module = pt2.scriptable(part)
    graph = module.graph
    inputs = list(graph.find_nodes(op="placeholder"))
    for node in filter(_is_size, inputs):
        users = list(node.users)
        with graph.inserting_after(inputs[-1]):
            number = graph.call_function(torch.ops.aten.Int, (node,))
        number.meta["val"] = node.meta["val"]
        for user in users:
            user.replace_input_with(node, number)
    (output,) = graph.find_nodes(op="output")
    for node in filter(_is_size, output.all_input_nodes):
        with graph.inserting_before(output):
            tensor = graph.call_function(torch.tensor, (node,), {"device": device})
        output.replace_input_with(node, tensor)
    module.recompile()
    return module
