"""Counting how often something changed, for each class, rank or other group."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from triton_parity.core.signature import Array

# An output with more classes than this holds identifiers, and later ones are not counted singly.
_MAX_GROUPS = 4096
# Neighbouring values flip together, so one sample counts as this many independent trials at most.
_TRIALS_PER_SAMPLE = 4


@dataclass(frozen=True)
class Rate:
    changed: int = 0
    total: int = 0
    trials: int = 0  # How many of `total` are taken as independent.

    @property
    def fraction(self) -> float:
        return self.changed / self.total if self.total else 0


class Rates:
    """A Rate for each group. A group is named by words for the report, such as "class 2"."""

    def __init__(self) -> None:
        self._changed = Counter[str]()
        self._total = Counter[str]()
        self._trials = Counter[str]()

    def __getitem__(self, group: str) -> Rate:
        return Rate(self._changed[group], self._total[group], self._trials[group])

    @property
    def groups(self) -> list[str]:
        return list(self._total)

    def add(self, group: str, changed: int, total: int, trials: int | None = None) -> None:
        """Add one sample's counts, or with `trials`, those of several samples."""
        if total and (group in self._total or len(self._total) < _MAX_GROUPS):
            self._changed[group] += changed
            self._total[group] += total
            self._trials[group] += min(total, _TRIALS_PER_SAMPLE) if trials is None else trials

    def add_by_class(self, group_of: Callable[[Any], str], classes: Array, changed: Array) -> None:
        """Add one sample's values, each to the group `group_of(its class)`."""
        found, indexes = np.unique(classes, return_inverse=True)
        totals = np.bincount(indexes).tolist()
        changes = np.bincount(indexes[changed], minlength=len(found)).tolist()
        for each, change, total in zip(found.tolist(), changes, totals, strict=True):
            self.add(group_of(each), change, total)
