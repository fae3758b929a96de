"""`validate compare` and `validate record`."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace

from triton_parity.core import files
from triton_parity.core.datasets import non_finite
from triton_parity.core.datasets.batches import Batch, Dataset, DataSpec
from triton_parity.core.datasets.readers import Data, open_data, require_data
from triton_parity.core.errors import InputError, ModelError, suggest
from triton_parity.core.repository import results
from triton_parity.core.repository.store import Repository
from triton_parity.core.signature import Array
from triton_parity.runtime.runner import Identity, Runner, rows
from triton_parity.serve.clients.served_model import ServedModel
from triton_parity.validate import golden
from triton_parity.validate import runners as models
from triton_parity.validate.checks import policy as policies
from triton_parity.validate.checks import preconditions
from triton_parity.validate.checks import verdict as judging
from triton_parity.validate.checks.policy import Policy
from triton_parity.validate.measure import (
    data_pass,
    match_tensors,
    metrics,
    output_kinds,
    send_batches,
)
from triton_parity.validate.measure.data_pass import Measurements, Progress
from triton_parity.validate.reports.report import DataInfo, Report
from triton_parity.validate.runners import DataOptions, Location, Model
from triton_parity.validate.tolerance.calibration import Calibration


def compare(
    reference: Model = "pt",
    candidates: Model | Sequence[Model] = "trt",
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
    """Hold each candidate against the reference. A mismatch is a result, never an exception.

    A model is `NAME`, `NAME:VERSION`, a golden file or a Runner. With `eager`, the reference is
    built from the source that its manifest names. If a candidate fails, its worst samples go to
    the golden file `save_worst`. Verdicts are noted in the repository for `promote` and `select`.
    """
    started = time.monotonic()
    location, rules = location or Location(), policy or Policy()
    listed = (
        [candidates]
        if isinstance(candidates, str) or not isinstance(candidates, Sequence)
        else candidates
    )
    if not listed:
        raise InputError("There is no candidate to compare.")
    require_data(data)
    if save_worst is not None:
        save_worst = files.as_path(save_worst, "file for the worst samples")
    repo = Repository(location.repo)
    with ExitStack() as stack:
        if eager:
            source = models.open_eager(repo.get(str(reference)), trust_pickle=trust_pickle)
            reference = stack.enter_context(source)
        runners = stack.enter_context(models.open_models([reference, *listed], location))
        wanted = models.wanted_by(runners, data_options or DataOptions())
        dataset = _dataset(runners[0], data, wanted)
        _check_policy(rules, runners, dataset)
        paired = [match_tensors.pair(runners[0].signature, runner) for runner in runners[1:]]
        calibration = stack.enter_context(
            closing(Calibration(runners[0], (p.identity for p in paired)))
        )
        found = data_pass.measure(
            runners[0],
            paired,
            dataset,
            classes=len(wanted.classes),
            kinds=rules.output_kinds,
            progress=progress,
            on_first=calibration.start,
        )
        shared = [preconditions.reference_varies(runners[0], found)]
        if rules.min_top1 is not None:
            if found.accuracy.top1 is None:
                raise InputError("--min-top1 needs labelled data, and a model that classifies.")
            top1 = found.accuracy.top1
            shared.append(
                policies.bounded("reference-top1", None, top1, rules.min_top1, at_least=True)
            )
        judge = judging.Judge(runners[0], found, calibration, rules, wanted.classes, repo, shared)
        verdicts = tuple(judge.verdict(side) for side in found.sides)
        for runner in runners:
            if isinstance(runner, ServedModel):
                runner.confirm()
        report = Report(
            found.count,
            judging.describe(runners[0], found.accuracy.top1),
            verdicts,
            DataInfo(dataset.description, found.sha256, dataset.generated, tuple(dataset.skipped)),
            tuple(preconditions.run_warnings(found, dataset)),
            dict(rules.tolerances),
            classes=wanted.classes,
            preprocessing=wanted.preprocessing,
        )
        if save_worst and not report.passed:
            header = _header(runners[0], wanted, replace(dataset, description="the worst samples"))
            golden.write(save_worst, header, calibration.entries(_worst(report, found)))
        _note_verdicts(report, runners, location)
    return replace(report, seconds=round(time.monotonic() - started, 2))


def _dataset(reference: Runner, data: Data | None, wanted: DataSpec) -> Dataset:
    if not isinstance(reference, golden.Recording):
        dataset = open_data(data, wanted, allow_non_finite=True)
    elif data is not None:
        raise InputError("A golden file brings its own inputs.", "Drop --data.")
    elif wanted.limit is not None and wanted.limit < 1:
        raise InputError(f"--limit must be at least 1, not {wanted.limit}.")
    else:
        dataset = reference.dataset(wanted.limit)
    return non_finite.refuse_unless_handled(dataset, reference.run, reference.signature.batch_limit)


def _check_policy(rules: Policy, runners: Sequence[Runner], dataset: Dataset) -> None:
    if any(isinstance(runner, golden.Recording) for runner in runners[1:]):
        raise InputError("A golden file can only be the reference.", "Name it first.")
    if rules.require_data and dataset.generated:
        raise InputError(
            "--require-data was given, and these would be random inputs.", "Pass --data."
        )
    output_kinds.check_kinds(rules.output_kinds, runners[0].signature)
    names = [spec.name for spec in runners[0].signature.outputs]
    for key in rules.tolerances:
        if (output := key.rpartition(".")[0]) and output not in names:
            raise InputError(f"The reference has no output '{output}'.", suggest(output, names))


def _worst(report: Report, found: Measurements) -> list[tuple[Batch, dict[str, Array]]]:
    """A few ordinary samples go with the worst, for the limits and the batching checks."""
    failed = [s for s, c in zip(found.sides, report.candidates, strict=True) if c.verdict == "fail"]
    exhibits = [each for side in failed for each in side.worst]
    kept = {each.sample.names: (each.sample, each.expected) for each in exhibits}
    for batch, answer in zip(found.first, found.first_answers, strict=True):
        for row in range(len(batch)):
            if len(kept) < len(exhibits) + 4 * metrics.WORST:
                kept.setdefault((batch.names[row],), (batch.take([row]), rows(answer, [row])))
    return list(kept.values())


def _header(reference: Runner, wanted: DataSpec, dataset: Dataset) -> golden.Header:
    identity = reference.identity
    return golden.Header(
        identity.name,
        identity.version,
        identity.device,
        identity.sha256,
        models.weights_of(reference),
        reference.signature,
        wanted.preprocessing,
        wanted.classes,
        dataset.description,
        dataset.generated,
    )


def _speaks_for(reference: Identity, candidate: Identity) -> bool:
    """Two versions of a model are meant to differ, and two variants can be wrong alike."""
    parent = candidate.manifest.parent if candidate.manifest else None
    if parent:
        return parent.name == reference.name
    return reference.name != candidate.name and not (
        reference.manifest and reference.manifest.parent
    )


def _note_verdicts(report: Report, runners: Sequence[Runner], location: Location) -> None:
    reference = models.subject_of(runners[0], location)
    for runner, candidate in zip(runners[1:], report.candidates, strict=True):
        artifact, judged = runner.identity.artifact, models.subject_of(runner, location)
        if artifact and judged and _speaks_for(runners[0].identity, runner.identity):
            verdict = results.Verdict(
                judged, reference, candidate.verdict, report.samples, report.data.generated
            )
            results.note(artifact.repo, verdicts=[verdict])


def record(
    model: Model = "pt",
    *,
    output: files.StrPath,
    data: Data | None = None,
    data_options: DataOptions | None = None,
    location: Location | None = None,
    progress: Progress = data_pass.silent,
) -> int:
    """Save inputs, the model's answers and its twins' errors. Returns the number of samples."""
    output = files.as_path(output, "golden file")
    require_data(data)
    with models.open_models([model], location or Location()) as (runner,):
        wanted = models.wanted_by([runner], data_options or DataOptions())
        dataset = _dataset(runner, data, wanted)

        def entries() -> Iterator[golden.Entry]:
            done = 0
            with closing(Calibration(runner, [runner.identity])) as calibration:
                for batch, (get,) in send_batches.answers(dataset, [runner]):
                    answer = get()
                    for spec in runner.signature.outputs:
                        if fault := data_pass.contract_fault(
                            spec, answer.get(spec.name), len(batch)
                        ):
                            raise ModelError(f"{runner.identity} cannot be recorded: {fault}.")
                    yield from calibration.entries([(batch, answer)])
                    progress(done := done + len(batch), dataset.size)
            if isinstance(runner, ServedModel):
                runner.confirm()

        return golden.write(output, _header(runner, wanted, dataset), entries())
