"""From an output's noise to the tolerance of each check on it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from triton_parity.core.precision import Precision
from triton_parity.validate.checks.policy import Policy
from triton_parity.validate.tolerance.noise import Noise

# A tolerance is this many times the noise. Sound conversions measure about 1.
MULTIPLE = 3.0
# The z-score of a 99.9% interval. CI runs often, and a sound variant's few flips go either way.
Z = 3.29


@dataclass(frozen=True)
class OutputLimits:
    """One output's tolerances: the user's where given, and otherwise a multiple of the noise."""

    output: str
    is_discrete: bool
    noise: Noise
    policy: Policy

    def given_or(self, check: str, measured: float) -> float:
        return self.policy.limit(self.output, check, measured)

    @property
    def per_sample(self) -> float:
        """The most that a value may be off; for a discrete output, the fraction that may change."""
        if self.is_discrete:
            return self.given_or("changed-values", MULTIPLE * self.noise.typical)
        return self.given_or("worst-error", MULTIPLE * self.noise.worst)

    @property
    def typical_error(self) -> float:
        return self.given_or("typical-error", MULTIPLE * self.noise.typical)


@dataclass(frozen=True)
class Tolerances:
    precision: Precision
    outputs: Mapping[str, OutputLimits]


def allow_for_chance(fraction: float, value_count: float) -> float:
    """Widen a fraction of flipped values by the one or two flips that chance can add."""
    if not value_count:
        return 0
    extra_flips = min(math.sqrt(fraction * value_count) * Z, 2)
    return fraction + extra_flips / value_count
