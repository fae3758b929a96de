"""The checks that a sample gets the same answer however it is batched or sent."""

from collections.abc import Iterator

from triton_parity.validate.checks.policy import Policy
from triton_parity.validate.measure.resend import Change, Pattern, Resent
from triton_parity.validate.reports.report import Check, bounded_check
from triton_parity.validate.tolerance.limits import Tolerances, allow_for_chance

_NEED_A_BATCH = (Pattern.BATCH_SIZES, Pattern.POSITIONS)


def checks(resent: Resent, tolerances: Tolerances, policy: Policy) -> Iterator[Check]:
    for pattern in Pattern:
        if pattern in _NEED_A_BATCH and resent.largest_tried == 1:
            limited_by = "server" if resent.batch_limit > 1 else "model"
            detail = f"the {limited_by} takes one sample at a time"
            yield Check(pattern.value, "not applicable", detail=detail)
        for change in resent.changes:
            if change.pattern is pattern:
                yield _check(change, tolerances.per_sample(change.output, policy))


def _check(change: Change, limit: float) -> Check:
    if not change.is_float:
        one_flip = min(0.5, 1 / change.value_count)
        limit = max(allow_for_chance(limit, change.value_count), one_flip)
    return bounded_check(
        change.pattern.value,
        change.output,
        change.value,
        limit,
        worst=change.worst_samples,
        detail=change.where if change.value > limit else "",
    )
