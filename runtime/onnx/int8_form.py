"""How an ONNX file computes in INT8, whichever tool wrote it."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from triton_parity.runtime.onnx import graph
from triton_parity.runtime.onnx.dequantise import Constants, remove_quantisers
from triton_parity.runtime.onnx.int8_plan import LAYERS
from triton_parity.runtime.simulation.twin import IntegerWeights

# For an operator that reads integer weights: their position, and that of their scale or zero point.
_INTEGER_LAYERS = {
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", "QGemm"), (3, 4)),
    **dict.fromkeys(("ConvInteger", "MatMulInteger", "MatMulIntegerToFloat"), (1, 3)),
    "DynamicQuantizeMatMul": (1, 2),
}
_SEVEN_BITS = 63


@dataclass(frozen=True)
class Int8Form:
    weights: IntegerWeights
    has_ranges: bool  # Whether some activations have ranges from a calibration.
    is_dynamic: bool  # Whether some get their ranges from each batch, as it runs.
    masks: tuple[str, ...]  # The titles of the ranges that reach down to a mask's value.


@dataclass(frozen=True)
class _Weight:
    per_channel: bool | None  # None for a layer with one channel, whose scale is both.
    has_seven_bits: bool


def read(path: Path) -> Int8Form:
    """Describe a file, or raise InputError. Its weights count as most of its layers have them."""
    model = graph.load(path, with_data=True)
    constants = Constants(model.graph)
    weights = list(_weights(model.graph, constants))
    votes = [each.per_channel for each in weights if each.per_channel is not None]
    per_channel = 2 * sum(votes) >= len(votes)
    has_seven_bits = 2 * sum(each.has_seven_bits for each in weights) > len(weights)
    return Int8Form(
        IntegerWeights(per_channel, _SEVEN_BITS) if has_seven_bits else IntegerWeights(per_channel),
        has_ranges=any(
            node.op_type == "QuantizeLinear"
            and constants.get(node.input[0]) is None
            and constants.get(node.input[1]) is not None
            for node in model.graph.node
        ),
        is_dynamic=any(node.op_type.startswith("DynamicQuantize") for node in graph.nodes(model)),
        # This comes last, since it rewrites the graph.
        masks=tuple(each.title for each in remove_quantisers(model) if each.holds_mask),
    )


def _weights(body: Any, constants: Constants) -> Iterator[_Weight]:
    for node in body.node:
        if node.op_type in _INTEGER_LAYERS:
            given = [*node.input, "", ""]
            stored, scaling = (given[at] for at in _INTEGER_LAYERS[node.op_type])
        elif node.op_type in LAYERS and (source := _dequantiser(node.input[1], constants)):
            stored, scaling = source.input[:2]
        else:
            continue
        integers, scales = constants.get(stored), constants.get(scaling)
        if integers is None:  # Some tools store floats, and leave it to the runtime to round them.
            rounding = constants.producers.get(stored)
            if not (rounding and rounding.input) or constants.get(rounding.input[0]) is None:
                continue
        span = 255 if integers is None else int(integers.max()) - int(integers.min())
        has_many_scales = scales is not None and scales.size > 1
        # Its channels lie along its first or its last axis. A 1 x 1 kernel's last are no channels.
        shape = () if integers is None else integers.shape
        has_one_channel = 1 in (shape if len(shape) == 2 else shape[:1])
        yield _Weight(
            per_channel=has_many_scales or (None if has_one_channel else False),
            has_seven_bits=span <= 2 * (_SEVEN_BITS + 1),
        )


def _dequantiser(name: str, constants: Constants) -> Any:
    node = constants.producers.get(name)
    while node and node.op_type in ("Transpose", "Identity", "Cast", "Reshape"):
        node = constants.producers.get(node.input[0])
    return node if node and node.op_type == "DequantizeLinear" else None
