import io
import os
import pickle
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision import transforms

from triton_parity import convert
from triton_parity.core import InputError, Preprocessing, Signature, TensorSpec
from triton_parity.core.datasets import csv_rows, images, labels
from triton_parity.core.datasets.batches import Batch, DataSpec, join, rebatch
from triton_parity.core.datasets.readers import open_data

CLASSES = labels.read_labels("cifar10")
PREPROCESSING = Preprocessing((0.4, 0.5, 0.6), (0.2, 0.25, 0.3))
DATA_SPEC = DataSpec(
    Signature((TensorSpec("x", "FP32", (3, 32, 32)),), (TensorSpec("y", "FP32", (10,)),)),
    PREPROCESSING,
    CLASSES,
)
PIXELS = np.random.default_rng(0).integers(0, 256, (20, 32, 32, 3), np.uint8)
LABELS = np.arange(20) // 2
NORMALISE = transforms.Compose(
    [transforms.ToTensor(), transforms.Normalize(PREPROCESSING.mean, PREPROCESSING.std)]
)
EXPECTED = np.stack([NORMALISE(each) for each in PIXELS])
CHW = PIXELS.transpose(0, 3, 1, 2)


def read(data, data_spec=DATA_SPEC):
    return join(list(open_data(data, data_spec).batches(7)))


def npz(**arrays):
    def write(folder):
        np.savez_compressed(folder / "d.npz", **arrays)
        return folder / "d.npz"

    return write


def messy_folder(folder):
    for index, pixels in enumerate(PIXELS):
        home = folder / "test" / CLASSES[LABELS[index]].title()
        home.mkdir(parents=True, exist_ok=True)
        suffix = ("PNG", "bmp", "Tiff", "webp")[index % 4]
        Image.fromarray(pixels).save(home / f"{index:02} 猫.{suffix}", lossless=True)
        for junk in ("._00.png", "Thumbs.db", "notes.txt"):
            (home / junk).write_bytes(b"junk")
    (folder / ".cache").mkdir()
    Image.new("RGB", (4, 4)).save(folder / ".cache" / "x.png")
    return folder


def spreadsheet(folder):
    rows = ["Exported;;", "Label;File;Note"]
    (folder / "img").mkdir()
    for index, pixels in enumerate(PIXELS):
        Image.fromarray(pixels).save(folder / "img" / f"{index}.png")
        rows.append(
            f"{CLASSES[LABELS[index]].upper() if index % 2 else LABELS[index]};img\\{index}.png;ok"
        )
    (folder / "d.csv").write_text("\r\n".join([*rows, ";;"]), encoding="utf-16")
    return folder / "d.csv"


def cifar_pickle(protocol):
    def write(folder):
        content = {b"data": CHW.reshape(20, -1), b"labels": LABELS.tolist()}
        (folder / "test_batch").write_bytes(pickle.dumps(content, protocol))
        return folder

    return write


def cifar_binary(folder):
    np.column_stack([LABELS.astype(np.uint8), CHW.reshape(20, -1)]).tofile(
        folder / "test_batch.bin"
    )
    return folder / "test_batch.bin"


FORMS = {
    "nhwc": npz(images=PIXELS, labels=LABELS),
    "nchw": npz(x_test=CHW, y_test=LABELS[:, None]),
    "fortran": npz(images=np.asfortranarray(PIXELS), labels=np.eye(10)[LABELS]),
    "floats to 1": npz(images=PIXELS / 255, labels=np.array(CLASSES)[LABELS]),
    "floats to 255": npz(images=PIXELS.astype(">f4"), labels=9 - LABELS, classes=CLASSES[::-1]),
    "normalised": npz(x=EXPECTED, y=LABELS),
    "normalised nhwc": npz(x=EXPECTED.transpose(0, 2, 3, 1), y=LABELS),
    "folder": messy_folder,
    "csv": spreadsheet,
    **{f"cifar pickle {protocol}": cifar_pickle(protocol) for protocol in (2, 4, 5)},
    "cifar binary": cifar_binary,
    "images in Python": lambda _: (
        (Image.fromarray(p), y) for p, y in zip(PIXELS, LABELS, strict=True)
    ),
    "a DataLoader": lambda _: torch.utils.data.DataLoader(
        list(zip(EXPECTED, LABELS, strict=True)), 3
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_torchvisions_tensors(tmp_path, form):
    batch = read(FORMS[form](tmp_path))
    np.testing.assert_allclose(batch.inputs["x"], EXPECTED, atol=1e-6)
    assert batch.labels.tolist() == LABELS.tolist()
    assert batch.inputs["x"].flags.c_contiguous


def test_a_limit_takes_the_first_rows_of_an_array_and_every_class_of_a_folder(tmp_path):
    limited = replace(DATA_SPEC, limit=4)
    assert read(FORMS["nhwc"](tmp_path), limited).labels.tolist() == [0, 0, 1, 1]
    assert read(messy_folder(tmp_path), limited).labels.tolist() == [0, 1, 2, 3]


@given(st.integers(20, 90), st.integers(20, 90), st.sampled_from(["bilinear", "bicubic"]))
def test_resize_and_crop_are_torchvisions(height, width, method):
    image = Image.fromarray(PIXELS[0]).resize((width, height))
    resize = transforms.Resize(37, transforms.InterpolationMode(method))
    data_spec = replace(
        DATA_SPEC, preprocessing=replace(PREPROCESSING, resize=(37,), interpolation=method)
    )
    expected = NORMALISE(transforms.CenterCrop(32)(resize(image)))
    np.testing.assert_allclose(read([image], data_spec).inputs["x"][0], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("image", "kind", "colour"),
    [
        (Image.new("L", (5, 3), 70), "PNG", (70, 70, 70)),
        (Image.new("1", (5, 3), 1), "BMP", (255, 255, 255)),
        (Image.new("RGB", (5, 3), (10, 20, 30)).quantize(), "PNG", (10, 20, 30)),
        (Image.new("RGBA", (5, 3), (10, 20, 30, 128)), "PNG", (10, 20, 30)),
        (Image.new("CMYK", (5, 3), (0, 255, 255, 0)), "JPEG", (255, 0, 0)),
        (Image.new("I;16", (5, 3), 100 * 257), "PNG", (100, 100, 100)),
        (Image.new("I;16", (5, 3), 100 * 257), "TIFF", (100, 100, 100)),
    ],
)
def test_image_modes(image, kind, colour):
    image.save(buffer := io.BytesIO(), kind)
    np.testing.assert_allclose(images.read_image(buffer), np.full((3, 5, 3), colour), atol=1)


def test_exif_rotation_is_applied():
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(PIXELS[0])).save(buffer := io.BytesIO(), "PNG", exif=exif)
    assert (images.read_image(buffer) == PIXELS[0]).all()


def test_an_unreadable_image_is_named(tmp_path, caplog):
    (messy_folder(tmp_path) / "test" / "Cat" / "cut.jpg").write_bytes(b"\xff\xd8\xff")
    dataset = open_data(tmp_path, DATA_SPEC)
    assert sum(map(len, dataset.read())) == 20
    assert dataset.skipped == ["test/Cat/cut.jpg"]
    assert "cut.jpg" in caplog.text
    with pytest.raises(InputError, match=r"cut\.jpg"):
        read(tmp_path / "test" / "Cat" / "cut.jpg")


def test_pixels_need_a_normalisation(tmp_path):
    with pytest.raises(InputError, match="--mean"):
        read(FORMS["nhwc"](tmp_path), replace(DATA_SPEC, preprocessing=Preprocessing()))


def test_several_inputs_go_by_name(tmp_path):
    specs = (
        TensorSpec("ids", "INT64", (-1,), ((1, 8),)),
        TensorSpec("mask", "FP32", (-1,), ((1, 8),)),
    )
    data_spec = DataSpec(Signature(specs, ()))
    batch = read(npz(mask=np.ones((3, 5), bool), ids=np.full((3, 5), 7, "i2"))(tmp_path), data_spec)
    assert batch.inputs["ids"].dtype == np.int64
    assert (batch.inputs["ids"] == 7).all()
    for arrays, cause in (
        ({"a": np.ones((3, 5)), "b": np.ones((3, 5))}, "Name each array"),
        ({"ids": np.ones((3, 9)), "mask": np.ones((3, 9))}, r"1\.\.8"),
        ({"ids": np.full((3, 5), 0.5), "mask": np.ones((3, 5))}, "do not fit"),
        ({"ids": np.ones((3, 5)), "mask": np.ones((2, 5))}, "number of samples"),
    ):
        with pytest.raises(InputError, match=cause):
            read(npz(**arrays)(tmp_path), data_spec)


def test_no_pickle_is_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "data_batch_1").write_bytes(pickle.dumps({b"data": Payload()}))
    np.save(tmp_path / "objects.npy", np.array([Payload()]))
    for name, cause in (("data_batch_1", "mkdir"), ("objects.npy", "pickled")):
        with pytest.raises(InputError, match=cause):
            read(tmp_path / name)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("form", ["nhwc", "csv", "cifar pickle 2", "cifar binary", "npy", "png"])
def test_a_damaged_file_is_read_or_gets_a_clear_error(tmp_path, form):
    np.save(tmp_path / "d.npy", PIXELS)
    Image.fromarray(PIXELS[0]).save(tmp_path / "d.png")
    path = FORMS[form](tmp_path) if form in FORMS else tmp_path / f"d.{form}"
    path = path / "test_batch" if path.is_dir() else path
    whole = path.read_bytes()

    @given(st.integers(-200, 200), st.binary(max_size=3), st.booleans())
    def check(index, patch, cut):
        path.write_bytes(whole[:index] + patch + (b"" if cut else whole[index:][len(patch) :]))
        try:
            batch = read(path)
        except InputError:
            return
        assert batch.inputs["x"].shape == (len(batch), 3, 32, 32)

    check()


@given(st.lists(st.integers(1, 9), min_size=1, max_size=8), st.integers(1, 12))
def test_rebatching_keeps_every_sample_in_order(sizes, size):
    parts = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    batches = list(rebatch((Batch({"x": p}, tuple(map(str, p)), p) for p in parts), size))
    assert {len(batch) for batch in batches[:-1]} <= {size}
    assert join(batches).inputs["x"].tolist() == list(range(sum(sizes)))


LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"


def forty_images(folder):
    for index in range(40):
        Image.fromarray(PIXELS[index % 20]).save(folder / f"{index}.png")
    return [f"{index}.png,cat,fine" for index in range(40)]


def write_list(folder, rows):
    (folder / "d.csv").write_text("\n".join(["path,label,note", *rows]))
    return folder / "d.csv"


@pytest.mark.parametrize("broken", ['"0.png,cat,fine', '0.png,"cat,fine', '0.png,cat,"fine'])
@pytest.mark.parametrize("later", ["20.png,cat,fine", '20.png,cat,"fine"', '20.png,cat,5"'])
def test_an_unclosed_quote_is_refused_with_its_line(tmp_path, broken, later):
    rows = forty_images(tmp_path)
    rows[0], rows[20] = broken, later
    with pytest.raises(InputError, match=r"Line 2 of .* opens a quote"):
        read(write_list(tmp_path, rows))


def test_a_note_may_span_lines(tmp_path):
    rows = forty_images(tmp_path)
    rows[3] = '3.png,dog,"blurred,\nand ""dark"""'
    assert read(write_list(tmp_path, rows)).labels.tolist() == [3] * 3 + [5] + [3] * 36


def test_short_rows_are_not_padded_to_the_widest(tmp_path):
    (tmp_path / "d.csv").write_text("x," * 999 + "\n" + "a\n" * 20_000)
    table = csv_rows.Table(tmp_path / "d.csv", "list", 1 << 20, is_row=lambda _: False)
    assert sum(len(row.cells) for row in table) == 999 + 20_000


def test_one_lfs_pointer_among_the_images_is_refused(tmp_path):
    rows = forty_images(tmp_path)
    (tmp_path / "7.png").write_bytes(LFS_POINTER)
    (tmp_path / "d.npz").write_bytes(LFS_POINTER)
    for data in (tmp_path, write_list(tmp_path, rows), tmp_path / "d.npz"):
        with pytest.raises(InputError, match="git lfs pull"):
            read(data)


def test_up_to_a_tenth_of_the_images_may_be_unreadable(tmp_path):
    forty_images(tmp_path)
    for index in range(4):
        (tmp_path / f"{index}.png").write_bytes(b"")
    assert len(read(tmp_path)) == 36
    (tmp_path / "4.png").write_text("<html>Not found</html>")
    with pytest.raises(InputError, match="5 of the 40 images"):
        read(tmp_path)


@pytest.mark.parametrize("name", ["images.csv", "batch.bin"])
def test_a_folder_is_read_as_images_whatever_its_name(tmp_path, name):
    (tmp_path / name).mkdir()
    Image.fromarray(PIXELS[0]).save(tmp_path / name / "0.png")
    assert read(tmp_path / name).names == ("0.png",)


def test_a_file_that_no_reader_matches_is_refused(tmp_path):
    (tmp_path / "d.xyz").write_text("something else")
    with pytest.raises(InputError, match="not a supported kind of data"):
        read(tmp_path / "d.xyz")


def test_an_empty_path_is_not_the_current_folder(tmp_path, monkeypatch):
    forty_images(tmp_path)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="is empty"):
        read("")


class FillsGaps(torch.nn.Linear):
    def forward(self, x):
        return super().forward(torch.nan_to_num(x, 0.0, 0.0, 0.0))


@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (np.inf, "infinity")])
def test_a_value_that_is_not_finite_is_blamed_on_the_data(tmp_path, cli, value, word):
    rows = np.random.default_rng(0).normal(size=(50, 4)).astype("f4")
    rows[17, 2] = value
    np.save(tmp_path / "d.npy", rows)
    where = ("--data", tmp_path / "d.npy", "--repo", tmp_path / "models")
    for name, model in (("plain", torch.nn.Linear(4, 3)), ("fills", FillsGaps(4, 3))):
        convert.trace(model, input_shape="4", max_batch_size=4, name=name, repo=where[-1])
    for words in (("compare", "plain", "plain", "--local"), ("diagnose", "plain")):
        done = cli("validate", *words, *where)
        assert done.code == 2
        assert f"d.npy[17] has {word}" in done.err
    convert.fp16("fills", repo=where[-1])
    done = cli("validate", "compare", "fills", "fp16", "--local", *where)
    assert done.code == 0, done.out
    assert "on 50 samples" in done.out


def test_a_value_beyond_the_inputs_type_is_refused(tmp_path):
    data_spec = DataSpec(Signature((TensorSpec("x", "FP16", (2,)),), ()))
    with pytest.raises(InputError, match="70000 overflows"):
        read(npz(x=np.array([[1.0, 7e4]]))(tmp_path), data_spec)


def test_reading_an_image_leaves_other_threads_warnings_alone():
    reading, checked = threading.Event(), threading.Event()

    class Paused(io.BytesIO):
        def read(self, *size):
            warnings.warn("from the reader", stacklevel=1)
            reading.set()
            checked.wait(30)
            return super().read(*size)

    Image.fromarray(PIXELS[0]).save(buffer := io.BytesIO(), "PNG")
    with (
        warnings.catch_warnings(record=True, action="always") as seen,
        ThreadPoolExecutor() as pool,
    ):
        before = list(warnings.filters)
        pixels = pool.submit(images.read_image, Paused(buffer.getvalue()))
        reading.wait(30)
        warnings.warn("from the caller", stacklevel=1)
        checked.set()
        assert (pixels.result() == PIXELS[0]).all()
        assert warnings.filters == before
    assert [str(each.message) for each in seen] == ["from the caller"]
