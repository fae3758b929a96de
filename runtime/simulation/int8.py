"""The simulated INT8 models: FP32 kernels, whose operands are rounded to 8-bit steps.

There is one for each form in which INT8 is run. TensorRT's rounds what each layer with weights
reads, symmetrically. A CPU's also rounds what it writes, and the products of two activations.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from triton_parity.core.precision import INT8
from triton_parity.runtime.jit import graphs
from triton_parity.runtime.jit.graphs import Graph, Node, Value
from triton_parity.runtime.jit.script_io import Script
from triton_parity.runtime.simulation import cast_plan
from triton_parity.runtime.simulation.simulate import SimulatedModels
from triton_parity.runtime.simulation.twin import IntegerWeights, Twin, samples_left_out

# Given a module, runs it on one calibration sample for each item that is taken.
RunSamples = Callable[[Script], Iterator[object]]

_OPERANDS = {
    **dict.fromkeys((*cast_plan.CONVOLUTIONS, "linear", "matmul", "mm", "bmm"), (0, 1)),
    **dict.fromkeys(("addmm", "baddbmm"), (1, 2)),
    "scaled_dot_product_attention": (0, 1, 2),
}
# A kernel applies these before it rounds its result.
_FUSED = {"relu", "relu6", "hardtanh", "clamp", "clamp_min", "batch_norm"}
_SOURCE = """
def observe(x: Tensor, ends: Tensor, row: int) -> Tensor:
    if x.is_floating_point() and x.numel() > 0:
        low, high = torch.aminmax(x.nan_to_num(0.0, 0.0, 0.0))
        ends[row] = torch.maximum(ends[row], torch.stack([-low, high]).float())
    return x

def quantise(x: Tensor, step: float, lowest: int, highest: int) -> Tensor:
    if x.is_floating_point():
        x = (x / step).round_().clamp_(lowest, highest).mul_(step)
    return x
"""


@dataclass(frozen=True)
class _Site:
    """An activation that is rounded: a node's operand, or its result if `operand` is None."""

    node: Node
    operand: int | None
    in_tensorrt: bool

    def apply(self, graph: Graph, function: Graph, *constants: object) -> None:
        """Pass the activation through a function, which takes the constants after it."""

        def call(value: Value) -> Value:
            return graph.insertGraph(function, [value, *map(graph.insertConstant, constants)])[0]

        if self.operand is not None:
            with graph.insert_point_guard(self.node):
                self.node.replaceInput(self.operand, call(self.node.inputsAt(self.operand)))
            return
        uses = [(use.user, use.offset) for use in self.node.output().uses()]
        with graphs.after(graph, self.node):
            result = call(self.node.output())
        for user, offset in uses:
            user.replaceInput(offset, result)


def build(path: Path, twin: Twin, run_samples: RunSamples) -> SimulatedModels:
    """Return a file's model in TensorRT's form and in a CPU's, with min-max ranges.

    The second model's ranges leave out the most extreme samples, so that it clips a few.
    """
    observed = cast_plan.load_planned(path, twin.keep, precision=INT8)
    has_state = graphs.has_state(observed.forward.graph)
    modules = cast_plan.copy_planned(observed), cast_plan.copy_planned(observed)
    tensorrt, cpu = (module.forward.graph for module in modules)
    ranked = _observe(observed, run_samples).sort(0, descending=True).values
    held_out = ranked[samples_left_out(len(ranked))]

    quantise = graphs.compiled(_SOURCE).quantise.graph
    for site, peak in zip(_sites(tensorrt), ranked[0].amax(1).tolist(), strict=True):
        if site.in_tensorrt and peak:
            site.apply(tensorrt, quantise, peak / 127, -128, 127)
    for site, (below, above) in zip(_sites(cpu), held_out.tolist(), strict=True):
        if step := (below + above) / 255:
            zero = round(below / step)
            site.apply(cpu, quantise, step, -zero, 255 - zero)
    _round_weights([tensorrt, cpu], twin.weights)
    return SimulatedModels(modules, last_has_fp16_sums=False, has_state=has_state)


def _observe(module: Script, run_samples: RunSamples) -> Tensor:
    """Return how far each site reaches below and above zero, as [samples, sites, 2]."""
    graph = module.forward.graph
    sites = _sites(graph)
    ends = torch.zeros(len(sites), 2)
    for row, site in enumerate(sites):
        site.apply(graph, graphs.compiled(_SOURCE).observe.graph, ends, row)
    samples = []
    for _ in run_samples(module):
        samples.append(ends.clone())
        ends.zero_()
    return torch.stack(samples)


def _layers(graph: Graph) -> list[Node]:
    planned = (node for node in graphs.walk(graph) if cast_plan.precision_of(node) == INT8)
    return [node for node in planned if graphs.operator(node) in _OPERANDS]


def _weights(node: Node) -> dict[int, Tensor]:
    known = {at: graphs.constant(node.inputsAt(at)) for at in _OPERANDS[graphs.operator(node)]}
    return {at: each for at, each in known.items() if isinstance(each, Tensor)}


def _sites(graph: Graph) -> list[_Site]:
    sites: list[_Site] = []
    for node in _layers(graph):
        weights = _weights(node)
        operands = (at for at in _OPERANDS[graphs.operator(node)] if at not in weights)
        sites += (_Site(node, at, in_tensorrt=bool(weights)) for at in operands)
        users = {graphs.operator(use.user).rstrip("_") for use in node.output().uses()}
        if not users <= _FUSED:
            sites.append(_Site(node, None, in_tensorrt=False))
    return sites


def _round_weights(sharing: Sequence[Graph], form: IntegerWeights) -> None:
    """Give the same layers of several graphs one rounded copy of each weight."""
    for nodes in zip(*map(_layers, sharing), strict=True):
        for at, weight in _weights(nodes[0]).items():
            if not weight.is_floating_point() or not weight.numel():
                continue
            peaks = weight.abs().max()
            if form.per_channel and weight.dim() > 1:
                channels = _channel_axis(nodes[0], at) % weight.dim()
                others = [axis for axis in range(weight.dim()) if axis != channels]
                peaks = weight.abs().amax(others, keepdim=True)
            steps = torch.where(peaks > 0, peaks / form.largest, 1)
            rounded = (weight / steps).round_().mul_(steps)
            for graph, node in zip(sharing, nodes, strict=True):
                with graph.insert_point_guard(node):
                    graphs.replace_input(node, at, graph.insertConstant(rounded))


def _channel_axis(node: Node, operand: int) -> int:
    """Return the axis of a weight along which a layer's results lie."""
    name = graphs.operator(node)
    if name in cast_plan.CONVOLUTIONS:
        flag = graphs.named_inputs(node).get("transposed")
        return 1 if "transpose" in name or (flag is not None and graphs.constant(flag)) else 0
    return -2 if name == "linear" or operand == _OPERANDS[name][0] else -1
