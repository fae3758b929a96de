"""Noise: the error that rounding alone causes in one output."""

import math
from dataclasses import dataclass, replace

from triton_parity.core.precision import INT8, Precision

# Beyond these, FP16 has broken the model and not merely rounded it. The first is the rms error as
# a fraction of the outputs' rms; the second is one value's error as a fraction of their peak.
MAX_RELATIVE_RMS = 0.01
MAX_RELATIVE_GAP = 0.025
# INT8's noise is so near to damage that this bounds a candidate's rms error too.
MAX_INT8_RMS = 0.15
STALE = "the reference's local file gives other answers than the reference did"


@dataclass(frozen=True)
class Ceiling:
    """The errors beyond which a precision has broken a model, as the two fractions above."""

    rms: float
    gap: float


def ceiling(precision: Precision) -> Ceiling:
    if precision is INT8:
        return Ceiling(MAX_INT8_RMS, gap=0.5)
    factor = max(precision.noise_factor, 1)
    return Ceiling(MAX_RELATIVE_RMS * factor, MAX_RELATIVE_GAP * factor)


@dataclass(frozen=True)
class Noise:
    """The errors that a sound candidate is expected to show in one output."""

    source: str  # Where the figures come from, as words to follow "Tolerances come from".
    typical: float  # The rms error. For a discrete output, the fraction of values that change.
    worst: float = 0  # The largest error of one value.
    per_class: float = 0  # The largest mean error of one class.
    cosine: float = 0  # The largest cosine distance of one sample.
    is_simulated: bool = False  # If not, the figures rest on defaults.
    simulation_broke: bool = False  # Whether the simulation broke the reference on some samples.
    most_typical: float = math.inf  # The rms error that fails, however large the noise is.

    def scaled(self, factor: float) -> "Noise":
        """Return the noise of a precision that rounds `factor` times as coarsely."""
        return replace(
            self,
            typical=self.typical * factor,
            worst=self.worst * factor,
            per_class=self.per_class * factor,
            cosine=self.cosine * factor**2,
        )

    def at_least(self, other: "Noise") -> "Noise":
        return replace(
            self,
            typical=max(self.typical, other.typical),
            worst=max(self.worst, other.worst),
            per_class=max(self.per_class, other.per_class),
            cosine=max(self.cosine, other.cosine),
            simulation_broke=self.simulation_broke or other.simulation_broke,
        )


class NoSimulationError(Exception):
    """A simulation cannot give the noise, so default tolerances apply."""

    def __init__(self, reason: str, *, broke: bool = False) -> None:
        super().__init__(reason)
        self.reason = reason  # Words to follow "because".
        self.broke = broke  # Whether the precision breaks the reference.
