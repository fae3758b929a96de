"""Adding the error of FP16 sums: a kernel may round its running sum after every 16 terms.

Doing so would take one product for each 16 terms. Instead, each result gets a normally distributed
error of the size that those roundings add up to.
"""

import math

import torch

from triton_parity.core.precision import FP16
from triton_parity.runtime.jit import graphs
from triton_parity.runtime.jit.graphs import Graph, Node, Value
from triton_parity.runtime.simulation import cast_plan, recurrence

_Operand = tuple[Value, list[int]]  # A tensor, and its axes that a product sums over.

# A sum of K terms multiplies a layer's error by about sqrt(1 + K / 96), which is 2 near 256 terms.
# BatchNorm adds errors of its own, so the sums before it must be longer to matter as much.
_LONG_SUM = 256
_LONG_SUM_BEFORE_BATCH_NORM = 768
# For each product, the operands that hold its terms, and the axis of each that is summed.
_SUMMED_AXES = {
    "linear": {1: -1},
    "matmul": {0: -1, 1: -2},
    "mm": {0: -1, 1: -2},
    "bmm": {0: -1, 1: -2},
    "addmm": {1: -1, 2: -2},
    "baddbmm": {1: -1, 2: -2},
    "scaled_dot_product_attention": {2: -2},  # The sum over the values. That of a score is short.
}

# A running sum that goes straight from 0 to y has a third of y's square as its mean square. One
# that goes by a random walk also has a sixth of a typical result's square. Trained layers lie
# between the two, so half of that is added. Rounding changes a value by 2.1e-4 of itself (rms).
# The bits of y that FP16 drops serve as the random number, so an exact result gets no error.
_ERROR = """
def add_error(y: Tensor, operand: Tensor, axes: List[int]) -> Tensor:
    terms = 1
    for axis in axes:
        terms *= operand.size(axis)
    roundings = (terms - 1) // 16  # Without the last, which every result gets.
    if roundings < 1 or not y.is_floating_point():
        return y
    square = y.square().nan_to_num_(0.0, 0.0)
    size = torch.add(square, square.mean(-1, keepdim=True), alpha=0.25).sqrt_()
    in_last_places = torch.frexp(y)[0].mul_(2048)
    uniform = in_last_places.sub_(in_last_places.round()).mul_(1.9999).nan_to_num_(0.0)
    return y.addcmul_(uniform.erfinv_(), size, value=2.1e-4 * (2 * roundings / 3) ** 0.5)
"""


def has_long_sums(graph: Graph) -> bool:
    """Return whether an FP16 product has a long sum, or one whose length depends on the input.

    BatchNorm must not have been folded yet.
    """
    return any(map(_has_long_sum, graphs.walk(graph)))


def _has_long_sum(node: Node) -> bool:
    operands = _operands(node)
    if not operands:
        return any(length >= _LONG_SUM for length in recurrence.sum_lengths(node))
    length = _constant_length(operands)
    users = {graphs.operator(use.user) for use in node.output().uses()}
    long = _LONG_SUM_BEFORE_BATCH_NORM if users == {"batch_norm"} else _LONG_SUM
    return length is None or length >= long


def add_error(graph: Graph, node: Node) -> None:
    """If a node is an FP16 matrix product or convolution, add the error to its result, in place."""
    operands = _operands(node)
    if not operands:
        return
    value, axes = operands[0]
    with graphs.after(graph, node):
        arguments = [node.output(), value, graph.insertConstant(axes)]
        graph.insertGraph(graphs.compiled(_ERROR).add_error.graph, arguments)


def _operands(node: Node) -> list[_Operand]:
    if cast_plan.precision_of(node) != FP16:
        return []
    if graphs.operator(node) == "einsum":
        return _einsum_operands(node)
    if graphs.operator(node) in cast_plan.CONVOLUTIONS:
        return _convolution_operands(node)
    axes = _SUMMED_AXES.get(graphs.operator(node), {})
    return [(node.inputsAt(index), [axis]) for index, axis in axes.items()]


def _convolution_operands(node: Node) -> list[_Operand]:
    named = graphs.named_inputs(node)
    weight = graphs.constant(named["weight"])
    if weight is None:
        return []
    is_transposed = "transposed" in named and graphs.constant(named["transposed"])
    if not is_transposed and "transpose" not in graphs.operator(node):
        return [(named["weight"], list(range(1, weight.dim())))]
    # Each result sums over the input channels, and over few of the kernel's positions.
    return [(named["weight"], [0])] if graphs.constant(named["groups"]) == 1 else []


def _einsum_operands(node: Node) -> list[_Operand]:
    equation, tensors = graphs.constant(node.inputsAt(0)), node.inputsAt(1).node()
    if equation is None or tensors.kind() != "prim::ListConstruct" or tensors.inputsSize() != 2:
        return []
    given, _, kept = equation.replace(" ", "").partition("->")
    left, right = given.split(",")
    summed = set(left) & set(right) - set(kept) - {"."}
    if not summed:
        return []
    return [
        (value, [_axis_of(letter, letters) for letter in sorted(summed)])
        for value, letters in zip(tensors.inputs(), (left, right), strict=True)
    ]


def _axis_of(letter: str, letters: str) -> int:
    index = letters.index(letter)
    return index - len(letters) if "..." in letters[:index] else index


def _constant_length(operands: list[_Operand]) -> int | None:
    for value, axes in operands:
        if isinstance(known := graphs.constant(value), torch.Tensor):
            return known.numel() if known.dim() == 1 else math.prod(known.size(a) for a in axes)
    return None
