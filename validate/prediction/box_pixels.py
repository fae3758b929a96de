"""Taking boxes from a model's own units back to the pixels of the image that the user gave."""

import numpy as np

from triton_parity.core.datasets import images, preprocessing
from triton_parity.core.datasets.batches import DataSpec
from triton_parity.core.signature import Array
from triton_parity.validate.prediction.one_sample import Sample

# A box in fractions of the image may reach over its edge, but not this far.
_LARGEST_FRACTION = 2


def in_image(corners: Array, sample: Sample, data_spec: DataSpec) -> Array:
    """Return [N, 4] corners in the image file's pixels, or for an array in the input's."""
    spec = next(each for each in data_spec.signature.inputs if preprocessing.layout(each.shape))
    sizes = dict(
        zip(str(preprocessing.layout(spec.shape)), sample.inputs[spec.name].shape[1:], strict=True)
    )
    sent = np.array([sizes["W"], sizes["H"]])
    points = corners.reshape(-1, 2, 2)
    fractions = points if np.abs(points).max(initial=0) <= _LARGEST_FRACTION else points / sent
    original = _size_of_image(sample)
    if original is None:
        return np.asarray((fractions.clip(0, 1) * sent).reshape(-1, 4))
    steps, resized = data_spec.preprocessing, original
    if steps.resize and len(steps.resize) == 1:
        resized = steps.resize[0] * original // original.min()
    elif steps.resize:
        resized = np.array(steps.resize[::-1])
    crop = steps.crop_for(*preprocessing.geometry(spec)[1:])
    seen = np.array([crop[-1], crop[0]]) if crop else resized
    in_resized = fractions * seen + np.round((resized - seen) / 2)
    return np.asarray((in_resized * original / resized).clip(0, original).reshape(-1, 4))


def _size_of_image(sample: Sample) -> Array | None:
    """Return the width and height of the upright image, or None if the file is no image."""
    if sample.path is None:
        return None
    try:
        return np.array(images.read_image(sample.path).shape[1::-1])
    except images.UnreadableImageError:
        return None
