"""Computing what recorded reads would give at other input sizes, without running the model.

Sizes, and what is computed from sizes alone, are computed for real. Every other tensor is only a
shape and a type, which torch's `meta` device carries through each operation.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from triton_parity.convert.capture import faulty_line
from triton_parity.convert.capture.branches import op_recorder
from triton_parity.convert.capture.branches.op_recorder import Operation, Read, RecordedRun, Slot
from triton_parity.convert.capture.branches.size_space import Shapes
from triton_parity.runtime.jit import script_io

_DATA_DEPENDENT = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
# These operators are data-dependent too, but have no such tag.
_DATA_DEPENDENT_NAMES = ("torchvision::nms", "aten::_pack_padded", "aten::_pad_packed")
# Marks a size that the input's values decide, such as the length of x[x > 0].
_DECIDED_BY_DATA = -1
# Two values to try for such a size, to see which other sizes change. Each has many divisors.
_STAND_INS = (24, 720)


@dataclass(frozen=True)
class Form:
    """The shape and type of a tensor whose values are not needed."""

    shape: tuple[int, ...]
    dtype: torch.dtype


# What a replay knows of a tensor. None means nothing, as when the input's values decide its shape.
Known = Tensor | Form | None


class Replay:
    """Recomputes `reads`, none of which may read the input's values directly."""

    def __init__(self, run: RecordedRun, reads: list[Read], dtypes: list[torch.dtype]) -> None:
        self._recorded, self._reads, self._dtypes = run, reads, dtypes
        self._inferred: dict[tuple[Any, str], list[Known] | None] = {}
        # Sizes that need no replay: a constant, or an index into the input shapes, end to end.
        self._shortcuts: dict[Slot, Tensor | int] = {}
        self._select_operations()

    def _select_operations(self) -> None:
        """Walk back from the reads, to find the operations and the real values that they need."""
        self._real = {slot for read in self._reads for slot in read.operation.value_operands}
        needed = {slot for read in self._reads for slot in read.operation.operands}
        self.operations: list[Operation] = []
        for operation in reversed(self._recorded.operations):
            results = needed.intersection(operation.results) - self._shortcuts.keys()
            if not results:
                continue
            self.operations.append(operation)
            needed.update(operation.operands)
            if results & self._real:
                self._real.update(operation.value_operands)
            else:  # Only the result's shape is needed, but scalar operands may decide it.
                self._real.update(s for s in operation.operands if s.is_scalar and not s.from_data)
        self.operations.reverse()
        self._shortcuts = {slot: each for slot, each in self._shortcuts.items() if slot in needed}
        self._constants = {s: t for s, t in self._recorded.constants.items() if s in needed}

    def add_shortcuts(self, trials: Sequence[Shapes]) -> None:
        """Stop inferring the sizes that are constant, or equal to an input's, in all trials.

        In a transformer that is every size, so a replay no longer passes through the layers. It
        also makes the 4 columns of `boxes[keep]` known, though the data decide the number of rows.
        """
        runs = [self._run(*pair) for pair in zip(trials, itertools.cycle(_STAND_INS))]
        input_histories = zip(*(itertools.chain(*shapes) for shapes in trials), strict=True)
        indexes = {history: index for index, history in enumerate(input_histories)}
        for slot in self._queried_sizes():
            if not all(torch.is_tensor(run.get(slot)) for run in runs):
                continue
            history = tuple(run[slot].item() for run in runs)
            if len(set(history)) == 1:
                self._shortcuts[slot] = runs[0][slot]
            elif history in indexes:
                self._shortcuts[slot] = indexes[history]
        simpler = [self._simplified(operation, runs) for operation in self.operations]
        self._recorded = replace(self._recorded, operations=simpler)
        self._select_operations()

    def _queried_sizes(self) -> list[Slot]:
        """Return the scalar results of operations that use only shapes, such as x.size(0)."""
        queries = [each for each in self.operations if each.operands and not each.value_operands]
        return [slot for query in queries for slot in query.results if slot and slot.is_scalar]

    def _simplified(self, operation: Operation, runs: Sequence[dict[Slot, Any]]) -> Operation:
        """Replace an operation with the identity if it kept an operand's shape in every run."""
        result = operation.results[0] if len(operation.results) == 1 else None
        if result is None or result in self._real:
            return operation
        forms = [run.get(result) for run in runs]
        for operand in operation.operands:
            given = [run.get(operand) for run in runs]
            if all(isinstance(form, Form) for form in (*given, *forms)) and given == forms:
                return Operation.identity(operand, result)
        return operation

    def outcomes(self, shapes: Shapes) -> tuple[bytes | None, ...]:
        """Return what each read gives for inputs of these shapes, or None where it is unknown."""
        known = self._run(shapes)
        outcomes = []
        for read in self._reads:
            outcome = None
            if all(known.get(slot) is not None for slot in read.operation.operands):
                with suppress(RuntimeError, TypeError, ValueError):
                    outcome = np.asarray(_call(read.operation, known, _real_tensor)).tobytes()
            outcomes.append(outcome)
        return tuple(outcomes)

    def data_dependent_reads(self, shapes: Shapes) -> Iterator[Read]:
        """Yield the reads that change with the stand-in size. Each must read a single size."""
        small_run, large_run = (self._run(shapes, stand_in) for stand_in in _STAND_INS)
        for read in self._reads:
            (size,) = read.operation.operands
            small, large = small_run.get(size), large_run.get(size)
            if small is not None and large is not None and small != large:
                yield read

    def _run(self, shapes: Shapes, stand_in: int | None = None) -> dict[Slot, Any]:
        """Replay the operations, with `stand_in` for every size that the input's values decide."""
        known: dict[Slot, Known] = dict(self._constants)
        known.update(zip(self._recorded.inputs, map(Form, shapes, self._dtypes), strict=True))
        sizes = list(itertools.chain(*shapes))
        for slot, each in self._shortcuts.items():
            known[slot] = torch.tensor(sizes[each]) if isinstance(each, int) else each
        with torch.no_grad(), script_io.quiet():
            for operation in self.operations:
                results = self._results(operation, known)
                if results is not None and len(results) == len(operation.results):
                    pairs = zip(operation.results, results, strict=True)
                    known.update({slot: _fill_in(each, stand_in) for slot, each in pairs if slot})
        return known

    def _results(self, operation: Operation, known: dict[Slot, Known]) -> list[Known] | None:
        if any(known.get(slot) is None for slot in operation.operands):
            return None
        if self._real.intersection(operation.results):
            try:
                result = _call(operation, known, _real_tensor)
            except Exception:  # These sizes do not fit this operation.
                return None
            return [torch.tensor(x) if type(x) is int else x for x in op_recorder.leaves(result)]
        described = op_recorder.map_leaves(lambda x: _cache_key(x, known), operation.arguments)
        key = (operation.function, repr(described))
        if key not in self._inferred:
            self._inferred[key] = _infer(operation, known)
        return self._inferred[key]


def _fill_in(item: Known, stand_in: int | None) -> Known:
    if not isinstance(item, Form) or _DECIDED_BY_DATA not in item.shape:
        return item
    if stand_in is None:
        return None
    return Form(tuple(stand_in if n == _DECIDED_BY_DATA else n for n in item.shape), item.dtype)


def _call(operation: Operation, known: dict[Slot, Known], make: Callable[[Any], Any]) -> Any:
    """Call an operation, with `make` turning what is known of each operand into an argument."""
    args, kwargs = op_recorder.map_leaves(
        lambda item: make(known[item] if isinstance(item, Slot) else item), operation.arguments
    )
    result = operation.function(*args, **kwargs)
    return args[0] if operation.name == "__setitem__" else result


def _is_number(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dim() == 0


def _cache_key(item: Any, known: dict[Slot, Known]) -> Any:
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
    items = op_recorder.leaves(result)
    return [Form(tuple(x.shape), x.dtype) if torch.is_tensor(x) else None for x in items]


def _infer(operation: Operation, known: dict[Slot, Known]) -> list[Known] | None:
    """Return the shapes and types of an operation's results, or None if it fails."""
    for make in (_meta_tensor, _meta_tensor_or_number):
        with suppress(Exception):  # Each operator has its own way to fail.
            return _forms(_call(operation, known, make))
    # The operation needs values, or has no meta kernel, as in quantized layers. Run it on zeros.
    with suppress(Exception):
        with faulty_line.OperatorLog() as log:
            result = _call(operation, known, _zeros_or_number)
        if any(_needs_values(operator) for operator, _ in log.calls):
            return [_mark_data_dependent(form) for form in _forms(result)]
        return _forms(result)
    return None


def _mark_data_dependent(form: Known) -> Known:
    """Mark the size that values decide: any that is 0 for an input of zeros, or else the first."""
    if not isinstance(form, Form) or not form.shape:
        return form
    if 0 not in form.shape:
        return Form((_DECIDED_BY_DATA, *form.shape[1:]), form.dtype)
    return Form(tuple(size or _DECIDED_BY_DATA for size in form.shape), form.dtype)


def _needs_values(operator: Any) -> bool:
    is_tagged = not _DATA_DEPENDENT.isdisjoint(operator.tags)
    return is_tagged or operator.name().startswith(_DATA_DEPENDENT_NAMES)
