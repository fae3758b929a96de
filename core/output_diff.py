"""How far two models' outputs are apart. Whatever decides that two outputs are equal starts here.

Masks, such as -1e9 on padding, match each other whatever their value, and do not count toward an
output's scale.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from triton_parity.core import masked_outputs
from triton_parity.core.signature import Array


@dataclass(frozen=True)
class Difference:
    """The difference between an output and what was expected of it.

    NaN or infinity matches the same value in the same place, and is otherwise infinitely far off.
    If the shapes differ, every error is infinite.
    """

    same_shape: bool
    gap: float  # The largest absolute error or, if not a float, the fraction of values that differ.
    rms: float  # The root mean square of the errors.
    expected_peak: float = 0  # The largest magnitude among the expected values.
    expected_rms: float = 0

    @property
    def relative_rms(self) -> float:
        """`rms` as a fraction of `expected_rms`, or `rms` itself if all zeros were expected."""
        return self.rms / (self.expected_rms or 1)

    def exceeds(
        self,
        *,
        gap: float | None = None,
        relative_gap: float | None = None,
        relative_rms: float | None = None,
    ) -> bool:
        """Return whether the shapes differ, or any given tolerance is exceeded.

        `relative_gap` is a fraction of `expected_peak`, and `relative_rms` of `expected_rms`.
        """
        if not self.same_shape:
            return True
        if gap is not None and self.gap > gap:
            return True
        if relative_gap is not None and self.gap > relative_gap * self.expected_peak:
            return True
        return relative_rms is not None and self.rms > relative_rms * self.expected_rms


def difference(expected: Array, actual: Array) -> Difference:
    return pooled_difference([expected], [actual])


def pooled_difference(expected: Sequence[Array], actual: Sequence[Array]) -> Difference:
    """Measure one output over several batches, whose shapes may differ from each other."""
    pairs = list(zip(expected, actual, strict=True))
    if any(left.shape != right.shape for left, right in pairs):
        return Difference(same_shape=False, gap=math.inf, rms=math.inf)
    count = max(sum(batch.size for batch in expected), 1)
    if any(batch.dtype.kind != "f" for batch in expected):
        changed = sum(np.count_nonzero(left != right) for left, right in pairs) / count
        return Difference(same_shape=True, gap=float(changed), rms=math.sqrt(changed))
    sizes = [_error_sizes(*pair) for pair in pairs]
    values = [masked_outputs.unmasked(batch) for batch in expected]
    return Difference(
        same_shape=True,
        gap=_peak(sizes),
        rms=_rms(sizes, count),
        expected_peak=_peak(values),
        expected_rms=_rms(values, count),
    )


def errors(expected: Array, actual: Array) -> Array:
    """Return `actual - expected` for each value. For outputs that are not floats, 1 marks a change.

    Masks and equal infinities have no error. Otherwise it is NaN or infinite where either side is.
    """
    if expected.dtype.kind != "f" or actual.dtype.kind not in "fiub":
        return np.asarray(expected != actual, np.float32)
    actual = masked_outputs.ignore_mask_differences(expected, actual)
    dtype = np.result_type(expected, actual, np.float32)
    with np.errstate(all="ignore"):
        differences = np.asarray(np.subtract(actual, expected, dtype=dtype))
    differences[actual == expected] = 0
    return differences


def _error_sizes(expected: Array, actual: Array) -> Array:
    sizes = np.abs(errors(expected, actual))
    if np.isfinite(sizes).all():
        return sizes
    same = (expected == actual) | (np.isnan(expected) & np.isnan(actual))
    return np.where(same, 0, np.where(np.isnan(sizes), np.inf, sizes))


def _peak(arrays: Sequence[Array]) -> float:
    return max((float(np.abs(each).max(initial=0)) for each in arrays), default=0.0)


def _rms(arrays: Sequence[Array], count: int) -> float:
    with np.errstate(over="ignore"):
        total = sum(float(np.square(each, dtype=np.float64).sum()) for each in arrays)
    return math.sqrt(total / count)
