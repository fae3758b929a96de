"""What a captured file does when it runs: its precision, its devices, and the inputs it reads."""

import logging
from collections.abc import Sequence
from pathlib import Path

import torch

from triton_parity.convert.capture import audit, blame
from triton_parity.core.errors import RefusedError, is_out_of_memory, last_line, listing
from triton_parity.core.precision import (
    FP32,
    STORED_PRECISIONS,
)
from triton_parity.core.signature import Arrays
from triton_parity.runtime.jit import graphs, script_io
from triton_parity.runtime.jit.script_io import Script

log = logging.getLogger(__name__)

# These store or convert values without computing any.
_MOVES = {
    *("_to_copy", "copy_", "clone", "empty_like", "embedding", "index", "index_select", "gather"),
    *("cat", "stack", "_unsafe_view"),
}
_CPU_ONLY = ("quantized::", "_quantized::", "aten::quantized_", "mkldnn::", "aten::to_mkldnn")
# These read their first operand's shape, type or device, and none of its values.
_FORM_READERS = {"aten::size", "aten::dim", "aten::numel", "aten::len", "aten::sym_size"}
_FORM_READERS |= {"prim::device", "prim::dtype", "prim::layout", "prim::shape"}


def precision(module: Script, example: Arrays) -> str:
    """Return the name of the coarsest precision that the file computes in."""
    with script_io.optimizing(False), blame.OperatorLog() as seen:
        audit.run(module, example)
    computed = {
        dtype
        for operator, types in seen.calls
        if not operator.is_view and operator.overloadpacket.__name__ not in _MOVES
        for dtype in types
    }
    used = (each for each in STORED_PRECISIONS if script_io.torch_type(each) in computed)
    return next(used, FP32).name


def cpu_only_operators(module: Script) -> list[str]:
    kinds = {node.kind() for node in graphs.walk(module.inlined_graph)}
    return sorted(kind for kind in kinds if kind.startswith(_CPU_ONLY))


def require_input_is_read(module: Script, names: Sequence[str]) -> None:
    """Refuse a file that reads the values of none of its inputs, and warn of each unread one."""
    graph = module.inlined_graph
    graphs.remove_dead_code(graph)
    arguments = list(graph.inputs())[1:]
    unread = [name for name, value in zip(names, arguments, strict=True) if not _is_read(value)]
    if len(unread) == len(names):
        raise RefusedError(
            "The file would ignore its input: no output depends on the values of "
            f"{listing(names)}. Nothing was published.",
            "Check that forward() returns what it computes from its arguments. If SOURCE was "
            "traced earlier, that trace kept a constant: convert it from its Python source.",
        )
    if unread:
        log.warning("No output depends on the values of %s.", listing(unread))


def _is_read(value: graphs.Value) -> bool:
    for use in value.uses():
        name = graphs.operator(use.user)
        takes_form = name.endswith("_like") or name.startswith("new_")
        if use.offset == 0 and (takes_form or use.user.kind() in _FORM_READERS):
            continue
        if use.offset == 1 and name.endswith("_as"):
            continue
        return True
    return False


def require_runs_on(device: str, path: Path, example: Arrays) -> None:
    """Run the file once on a GPU, where a tensor left on the CPU would fail every request."""
    try:
        module = script_io.load(path, device)
        with torch.no_grad(), script_io.optimizing(False):
            module(*(script_io.to_torch(array, device) for array in example.values()))
    except Exception as error:  # Scripted `raise` statements arrive as other types.
        if is_out_of_memory(str(error)):
            log.warning("The file was not tried on the GPU, which has too little free memory.")
            return
        raise RefusedError(
            f"The file equals the model on the CPU, and fails on the GPU: {last_line(error)}",
            "Make each tensor on its input's device, or pass --device cpu to serve it on the CPU.",
        ) from None
