"""Saying in which way a candidate's detections differ, and where to look for the reason."""

from collections.abc import Sequence

import numpy as np

from triton_parity.core.signature import Array
from triton_parity.validate.kinds.detections import Matched

_MOSTLY = 0.8


def recognise(samples: Sequence[Matched], failed: set[str]) -> str | None:
    """`failed` has the names of the checks on these detections that failed."""
    if not samples:
        return None
    pairs = sum(len(each.scores) for each in samples)
    relabelled = sum(int(each.relabelled.sum()) for each in samples)
    lost = np.concatenate([each.lost.scores for each in samples])
    added = np.concatenate([each.extra.scores for each in samples])
    unmatched = len(lost) + len(added)

    if "box-count" in failed:
        return _from_count(samples, lost, added)
    if "box-error" in failed or ("lost-boxes" in failed and unmatched > pairs):
        return (
            "Boxes in other places: check the order and the units of the coordinates, "
            "the anchors and any clipping."
        )
    if "changed-boxes" in failed and relabelled > unmatched:
        return (
            f"The same boxes with other classes: {relabelled:,} of {pairs:,} are relabelled. "
            "Check the order of the classes, and whether one stands for the background."
        )
    return None


def _from_count(samples: Sequence[Matched], lost: Array, added: Array) -> str:
    has_fewer = len(lost) > len(added)
    headline = "Fewer boxes" if has_fewer else "More boxes"
    surplus = [each.lost if has_fewer else each.extra for each in samples]
    scores = lost if has_fewer else added
    lowest = min(each.other_lowest for each in surplus)
    if not any(each.other_count for each in surplus):
        return f"No boxes at all from the {'candidate' if has_fewer else 'reference'}."
    if np.mean(scores < lowest) >= _MOSTLY:
        whose = "candidate" if has_fewer else "reference"
        return f"{headline}, from another score threshold: the {whose} has none under {lowest:.2g}."
    return (
        f"{headline}: {len(lost):,} are lost and {len(added):,} added. Check the IoU threshold of "
        "NMS, whether it goes class by class, and the limit on the number of boxes."
    )
