"""Mask values in an output, such as -1e9 or -inf, which must not count towards its scale."""

import numpy as np

from triton_parity.core.precision import FP16
from triton_parity.core.signature import Array

# The mask nearest to zero that is in common use is -10,000, which BF16 rounds to -9,984.
THRESHOLD = -9900.0
# A constant that does not repeat is a mask only if it is this many times larger than all else.
MIN_RATIO = 100
# A score that was added to a mask beyond FP16's range changes it by less than this fraction.
_ADDED_SCORE = 1e-3


def find_masks(values: Array) -> Array | None:
    """Return a boolean array that is true at the mask values, or None if there are none.

    A mask is -inf, or one constant at or below THRESHOLD. Large negative values that differ from
    each other, as log-likelihoods do, are no masks.
    """
    if values.dtype.kind != "f":
        return None
    low = values <= THRESHOLD
    if not low.any():
        return None
    is_mask = np.isneginf(values)
    low &= ~is_mask
    if low.any():
        is_mask |= _constant_mask(values, low)
    return np.asarray(is_mask) if is_mask.any() else None


def _constant_mask(values: Array, low: Array) -> Array:
    lowest = float(values[low].min())
    highest = lowest * (1 - _ADDED_SCORE) if lowest < -FP16.max else lowest
    is_constant = low & (values <= highest)
    count = np.count_nonzero(is_constant)
    repeats = count > 1 and count == np.count_nonzero(low)
    others = np.abs(values).max(where=np.isfinite(values) & ~is_constant, initial=0)
    if lowest.is_integer() and (repeats or -lowest > MIN_RATIO * float(others)):
        return np.asarray(is_constant)
    return np.zeros_like(low)


def unmasked(values: Array) -> Array:
    """Return `values` with zeros in place of masks, NaN and infinity."""
    finite = np.where(np.isfinite(values), values, 0)
    is_mask = find_masks(values)
    return finite if is_mask is None else np.where(is_mask, 0, finite)


def peak(values: Array) -> float:
    return float(np.abs(unmasked(values)).max(initial=0))


def ignore_mask_differences(expected: Array, actual: Array) -> Array:
    """Return `actual` with the expected value wherever both hold a mask, even different ones."""
    is_mask = find_masks(expected)
    if is_mask is None:
        return actual
    return np.where(is_mask & (actual <= THRESHOLD), expected, actual)
