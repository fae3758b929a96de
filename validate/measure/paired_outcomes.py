"""Counting, for each class, the labelled samples that a retrain lost and gained."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from triton_parity.core import masked_outputs
from triton_parity.core.datasets.batches import Batch
from triton_parity.core.signature import Array, Arrays
from triton_parity.runtime.runner import rows
from triton_parity.validate.measure import metrics, output_kinds
from triton_parity.validate.measure.metrics import Series, Worst
from triton_parity.validate.reports.report import SampleResult


@dataclass(frozen=True)
class Counts:
    """Two models' outcomes on the same labelled samples."""

    samples: int
    old_right: int
    lost: int  # Right in the old model, and wrong in the new one.
    gained: int

    @property
    def change(self) -> float:
        return (self.gained - self.lost) / self.samples

    def times(self, factor: int) -> "Counts":
        return Counts(*(factor * count for count in vars(self).values()))


@dataclass(frozen=True)
class LostSample:
    name: str
    label: int
    decided: int  # Negative if the new model's scores are not finite.
    fall: float  # How far the label's probability fell.


class PairedOutcomes:
    """One candidate's outcomes. `deciding` is the output to hold against the labels."""

    def __init__(self, deciding: str, kind: str) -> None:
        self.deciding, self._kind = deciding, kind
        self._counts: dict[int, Counter[tuple[bool, bool]]] = defaultdict(Counter)
        self.lost: list[LostSample] = []
        self.most_fallen = Worst[SampleResult]()
        self.not_finite: dict[str, Series] = defaultdict(Series)  # By output.

    @property
    def by_class(self) -> dict[int, Counts]:
        return {label: _counts(self._counts[label]) for label in sorted(self._counts)}

    @property
    def total(self) -> Counts:
        return _counts(sum(self._counts.values(), Counter()))

    def add(self, batch: Batch, old: Arrays, new: Arrays) -> None:
        for name, values in new.items():
            if values.dtype.kind == "f":
                self.not_finite[name].add(batch.names, _is_not_finite(values, old[name]))
        before, after = old[self.deciding], new.get(self.deciding)
        if after is None or (after.dtype.kind, after.shape) != (before.dtype.kind, before.shape):
            return  # The contract has failed.
        labels, decided = batch.labels, output_kinds.decisions(after)
        was_right, is_right = output_kinds.decisions(before) == labels, decided == labels
        for row in np.flatnonzero(labels >= 0):
            self._counts[int(labels[row])][bool(was_right[row]), bool(is_right[row])] += 1

        falls = np.zeros(len(batch))
        for row in np.flatnonzero((labels >= 0) & was_right & ~is_right):
            label = int(labels[row])
            fall = self._probability(before[row], label) - self._probability(after[row], label)
            # `Worst` keeps only scores above zero.
            falls[row] = max(fall, metrics.TINY) if np.isfinite(fall) else 1
            self.lost.append(LostSample(batch.names[row], label, int(decided[row]), falls[row]))
        self.most_fallen.offer(
            falls, lambda row: SampleResult(batch.take([row]), rows(old, [row]), rows(new, [row]))
        )

    def _probability(self, answer: Array, label: int) -> float:
        """Return the probability that one sample's answer gives its label."""
        if answer.dtype.kind != "f":
            return float(answer.item() == label)
        if answer.size == 1:
            return float(answer.item() if label else 1 - answer.item())
        scores = output_kinds.softmax(answer) if self._kind == output_kinds.LOGITS else answer
        return float(scores[label])


def _counts(outcomes: Counter[tuple[bool, bool]]) -> Counts:
    lost, gained = outcomes[True, False], outcomes[False, True]
    return Counts(outcomes.total(), outcomes[True, True] + lost, lost, gained)


def _is_not_finite(new: Array, old: Array) -> Array:
    """Return whether each sample has NaN, or an infinity that the old model has no part in."""
    faulty = ~np.isfinite(new)
    if new.shape == old.shape:
        faulty &= ~((new == old) | (np.isneginf(new) & (old <= masked_outputs.THRESHOLD)))
    else:
        faulty &= ~np.isneginf(new)
    return np.asarray(metrics.flat(faulty).any(1))
