"""The checks on one output's errors. docs/verdict.md says what each catches."""

from collections.abc import Iterator, Sequence

import numpy as np

from triton_parity.validate.measure import metrics, output_kinds
from triton_parity.validate.measure.metrics import ErrorStats, Series
from triton_parity.validate.reports.report import Check, bounded_check
from triton_parity.validate.tolerance.limits import MULTIPLE, OutputLimits, allow_for_chance

# Columns are checked singly if there are at most this many, and their mean squares span this ratio.
_MAX_COLUMNS = 64
_COLUMN_SPAN = 100
# This fraction of one sample's discrete values may always change.
_CHANGED_IN_ONE_SAMPLE = 0.1


def output_checks(
    stats: ErrorStats, limits: OutputLimits, classes: Sequence[str]
) -> Iterator[Check]:
    if stats.is_discrete:
        yield from _changed_values(stats, limits)
        return
    yield _finite(stats, limits.output)
    squared, largest = stats.squared_error, stats.largest_error
    yield _adjustable(limits, "typical-error", stats.rms_error, limits.typical_error, squared)
    yield _adjustable(limits, "worst-error", largest.max(), limits.per_sample, largest)
    yield from _class_bias(stats, limits, classes)
    if stats.kind == output_kinds.EMBEDDING:
        # Cosine distance grows with the square of the error.
        distance, limit = stats.cosine_distance, MULTIPLE**2 * limits.noise.cosine
        yield _adjustable(limits, "cosine-distance", distance.max(), limit, distance)
    elif stats.kind != output_kinds.PROBABILITIES:
        yield from _column_error(stats, limits)
    if stats.kind in output_kinds.CLASSES:
        yield from _decisions(stats, limits)


def _adjustable(
    limits: OutputLimits, name: str, value: float, limit: float, series: Series, detail: str = ""
) -> Check:
    """Check `value` against the user's tolerance, or else `limit`. `series` names the worst."""
    limit = limits.given_or(name, limit)
    return bounded_check(name, limits.output, value, limit, worst=series.worst_names, detail=detail)


def _changed_values(stats: ErrorStats, limits: OutputLimits) -> Iterator[Check]:
    sizes, changed = stats.size.values, stats.squared_error
    overall = float(changed.values @ sizes / max(sizes.sum(), 1))
    limit = allow_for_chance(MULTIPLE * limits.noise.typical, sizes.sum())
    yield _adjustable(limits, "changed-values", overall, limit, changed)
    if sizes.mean() > 1:
        limit = max(_CHANGED_IN_ONE_SAMPLE, 2 / sizes.mean(), limits.per_sample)
        yield bounded_check(
            "changed-in-one-sample", limits.output, changed.max(), limit, worst=changed.worst_names
        )


def _finite(stats: ErrorStats, output: str) -> Check:
    candidate, reference = stats.not_finite, stats.reference_not_finite
    detail = ""
    if reference.count():
        detail = "the reference has NaN or infinity"
    elif candidate.count():
        detail = "samples with NaN or infinity"
    count = max(candidate.count(), reference.count())
    worst = candidate.worst_names + reference.worst_names
    return bounded_check("finite", output, count, 0, worst=worst, detail=detail)


def _class_bias(stats: ErrorStats, limits: OutputLimits, classes: Sequence[str]) -> Iterator[Check]:
    bias = stats.class_bias.mean()
    if bias is None:
        return
    index = int(np.abs(bias).argmax())
    name = f"class '{classes[index]}'" if len(classes) == len(bias) else f"index {index}"
    detail = f"in {name}" if bias[index] else ""
    limit = MULTIPLE * limits.noise.per_class
    yield _adjustable(limits, "class-bias", abs(bias[index]), limit, stats.squared_error, detail)


def _column_error(stats: ErrorStats, limits: OutputLimits) -> Iterator[Check]:
    """Check each column against its own noise, or a small one would hide in a large one's."""
    errors, scales = stats.class_squared_error.mean(), stats.class_squared_expected.mean()
    noise = limits.noise
    if noise.columns is None or errors is None or scales is None:
        return
    if not 1 < len(errors) <= _MAX_COLUMNS or scales.max() < _COLUMN_SPAN * scales.min():
        return
    # A column's noise is at least three times the whole output's, relative to its own size.
    relative_noise = 3 * noise.typical / max(stats.rms_expected, metrics.TINY)
    column_noise = np.maximum(noise.columns, relative_noise * np.sqrt(scales))
    ratios = np.sqrt(errors) / np.maximum(column_noise, metrics.TINY)
    detail = f"times the rounding error expected of column {ratios.argmax()}"
    limit = limits.given_or("column-error", MULTIPLE)
    yield bounded_check("column-error", limits.output, ratios.max(), limit, detail=detail)


def _decisions(stats: ErrorStats, limits: OutputLimits) -> Iterator[Check]:
    per_value, distance, margin = limits.per_sample, stats.softmax_distance, stats.flip_margin
    # A probability moves by at most a quarter of the change between two logits.
    limit = per_value / 4 if stats.kind == output_kinds.LOGITS else per_value
    yield _adjustable(limits, "softmax-distance", distance.max(), limit, distance)
    detail = f"{stats.top1.differs.count()} samples changed their top class"
    yield _adjustable(limits, "flip-margin", margin.max(), per_value, margin, detail)
    for name, top in (("top1-agreement", stats.top1), ("top5-agreement", stats.top5)):
        if len(top.differs.values):
            agreement, worst = (top.differs.values == 0).mean(), top.differs.worst_names
            # A sample may change only if the gap that decides it is within the tolerance.
            limit = limits.given_or(name, float((top.gap.values > per_value).mean()))
            yield bounded_check(name, limits.output, agreement, limit, worst=worst, at_least=True)
