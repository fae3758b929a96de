"""The input shapes that a signature allows, as a space to search."""

import itertools
import math
import random
import re
from collections.abc import Iterable, Iterator, Sequence

from triton_parity.core.signature import TensorSpec

# Each input's shape, with the batch.
Shapes = tuple[tuple[int, ...], ...]
# A point has a size for each variable dimension, the batch first.
Point = tuple[int, ...]
MAX_SIZES = 2048


def _leader(spec: TensorSpec, inputs: Sequence[TensorSpec]) -> TensorSpec:
    """The input whose variable sizes this one shares: a mask has those of its tokens."""
    companion = re.compile("mask|type|segment|position", re.IGNORECASE)
    if not companion.search(spec.name):
        return spec
    alike = [s for s in inputs if s.bounds == spec.bounds and not companion.search(s.name)]
    before = [other for other in alike if inputs.index(other) < inputs.index(spec)]
    named = [other for other in alike if other.name[:3] == spec.name[:3]]
    return next(iter(named + before[::-1] + alike), spec)


class SizeSpace:
    """`allowed` has the sizes of each variable dimension, the batch first."""

    def __init__(self, inputs: Sequence[TensorSpec], batch_limit: int) -> None:
        self._inputs = inputs
        self.allowed = [range(1, batch_limit + 1)]
        axes: dict[tuple[str, int], int] = {}
        # For each input, the axis of each of its variable dimensions.
        self._axes: list[dict[int, int]] = []
        for spec in inputs:
            variable = [dim for dim, size in enumerate(spec.shape) if size == -1]
            self._axes.append({})
            for nth, dim in enumerate(variable):
                key = (_leader(spec, inputs).name, nth)
                if key not in axes:
                    axes[key] = len(self.allowed)
                    self.allowed.append(spec.sizes[dim])
                self._axes[-1][dim] = axes[key]
        self._keys = axes

    def shapes(self, point: Point) -> Shapes:
        return tuple(
            (point[0], *(point[axes[d]] if d in axes else n for d, n in enumerate(spec.shape)))
            for spec, axes in zip(self._inputs, self._axes, strict=True)
        )

    def point(self, shapes: Shapes) -> Point:
        sizes = {0: shapes[0][0]}
        for shape, axes in zip(shapes, self._axes, strict=True):
            sizes.update({axis: shape[dim + 1] for dim, axis in axes.items()})
        return tuple(sizes[axis] for axis in range(len(self.allowed)))

    def moved(self, start: Point, axes: Iterable[int], fraction: float) -> Point:
        """`start`, with these axes this far between their bounds."""
        point = list(start)
        for axis in axes:
            point[axis] = self.allowed[axis][round((len(self.allowed[axis]) - 1) * fraction)]
        return tuple(point)

    @property
    def by_input(self) -> list[tuple[int, ...]]:
        """The axes of each input that has variable sizes of its own."""
        return list(dict.fromkeys(tuple(axes.values()) for axes in self._axes if axes))

    @property
    def by_position(self) -> list[tuple[int, ...]]:
        """Every input's first variable dimension, then every input's second, and so on."""
        groups: dict[int, list[int]] = {}
        for (_, nth), axis in self._keys.items():
            groups.setdefault(nth, []).append(axis)
        return [tuple(group) for group in groups.values()]

    def scattered(self, start: Point, count: int) -> list[Point]:
        """The smallest and the largest sizes, and then repeatable random ones."""
        rng, everything = random.Random(0), range(len(self.allowed))
        points = [self.moved(start, everything, fraction) for fraction in (0, 1)]
        while len(points) < count:
            point = start
            # Half of them keep the inputs' sizes together, which many models need.
            groups = self.by_position if len(points) % 2 else [(axis,) for axis in everything]
            for group in [(0,), *groups]:
                point = self.moved(point, group, rng.random())
            points.append(point)
        return points

    def search(self, start: Point, numbers: set[int], grid_limit: int) -> Iterator[Point]:
        """Every point if there are at most `grid_limit`. Otherwise every size of each dimension,
        alone and moving with the others, and the corners. Points may repeat.

        A dimension with more than MAX_SIZES sizes is sampled, and tried around `numbers`.
        """
        variable = tuple(range(1, len(self.allowed)))
        alone = [(axis,) for axis in range(len(self.allowed))]
        for axes in dict.fromkeys([*self.by_position, variable, *alone]):
            longest = max((self.allowed[axis] for axis in axes), key=len, default=range(0))
            for index in _indexes(longest, numbers):
                yield self.moved(start, axes, index / max(len(longest) - 1, 1))
        if math.prod(map(len, self.allowed)) <= grid_limit:
            yield from itertools.product(*self.allowed)
        else:
            corners = itertools.product(*({sizes[0], sizes[-1]} for sizes in self.allowed))
            yield from itertools.islice(corners, 256)


def _indexes(sizes: range, numbers: set[int]) -> Sequence[int]:
    if len(sizes) <= MAX_SIZES:
        return range(len(sizes))
    ends = MAX_SIZES // 4
    chosen = {*range(ends), *range(len(sizes) - ends, len(sizes))}
    chosen.update(range(0, len(sizes), len(sizes) // (2 * ends)))
    for number in numbers | {2**power for power in range(31)}:
        near = (number - sizes.start) // sizes.step
        chosen.update(index for index in (near - 1, near, near + 1) if 0 <= index < len(sizes))
    return sorted(chosen)
