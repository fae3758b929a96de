"""Padding samples of different lengths, as a client does to send them in one request."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from triton_parity.core.signature import Array, Arrays, TensorSpec


@dataclass(frozen=True)
class Padding:
    """How to pad: the value for each input, by name, and whether it goes before the sample."""

    fills: Mapping[str, float]
    left: bool = False
    by_batch: bool = True  # False if only samples of one length may share a batch.

    def renamed(self, names: Mapping[str, str]) -> "Padding":
        return replace(self, fills={own: self.fills[name] for name, own in names.items()})

    def to_shape(self, name: str, array: Array, shape: Sequence[int]) -> Array:
        """Pad an input, whose first dimension counts samples, so that each has this shape."""
        if array.shape[1:] == tuple(shape):
            return array
        padded = np.full((len(array), *shape), self.fills[name], array.dtype)
        sizes = zip(array.shape[1:], shape, strict=True)
        spans = [slice(full - own, None) if self.left else slice(own) for own, full in sizes]
        padded[:, *spans] = array
        return padded

    def to_fit(self, inputs: Arrays, specs: Sequence[TensorSpec]) -> dict[str, Array]:
        """Pad to the smallest shapes that the model takes. A size beyond its largest is kept."""
        fitted = {}
        for spec in specs:
            array = inputs[spec.name]
            axes = zip(array.shape[1:], spec.shape, spec.sizes, strict=True)
            shape = [
                own if declared == -1 and not spec.bounds else _round_up(own, allowed)
                for own, declared, allowed in axes
            ]
            fitted[spec.name] = self.to_shape(spec.name, array, shape)
        return fitted

    def to_longest(self, parts: Sequence[Arrays]) -> list[dict[str, Array]]:
        """Pad each part to the largest size that any has, in each dimension."""
        shapes = {
            name: [
                max(sizes) for sizes in zip(*(part[name].shape[1:] for part in parts), strict=True)
            ]
            for name in parts[0]
        }
        return [
            {name: self.to_shape(name, part[name], shape) for name, shape in shapes.items()}
            for part in parts
        ]

    def strip(self, name: str, sample: Array) -> Array:
        """Return one sample of an input without padding: the same, whichever batch it was in."""
        if not sample.ndim:
            return sample
        found = np.nonzero(sample != self.fills[name])
        if not found[0].size:
            return sample[:0]
        spans = [slice(at.min(), None) if self.left else slice(at.max() + 1) for at in found]
        return sample[*spans]


def _round_up(size: int, allowed: range) -> int:
    if size > allowed[-1]:
        return size
    return max(allowed[0], size + (allowed[0] - size) % allowed.step)
