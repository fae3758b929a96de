"""Measuring and calibrating once more, on each size or padding that the data lack."""

import math
from dataclasses import replace

from triton_parity.core.errors import ModelError, RequestTooLargeError
from triton_parity.runtime.runner import Runner
from triton_parity.validate.checks.policy import Policy
from triton_parity.validate.checks.verdict import EdgeRun, Measured
from triton_parity.validate.measure import data_pass, edge_inputs
from triton_parity.validate.measure.edge_inputs import Edge
from triton_parity.validate.measure.match_tensors import MatchedRunner
from triton_parity.validate.tolerance.calibration import calibrate
from triton_parity.validate.tolerance.estimate import FEW_SAMPLES
from triton_parity.validate.tolerance.limits import Tolerances
from triton_parity.validate.tolerance.simulator import Simulator


def try_edges(
    reference: Runner,
    candidate: MatchedRunner,
    on_data: Measured,
    simulator: Simulator,
    policy: Policy,
) -> tuple[EdgeRun, ...]:
    if on_data.candidate.error or not candidate.runnable:
        return ()
    edges = edge_inputs.edges(reference, on_data.reference.first_batches)
    return tuple(_try(edge, reference, candidate, on_data, simulator, policy) for edge in edges)


def _try(
    edge: Edge,
    reference: Runner,
    candidate: MatchedRunner,
    on_data: Measured,
    simulator: Simulator,
    policy: Policy,
) -> EdgeRun:
    if edge.batch is None:
        return EdgeRun(edge.title, skipped=edge.skipped)
    specs = {spec.name: spec for spec in candidate.signature.inputs}
    for name, array in edge.batch.inputs.items():
        spec = specs[candidate.input_names[name]]
        if not spec.admits(array.shape[1:]):
            return EdgeRun(edge.title, skipped=f"the candidate takes only {spec}")
    try:
        reference_run, (run,) = data_pass.measure(
            reference,
            [candidate],
            edge.dataset,
            recognise=lambda _batches, _answers: on_data.reference.layout,
            progress=data_pass.silent,
            on_first_batches=lambda _batches: None,
        )
    except (ModelError, RequestTooLargeError) as error:
        return EdgeRun(edge.title, skipped=error.message.rstrip("."))
    if run.stats.reference_has_nan:
        return EdgeRun(edge.title, skipped="the reference returns NaN")
    tolerances = calibrate(reference, simulator, reference_run, run, policy)
    measured = Measured(reference_run, run, tolerances)
    if len(edge.batch) < FEW_SAMPLES:
        measured = replace(measured, tolerances=_with_floor(measured, on_data.tolerances))
    return EdgeRun(edge.title, measured)


def _with_floor(edge: Measured, on_data: Tolerances) -> Tolerances:
    """The noise of a few samples can be small by chance, so that of the data is its floor."""
    values = dict(edge.tolerances.values)
    for name in values.keys() & on_data.values.keys():
        noise = on_data.values[name].noise
        # In a mean over few values, one value with the data's largest error weighs heavily.
        count = sum(answer[name].size for answer in edge.reference.first_answers)
        typical = max(noise.typical, noise.worst / math.sqrt(max(count, 1)))
        floor = replace(noise, typical=typical, per_class=max(noise.per_class, typical))
        groups = {
            number: replace(each.at_least(floor), most_typical=math.inf)
            for number, each in values[name].groups.items()
        }
        values[name] = replace(values[name], groups=groups)
    return replace(edge.tolerances, values=values)
