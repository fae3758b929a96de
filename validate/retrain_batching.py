"""The batching checks for a retrain, at the tolerances of its own rounding noise.

The old model's noise says nothing of the new one's, whose outputs may be on another scale.
"""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from triton_parity.core.datasets.batches import Batch, Dataset
from triton_parity.core.errors import ModelError
from triton_parity.validate.checks import batch_invariance, preconditions, warnings
from triton_parity.validate.checks.policy import Policy
from triton_parity.validate.kinds import layout
from triton_parity.validate.measure import data_pass
from triton_parity.validate.measure.data_pass import ReferenceRun
from triton_parity.validate.measure.match_tensors import MatchedRunner, match
from triton_parity.validate.measure.resend import resend
from triton_parity.validate.reports.report import Check
from triton_parity.validate.tolerance.calibration import calibrate
from triton_parity.validate.tolerance.simulator import Simulator


def check(
    candidate: MatchedRunner, old: ReferenceRun, class_count: int, policy: Policy
) -> tuple[list[Check], list[str]]:
    """Compare the model with itself on the data's first samples. Return checks and warnings."""
    model = candidate.runner
    itself = match(model.signature, model)
    batches = _under_own_names(candidate, old.first_batches)
    policy = _with_own_names(candidate, policy)
    with closing(Simulator(model, [model.identity], policy.precision)) as simulator:
        try:
            first, (again,) = data_pass.measure(
                model,
                [itself],
                Dataset("the first samples", sum(map(len, batches)), lambda: iter(batches)),
                recognise=lambda kept, answers: layout.recognise(
                    model.signature, kept, answers, class_count, policy.output_kinds
                ),
                progress=data_pass.silent,
                on_first_batches=simulator.start,
            )
        except ModelError as error:
            return [Check("answers", "fail", detail=error.message)], []
        if failed := [each for each in preconditions.contract(first, again) if each.failed]:
            return failed, []
        tolerances = calibrate(model, simulator, first, again, policy)
    resent = resend(
        itself,
        again.first_samples,
        again.stats,
        sample_count=old.sample_count,
        sizes_covered=frozenset(),
    )
    checks = list(batch_invariance.checks(resent, tolerances, policy))
    return checks, list(warnings.about_batches(resent))


def _under_own_names(candidate: MatchedRunner, batches: Sequence[Batch]) -> list[Batch]:
    names = candidate.input_names
    return [
        Batch.unlabelled({own: batch.inputs[name] for name, own in names.items()}, batch.names)
        for batch in batches
    ]


def _with_own_names(candidate: MatchedRunner, policy: Policy) -> Policy:
    """The user names outputs as the old model does, and the new one may call them otherwise."""
    own = {name: spec.name for name, spec in candidate.outputs.items()}
    tolerances = {}
    for key, value in policy.tolerances.items():
        output, dot, name = key.rpartition(".")
        tolerances[f"{own.get(output, output)}{dot}{name}"] = value
    kinds = {own[output]: kind for output, kind in policy.output_kinds.items() if output in own}
    return replace(policy, tolerances=tolerances, output_kinds=kinds)
