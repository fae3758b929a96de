"""`validate record`, and `compare --save-worst`: writing a model's answers to a golden file."""

from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from itertools import chain, islice

from triton_parity.core import files, output_diff
from triton_parity.core.datasets import batches
from triton_parity.core.datasets.batches import Batch, Dataset, DataSpec
from triton_parity.core.datasets.processor_traits import Traits
from triton_parity.core.datasets.readers import Data, require_data
from triton_parity.core.errors import ModelError, RequestTooLargeError, UnavailableError
from triton_parity.core.signature import Array, Arrays
from triton_parity.runtime.runner import Identity, Runner, rows
from triton_parity.runtime.simulation.twin import Twin
from triton_parity.validate import golden, model_data, runners
from triton_parity.validate.checks.verdict import Observations
from triton_parity.validate.measure import data_pass, edge_inputs, metrics, send_batches, statements
from triton_parity.validate.measure.data_pass import Progress
from triton_parity.validate.model_data import DataOptions
from triton_parity.validate.runners import Location, Model
from triton_parity.validate.tolerance.noise import MAX_RELATIVE_RMS, NoSimulationError
from triton_parity.validate.tolerance.simulator import Simulator

# Ordinary samples are saved beside the worst, for the tolerances and the batching checks.
_ORDINARY_SAMPLES = 4 * metrics.WORST
_MOST_SHAPES = 16


def record(
    model: Model = "pt",
    *,
    output: files.StrPath,
    data: Data | None = None,
    data_options: DataOptions | None = None,
    location: Location | None = None,
    progress: Progress = data_pass.silent,
) -> int:
    """Write a golden file, which can then stand in for both the model and the data in `compare`.

    It holds the inputs, the model's answers, and the errors of simulated FP16 on them.

    Args:
        model: `NAME[:VERSION][@local|@URL]`, another golden file, or a Runner.
        output: The file to write. A failure leaves an earlier file as it was.
        data: A path, or an iterable of samples or batches. By default, random inputs.
        data_options: How to read the data.
        location: The repository, and where a named model runs.
        progress: Called with the number of samples done, and their total if that is known.

    Returns:
        The number of samples written.
    """
    output = files.as_path(output, "golden file")
    require_data(data)
    location = location or Location()
    runners.require_one_server(location)
    with runners.open_models([model], location) as (runner,):
        data_spec = model_data.data_spec_for([runner], data_options or DataOptions())
        dataset = model_data.open_for_reference(runner, data, data_spec)
        header = _header(runner, data_spec, dataset)
        count = golden.write(output, header, _run_and_record(runner, dataset, progress))
    dataset.log_notes()
    return count


def _run_and_record(
    runner: Runner, dataset: Dataset, progress: Progress
) -> Iterator[golden.RecordedBatch]:
    identity, done = runner.identity, 0
    twin = Twin(keep=identity.provenance.keep_fp32)
    first: dict[object, Batch] = {}  # The first batch of each shape, to make the edges from.
    with closing(Simulator(runner, ())) as simulator:
        for batch, (pending,) in send_batches.answers(dataset, [runner]):
            answer = pending()
            for spec in runner.signature.outputs:
                if fault := data_pass.contract_fault(spec, answer.get(spec.name), len(batch)):
                    raise ModelError(f"{identity} cannot be recorded: {fault}.")
            yield _with_errors(batch, answer, simulator, twin)
            if batch.padding:
                # A later batch that is padded to an edge's size would keep that edge from the file.
                if done < edge_inputs.MAX_SAMPLES:
                    first[done] = batch
            elif len(first) < _MOST_SHAPES:
                known = first.get(batch.form)
                if known is None or len(known) < edge_inputs.MAX_SAMPLES:
                    first[batch.form] = batches.join([known, batch]) if known else batch
            done += len(batch)
            progress(done, dataset.size)
        for edge in edge_inputs.edges(runner, list(first.values())) if first else ():
            yield from _record_edge(runner, edge, simulator, twin)
    if identity.confirm:
        identity.confirm()


def _record_edge(
    runner: Runner, edge: edge_inputs.Edge, simulator: Simulator, twin: Twin
) -> Iterator[golden.RecordedBatch]:
    """Yield the edge's first batch with its answer, unless the model refuses it."""
    with (
        suppress(ModelError, RequestTooLargeError),
        closing(send_batches.answers(edge.dataset, [runner])) as answers,
    ):
        for batch, (pending,) in islice(answers, 1):
            answer = pending()
            specs = runner.signature.outputs
            if not any(data_pass.contract_fault(s, answer.get(s.name), len(batch)) for s in specs):
                yield replace(_with_errors(batch, answer, simulator, twin), edge=edge.title)


def save_worst(
    path: files.StrPath,
    reference: Runner,
    failed: Sequence[Observations],
    data_spec: DataSpec,
    dataset: Dataset,
    simulator: Simulator,
) -> None:
    """Write the failed candidates' worst samples, so that the failure can be replayed quickly."""
    worst = [each for seen in failed for each in seen.candidate.worst_samples]
    kept = {each.sample.names: (each.sample, each.expected) for each in worst}
    run = failed[0].reference
    for batch, answer in zip(run.first_batches, run.first_answers, strict=True):
        for row in range(len(batch)):
            if len(kept) < len(worst) + _ORDINARY_SAMPLES:
                view = rows(answer, slice(row, row + 1))
                kept.setdefault((batch.names[row],), (batch.take([row]), view))
    subset = replace(dataset, description="the worst samples", notes={})
    header = _header(reference, data_spec, subset)
    twin = Twin(keep=failed[0].candidate.identity.provenance.keep_fp32)
    recorded = (_with_errors(*each, simulator, twin) for each in kept.values())
    tried = {edge.title: edge.measured for seen in failed for edge in seen.edges}
    edges = (
        replace(
            _with_errors(own.first_batches[0], own.first_answers[0], simulator, twin), edge=title
        )
        for title, own in ((title, each.reference) for title, each in tried.items() if each)
    )
    golden.write(path, header, chain(recorded, edges))


def _header(reference: Runner, data_spec: DataSpec, dataset: Dataset) -> golden.Header:
    identity = reference.identity
    return golden.Header(
        name=identity.name,
        version=identity.version,
        device=identity.device,
        sha256=identity.sha256,
        weights_sha256=runners.weights_digest(identity),
        signature=reference.signature,
        preprocessing=data_spec.preprocessing,
        classes=data_spec.classes,
        meaning=replace(identity.meaning, traits=_traits(identity)),
        data=dataset.description,
        generated=dataset.generated,
        task=data_spec.task,
        output_kinds=model_data.stated_output_kinds([reference]),
        notes=dataset.notes,
    )


def _traits(identity: Identity) -> Traits | None:
    try:
        return statements.traits_of(identity)
    except UnavailableError:  # Arrays can be recorded where transformers is not installed.
        return None


def _with_errors(
    batch: Batch, answer: dict[str, Array], simulator: Simulator, twin: Twin
) -> golden.RecordedBatch:
    """Add the simulated errors, if the local file can be simulated and gives the same answers."""
    with suppress(NoSimulationError):
        (simulated,) = simulator.run(twin, [batch])
        if _same_answer(answer, simulated.fp32_outputs):
            return golden.RecordedBatch(batch, answer, replace(simulated, fp32_outputs=answer))
    return golden.RecordedBatch(batch, answer)


def _same_answer(recorded: Arrays, local: Arrays) -> bool:
    for name, values in recorded.items():
        limit = MAX_RELATIVE_RMS if values.dtype.kind == "f" else None
        if output_diff.difference(values, local[name]).exceeds(relative_rms=limit):
            return False
    return True
