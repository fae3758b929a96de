"""Generating the test inputs on which a saved file must equal the model."""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, islice, product
from typing import Any

import numpy as np

from triton_parity.convert.capture.branches.size_space import Shapes, SizeSpace
from triton_parity.core.datasets import synthetic
from triton_parity.core.datasets.batches import Dataset
from triton_parity.core.signature import Array, Arrays, TensorSpec

DATA_SAMPLES = 64
# How far between its bounds a variable size lies in most test inputs: 0 is the least, 1 the most.
USUAL_FRACTION = 0.1
# The fractions that are tested. A pair gives the first two variable dimensions different sizes.
_FRACTIONS = ((0,), (1,), (0, 1), (1, 0), (0.02,), (0.37, 0.61), (0.5,), (0.73, 0.19))
# Samples with fewer elements than this are cheap enough to test at more batch sizes.
_SMALL_SAMPLE = 20_000
_MAX_LISTED_SIZES = 8
_COMMON_IMAGE_SIDE = 224
_VALUE_RANGES: dict[str, Callable[[Array], Array]] = {
    "zeros": lambda x: x * 0,
    "small values": lambda x: x / 100,
    "values in 0..1": lambda x: np.abs(x) % 1,
    "values in 0..255": lambda x: np.floor(np.abs(x) * 256) % 256,
    "negative values": lambda x: -10 * np.abs(x),
    "large values": lambda x: x * 2000,
}


@dataclass(frozen=True)
class TestInput:
    description: str
    arrays: dict[str, Array]
    optional: bool = False  # Whether to drop it if the model itself rejects it.
    tests_batch_size: bool = False  # Whether it has ordinary values, and only its row count is new.

    @property
    def batch_size(self) -> int:
        return len(next(iter(self.arrays.values())))


def example(inputs: Sequence[TensorSpec], limit: int) -> dict[str, Array]:
    """Return the batch to trace. It has two rows if allowed: a size of 1 can become a constant."""
    return synthetic.random_inputs(inputs, min(limit, 2), seed=0)


def of_shapes(inputs: Sequence[TensorSpec], shapes: Shapes, seed: int = 0) -> dict[str, Array]:
    """Return random inputs of these shapes, which include the batch."""
    pairs = zip(inputs, shapes, strict=True)
    fixed = [replace(spec, shape=shape[1:], bounds=(), steps=()) for spec, shape in pairs]
    return synthetic.random_inputs(fixed, shapes[0][0], seed)


def describe(shapes: Iterable[Sequence[int]]) -> str:
    return f"the shape {', '.join(str(list(shape)) for shape in shapes)}"


def for_model(
    model: Any, inputs: Sequence[TensorSpec], limit: int, data: Dataset | None
) -> Iterator[TestInput]:
    """Yield tests of batch sizes, then of variable sizes, then of values, then the user's data."""
    seeds = count(1)

    def draw(rows: int, fractions: Sequence[float] = (USUAL_FRACTION,)) -> dict[str, Array]:
        return synthetic.random_inputs(inputs, rows, next(seeds), fractions)

    usual_shapes = synthetic.shapes_between(inputs, USUAL_FRACTION).values()
    is_small = sum(map(math.prod, usual_shapes)) < _SMALL_SAMPLE
    batch_sizes = range(1, 17) if is_small else (1, 3)
    for size in sorted({min(size, limit) for size in batch_sizes} | {limit}):
        yield TestInput(f"a batch of {size}", draw(size), tests_batch_size=True)
    if any(-1 in spec.shape for spec in inputs):
        for fractions in _FRACTIONS:
            arrays = draw(min(limit, 2) if max(fractions) < 1 else 1, fractions)
            yield TestInput(describe(array.shape for array in arrays.values()), arrays)
        for shapes in _special_shapes(inputs, _listed_sizes(model)):
            yield TestInput(describe(shapes), of_shapes(inputs, shapes, next(seeds)), optional=True)
    few_rows = min(limit, 3)
    yield from _float_values(inputs, lambda mixed: draw(few_rows if mixed or is_small else 1))
    yield from _extreme_integers(draw(few_rows))
    yield from _padding(model, inputs, draw(few_rows, (0.37,)))
    if data:
        size = min(limit, 16)
        for batch in islice(data.batches(size), DATA_SAMPLES // size):
            yield TestInput(f"the data, from {batch.names[0]}", batch.inputs)


def at_shapes(model: Any, inputs: Sequence[TensorSpec], shapes: Shapes) -> Iterator[TestInput]:
    """Yield the tests of values, all with these shapes."""
    arrays = of_shapes(inputs, shapes, seed=1)
    yield TestInput(describe(shapes), arrays)
    yield from _float_values(inputs, lambda _: arrays)
    yield from _extreme_integers(arrays)
    yield from _padding(model, inputs, arrays)


def _listed_sizes(model: Any) -> set[int]:
    """Return the integers in the model's sets and dicts. A trace cannot see `size in {...}`."""
    values = []
    for module in model.modules():
        code = getattr(inspect.getattr_static(module, "forward", None), "__code__", None)
        values += [*vars(module).values(), *(code.co_consts if code else ())]
    tables = [value for value in values if type(value) in (set, frozenset, dict)]
    return {key for table in tables for key in table if type(key) is int}


def _special_shapes(inputs: Sequence[TensorSpec], listed: Iterable[int]) -> list[Shapes]:
    """Return shapes that evenly spread sizes miss: with round, `listed` or unequal sizes."""
    space = SizeSpace(inputs, batch_limit=1)
    axes = range(len(space.allowed))
    usual = space.moved((1,) * len(axes), axes, USUAL_FRACTION)
    # The smallest size that can be halved most often, up to six times. It needs no padding.
    roundest = [max(sizes, key=lambda size: math.gcd(size, 64)) for sizes in space.allowed]
    points = [tuple(roundest)]
    reachable = [size for size in sorted(listed) if any(size in each for each in space.allowed)]
    for size in (_COMMON_IMAGE_SIDE, *reachable[:_MAX_LISTED_SIZES]):
        points.append(tuple(size if size in space.allowed[i] else roundest[i] for i in axes))
    for group in space.by_position:
        points.append(tuple(roundest[axis] if axis in group else usual[axis] for axis in axes))
    if len(space.by_input) > 1:
        points += [space.moved(usual, group, 0.3) for group in space.by_input]
    return [space.shapes(point) for point in dict.fromkeys(points)]


def _float_values(
    inputs: Sequence[TensorSpec], draw: Callable[[bool], dict[str, Array]]
) -> Iterator[TestInput]:
    """Yield the float inputs in each range. `draw` is passed True if several rows are needed."""
    floats = [spec.name for spec in inputs if spec.is_float and spec.values is None]
    if not floats:
        return
    for description, change in (*_VALUE_RANGES.items(), ("rows of mixed scale", _mix_scales)):
        arrays = draw(change is _mix_scales)
        changed = {name: change(arrays[name]).astype(arrays[name].dtype) for name in floats}
        yield TestInput(description, arrays | changed, optional=True)


def _mix_scales(batch: Array) -> Array:
    """Multiply the rows by 1/30, 1 and 30 in turn."""
    return np.transpose(batch.T * 30.0 ** (np.arange(len(batch)) % 3 - 1))


def _extreme_integers(arrays: dict[str, Array]) -> Iterator[TestInput]:
    integers = {name: array for name, array in arrays.items() if array.dtype.kind in "iub"}
    if not integers:
        return
    for description, pick in (("the lowest integers", np.min), ("the highest integers", np.max)):
        constant = {name: np.full_like(array, pick(array)) for name, array in integers.items()}
        yield TestInput(description, arrays | constant, optional=True)


def _padding(model: Any, inputs: Sequence[TensorSpec], arrays: Arrays) -> Iterator[TestInput]:
    """Yield sequences padded as by a tokenizer: on either side, with each pad id, and masked."""
    masks = [spec for spec in inputs if synthetic.is_mask(spec)]
    integers = [spec for spec in inputs if spec.dtype in ("INT32", "INT64")]
    tokens = [spec for spec in integers if len(spec.shape) == 1 and spec not in masks]
    if not (masks or tokens):
        return
    for side, pad_id in product(("right", "left"), sorted(_pad_ids(model)) if tokens else [0]):
        padded = {
            spec.name: _pad(spec, arrays[spec.name], pad_id, on_left=side == "left")
            for spec in (*masks, *tokens)
        }
        with_id = f" with id {pad_id}" if tokens else ""
        yield TestInput(f"{side} padding{with_id}", {**arrays, **padded}, optional=True)


def _pad_ids(model: Any) -> set[int]:
    """Return 0, and the token ids that the model or its configuration names as padding."""
    named = [
        getattr(owner, name, None)
        for module in model.modules()
        for owner in (module, vars(module).get("config"))
        for name in ("padding_idx", "pad_token_id", "pad_id", "pad_idx", "pad_index")
    ]
    return {0, *(each for each in named if type(each) is int)}


def _pad(spec: TensorSpec, array: Array, pad_id: int, *, on_left: bool) -> Array:
    """Pad every row of tokens or of a mask, but leave each at least one real position."""
    rows, length = array.shape
    lengths = np.maximum(length * np.arange(rows, 0, -1) // (rows + 1), 1)
    is_real = np.arange(length) < lengths[:, None]
    if on_left:
        is_real = is_real[:, ::-1]
    if synthetic.is_mask(spec):
        return np.array(~is_real if synthetic.marks_padding(spec) else is_real, array.dtype)
    low, high = spec.values or (0, 1)
    return np.where(is_real, array, pad_id).astype(array.dtype) if low <= pad_id <= high else array
