"""The inputs that a conversion is tried on."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from triton_parity.core import samples
from triton_parity.core.samples import Dataset
from triton_parity.core.signature import Array, TensorSpec

DATA_SAMPLES = 64
_SMALL_SAMPLE = 20_000
_SCALES: dict[str, Callable[[Array], Array]] = {
    "zeros": lambda x: x * 0,
    "small values": lambda x: x / 100,
    "values in 0..1": lambda x: np.abs(x) % 1,
    "values in 0..255": lambda x: np.floor(np.abs(x) * 256) % 256,
    "negative values": lambda x: -10 * np.abs(x),
    "large values": lambda x: x * 2000,
    "rows of mixed scale": lambda x: (x.T * 30.0 ** (np.arange(len(x)) % 3 - 1)).T,
}


@dataclass(frozen=True)
class Probe:
    """An `optional` probe is dropped if the model itself rejects it."""

    description: str
    inputs: dict[str, Array]
    optional: bool = False

    def __len__(self) -> int:
        return len(next(iter(self.inputs.values())))


def example(inputs: Sequence[TensorSpec], limit: int) -> dict[str, Array]:
    """What is traced. A batch of one would let its size be mistaken for a constant."""
    return samples.random_inputs(inputs, min(limit, 2), seed=0)


def probes(inputs: Sequence[TensorSpec], limit: int, data: Dataset | None) -> Iterator[Probe]:
    seeds = iter(range(1, 1000))

    def draw(count: int, *at: float) -> dict[str, Array]:
        return samples.random_inputs(inputs, count, next(seeds), at or (0.1,))

    elements = sum(map(math.prod, samples.shapes_between(inputs, 0.1).values()))
    every = range(1, 17) if elements < _SMALL_SAMPLE else (1, 3)
    odd = min(limit, 3)
    for size in sorted({*(size for size in every if size <= limit), limit}):
        yield Probe(f"a batch of {size}", draw(size))
    if any(-1 in spec.shape for spec in inputs):
        for at in ((0,), (1,), (0, 1), (1, 0), (0.02,), (0.37, 0.61), (0.5,), (0.73, 0.19)):
            arrays = draw(min(limit, 2) if max(at) < 1 else 1, *at)
            shapes = ", ".join(str(list(array.shape)) for array in arrays.values())
            yield Probe(f"the shape {shapes}", arrays)
    for description, change in _SCALES.items():
        arrays = draw(odd if "rows" in description or elements < _SMALL_SAMPLE else 1)
        floats = [s.name for s in inputs if s.dtype.startswith("FP") and s.values is None]
        if floats:
            changed = {name: change(arrays[name]).astype(arrays[name].dtype) for name in floats}
            yield Probe(description, arrays | changed, optional=True)
    for description, value in (("the lowest integers", np.min), ("the highest integers", np.max)):
        arrays = draw(odd)
        flat = {n: np.full_like(a, value(a)) for n, a in arrays.items() if a.dtype.kind in "iub"}
        if flat:
            yield Probe(description, arrays | flat, optional=True)
    size = min(limit, 16)
    for batch in islice(data.batches(size), DATA_SAMPLES // size) if data else ():
        yield Probe(f"the data, from {batch.names[0]}", batch.inputs)
