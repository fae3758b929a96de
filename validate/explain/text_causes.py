"""Recognising a text model that ignores its mask or its token types, or that cuts its texts."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import numpy as np

from triton_parity.core import output_diff
from triton_parity.core.datasets.text import roles
from triton_parity.core.datasets.text.roles import Role
from triton_parity.core.errors import InputError, ParityError
from triton_parity.core.signature import Array, Arrays, Signature
from triton_parity.runtime.runner import Runner
from triton_parity.validate.kinds import padding
from triton_parity.validate.reports.report import SampleResult

_USUAL_LIMITS = (128, 256, 64, 384, 512, 32, 1024, 2048)
_SAMPLES = 2


def recognise(
    reference: Runner,
    worst: Sequence[SampleResult],
    name: str,
    explains: Callable[[Array, Array], bool],
) -> str | None:
    """Return the fault with which the reference, too, would give the candidate's answers."""
    samples = [each for each in worst if name in each.actual][:_SAMPLES]
    if not samples:
        return None
    candidates = [dict(_faults(reference.signature, each.sample.inputs)) for each in samples]

    def is_reproduced(sample: SampleResult, inputs: Arrays | None) -> bool:
        with suppress(ParityError):
            actual = sample.actual[name]
            answer = reference.run(inputs)[name] if inputs else None
            if answer is not None and answer.shape == actual.shape == sample.expected[name].shape:
                error = output_diff.errors(sample.expected[name], actual)
                return explains(error, output_diff.errors(answer, actual))
        return False

    for cause in candidates[0]:
        pairs = zip(samples, candidates, strict=True)
        if all(is_reproduced(sample, faults.get(cause)) for sample, faults in pairs):
            return cause
    return None


def _faults(signature: Signature, inputs: Arrays) -> Iterator[tuple[str, Arrays]]:
    """Yield each fault in words, with the inputs that a model with it would in effect see."""
    try:
        by_role = {role: name for name, role in roles.of(signature.inputs).items()}
    except InputError:
        return
    if (types := by_role.get(Role.TYPES)) and inputs[types].any():
        cause = f"Token types ignored: it answers as if '{types}' were all zeros."
        yield cause, {**inputs, types: np.zeros_like(inputs[types])}
    mask = next((spec for spec in signature.inputs if spec.name == by_role.get(Role.MASK)), None)
    if mask is None:
        return
    values = inputs[mask.name]
    real = padding.real_tokens(mask, values)

    def with_real(tokens: Array) -> Arrays:
        flipped = np.where(tokens == real, values, values == 0)
        return {**inputs, mask.name: flipped.astype(values.dtype)}

    if not real.all():
        cause = f"Mask ignored: it answers as if '{mask.name}' marked no padding."
        yield cause, with_real(np.ones_like(real))
    for limit in _USUAL_LIMITS:
        if real[..., limit:].any():
            cause = f"Texts cut short: it answers as if it saw only the first {limit} tokens."
            yield cause, with_real(real & (np.arange(real.shape[-1]) < limit))
