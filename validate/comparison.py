"""`validate compare`, in five steps: measure, calibrate, resend, judge and explain."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path

from triton_parity.core import files
from triton_parity.core.datasets.batches import Dataset, DataSpec
from triton_parity.core.datasets.readers import Data, require_data
from triton_parity.core.errors import InputError
from triton_parity.core.repository.store import Artifact, Repository
from triton_parity.core.signature import Signature
from triton_parity.runtime.runner import Runner
from triton_parity.validate import (
    model_data,
    places,
    python_models,
    record_golden,
    retraining,
    runners,
    save_verdicts,
    stale_replicas,
)
from triton_parity.validate.checks import preconditions, warnings
from triton_parity.validate.checks.policy import Policy, require_known_outputs
from triton_parity.validate.checks.verdict import Measured, Observations, judge
from triton_parity.validate.edge_runs import try_edges
from triton_parity.validate.explain import notes
from triton_parity.validate.explain.explanation import Context, explain
from triton_parity.validate.kinds import layout
from triton_parity.validate.measure import (
    common_sample,
    constant_reference,
    data_pass,
    match_tensors,
    padding_effect,
    speedup,
    statements,
)
from triton_parity.validate.measure.common_sample import CommonSample
from triton_parity.validate.measure.data_pass import Progress
from triton_parity.validate.measure.int8_findings import Int8Inspection
from triton_parity.validate.measure.resend import Resent, resend
from triton_parity.validate.model_data import DataOptions
from triton_parity.validate.python_models import ModelOrCallable
from triton_parity.validate.reports import placed_titles
from triton_parity.validate.reports.report import CandidateResult, Check, DataInfo, Report
from triton_parity.validate.runners import Location
from triton_parity.validate.tolerance.calibration import calibrate
from triton_parity.validate.tolerance.simulator import Simulator


def compare(
    reference: ModelOrCallable = "pt",
    candidates: ModelOrCallable | Sequence[ModelOrCallable] = "trt",
    *,
    data: Data | None = None,
    data_options: DataOptions | None = None,
    location: Location | None = None,
    policy: Policy | None = None,
    eager: bool = False,
    trust_pickle: bool = False,
    save_worst: files.StrPath | None = None,
    progress: Progress = data_pass.silent,
) -> Report:
    """Check that each candidate is still the same model as the reference.

    The verdicts are also saved in the repository, where `promote` and `select` read them.

    Args:
        reference: `NAME[:VERSION][@local|@URL]`, the path of a golden file, a Runner, an
            `nn.Module` or a function.
        candidates: One model or several, each in any of those forms but a golden file.
        data: A path, or an iterable of samples or batches. By default, random inputs.
        data_options: How to read the data.
        location: The repository, and where named models run. By default, on a running server.
            With replicas, one that serves another model fails the check `replicas`.
        policy: The precision and any tolerances to judge by.
        eager: Build the reference from the Python source that its manifest names.
        trust_pickle: With `eager`, allow weights whose loading can run code.
        save_worst: A golden file to write the worst samples to, if a candidate fails.
        progress: Called with the number of samples done, and their total if that is known.

    Returns:
        The report. A mismatch is a result, so check `report.passed`.

    Raises:
        InputError: An argument or a file is wrong.
        UnavailableError: The comparison could not run, as when the server is down.
    """
    started = time.monotonic()
    location = location or Location()
    policy = policy or Policy()
    if isinstance(candidates, str) or not isinstance(candidates, Sequence):
        candidates = [candidates]
    if not candidates:
        raise InputError("There is no candidate to compare.")
    require_data(data)
    if save_worst is not None:
        save_worst = files.as_path(save_worst, "file for the worst samples")
    repo = Repository(location.repo)
    retraining.require_options(policy, reference, data, save_worst, repo)

    with ExitStack() as stack:
        if eager:
            source = runners.open_eager(_source_of(reference, repo), trust_pickle=trust_pickle)
            reference = stack.enter_context(source)
        given = [reference, *candidates]
        data = python_models.previewable(data, given)
        opened = python_models.open_models(
            given, location, data, will_simulate=not policy.retrained, data_options=data_options
        )
        models = stack.enter_context(opened)
        data_spec = model_data.data_spec_for(models, data_options or DataOptions())
        dataset = model_data.open_for_reference(models[0], data, data_spec)
        _require_usable(models, dataset, policy)
        kinds = {**model_data.stated_output_kinds(models), **policy.output_kinds}
        given_policy, policy = policy, replace(policy, output_kinds=kinds)
        sample = None
        if stale_replicas.has_replicas(models):
            first_batches, dataset = common_sample.take(dataset)
            sample = CommonSample(tuple(first_batches), len(data_spec.classes), policy)
            models = stale_replicas.leave_out(models, sample)
        record = save_verdicts.prepare(models, location, given_policy)

        job = _Job(
            data_spec,
            policy,
            Context(repo, data, data_options or DataOptions()),
            save_worst,
            progress,
        )
        report, write_worst = _run(models, dataset, job, stack)
        if sample:
            before, models = models, stale_replicas.look_again(models, sample, report)
            # A replica that was found only now has spoilt the result. An iterator cannot be reread.
            if models != before and not isinstance(data, Iterator):
                dataset = model_data.open_for_reference(models[0], data, data_spec)
                report, write_worst = _run(models, dataset, job, stack)
            report = stale_replicas.add_check(report, models, sample.size)
        report = placed_titles.of_report(report, [model.identity for model in models])
        _confirm(models)
        record(report)
        write_worst(report)
    return replace(report, seconds=round(time.monotonic() - started, 2))


@dataclass(frozen=True)
class _Job:
    """What a comparison needs besides its models and data."""

    data_spec: DataSpec
    policy: Policy
    context: Context
    save_worst: Path | None
    progress: Progress


def _run(
    models: Sequence[Runner], dataset: Dataset, job: _Job, stack: ExitStack
) -> tuple[Report, Callable[[Report], None]]:
    """Return the report, and a function that saves the worst samples of the final report."""
    data_spec, policy, path = job.data_spec, job.policy, job.save_worst
    if policy.retrained:
        report = retraining.compare(models, dataset, data_spec, policy, path, job.progress)
        return report, lambda _final: None
    identities = [model.identity for model in models[1:]]
    simulator = stack.enter_context(closing(Simulator(models[0], identities, policy.precision)))
    report, observations = _run_steps(
        models, dataset, data_spec, policy, simulator, job.context, job.progress
    )

    def write_worst(final: Report) -> None:
        results = zip(observations, final.candidates, strict=True)
        failed = [seen for seen, result in results if result.verdict == "fail"]
        if path and failed:
            record_golden.save_worst(path, models[0], failed, data_spec, dataset, simulator)

    return report, write_worst


def _source_of(reference: ModelOrCallable, repo: Repository) -> Artifact:
    named = places.parse(str(reference))
    if named.url:
        hint = f"Write {named.reference}, or drop --eager."
        raise InputError(f"--eager runs the reference in this process, not as {named}.", hint)
    return repo.get(named.reference)


def _confirm(models: Sequence[Runner]) -> None:
    """Raise if a model was replaced while it ran."""
    for model in models:
        if model.identity.confirm:
            model.identity.confirm()


def _require_usable(models: Sequence[Runner], dataset: Dataset, policy: Policy) -> None:
    if any(model.identity.fixed_data for model in models[1:]):
        raise InputError("A golden file can only be the reference.", "Name it first.")
    if policy.require_data and dataset.generated:
        raise InputError(
            "--require-data was given, and these would be random inputs.", "Pass --data."
        )
    require_known_outputs(policy, models[0].signature)


def _run_steps(
    models: Sequence[Runner],
    dataset: Dataset,
    data_spec: DataSpec,
    policy: Policy,
    simulator: Simulator,
    context: Context,
    progress: Progress,
) -> tuple[Report, list[Observations]]:
    reference = models[0]
    candidates = [match_tensors.match(reference.signature, model) for model in models[1:]]
    inspections = [Int8Inspection(reference.identity, each.identity) for each in candidates]
    for inspection in inspections:
        inspection.require_real(dataset)

    # 1. Measure, for all candidates at once.
    reference_run, candidate_runs = data_pass.measure(
        reference,
        candidates,
        dataset,
        recognise=lambda batches, answers: layout.recognise(
            reference.signature, batches, answers, len(data_spec.classes), policy.output_kinds
        ),
        progress=progress,
        on_first_batches=simulator.start,
        on_answer=lambda index, batch, expected, _actual: inspections[index].see(batch, expected),
    )
    varies = constant_reference.reference_varies(reference, reference_run)
    if policy.min_top1 is not None and reference_run.accuracy.top1 is None:
        raise InputError("--min-top1 needs labelled data, and a model that classifies.")
    weights = runners.weights_digest(reference.identity)
    stated, *candidates_stated = statements.collect(models, reference_run.first_batches[0])

    observations, results = [], []
    each_candidate = zip(candidates, candidate_runs, candidates_stated, inspections, strict=True)
    for candidate, run, own, inspection in each_candidate:
        # 2. Calibrate.
        int8 = inspection.findings(reference.signature, run)
        if int8 and int8.held and int8.held.widening:
            simulator.widen(run.identity, int8.held.widening)
        tolerances = calibrate(reference, simulator, reference_run, run, policy)
        # 3. Resend: in other batches, and at the sizes that the data lack.
        measured = Measured(reference_run, run, tolerances)
        resent = _resend(candidate, measured, policy)
        edges = try_edges(reference, candidate, measured, simulator, policy)
        first_batch = reference_run.first_batches[0]
        ratio = speedup.estimate(reference, candidate, first_batch) if resent else None
        # 4. Judge.
        seen = Observations(
            reference=reference_run,
            reference_varies=varies,
            reference_weights=weights,
            candidate=run,
            tolerances=tolerances,
            resent=resent,
            edges=edges,
            classes=data_spec.classes,
            statements=(stated, own),
            int8=int8,
        )
        checks = judge(seen, policy)
        # 5. Explain.
        result = _result(seen, checks, ratio, policy, reference.signature)
        results.append(explain(result, reference, seen, policy, context))
        observations.append(seen)

    report = Report(
        samples=reference_run.sample_count,
        reference=runners.describe(reference.identity, reference_run.accuracy.top1),
        candidates=tuple(results),
        data=DataInfo(
            dataset.description,
            reference_run.data_sha256,
            generated=dataset.generated,
            skipped=tuple(dataset.skipped),
            labels_sha256=reference_run.labels_sha256,
            notes=tuple(dataset.notes.values()),
        ),
        warnings=(
            *warnings.about_run(reference_run, dataset),
            *padding_effect.warnings(reference, reference_run),
        ),
        tolerances=dict(policy.tolerances),
        classes=data_spec.classes,
        preprocessing=data_spec.preprocessing,
    )
    return report, observations


def _resend(candidate: Runner, measured: Measured, policy: Policy) -> Resent | None:
    """Send samples again, unless the candidate has already broken its contract."""
    run = measured.candidate
    if any(check.failed for check in preconditions.contract(measured.reference, run)):
        return None
    # If some sample was too far off, any size could be the reason, so all are sent again.
    values = run.stats.values
    agreed = len(values) == len(run.stats.names) and all(
        stats.largest_error.max() <= measured.tolerances.per_sample(name, policy)
        for name, stats in values.items()
    )
    return resend(
        candidate,
        run.first_samples,
        run.stats,
        sample_count=measured.reference.sample_count,
        sizes_covered=run.sizes_answered if agreed else frozenset(),
    )


def _result(
    seen: Observations,
    checks: tuple[Check, ...],
    speedup_ratio: float | None,
    policy: Policy,
    signature: Signature,
) -> CandidateResult:
    run, tolerances = seen.candidate, seen.tolerances
    return CandidateResult(
        **vars(runners.describe(run.identity, run.accuracy.top1)),
        precision=tolerances.precision.name,
        checks=checks,
        limits={name: noise.source for name, noise in tolerances.noises.items()},
        speedup=speedup_ratio,
        warnings=(
            *warnings.about_candidate(seen.reference, run, tolerances, seen.resent),
            *warnings.about_int8(seen.int8, checks),
            *warnings.about_tolerances(policy, checks),
        ),
        notes=tuple(notes.notes(seen, signature)),
    )
