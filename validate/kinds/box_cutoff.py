"""Where a detector's list ends. Rounding adds and removes boxes there."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from triton_parity.core.signature import Array
from triton_parity.validate.kinds.detections import Matched, Unmatched

# A box that non-maximum suppression removed overlaps another by at least this.
_SUPPRESSED_IOU = 0.2


@dataclass(frozen=True)
class Cutoff:
    """A score threshold, or a number of boxes, as far as both models' answers show them."""

    lowest_score: float
    most_boxes: int
    score_limit: float  # Scores this close together are tied.

    @classmethod
    def of(cls, samples: Sequence[Matched], score_limit: float) -> "Cutoff":
        sides = [side for each in samples for side in (each.lost, each.extra)]
        lowest = min(side.other_lowest for side in sides)
        return cls(lowest, max(side.other_count for side in sides), score_limit)

    def tie_for_last(self, scores: Array, side: Unmatched) -> Array:
        """Return which scores tie for the last place in the other model's list, if that is full."""
        is_full = side.other_count == self.most_boxes
        return np.asarray(is_full & (np.abs(scores - side.other_lowest) <= self.score_limit))

    def at_end(self, boxes: Unmatched) -> Array:
        at_threshold = boxes.scores <= self.lowest_score + self.score_limit
        return np.asarray(at_threshold | self.tie_for_last(boxes.scores, boxes))

    def unexplained(self, boxes: Unmatched) -> Array:
        """Return which boxes are neither at the end of the list nor next to a rival box."""
        return np.asarray(~self.at_end(boxes) & (boxes.overlaps < _SUPPRESSED_IOU))
