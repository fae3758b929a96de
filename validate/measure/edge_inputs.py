"""Inputs that the signature allows and the data may lack: the ends of each size, and padding.

They are made from the data's first samples, by cutting them short or repeating them.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from triton_parity.core.datasets import batches, synthetic
from triton_parity.core.datasets.batches import Batch, Dataset
from triton_parity.core.signature import Array, Signature, TensorSpec
from triton_parity.runtime.runner import Runner
from triton_parity.validate.kinds import padding
from triton_parity.validate.measure.edge_texts import is_text, run_together

Shapes = dict[str, tuple[int, ...]]

MAX_SAMPLES = 16
_MIN_SAMPLES = 2
_IN_ONE_BATCH = 4
_TARGET_VALUES = 1 << 19  # Of all samples of one size together.
_MAX_VALUES = 1 << 26  # A sample with more than this is not made.
# Where each input's first and second variable sizes lie between their bounds.
_ENDS = {
    "the smallest size": (0.0,),
    "the largest size": (1.0,),
    "the first size smallest and the next largest": (0.0, 1.0),
    "the first size largest and the next smallest": (1.0, 0.0),
}
_PADDING = "padding"
_FULL = "the full length"


@dataclass(frozen=True)
class Edge:
    title: str  # Such as "the largest size, [3, 256, 256]".
    batch: Batch | None
    skipped: str = ""  # Why there is no batch.

    @property
    def dataset(self) -> Dataset:
        made = [self.batch] if self.batch else []
        return Dataset(self.title, sum(map(len, made)), lambda: iter(made))


def unknown_bounds(signature: Signature) -> list[str]:
    """Return the inputs that have a variable size, and do not say how far it may vary."""
    return [spec.name for spec in signature.inputs if -1 in spec.shape and not spec.bounds]


def edges(reference: Runner, first_batches: Sequence[Batch]) -> list[Edge]:
    """Return each edge that the first batches do not already cover."""
    made = list(_made_from(reference.signature, first_batches))
    identity = reference.identity
    if identity.fixed_data is None:
        return made
    stored = identity.fixed_edges() if identity.fixed_edges else {}
    reason = "the reference holds no answers for it"
    missing = [Edge(each.title, None, reason) for each in made if each.title not in stored]
    return [*(Edge(title, batch) for title, batch in stored.items()), *missing]


def _made_from(signature: Signature, first_batches: Sequence[Batch]) -> Iterator[Edge]:
    first = first_batches[0]
    alike = [each for each in first_batches if each.form == first.form or is_text(signature, each)]
    source = batches.join(list(islice(batches.rebatch(alike, 1), MAX_SAMPLES)))
    if not all(array.size for array in source.inputs.values()):
        return
    masks = padding.mask_inputs(signature, source.inputs)
    seen = [
        {name: array.shape[1:] for name, array in batch.inputs.items()} for batch in first_batches
    ]
    # A size beyond an unknown bound can crash a server, so none is guessed.
    if any(spec.bounds for spec in signature.inputs) and not unknown_bounds(signature):
        for words, shapes in _sizes_to_try(signature, seen[0]).items():
            if shapes not in seen:
                seen.append(shapes)
                yield _resized(words, signature, source, shapes, masks)
    if len(source) == 1 and signature.batch_limit > 1:
        yield from _in_one_batch(signature, first_batches)
    # Short texts that are padded to a fixed length leave most of its positions untried.
    if is_text(signature, source) and all(-1 not in spec.shape for spec in signature.inputs):
        yield _resized(_FULL, signature, source, seen[0], masks)
    has_padding = any(
        not padding.real_tokens(spec, batch.inputs[spec.name]).all()
        for spec in masks
        for batch in first_batches
    )
    if masks and not has_padding and source.inputs[masks[0].name].shape[1] > 1:
        yield Edge(_PADDING, _padded(source, masks))


def _in_one_batch(signature: Signature, first_batches: Sequence[Batch]) -> Iterator[Edge]:
    """Cut samples to one size. Clips that each have their own would never share a request."""
    count = min(signature.batch_limit, _IN_ONE_BATCH)
    singles = list(islice(batches.rebatch(first_batches, 1), count))
    if len(singles) < _MIN_SAMPLES:
        return
    inputs = {}
    for spec in signature.inputs:
        arrays = [each.inputs[spec.name] for each in singles]
        common = np.min([array.shape for array in arrays], axis=0)
        inputs[spec.name] = np.concatenate([array[*map(slice, common)] for array in arrays])
    names = (f"{each.names[0]} in one batch with others" for each in singles)
    yield Edge("a batch of different samples", Batch.unlabelled(inputs, names))


def _sizes_to_try(signature: Signature, of_data: Shapes) -> dict[str, Shapes]:
    sizes = {
        words: synthetic.shapes_between(signature.inputs, *fractions)
        for words, fractions in _ENDS.items()
    }
    # Data and bounds are mostly round numbers, and strides and padding go wrong at the others.
    sizes["a size next to the data's"] = {
        spec.name: tuple(map(_next_size, of_data[spec.name], spec.sizes))
        for spec in signature.inputs
    }
    return sizes


def _next_size(size: int, allowed: range) -> int:
    neighbours = (size + allowed.step, size - allowed.step)
    return next((each for each in neighbours if each in allowed), size)


def _resized(
    words: str, signature: Signature, source: Batch, shapes: Shapes, masks: Sequence[TensorSpec]
) -> Edge:
    varying = dict.fromkeys(
        str(list(shapes[spec.name]))
        for spec in signature.inputs
        if spec.bounds or (words == _FULL and len(spec.shape) == 1 and spec.shape != (1,))
    )
    title = f"{words}, {' and '.join(varying)}"
    values = sum(map(math.prod, shapes.values()))
    if values > _MAX_VALUES:
        return Edge(title, None, "one sample would be too large")
    count = min(len(source), max(_MIN_SAMPLES, _TARGET_VALUES // max(values, 1)))
    source = source.take(range(count))
    if is_text(signature, source):
        inputs = run_together(signature, source, shapes)
    else:
        inputs = {
            spec.name: _repeated(spec, source, shapes[spec.name], masks)
            for spec in signature.inputs
        }
    made = Batch.unlabelled(inputs, (f"{name} at {words}" for name in source.names))
    return Edge(title, _without_repeats(made))


def _repeated(
    spec: TensorSpec, source: Batch, shape: tuple[int, ...], masks: Sequence[TensorSpec]
) -> Array:
    array = source.inputs[spec.name]
    for axis, size in enumerate(shape, 1):
        if spec.shape[axis - 1] == -1:
            array = _repeat_along(array, axis, size, _real_positions(source, masks, array, axis))
    return array


def _without_repeats(batch: Batch) -> Batch:
    """Samples that were cut short are often equal, and a repeat adds nothing to the evidence."""
    first_rows: dict[tuple[bytes, ...], int] = {}
    for row in range(len(batch)):
        first_rows.setdefault(tuple(array[row].tobytes() for array in batch.inputs.values()), row)
    if len(first_rows) < _MIN_SAMPLES:  # Some faults show only in a batch of several.
        return batch.take(range(min(len(batch), _MIN_SAMPLES)))
    return batch.take(first_rows.values())


def _real_positions(source: Batch, masks: Sequence[TensorSpec], array: Array, axis: int) -> Array:
    """Return, for each sample, which positions along this axis are not padding."""
    for spec in masks:
        real = padding.real_tokens(spec, source.inputs[spec.name])
        if axis == 1 and real.shape[1] == array.shape[1]:
            return np.asarray(real | ~real.any(1, keepdims=True))
    return np.ones((len(array), array.shape[axis]), bool)


def _repeat_along(array: Array, axis: int, size: int, real: Array) -> Array:
    rows = zip(array, real, strict=True)
    return np.stack([row.take(np.resize(np.flatnonzero(own), size), axis - 1) for row, own in rows])


def _padded(source: Batch, masks: Sequence[TensorSpec]) -> Batch:
    """Mark the end of each sample as padding, by a different amount for each."""
    inputs = dict(source.inputs)
    for spec in masks:
        count, length = inputs[spec.name].shape
        lengths = np.linspace(max(length // 4, 1), length - 1, count).astype(int)
        real = np.arange(length) < lengths[:, None]
        mask = ~real if synthetic.marks_padding(spec) else real
        inputs[spec.name] = mask.astype(inputs[spec.name].dtype)
    return Batch.unlabelled(inputs, (f"{name} with padding" for name in source.names))
