"""Trials: the reference's answers to the kept samples, once more with rounding."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from triton_parity.core import output_diff
from triton_parity.core.datasets.batches import Batch
from triton_parity.core.errors import ParityError
from triton_parity.core.precision import BF16, FP16, INT8, Precision
from triton_parity.core.signature import Array, Arrays
from triton_parity.runtime.runner import Runner, SimulatedErrors, rows, run_all
from triton_parity.runtime.simulation.twin import Twin
from triton_parity.validate.measure.data_pass import CandidateRun, ReferenceRun
from triton_parity.validate.reports.report import SampleResult
from triton_parity.validate.tolerance.noise import NoSimulationError
from triton_parity.validate.tolerance.simulator import Simulator

# An FP16 model rounds at every layer, and not only at its input.
INPUT_ROUNDING_WEIGHT = 3.0
_FP16_BITS = 11
_UNKNOWN_CLASS = -2


@dataclass(frozen=True)
class Draw:
    """One sample in one trial."""

    result: SampleResult
    fp32: Arrays  # The answer without rounding.
    errors: Arrays
    answers: Arrays  # The outputs that the errors do not determine, if they are known.

    def answer(self, output: str) -> Array:
        """Return the output with rounding. A changed value that was not stored is made up."""
        if output in self.answers:
            return self.answers[output]
        values, errors = self.fp32[output], self.errors[output]
        if values.dtype.kind == "f":
            with np.errstate(invalid="ignore"):
                return np.asarray(values + errors)
        if values.dtype.hasobject:
            return np.where(errors != 0, b"", values)
        return np.where(errors != 0, _UNKNOWN_CLASS, values.astype(int))

    def result_of(self, _row: int) -> SampleResult:
        return self.result


@dataclass(frozen=True)
class Trial:
    """One way of rounding, tried on the data's first samples and on the candidate's worst."""

    first: list[Draw]
    worst: list[Draw]
    weight: float = 1  # What its errors are multiplied by.
    has_fp16_sums: bool = False


@dataclass(frozen=True)
class Trials:
    trials: list[Trial]
    # Why nothing could be simulated. Any trial then has only the inputs rounded.
    no_simulation: str | None = None
    precision: Precision = FP16  # The one that the trials round to.


def run_trials(
    reference: Runner, simulator: Simulator, reference_run: ReferenceRun, candidate: CandidateRun
) -> Trials:
    def simulated(twin: Twin) -> Trials:
        on_first = simulator.on_first_batches(twin, reference_run.first_batches)
        trials = _split(candidate, on_first, lambda each: simulator.run(twin, [each.sample])[0])
        return Trials(trials, precision=twin.precision)

    twin = simulator.twin_for(candidate.identity)
    try:
        found = simulated(twin)
        # A calibration that met one of the data's rare, large samples has coarser steps.
        if twin.precision is INT8 and (wider := simulator.wider_twin_for(candidate.identity)):
            found = replace(found, trials=found.trials + simulated(wider).trials[:1])
        return found
    except NoSimulationError as error:
        reason = error.reason
    if twin.precision is INT8:  # Its errors do not follow from those of a float's rounding.
        return Trials([], reason)
    if twin.precision is BF16:  # Its errors are FP16's, scaled. A golden file holds only those.
        with suppress(NoSimulationError):
            return simulated(replace(twin, precision=FP16))

    has_wide_floats = any(spec.dtype in ("FP32", "FP64") for spec in reference.signature.inputs)
    if has_wide_floats and not reference.identity.fixed_data:
        with suppress(ParityError):
            answered = zip(reference_run.first_batches, reference_run.first_answers, strict=True)
            on_first = [_with_rounded_inputs(reference, *each) for each in answered]
            (trial,) = _split(
                candidate,
                on_first,
                lambda each: _with_rounded_inputs(reference, each.sample, each.expected),
            )
            return Trials([replace(trial, weight=INPUT_ROUNDING_WEIGHT)], reason)
    return Trials([], reason)


def _split(
    candidate: CandidateRun,
    on_first: Sequence[SimulatedErrors],
    simulate: Callable[[SampleResult], SimulatedErrors],
) -> list[Trial]:
    """Make a Trial of each simulation. A worst sample that is among the first is not run again."""
    places = [
        (each, row)
        for each in on_first
        for row in range(len(next(iter(each.fp32_outputs.values()))))
    ]
    first = [
        _draws(result, *place)
        for result, place in zip(candidate.first_samples, places, strict=False)
    ]
    known = {id(draws[0].result): draws for draws in first}
    worst = [
        known.get(id(each)) or _draws(each, simulate(each), 0) for each in candidate.worst_samples
    ]
    count = len(on_first[0].errors)
    return [
        Trial(
            [draws[index] for draws in first],
            [draws[index] for draws in worst],
            has_fp16_sums=on_first[0].last_has_fp16_sums and index == count - 1,
        )
        for index in range(count)
    ]


def _draws(result: SampleResult, simulated: SimulatedErrors, row: int) -> list[Draw]:
    one = slice(row, row + 1)
    fp32 = rows(simulated.fp32_outputs, one)
    answers = simulated.answers or [{}] * len(simulated.errors)
    return [
        Draw(result, fp32, rows(errors, one), rows(answer, one))
        for errors, answer in zip(simulated.errors, answers, strict=True)
    ]


def _with_rounded_inputs(reference: Runner, batch: Batch, expected: Arrays) -> SimulatedErrors:
    answer = run_all(reference, {name: _rounded(array) for name, array in batch.inputs.items()})
    errors, answers = {}, {}
    for name, values in expected.items():
        has_same_shape = answer[name].shape == values.shape
        if has_same_shape:
            errors[name] = output_diff.errors(values, answer[name])
        else:
            errors[name] = np.full(values.shape, np.inf, np.float32)
        if not has_same_shape or values.dtype.kind != "f":
            answers[name] = answer[name]
    return SimulatedErrors(dict(expected), [errors], [answers])


def _rounded(array: Array) -> Array:
    """Round to FP16's number of bits, without its limits on range."""
    if array.dtype.kind != "f":
        return array
    mantissas, exponents = np.frexp(array)
    with np.errstate(over="ignore"):
        rounded = np.ldexp(np.round(np.ldexp(mantissas, _FP16_BITS)), exponents - _FP16_BITS)
    return np.where(np.isfinite(rounded), rounded, array).astype(array.dtype)
