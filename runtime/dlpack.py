"""Handing a numpy array to Triton's Python stub through DLPack.

The stub marks a capsule that it has taken with another name than DLPack's. numpy's destructor does
not know that name, and crashes the process. The stub's other way to take an array is silently
wrong under numpy 2.
"""

import ctypes
from typing import Any

import numpy as np

from triton_parity.core.signature import Array

_set_destructor = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)(
    ("PyCapsule_SetDestructor", ctypes.pythonapi)
)


def capsule_of(array: Array) -> Any:
    """Return a capsule with no destructor. Whoever takes its tensor releases the array."""
    capsule = np.require(array, requirements=("C", "W")).__dlpack__()
    _set_destructor(capsule, None)
    return capsule
