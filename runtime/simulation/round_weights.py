"""Rounding the weights that FP16 or BF16 operators read, in place wherever that is safe."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from triton_parity.core.precision import FP16, FP32, Precision
from triton_parity.runtime.jit import graphs, script_io
from triton_parity.runtime.jit.graphs import Graph, Node, Value
from triton_parity.runtime.simulation import cast_plan

_VALUES_AT_A_TIME = 1 << 20


def round_in(sharing: Sequence[Graph], precision: Precision = FP16) -> None:
    """Round the constants of the operators that are not FP32, in all graphs that share them.

    A weight that something else reads too, as when it is tied to one in FP32, gets a rounded copy.
    """
    must_stay = {address for graph in sharing for address in _read_unrounded(graph)}
    has_state = any(map(graphs.has_state, sharing))  # An attribute may share a constant's memory.
    done: set[int] = set()
    dtype = script_io.torch_type(precision)

    def rounded(weight: Tensor) -> Tensor:
        if not _needs_rounding(weight):
            return weight
        if has_state or weight.layout != torch.strided or _address(weight) in must_stay:
            return weight.to(dtype).to(weight.dtype)
        if _address(weight) not in done:
            done.add(_address(weight))
            _round_storage(weight, dtype)
        return weight

    for graph in sharing:
        for node in graphs.walk(graph):
            for index, value in enumerate(list(node.inputs())):
                if weights := _is_read_rounded(node, index) and _weights(value):
                    _replace(graph, node, index, weights, list(map(rounded, weights)))


def _is_read_rounded(node: Node, index: int) -> bool:
    rounds = graphs.computes(node) and cast_plan.precision_of(node) not in (None, FP32)
    return rounds and (index > 0 or not graphs.writes_first_input(node))


def _needs_rounding(weight: Tensor) -> bool:
    # A traced Python number has no dimensions, and FP16 kernels do not round it.
    return weight.is_floating_point() and weight.dim() > 0


def _weights(value: Value) -> list[Tensor]:
    """Return the tensors of a constant that is a tensor or a list of them."""
    is_list = str(value.type()) == "List[Tensor]"
    return list(_tensors_in(graphs.constant(value))) if is_list or graphs.is_tensor(value) else []


def _tensors_in(constant: object) -> Iterator[Tensor]:
    if isinstance(constant, Tensor):
        yield constant
    elif isinstance(constant, list | tuple | dict):
        for item in constant.values() if isinstance(constant, dict) else constant:
            yield from _tensors_in(item)


def _read_unrounded(graph: Graph) -> Iterator[int]:
    """Yield the address of each constant tensor that is needed as it is."""
    for node in graphs.walk(graph):
        if node.kind() != "prim::Constant" or not node.hasUses():
            continue
        value = node.output()
        tensors = [each for each in _tensors_in(value.toIValue()) if each.layout == torch.strided]
        if not tensors:
            continue
        only_rounded = all(_is_read_rounded(use.user, use.offset) for use in value.uses())
        if not (only_rounded and _weights(value) and all(map(_needs_rounding, tensors))):
            yield from map(_address, tensors)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _round_storage(weight: Tensor, dtype: torch.dtype) -> None:
    """Round all the memory that a weight is a view of."""
    whole = torch.empty(0, dtype=weight.dtype).set_(weight.untyped_storage())
    for part in whole.split(_VALUES_AT_A_TIME):
        part.copy_(part.to(dtype))


def _replace(graph: Graph, node: Node, index: int, old: list[Tensor], new: list[Tensor]) -> None:
    if all(before is after for before, after in zip(old, new, strict=True)):
        return
    with graph.insert_point_guard(node):
        items = [graph.insertConstant(weight) for weight in new]
        if graphs.is_tensor(node.inputsAt(index)):
            (value,) = items
        else:
            value = graphs.insert(graph, "prim::ListConstruct", items, graphs.TENSOR_LIST)
    node.replaceInput(index, value)
