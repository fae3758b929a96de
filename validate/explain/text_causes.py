"""Recognising a text model that ignores its mask or its token types, or that cuts its texts."""

from collections.abc import Callable, Iterator

import numpy as np

from triton_parity.core import output_diff
from triton_parity.core.datasets.text import roles
from triton_parity.core.datasets.text.roles import Role
from triton_parity.core.errors import InputError, ParityError
from triton_parity.core.signature import Array, Arrays, Signature
from triton_parity.runtime.runner import Runner
from triton_parity.validate.kinds import padding
from triton_parity.validate.measure.data_pass import CandidateRun
from triton_parity.validate.reports.report import SampleResult

_USUAL_LIMITS = (128, 256, 64, 384, 512, 32, 1024, 2048)
_WORST = 2
_OTHERS = 16


def recognise(
    reference: Runner, run: CandidateRun, name: str, explains: Callable[[Array, Array], bool]
) -> str | None:
    """Return the fault with which the reference, too, would give the candidate's answers."""
    worst = [each for each in run.worst_samples if name in each.actual][:_WORST]
    if not worst:
        return None
    # A confident classifier has few answers, so any two faults can agree on the worst samples.
    others = [each for each in run.first_samples if name in each.actual][:_OTHERS]

    def errors(sample: SampleResult, cause: str) -> tuple[Array, Array] | None:
        """Return the candidate's error, and what is left of it against a reference with `cause`."""
        expected, actual = sample.expected[name], sample.actual[name]
        inputs = dict(_faults(reference.signature, sample.sample.inputs)).get(cause)
        try:
            answer = reference.run(inputs)[name] if inputs else expected
        except ParityError:
            return None
        if not answer.shape == actual.shape == expected.shape:
            return None
        return output_diff.errors(expected, actual), output_diff.errors(answer, actual)

    for cause, _ in _faults(reference.signature, worst[0].sample.inputs):
        found = [errors(sample, cause) for sample in worst]
        if not all(pair and explains(*pair) for pair in found):
            continue
        found += [errors(sample, cause) for sample in others]
        pooled = zip(*filter(None, found), strict=True)
        if explains(*(np.concatenate(side, axis=None) for side in pooled)):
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
