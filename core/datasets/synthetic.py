"""Repeatable random inputs for a signature, for when no data are given."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from triton_parity.core.datasets.batches import Batch, Dataset, DataSpec
from triton_parity.core.signature import Array, TensorSpec

# How far a variable dimension lies between its bounds: by default, and in successive batches.
TYPICAL_FRACTION = 0.25
_FRACTIONS = (TYPICAL_FRACTION, 0.0, 1.0, 0.1, 0.5)
_BATCH_SIZE = 16
# A generated data set has about _TARGET_ELEMENTS values, within these numbers of samples.
_TARGET_ELEMENTS = 1 << 21
_MIN_SAMPLES = 32
_MAX_SAMPLES = 256


def shapes_between(inputs: Sequence[TensorSpec], *fractions: float) -> dict[str, tuple[int, ...]]:
    """Return a shape for each input, with each variable size a fraction of the way up its range.

    An input's nth variable dimension takes the nth fraction, or the last. So tokens and their
    mask get one length, while height and width can differ.
    """
    shapes = {}
    for spec in inputs:
        sizes, variable = [], 0
        for allowed in spec.sizes:
            fraction = fractions[min(variable, len(fractions) - 1)]
            sizes.append(allowed[round((len(allowed) - 1) * fraction)])
            if len(allowed) > 1:
                variable += 1
        shapes[spec.name] = tuple(sizes)
    return shapes


def random_inputs(
    inputs: Sequence[TensorSpec],
    count: int,
    seed: int = 0,
    fractions: Sequence[float] = (TYPICAL_FRACTION,),
) -> dict[str, Array]:
    """Return `count` random samples. `fractions` choose the shapes, as in `shapes_between`."""
    rng = np.random.default_rng(seed)
    shapes = shapes_between(inputs, *fractions)
    return {spec.name: _draw(spec, (count, *shapes[spec.name]), rng) for spec in inputs}


def is_mask(spec: TensorSpec) -> bool:
    """Return whether an input tells a sequence's real positions from its padding."""
    return "mask" in spec.name.lower() and len(spec.shape) == 1 and spec.values in (None, (0, 1))


def marks_padding(mask: TensorSpec) -> bool:
    """Return whether a mask is true at the padding, as torch's `key_padding_mask` is."""
    return mask.dtype == "BOOL" and "pad" in mask.name.lower()


def _draw(spec: TensorSpec, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    dtype = spec.numpy_type
    if dtype.kind == "O":
        words = [f"text {n}".encode() for n in rng.integers(1000, size=math.prod(shape))]
        return np.array(words, dtype).reshape(shape)
    if is_mask(spec):
        # Padded sequences: ones, then zeros. The first has no padding.
        lengths = rng.integers(1, shape[1] + 1, (shape[0], 1))
        lengths[0] = shape[1]
        real = np.arange(shape[1]) < lengths
        return np.asarray(~real if marks_padding(spec) else real, dtype)
    if dtype.kind == "f":
        floats = rng.uniform(*spec.values, shape) if spec.values else rng.normal(size=shape)
        return floats.astype(dtype)
    default_range = (0, 255) if spec.dtype == "UINT8" else (0, 1)
    low, high = spec.values or default_range
    return rng.integers(low, high, shape, endpoint=True).astype(dtype)


def generated(data_spec: DataSpec) -> Dataset:
    """Return a data set of repeatable random inputs, with fewer samples if they are large."""
    inputs = data_spec.signature.inputs
    elements = sum(math.prod(shape) for shape in shapes_between(inputs, 0.5).values())
    affordable = _TARGET_ELEMENTS // max(elements, 1)
    size = data_spec.limit or max(_MIN_SAMPLES, min(_MAX_SAMPLES, affordable))

    def read() -> Iterator[Batch]:
        for step, start in enumerate(range(0, size, _BATCH_SIZE)):
            rows = range(start, min(start + _BATCH_SIZE, size))
            fraction = _FRACTIONS[step % len(_FRACTIONS)]
            arrays = random_inputs(inputs, len(rows), seed=100 + step, fractions=(fraction,))
            yield Batch.unlabelled(arrays, (f"random[{row}]" for row in rows))

    return Dataset("random inputs", size, read, generated=True)
