"""Which simulation of a reference a candidate is held against. Nothing here imports torch."""

from dataclasses import dataclass

from triton_parity.core.precision import FP16, Precision

_SMALL_CALIBRATION = 32
_FEWEST_TO_LEAVE_OUT = 8


@dataclass(frozen=True)
class IntegerWeights:
    """How an INT8 model stores its weights."""

    per_channel: bool = True  # False if each tensor has one scale.
    largest: int = 127  # About half of that leaves room for the sums of a CPU without VNNI.

    def __str__(self) -> str:
        scales = "channel" if self.per_channel else "tensor"
        return f"{self.largest.bit_length() + 1}-bit weights with a scale for each {scales}"


@dataclass(frozen=True)
class Twin:
    """A simulation's recipe. Candidates with the same one share the simulation."""

    precision: Precision = FP16  # FP16, BF16 or INT8.
    keep: tuple[str, ...] = ()  # The modules that stay in FP32.
    weights: IntegerWeights = IntegerWeights()  # Only for INT8.
    # For INT8, the names of the samples that it is calibrated on besides the data's first.
    also_seen: tuple[str, ...] = ()


def samples_left_out(count: int) -> int:
    """Return how many of its most extreme samples a range disregards, so that it clips some.

    A candidate was calibrated on other samples than it is judged on. If those were only 32, it
    clips 1 sample in 33. One more allows for chance.
    """
    return 1 + count // _SMALL_CALIBRATION if count >= _FEWEST_TO_LEAVE_OUT else 0
