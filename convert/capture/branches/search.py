"""Finding a decision that a trace has fixed, and that goes another way for a declared input."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import torch

from triton_parity.convert.capture import audit_inputs
from triton_parity.convert.capture.branches.op_recorder import Read, RecordedRun, leaves
from triton_parity.convert.capture.branches.replay import Replay
from triton_parity.convert.capture.branches.size_space import Point, Shapes, SizeSpace
from triton_parity.core.signature import Arrays, TensorSpec
from triton_parity.runtime.jit import graphs, script_io
from triton_parity.runtime.jit.script_io import Script

# How often a model may be traced again. A small model, by its parameter count, is cheap to trace.
_MAX_TRACES = 64
_MAX_TRACES_SMALL = 1024
_SMALL_MODEL = 1_000_000
# All combinations of sizes are replayed if that takes no more operations than this.
_GRID_OPERATIONS = 50_000
_SHORTCUT_TRIALS = 12  # At how many points a replay's shortcuts must hold.
_ATTEMPTS = 3  # How many points with one outcome to try, in case the model rejects some.


@dataclass(frozen=True)
class Trace:
    module: Script
    run: RecordedRun


@dataclass(frozen=True)
class FixedDecision:
    """A branch that a trace has fixed, and the `lines` that decide it."""

    lines: list[str]
    shapes: Shapes | None = None  # An input that takes the other path. None if values decide.
    proven: bool = True  # False if the search ran out of traces before it could try `shapes`.


@dataclass(frozen=True)
class Search:
    """`trace_at` traces the model again. `agrees_at` compares the first trace with the model."""

    inputs: tuple[TensorSpec, ...]
    batch_limit: int
    trace_at: Callable[[Arrays], Trace]
    agrees_at: Callable[[Shapes], bool]

    def find(self, first: Trace, example: Arrays) -> FixedDecision | None:
        """Return a decision that makes `first`, the trace of `example`, wrong for some input."""
        space = SizeSpace(self.inputs, self.batch_limit)
        start = space.point(tuple(array.shape for array in example.values()))
        if lines := self._reads_of_data(first.run, space, start):
            return FixedDecision(lines)
        if not first.run.reads:
            return None
        is_small = sum(each.numel() for each in first.module.parameters()) < _SMALL_MODEL
        traces_left = _MAX_TRACES_SMALL if is_small else _MAX_TRACES
        graph = _fingerprint(first.module)
        seen_reads = _read_counts(first.run)
        waiting = [(first.run, start)]
        while waiting:
            run, start = waiting.pop()
            for points, lines in self._other_outcomes(run, space, start):
                if not traces_left:
                    return FixedDecision(lines, space.shapes(points[0]), proven=False)
                traces_left -= 1
                traced = self._trace_at_first(points, space)
                if traced is None:
                    continue
                point, retrace = traced
                shapes = space.shapes(point)
                if data_lines := self._reads_of_data(retrace.run, space, point):
                    return FixedDecision(data_lines)
                differs = _fingerprint(retrace.module) != graph
                # Libraries often have special cases that give equal outputs by other operations.
                testable = _is_special_case(point, points, space)
                if differs and not (testable and self.agrees_at(shapes)):
                    return FixedDecision(lines, shapes)
                # In `a and b`, b is read only if a holds, so new reads need a search of their own.
                if new_reads := _read_counts(retrace.run) - seen_reads:
                    seen_reads |= new_reads
                    waiting.append((retrace.run, point))
        return None

    def _replay(self, run: RecordedRun, reads: list[Read]) -> Replay:
        return Replay(run, reads, [script_io.TORCH_TYPES[spec.dtype] for spec in self.inputs])

    def _fast_replay(self, run: RecordedRun, space: SizeSpace, start: Point) -> Replay:
        replay = self._replay(run, run.reads)
        trials = (start, *space.scattered(start, _SHORTCUT_TRIALS))
        replay.add_shortcuts([space.shapes(point) for point in trials])
        return replay

    def _reads_of_data(self, run: RecordedRun, space: SizeSpace, point: Point) -> list[str]:
        """Return the lines that read the input's values, or a size that the values decide."""
        if direct := [read.line for read in run.reads if read.operation.uses_input_values]:
            return list(dict.fromkeys(direct))
        shapes = space.shapes(point)
        outcomes = self._replay(run, run.reads).outcomes(shapes)
        if None in outcomes:
            outcomes = self._fast_replay(run, space, point).outcomes(shapes)
        lines = [read.line for read, got in zip(run.reads, outcomes, strict=True) if got is None]
        lines += [read.line for read in self._replay(run, run.splits).data_dependent_reads(shapes)]
        return list(dict.fromkeys(lines))

    def _other_outcomes(
        self, run: RecordedRun, space: SizeSpace, start: Point
    ) -> Iterator[tuple[list[Point], list[str]]]:
        """For each outcome other than that at `start`, yield its points and its changed lines."""
        if all(len(sizes) == 1 for sizes in space.allowed):
            return
        replay = self._fast_replay(run, space, start)
        usual = replay.outcomes(space.shapes(start))
        operations = [*replay.operations, *(read.operation for read in run.reads)]
        numbers = {n for each in operations for n in leaves(each.arguments) if type(n) is int}
        points = dict.fromkeys(space.search(start, numbers, _GRID_OPERATIONS // len(operations)))
        points_by_outcome: dict[tuple[bytes | None, ...], list[Point]] = {}
        # Sizes of 1 come last. An outcome whose first point has one then occurs only with them.
        for point in sorted(points, key=lambda point: _has_size_one(point, space)):
            points_by_outcome.setdefault(replay.outcomes(space.shapes(point)), []).append(point)
        points_by_outcome.pop(usual, None)
        for outcome, where in points_by_outcome.items():
            reads = zip(run.reads, usual, outcome, strict=True)
            changed = [(read.line, now) for read, before, now in reads if before != now]
            lines = [line for line, now in changed if now is not None] or [changed[0][0]]
            yield where, list(dict.fromkeys(lines))

    def _trace_at_first(self, points: list[Point], space: SizeSpace) -> tuple[Point, Trace] | None:
        """Trace at the first of these points that the model accepts."""
        for point in points[:_ATTEMPTS]:
            with suppress(Exception):  # The user's code can reject these sizes with any error.
                return point, self.trace_at(
                    audit_inputs.of_shapes(self.inputs, space.shapes(point))
                )
        return None


def _is_special_case(point: Point, others: list[Point], space: SizeSpace) -> bool:
    """Return whether test inputs at `point` cover an outcome: one sample, token or image size."""
    one_shape = len(space.allowed) > 1 and all(other[1:] == point[1:] for other in others)
    return one_shape or _has_size_one(point, space)


def _read_counts(run: RecordedRun) -> set[object]:
    """Return each place that reads a tensor, paired with its number of reads."""
    return set(Counter(read.place for read in run.reads).items())


def _has_size_one(point: Point, space: SizeSpace) -> bool:
    """Return whether a variable size is 1."""
    pairs = zip(point, space.allowed, strict=True)
    return any(size == 1 and len(allowed) > 1 for size, allowed in pairs)


def _fingerprint(module: Script) -> str:
    """Hash a trace's operations and constants, but not the example's sizes."""
    graph = module.inlined_graph
    torch._C._jit_pass_dce(graph)
    names = {value.unique(): f"input {index}" for index, value in enumerate(graph.inputs())}
    digest = hashlib.sha256()
    for node in (*graphs.walk(graph), graph.return_node()):
        operands = [names.get(value.unique()) for value in node.inputs()]
        if node.kind() == "prim::GetAttr":
            name = f"{operands[0]}.{node.s('name')}"
        elif node.kind() == "prim::Constant":
            name = _describe_constant(node.output())
        else:
            digest.update(f"{node.kind()}{operands}".encode())
            name = digest.hexdigest()
        names.update({value.unique(): f"{name} {i}" for i, value in enumerate(node.outputs())})
    return digest.hexdigest()


def _describe_constant(value: graphs.Value) -> str:
    if value.type().kind() == "FunctionType":
        return "function"
    known = value.toIValue()
    if not isinstance(known, torch.Tensor):
        return repr(known)
    plain = known.dequantize() if known.is_quantized else known.to_dense()
    content = plain.detach().flatten().contiguous().view(torch.uint8).numpy().data
    return f"{known.dtype} {known.shape} {hashlib.sha256(content).hexdigest()}"
