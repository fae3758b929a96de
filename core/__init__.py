"""Signatures, preprocessing and errors: the types that the other packages take and raise."""

from triton_parity.core.datasets.preprocessing import Preprocessing
from triton_parity.core.errors import (
    InputError,
    ModelError,
    ParityError,
    RefusedError,
    UnavailableError,
)
from triton_parity.core.signature import Signature, TensorSpec

__all__ = [
    "InputError",
    "ModelError",
    "ParityError",
    "Preprocessing",
    "RefusedError",
    "Signature",
    "TensorSpec",
    "UnavailableError",
]
