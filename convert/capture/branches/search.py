"""Finding a decision that a trace has fixed, and that some declared input would make otherwise.

No set of test inputs is sure to reach both sides of a branch. So a read of the input's values
always counts. For a read of a size, the declared sizes are searched for one where it gives another
result. The model is traced again there, and the read counts if the two graphs differ.
"""

import hashlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import torch

from triton_parity.convert.capture import test_inputs
from triton_parity.convert.capture.branches.op_recorder import Read, Tape, leaves
from triton_parity.convert.capture.branches.replay import Replay
from triton_parity.convert.capture.branches.size_space import Point, Shapes, SizeSpace
from triton_parity.core.signature import Arrays, TensorSpec
from triton_parity.runtime.jit import graphs, script_io
from triton_parity.runtime.jit.script_io import Script

# How often a model may be traced again, if it is small and if it is not.
MAX_TRACES_SMALL, MAX_TRACES = 1024, 64
_SMALL_MODEL = 1_000_000
# All combinations of sizes are replayed if that takes no more operations than this.
_GRID_OPERATIONS = 50_000
_TRIALS = 12
# How often to try again for an outcome, if the model rejects the sizes that gave it.
_ATTEMPTS = 3


@dataclass(frozen=True)
class Trace:
    module: Script
    tape: Tape


@dataclass(frozen=True)
class FixedDecision:
    """`shapes` is an input that takes another path, or None where the input's values decide.

    Without `proven`, the read has more results than could be traced, and `shapes` is the next.
    """

    lines: list[str]
    shapes: Shapes | None = None
    proven: bool = True


@dataclass(frozen=True)
class Search:
    """`trace_at` traces the model again. `agrees_at` runs the saved file against the model."""

    inputs: tuple[TensorSpec, ...]
    batch_limit: int
    trace_at: Callable[[Arrays], Trace]
    agrees_at: Callable[[Shapes], bool]

    def find(self, first: Trace, example: Arrays) -> FixedDecision | None:
        """The first decision that makes `first`, the trace of `example`, wrong for some input."""
        space = SizeSpace(self.inputs, self.batch_limit)
        start = space.point(tuple(array.shape for array in example.values()))
        if lines := self._reads_of_data(first.tape, space, start):
            return FixedDecision(lines)
        if not first.tape.reads:
            return None
        small = sum(each.numel() for each in first.module.parameters()) < _SMALL_MODEL
        traces_left = MAX_TRACES_SMALL if small else MAX_TRACES
        graph = _fingerprint(first.module)
        places = _places(first.tape)
        waiting = [(first.tape, start)]
        while waiting:
            tape, start = waiting.pop()
            for points, lines in self._other_outcomes(tape, space, start):
                if not traces_left:
                    return FixedDecision(lines, space.shapes(points[0]), proven=False)
                traces_left -= 1
                if not (traced := self._trace_at_first(points, space)):
                    continue
                point, other = traced
                shapes = space.shapes(point)
                if data_lines := self._reads_of_data(other.tape, space, point):
                    return FixedDecision(data_lines)
                differs = _fingerprint(other.module) != graph
                testable = _is_single_case(point, points, space)
                if differs and not (testable and self.agrees_at(shapes)):
                    return FixedDecision(lines, shapes)
                # In `a and b`, or in comparing two shapes, b is read only once a holds.
                if new_places := _places(other.tape) - places:
                    places |= new_places
                    waiting.append((other.tape, point))
        return None

    def _replay(self, tape: Tape, reads: list[Read]) -> Replay:
        return Replay(tape, reads, [script_io.TORCH_TYPES[spec.dtype] for spec in self.inputs])

    def _shortened(self, tape: Tape, space: SizeSpace, start: Point) -> Replay:
        replay = self._replay(tape, tape.reads)
        replay.shorten([space.shapes(point) for point in (start, *space.scattered(start, _TRIALS))])
        return replay

    def _reads_of_data(self, tape: Tape, space: SizeSpace, point: Point) -> list[str]:
        """The lines that read the input's values, or a size that those decide."""
        direct = [
            read.line
            for read in tape.reads
            if any(slot.from_data for slot in read.operation.value_operands)
        ]
        if direct:
            return list(dict.fromkeys(direct))
        shapes = space.shapes(point)
        outcomes = self._replay(tape, tape.reads).outcomes(shapes)
        if None in outcomes:
            outcomes = self._shortened(tape, space, point).outcomes(shapes)
        lines = [read.line for read, got in zip(tape.reads, outcomes, strict=True) if got is None]
        varying = self._replay(tape, tape.splits).follows_data(shapes)
        lines += [read.line for read in itertools.compress(tape.splits, varying)]
        return list(dict.fromkeys(lines))

    def _other_outcomes(
        self, tape: Tape, space: SizeSpace, start: Point
    ) -> Iterator[tuple[list[Point], list[str]]]:
        """For each way that the reads can differ from those at `start`: where, and which lines."""
        if all(len(sizes) == 1 for sizes in space.allowed):
            return
        replay = self._shortened(tape, space, start)
        usual = replay.outcomes(space.shapes(start))
        operations = [*replay.operations, *(read.operation for read in tape.reads)]
        numbers = {n for each in operations for n in leaves(each.arguments) if type(n) is int}
        points = dict.fromkeys(space.search(start, numbers, _GRID_OPERATIONS // len(operations)))
        found: dict[tuple[bytes | None, ...], list[Point]] = {}
        # Sizes of 1 come last, so that an outcome which is new there is theirs alone.
        for point in sorted(points, key=lambda point: _has_new_one(point, space)):
            found.setdefault(replay.outcomes(space.shapes(point)), []).append(point)
        found.pop(usual, None)
        for outcome, where in found.items():
            reads = zip(tape.reads, usual, outcome, strict=True)
            changed = [(read.line, now) for read, before, now in reads if before != now]
            lines = [line for line, now in changed if now is not None] or [changed[0][0]]
            yield where, list(dict.fromkeys(lines))

    def _trace_at_first(self, points: list[Point], space: SizeSpace) -> tuple[Point, Trace] | None:
        """A trace at the first of these points that the model takes."""
        for point in points[:_ATTEMPTS]:
            with suppress(Exception):  # The model rejects these sizes, in any way that it likes.
                return point, self.trace_at(test_inputs.of_shapes(self.inputs, space.shapes(point)))
        return None


def _is_single_case(point: Point, others: list[Point], space: SizeSpace) -> bool:
    """Libraries have shortcuts for one sample, one token, or an image that needs no resizing.

    Such a case can be tested like any other input.
    """
    one_shape = len(space.allowed) > 1 and all(other[1:] == point[1:] for other in others)
    return one_shape or _has_new_one(point, space)


def _places(tape: Tape) -> set[object]:
    """Each place that reads a tensor, with the number of times that it does."""
    return set(Counter(read.place for read in tape.reads).items())


def _has_new_one(point: Point, space: SizeSpace) -> bool:
    """Whether a size that can be larger is 1."""
    pairs = zip(point, space.allowed, strict=True)
    return any(size == 1 and len(allowed) > 1 for size, allowed in pairs)


def _fingerprint(module: Script) -> str:
    """A hash of a trace's operations and constants, without the example's sizes."""
    graph = module.inlined_graph
    torch._C._jit_pass_dce(graph)
    names = {value.unique(): f"input {at}" for at, value in enumerate(graph.inputs())}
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
        names.update({value.unique(): f"{name} {at}" for at, value in enumerate(node.outputs())})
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
