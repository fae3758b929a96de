"""The noise that a sound candidate may show: measured on a twin, or else taken from a rule.

docs/verdict.md gives the measurements behind each constant.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from triton_parity.core import output_diff
from triton_parity.core.signature import Array
from triton_parity.validate.measure import metrics, output_kinds
from triton_parity.validate.measure.metrics import Tally
from triton_parity.validate.tolerance.simulated_errors import Rounded

# Noise against FP16's. TF32 has the same 10 bits of mantissa. FP32 has 13 more, of which 4 are
# given back, since it rounds each step of a sum and the twin rounds only the result. BF16 has
# 3 fewer.
PRECISIONS = {"fp16": 1.0, "tf32": 1.0, "fp32": 2.0**-9, "bf16": 2.0**3}
# The most that one rounding to FP16 changes a value by.
ONE_ROUNDING = 2.0**-11
# A twin this far from the reference has broken rather than rounded: in rms over all samples, and
# in any one value as a share of the largest output.
CEILING, SAMPLE_CEILING = 0.01, 0.025
# The rule: typical error as a share of the outputs' rms, and the worst as a share of their peak.
RULE_TYPICAL, RULE_WORST = 3 * ONE_ROUNDING, 4 * ONE_ROUNDING
# A probability moves by up to a quarter of the error in logits, whose size cannot be seen.
RULE_WORST_PROBABILITY = 20 * ONE_ROUNDING
# With fewer samples than this, a twin can be quiet by chance, so the rule is its floor.
FEW_SAMPLES = 16
# The share of an integer output's values that near-ties flip under FP16.
RULE_FLIPS = 2 * ONE_ROUNDING


@dataclass(frozen=True)
class Noise:
    """For a discrete output, `typical` is the share of values that change."""

    source: str
    typical: float
    worst: float = 0
    per_class: float = 0
    cosine: float = 0
    columns: Array | None = None
    twin_broke: bool = False

    def scaled(self, factor: float) -> "Noise":
        return replace(
            self,
            typical=self.typical * factor,
            worst=self.worst * factor,
            per_class=self.per_class * factor,
            cosine=self.cosine * factor**2,
            columns=None if self.columns is None else self.columns * factor,
        )


@dataclass(frozen=True)
class TwinSample:
    """One twin on one sample, beside the reference's own answer."""

    expected: Array
    base: Array
    error: Array


def twin_samples(
    runs: Sequence[tuple[dict[str, Array], Rounded]], name: str
) -> list[list[TwinSample]]:
    """For each twin, its samples of one output."""
    return [
        [
            TwinSample(
                answer[name][row : row + 1], run.base[name][row : row + 1], errors[row : row + 1]
            )
            for answer, run in runs
            for errors in [run.errors[twin][name]]
            for row in range(len(errors))
        ]
        for twin in range(len(runs[0][1].errors) if runs else 0)
    ]


def by_rule(tally: Tally, why: str) -> Noise:
    source = f"a rule from the precision and the outputs' scale, because {why}"
    if tally.kind == output_kinds.DISCRETE:
        return Noise(source, RULE_FLIPS)
    typical = RULE_TYPICAL * tally.rms("scale")
    share = RULE_WORST_PROBABILITY if tally.kind == "probabilities" else RULE_WORST
    scales = tally.class_mean("scale")
    largest = max(typical, 0 if scales is None else RULE_TYPICAL * math.sqrt(scales.max()))
    return Noise(source, typical, share * tally.peak, largest, (2 * RULE_TYPICAL) ** 2 / 2)


def estimate(
    tally: Tally, first: Sequence[Sequence[TwinSample]], worst: Sequence[Sequence[TwinSample]]
) -> Noise:
    """From each twin's errors on the first samples and on the candidate's worst."""
    found = [_of_twin(tally, one, other) for one, other in zip(first, worst, strict=True)]
    sound = [each for each in found if isinstance(each, Noise)]
    if not sound:
        why = str(found[0])
        return replace(by_rule(tally, why), twin_broke="FP16" in why)
    broke = any(each.twin_broke for each in sound)
    if tally.count < FEW_SAMPLES or tally.kind == output_kinds.DISCRETE:
        sound.append(by_rule(tally, ""))
    columns = [each.columns for each in sound if each.columns is not None]
    return Noise(
        sound[0].source,
        typical=max(each.typical for each in sound),
        worst=max(each.worst for each in sound),
        per_class=max(each.per_class for each in sound),
        cosine=max(each.cosine for each in sound),
        columns=np.max(columns, 0) if columns and tally.count >= FEW_SAMPLES else None,
        twin_broke=broke,
    )


def _of_twin(tally: Tally, first: Sequence[TwinSample], worst: Sequence[TwinSample]) -> Noise | str:
    """The noise, or why this twin cannot be used."""
    source = f"the reference's FP16 twin, on {len(first)} samples and the {len(worst)} worst"
    stale = "the reference's local file does not answer as the reference did"
    if any(each.base.shape != each.expected.shape for each in first):
        return stale

    def square(arrays: Sequence[Array]) -> float:
        return float(np.mean([metrics.mean_square(each)[0] for each in arrays])) if arrays else 0

    drift = square([output_diff.errors(each.expected, each.base) for each in first])
    if tally.kind == output_kinds.DISCRETE:
        share = square([each.error for each in first])
        return (
            "FP16 changes too many values"
            if share > CEILING
            else stale
            if drift > CEILING
            else Noise(source, share)
        )

    def sound(found: Sequence[TwinSample]) -> list[TwinSample]:
        return [s for s in found if metrics.largest(s.error)[0] <= SAMPLE_CEILING * tally.peak]

    usual, hard = sound(first), sound(worst)
    # Where errors are rare and large, the first samples alone would miss them.
    rare = min(len(hard) / tally.count, 1) if tally.count > len(first) else 0
    typical = math.sqrt(square([s.error for s in usual]) + rare * square([s.error for s in hard]))
    scale = max(tally.rms("scale"), 1e-300)
    if len(usual) * 2 <= len(first) or typical > CEILING * scale:
        return "the reference itself breaks in FP16"
    typical = max(typical, ONE_ROUNDING / 2 * scale)
    if not math.sqrt(drift) <= 3 * typical:
        return stale
    columns = None
    if tally.class_mean("bias") is not None and all(s.error.size for s in usual):
        columns = np.sqrt(np.mean([metrics.by_class(s.error)[0] ** 2 for s in usual], 0))
    return Noise(
        source,
        typical,
        max(ONE_ROUNDING * tally.peak, *(float(metrics.largest(s.error)[0]) for s in usual + hard)),
        max(typical, 0 if columns is None else float(columns.max())),
        max(
            ONE_ROUNDING**2 / 2,
            *(float(metrics.cosine_distance(s.base, s.error)[0]) for s in usual + hard),
        ),
        columns,
        twin_broke=len(usual) + len(hard) < len(first) + len(worst),
    )
