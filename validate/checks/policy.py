"""Turning measurements into checks. docs/verdict.md gives the reason for each constant."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from triton_parity.core.errors import InputError, suggest
from triton_parity.validate.measure import output_kinds as outputs
from triton_parity.validate.measure.metrics import Accuracy, Tally
from triton_parity.validate.reports.report import Check, Status
from triton_parity.validate.tolerance import estimate as noises
from triton_parity.validate.tolerance.estimate import Noise

# Sound conversions measure about 1 times the twin's noise, and the subtlest faults above 4.
MULTIPLE = 3.0
# A 99.9% interval: CI runs often, and a sound variant's few flips go either way.
Z = 3.29
# Columns of a regression are judged one by one, up to this many.
MAX_COLUMNS = 64
TOLERANCES = (
    *("typical-error", "worst-error", "class-bias", "column-error", "cosine-distance"),
    *("softmax-distance", "flip-margin", "top1-agreement", "top5-agreement", "changed-values"),
    "accuracy-drop",
)


@dataclass(frozen=True)
class Policy:
    """What a candidate is held to.

    `precision` is bf16, fp16, tf32 or fp32; by default the manifest's, or fp16 without one.
    `tolerances` replace measured limits, by `CHECK` or `OUTPUT.CHECK`. `output_kinds` says which
    outputs are logits, probabilities, an embedding or plain values, where the guess is wrong.
    """

    precision: str | None = None
    tolerances: Mapping[str, float] = field(default_factory=dict)
    output_kinds: Mapping[str, str] = field(default_factory=dict)
    min_top1: float | None = None
    require_data: bool = False

    def __post_init__(self) -> None:
        if self.precision not in (None, *noises.PRECISIONS):
            hint = suggest(str(self.precision), noises.PRECISIONS)
            raise InputError(f"There is no precision '{self.precision}'.", hint)
        if self.min_top1 is not None and not 0 <= self.min_top1 <= 1:
            raise InputError(f"--min-top1 is a fraction such as 0.9, not {self.min_top1:g}.")
        for key, value in self.tolerances.items():
            name = key.rpartition(".")[2]
            if name not in TOLERANCES:
                raise InputError(f"No check '{name}' takes a tolerance.", suggest(name, TOLERANCES))
            if not 0 <= value < math.inf:
                raise InputError(
                    f"The tolerance for {key} must be finite and 0 or more, not {value}."
                )

    def limit(self, output: str | None, name: str, measured: float) -> float:
        return self.tolerances.get(f"{output}.{name}", self.tolerances.get(name, measured))


def bounded(
    name: str,
    output: str | None,
    value: float,
    limit: float,
    worst: Sequence[str] = (),
    detail: str = "",
    *,
    at_least: bool = False,
) -> Check:
    # Written so that a NaN fails.
    passed = value >= limit if at_least else value <= limit
    status: Status = "pass" if passed else "fail"
    return Check(name, status, output, float(value), float(limit), at_least, detail, tuple(worst))


def worst_limit(policy: Policy, output: str, tally: Tally, noise: Noise) -> float:
    """How far one value may lie off; for a discrete output, the share that may change."""
    if tally.kind == outputs.DISCRETE:
        return policy.limit(output, "changed-values", MULTIPLE * noise.typical)
    return policy.limit(output, "worst-error", MULTIPLE * noise.worst)


def changed_allowance(share: float, values: float) -> float:
    """A rate of flips, seen through few values, is a count that can be one or two by chance."""
    return share + min(math.sqrt(share * values) * Z, 2) / values if values else 0


def output_checks(
    policy: Policy, output: str, tally: Tally, noise: Noise, classes: Sequence[str]
) -> Iterator[Check]:
    def check(
        name: str,
        value: float,
        limit: float,
        series: str = "",
        detail: str = "",
        at_least: bool = False,
    ) -> Check:
        limit = policy.limit(output, name, limit)
        return bounded(name, output, value, limit, tally.names(series), detail, at_least=at_least)

    if tally.kind == outputs.DISCRETE:
        sizes = tally.series("elements")
        share = float(tally.series("square") @ sizes / max(sizes.sum(), 1))
        yield check(
            "changed-values",
            share,
            changed_allowance(MULTIPLE * noise.typical, sizes.sum()),
            "square",
        )
        if sizes.mean() > 1:
            limit = max(0.1, 2 / sizes.mean(), worst_limit(policy, output, tally, noise))
            yield bounded(
                "changed-in-one-sample",
                output,
                tally.series("square").max(),
                limit,
                tally.names("square"),
            )
        return
    broken = [int(tally.series(name).sum()) for name in ("broken", "broken reference")]
    yield bounded(
        "finite",
        output,
        max(broken),
        0,
        tally.names("broken") + tally.names("broken reference"),
        "the reference has NaN or infinity"
        if broken[1]
        else "samples with NaN or infinity" * bool(broken[0]),
    )
    limit = worst_limit(policy, output, tally, noise)
    yield check("typical-error", tally.rms("square"), MULTIPLE * noise.typical, "square")
    yield check("worst-error", tally.series("worst").max(), limit, "worst")
    if (bias := tally.class_mean("bias")) is not None:
        at = int(np.abs(bias).argmax())
        name = classes[at] if len(classes) == len(bias) else f"index {at}"
        detail = f"in {name}" if bias[at] else ""
        yield check("class-bias", abs(bias[at]), MULTIPLE * noise.per_class, "square", detail)
    if tally.kind == "embedding":
        yield check(
            "cosine-distance", tally.series("cosine").max(), MULTIPLE**2 * noise.cosine, "cosine"
        )
    elif (ratios := _column_ratios(tally, noise)) is not None:
        detail = f"times the noise of its own column, in column {ratios.argmax()}"
        yield check("column-error", ratios.max(), MULTIPLE, "", detail)
    if tally.kind in outputs.CLASSES:
        # A probability moves by a quarter of the change between two logits, at most.
        softmax_limit = limit / 4 if tally.kind == "logits" else limit
        yield check("softmax-distance", tally.series("softmax").max(), softmax_limit, "softmax")
        flips = f"{int(tally.series('top1 differs').sum())} changed decisions"
        yield check("flip-margin", tally.series("flip margin").max(), limit, "flip margin", flips)
        for top in ("top1", "top5"):
            if len(differs := tally.series(f"{top} differs")):
                # Only samples whose ranking hangs on less than the limit may change.
                floor = float((tally.series(f"{top} gap") > limit).mean())
                yield check(
                    f"{top}-agreement",
                    (differs == 0).mean(),
                    floor,
                    f"{top} differs",
                    at_least=True,
                )


def _column_ratios(tally: Tally, noise: Noise) -> np.ndarray | None:
    """A small column beside a large one would otherwise hide in the large one's noise."""
    squares, scales = tally.class_mean("square"), tally.class_mean("scale")
    if noise.columns is None or squares is None or scales is None or tally.kind == "probabilities":
        return None
    if not 1 < len(squares) <= MAX_COLUMNS or scales.max() < 100 * scales.min():
        return None
    relative = 3 * noise.typical / max(tally.rms("scale"), 1e-300)
    return np.sqrt(squares) / np.maximum(
        np.maximum(noise.columns, relative * np.sqrt(scales)), 1e-300
    )


def accuracy_checks(policy: Policy, accuracy: Accuracy) -> Iterator[Check]:
    if accuracy.top1 is None:
        return
    change, low, high = accuracy.change(Z)
    detail = f"change {change:+.2%}, 99.9% interval {low:+.2%} to {high:+.2%}"
    yield bounded(
        "accuracy-drop", None, max(0, -high), policy.limit(None, "accuracy-drop", 0), (), detail
    )
    if policy.min_top1 is not None:
        yield bounded("min-top1", None, accuracy.top1, policy.min_top1, at_least=True)


def would_pass(checks: Sequence[Check]) -> dict[str, float]:
    """The tolerances that pass every failed check, to two digits, if there are such."""
    several = len({check.output for check in checks if check.output}) > 1
    needed = {}
    for check in (each for each in checks if each.failed):
        if check.name not in TOLERANCES or check.value is None or not math.isfinite(check.value):
            return {}
        unit = 1e-4 if check.at_least else 10 ** (math.floor(math.log10(check.value)) - 1)
        steps = (
            math.ceil(check.value / unit) - 1
            if check.at_least
            else math.floor(check.value / unit) + 1
        )
        key = f"{check.output}.{check.name}" if several and check.output else check.name
        needed[key] = float(f"{max(steps, 0) * unit:.4g}")
    return needed
