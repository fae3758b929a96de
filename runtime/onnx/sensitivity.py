"""Measuring how far INT8 moves a graph's outputs, with any of its layers switched to FP32."""

from collections.abc import Collection, Iterable, Sequence

import numpy as np

from triton_parity.core import output_diff
from triton_parity.core.signature import Array, Arrays
from triton_parity.runtime.onnx import editing, int8_plan, int8_rounding, library, modules, probe
from triton_parity.runtime.onnx.editing import Model
from triton_parity.runtime.onnx.int8_rounding import Style

Batches = tuple[Array, ...]  # One output, on each batch.


class Sensitivity:
    """One simulation with a switch for each module, so that a trial needs no new graph.

    `model` comes from `quantize.prepare`, and is left as it is.
    """

    def __init__(self, model: Model, style: Style, calibration: Iterable[Arrays]) -> None:
        ir, model = library.load("onnx_ir"), model.clone()
        ranges = int8_rounding.measure(model, style, calibration)
        layers = int8_plan.layers(model, with_products=style.rounds_all)
        # The modules that have layers, by the names that `--keep-fp32` takes, in order.
        self.names = list(dict.fromkeys(map(modules.name_of, layers)))
        switches = {
            name: ir.val(f"int8_switch_{number}", ir.DataType.BOOL, [])
            for number, name in enumerate(self.names)
        }
        model.graph.inputs.extend(switches.values())
        int8_rounding.insert(layers, style, ranges, [switches[modules.name_of(x)] for x in layers])
        editing.fix_names(model)
        self._switches = {name: value.name for name, value in switches.items()}
        self._probe = probe.Probe(
            model, list(model.graph.outputs), lambda value: [ir.node("Identity", [value])]
        )
        self._sets: list[tuple[Sequence[Arrays], list[Batches]]] = []
        self._alone = dict.fromkeys(self.names, 0.0)

    def add(self, feeds: Sequence[Arrays]) -> None:
        """Add a set of samples. An error is that of the set on which it is largest."""
        expected = self._run(feeds, ())
        self._sets.append((feeds, expected))
        for name, before in self._alone.items():
            self._alone[name] = max(before, self._error(feeds, expected, [name]))

    def alone(self, name: str) -> float:
        """Return `error([name])`, which is known already."""
        return self._alone[name]

    def error(self, rounded: Collection[str]) -> float:
        """Return the worst output's relative rms error, with only these modules in INT8."""
        return max(self._error(feeds, expected, rounded) for feeds, expected in self._sets)

    def _error(
        self, feeds: Sequence[Arrays], expected: list[Batches], rounded: Collection[str]
    ) -> float:
        pairs = zip(expected, self._run(feeds, rounded), strict=True)
        return max(output_diff.pooled_difference(*pair).relative_rms for pair in pairs)

    def _run(self, feeds: Sequence[Arrays], rounded: Collection[str]) -> list[Batches]:
        positions = {switch: np.array(name in rounded) for name, switch in self._switches.items()}
        return list(zip(*(self._probe.run({**each, **positions}) for each in feeds), strict=True))
