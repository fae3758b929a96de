"""One candidate's verdict, from what was measured."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from triton_parity.core.errors import ModelError, RequestTooLargeError
from triton_parity.core.repository.store import Repository
from triton_parity.runtime.runner import Identity, Runner
from triton_parity.validate import golden, runners
from triton_parity.validate.checks import batch_invariance, policy, preconditions
from triton_parity.validate.checks.policy import Policy
from triton_parity.validate.explain import causes, failing_stage
from triton_parity.validate.measure import output_kinds
from triton_parity.validate.measure.data_pass import Measurements, Side
from triton_parity.validate.reports.report import CandidateResult, Check, Evidence, ModelInfo
from triton_parity.validate.tolerance.calibration import Calibration


def describe(runner: Runner, top1: float | None) -> ModelInfo:
    identity, manifest = runner.identity, runner.identity.manifest
    recorded = runner.libraries if isinstance(runner, golden.Recording) else {}
    description = "eager model" if identity.is_eager else manifest and manifest.description
    return ModelInfo(
        identity.name,
        identity.version,
        description or ("recorded answers" if recorded else "no manifest"),
        identity.sha256,
        identity.location,
        manifest.gpu if manifest and manifest.gpu else identity.device,
        manifest.libraries if manifest else recorded,
        top1,
    )


def precision_of(rules: Policy, reference: Identity, candidate: Identity) -> str:
    """The coarser of the two sides' precisions, unless the policy names one.

    On a GPU, FP32 convolutions run as TF32 unless an engine was built without it.
    """
    if rules.precision:
        declared = [rules.precision]
    else:
        declared = [candidate.manifest.precision if candidate.manifest else "fp16"]
        declared += [reference.manifest.precision] if reference.manifest else []
    for precision in ("bf16", "fp16", "tf32"):
        if precision in declared:
            return precision
    strict = candidate.manifest is not None and candidate.manifest.options.get("tf32") is False
    return (
        "tf32"
        if reference.device == "gpu" or (candidate.device == "gpu" and not strict)
        else "fp32"
    )


def _contract(side: Side, found: Measurements) -> Iterator[Check]:
    problems = [*side.model.problems, *found.faults.values(), *side.faults.values()]
    yield Check("contract", "fail" if problems else "pass", detail="; ".join(problems))
    if side.error:
        yield Check("answers", "fail", detail=side.error)


@dataclass(frozen=True)
class Judge:
    """What all candidates of a run are judged by. `shared` are the checks on the reference."""

    reference: Runner
    found: Measurements
    calibration: Calibration
    rules: Policy
    classes: Sequence[str]
    repo: Repository
    shared: Sequence[Check]

    def verdict(self, side: Side) -> CandidateResult:
        reference, found, rules = self.reference, self.found, self.rules
        identity = side.model.identity
        precision = precision_of(rules, reference.identity, identity)
        noises = self.calibration.noises(side, found, precision) if side.tallies else {}
        limits = {n: policy.worst_limit(rules, n, t, noises[n]) for n, t in side.tallies.items()}
        checks = list(_contract(side, found))
        whole = not any(check.failed for check in checks)
        for name, tally in side.tallies.items():
            checks += policy.output_checks(rules, name, tally, noises[name], self.classes)
        checks += policy.accuracy_checks(rules, side.accuracy)
        speedup = None
        batched = (
            batch_invariance.run(side, limits, found.count)
            if whole
            else batch_invariance.Outcome([])
        )
        checks += batched.checks
        if whole and reference.identity.timed and identity.timed:
            # The batching checks report both of these, and the verdict needs no speed.
            with suppress(ModelError, RequestTooLargeError):
                speedup = batch_invariance.speedup(reference, side.model, found.first[0])
        checks += [
            preconditions.lineage(reference.identity, runners.weights_of(reference), identity),
            *self.shared,
        ]
        differs = any(check.failed and check.output for check in checks)
        floats = {name: t for name, t in side.tallies.items() if t.kind != output_kinds.DISCRETE}
        return CandidateResult(
            **vars(describe(side.model, side.accuracy.top1)),
            precision=precision,
            checks=tuple(checks),
            limits={name: each.source for name, each in noises.items()},
            speedup=speedup,
            warnings=(
                *preconditions.candidate_warnings(side, found, noises, precision),
                *batched.warnings,
            ),
            causes=tuple(causes.recognise(reference, side, checks, noises, self.classes)),
            hops=tuple(failing_stage.locate(reference, side, checks, limits, self.repo))
            if differs
            else (),
            would_pass=policy.would_pass(checks),
            evidence=Evidence(
                tuple(side.worst or side.first[:1]),
                {name: tally.series("worst") for name, tally in floats.items()},
                found.kinds,
                tuple(each for tally in floats.values() for each in tally.most_changed.items[:1]),
            ),
        )
