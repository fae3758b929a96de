"""Sigmoid outputs, each of whose values is a yes or a no: how those decisions changed."""

from collections.abc import Sequence

import numpy as np

from triton_parity.core.signature import Array
from triton_parity.validate.measure import metrics
from triton_parity.validate.measure.metrics import Series
from triton_parity.validate.measure.output_kinds import SIGMOID_THRESHOLD

_MIN_VALUES = 32  # Fewer values can all lie between 0 and 1 by chance.


def looks_like(answers: Sequence[Array]) -> bool:
    has_enough = sum(each.size for each in answers) >= _MIN_VALUES
    return has_enough and all(((each >= 0) & (each <= 1)).all() for each in answers)


class SigmoidDecisions:
    def __init__(self) -> None:
        self.changed = 0
        # For each sample, how far from the threshold the reference was on a decision that changed.
        self.margin = Series()

    def add(self, names: Sequence[str], expected: Array, errors: Array) -> None:
        margins = expected - SIGMOID_THRESHOLD
        changed = (margins > 0) != (margins + errors > 0)
        self.changed += int(np.count_nonzero(changed))
        self.margin.add(names, metrics.largest(np.where(changed, margins, 0)))
