"""The search behind `validate diagnose` for FP16: the few modules that must stay in FP32."""

import logging
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from triton_parity.core import masked_outputs, output_diff
from triton_parity.core.datasets.batches import NO_LABEL, Batch, rebatch
from triton_parity.core.errors import InputError
from triton_parity.core.precision import FP16
from triton_parity.core.repository.manifest import Manifest
from triton_parity.core.repository.store import Artifact
from triton_parity.core.signature import Arrays
from triton_parity.runtime.runner import Runner
from triton_parity.validate import onnx_graph
from triton_parity.validate.comparison import compare
from triton_parity.validate.kinds import sequences
from triton_parity.validate.measure import metrics
from triton_parity.validate.model_data import DataOptions
from triton_parity.validate.reports.report import Report
from triton_parity.validate.tolerance.noise import MAX_RELATIVE_GAP, MAX_RELATIVE_RMS

if TYPE_CHECKING:
    from triton_parity.runtime.simulation.per_op_errors import OperatorError

log = logging.getLogger(__name__)

# An operator whose relative error is above this has broken. Rounding gives about 0.1%.
BROKEN = 0.02
# Monitoring keeps every operator's result, so it is done on about this many input values.
_MONITORED_VALUES = 200_000
_MAX_ROUNDS = 24


class Trials:
    """Runs one model on its data in simulated FP16, with chosen modules kept in FP32.

    The quick trials use a subset of the data: the samples that FP16 hurts most, and a few more.
    """

    def __init__(self, artifact: Artifact, reference: Runner, batches: list[Batch]) -> None:
        self._artifact = artifact
        self._reference = reference
        self._batches = batches
        answers = [reference.run(batch.inputs) for batch in batches]
        floats = [name for name, values in answers[0].items() if values.dtype.kind == "f"]
        if not all(np.isfinite(answer[name]).all() for answer in answers for name in floats):
            raise InputError(
                f"{artifact} gives NaN or infinity in FP32 already.",
                "Check the data and its weights.",
            )
        self._peaks = {
            name: max(masked_outputs.peak(each[name]) for each in answers) for name in floats
        }
        self._subset = self._choose_subset(answers)
        self._expected = [reference.run(batch.inputs) for batch in self._subset]

    def _choose_subset(self, answers: Sequence[Arrays]) -> list[Batch]:
        simulated, worst = self._simulated(keep=()), metrics.Worst[Batch]()
        for batch, expected in zip(self._batches, answers, strict=True):
            actual = simulated.run(batch.inputs)
            for name, peak in self._peaks.items():
                if actual[name].shape == expected[name].shape:
                    errors = metrics.largest(output_diff.errors(expected[name], actual[name]))
                    worst.offer(errors / (peak or 1), lambda row, batch=batch: batch.take([row]))  # type: ignore[misc]
        first = self._batches[0]
        sample_budget = _MONITORED_VALUES // sum(array[0].size for array in first.inputs.values())
        size = max(1, min(self._reference.signature.batch_limit, sample_budget // 4))
        ordinary = list(rebatch(self._batches[: 64 // len(first) + 1], size))
        return [*rebatch(worst.items, size), *ordinary[: max(4, sample_budget // size)]]

    def _simulated(self, keep: Sequence[str]) -> Runner:
        from triton_parity.runtime.local import open_runner
        from triton_parity.runtime.simulation import simulate

        manifest = Manifest("twin", self._artifact.signature, FP16.name, keep_fp32=tuple(keep))
        module = simulate.build(self._artifact.path, keep)
        variant = replace(self._artifact, manifest=manifest)
        return open_runner(variant, "cpu", instead=module, optimize=False)

    def operator_errors(self, keep: Sequence[str]) -> "list[OperatorError]":
        """Return the error of each operator that ran on the subset, in the order of execution."""
        from triton_parity.runtime.jit import script_io
        from triton_parity.runtime.simulation import per_op_errors

        monitor = per_op_errors.OperatorMonitor(self._artifact.path, keep)
        in_call_order = onnx_graph.in_call_order(self._artifact).inputs
        for batch in self._subset:
            arrays = [
                batch.inputs[spec.name] if spec.batch_axis else batch.inputs[spec.name][0]
                for spec in in_call_order
            ]
            monitor.add([script_io.to_torch(array) for array in arrays])
        return [each for each in monitor.readings if each.values or each.error]

    def looks_sound(self, keep: Sequence[str]) -> bool:
        """Return whether FP16 merely rounds the outputs on the subset, and does not break them."""
        simulated = self._simulated(keep)
        answers = [simulated.run(batch.inputs) for batch in self._subset]
        for name, peak in self._peaks.items():
            difference = output_diff.pooled_difference(
                [each[name] for each in self._expected], [each[name] for each in answers]
            )
            is_sequence = sequences.recognise(name, self._expected)
            gap = peak if is_sequence else MAX_RELATIVE_GAP * peak  # `compare` has the last word.
            if difference.exceeds(gap=gap, relative_rms=MAX_RELATIVE_RMS):
                return False
        return True

    def passes_compare(self, keep: Sequence[str]) -> bool:
        """Run the real `compare` on all the data. A failure's worst samples join the subset."""
        report = compare_unsaved(self._reference, self._simulated(keep), self._batches)
        if not report.passed:
            for each in report.candidates[0].evidence.worst:
                self._subset.append(each.sample)
                self._expected.append(each.expected)
        return report.passed


def open_unsaved(artifact: Artifact) -> Runner:
    """Open a model without its hash, so that `compare` saves no verdict on it."""
    from triton_parity.runtime.local import open_runner

    runner = open_runner(artifact, "cpu", optimize=False)
    runner.identity = replace(runner.identity, sha256=None, timed=False)
    return runner


def compare_unsaved(reference: Runner, candidate: Runner, batches: Sequence[Batch]) -> Report:
    """Run the real `compare` on models from `open_unsaved`."""
    # Whole batches keep their padding, by which `compare` knows texts when it tries other sizes.
    data = [replace(batch, labels=np.full(len(batch), NO_LABEL)) for batch in batches]
    return compare(reference, [candidate], data=data, data_options=DataOptions(preprocessed=True))


def search(trials: Trials, operators: "list[OperatorError]") -> tuple[str, ...] | None:
    """Keep one more module in FP32 each round, until `compare` passes, or else return None.

    `operators` are the errors with nothing kept.
    """
    keep: list[str] = []
    modules = [each.module for each in operators]
    for _ in range(_MAX_ROUNDS):
        if trials.looks_sound(keep):
            smaller = _shrink(trials, keep, modules)
            for chosen in dict.fromkeys([tuple(smaller), tuple(keep)]):
                if trials.passes_compare(chosen):
                    return chosen
            operators = trials.operator_errors(keep)
        suspect = _next_suspect(operators)
        if suspect is None:
            return None
        keep = _outermost([*keep, suspect])
        log.info("Trying with %s in FP32.", ", ".join(keep))
        operators = trials.operator_errors(keep)
        # The model's own forward() is not a module, so it cannot be kept in FP32.
        in_forward = [each for each in operators if not each.module]
        if any(each.peak > FP16.max and each.precision == FP16.name for each in in_forward):
            return None
    return None


def error_growths(operators: "Sequence[OperatorError]") -> list[float]:
    """Return each operator's error as a multiple of the previous operator's."""
    floor = FP16.rounding_error / 2
    growths, before = [], floor
    for each in operators:
        growths.append(each.error / before if math.isfinite(before) else 1)
        before = max(each.error, floor)
    return growths


def _next_suspect(operators: "Sequence[OperatorError]") -> str | None:
    """Return the module of the first FP16 operator that breaks, or else that adds most error."""
    broken = [each for each in operators if each.error > BROKEN]
    by_growth = sorted(zip(error_growths(operators), operators, strict=True), key=lambda p: -p[0])
    for each in (*broken, *(operator for _, operator in by_growth)):
        if each.precision == FP16.name and each.module:
            return each.module
    return None


def _outermost(modules: Sequence[str]) -> list[str]:
    """Drop the modules that lie inside another of them."""
    return [name for name in modules if not any(name.startswith(f"{outer}.") for outer in modules)]


def _shrink(trials: Trials, keep: list[str], modules: Sequence[str]) -> list[str]:
    """Drop what need not be kept after all, and name several layers of one block by the block."""
    for name in keep[::-1]:
        rest = [other for other in keep if other != name]
        if trials.looks_sound(rest):
            keep = rest
    layers = [name for name in keep if not any(each.startswith(f"{name}.") for each in modules)]
    blocks = Counter(name.rpartition(".")[0] for name in layers)
    return _outermost([*keep, *(block for block, count in blocks.items() if block and count > 1)])
