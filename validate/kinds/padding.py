"""The positions of an output that belong to a sequence's padding, and so do not count."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from triton_parity.core.datasets import synthetic
from triton_parity.core.signature import Array, Arrays, Signature, TensorSpec


@dataclass(frozen=True)
class Padding:
    """An input that marks padding, and the output's axes that run along it."""

    mask: TensorSpec
    axes: tuple[int, ...]

    def real_positions(self, inputs: Arrays, shape: tuple[int, ...]) -> Array | None:
        """Return where an output of this shape is real, or None if all of it is."""
        real = real_tokens(self.mask, inputs[self.mask.name])
        if real.all() or any(shape[axis] != real.shape[1] for axis in self.axes):
            return None
        counted = np.ones(shape, bool)
        for axis in self.axes:
            others = tuple(each for each in range(1, len(shape)) if each != axis)
            counted &= np.expand_dims(real, others)
        return counted


def real_tokens(spec: TensorSpec, mask: Array) -> Array:
    return np.asarray(mask == 0 if synthetic.marks_padding(spec) else mask != 0)


def mask_inputs(signature: Signature, inputs: Arrays) -> list[TensorSpec]:
    """Return the inputs that mark padding: zeros and ones, with the real positions in one run.

    A mask with gaps, such as one of legal moves or of missing readings, marks no padding.
    """
    masks = []
    for spec in filter(synthetic.is_mask, signature.inputs):
        values = inputs[spec.name]
        if values.dtype.hasobject or not np.isin(values, (0, 1)).all():
            continue
        edges = np.diff(real_tokens(spec, values), axis=1, prepend=False, append=False)
        if (edges.sum(1) <= 2).all():
            masks.append(spec)
    return masks


def recognise(
    signature: Signature, output: TensorSpec, answered: Sequence[tuple[Arrays, Arrays]]
) -> Padding | None:
    """Find the mask whose length an output follows, in these inputs and their answers."""
    for mask in mask_inputs(signature, answered[0][0]):
        axes = [
            axis
            for axis, size in enumerate(output.shape, 1)
            if size == mask.shape[0]
            and all(
                answer[output.name].shape[axis] == inputs[mask.name].shape[1]
                for inputs, answer in answered
            )
        ]
        # With a fixed length, a second axis of that size is more likely a coincidence.
        if axes:
            return Padding(mask, tuple(axes if mask.shape[0] == -1 else axes[:1]))
    return None
