"""Values such as -1e9 in an output, which mean "masked" and say nothing of the output's scale."""

import numpy as np

from triton_parity.core.signature import Array

# The mildest mask in common use. A mask also lies this many times beyond every real value.
THRESHOLD, APART = -1e4, 100


def masked(values: Array) -> Array | None:
    """Where `values` holds a mask, or None if nowhere."""
    if values.dtype.kind != "f" or not (low := values <= THRESHOLD).any():
        return None
    finite = np.isfinite(values)
    low &= finite
    rest = float(np.abs(values[finite & ~low]).max(initial=0))
    # With no other value in sight, only one value throughout is a mask.
    uniform = low.any() and (rest or values[low].min() == values[low].max())
    return low if uniform and -float(values[low].max()) > APART * rest else None


def unmasked(values: Array) -> Array:
    """With zeros for masks and for what is not finite: the values that give the scale."""
    values, low = np.where(np.isfinite(values), values, 0), masked(values)
    return values if low is None else np.where(low, 0, values)


def peak(values: Array) -> float:
    return float(np.abs(unmasked(values)).max(initial=0))


def excuse(expected: Array, found: Array) -> Array:
    """`found`, with the expected value wherever both are masked, by whichever number."""
    low = masked(expected)
    if low is None:
        return found
    return np.where(low & (found <= THRESHOLD) & np.isfinite(found), expected, found)
