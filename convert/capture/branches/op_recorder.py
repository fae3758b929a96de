"""Recording a model's tensor operations during a trace, and where it reads a tensor in Python.

Under the tracer a size is a tensor too, so `if x.size(2) > 64` is such a read, just as
`if x.max() > 1` is. A trace keeps only what the read gave for the example.
"""

import functools
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from triton_parity.convert.capture import faulty_line
from triton_parity.convert.capture.branches import statements

_SIZE_QUERIES = {"size", "shape", "numel", "nelement", "__len__"}
_TENSOR_MAKERS = {"tensor", "as_tensor", "asarray", "new_tensor"}
# Frames in these files only forward a call to the recorder. The line that made it is further up.
_FORWARDING_FILES = (
    torch.overrides.__file__,
    torch._tensor.__file__,
    torch.functional.__file__,
    np.__path__[0] + os.sep,
    __file__,
)


@dataclass(frozen=True)
class Slot:
    """A tensor's placeholder. `from_data` says that its values depend on the input's values."""

    number: int
    from_data: bool
    is_scalar: bool


@dataclass(frozen=True)
class Operation:
    """A call, with a Slot in the place of each tensor in `arguments` and in `results`."""

    function: Callable[..., Any]
    name: str
    arguments: tuple[Sequence[Any], Mapping[str, Any]]
    results: tuple[Slot | None, ...] = ()

    @classmethod
    def identity(cls, operand: Slot, result: Slot) -> "Operation":
        return cls(Tensor.detach, "detach", ((operand,), {}), (result,))

    @functools.cached_property
    def operands(self) -> list[Slot]:
        return [item for item in leaves(self.arguments) if isinstance(item, Slot)]

    @functools.cached_property
    def value_operands(self) -> list[Slot]:
        """The operands whose values the operation uses, and not only their shape and type."""
        if self.name in _SIZE_QUERIES:
            return []
        if self.name.endswith("_like") or self.name.startswith("new"):
            return self.operands[1:]
        if self.name.endswith("_as") or self.name == "to":
            return self.operands[:1]
        return self.operands

    @property
    def uses_input_values(self) -> bool:
        return any(slot.from_data for slot in self.value_operands)


@dataclass(frozen=True)
class Read:
    """An operation that passes a tensor to Python. `place` is its file, line and instruction."""

    operation: Operation
    line: str
    place: tuple[str, int, int]


@dataclass
class RecordedRun:
    """What a model did during one trace."""

    inputs: list[Slot] = field(default_factory=list)
    constants: dict[Slot, Tensor] = field(default_factory=dict)
    operations: list[Operation] = field(default_factory=list)
    reads: list[Read] = field(default_factory=list)
    splits: list[Read] = field(default_factory=list)  # Of sizes that decide a number of pieces.
    failures: list[Read] = field(default_factory=list)  # The operations that raised an error.


def leaves(value: Any) -> list[Any]:
    items: list[Any] = []
    map_leaves(items.append, value)
    return items


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, slice):
        return slice(*map_leaves(change, (value.start, value.stop, value.step)))
    if isinstance(value, dict):
        return {key: map_leaves(change, item) for key, item in value.items()}
    if isinstance(value, list):
        return [map_leaves(change, item) for item in value]
    if isinstance(value, tuple):
        return tuple(map_leaves(change, item) for item in value)
    return change(value)


class OperationRecorder(TorchFunctionMode):
    """Records tensor operations into `run` while it is active."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.run = RecordedRun()
        self._slots = WeakIdKeyDictionary()
        # Tensors into which the input's values were written in place, perhaps through a view.
        self._written = WeakIdKeyDictionary()
        self._count = 0
        self.run.inputs = [self._assign(tensor, from_data=True) for tensor in inputs]

    def _assign(self, tensor: Tensor, *, from_data: bool) -> Slot:
        self._count += 1
        slot = self._slots[tensor] = Slot(self._count, from_data, tensor.dim() == 0)
        return slot

    def _slot(self, item: Any) -> Any:
        if not isinstance(item, Tensor):
            return item
        if item not in self._slots:
            self.run.constants[self._assign(item, from_data=False)] = item
        slot: Slot = self._slots[item]
        if not slot.from_data and _base(item) in self._written:
            marked = self._assign(item, from_data=True)
            self.run.operations.append(Operation.identity(slot, marked))
            return marked
        return slot

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
            if name == "data":  # The tracer would record `x.data` as a constant.
                func, name = Tensor.detach, "detach"
        call = Operation(func, name, map_leaves(self._slot, (args, kwargs)))
        try:
            result = func(*args, **kwargs)
        except (RuntimeError, IndexError):
            self.run.failures += _read_here(call)
            raise
        # torch.tensor([a, b]) reads a and b in Python too.
        packs_tensors = name in _TENSOR_MAKERS and args and isinstance(args[-1], tuple | list)
        if name in faulty_line.PYTHON_READS or (packs_tensors and call.value_operands):
            self.run.reads += _read_here(call)
        dim = _split_dimension(name, args, kwargs)
        if dim is not None:
            self._record_split(call.operands[0], dim)
        produced = [args[0]] if name == "__setitem__" else leaves(result)
        if any(isinstance(item, Tensor) for item in produced):
            self._record_operation(call, produced, args[0] if args else None)
        return result

    def _record_operation(self, call: Operation, produced: list[Any], first_argument: Any) -> None:
        from_data = call.uses_input_values
        results: list[Slot | None] = []
        for item in produced:
            is_tensor = isinstance(item, Tensor)
            if is_tensor and from_data and item is first_argument:
                self._written[_base(item)] = True
            results.append(self._assign(item, from_data=from_data) if is_tensor else None)
        self.run.operations.append(replace(call, results=tuple(results)))

    def _record_split(self, tensor: Slot, dim: int) -> None:
        self._count += 1
        size = Slot(self._count, from_data=False, is_scalar=True)
        self.run.operations.append(Operation(Tensor.size, "size", ((tensor, dim), {}), (size,)))
        self.run.splits += _read_here(Operation(int, "__int__", ((size,), {})))


def _split_dimension(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> int | None:
    """Return the dimension whose size decides the number of results. A `for` loop unbinds."""
    if name == "unbind":
        return int(args[1] if len(args) > 1 else kwargs.get("dim", 0))
    if name == "split" and len(args) > 1 and isinstance(args[1], int):
        return int(args[2] if len(args) > 2 else kwargs.get("dim", 0))
    return None


def _read_here(call: Operation) -> list[Read]:
    """Return the read that the running line makes, or [] if it cannot change the outputs."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith(_FORWARDING_FILES):
        frame = frame.f_back
    if frame is None:
        return []
    file = frame.f_code.co_filename
    # torch's own layers read sizes only to check them, or to choose between equal kernels.
    if file.startswith(torch.__path__[0] + os.sep) or statements.cannot_change_the_trace(frame):
        return []
    line = faulty_line.describe_line(file, frame.f_lineno)
    return [Read(call, line, (file, frame.f_lineno, frame.f_lasti))]


def _base(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base
