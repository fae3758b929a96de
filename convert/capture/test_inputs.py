"""The inputs that a conversion is tried on."""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, product
from typing import Any

import numpy as np

from triton_parity.convert.capture.branches.size_space import Shapes, SizeSpace
from triton_parity.core.datasets import synthetic
from triton_parity.core.datasets.batches import Dataset
from triton_parity.core.signature import Array, Arrays, TensorSpec

DATA_SAMPLES = 64
_SMALL_SAMPLE = 20_000
_MAX_LISTED = 8
_MIXED = "rows of mixed scale"
_SCALES: dict[str, Callable[[Array], Array]] = {
    "zeros": lambda x: x * 0,
    "small values": lambda x: x / 100,
    "values in 0..1": lambda x: np.abs(x) % 1,
    "values in 0..255": lambda x: np.floor(np.abs(x) * 256) % 256,
    "negative values": lambda x: -10 * np.abs(x),
    "large values": lambda x: x * 2000,
    _MIXED: lambda x: (x.T * 30.0 ** (np.arange(len(x)) % 3 - 1)).T,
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
    return synthetic.random_inputs(inputs, min(limit, 2), seed=0)


def of_shapes(inputs: Sequence[TensorSpec], shapes: Shapes, seed: int = 0) -> dict[str, Array]:
    """Random inputs of these shapes, which include the batch."""
    pairs = zip(inputs, shapes, strict=True)
    fixed = [replace(spec, shape=shape[1:], bounds=(), steps=()) for spec, shape in pairs]
    return synthetic.random_inputs(fixed, shapes[0][0], seed)


def describe(shapes: Iterable[Sequence[int]]) -> str:
    return f"the shape {', '.join(str(list(shape)) for shape in shapes)}"


def pad_ids(model: Any) -> set[int]:
    """0, and the token ids that the model or its configuration names as padding."""
    named = [
        getattr(owner, name, None)
        for module in model.modules()
        for owner in (module, vars(module).get("config"))
        for name in ("padding_idx", "pad_token_id", "pad_id", "pad_idx", "pad_index")
    ]
    return {0, *(each for each in named if type(each) is int)}


def listed_sizes(model: Any) -> set[int]:
    """The integers in the model's sets and dicts. A trace shows no sign of looking a size up."""
    tables = []
    for module in model.modules():
        code = getattr(inspect.getattr_static(module, "forward", None), "__code__", None)
        tables += [*vars(module).values(), *(code.co_consts if code else ())]
    kinds = (set, frozenset, dict)
    return {key for each in tables if type(each) in kinds for key in each if type(key) is int}


def probes(
    inputs: Sequence[TensorSpec],
    limit: int,
    data: Dataset | None,
    pads: Iterable[int] = (0,),
    listed: Iterable[int] = (),
) -> Iterator[Probe]:
    """Batch sizes, then variable sizes, then kinds of values, then the user's data."""
    seeds = iter(range(1, 1000))

    def draw(count: int, *at: float) -> dict[str, Array]:
        return synthetic.random_inputs(inputs, count, next(seeds), at or (0.1,))

    small = sum(map(math.prod, synthetic.shapes_between(inputs, 0.1).values())) < _SMALL_SAMPLE
    every = range(1, 17) if small else (1, 3)
    for size in sorted({*(size for size in every if size <= limit), limit}):
        yield Probe(f"a batch of {size}", draw(size))
    if any(-1 in spec.shape for spec in inputs):
        for at in ((0,), (1,), (0, 1), (1, 0), (0.02,), (0.37, 0.61), (0.5,), (0.73, 0.19)):
            arrays = draw(min(limit, 2) if max(at) < 1 else 1, *at)
            yield Probe(describe(array.shape for array in arrays.values()), arrays)
        for shapes in _chosen_shapes(inputs, listed):
            yield Probe(describe(shapes), of_shapes(inputs, shapes, next(seeds)), optional=True)
    odd = min(limit, 3)
    yield from _scaled(inputs, lambda by_row: draw(odd if by_row or small else 1))
    yield from _integers(draw(odd))
    yield from _padded(inputs, draw(odd, 0.37), pads)
    size = min(limit, 16)
    for batch in islice(data.batches(size), DATA_SAMPLES // size) if data else ():
        yield Probe(f"the data, from {batch.names[0]}", batch.inputs)


def at_shapes(inputs: Sequence[TensorSpec], shapes: Shapes, pads: Iterable[int]) -> Iterator[Probe]:
    """Every kind of values, at one shape."""
    arrays = of_shapes(inputs, shapes, seed=1)
    yield Probe(describe(shapes), arrays)
    yield from _scaled(inputs, lambda _: arrays)
    yield from _integers(arrays)
    yield from _padded(inputs, arrays, pads)


def _chosen_shapes(inputs: Sequence[TensorSpec], listed: Iterable[int]) -> list[Shapes]:
    """What evenly spread sizes miss: those that need no padding, `listed` ones, unequal ones."""
    space = SizeSpace(inputs, 1)
    axes = range(len(space.allowed))
    usual = space.moved((1,) * len(axes), axes, 0.1)
    # The size that can be halved most often, from the smaller ones where there is a choice.
    roundest = [max(sizes, key=lambda size: math.gcd(size, 64)) for sizes in space.allowed]
    points = [tuple(roundest)]
    reachable = [size for size in sorted(listed) if any(size in each for each in space.allowed)]
    for size in (224, *reachable[:_MAX_LISTED]):
        points.append(tuple(size if size in space.allowed[at] else roundest[at] for at in axes))
    for group in space.by_position:
        points.append(tuple(roundest[axis] if axis in group else usual[axis] for axis in axes))
    if len(space.by_input) > 1:
        points += [space.moved(usual, group, 0.3) for group in space.by_input]
    return [space.shapes(point) for point in dict.fromkeys(points)]


def _scaled(inputs: Sequence[TensorSpec], draw: Callable[[bool], Arrays]) -> Iterator[Probe]:
    """`draw` is told whether the change needs several rows."""
    floats = [spec.name for spec in inputs if spec.is_float and spec.values is None]
    for description, change in _SCALES.items() if floats else ():
        arrays = dict(draw(description == _MIXED))
        changed = {name: change(arrays[name]).astype(arrays[name].dtype) for name in floats}
        yield Probe(description, arrays | changed, optional=True)


def _integers(arrays: dict[str, Array]) -> Iterator[Probe]:
    for description, value in (("the lowest integers", np.min), ("the highest integers", np.max)):
        flat = {n: np.full_like(a, value(a)) for n, a in arrays.items() if a.dtype.kind in "iub"}
        if flat:
            yield Probe(description, arrays | flat, optional=True)


def _padded(
    inputs: Sequence[TensorSpec], arrays: dict[str, Array], pads: Iterable[int]
) -> Iterator[Probe]:
    """Sequences as a tokenizer pads them: on either side, with the pad id, and masks to match."""
    masks = [spec for spec in inputs if synthetic.is_mask(spec)]
    tokens = [s for s in inputs if s.dtype in ("INT32", "INT64") and len(s.shape) == 1]
    tokens = [spec for spec in tokens if spec not in masks]
    if not (masks or tokens):
        return
    for side, pad in product(("right", "left"), sorted(pads) if tokens else [0]):
        changed = {}
        for spec in (*masks, *tokens):
            array = arrays[spec.name]
            count, length = array.shape
            # Each row has some padding if it can, and at least one real position.
            lengths = np.maximum(length * np.arange(count, 0, -1) // (count + 1), 1)
            real = np.arange(length) < lengths[:, None]
            real = real if side == "right" else real[:, ::-1]
            low, high = spec.values or (0, 1)
            if spec in masks:
                mask = ~real if synthetic.marks_padding(spec) else real
                changed[spec.name] = mask.astype(array.dtype)
            elif low <= pad <= high:
                changed[spec.name] = np.where(real, array, pad).astype(array.dtype)
        with_id = f" with id {pad}" if tokens else ""
        yield Probe(f"{side} padding{with_id}", arrays | changed, optional=True)
