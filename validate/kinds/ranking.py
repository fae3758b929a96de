"""Rankings, such as the indexes of the top k items: which items were lost, and which moved."""

import re
from collections.abc import Sequence

import numpy as np

from triton_parity.core.datasets.batches import Batch
from triton_parity.core.signature import Array, Arrays
from triton_parity.validate.kinds.class_map import ClassMapStats
from triton_parity.validate.kinds.padding import Padding
from triton_parity.validate.kinds.rates import Rates
from triton_parity.validate.measure.metrics import ResultOf, Series, flat

ALL_ITEMS = "the items"
# Without a telling name, this many pairs of items must differ before chance is ruled out.
_MIN_PAIRS = 100
NEAR_TIE_SHIFT = 2  # Near-ties are assumed to move an item this many places.


def looks_like(name: str, answers: Sequence[Array]) -> bool:
    """Return whether no row, along the last axis, lists an item twice. -1 is padding."""
    if any(each.dtype.kind not in "iu" or each.ndim < 2 for each in answers):
        return False
    pairs = 0
    for each in answers:
        ordered = np.sort(each, -1)
        repeats = (ordered[..., 1:] == ordered[..., :-1]) & (ordered[..., 1:] != -1)
        if repeats.any() or ordered.min(initial=0) < -1:
            return False
        pairs += each.size * (each.shape[-1] - 1) // 2
    is_named = re.search("top|rank|ind(ex|ices)|idx|item", name, re.IGNORECASE)
    return pairs >= (1 if is_named else _MIN_PAIRS)


def shifts(expected: Array, actual: Array) -> tuple[Array, Array]:
    """Return which items of a ranking are lost, and how far each moved: off the end, if lost."""
    order = np.argsort(actual, kind="stable")
    places = order[np.searchsorted(actual[order], expected).clip(max=len(actual) - 1)]
    ranks = np.arange(len(expected))
    places = np.where(actual == expected, ranks, places)
    lost = actual[places] != expected
    return lost, np.abs(np.where(lost, len(expected), places) - ranks)


class RankingStats(ClassMapStats):
    """Counts changed values as a class map does, and ranks in place of classes."""

    def __init__(self, padding: Padding | None, keep: int) -> None:
        super().__init__(padding, keep)
        self.lost = Rates()
        self.ranks = Rates()
        self.largest_shift = Series()  # For each sample, in places.

    def clear_changes(self, inputs: Arrays, expected: Array, actual: Array) -> Array:
        """Return the fraction of each sample's items that were lost, or moved far."""
        real = self._real(inputs, expected)
        changed = np.zeros(expected.shape, bool)
        for index in map(tuple, np.argwhere((real & (expected != actual)).any(-1)).tolist()):
            lost, moved = shifts(expected[index], actual[index])
            changed[index] = lost | (moved > NEAR_TIE_SHIFT)
        return np.asarray(flat(changed).sum(1) / np.maximum(flat(real).sum(1), 1))

    def add(self, batch: Batch, expected: Array, actual: Array, result_of: ResultOf) -> None:
        real = self._real(batch.inputs, expected)
        self.changed.add(batch.names, self.changed_fractions(batch.inputs, expected, actual))
        self.size.add(batch.names, flat(real).sum(1))
        self.padded += int(np.count_nonzero(~real))
        largest = np.zeros(len(batch))
        for index in np.argwhere(real.any(-1)).tolist():
            before, after = expected[tuple(index)], actual[tuple(index)]
            lost, moved = shifts(before, after)
            self.lost.add(ALL_ITEMS, int(lost.sum()), len(lost), trials=len(lost))
            largest[index[0]] = max(largest[index[0]], moved.max())
        self.largest_shift.add(batch.names, largest)
        self._worst.offer(largest, result_of)

        rows = tuple(range(expected.ndim - 1))
        changed, totals = ((expected != actual) & real).sum(rows), real.sum(rows)
        for rank, (change, total) in enumerate(zip(changed.tolist(), totals.tolist(), strict=True)):
            self.ranks.add(f"the items at rank {rank + 1}", change, total, trials=total)
