"""The samples that every replica answers, and whether two models agree on them but for rounding."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from triton_parity.core.datasets.batches import Batch, Dataset
from triton_parity.core.errors import InputError, ModelError, UnavailableError
from triton_parity.core.precision import coarsest, precision_named
from triton_parity.core.signature import Arrays
from triton_parity.core.triton import wire
from triton_parity.runtime.runner import Runner
from triton_parity.serve.clients.request_pool import request_pools
from triton_parity.validate.checks.policy import Policy
from triton_parity.validate.checks.verdict import Measured, output_checks
from triton_parity.validate.kinds import layout
from triton_parity.validate.measure import data_pass, match_tensors, send_batches
from triton_parity.validate.measure.match_tensors import MatchedRunner
from triton_parity.validate.reports import explanations
from triton_parity.validate.tolerance.calibration import calibrate
from triton_parity.validate.tolerance.judged_precision import judged_precision
from triton_parity.validate.tolerance.simulator import Simulator

_MAX_SAMPLES = 64
_MAX_INPUT_BYTES = 32 << 20


@dataclass(frozen=True)
class CommonSample:
    """Samples under one model's names, with what is needed to judge answers to them."""

    batches: tuple[Batch, ...]
    class_count: int
    policy: Policy

    @property
    def size(self) -> int:
        return sum(map(len, self.batches))

    @property
    def dataset(self) -> Dataset:
        return Dataset("the common sample", self.size, lambda: iter(self.batches))

    def renamed(self, model: MatchedRunner) -> "CommonSample":
        """Return the sample under a candidate's names. It is empty if the inputs do not fit."""
        batches = tuple(each.renamed(model.input_names) for each in self.batches if model.runnable)
        given = self.policy.output_kinds
        kinds = {own.name: given[name] for name, own in model.outputs.items() if name in given}
        return replace(self, batches=batches, policy=replace(self.policy, output_kinds=kinds))


@dataclass(frozen=True)
class Replies:
    """One replica's replies to the common sample."""

    digests: list[bytes | None]  # Of the answer to each batch. None if the model failed on it.
    labels: dict[str, tuple[str, ...]] | None  # By output. None if the server did not give them.

    def labels_differ(self, other: "Replies") -> bool:
        return None not in (self.labels, other.labels) and self.labels != other.labels


def take(dataset: Dataset) -> tuple[list[Batch], Dataset]:
    """Return the first samples, and the data set with all its samples, which is read only once."""
    stream = dataset.read()
    head: list[Batch] = []
    first: list[Batch] = []
    wanted = _MAX_SAMPLES
    for batch in stream:
        head.append(batch)
        if len(batch):
            fit_in_budget = max(1, _MAX_INPUT_BYTES * len(batch) // max(batch.nbytes, 1))
            wanted = min(wanted, fit_in_budget)
            first.append(batch.take(range(min(wanted, len(batch)))))
            wanted -= len(first[-1])
        if not wanted:
            break
    if not first:
        raise InputError("The data hold no samples.")
    unread = [chain(head, stream)]

    def read() -> Iterator[Batch]:
        return unread.pop() if unread else dataset.read()

    return first, replace(dataset, read=read)


def ask(replicas: Sequence[Runner], sample: CommonSample) -> list[Replies]:
    """Send the sample to all replicas at once."""
    digests: list[list[bytes | None]] = [[] for _ in replicas]
    if not sample.batches:
        return [Replies([], None) for _ in replicas]
    with (
        request_pools(len(replicas)) as (pool,),
        closing(send_batches.answers(sample.dataset, replicas)) as stream,
    ):
        labels = pool.map(lambda each: _labels(each, sample.batches[0].take([0])), replicas)
        for _, pending in stream:
            for own, answer in zip(digests, pending, strict=True):
                own.append(_digest(answer))
        return list(map(Replies, digests, labels))


def _digest(pending: send_batches.PendingAnswer) -> bytes | None:
    try:
        answer = pending()
    except ModelError:
        return None
    digest = hashlib.sha256()
    for name, array in sorted(answer.items()):
        digest.update(f"{name}{array.shape}".encode())
        digest.update(wire.as_buffer(array))
    return digest.digest()


def _labels(replica: Runner, sample: Batch) -> dict[str, tuple[str, ...]] | None:
    if replica.identity.served_labels:
        with suppress(UnavailableError):  # As elsewhere, a server need not give its labels.
            return dict(replica.identity.served_labels(sample.inputs))
    return None


def difference(first: Runner, second: Runner, sample: CommonSample) -> str | None:
    """Describe how `second` differs from `first` beyond rounding, or return None if it does not.

    The checks are those of `compare`, at the precision that the two models state.
    """
    matched = match_tensors.match(first.signature, second)
    policy = Policy(precision=_precision(first, second, sample.policy))
    try:
        with closing(Simulator(first, [second.identity], policy.precision)) as simulator:
            first_run, (run,) = data_pass.measure(
                first,
                [matched],
                sample.dataset,
                recognise=lambda batches, answers: layout.recognise(
                    first.signature,
                    batches,
                    answers,
                    sample.class_count,
                    sample.policy.output_kinds,
                ),
                progress=data_pass.silent,
                on_first_batches=simulator.start,
            )
            tolerances = calibrate(first, simulator, first_run, run, policy)
    except ModelError as error:
        return error.message.rstrip(".")
    checks = output_checks(Measured(first_run, run, tolerances), policy, ())
    failed = [check for check in checks if check.failed]
    if all(_same_non_finite(each.expected, each.actual) for each in run.first_samples):
        failed = [check for check in failed if check.name != "finite"]
    if not failed:
        return None
    check = min(failed, key=lambda each: explanations.rank(each.name))
    if check.limit is None:
        return check.detail
    return f"{check.name} {check.value_text}, tolerance {check.limit_text}"


def _precision(first: Runner, second: Runner, policy: Policy) -> str:
    """--precision is meant for the candidate, so it never tightens what a model itself states."""
    models = (first.identity, second.identity)
    if policy.precision and not any(each.provenance.precision for each in models):
        return policy.precision
    own = judged_precision(None, *models)
    return coarsest(own, precision_named(policy.precision or own.name)).name


def _same_non_finite(first: Arrays, second: Arrays) -> bool:
    floats = (name for name, array in second.items() if array.dtype.kind == "f")
    return all(
        np.isfinite(first[name]).all() == np.isfinite(second[name]).all()
        for name in floats
        if first[name].dtype.kind == "f"
    )
