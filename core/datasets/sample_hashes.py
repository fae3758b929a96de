"""Short hashes of samples, to recognise those that an INT8 model was calibrated on."""

import hashlib

import numpy as np

from triton_parity.core.signature import Array, Arrays

_DIGITS = 12


def of(inputs: Arrays) -> list[str]:
    """Return a hash for each sample. The inputs' names and order do not change it."""
    samples = zip(*inputs.values(), strict=True)
    return [
        hashlib.sha256(b"".join(sorted(map(_digest, sample)))).hexdigest()[:_DIGITS]
        for sample in samples
    ]


def _digest(values: Array) -> bytes:
    array = np.asarray(values)
    content = repr(array.tolist()).encode() if array.dtype.kind in "OSU" else array.tobytes()
    return hashlib.sha256(content).digest()
