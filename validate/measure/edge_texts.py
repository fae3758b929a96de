"""Making texts of a given length from short ones, by running them together.

One text that is only repeated says at its end what it said at its start, so that a model which
drops the end may give much the same answer.
"""

from collections.abc import Mapping

import numpy as np

from triton_parity.core.datasets.batches import Batch
from triton_parity.core.datasets.text import roles
from triton_parity.core.datasets.text.roles import Role
from triton_parity.core.errors import InputError
from triton_parity.core.signature import Array, Signature


def is_text(signature: Signature, batch: Batch) -> bool:
    """Return whether these are tokens from the text reader, which knows what their padding is."""
    try:
        return batch.padding is not None and bool(roles.of(signature.inputs))
    except InputError:
        return False


def run_together(
    signature: Signature, source: Batch, shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, Array]:
    """Return samples without padding. Each starts as one of `source`, and goes on with the next."""
    role_of = roles.of(signature.inputs)
    real = _real_tokens(signature, source)
    length = next(shapes[name][-1] for name, role in role_of.items() if role is Role.IDS)
    counts = real.sum(1)
    picked = ((np.cumsum(counts) - counts)[:, None] + np.arange(length)) % counts.sum()
    inputs = {}
    for name, role in role_of.items():
        array = source.inputs[name]
        if role is Role.LENGTH:
            made = np.full(len(source), length)
        elif role is Role.POSITIONS:
            made = np.tile(np.arange(length), len(source))
        else:
            made = array.reshape(real.shape)[real][picked]
        inputs[name] = made.astype(array.dtype).reshape(len(source), *shapes[name])
    return inputs


def without_padding(signature: Signature, sample: Batch) -> dict[str, Array]:
    """Return one text with only the padding that the model's sizes demand."""
    assert sample.padding
    (real,) = _real_tokens(signature, sample)
    inputs = {
        name: sample.inputs[name] if role is Role.LENGTH else sample.inputs[name][..., real]
        for name, role in roles.of(signature.inputs).items()
    }
    return sample.padding.to_fit(inputs, signature.inputs)


def _real_tokens(signature: Signature, batch: Batch) -> Array:
    assert batch.padding
    names = {role: name for name, role in roles.of(signature.inputs).items()}
    marker = names.get(Role.MASK, names[Role.IDS])
    real = (batch.inputs[marker] != batch.padding.fills[marker]).reshape(len(batch), -1)
    return np.asarray(real | ~real.any(1, keepdims=True))
