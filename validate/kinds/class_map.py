"""Outputs that hold classes, tags, flags or strings: which values changed, class by class."""

from collections.abc import Sequence

import numpy as np

from triton_parity.core.datasets.batches import Batch
from triton_parity.core.signature import Array, Arrays
from triton_parity.validate.kinds.padding import Padding
from triton_parity.validate.kinds.rates import Rates
from triton_parity.validate.measure import metrics
from triton_parity.validate.measure.metrics import ResultOf, Series, Worst
from triton_parity.validate.reports.report import SampleResult

# Floats are taken for classes if there are enough of them, and all are among a few whole numbers.
_MIN_VALUES = 64
_FEW_CLASSES = 32
_MAX_CLASSES_IN_A_MAP = 64


def floats_look_like(answers: Sequence[Array]) -> bool:
    if sum(each.size for each in answers) < _MIN_VALUES:
        return False
    if not all((np.isfinite(each) & (each == np.round(each))).all() for each in answers):
        return False
    classes = np.unique(np.concatenate([np.unique(each) for each in answers]))
    return 1 < len(classes) <= _FEW_CLASSES and np.abs(classes).max() <= 255


def are_pixels(answers: Sequence[Array]) -> bool:
    """Return whether these are 8-bit images, whose values are amounts and not classes."""
    if answers[0].dtype != np.uint8 or answers[0].ndim < 3:
        return False
    return any(len(np.unique(each[0])) > _MAX_CLASSES_IN_A_MAP for each in answers)


class ClassMapStats:
    def __init__(self, padding: Padding | None, keep: int) -> None:
        self._padding = padding
        self.changed = Series(double=True)  # The fraction of each sample's values.
        self.size = Series()
        self.padded = 0
        self.classes = Rates()
        self._worst = Worst[SampleResult](keep)

    @property
    def worst_samples(self) -> list[SampleResult]:
        return self._worst.items

    @property
    def overall(self) -> float:
        """The fraction of all values that changed."""
        sizes = self.size.values
        return float(self.changed.values @ sizes / max(sizes.sum(), 1))

    def changed_fractions(self, inputs: Arrays, expected: Array, actual: Array) -> Array:
        real = metrics.flat(self._real(inputs, expected))
        changed = metrics.flat(np.asarray(expected != actual)) & real
        return np.asarray(changed.sum(1) / np.maximum(real.sum(1), 1))

    def clear_changes(self, inputs: Arrays, expected: Array, actual: Array) -> Array:
        """Return the fraction of each sample's values that the batching checks count as changed."""
        return self.changed_fractions(inputs, expected, actual)

    def add(self, batch: Batch, expected: Array, actual: Array, result_of: ResultOf) -> None:
        real = metrics.flat(self._real(batch.inputs, expected))
        fractions = self.changed_fractions(batch.inputs, expected, actual)
        self.changed.add(batch.names, fractions)
        self.size.add(batch.names, real.sum(1))
        self.padded += int(np.count_nonzero(~real))
        self._worst.offer(fractions, result_of)
        if not expected.dtype.hasobject:
            self._add_classes(expected, actual, real)

    def _real(self, inputs: Arrays, expected: Array) -> Array:
        real = self._padding.real_positions(inputs, expected.shape) if self._padding else None
        return np.ones(expected.shape, bool) if real is None else real

    def _add_classes(self, expected: Array, actual: Array, real: Array) -> None:
        # A vector of zeros and ones holds one flag in each column, and each is a class of its own.
        is_flags = expected.ndim == 2 and not self._padding and np.isin(expected, (0, 1)).all()
        rows = zip(metrics.flat(expected), metrics.flat(actual), real, strict=True)
        for before, after, counts in rows:
            before, after = before[counts], after[counts]
            changed = before != after
            self.classes.add_by_class("the reference's class {}".format, before, changed)
            self.classes.add_by_class("the candidate's class {}".format, after, changed)
            if is_flags:
                for side, flags in (("reference", before), ("candidate", after)):
                    raised = np.flatnonzero(flags)
                    self.classes.add_by_class(
                        f"the {side}'s flag {{}}".format, raised, changed[raised]
                    )
