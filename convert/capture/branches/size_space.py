"""The input shapes that a signature allows, as a space to search."""

import itertools
import math
import random
import re
from collections.abc import Iterable, Iterator, Sequence

from triton_parity.core.signature import TensorSpec

# Each input's shape, with the batch.
Shapes = tuple[tuple[int, ...], ...]
# One size for each axis of a SizeSpace.
Point = tuple[int, ...]
_MAX_SIZES = 2048
_MAX_CORNERS = 256
# Inputs with such names describe another input's positions, and so have its length.
_COMPANION = re.compile("mask|type|segment|position", re.IGNORECASE)


def _size_source(spec: TensorSpec, inputs: Sequence[TensorSpec]) -> TensorSpec:
    """Return the input whose variable sizes `spec` shares: for a mask, its tokens, else itself."""
    if not _COMPANION.search(spec.name):
        return spec
    candidates = [s for s in inputs if s.bounds == spec.bounds and not _COMPANION.search(s.name)]
    # Prefer a similar name, as `src` for `src_mask`, then the nearest input before this one.
    if similar := [each for each in candidates if each.name[:3] == spec.name[:3]]:
        return similar[0]
    if earlier := [each for each in candidates if inputs.index(each) < inputs.index(spec)]:
        return earlier[-1]
    return candidates[0] if candidates else spec


class SizeSpace:
    """Has an axis for the batch, then one for each variable size. `allowed` has their sizes."""

    def __init__(self, inputs: Sequence[TensorSpec], batch_limit: int) -> None:
        self._inputs = inputs
        self.allowed = [range(1, batch_limit + 1)]
        # The axis of an input's nth variable dimension, by the input's name and n.
        self._axis_of: dict[tuple[str, int], int] = {}
        # For each input, the axis of each of its variable dimensions.
        self._axes: list[dict[int, int]] = []
        for spec in inputs:
            variable = [dim for dim, size in enumerate(spec.shape) if size == -1]
            self._axes.append({})
            for nth, dim in enumerate(variable):
                key = (_size_source(spec, inputs).name, nth)
                if key not in self._axis_of:
                    self._axis_of[key] = len(self.allowed)
                    self.allowed.append(spec.sizes[dim])
                self._axes[-1][dim] = self._axis_of[key]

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
        """Return `start` with each of `axes` set to `fraction` of the way between its bounds."""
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
        for (_, nth), axis in self._axis_of.items():
            groups.setdefault(nth, []).append(axis)
        return [tuple(group) for group in groups.values()]

    def scattered(self, start: Point, count: int) -> list[Point]:
        """Return the smallest point, the largest, and then repeatable random ones."""
        rng, all_axes = random.Random(0), range(len(self.allowed))
        points = [self.moved(start, all_axes, fraction) for fraction in (0, 1)]
        while len(points) < count:
            point = start
            # Every second point gives all inputs matching sizes, which many models need.
            groups = self.by_position if len(points) % 2 else [(axis,) for axis in all_axes]
            for group in [(0,), *groups]:
                point = self.moved(point, group, rng.random())
            points.append(point)
        return points

    def search(self, start: Point, numbers: set[int], grid_limit: int) -> Iterator[Point]:
        """Yield every size of each axis, alone and together with others. Points may repeat.

        Then yield the whole grid if it has at most `grid_limit` points, and else its corners.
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
            yield from itertools.islice(corners, _MAX_CORNERS)


def _indexes(sizes: range, numbers: set[int]) -> Sequence[int]:
    """Return all indexes, or else both ends, a sample, and those near `numbers` or powers of 2."""
    if len(sizes) <= _MAX_SIZES:
        return range(len(sizes))
    ends = _MAX_SIZES // 4
    chosen = {*range(ends), *range(len(sizes) - ends, len(sizes))}
    chosen.update(range(0, len(sizes), len(sizes) // (2 * ends)))
    for number in numbers | {2**power for power in range(31)}:
        near = (number - sizes.start) // sizes.step
        chosen.update(index for index in (near - 1, near, near + 1) if 0 <= index < len(sizes))
    return sorted(chosen)
