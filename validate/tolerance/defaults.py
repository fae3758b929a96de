"""Default FP16 noise, from the outputs' scale alone, and the words for where noise comes from."""

import math

from triton_parity.core.precision import FP16
from triton_parity.validate.kinds.values import GroupStats, Scale
from triton_parity.validate.measure import output_kinds
from triton_parity.validate.tolerance.noise import Noise
from triton_parity.validate.tolerance.trials import Trial, Trials

# The rms error, as a fraction of the outputs' rms.
TYPICAL = 3 * FP16.rounding_error
# The largest error, as a fraction of the outputs' peak.
WORST = 4 * FP16.rounding_error
# A probability moves by up to a quarter of the error in the logits, whose size cannot be seen.
WORST_PROBABILITY = 20 * FP16.rounding_error
# The fraction of a discrete output's values that near-ties flip.
FLIPS = 2 * FP16.rounding_error
# The distance between two INT8 numbers, as a fraction of the largest.
INT8_STEP = 1 / 127


def source(reason: str) -> str:
    return f"defaults for the precision and the outputs' scale, because {reason}"


def source_of(trials: Trials, used: list[Trial]) -> str:
    """Say where noise comes from, as words to follow "Tolerances come from"."""
    if trials.no_simulation and used:
        return source(trials.no_simulation).replace(
            ", because", ", and from how rounding the inputs moves the reference, because", 1
        )
    if trials.no_simulation:
        return source(trials.no_simulation)
    words = f"simulating {trials.precision} on {len(used[0].first)} sample(s)"
    if used[0].worst:
        words += f" and on the candidate's {len(used[0].worst)} worst sample(s)"
    if any(each.has_fp16_sums for each in used):
        words += ", also with long sums kept in FP16"
    return words


def default_noise(stats: GroupStats, scale: Scale, reason: str = "") -> Noise:
    """Return the default noise for values of this scale. `reason` says why none was measured."""
    typical = per_class = TYPICAL * scale.rms
    if (squares := stats.class_squared_expected.mean()) is not None:
        per_class = max(typical, TYPICAL * math.sqrt(squares.max()))
    is_probability = stats.kind in (output_kinds.PROBABILITIES, output_kinds.SIGMOID)
    return Noise(
        source(reason),
        typical=typical,
        worst=(WORST_PROBABILITY if is_probability else WORST) * scale.peak,
        per_class=per_class,
        cosine=(2 * TYPICAL) ** 2 / 2,
    )
