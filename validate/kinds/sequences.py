"""Outputs with a vector for each frame or token, where one position does not show a broken model.

A transformer amplifies rounding many times at the odd position: wav2vec2 at a frame between two
sounds, and Whisper's encoder at a few frames of silence. PyTorch's own FP16 does the same at the
same places, and the transcripts stay as they were. The longer the sequence, the surer such a place.
"""

import re
from collections.abc import Sequence
from enum import Enum

import numpy as np

from triton_parity.core.signature import Array, Arrays

# An odd position's features may move by this fraction of their length, and still be the same ones.
_MOST_MOVED = 0.25


class Vectors(Enum):
    """What the vectors are. The value is the fraction of a sample's positions that may be odd."""

    # Another output has each position's best class, and its changes are counted. This many of them
    # may change too: see `changed-in-one-sample`.
    SCORES = 0.1
    # Another layer or model reads them, and nothing here shows what it makes of them.
    FEATURES = 0.01


def recognise(name: str, answers: Sequence[Arrays]) -> Vectors | None:
    """Return what an output of [samples, positions, channels] holds, if it is either."""
    if not all(each[name].ndim == 3 and each[name].shape[2] > 1 for each in answers):
        return None
    for other, array in answers[0].items():
        if array.dtype.kind in "iu" and all(
            np.array_equal(each[other], each[name].argmax(2)) for each in answers
        ):
            return Vectors.SCORES
    return Vectors.FEATURES if re.search("embed|feat|hidden", name, re.IGNORECASE) else None


def telling_error(vectors: Vectors, expected: Array, errors: Array, counted: Array | None) -> float:
    """Return the largest error but for the odd positions, unless one of those is ruined."""
    if not np.isfinite(errors).all():
        return np.inf
    largest = np.abs(errors).max(-1)
    real = largest if counted is None else largest[counted.any(-1)]
    if not real.size:
        return 0.0
    if vectors is Vectors.FEATURES:
        moved, length = (np.linalg.norm(each.astype("f8"), axis=-1) for each in (errors, expected))
        if (moved > _MOST_MOVED * length).any():
            return float(real.max())
    return float(np.quantile(real, 1 - vectors.value, method="higher"))
