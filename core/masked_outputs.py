"""Mask values in an output, such as -1e9, which must not count towards the output's scale."""

import numpy as np

from triton_parity.core.signature import Array

# The mask value nearest to zero that is in common use.
THRESHOLD = -1e4
# A mask's magnitude is more than this many times that of every real value.
MIN_RATIO = 100


def find_masks(values: Array) -> Array | None:
    """Return a boolean array that is true at the mask values, or None if there are none."""
    if values.dtype.kind != "f":
        return None
    low = values <= THRESHOLD
    if low.any():  # Most outputs have no such value, and skip this pass.
        low &= np.isfinite(values)
    if not low.any():
        return None
    real_peak = float(np.abs(values[np.isfinite(values) & ~low]).max(initial=0))
    if real_peak == 0:  # With no real value to compare with, a mask must be one constant.
        return low if values[low].min() == values[low].max() else None
    return low if -float(values[low].max()) > MIN_RATIO * real_peak else None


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
    return np.where(is_mask & (actual <= THRESHOLD) & np.isfinite(actual), expected, actual)
