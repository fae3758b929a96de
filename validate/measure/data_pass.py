"""Step 1 of `compare`, measure: send the data through every model, and total the errors."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np

from triton_parity.core import output_diff
from triton_parity.core.datasets.batches import Batch, Dataset
from triton_parity.core.errors import InputError, ModelError
from triton_parity.core.signature import Array, Arrays, TensorSpec, fits, triton_type
from triton_parity.core.triton import wire
from triton_parity.runtime.runner import Identity, Runner, require_arrays, rows
from triton_parity.validate.measure import metrics, output_kinds, send_batches
from triton_parity.validate.measure.match_tensors import MatchedRunner
from triton_parity.validate.measure.metrics import Accuracy, ErrorStats
from triton_parity.validate.reports.report import SampleResult

# Called with the number of samples done, and their total if that is known.
Progress = Callable[[int, int | None], None]

# The first samples are kept, to simulate FP16 on and to send again. Large samples cost more to
# run and average over more values, so fewer of them are kept.
_MAX_KEPT = 128
_MIN_KEPT = 32
_KEPT_BYTES = 4 << 20


def silent(_done: int, _total: int | None) -> None:
    """A Progress that shows nothing."""


@dataclass
class CandidateRun:
    identity: Identity
    mismatches: tuple[str, ...]  # How its signature differs from the reference's.
    stats: dict[str, ErrorStats] = field(default_factory=dict)  # For each comparable output.
    accuracy: Accuracy = field(default_factory=Accuracy)
    first_samples: list[SampleResult] = field(default_factory=list)  # The kept samples.
    contract_faults: dict[str, str] = field(default_factory=dict)  # Each output's first fault.
    error: str | None = None  # The error that ended its run early.
    sizes_answered: frozenset[int] = frozenset()  # The batch sizes that the sweep covered.

    @property
    def float_stats(self) -> dict[str, ErrorStats]:
        return {name: stats for name, stats in self.stats.items() if not stats.is_discrete}

    @property
    def worst_samples(self) -> list[SampleResult]:
        """The worst samples of all outputs, each once."""
        results = [each for stats in self.stats.values() for each in stats.worst_samples]
        return list({each.sample.names: each for each in results}.values())


@dataclass
class ReferenceRun:
    identity: Identity
    sample_count: int = 0
    data_sha256: str = ""
    kinds: dict[str, str] = field(default_factory=dict)
    accuracy: Accuracy = field(default_factory=Accuracy)
    class_count: int | None = None
    first_batches: list[Batch] = field(default_factory=list)  # The kept samples.
    first_answers: list[dict[str, Array]] = field(default_factory=list)
    contract_faults: dict[str, str] = field(default_factory=dict)
    # By output, how far any answer lies from the first.
    variation: dict[str, float] = field(default_factory=dict)


def contract_fault(spec: TensorSpec, array: Array | None, count: int) -> str | None:
    """Describe how an answer for `count` samples departs from its declaration, if it does."""
    if array is None:
        return f"'{spec.name}' is missing from the reply"
    dtype = triton_type(array.dtype)
    # The wire format's decoder widens BF16 to FP32.
    has_declared_type = dtype == spec.dtype or (spec.dtype, dtype) == ("BF16", "FP32")
    if has_declared_type and fits(array.shape, (count, *spec.shape)):
        return None
    return (
        f"for {count} sample(s) it returned {dtype} {list(array.shape)}, "
        f"and declares {spec} for each"
    )


def measure(
    reference: Runner,
    candidates: Sequence[MatchedRunner],
    dataset: Dataset,
    *,
    class_count: int,
    kinds: Mapping[str, str],
    progress: Progress,
    on_first_batches: Callable[[list[Batch]], None],
) -> tuple[ReferenceRun, list[CandidateRun]]:
    """Send the same tensors to every model, once, and total each candidate's errors.

    `on_first_batches` is called once, as soon as the kept samples are known, so that work on them
    can overlap the rest of the pass. `kinds` are the output kinds that the user stated.
    """
    runners: list[Runner] = [reference, *candidates]
    sweep = send_batches.SizeSweep.plan(runners, dataset.size, after=_MAX_KEPT)
    reference_run = ReferenceRun(reference.identity)
    runs = [CandidateRun(each.identity, each.mismatches) for each in candidates]
    digests = {spec.name: hashlib.sha256() for spec in reference.signature.inputs}
    left_to_keep = 0

    def is_active(index: int) -> bool:
        return index == 0 or (candidates[index - 1].runnable and not runs[index - 1].error)

    with closing(send_batches.answers(dataset, runners, is_active, sweep)) as answers:
        for batch, pending in answers:
            expected = pending[0]()
            _check_reference(reference_run, reference, batch, expected)
            if not reference_run.sample_count:
                reference_run.kinds = output_kinds.kinds_of(
                    reference.signature, expected, class_count, kinds
                )
                fit_in_budget = _KEPT_BYTES * len(batch) // max(batch.nbytes, 1)
                left_to_keep = max(_MIN_KEPT, min(_MAX_KEPT, fit_in_budget))
            kept = range(min(left_to_keep, len(batch)))
            if kept:
                reference_run.first_batches.append(batch.take(kept))
                reference_run.first_answers.append(rows(expected, list(kept)))
                left_to_keep -= len(kept)
                if not left_to_keep:
                    on_first_batches(reference_run.first_batches)
            for name, digest in digests.items():
                digest.update(wire.as_buffer(batch.inputs[name]))

            answered = _add_reference(reference_run, batch, expected, kept)
            for index, run in enumerate(runs, 1):
                if is_active(index):
                    _add_candidate(run, candidates[index - 1], pending[index], answered)
            progress(reference_run.sample_count, dataset.size)

    if not reference_run.sample_count:
        raise InputError("The data hold no samples.")
    if left_to_keep:
        on_first_batches(reference_run.first_batches)
    joined = b"".join(digest.digest() for digest in digests.values())
    reference_run.data_sha256 = hashlib.sha256(joined).hexdigest()
    for index, run in enumerate(runs, 1):
        run.sizes_answered = frozenset(sweep.sizes_answered[index])
    return reference_run, runs


@dataclass(frozen=True)
class _AnsweredBatch:
    """A batch with the reference's answer. `decisions` come from the output named `deciding`."""

    batch: Batch
    expected: Arrays
    kinds: Mapping[str, str]
    kept_rows: range
    deciding: str | None = None
    decisions: Array | None = None


def _check_reference(run: ReferenceRun, reference: Runner, batch: Batch, answer: Arrays) -> None:
    """Record a broken declaration, and raise if the answer lacks an output or a row."""
    require_arrays(reference, answer)
    for spec in reference.signature.outputs:
        fault = contract_fault(spec, answer.get(spec.name), len(batch))
        if fault is None:
            continue
        if spec.name not in answer or answer[spec.name].shape[:1] != (len(batch),):
            raise ModelError(
                f"The reference {reference.identity} cannot be used: {fault}.", "Run: validate lint"
            )
        run.contract_faults.setdefault(spec.name, f"the reference: {fault}")


def _add_reference(
    run: ReferenceRun, batch: Batch, expected: Arrays, kept: range
) -> _AnsweredBatch:
    run.sample_count += len(batch)
    for name, values in expected.items():
        first = run.first_answers[0][name][:1]
        spread = np.inf
        if first.shape[1:] == values.shape[1:]:
            spread = float(metrics.largest(output_diff.errors(first, values)).max())
        run.variation[name] = max(run.variation.get(name, 0), spread)

    deciding = output_kinds.deciding_output(expected, run.kinds)
    if deciding is None:
        return _AnsweredBatch(batch, expected, run.kinds, kept)
    if run.kinds[deciding] in output_kinds.CLASSES:
        run.class_count = expected[deciding].shape[1]
        if batch.labels.max() >= run.class_count:
            raise InputError(
                f"{batch.names[int(batch.labels.argmax())]} has the label {batch.labels.max()}, "
                f"and the model has {run.class_count} classes, counted from 0.",
                "Check that these are this model's data. For a regression, pass --output-kind.",
            )
    decisions = output_kinds.decisions(expected[deciding])
    run.accuracy.add(batch.labels, decisions)
    return _AnsweredBatch(batch, expected, run.kinds, kept, deciding, decisions)


def _add_candidate(
    run: CandidateRun,
    candidate: MatchedRunner,
    pending: send_batches.PendingAnswer,
    answered: _AnsweredBatch,
) -> None:
    batch, expected = answered.batch, answered.expected
    try:
        answer = pending()
    except ModelError as error:
        run.error = f"on the {len(batch)} samples from {batch.names[0]}: {error.message}"
        return
    actual = _comparable_outputs(run, candidate, answer, answered)

    def result_of(row: int) -> SampleResult:
        return SampleResult(batch.take([row]), rows(expected, [row]), rows(actual, [row]))

    run.first_samples += map(result_of, answered.kept_rows)
    for name, values in actual.items():
        if name not in run.stats:
            run.stats[name] = ErrorStats(answered.kinds[name])
        run.stats[name].add(batch, expected[name], values, result_of)
    deciding = answered.deciding
    if deciding in actual and actual[deciding].dtype.kind == expected[deciding].dtype.kind:
        run.accuracy.add(batch.labels, output_kinds.decisions(actual[deciding]), answered.decisions)


def _comparable_outputs(
    run: CandidateRun, candidate: MatchedRunner, answer: Arrays, answered: _AnsweredBatch
) -> dict[str, Array]:
    """Return the outputs that can be compared with the reference's, and record any fault."""
    comparable = {}
    for name, spec in candidate.outputs.items():
        actual, expected = answer.get(name), answered.expected[name]
        fault = contract_fault(spec, actual, len(answered.batch))
        if actual is not None and actual.shape != expected.shape:
            fault = f"it returned {list(actual.shape)}, and the reference {list(expected.shape)}"
        elif actual is not None and actual.dtype.hasobject == expected.dtype.hasobject:
            comparable[name] = actual
        if fault:
            run.contract_faults.setdefault(name, fault)
    return comparable
