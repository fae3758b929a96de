"""Measuring and calibrating once more, on each size or padding that the data lack."""

from triton_parity.core.errors import ModelError, RequestTooLargeError
from triton_parity.runtime.runner import Runner
from triton_parity.validate.checks.policy import Policy
from triton_parity.validate.checks.verdict import EdgeRun, Measured
from triton_parity.validate.measure import data_pass, edge_inputs
from triton_parity.validate.measure.data_pass import CandidateRun, ReferenceRun
from triton_parity.validate.measure.edge_inputs import Edge
from triton_parity.validate.measure.match_tensors import MatchedRunner
from triton_parity.validate.tolerance.calibration import calibrate
from triton_parity.validate.tolerance.simulator import Simulator


def try_edges(
    reference: Runner,
    candidate: MatchedRunner,
    runs: tuple[ReferenceRun, CandidateRun],
    simulator: Simulator,
    policy: Policy,
) -> tuple[EdgeRun, ...]:
    reference_run, candidate_run = runs
    if candidate_run.error or not candidate.runnable:
        return ()
    edges = edge_inputs.edges(reference, reference_run.first_batches)
    return tuple(
        _try(edge, reference, candidate, reference_run, simulator, policy) for edge in edges
    )


def _try(
    edge: Edge,
    reference: Runner,
    candidate: MatchedRunner,
    on_data: ReferenceRun,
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
            recognise=lambda _batches, _answers: on_data.layout,
            progress=data_pass.silent,
            on_first_batches=lambda _batches: None,
        )
    except (ModelError, RequestTooLargeError) as error:
        return EdgeRun(edge.title, skipped=error.message.rstrip("."))
    if run.stats.reference_has_nan:
        return EdgeRun(edge.title, skipped="the reference returns NaN")
    tolerances = calibrate(reference, simulator, reference_run, run, policy)
    return EdgeRun(edge.title, Measured(reference_run, run, tolerances))
