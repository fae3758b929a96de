"""Noise: the error that rounding alone causes in one output."""

from dataclasses import dataclass, replace

from triton_parity.core.signature import Array

# Beyond these, FP16 has broken the model and not merely rounded it. The first is the rms error as
# a fraction of the outputs' rms; the second is one value's error as a fraction of their peak.
MAX_RELATIVE_RMS = 0.01
MAX_RELATIVE_GAP = 0.025


@dataclass(frozen=True)
class Noise:
    """The errors that a sound candidate is expected to show in one output.

    Attributes:
        source: Where these figures come from, as words to follow "Tolerances come from".
        typical: The rms error. For a discrete output, the fraction of values that change.
        worst: The largest error of one value.
        per_class: The largest mean error of one class.
        cosine: The largest cosine distance of one sample.
        columns: The rms error of each column, if it was measured.
        simulation_broke: Whether simulated FP16 broke the reference on some of these samples.
    """

    source: str
    typical: float
    worst: float = 0
    per_class: float = 0
    cosine: float = 0
    columns: Array | None = None
    simulation_broke: bool = False

    def scaled(self, factor: float) -> "Noise":
        """Return the noise of a precision that rounds `factor` times as coarsely."""
        return replace(
            self,
            typical=self.typical * factor,
            worst=self.worst * factor,
            per_class=self.per_class * factor,
            cosine=self.cosine * factor**2,
            columns=None if self.columns is None else self.columns * factor,
        )


class NoSimulationError(Exception):
    """Simulated FP16 cannot give the noise, so default tolerances apply.

    Attributes:
        reason: Words to follow "because".
        broke: Whether the reason is that FP16 breaks the reference.
    """

    def __init__(self, reason: str, *, broke: bool = False) -> None:
        super().__init__(reason)
        self.reason = reason
        self.broke = broke
