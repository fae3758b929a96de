"""Step 1 of `compare`, measure: send the data through every model, and total the errors."""

import functools
import hashlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np

from triton_parity.core import output_diff
from triton_parity.core.datasets.batches import Batch, Dataset
from triton_parity.core.errors import InputError, ModelError
from triton_parity.core.signature import Array, Arrays, Signature, TensorSpec, fits, triton_type
from triton_parity.core.triton import wire
from triton_parity.runtime.runner import Identity, Runner, require_arrays, rows
from triton_parity.validate.kinds.layout import Layout
from triton_parity.validate.measure import metrics, output_kinds, send_batches
from triton_parity.validate.measure.match_tensors import MatchedRunner
from triton_parity.validate.measure.metrics import Accuracy
from triton_parity.validate.measure.output_stats import OutputStats
from triton_parity.validate.reports.report import SampleResult

# Called with the number of samples done, and their total if that is known.
Progress = Callable[[int, int | None], None]

# The first samples are kept, to simulate FP16 on and to send again. Large samples cost more to
# run and average over more values, so fewer of them are kept.
_MAX_KEPT = 128
_MIN_KEPT = 32
_KEPT_INPUT_BYTES = 4 << 20
# Each kept answer is held several times over: from both models, and from each simulation.
_KEPT_ANSWER_BYTES = 32 << 20
_MIN_KEPT_ANSWERS = 2


def silent(_done: int, _total: int | None) -> None:
    """A Progress that shows nothing."""


@dataclass
class CandidateRun:
    identity: Identity
    mismatches: tuple[str, ...]  # How its signature differs from the reference's.
    stats: OutputStats
    accuracy: Accuracy = field(default_factory=Accuracy)
    first_samples: list[SampleResult] = field(default_factory=list)  # The kept samples.
    contract_faults: dict[str, str] = field(default_factory=dict)  # Each output's first fault.
    error: str | None = None  # The error that ended its run early.
    sizes_answered: frozenset[int] = frozenset()  # The batch sizes that the sweep covered.

    @property
    def worst_samples(self) -> list[SampleResult]:
        """The worst samples of all outputs, each once."""
        return list({each.sample.names: each for each in self.stats.worst_samples}.values())


@dataclass
class ReferenceRun:
    identity: Identity
    layout: Layout
    first_batches: list[Batch]  # The kept samples.
    first_answers: list[dict[str, Array]]
    sample_count: int = 0
    data_sha256: str = ""
    labels_sha256: str = ""
    accuracy: Accuracy = field(default_factory=Accuracy)
    class_count: int | None = None
    contract_faults: dict[str, str] = field(default_factory=dict)
    # By output, how far any answer lies from the first.
    variation: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class _AnsweredBatch:
    """A batch with the reference's answer, and each candidate's answer or error."""

    batch: Batch
    expected: dict[str, Array]
    replies: list[Arrays | ModelError]
    kept_rows: range


# Works out the layout from the kept samples and the reference's answers to them.
Recognise = Callable[[Sequence[Batch], Sequence[Arrays]], Layout]
# Called with a candidate's index, a batch, the reference's answer and the candidate's.
OnAnswer = Callable[[int, Batch, Arrays, Arrays], None]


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
    recognise: Recognise,
    progress: Progress,
    on_first_batches: Callable[[list[Batch]], None],
    on_answer: OnAnswer | None = None,
) -> tuple[ReferenceRun, list[CandidateRun]]:
    """Send the same tensors to every model, once, and total each candidate's errors.

    `on_first_batches` is called once, as soon as the kept samples are known, so that work on them
    can overlap the rest of the pass. `on_answer` gets the outputs that can be compared.
    """
    runners: list[Runner] = [reference, *candidates]
    sweep = send_batches.SizeSweep.plan(runners, dataset.size, after=_MAX_KEPT)
    digests = {spec.name: hashlib.sha256() for spec in reference.signature.inputs}
    label_digest = hashlib.sha256()
    runs: list[CandidateRun] = []

    def is_active(index: int) -> bool:
        has_failed = index and runs and runs[index - 1].error
        return index == 0 or (candidates[index - 1].runnable and not has_failed)

    with closing(send_batches.answers(dataset, runners, is_active, sweep)) as answers:
        stream = _answered_batches(reference, answers)
        first = _first_batches(stream)
        first_batches = [each.batch.take(each.kept_rows) for each in first]
        first_answers = [rows(each.expected, list(each.kept_rows)) for each in first]
        on_first_batches(first_batches)
        layout = recognise(first_batches, first_answers)
        reference_run = ReferenceRun(reference.identity, layout, first_batches, first_answers)
        keep = min(metrics.WORST, _answers_to_keep(first[0]) // 2)
        runs += [
            CandidateRun(each.identity, each.mismatches, OutputStats(layout, keep))
            for each in candidates
        ]

        for answered in chain((first.popleft() for _ in range(len(first))), stream):
            for name, digest in digests.items():
                digest.update(wire.as_buffer(answered.batch.inputs[name]))
            label_digest.update(answered.batch.labels.astype("<i8").tobytes())
            decisions = _add_reference(reference_run, reference.signature, answered)
            for index, run in enumerate(runs):
                if is_active(index + 1):
                    actual = _add_candidate(
                        run, candidates[index], answered.replies[index], answered, decisions
                    )
                    if on_answer:
                        on_answer(index, answered.batch, answered.expected, actual)
            progress(reference_run.sample_count, dataset.size)

    joined = b"".join(digest.digest() for digest in digests.values())
    reference_run.data_sha256 = hashlib.sha256(joined).hexdigest()
    if reference_run.accuracy.count:
        reference_run.labels_sha256 = label_digest.hexdigest()
    for index, run in enumerate(runs, 1):
        run.sizes_answered = frozenset(sweep.sizes_answered[index])
    return reference_run, runs


def _answered_batches(
    reference: Runner, answers: Iterator[tuple[Batch, list[send_batches.PendingAnswer]]]
) -> Iterator[_AnsweredBatch]:
    """Wait for each batch's answers, and raise if the reference's lacks an output or a row."""
    for batch, (own, *pending) in answers:
        answer = own()
        require_arrays(reference, answer)
        for spec in reference.signature.outputs:
            if spec.name not in answer or answer[spec.name].shape[:1] != (len(batch),):
                fault = contract_fault(spec, answer.get(spec.name), len(batch))
                message = f"The reference {reference.identity} cannot be used: {fault}."
                raise ModelError(message, "Run: validate lint")
        expected = {spec.name: answer[spec.name] for spec in reference.signature.outputs}
        yield _AnsweredBatch(batch, expected, list(map(_reply, pending)), kept_rows=range(0))


def _reply(pending: send_batches.PendingAnswer) -> Arrays | ModelError:
    try:
        return pending()
    except ModelError as error:
        return error


def _answers_to_keep(answered: _AnsweredBatch) -> int:
    answer_bytes = sum(array.nbytes for array in answered.expected.values())
    return max(_MIN_KEPT_ANSWERS, _KEPT_ANSWER_BYTES * len(answered.batch) // max(answer_bytes, 1))


def _first_batches(stream: Iterator[_AnsweredBatch]) -> deque[_AnsweredBatch]:
    """Take the batches that hold the samples to keep."""
    first: deque[_AnsweredBatch] = deque()
    count, wanted = 0, _MAX_KEPT
    for answered in stream:
        batch = answered.batch
        if not first:
            fit_in_budget = _KEPT_INPUT_BYTES * len(batch) // max(batch.nbytes, 1)
            wanted = max(_MIN_KEPT, min(_MAX_KEPT, fit_in_budget))
        wanted = max(count + 1, min(wanted, _answers_to_keep(answered)))
        first.append(replace(answered, kept_rows=range(min(wanted - count, len(batch)))))
        count += len(batch)
        if count >= wanted:
            break
    if not first:
        raise InputError("The data hold no samples.")
    return first


def _add_reference(
    run: ReferenceRun, signature: Signature, answered: _AnsweredBatch
) -> Array | None:
    """Add a batch, and return the reference's decisions if they can be held against labels."""
    batch, expected = answered.batch, answered.expected
    run.sample_count += len(batch)
    for spec in signature.outputs:
        first, values = run.first_answers[0][spec.name][:1], expected[spec.name]
        if fault := contract_fault(spec, values, len(batch)):
            run.contract_faults.setdefault(spec.name, f"the reference: {fault}")
        spread = np.inf
        if first.shape[1:] == values.shape[1:]:
            spread = float(metrics.largest(output_diff.errors(first, values)).max())
        run.variation[spec.name] = max(run.variation.get(spec.name, 0), spread)

    deciding = run.layout.deciding
    if deciding is None or not expected[deciding].size:
        return None
    if run.layout.kinds[deciding] in output_kinds.CLASSES:
        run.class_count = expected[deciding].shape[1]
        if batch.labels.max() >= run.class_count:
            raise InputError(
                f"{batch.names[int(batch.labels.argmax())]} has the label {batch.labels.max()}, "
                f"and the model has {run.class_count} classes, counted from 0.",
                "Check that these are this model's data. In a folder, a subfolder's name is the "
                "label; --label-column none reads no labels from a folder or a file of rows. "
                "For a regression, pass --output-kind.",
            )
    decisions = output_kinds.decisions(expected[deciding])
    if len(decisions) != len(batch):  # It was a list, of one item in the first samples.
        return None
    run.accuracy.add(batch.labels, decisions)
    return decisions


def _add_candidate(
    run: CandidateRun,
    candidate: MatchedRunner,
    answer: Arrays | ModelError,
    answered: _AnsweredBatch,
    decisions: Array | None,
) -> Arrays:
    """Add a batch, and return the candidate's outputs that can be compared."""
    batch, expected = answered.batch, answered.expected
    if isinstance(answer, ModelError):
        run.error = f"on the {len(batch)} samples from {batch.names[0]}: {answer.message}"
        return {}
    actual = _comparable_outputs(run, candidate, answer, answered)

    @functools.cache
    def result_of(row: int) -> SampleResult:
        return SampleResult(batch.take([row]), rows(expected, [row]), rows(actual, [row]))

    run.first_samples += map(result_of, answered.kept_rows)
    run.stats.add(batch, expected, actual, result_of)
    deciding = run.stats.layout.deciding
    if decisions is not None and deciding in actual:
        own, other = actual[deciding], expected[deciding]
        if (own.dtype.kind, own.shape) == (other.dtype.kind, other.shape):
            run.accuracy.add(batch.labels, output_kinds.decisions(own), decisions)
    return actual


def _comparable_outputs(
    run: CandidateRun, candidate: MatchedRunner, answer: Arrays, answered: _AnsweredBatch
) -> dict[str, Array]:
    """Return the outputs that can be compared with the reference's, and record any fault."""
    comparable = {}
    for name, spec in candidate.outputs.items():
        actual, expected = answer.get(name), answered.expected[name]
        fault = contract_fault(spec, actual, len(answered.batch))
        rows_may_differ = not fault and run.stats.layout.rows_may_differ(name)
        if actual is not None and actual.shape != expected.shape and not rows_may_differ:
            fault = f"it returned {list(actual.shape)}, and the reference {list(expected.shape)}"
        elif actual is not None and actual.dtype.hasobject == expected.dtype.hasobject:
            comparable[name] = actual
        if fault:
            run.contract_faults.setdefault(name, fault)
    detections = run.stats.layout.detections
    if detections and not detections.can_read(comparable, answered.expected):
        shapes = {name: list(answer[name].shape) for name in detections.outputs if name in answer}
        if not run.contract_faults.keys() & set(detections.outputs):
            run.contract_faults[detections.boxes.output] = (
                f"its detections do not line up: {shapes}"
            )
    return comparable
