"""Keeping the samples that reach further than all before them, in an input or an output.

A min-max range is set by a few such samples, which the first of the data mostly lack. Those that
broke a record give the extremes of every number of samples, and are few.
"""

import numpy as np

from triton_parity.core import files
from triton_parity.core.datasets.batches import Batch
from triton_parity.core.signature import Array, Arrays

_SKIPPED = 32  # Most of the first samples break a record.
_MOST_SAMPLES = 512
_MOST_BYTES = 32 * files.MIB
_MOST_COLUMNS = 64  # A row of up to this many features has a record for each, as scales differ.


class ExtremeSamples:
    def __init__(self) -> None:
        self.samples: list[Batch] = []
        self._records: dict[tuple[int, int], Array] = {}
        self._count = self._bytes = 0

    def add(self, batch: Batch, answer: Arrays) -> None:
        breaks_record = np.zeros(len(batch), bool)
        for number, array in enumerate((*batch.inputs.values(), *answer.values())):
            if array.dtype.kind == "f" and array.size and len(array) == len(batch):
                reaches = _reaches(array)
                key = number, reaches.shape[1]
                records = np.fmax.accumulate([self._records.get(key, reaches[0]), *reaches])
                breaks_record |= (reaches > records[:-1]).any(1)
                self._records[key] = records[-1]
        for row in np.flatnonzero(breaks_record).tolist():
            has_room = len(self.samples) < _MOST_SAMPLES and self._bytes < _MOST_BYTES
            if has_room and self._count + row >= _SKIPPED:
                self.samples.append(batch.take([row]))
                self._bytes += self.samples[-1].nbytes
        self._count += len(batch)


def _reaches(array: Array) -> Array:
    """Return how far each sample goes up and down, as [samples, directions]."""
    rows = array.reshape(len(array), -1)
    if rows.shape[1] <= _MOST_COLUMNS:
        return np.concatenate([rows, -rows], 1)
    return np.stack([rows.max(1), -rows.min(1)], 1)
