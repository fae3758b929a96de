"""Class scores for each frame or token, beside an output with the best class of each.

A speech model amplifies rounding at the odd frame between two sounds, by many times, and mostly
leaves its best class as it was. Whether a precision breaks such a model shows in the classes, which
are counted, and in the scores of most positions. One position's scores do not show it.
"""

from collections.abc import Sequence

import numpy as np

from triton_parity.core.signature import Array, Arrays

# As many of a sample's positions as may change their class: see `changed-in-one-sample`.
_ODD_POSITIONS = 0.1


def have_served_classes(name: str, answers: Sequence[Arrays]) -> bool:
    """Return whether an output is [samples, positions, classes], and another one its argmax."""
    if not all(each[name].ndim == 3 and each[name].shape[2] > 1 for each in answers):
        return False
    integers = [other for other, array in answers[0].items() if array.dtype.kind in "iu"]
    return any(
        all(np.array_equal(each[other], each[name].argmax(2)) for each in answers)
        for other in integers
    )


def largest_but_for_odd_positions(errors: Array, counted: Array | None) -> float:
    """Return the error that nine in ten positions keep within, or infinity if one is not finite."""
    if not np.isfinite(errors).all():
        return np.inf
    by_position = np.abs(errors).max(-1)
    real = by_position if counted is None else by_position[counted.any(-1)]
    return float(np.quantile(real, 1 - _ODD_POSITIONS, method="higher")) if real.size else 0.0
