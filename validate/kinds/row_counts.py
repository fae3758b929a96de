"""Outputs whose number of rows depends on the input's values: how that number changed."""

import numpy as np

from triton_parity.core.datasets.batches import Batch
from triton_parity.core.signature import Array
from triton_parity.validate.kinds.rates import Rates
from triton_parity.validate.measure.metrics import ResultOf, Series, Worst
from triton_parity.validate.reports.report import SampleResult

ALL_SAMPLES = "the samples"


class RowCounts:
    def __init__(self, keep: int) -> None:
        self.changed = Rates()
        self.difference = Series()  # For each sample, in rows.
        self._worst = Worst[SampleResult](keep)

    @property
    def worst_samples(self) -> list[SampleResult]:
        return self._worst.items

    def add(self, batch: Batch, expected: Array, actual: Array, result_of: ResultOf) -> None:
        pairs = zip(expected.shape, actual.shape, strict=False)
        differences = np.full(len(batch), max(abs(before - after) for before, after in pairs))
        self.changed.add(ALL_SAMPLES, int(np.count_nonzero(differences)), len(batch), trials=1)
        self.difference.add(batch.names, differences)
        self._worst.offer(differences, result_of)
