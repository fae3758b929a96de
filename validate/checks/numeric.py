"""The checks on a floating-point output's errors. docs/verdict.md says what each catches."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from triton_parity.validate.checks.policy import Policy
from triton_parity.validate.kinds.values import GroupStats, ValueStats
from triton_parity.validate.measure import output_kinds
from triton_parity.validate.measure.metrics import Series
from triton_parity.validate.reports.report import Check, bounded_check
from triton_parity.validate.tolerance.limits import MULTIPLE, ValueNoise
from triton_parity.validate.tolerance.noise import Noise

# One value among millions is judged on a handful of trials, so it gets a wide margin.
_ONE_VALUE_MULTIPLE = 10 * MULTIPLE


def output_checks(
    output: str, stats: ValueStats, noise: ValueNoise, policy: Policy, classes: Sequence[str]
) -> Iterator[Check]:
    yield finite(output, stats.not_finite, stats.reference_not_finite)
    if stats.masked or stats.mask_faults.count():
        yield _masks(output, stats)
    by_name: dict[str, list[Check]] = {}
    for number, group in stats.groups.items():
        for check in _group_checks(
            output, group, noise.groups[number], noise.typical_multiple, policy, classes
        ):
            if number != stats.ordinary_group:
                among = f"among the {group.count} sample(s) with larger inputs or outputs"
                check = replace(check, detail=", ".join(filter(None, (check.detail, among))))
            by_name.setdefault(check.name, []).append(check)
    for name, checks in by_name.items():
        yield _for_all_samples(name, stats, checks, policy) or nearest_to_failing(checks)
    yield from _own_noise(output, noise, policy)
    if stats.layout.kind in output_kinds.CLASSES:
        yield from _agreement(output, stats, noise, policy)


def finite(output: str, candidate: Series, reference: Series) -> Check:
    detail = ""
    if reference.count():
        detail = "the reference has NaN"
    elif candidate.count():
        detail = "samples with NaN or infinity"
    count = candidate.count() + reference.count()
    worst = candidate.worst_names + reference.worst_names
    return bounded_check("finite", output, count, 0, worst=worst, detail=detail)


def nearest_to_failing(checks: Iterable[Check]) -> Check:
    def fraction_of_tolerance(check: Check) -> float:
        if not check.limit:
            return math.inf if check.failed else 0
        return (check.value or 0) / check.limit

    return max(checks, key=lambda check: (check.failed, fraction_of_tolerance(check)))


def _masks(output: str, stats: ValueStats) -> Check:
    faults = stats.mask_faults
    detail = f"{stats.masked:,} masked or infinite values agree, and were left out"
    if faults.count():
        detail = f"values that the reference masks and the candidate does not; {detail}"
    return bounded_check(
        "masks", output, faults.count(), 0, worst=faults.worst_names, detail=detail
    )


def _group_checks(
    output: str,
    stats: GroupStats,
    noise: Noise,
    multiple: float,
    policy: Policy,
    classes: Sequence[str],
) -> Iterator[Check]:
    def check(name: str, value: float, limit: float, series: Series, detail: str = "") -> Check:
        limit = policy.limit(output, name, limit)
        return bounded_check(name, output, value, limit, worst=series.worst_names, detail=detail)

    def largest(name: str, limit: float, series: Series, detail: str = "") -> Check:
        return check(name, series.max(), limit, series, detail)

    typical = min(multiple * noise.typical, noise.most_typical)
    yield check("typical-error", stats.rms_error, typical, stats.squared_error)
    per_value = policy.limit(output, "worst-error", MULTIPLE * noise.worst)
    yield largest("worst-error", per_value, stats.largest_error)
    if (bias := stats.class_bias.mean()) is not None:
        index = int(np.abs(bias).argmax())
        name = f"class '{classes[index]}'" if len(classes) == len(bias) else f"index {index}"
        detail = f"in {name}" if bias[index] else ""
        limit = MULTIPLE * noise.per_class
        yield check("class-bias", abs(bias[index]), limit, stats.squared_error, detail)
    if stats.kind == output_kinds.EMBEDDING:
        # Cosine distance grows with the square of the error.
        yield largest("cosine-distance", MULTIPLE**2 * noise.cosine, stats.cosine_distance)
    elif stats.kind == output_kinds.SIGMOID:
        detail = f"{stats.sigmoids.changed} decisions changed"
        yield largest("decision-margin", per_value, stats.sigmoids.margin, detail)
    elif stats.kind in output_kinds.CLASSES:
        # A probability moves by at most a quarter of the change between two logits.
        limit = per_value / 4 if stats.kind == output_kinds.LOGITS else per_value
        yield largest("softmax-distance", limit, stats.classes.softmax_distance)
        detail = f"the top class changed in {stats.classes.top[1].differs.count()} sample(s)"
        yield largest("flip-margin", per_value, stats.classes.flip_margin, detail)


def _for_all_samples(
    name: str, stats: ValueStats, checks: list[Check], policy: Policy
) -> Check | None:
    """A tolerance that the user gives for a mean applies to the mean over all samples."""
    output, groups = checks[0].output, stats.groups.values()
    limit = policy.given(output, name)
    if limit is None or len(groups) == 1:
        return None
    if name == "typical-error":
        value = math.sqrt(stats.joined("squared_error").mean())
    elif name == "class-bias":
        biases = [group.class_bias.mean() for group in groups]
        known = [each for each in biases if each is not None]
        if len(known) < len(biases) or len({len(each) for each in known}) > 1:
            return None
        value = np.abs(np.average(known, 0, [group.count for group in groups])).max()
    else:
        return None
    return bounded_check(name, output, value, limit, worst=stats.largest_error.worst_names)


def _own_noise(output: str, noise: ValueNoise, policy: Policy) -> Iterator[Check]:
    """A tolerance that the user has widened widens these checks in the same proportion."""
    if noise.own is None:
        return
    measured = {
        "typical-error": min(
            noise.typical_multiple * noise.noise.typical, noise.noise.most_typical
        ),
        "worst-error": MULTIPLE * noise.noise.worst,
        "column-error": MULTIPLE,
    }
    widening = max(
        1, *(policy.limit(output, name, limit) / limit for name, limit in measured.items() if limit)
    )
    for name, excess, multiple in (
        ("column-error", noise.own.channel, MULTIPLE),
        ("magnitude-error", noise.own.magnitude, MULTIPLE),
        ("value-error", noise.own.value, _ONE_VALUE_MULTIPLE),
    ):
        if excess is not None:
            limit = policy.limit(output, name, multiple * widening)
            detail = f"times its own noise: {excess.where}" if excess.ratio else ""
            yield bounded_check(
                name, output, excess.ratio, limit, worst=excess.worst, detail=detail
            )


def _agreement(
    output: str, stats: ValueStats, noise: ValueNoise, policy: Policy
) -> Iterator[Check]:
    for name, k in (("top1-agreement", 1), ("top5-agreement", 5)):
        agrees: list[bool] = []
        is_clear: list[bool] = []
        worst: tuple[str, ...] = ()
        for number, group in stats.groups.items():
            top = group.classes.top[k]
            # A sample may change only if the gap that decides it is within the tolerance.
            per_value = policy.limit(output, "worst-error", MULTIPLE * noise.groups[number].worst)
            agrees += (top.differs.values == 0).tolist()
            is_clear += (top.gap.values > per_value).tolist()
            worst += top.differs.worst_names
        if agrees:
            limit = policy.limit(output, name, float(np.mean(is_clear)))
            yield bounded_check(
                name, output, float(np.mean(agrees)), limit, worst=worst, at_least=True
            )
