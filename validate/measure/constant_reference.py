"""Finding out whether the reference's answer depends on its input."""

import numpy as np

from triton_parity.core import masked_outputs, output_diff
from triton_parity.core.datasets import synthetic
from triton_parity.core.errors import ParityError
from triton_parity.core.signature import Array
from triton_parity.runtime.runner import Runner, rows
from triton_parity.validate.measure import metrics
from triton_parity.validate.measure.data_pass import ReferenceRun

# FP32 kernels alone move an answer this much between rows of a batch, as a fraction of its peak.
_KERNEL_NOISE = 1e-5
_RANDOM_SAMPLES = 8


def reference_varies(reference: Runner, run: ReferenceRun) -> bool | None:
    """Return whether two inputs got different answers, or None if only one could be tried."""
    first = run.first_answers[0]
    if any(_exceeds_noise(first[name], spread) for name, spread in run.variation.items()):
        return True
    # The data may be a single sample, or all of one class, so random inputs are tried too.
    try:
        if _varies_on_random_inputs(reference, first):
            return True
    except ParityError:
        if run.sample_count == 1:
            return None
    # Answers with NaN fail the `finite` check, which says more than this one would.
    return any(each.dtype.kind == "f" and np.isnan(each).any() for each in first.values())


def _varies_on_random_inputs(reference: Runner, first: dict[str, Array]) -> bool:
    inputs = synthetic.random_inputs(reference.signature.inputs, _RANDOM_SAMPLES)
    previous = None
    for row in range(_RANDOM_SAMPLES):
        answer = reference.run(rows(inputs, [row]))
        for name, before in first.items():
            values = answer[name]
            if values.shape[1:] != before.shape[1:]:
                return True
            if _exceeds_noise(
                before, metrics.largest(output_diff.errors(before[:1], values)).max()
            ):
                return True
            # Samples that are sent alone meet the same kernels, so any difference between them is
            # the model's own, however small it is beside an offset.
            if previous and not np.array_equal(previous[name], values):
                return True
        previous = answer
    return False


def _exceeds_noise(values: Array, spread: float) -> bool:
    noise = _KERNEL_NOISE * masked_outputs.peak(values) if values.dtype.kind == "f" else 0
    return spread > noise
