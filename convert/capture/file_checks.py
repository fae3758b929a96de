"""Checking a saved file: its precision, the devices it runs on, and the inputs it reads."""

import logging
from pathlib import Path

import torch

from triton_parity.convert.capture import audit, faulty_line
from triton_parity.core.errors import RefusedError, is_out_of_memory, last_line, listing
from triton_parity.core.precision import FLOAT_PRECISIONS, FP32, Precision
from triton_parity.core.signature import Arrays
from triton_parity.runtime.jit import graphs, script_io

log = logging.getLogger(__name__)

# These copy, select or convert values. Their result's type does not show the model's precision.
_NON_ARITHMETIC = {"_to_copy", "copy_", "clone", "empty_like", "cat", "stack", "_unsafe_view"}
_NON_ARITHMETIC |= {"embedding", "index", "index_select", "gather"}
_CPU_ONLY = ("quantized::", "_quantized::", "aten::quantized_", "mkldnn::", "aten::to_mkldnn")
# These read their first operand's shape, type or device, and none of its values.
_METADATA_READERS = {"aten::size", "aten::dim", "aten::numel", "aten::len", "aten::sym_size"}
_METADATA_READERS |= {"prim::device", "prim::dtype", "prim::layout", "prim::shape"}


class SavedFile:
    """A TorchScript file, loaded on the CPU, with an example for each of its inputs."""

    def __init__(self, path: Path, example: Arrays) -> None:
        self._path, self._example = path, example
        self._module = script_io.load(path)

    def precision(self) -> Precision:
        """Return the coarsest precision that the file computes in."""
        with script_io.optimizing(False), faulty_line.OperatorLog() as operators:
            audit.run(self._module, self._example)
        computed = {
            dtype
            for operator, dtypes in operators.calls
            if not operator.is_view and operator.overloadpacket.__name__ not in _NON_ARITHMETIC
            for dtype in dtypes
        }
        used = (each for each in FLOAT_PRECISIONS if script_io.torch_type(each) in computed)
        return next(used, FP32)

    def cpu_only_operators(self) -> list[str]:
        kinds = {node.kind() for node in graphs.walk(self._module.inlined_graph)}
        return sorted(kind for kind in kinds if kind.startswith(_CPU_ONLY))

    def require_input_is_read(self) -> None:
        """Refuse a file that reads the values of none of its inputs. Warn of any unread input."""
        graph = self._module.inlined_graph
        graphs.remove_dead_code(graph)
        arguments = zip(self._example, list(graph.inputs())[1:], strict=True)
        unread = [name for name, value in arguments if not _values_are_read(value)]
        if len(unread) == len(self._example):
            raise RefusedError(
                "The file would ignore its input: no output depends on the values of "
                f"{listing(unread)}. Nothing was published.",
                "Check that forward() returns what it computes from its arguments. If SOURCE was "
                "traced earlier, that trace kept a constant: convert it from its Python source.",
            )
        if unread:
            log.warning("No output depends on the values of %s.", listing(unread))

    def require_runs_on_gpu(self) -> None:
        """Run the file on the GPU, if there is one. A tensor left on the CPU would fail there."""
        device = script_io.default_device()
        if device == "cpu":
            return
        try:
            module = script_io.load(self._path, device)
            with torch.no_grad(), script_io.optimizing(False):
                module(*(script_io.to_torch(array, device) for array in self._example.values()))
        except Exception as error:  # Scripted `raise` statements arrive as other types.
            if is_out_of_memory(str(error)):
                log.warning("The file was not tried on the GPU, which has too little free memory.")
                return
            raise RefusedError(
                f"The file equals the model on the CPU, and fails on the GPU: {last_line(error)}",
                "Make each tensor on its input's device, or serve it on the CPU with --device cpu.",
            ) from None


def _values_are_read(value: graphs.Value) -> bool:
    for use in value.uses():
        name = graphs.operator(use.user)
        copies_metadata = name.endswith("_like") or name.startswith("new_")
        if use.offset == 0 and (copies_metadata or use.user.kind() in _METADATA_READERS):
            continue
        if use.offset == 1 and name.endswith("_as"):  # As in other.view_as(value).
            continue
        return True
    return False
