"""The checks on one output's errors. docs/verdict.md says what each catches."""

from collections.abc import Iterator, Sequence

import numpy as np

from triton_parity.validate.measure import metrics, output_kinds
from triton_parity.validate.measure.metrics import ErrorStats
from triton_parity.validate.reports.report import Check, bounded_check
from triton_parity.validate.tolerance.limits import OutputLimits

# Columns are checked one by one if there are at most this many, and their mean squares span this
# ratio.
_MAX_COLUMNS = 64
_COLUMN_SPAN = 100
# This fraction of one sample's discrete values may always change.
_CHANGED_IN_ONE_SAMPLE = 0.1


def output_checks(
    stats: ErrorStats, limits: OutputLimits, classes: Sequence[str]
) -> Iterator[Check]:
    """Yield the checks that fit the output's kind."""
    if stats.is_discrete:
        yield from _changed_values(stats, limits)
        return
    yield _finite(stats, limits.output)
    yield from _error_sizes(stats, limits)
    yield from _class_bias(stats, limits, classes)
    if stats.kind == output_kinds.EMBEDDING:
        yield _cosine_distance(stats, limits)
    elif stats.kind != output_kinds.PROBABILITIES:
        yield from _column_error(stats, limits)
    if stats.kind in output_kinds.CLASSES:
        yield from _decisions(stats, limits)


def _changed_values(stats: ErrorStats, limits: OutputLimits) -> Iterator[Check]:
    sizes, changed = stats.size.values, stats.squared_error
    overall = float(changed.values @ sizes / max(sizes.sum(), 1))
    limit = limits.changed_values(sizes.sum())
    yield bounded_check("changed-values", limits.output, overall, limit, worst=changed.worst_names)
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


def _error_sizes(stats: ErrorStats, limits: OutputLimits) -> Iterator[Check]:
    worst = stats.squared_error.worst_names
    yield bounded_check(
        "typical-error", limits.output, stats.rms_error, limits.typical_error, worst=worst
    )
    largest = stats.largest_error
    yield bounded_check(
        "worst-error", limits.output, largest.max(), limits.per_sample, worst=largest.worst_names
    )


def _class_bias(stats: ErrorStats, limits: OutputLimits, classes: Sequence[str]) -> Iterator[Check]:
    bias = stats.class_bias
    if bias is None:
        return
    index = int(np.abs(bias).argmax())
    name = classes[index] if len(classes) == len(bias) else f"index {index}"
    yield bounded_check(
        "class-bias",
        limits.output,
        abs(bias[index]),
        limits.class_bias,
        worst=stats.squared_error.worst_names,
        detail=f"in {name}" if bias[index] else "",
    )


def _cosine_distance(stats: ErrorStats, limits: OutputLimits) -> Check:
    distance, limit = stats.cosine_distance, limits.cosine_distance
    return bounded_check(
        "cosine-distance", limits.output, distance.max(), limit, worst=distance.worst_names
    )


def _column_error(stats: ErrorStats, limits: OutputLimits) -> Iterator[Check]:
    """Check each column against its own noise, or a small one would hide in a large one's."""
    errors, scales, noise = stats.class_squared_error, stats.class_squared_expected, limits.noise
    if noise.columns is None or errors is None or scales is None:
        return
    if not 1 < len(errors) <= _MAX_COLUMNS or scales.max() < _COLUMN_SPAN * scales.min():
        return
    # A column's noise is at least three times the whole output's, relative to its own size.
    relative_noise = 3 * noise.typical / max(stats.rms_expected, metrics.TINY)
    column_noise = np.maximum(noise.columns, relative_noise * np.sqrt(scales))
    ratios = np.sqrt(errors) / np.maximum(column_noise, metrics.TINY)
    detail = f"times the noise of its own column, in column {ratios.argmax()}"
    yield bounded_check(
        "column-error", limits.output, ratios.max(), limits.column_error, detail=detail
    )


def _decisions(stats: ErrorStats, limits: OutputLimits) -> Iterator[Check]:
    output, per_value = limits.output, limits.per_sample
    # A probability moves by at most a quarter of the change between two logits.
    softmax_limit = per_value / 4 if stats.kind == output_kinds.LOGITS else per_value
    yield bounded_check(
        "softmax-distance",
        output,
        stats.softmax_distance.max(),
        limits.given_or("softmax-distance", softmax_limit),
        worst=stats.softmax_distance.worst_names,
    )
    yield bounded_check(
        "flip-margin",
        output,
        stats.flip_margin.max(),
        limits.given_or("flip-margin", per_value),
        worst=stats.flip_margin.worst_names,
        detail=f"{stats.top1.differs.count()} changed decisions",
    )
    for name, top in (("top1-agreement", stats.top1), ("top5-agreement", stats.top5)):
        differs = top.differs.values
        if len(differs):
            # A sample may change only if the gap that decides it is within the tolerance.
            clear_cut = float((top.gap.values > per_value).mean())
            yield bounded_check(
                name,
                output,
                (differs == 0).mean(),
                limits.given_or(name, clear_cut),
                worst=top.differs.worst_names,
                at_least=True,
            )
