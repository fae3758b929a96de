"""Repeatable random inputs for a signature, for when no data are given."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from triton_parity.core.datasets.batches import Batch, Dataset, DataSpec
from triton_parity.core.signature import Array, TensorSpec


def shapes_between(inputs: Sequence[TensorSpec], *fractions: float) -> dict[str, tuple[int, ...]]:
    """A shape for each input, this far between its bounds.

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
    inputs: Sequence[TensorSpec], count: int, seed: int = 0, at: Sequence[float] = (0.25,)
) -> dict[str, Array]:
    rng = np.random.default_rng(seed)
    shapes = shapes_between(inputs, *at)
    return {spec.name: _draw(spec, (count, *shapes[spec.name]), rng) for spec in inputs}


def is_mask(spec: TensorSpec) -> bool:
    """Whether an input tells a sequence's real positions from its padding."""
    return "mask" in spec.name.lower() and len(spec.shape) == 1 and spec.values in (None, (0, 1))


def marks_padding(mask: TensorSpec) -> bool:
    """Whether a mask is true at the padding, as torch's `key_padding_mask` is."""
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
        return (rng.uniform(*spec.values, shape) if spec.values else rng.normal(size=shape)).astype(
            dtype
        )
    low, high = spec.values or ((0, 255) if spec.dtype == "UINT8" else (0, 1))
    return rng.integers(low, high, shape, endpoint=True).astype(dtype)


def generated(wanted: DataSpec) -> Dataset:
    """Repeatable random inputs: fewer of them where a sample is large."""
    inputs = wanted.signature.inputs
    elements = sum(math.prod(shape) for shape in shapes_between(inputs, 0.5).values())
    size = wanted.limit or max(32, min(256, (1 << 21) // max(elements, 1)))

    def read() -> Iterator[Batch]:
        for step, start in enumerate(range(0, size, 16)):
            rows = range(start, min(start + 16, size))
            at = (0.25, 0.0, 1.0, 0.1, 0.5)[step % 5]
            arrays = random_inputs(inputs, len(rows), seed=100 + step, at=(at,))
            yield Batch.unlabelled(arrays, (f"random[{row}]" for row in rows))

    return Dataset("random inputs", size, read, generated=True)
