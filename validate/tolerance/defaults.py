"""Default FP16 noise, from the outputs' scale alone, for a reference that cannot be simulated."""

import math

from triton_parity.core.precision import FP16
from triton_parity.validate.measure import output_kinds
from triton_parity.validate.measure.metrics import ErrorStats
from triton_parity.validate.tolerance.noise import Noise

# The rms error, as a fraction of the outputs' rms.
_TYPICAL = 3 * FP16.rounding_error
# The largest error, as a fraction of the outputs' peak.
_WORST = 4 * FP16.rounding_error
# A probability moves by up to a quarter of the error in the logits, whose size cannot be seen.
_WORST_PROBABILITY = 20 * FP16.rounding_error
# The fraction of a discrete output's values that near-ties flip.
_FLIPS = 2 * FP16.rounding_error


def default_noise(stats: ErrorStats, reason: str) -> Noise:
    """Return the default noise. `reason` says why none was measured."""
    source = f"defaults for the precision and the outputs' scale, because {reason}"
    if stats.is_discrete:
        return Noise(source, typical=_FLIPS)
    typical = _TYPICAL * stats.rms_expected
    per_class = typical
    if (squares := stats.class_squared_expected.mean()) is not None:
        per_class = max(typical, _TYPICAL * math.sqrt(squares.max()))
    worst = _WORST_PROBABILITY if stats.kind == output_kinds.PROBABILITIES else _WORST
    return Noise(
        source,
        typical=typical,
        worst=worst * stats.peak,
        per_class=per_class,
        cosine=(2 * _TYPICAL) ** 2 / 2,
    )
