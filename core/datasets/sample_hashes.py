"""Short hashes of samples, to recognise those that an INT8 model was calibrated on."""

import hashlib

import numpy as np

from triton_parity.core.datasets.padding import Padding
from triton_parity.core.signature import Array, Arrays

_DIGITS = 12


def of(inputs: Arrays, padding: Padding | None = None) -> list[str]:
    """Return a hash for each sample. The inputs' names, order and `padding` do not change it."""
    columns = [
        [padding.strip(name, row) if padding else row for row in array]
        for name, array in inputs.items()
    ]
    samples = zip(*columns, strict=True)
    return [
        hashlib.sha256(b"".join(sorted(map(_digest, sample)))).hexdigest()[:_DIGITS]
        for sample in samples
    ]


def _digest(values: Array) -> bytes:
    array = np.asarray(values)
    content = repr(array.tolist()).encode() if array.dtype.kind in "OSU" else array.tobytes()
    return hashlib.sha256(content).digest()
