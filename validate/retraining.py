"""`validate compare --retrained`: whether new weights are no worse than the old ones."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from triton_parity.core.datasets.batches import Batch, Dataset, DataSpec
from triton_parity.core.datasets.readers import Data
from triton_parity.core.errors import InputError, listing
from triton_parity.core.repository.store import Repository
from triton_parity.core.signature import Arrays
from triton_parity.runtime.runner import Runner
from triton_parity.validate import golden, retrain_batching, runners
from triton_parity.validate.checks import meaning, preconditions, retrain, warnings
from triton_parity.validate.checks.policy import Policy
from triton_parity.validate.kinds import layout, sigmoid
from triton_parity.validate.kinds.layout import Layout
from triton_parity.validate.measure import (
    constant_reference,
    data_pass,
    match_tensors,
    speedup,
    statements,
)
from triton_parity.validate.measure.data_pass import CandidateRun, Progress, ReferenceRun
from triton_parity.validate.measure.match_tensors import MatchedRunner
from triton_parity.validate.measure.paired_outcomes import PairedOutcomes
from triton_parity.validate.measure.statements import Statements
from triton_parity.validate.reports.report import (
    CandidateResult,
    Check,
    DataInfo,
    Evidence,
    Report,
    bounded_check,
)
from triton_parity.validate.tolerance.judged_precision import judged_precision

_GIVE_LABELS = (
    "Pass --data with a class for each sample: a folder for each class, a CSV of paths and "
    "labels, or an .npz with `labels`."
)


@dataclass(frozen=True)
class _OldModel:
    """The reference, and what was learnt of it."""

    runner: Runner
    run: ReferenceRun
    varies: bool | None
    stated: Statements
    class_names: tuple[str, ...]


def require_options(
    policy: Policy, reference: object, data: Data | None, save_worst: Path | None, repo: Repository
) -> None:
    """Raise InputError for what a retrain cannot be judged with, before any model is opened."""
    if not policy.retrained:
        return
    if isinstance(reference, str | os.PathLike):
        may_bring_data = golden.names_golden_file(reference, repo)
    else:
        may_bring_data = True  # A Runner can have samples of its own.
    _require_usable(has_data=data is not None or may_bring_data, save_worst=save_worst)


def _require_usable(*, has_data: bool, save_worst: Path | None) -> None:
    if save_worst:
        raise InputError(
            "--save-worst does not go with --retrained: on the worst samples alone, any retrain "
            "would fail.",
            "Drop it. --json lists every sample that went from right to wrong.",
        )
    if not has_data:
        message = "--retrained needs labelled data, and these would be random inputs."
        raise InputError(message, _GIVE_LABELS)


def compare(
    models: Sequence[Runner],
    dataset: Dataset,
    data_spec: DataSpec,
    policy: Policy,
    save_worst: Path | None,
    progress: Progress,
) -> Report:
    """Judge each later model as a retrain of the first."""
    _require_usable(has_data=not dataset.generated, save_worst=save_worst)
    reference = models[0]
    candidates = [match_tensors.match(reference.signature, model) for model in models[1:]]
    run, runs, outcomes = _measure(reference, candidates, dataset, data_spec, policy, progress)
    stated, *candidates_stated = statements.collect(models, run.first_batches[0])
    varies = constant_reference.reference_varies(reference, run)
    old = _OldModel(reference, run, varies, stated, _class_names(run, data_spec.classes))
    each_candidate = zip(candidates, runs, outcomes, candidates_stated, strict=True)
    return Report(
        samples=run.sample_count,
        reference=runners.describe(reference.identity, run.accuracy.top1),
        candidates=tuple(_judge(old, *each, policy) for each in each_candidate),
        data=DataInfo(
            dataset.description,
            run.data_sha256,
            generated=False,
            skipped=tuple(dataset.skipped),
            labels_sha256=run.labels_sha256,
            notes=tuple(dataset.notes.values()),
        ),
        warnings=tuple(warnings.about_retrain_run(run, dataset)),
        tolerances=dict(policy.tolerances),
        classes=data_spec.classes,
        preprocessing=data_spec.preprocessing,
    )


def _measure(
    reference: Runner,
    candidates: Sequence[MatchedRunner],
    dataset: Dataset,
    data_spec: DataSpec,
    policy: Policy,
    progress: Progress,
) -> tuple[ReferenceRun, list[CandidateRun], list[PairedOutcomes]]:
    """Send the data through every model, but stop early if no accuracy can come of it."""
    outcomes: list[PairedOutcomes] = []

    def recognise(batches: Sequence[Batch], answers: Sequence[Arrays]) -> Layout:
        signature, class_count = reference.signature, len(data_spec.classes)
        found = layout.recognise(signature, batches, answers, class_count, policy.output_kinds)
        if found.deciding is None:
            kinds = listing(f"{name} as {kind}" for name, kind in found.kinds.items())
            raise InputError(
                f"--retrained needs a model that classifies, and {reference.identity} returns "
                f"{kinds}.",
                "It takes a score for each class, one sigmoid, or a class index. If an output is "
                "one of these, name its kind with --output-kind.",
            )
        if all((batch.labels < 0).all() for batch in batches):
            raise InputError(
                f"--retrained needs labelled data, and none of the first "
                f"{sum(map(len, batches))} sample(s) of {dataset.description} has a class.",
                _GIVE_LABELS,
            )
        outcomes.extend(
            PairedOutcomes(found.deciding, found.kinds[found.deciding]) for _ in candidates
        )
        return found

    def on_answer(index: int, batch: Batch, old: Arrays, new: Arrays) -> None:
        _require_labels_fit(batch, old, outcomes[index].deciding)
        outcomes[index].add(batch, old, new)

    run, runs = data_pass.measure(
        reference,
        candidates,
        dataset,
        recognise=recognise,
        progress=progress,
        on_first_batches=lambda _batches: None,
        on_answer=on_answer,
    )
    return run, runs, outcomes


def _require_labels_fit(batch: Batch, answer: Arrays, deciding: str) -> None:
    """Raise InputError if an output of floats cannot stand for these labels."""
    scores = answer[deciding]
    if scores.dtype.kind != "f":
        if scores[0].size != 1:
            raise InputError(
                f"--retrained needs one class for each sample, and the output {deciding} has "
                f"{scores[0].size} for {batch.names[0]}."
            )
        return
    class_count = max(scores[0].size, 2)
    if batch.labels.max() >= class_count:
        raise InputError(
            f"{batch.names[int(batch.labels.argmax())]} has the label {batch.labels.max()}, "
            f"and the model has {class_count} classes, counted from 0.",
            "Check that these are this model's data.",
        )
    if scores[0].size == 1 and ((scores < 0) | (scores > 1)).any():
        raise InputError(
            f"The output {deciding} has values outside 0..1, so it is no sigmoid.",
            "If it is a logit, convert both models with a sigmoid at the end.",
        )


def _class_names(run: ReferenceRun, stated: tuple[str, ...]) -> tuple[str, ...]:
    """Return a name for each class. Of a class index, only the stated names tell their number."""
    scores = run.first_answers[0][str(run.layout.deciding)]
    if scores.dtype.kind != "f":
        return stated
    count = max(scores[0].size, 2)
    return stated if len(stated) == count else tuple(f"class {index}" for index in range(count))


def _judge(
    old: _OldModel,
    candidate: MatchedRunner,
    run: CandidateRun,
    outcomes: PairedOutcomes,
    stated: Statements,
    policy: Policy,
) -> CandidateResult:
    run.mismatches += tuple(_changed_scores(run, outcomes.deciding))
    checks = list(preconditions.contract(old.run, run))
    is_usable = not any(check.failed for check in checks)
    checks += (
        bounded_check("finite", name, each.count(), 0, worst=each.worst_names)
        for name, each in outcomes.not_finite.items()
    )
    judgement, batching_warnings, ratio = retrain.unmeasured(policy), list[str](), None
    if is_usable:
        judgement = retrain.judge(outcomes, old.class_names, policy)
    checks += judgement.checks
    if is_usable and not any(each.count() for each in outcomes.not_finite.values()):
        batching, batching_warnings = retrain_batching.check(
            candidate, old.run, len(old.class_names), policy
        )
        checks += batching
        ratio = speedup.estimate(old.runner, candidate, old.run.first_batches[0])
    checks += meaning.checks(old.stated, stated, retrained=True)
    checks.append(preconditions.reference_varies(old.varies))
    return CandidateResult(
        **vars(runners.describe(run.identity, run.accuracy.top1)),
        precision=judged_precision(policy.precision, run.identity, run.identity).name,
        checks=tuple(checks),
        speedup=ratio,
        warnings=(*judgement.warnings, *batching_warnings, *_renamed(candidate)),
        evidence=Evidence(worst=tuple(outcomes.most_fallen.items), kinds=old.run.layout.kinds),
        notes=tuple(_notes(old.run, checks)),
        retrain=judgement.result,
    )


def _changed_scores(run: CandidateRun, output: str) -> Iterator[str]:
    """Report a softmax or sigmoid added or removed, which keeps the accuracy and breaks clients."""
    answered = [each for each in run.first_samples if output in each.actual]
    if not answered:
        return
    old = np.concatenate([each.expected[output].ravel() for each in answered])
    new = np.concatenate([each.actual[output].ravel() for each in answered])
    are_scores = all(each.dtype.kind == "f" and not np.isnan(each).any() for each in (old, new))
    if not are_scores or new.min() == new.max():
        return  # Other checks say more about NaN, and about a constant.
    if sigmoid.looks_like([old]) and not sigmoid.looks_like([new]):
        yield f"'{output}' held probabilities, and now has values outside 0..1"
    elif sigmoid.looks_like([new]) and not sigmoid.looks_like([old]):
        yield f"'{output}' had values outside 0..1, and now holds probabilities"


def _renamed(candidate: MatchedRunner) -> Iterator[str]:
    names = candidate.input_names | {name: spec.name for name, spec in candidate.outputs.items()}
    if renamed := [f"{old} is now {new}" for old, new in names.items() if old != new]:
        yield f"Its tensors have other names, which clients must then use: {listing(renamed)}."


def _notes(old: ReferenceRun, checks: Sequence[Check]) -> Iterator[str]:
    deciding = str(old.layout.deciding)
    if others := [name for name in old.layout.kinds if name != deciding]:
        yield (
            f"Accuracy is that of {deciding}. Nothing was held against {listing(others)} but "
            "the contract, finite values and batching."
        )
    if any(check.failed and check.name == "preprocessing" for check in checks):
        yield "Both models got the same inputs, as they would from a client that is not changed."
