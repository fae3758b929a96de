"""The precisions that a model can compute in. To add one, define it and list it in PRECISIONS."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from triton_parity.core.errors import InputError, suggest


@dataclass(frozen=True)
class Precision:
    """A number type, and how much error it explains."""

    name: str  # As in flags, manifests and reports.
    dtype: np.dtype[Any]  # torch has a type of the same name.
    # The error of a model in it, as a multiple of FP16's. Noise that was measured or assumed for
    # another precision is scaled by this.
    noise_factor: float
    tensorrt_type: str | None = None  # TensorRT's name for it, if `convert trt` supports it.
    is_stored: bool = True  # False for a mode of the GPU, which no file or manifest has.

    @property
    def is_float(self) -> bool:
        """Only then do `max`, `rounding_error` and `underflow_limit` apply."""
        return self.dtype.kind != "i"

    @property
    def max(self) -> float:
        return float(ml_dtypes.finfo(self.dtype).max)

    @property
    def rounding_error(self) -> float:
        """The largest relative change that one rounding to `dtype` makes."""
        return float(ml_dtypes.finfo(self.dtype).eps) / 2

    @property
    def underflow_limit(self) -> float:
        """Values of a smaller magnitude round to zero."""
        return float(ml_dtypes.finfo(self.dtype).smallest_subnormal) / 2

    def __str__(self) -> str:
        return self.name.upper()


# INT8 has 127 equal steps up to a tensor's largest value, which is about 8 times its rms. That
# rounds a tensor by 1.8% of its rms, where FP16 rounds it by 0.02%. But only the operands of
# convolutions and matrix products are rounded, and whole models show about 32 times FP16's error.
INT8 = Precision("int8", np.dtype(np.int8), noise_factor=2.0**5)
# BF16 has 3 bits of mantissa fewer than FP16.
BF16 = Precision("bf16", np.dtype(ml_dtypes.bfloat16), noise_factor=2.0**3)
FP16 = Precision("fp16", np.dtype(np.float16), noise_factor=1.0, tensorrt_type="HALF")
# TF32 holds FP32 values, and multiplies with FP16's 10 bits of mantissa.
TF32 = Precision("tf32", np.dtype(np.float32), noise_factor=1.0, is_stored=False)
# FP32 has 13 bits more than FP16. Only 9 are counted, because a real kernel rounds every step of
# a sum, while the simulation rounds only the result.
FP32 = Precision("fp32", np.dtype(np.float32), noise_factor=2.0**-9, tensorrt_type="FLOAT")

# From the coarsest to the finest.
PRECISIONS = (INT8, BF16, FP16, TF32, FP32)

STORED_PRECISIONS = tuple(each for each in PRECISIONS if each.is_stored)
FLOAT_PRECISIONS = tuple(each for each in STORED_PRECISIONS if each.is_float)
ENGINE_PRECISIONS = tuple(each for each in PRECISIONS if each.tensorrt_type)


def precision_named(name: str) -> Precision:
    for precision in PRECISIONS:
        if precision.name == name:
            return precision
    known = [precision.name for precision in PRECISIONS]
    raise InputError(f"There is no precision '{name}'.", suggest(name, known))


def coarsest(*precisions: Precision) -> Precision:
    return min(precisions, key=PRECISIONS.index)
