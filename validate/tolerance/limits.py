"""What calibration found for each output, and the tolerances that follow from it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from triton_parity.core.precision import FP16, INT8, Precision
from triton_parity.validate.checks.policy import Policy
from triton_parity.validate.kinds.row_counts import RowCounts
from triton_parity.validate.tolerance.detection_noise import DetectionNoise
from triton_parity.validate.tolerance.noise import Noise
from triton_parity.validate.tolerance.own_noise import OwnNoiseErrors
from triton_parity.validate.tolerance.rate_noise import DiscreteNoise

# A tolerance is this many times the noise. Sound conversions measure about 1.
MULTIPLE = 3.0
# That of INT8's rms error. Its noise is so large that 3 times as much would be a damaged model.
INT8_MULTIPLE = 2.0
# The z-score of a 99.9% interval. CI runs often, and a sound variant's few flips go either way.
Z = 3.29


@dataclass(frozen=True)
class ValueNoise:
    groups: dict[int, Noise]  # For each group of samples of similar size.
    own: OwnNoiseErrors | None
    factor: float  # The output's rounding error, as a multiple of FP16's.
    # The rms error of simulated INT8 where no range clips, if enough samples show it.
    unclipped: float | None = None

    @property
    def typical_multiple(self) -> float:
        return INT8_MULTIPLE if self.factor >= INT8.noise_factor else MULTIPLE

    @property
    def noise(self) -> Noise:
        """That of the ordinary samples."""
        return self.groups[min(self.groups)]


@dataclass(frozen=True)
class Tolerances:
    precision: Precision
    no_simulation: str | None = None  # Why nothing could be simulated at all.
    values: Mapping[str, ValueNoise] = field(default_factory=dict)
    discrete: Mapping[str, DiscreteNoise] = field(default_factory=dict)
    detections: Mapping[str, DetectionNoise] = field(default_factory=dict)
    row_counts: Mapping[str, list[tuple[RowCounts, float]]] = field(default_factory=dict)
    simulated: Precision = FP16  # The precision that was simulated, if any was.

    def rate_factor(self, output: str) -> float:
        """What the rates that were counted or assumed for an output are multiplied by."""
        noise = self.noises.get(output)
        counted_at = self.simulated if noise is None or noise.is_simulated else FP16
        return self.precision.noise_factor / counted_at.noise_factor

    @property
    def noises(self) -> dict[str, Noise]:
        kinds = (self.values, self.discrete, self.detections)
        return {name: each.noise for kind in kinds for name, each in kind.items()}

    def per_sample(self, output: str, policy: Policy) -> float:
        """The most that a value may be off; for other kinds, the fraction that may change."""
        noise = self.noises[output]
        if output in self.values:
            return policy.limit(output, "worst-error", MULTIPLE * noise.worst)
        check = "changed-boxes" if output in self.detections else "changed-values"
        return policy.limit(output, check, MULTIPLE * noise.typical)


def allow_for_chance(fraction: float, value_count: float) -> float:
    """Widen a fraction of flipped values by the one or two flips that chance can add."""
    if not value_count:
        return 0
    extra_flips = min(math.sqrt(fraction * value_count) * Z, 2)
    return fraction + extra_flips / value_count
