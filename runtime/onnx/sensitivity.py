"""Measuring how far INT8 moves a graph's outputs, with any of its layers switched to FP32."""

from collections.abc import Collection, Iterable, Sequence

import numpy as np

from triton_parity.core import output_diff
from triton_parity.core.signature import Array, Arrays
from triton_parity.runtime.onnx import editing, int8_plan, int8_rounding, library, modules, probe
from triton_parity.runtime.onnx.editing import Model
from triton_parity.runtime.onnx.int8_rounding import Style


class Sensitivity:
    """One simulation with a switch for each module, so that a trial needs no new graph.

    `model` comes from `quantize.prepare`, and is left as it is. `feeds` are the samples to run.
    """

    def __init__(
        self, model: Model, style: Style, calibration: Iterable[Arrays], feeds: Sequence[Arrays]
    ) -> None:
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
        self._feeds = feeds
        self._expected = self._run(())

    def error(self, rounded: Collection[str]) -> float:
        """Return the worst output's relative rms error, with only these modules in INT8."""
        pairs = zip(self._expected, self._run(rounded), strict=True)
        return max(output_diff.pooled_difference(*pair).relative_rms for pair in pairs)

    def _run(self, rounded: Collection[str]) -> list[tuple[Array, ...]]:
        """Return each output's batches."""
        positions = {switch: np.array(name in rounded) for name, switch in self._switches.items()}
        return list(zip(*(self._probe.run({**f, **positions}) for f in self._feeds), strict=True))
