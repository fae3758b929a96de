"""Doing to an export what freezing does to TorchScript, in FP32 and before any cast.

What is computed from weights alone becomes a weight, BatchNorm joins its convolution, and masks
are brought into the range of the precision.
"""

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn.utils.fusion import fuse_conv_bn_weights

from triton_parity.convert.exporting import marks
from triton_parity.convert.exporting.plan import operator_name
from triton_parity.core.precision import Precision
from triton_parity.runtime.simulation import cast_rules

_BATCH_NORM = "_native_batch_norm_legit_no_training"
_FOLDING_CONVOLUTIONS = ("conv1d", "conv2d", "conv3d")


def fold(module: fx.GraphModule, precision: Precision) -> fx.GraphModule:
    """Return the folded form of a module without in-place operators. This edits its graph."""
    constants = _Constants(module)
    with torch.no_grad():
        constants.propagate()
        _fold_batch_norms(module.graph, constants)
        _clamp_masks(module.graph, constants, precision)
    return constants.to_module()


class _Constants:
    """The nodes of a graph whose values are known before it runs."""

    def __init__(self, module: fx.GraphModule) -> None:
        self._graph = module.graph
        names = {str(node.target) for node in module.graph.find_nodes(op="get_attr")}
        self._attributes = {name: operator.attrgetter(name)(module) for name in names}
        self.values: dict[Any, Any] = {}
        for node in module.graph.find_nodes(op="get_attr"):
            value = self._attributes[node.target]
            if isinstance(value, Tensor) and not any(user.is_impure() for user in _callers(node)):
                self.values[node] = value.detach()

    def add(self, value: Tensor, before: fx.Node) -> fx.Node:
        name = f"{before.name}_{len(self._attributes)}"
        self._attributes[name] = value.detach()
        with self._graph.inserting_before(before):
            node = self._graph.create_node("get_attr", name)
        self.values[node] = self._attributes[name]
        return node

    def propagate(self) -> None:
        for node in list(self._graph.nodes):
            sources = node.all_input_nodes
            if not sources or not all(each in self.values for each in sources):
                continue
            if node.op != "call_function" or node.is_impure():
                continue
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), self.values.__getitem__)
            self.values[node] = value = node.target(*args, **kwargs)
            if isinstance(value, Tensor):
                node.replace_all_uses_with(self.add(value, before=node))

    def to_module(self) -> fx.GraphModule:
        """Return a module that holds only the weights that the graph still reads."""
        for node in reversed(self._graph.nodes):
            if not node.users and (node in self.values or node.op == "get_attr"):
                self._graph.erase_node(node)
        return fx.GraphModule(self._attributes, self._graph)


def _callers(node: fx.Node) -> list[fx.Node]:
    """Return the operators that take a node first, as one that writes into it does."""
    users = (user for user in node.users if user.op == "call_function")
    return [user for user in users if user.args[:1] == (node,)]


def _fold_batch_norms(graph: fx.Graph, constants: _Constants) -> None:
    """Fold them all if each has its input's precision, as `cast_plan.fold_batch_norm` does."""
    norms = [node for node in graph.nodes if operator_name(node) == _BATCH_NORM]
    if any(marks.precision_of(n.args[0]) not in (None, marks.precision_of(n)) for n in norms):
        return
    for norm in norms:
        convolution, *statistics, _momentum, epsilon = norm.args
        if operator_name(convolution) not in _FOLDING_CONVOLUTIONS or len(convolution.users) > 1:
            continue
        source, *weights = (*convolution.args, None)[:3]
        if any(each is not None and each not in constants.values for each in weights + statistics):
            continue
        weight, bias, scale, shift, mean, variance = map(constants.values.get, weights + statistics)
        assert weight is not None and mean is not None and variance is not None
        fused = fuse_conv_bn_weights(weight, bias, mean, variance, epsilon, scale, shift)
        added = [constants.add(each, before=convolution) for each in fused]
        convolution.args = (source, *added, *convolution.args[3:])
        for result in list(norm.users):
            result.replace_all_uses_with(convolution)
            graph.erase_node(result)
        graph.erase_node(norm)


def _clamp_masks(graph: fx.Graph, constants: _Constants, precision: Precision) -> None:
    for node in list(graph.nodes):
        name = operator_name(node)
        if not name or name in cast_rules.MATH_WITHOUT_MASK or node in constants.values:
            continue
        for key, argument in (*enumerate(node.args), *node.kwargs.items()):
            known = constants.values.get(argument) if isinstance(argument, fx.Node) else argument
            clamped = cast_rules.clamped_mask(known, precision)
            if clamped is None or not cast_rules.mask_reaches(node, precision, _describe):
                continue
            update = node.update_arg if isinstance(key, int) else node.update_kwarg
            update(key, constants.add(clamped, node) if isinstance(clamped, Tensor) else clamped)


def _describe(node: fx.Node) -> tuple[str, Precision | None, Iterable[fx.Node]]:
    return operator_name(node), marks.precision_of(node), node.users
