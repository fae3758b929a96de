"""Whether a text's answer changes with its padding, and so with the other texts of its batch.

Two models can share that fault, and then agree on every batch.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from triton_parity.core import output_diff
from triton_parity.core.errors import ModelError
from triton_parity.core.precision import BF16, INT8
from triton_parity.core.signature import Arrays
from triton_parity.runtime.runner import Runner, rows
from triton_parity.validate.measure import edge_texts
from triton_parity.validate.measure.data_pass import ReferenceRun
from triton_parity.validate.tolerance.noise import MAX_RELATIVE_RMS

_SAMPLES = 4


def warnings(reference: Runner, run: ReferenceRun) -> Iterator[str]:
    """Send a few texts again without their padding, and compare the outputs of a fixed shape."""
    if reference.identity.provenance.precision in (BF16.name, INT8.name):
        return  # Its own rounding could change an answer by as much.
    specs = reference.signature.outputs
    names = [spec.name for spec in specs if spec.is_float and -1 not in spec.shape]
    with suppress(ModelError):  # The check `sizes` reports a length that a model fails on.
        pairs = [
            (answer, reference.run(inputs))
            for inputs, answer in islice(_unpadded(reference, run), _SAMPLES if names else 0)
        ]
        for name in names if pairs else ():
            padded, alone = ([each[name] for each in side] for side in zip(*pairs, strict=True))
            if output_diff.pooled_difference(alone, padded).exceeds(relative_rms=MAX_RELATIVE_RMS):
                yield (
                    f"The reference's '{name}' changes when a text is padded, so a client's "
                    "answers depend on the other texts in its request. The model needs a mask, "
                    "and must apply it everywhere, also when it pools."
                )
                return


def _unpadded(reference: Runner, run: ReferenceRun) -> Iterator[tuple[Arrays, Arrays]]:
    """Yield the inputs of each padded text as it would be sent alone, and its first answer."""
    for batch, answer in zip(run.first_batches, run.first_answers, strict=True):
        for row in range(len(batch)) if edge_texts.is_text(reference.signature, batch) else ():
            sample = batch.take([row])
            alone = edge_texts.without_padding(reference.signature, sample)
            if any(alone[name].shape != array.shape for name, array in sample.inputs.items()):
                yield alone, rows(answer, [row])
