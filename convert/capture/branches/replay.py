"""Working out what a tape's reads would give at other input sizes, without running the model.

Sizes, and what is computed from sizes alone, are computed for real. Every other tensor is only a
shape and a type, which torch's `meta` device carries through each operation.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from triton_parity.convert.capture import blame
from triton_parity.convert.capture.branches.op_recorder import (
    Operation,
    Read,
    Slot,
    Tape,
    leaves,
    map_leaves,
)
from triton_parity.convert.capture.branches.size_space import Shapes
from triton_parity.runtime.jit import script_io

_DATA_DEPENDENT = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
# These lack the tag.
_DATA_DEPENDENT_NAMES = ("torchvision::nms", "aten::_pack_padded", "aten::_pad_packed")
_DECIDED_BY_DATA = -1
# Stand-ins for such a size, to see which other sizes follow it. Each has many divisors.
_COUNTS = (24, 720)


@dataclass(frozen=True)
class Form:
    """A tensor whose values are not needed."""

    shape: tuple[int, ...]
    dtype: torch.dtype


# None is a tensor that is not known, as when the input's values decide its shape.
Known = Tensor | Form | None


class Replay:
    """Follows `reads`, none of which may read the input's values directly."""

    def __init__(self, tape: Tape, reads: Sequence[Read], types: Sequence[torch.dtype]) -> None:
        self._tape, self._reads, self._types = tape, reads, types
        self._inferred: dict[tuple[Any, str], list[Known] | None] = {}
        self._shortcuts: dict[Slot, Callable[[Shapes], Tensor]] = {}
        self._plan()

    def _plan(self) -> None:
        """Keep only the operations that the reads depend on."""
        self._real = {slot for read in self._reads for slot in read.operation.value_operands}
        needed = {slot for read in self._reads for slot in read.operation.operands}
        self.operations: list[Operation] = []
        for operation in reversed(self._tape.operations):
            wanted = {slot for slot in operation.results if slot in needed} - self._shortcuts.keys()
            if not wanted:
                continue
            self.operations.append(operation)
            needed.update(operation.operands)
            if wanted & self._real:
                self._real.update(operation.value_operands)
            else:
                self._real.update(s for s in operation.operands if s.is_scalar and not s.from_data)
        self.operations.reverse()
        self._shortcuts = {slot: get for slot, get in self._shortcuts.items() if slot in needed}
        self._constants = {slot: t for slot, t in self._tape.constants.items() if slot in needed}

    def shorten(self, trials: Sequence[Shapes]) -> None:
        """Stop inferring the sizes that are constant, or equal to an input's, in all trials.

        In a transformer that is every size, so a replay no longer passes through the layers. It
        also makes the 4 of `boxes[keep]` known, though the data decide the number of rows.
        """
        runs = [self._run(shapes, _COUNTS[at % 2]) for at, shapes in enumerate(trials)]
        sizes = [
            slot
            for operation in self.operations
            if operation.operands and not operation.value_operands
            for slot in operation.results
            if slot and slot.is_scalar and all(torch.is_tensor(run.get(slot)) for run in runs)
        ]
        getters: dict[tuple[int, ...], Callable[[Shapes], Tensor]] = {}
        for at, shape in enumerate(trials[0]):
            for dim in range(len(shape)):
                history = tuple(shapes[at][dim] for shapes in trials)
                getters[history] = _input_size(at, dim)
        for slot in sizes:
            history = tuple(run[slot].item() for run in runs)
            if len(set(history)) == 1:
                self._shortcuts[slot] = _constant(runs[0][slot])
            elif history in getters:
                self._shortcuts[slot] = getters[history]
        simpler = [self._simplified(operation, runs) for operation in self.operations]
        self._tape = replace(self._tape, operations=simpler)
        self._plan()

    def _simplified(self, operation: Operation, runs: Sequence[dict[Slot, Any]]) -> Operation:
        """For an operation that kept an operand's shape in every run, a quicker one that does."""
        if len(operation.results) != 1 or not (result := operation.results[0]):
            return operation
        forms = [run.get(result) for run in runs]
        if result in self._real or not all(isinstance(form, Form) for form in forms):
            return operation
        for operand in operation.operands:
            given = [run.get(operand) for run in runs]
            if all(isinstance(form, Form) for form in given) and given == forms:
                return Operation(Tensor.detach, "detach", ((operand,), {}), (result,))
        return operation

    def outcomes(self, shapes: Shapes) -> tuple[bytes | None, ...]:
        """What each read gives for inputs of these shapes, or None where that is not known."""
        known = self._run(shapes)
        found = []
        for read in self._reads:
            outcome = None
            if all(known.get(slot) is not None for slot in read.operation.operands):
                with suppress(RuntimeError, TypeError, ValueError):
                    outcome = np.asarray(_call(read.operation, known, _real_tensor)).tobytes()
            found.append(outcome)
        return tuple(found)

    def follows_data(self, shapes: Shapes) -> list[bool]:
        """For each read of one size, whether it is seen to change with a size that data decide."""
        one, other = (self._run(shapes, count) for count in _COUNTS)
        pairs = [
            (one.get(slot), other.get(slot))
            for read in self._reads
            for slot in read.operation.operands
        ]
        return [a is not None and b is not None and bool(a != b) for a, b in pairs]

    def _run(self, shapes: Shapes, count: int | None = None) -> dict[Slot, Any]:
        """`count` stands for every size that the input's values decide."""
        known: dict[Slot, Known] = dict(self._constants)
        known.update(zip(self._tape.inputs, map(Form, shapes, self._types), strict=True))
        with torch.no_grad(), script_io.quiet():
            shortcuts = {slot: get(shapes) for slot, get in self._shortcuts.items()}
            known.update(shortcuts)
            for operation in self.operations:
                results = self._results(operation, known)
                if results is not None and len(results) == len(operation.results):
                    pairs = zip(operation.results, results, strict=True)
                    known.update({slot: _with_count(each, count) for slot, each in pairs if slot})
        return known

    def _results(self, operation: Operation, known: dict[Slot, Known]) -> list[Known] | None:
        if any(known.get(slot) is None for slot in operation.operands):
            return None
        if self._real.intersection(operation.results):
            try:
                result = _call(operation, known, _real_tensor)
            except Exception:  # These sizes do not fit this operation.
                return None
            return [torch.tensor(each) if type(each) is int else each for each in leaves(result)]
        described = map_leaves(lambda item: _describe(item, known), operation.arguments)
        key = (operation.function, repr(described))
        if key not in self._inferred:
            self._inferred[key] = _infer(operation, known)
        return self._inferred[key]


def _with_count(item: Known, count: int | None) -> Known:
    if not isinstance(item, Form) or _DECIDED_BY_DATA not in item.shape:
        return item
    if count is None:
        return None
    return Form(tuple(count if n == _DECIDED_BY_DATA else n for n in item.shape), item.dtype)


def _input_size(at: int, dim: int) -> Callable[[Shapes], Tensor]:
    return lambda shapes: torch.tensor(shapes[at][dim])


def _constant(value: Tensor) -> Callable[[Shapes], Tensor]:
    return lambda _: value


def _call(operation: Operation, known: dict[Slot, Known], make: Callable[[Any], Any]) -> Any:
    """Call an operation, with `make` turning what is known of each operand into an argument."""
    args, kwargs = map_leaves(
        lambda item: make(known[item] if isinstance(item, Slot) else item), operation.arguments
    )
    result = operation.function(*args, **kwargs)
    return args[0] if operation.name == "__setitem__" else result


def _is_number(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dim() == 0


def _describe(item: Any, known: dict[Slot, Known]) -> Any:
    value: Any = known[item] if isinstance(item, Slot) else item
    if _is_number(value):
        return value.item()
    return (tuple(value.shape), value.dtype) if isinstance(value, Tensor | Form) else value


def _real_tensor(item: Any) -> Any:
    if isinstance(item, Form):
        return torch.zeros((), dtype=item.dtype).expand(item.shape)
    return item.detach().clone() if isinstance(item, Tensor) else item


def _meta_tensor(item: Any) -> Any:
    if _is_number(item):
        return item.clone()
    if isinstance(item, Tensor | Form):
        return torch.empty(item.shape, dtype=item.dtype, device="meta")
    return torch.device("meta") if isinstance(item, torch.device) else item


def _meta_tensor_or_number(item: Any) -> Any:
    return item.item() if _is_number(item) else _meta_tensor(item)


def _zeros_or_number(item: Any) -> Any:
    if _is_number(item):
        return item.item()
    if isinstance(item, Form) and item.dtype in (torch.quint8, torch.qint8):
        return torch.quantize_per_tensor(torch.zeros(item.shape), 1.0, 0, item.dtype)
    return torch.zeros(item.shape, dtype=item.dtype) if isinstance(item, Form) else item


def _forms(result: Any) -> list[Known]:
    return [Form(tuple(x.shape), x.dtype) if torch.is_tensor(x) else None for x in leaves(result)]


def _infer(operation: Operation, known: dict[Slot, Known]) -> list[Known] | None:
    """The shapes of an operation's results."""
    for make in (_meta_tensor, _meta_tensor_or_number):
        with suppress(Exception):  # Each operator has its own way to fail.
            return _forms(_call(operation, known, make))
    # It has no meta kernel, as with scripted parts and quantized layers, or it needs values.
    with suppress(Exception):
        with blame.OperatorLog() as log:
            result = _call(operation, known, _zeros_or_number)
        if _needs_values(operator for operator, _ in log.calls):
            return [_mark_selected(form) for form in _forms(result)]
        return _forms(result)
    return None


def _mark_selected(form: Known) -> Known:
    """Mark the size that values decide: the one that zeros left empty, or else the first."""
    if not isinstance(form, Form) or not form.shape:
        return form
    if 0 not in form.shape:
        return Form((_DECIDED_BY_DATA, *form.shape[1:]), form.dtype)
    return Form(tuple(size or _DECIDED_BY_DATA for size in form.shape), form.dtype)


def _needs_values(operators: Iterable[Any]) -> bool:
    return any(
        _DATA_DEPENDENT.intersection(operator.tags)
        or operator.name().startswith(_DATA_DEPENDENT_NAMES)
        for operator in operators
    )
