"""The simulated FP16 model: the cast plan, run as rounding to FP16 around FP32 kernels.

It shows what FP16 does to a model's numbers, on any machine. It is not a TensorRT engine.
BF16 is simulated in the same way, and what is said of FP16 here holds for it too.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from triton_parity.core import files
from triton_parity.core.precision import BF16, FP16, Precision
from triton_parity.runtime.jit import graphs, memory_passes
from triton_parity.runtime.jit.graphs import Graph, Node, Value
from triton_parity.runtime.jit.script_io import Script
from triton_parity.runtime.simulation import cast_plan, fp16_sums, recurrence, round_weights

# Given FP16 values, these operators return FP16 values, so their results need no rounding.
_EXACT = {"relu", "relu_", "max_pool2d", "max_pool1d", "neg", "abs", "flip", "embedding"}
# These operators return new memory, which can be rounded in place.
_ALLOCATING = {*cast_plan.MATH, "add", "sub", "mul", "div", "batch_norm", "layer_norm"} - {"einsum"}

# Folding BatchNorm copies the convolutions' weights, so a larger model goes without it.
_MAX_FOLDED_BYTES = 256 * files.MIB

# The copy keeps the JIT's fusers from dropping the round trip.
_ROUNDING = """
def rounded(x: Tensor) -> Tensor:
    if x.is_floating_point():
        x = torch.empty_like(x).copy_(x.to(torch.{dtype}))
    return x

def round_in_place(x: Tensor) -> Tensor:
    if x.is_floating_point():
        x.copy_(x.to(torch.{dtype}))
    return x
"""


def build(path: Path, keep: Sequence[str] = (), *, fold: bool = True) -> Script:
    """Return the simulated FP16 model of a file. See `load_planned` for the arguments."""
    module = cast_plan.load_planned(path, keep, fold=fold)
    _speed_up(module.forward.graph)
    insert_rounding(module.forward.graph)
    return module


@dataclass(frozen=True)
class SimulatedModels:
    """The simulated models whose errors set the tolerances. They share their weights."""

    modules: tuple[Script, ...]
    last_has_fp16_sums: bool
    has_state: bool  # Whether a call can change the model's later answers.


def build_for_calibration(
    path: Path, keep: Sequence[str] = (), precision: Precision = FP16
) -> SimulatedModels:
    """Return up to three simulated FP16 models of a file, or up to two in BF16.

    The first has BatchNorm as a layer of its own, as `.half()` runs it. The next has it folded into
    the convolutions, as TensorRT does: rounding the weights shifts all samples alike, so the errors
    of a single model can be small by chance. The last also keeps long sums in FP16.
    """
    separate = cast_plan.load_planned(path, keep, precision=precision, fold=False)
    memory_passes.use_channels_last(separate.forward.graph)  # Before the weights are shared.
    modules = [separate]
    if 0 < cast_plan.bytes_to_fold(separate.forward.graph) <= _MAX_FOLDED_BYTES:
        folded = cast_plan.copy_planned(separate)
        if cast_plan.fold_batch_norm(folded.forward.graph):
            modules.append(folded)
    has_long_sums = fp16_sums.has_long_sums(separate.forward.graph)
    if has_long_sums:
        modules.append(cast_plan.copy_planned(modules[-1]))

    all_graphs = [module.forward.graph for module in modules]
    for graph in all_graphs:
        _speed_up(graph)
        recurrence.rewrite_as_loops(graph)
    round_weights.round_in(all_graphs, precision)
    for graph in all_graphs:
        _round_values(graph, with_fp16_sums=has_long_sums and graph is all_graphs[-1])
    return SimulatedModels(tuple(modules), has_long_sums, graphs.has_state(all_graphs[0]))


def _speed_up(graph: Graph) -> None:
    """Apply two optimisations, which offset the time that rounding adds."""
    memory_passes.use_channels_last(graph)
    memory_passes.reuse_memory(graph)


def insert_rounding(graph: Graph) -> None:
    """Round what each FP16 operator reads and writes. Rounding less would hide overflows.

    This may overwrite the weights, so the graph must not share them with another model.
    """
    recurrence.rewrite_as_loops(graph)
    round_weights.round_in([graph])
    _round_values(graph)


def _round_values(graph: Graph, *, with_fp16_sums: bool = False) -> None:
    rounded: set[int] = set()  # The values that are known to hold only FP16 numbers.
    for node in graphs.walk(graph):
        rounded.update(v.unique() for v in node.inputs() if _rounded_in_each_branch(v, rounded))
        if graphs.computes(node):
            if cast_plan.precision_of(node) in (FP16, BF16):
                _round_operator(graph, node, rounded)
                if with_fp16_sums:
                    fp16_sums.add_error(graph, node)  # This comes before the result's rounding.
        elif graphs.operator(node) and node.inputsSize() and node.inputsAt(0).unique() in rounded:
            rounded.update(value.unique() for value in node.outputs())  # A view or a copy.


def _round_operator(graph: Graph, node: Node, rounded: set[int]) -> None:
    name, precision = graphs.operator(node), cast_plan.precision_of(node) or FP16
    rounding = graphs.compiled(_ROUNDING.format(dtype=precision.dtype.name))
    writes_first_input = graphs.writes_first_input(node)
    is_exact = name in _EXACT and (not writes_first_input or node.inputsAt(0).unique() in rounded)
    with graph.insert_point_guard(node):
        for index, value in enumerate(list(node.inputs())):
            # Leave an input that is written to, or the write would go into a rounded copy.
            if index > 0 or not writes_first_input:
                node.replaceInput(index, _rounded_input(graph, value, rounded, rounding.rounded))
    for value in filter(graphs.is_tensor, list(node.outputs())):
        if not is_exact:
            in_place = writes_first_input or name in _ALLOCATING
            function = rounding.round_in_place if in_place else rounding.rounded
            value = _round_output(graph, value, function)
        rounded.add(value.unique())


def _rounded_in_each_branch(value: Value, rounded: set[int]) -> bool:
    if value.node().kind() != "prim::If":
        return False
    results = (list(block.outputs())[value.offset()] for block in value.node().blocks())
    return all(result.unique() in rounded for result in results)


def _rounded_input(graph: Graph, value: Value, rounded: set[int], function: Any) -> Value:
    is_weight = value.node().kind() == "prim::Constant"  # `round_weights` has dealt with those.
    if is_weight or not graphs.is_tensor(value) or value.unique() in rounded:
        return value
    return graph.insertGraph(function.graph, [value])[0]


def _round_output(graph: Graph, value: Value, function: Any) -> Value:
    uses = [(use.user, use.offset) for use in value.uses()]
    with graphs.after(graph, value.node()):
        (result,) = graph.insertGraph(function.graph, [value])
    for user, offset in uses:
        user.replaceInput(offset, result)
    return result
