"""Logits and probabilities: how the decision between classes changed."""

from collections.abc import Sequence

import numpy as np

from triton_parity.core.signature import Array
from triton_parity.validate.measure import output_kinds
from triton_parity.validate.measure.metrics import ResultOf, Series, Worst
from triton_parity.validate.reports.report import SampleResult

_MASKED_SCORE = -1e30


class TopK:
    """Whether the top k classes changed, and the reference's gap between class k and the next."""

    def __init__(self) -> None:
        self.differs = Series()
        self.gap = Series()


class ClassDecisions:
    def __init__(self, kind: str, keep: int) -> None:
        self._kind = kind
        self.softmax_distance = Series()
        # How far below its own first choice the reference scored the candidate's.
        self.flip_margin = Series()
        self.top = {1: TopK(), 5: TopK()}
        self.most_changed = Worst[SampleResult](keep)

    def add(
        self,
        names: Sequence[str],
        expected: Array,
        errors: Array,
        counted: Array | None,
        result_of: ResultOf,
    ) -> None:
        if expected.shape[1] < 2:
            return
        if counted is not None:
            expected = np.where(counted, expected, _MASKED_SCORE)
        actual = expected + errors
        expected_order = np.argsort(-expected, axis=1, kind="stable")[:, :6]
        actual_order = np.argsort(-actual, axis=1, kind="stable")[:, :6]
        scores = np.take_along_axis(expected, expected_order, 1)
        distances = np.abs(
            output_kinds.probabilities(expected, self._kind)
            - output_kinds.probabilities(actual, self._kind)
        ).max(1)
        self.softmax_distance.add(names, distances)
        self.most_changed.offer(distances, result_of)
        score_of_choice = expected[np.arange(len(expected)), actual_order[:, 0]]
        self.flip_margin.add(names, scores[:, 0] - score_of_choice)
        for k, top in self.top.items():
            if expected.shape[1] > k:
                differs = np.sort(expected_order[:, :k]) != np.sort(actual_order[:, :k])
                top.differs.add(names, differs.any(1))
                top.gap.add(names, scores[:, k - 1] - scores[:, k])
