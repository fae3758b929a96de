"""The one pass over the data: all models get the same tensors, and differences are tallied."""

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
from triton_parity.runtime.runner import Runner, rows
from triton_parity.validate.measure import metrics, output_kinds, send_batches
from triton_parity.validate.measure.match_tensors import Paired
from triton_parity.validate.measure.metrics import Accuracy, Tally
from triton_parity.validate.reports.report import Exhibit

Progress = Callable[[int, int | None], None]

# The first samples are kept, for the twin and for the batching checks. Large ones cost more to
# run and average over more values, so fewer are needed.
KEPT_MOST, KEPT_LEAST, KEPT_BYTES = 128, 32, 4 << 20


def silent(_done: int, _total: int | None) -> None:
    """The Progress that shows nothing."""


@dataclass
class Side:
    """What has been seen of one candidate."""

    model: Paired
    tallies: dict[str, Tally] = field(default_factory=dict)
    accuracy: Accuracy = field(default_factory=Accuracy)
    first: list[Exhibit] = field(default_factory=list)
    faults: dict[str, str] = field(default_factory=dict)
    error: str | None = None
    # The batch sizes at which it has answered in the sweep.
    swept: set[int] = field(default_factory=set)

    @property
    def worst(self) -> list[Exhibit]:
        kept = [e for t in self.tallies.values() for w in t.exhibits.values() for e in w.items]
        return list({each.sample.names: each for each in kept}.values())


@dataclass
class Measurements:
    sides: list[Side]
    count: int = 0
    kinds: dict[str, str] = field(default_factory=dict)
    accuracy: Accuracy = field(default_factory=Accuracy)
    classes: int | None = None
    first: list[Batch] = field(default_factory=list)
    first_answers: list[dict[str, Array]] = field(default_factory=list)
    faults: dict[str, str] = field(default_factory=dict)
    sha256: str = ""
    # For each output, how far any answer lies from the first.
    variation: dict[str, float] = field(default_factory=dict)


def contract_fault(spec: TensorSpec, array: Array | None, count: int) -> str | None:
    """How an answer departs from what the model's config declares."""
    if array is None:
        return f"'{spec.name}' is missing from the reply"
    if not fits(array.shape, (count, *spec.shape)) or triton_type(array.dtype) != spec.dtype:
        return (
            f"for {count} sample(s) it returned {triton_type(array.dtype)} {list(array.shape)}, "
            f"and declares {spec} for each"
        )
    return None


def measure(
    reference: Runner,
    candidates: Sequence[Paired],
    dataset: Dataset,
    *,
    classes: int,
    kinds: Mapping[str, str],
    progress: Progress,
    on_first: Callable[[list[Batch]], None],
) -> Measurements:
    """`on_first` is called once, as soon as the kept samples are known."""
    runners: list[Runner] = [reference, *candidates]
    sweep = send_batches.Sweep.plan(runners, dataset.size, after=KEPT_MOST)
    found = Measurements([Side(c, swept=sweep.answered[at]) for at, c in enumerate(candidates, 1)])
    digests = {spec.name: hashlib.sha256() for spec in reference.signature.inputs}
    room: int | None = None

    def active(at: int) -> bool:
        return not at or (found.sides[at - 1].model.runnable and not found.sides[at - 1].error)

    with closing(send_batches.answers(dataset, runners, active, sweep)) as answers:
        for batch, getters in answers:
            expected = _reference_answer(found, reference, batch, getters[0]())
            if room is None:
                found.kinds = output_kinds.kinds_of(reference.signature, expected, classes, kinds)
                room = max(
                    KEPT_LEAST, min(KEPT_MOST, KEPT_BYTES * len(batch) // max(batch.nbytes, 1))
                )
            keep = range(min(room, len(batch)))
            if keep:
                found.first.append(batch.take(keep))
                found.first_answers.append(rows(expected, list(keep)))
                room -= len(keep)
                if not room:
                    on_first(found.first)
            for name, digest in digests.items():
                digest.update(wire.as_buffer(batch.inputs[name]))
            decided = _add_reference(found, batch, expected)
            for at, side in enumerate(found.sides, 1):
                try:
                    if active(at):
                        _add_candidate(side, found, batch, expected, getters[at](), decided, keep)
                except ModelError as error:
                    side.error = (
                        f"from {batch.names[0]} on, in a batch of {len(batch)}: {error.message}"
                    )
            found.count += len(batch)
            progress(found.count, dataset.size)
    if not found.count:
        raise InputError("The data hold no samples.")
    if room:
        on_first(found.first)
    found.sha256 = hashlib.sha256(b"".join(d.digest() for d in digests.values())).hexdigest()
    return found


def _reference_answer(
    found: Measurements, reference: Runner, batch: Batch, answer: dict[str, Array]
) -> dict[str, Array]:
    for spec in reference.signature.outputs:
        if fault := contract_fault(spec, answer.get(spec.name), len(batch)):
            if spec.name not in answer or answer[spec.name].shape[:1] != (len(batch),):
                raise ModelError(
                    f"The reference {reference.identity} cannot be used: {fault}.",
                    "Run: validate lint",
                )
            found.faults.setdefault(spec.name, f"the reference: {fault}")
    return answer


def _add_reference(found: Measurements, batch: Batch, expected: Arrays) -> Array | None:
    for name, values in expected.items():
        first = found.first_answers[0][name][:1]
        same_shape = first.shape[1:] == values.shape[1:]
        spread = (
            float(metrics.largest(output_diff.errors(first, values)).max())
            if same_shape
            else np.inf
        )
        found.variation[name] = max(found.variation.get(name, 0), spread)
    deciding = output_kinds.deciding_output(expected, found.kinds)
    if deciding is None:
        return None
    if found.kinds[deciding] in output_kinds.CLASSES:
        found.classes = expected[deciding].shape[1]
        if batch.labels.max() >= expected[deciding].shape[1]:
            raise InputError(
                f"{batch.names[int(batch.labels.argmax())]} has the label {batch.labels.max()}, "
                f"and the model has {found.classes} classes, counted from 0.",
                "Check that these are this model's data. For a regression, pass --output-kind.",
            )
    decided = output_kinds.decisions(expected[deciding])
    found.accuracy.add(batch.labels, decided)
    return decided


def _add_candidate(
    side: Side,
    found: Measurements,
    batch: Batch,
    expected: Arrays,
    answer: Arrays,
    decided: Array | None,
    keep: range,
) -> None:
    usable = {}
    for name, spec in side.model.outputs.items():
        array = answer.get(name)
        fault = contract_fault(spec, array, len(batch))
        if array is not None and array.shape != expected[name].shape:
            fault = (
                f"it returned {list(array.shape)}, and the reference {list(expected[name].shape)}"
            )
        elif array is not None and array.dtype.hasobject == expected[name].dtype.hasobject:
            usable[name] = array
        if fault:
            side.faults.setdefault(name, fault)

    def exhibit(row: int) -> Exhibit:
        return Exhibit(batch.take([row]), rows(expected, [row]), rows(usable, [row]))

    side.first += map(exhibit, keep)
    for name, array in usable.items():
        side.tallies.setdefault(name, Tally(found.kinds[name])).add(
            batch, expected[name], array, exhibit
        )
    deciding = output_kinds.deciding_output(expected, found.kinds)
    if deciding in usable and usable[deciding].dtype.kind == expected[deciding].dtype.kind:
        side.accuracy.add(batch.labels, output_kinds.decisions(usable[deciding]), decided)
