"""Images for a hub model are what its stored image processor makes of them."""

from dataclasses import replace

import numpy as np
import pytest
import transformers
from PIL import Image

from triton_parity.core import Signature, TensorSpec
from triton_parity.core.datasets import image_processor
from triton_parity.core.datasets.batches import DataSpec
from triton_parity.core.datasets.processor import Processor
from triton_parity.core.datasets.to_inputs import prepare_image

PIXELS = np.random.default_rng(0).integers(0, 256, (61, 97, 3), dtype=np.uint8)
SQUARE, SMALL = {"height": 56, "width": 56}, {"height": 28, "width": 28}
SETTINGS = {
    "ViT": {"size": SQUARE},
    "ConvNext": {"size": {"shortest_edge": 56}},
    "Bit": {"size": {"shortest_edge": 64}, "crop_size": SQUARE},  # DINOv2's.
    "Detr": {"size": {"shortest_edge": 56, "longest_edge": 80}},
    "EfficientNet": {"size": SQUARE},  # It divides by the std twice.
}


@pytest.fixture
def stored(tmp_path):
    def make(name):
        processor = getattr(transformers, f"{name}ImageProcessor")(**SETTINGS[name])
        processor.save_pretrained(tmp_path)
        return processor, image_processor.describe(processor)[1]

    return make


def ours(folder, steps, shape, pixels=PIXELS, /, dtype="FP32", **ranges):
    signature = Signature((TensorSpec("x", dtype, shape, **ranges),), ())
    data_spec = DataSpec(signature, steps, processor=folder and Processor(folder))
    return prepare_image(pixels, data_spec, "an image")["x"]


def theirs(processor, **options):
    return processor(Image.fromarray(PIXELS), return_tensors="np", **options)["pixel_values"]


@pytest.mark.parametrize(
    ("name", "side", "resize", "options"),
    [
        ("ViT", 56, None, {}),
        ("ViT", 28, None, {"size": SMALL}),
        ("ConvNext", 56, (64,), {}),
        ("ConvNext", 28, (32,), {"size": {"shortest_edge": 28}}),
        ("Bit", 56, (64,), {}),
        ("Bit", 28, (32,), {"size": {"shortest_edge": 32}, "crop_size": SMALL}),
        ("Detr", 28, None, {"size": SMALL}),
        ("EfficientNet", 56, None, {}),
    ],
)
def test_a_fixed_size(stored, tmp_path, name, side, resize, options):
    processor, steps = stored(name)
    made = ours(tmp_path, replace(steps, resize=resize), (3, side, side))
    np.testing.assert_allclose(made, theirs(processor, **options), atol=1e-5)


@pytest.mark.parametrize(
    ("most", "options"), [(90, {}), (40, {"size": {"shortest_edge": 40, "longest_edge": 40}})]
)
def test_ranges_keep_the_proportions(stored, tmp_path, most, options):
    processor, steps = stored("Detr")
    made = ours(tmp_path, steps, (3, -1, -1), bounds=((8, most),) * 2)
    np.testing.assert_allclose(made, theirs(processor, **options), atol=1e-5)


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("size", [(1, 300), (300, 1), (2, 2), (61, 97)])
def test_any_image_gets_an_allowed_size(stored, tmp_path, name, size):
    pixels, ranges = (
        np.zeros((*size, 3), np.uint8),
        {"bounds": ((16, 32), (16, 48)), "steps": (8, 8)},
    )
    height, width = ours(tmp_path, stored(name)[1], (3, -1, -1), pixels, **ranges).shape[2:]
    assert height in (16, 24, 32)
    assert width in (16, 24, 32, 40, 48)


def test_another_normalisation_keeps_the_processors_resize(stored, tmp_path):
    processor, steps = stored("Bit")
    pixels = theirs(processor, do_normalize=False, do_rescale=False)
    plain = ours(tmp_path, replace(steps, mean=(0,), std=(1,)), (3, 56, 56))
    np.testing.assert_allclose(plain, pixels / 255, atol=1e-6)
    embedded = ours(tmp_path, steps, (56, 56, 3), dtype="UINT8")
    np.testing.assert_array_equal(embedded, pixels.transpose(0, 2, 3, 1))


@pytest.mark.parametrize("given", [{"resize": (90,)}, {"crop": (40,)}])
def test_another_resize_or_crop_is_obeyed(stored, tmp_path, given):
    steps = replace(stored("Bit")[1], **given)
    shape = (3, 56, 56)
    np.testing.assert_array_equal(ours(tmp_path, steps, shape), ours(None, steps, shape))
