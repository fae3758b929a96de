"""Clips as data: decoding, resampling, fitting to a model, folders, lists and damaged files."""

import json
import struct
import tracemalloc
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soxr
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from speech_models import RATE, tone, write

from triton_parity.core import InputError, Preprocessing, Signature, TensorSpec, tasks
from triton_parity.core.datasets.audio.clips import read_clip
from triton_parity.core.datasets.batches import DataSpec
from triton_parity.core.datasets.processor import Processor
from triton_parity.core.datasets.readers import open_data

WAVE = TensorSpec("wave", "FP32", (-1,), ((800, RATE),))
MASK = replace(WAVE, name="attention_mask", dtype="INT64", values=(0, 1))
SCORES = TensorSpec("scores", "FP32", (2,))


def spec_of(*inputs, output=SCORES, **fields):
    fields.setdefault("preprocessing", Preprocessing(sample_rate=RATE))
    return DataSpec(Signature(inputs or (WAVE,), (output,), 8), classes=("no", "yes"), **fields)


def with_extractor(extractor, folder, *inputs):
    extractor.save_pretrained(folder / "processor")
    processor = Processor(folder / "processor")
    return spec_of(*inputs, processor=processor, preprocessing=Preprocessing())


def summary(data, data_spec):
    return [(b.names[0], int(b.labels[0])) for b in open_data(data, data_spec).batches(1)]


@pytest.fixture
def clips(tmp_path):
    for name, seconds in (("no/a.wav", 0.2), ("no/b.WAV", 0.3), ("yes/c d.flac", 0.4)):
        write(tmp_path / "clips" / name, tone(seconds))
    return tmp_path / "clips"


@given(
    rate=st.integers(4_000, 65_000) | st.sampled_from([44_100, 96_000]),
    channels=st.integers(1, 6),
    seconds=st.floats(0.1, 0.6),
    form=st.sampled_from(
        [("wav", each) for each in ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "DOUBLE", "ULAW")]
        + [("flac", "PCM_16"), ("flac", "PCM_24")]
    ),
)
def test_any_rate_depth_and_channels_give_the_same_sound(tmp_path, rate, channels, seconds, form):
    gains = np.linspace(0.5, 1.5, channels) if channels > 1 else [1]  # Their mean is 1.
    sound = np.outer(tone(seconds, rate), gains)
    path = write(tmp_path / f"a.{form[0]}", sound, rate, subtype=form[1])
    found, expected = read_clip(path, RATE, RATE).sound[:, 0], tone(seconds)
    assert abs(len(found) - len(expected)) <= 1 + RATE / rate
    count = min(len(found), len(expected))
    step = 2**-5 if form[1] in ("PCM_U8", "ULAW") else 2**-12
    np.testing.assert_allclose(found[:count], expected[:count], atol=step)


@given(count=st.integers(1, 4000), low=st.integers(20, 900), step=st.integers(1, 50))
def test_a_clip_is_padded_or_cut_to_a_size_that_the_model_takes(tmp_path, count, low, step):
    wave = replace(WAVE, bounds=((low, low + 30 * step),), steps=(step,))
    mask = replace(wave, name="mask", dtype="BOOL")
    sound = np.random.default_rng(count).uniform(-1, 1, count).astype("f4")
    dataset = open_data(write(tmp_path / "a.wav", sound, subtype="FLOAT"), spec_of(wave, mask))
    (batch,) = dataset.batches(1)
    kept = min(count, low + 30 * step)
    assert wave.admits(batch.inputs["wave"].shape[1:])
    assert batch.inputs["wave"].shape[1] < max(kept, low) + step
    assert np.array_equal(batch.inputs["wave"][batch.inputs["mask"]], sound[:kept])
    assert ("cut" in dataset.notes, "short" in dataset.notes) == (count > kept, count < low)


@settings(max_examples=80)
@given(suffix=st.sampled_from(["wav", "flac"]), at=st.integers(0, 90), noise=st.binary(max_size=4))
def test_a_damaged_header_gives_sound_or_an_error_that_names_the_file(tmp_path, suffix, at, noise):
    path = write(tmp_path / f"a.{suffix}", tone(0.1))
    raw = path.read_bytes()
    path.write_bytes(raw[:at] + noise + raw[at + len(noise) :] if noise else raw[:at])
    try:
        outcome = read_clip(path, RATE, RATE).sound
    except InputError as error:
        outcome = error.message
    assert str(path) in outcome if isinstance(outcome, str) else np.isfinite(outcome).all()


def test_a_long_clip_is_read_only_as_far_as_it_is_used(tmp_path):
    sound = np.tile(tone(1, 44_100), 120).astype("f4")
    path = write(tmp_path / "long.wav", sound, 44_100, subtype="FLOAT")
    tracemalloc.start()
    clip = read_clip(path, RATE, 10 * RATE)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert clip.was_cut
    assert peak < sound.nbytes / 4
    whole = soxr.resample(sound[: 11 * 44_100], 44_100, RATE)
    np.testing.assert_allclose(clip.sound[:, 0], whole[: 10 * RATE], atol=1e-6)


def with_sizes(raw, riff, data):
    return raw[:4] + struct.pack("<I", riff) + raw[8:40] + struct.pack("<I", data) + raw[44:]


def test_files_that_were_written_to_a_pipe_are_read_whole(tmp_path):
    wav, flac = (write(tmp_path / name, tone(0.5)) for name in ("a.wav", "a.flac"))
    expected = [read_clip(each, RATE, RATE).sound for each in (wav, flac)]
    raw = wav.read_bytes()
    for sizes in ((0x7FFFF024, 0x7FFFF000), (0xFFFFFFFF, 0xFFFFFFFF)):  # espeak-ng's and ffmpeg's.
        wav.write_bytes(with_sizes(raw, *sizes))
        assert np.array_equal(read_clip(wav, RATE, RATE).sound, expected[0])
    raw = flac.read_bytes()
    flac.write_bytes(raw[:22] + bytes(4) + raw[26:])  # The count of samples.
    assert np.array_equal(read_clip(flac, RATE, RATE).sound, expected[1])


@pytest.mark.parametrize(
    ("options", "change", "cause"),
    [
        ({}, lambda _: b"", "the file is empty"),
        ({}, lambda raw: with_sizes(raw[:44], 36, 0), "it holds no sound"),
        ({}, lambda raw: with_sizes(raw, 0, 0), "unfinished recording"),
        ({}, lambda raw: raw[:5044], "truncated, at 5,000 of 32,000 bytes"),
        ({"format": "RF64"}, lambda raw: raw[:5044], "truncated"),
        ({"format": "FLAC"}, lambda raw: raw[: len(raw) // 2], "truncated"),
        ({"format": "MP3"}, bytes, "it is MP3, and neither WAV nor FLAC"),
        ({}, lambda _: b"<html>Not found</html>", "neither WAV nor FLAC"),
        ({"subtype": "FLOAT"}, lambda raw: raw[:-4] + struct.pack("<f", np.nan), "NaN"),
        ({}, lambda _: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_a_bad_clip_is_named_with_its_cause(tmp_path, options, change, cause):
    path = write(tmp_path / "a.wav", tone(1), **options)
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(InputError, match=f"a.wav.*{cause}"):
        summary(path, spec_of())


def test_a_folder_follows_the_rules_of_an_image_folder(clips):
    for name in ("no/._a.wav", "notes.txt", "yes/broken.wav"):
        (clips / name).write_bytes(b"\0\5\x16\7")
    dataset = open_data(clips, spec_of())
    found = [(batch.names[0], batch.labels[0]) for batch in dataset.batches(1)]
    assert found == [("no/a.wav", 0), ("no/b.WAV", 0), ("yes/c d.flac", 1)]
    assert dataset.skipped == ["yes/broken.wav"]
    (clips / "yes/broken.wav").unlink()
    assert summary(clips, spec_of(limit=2)) == [("no/a.wav", 0), ("yes/c d.flac", 1)]
    for name in "xyz":
        (clips / f"{name}.m4a").write_bytes(b"\0\0\0 ftypM4A ")
    with pytest.raises(InputError, match=r"3 of the 6 clips(.|\n)*ffmpeg"):
        summary(clips, spec_of())


def test_notes_count_the_longest_pass(clips):
    write(clips / "yes/long.wav", tone(1.5))
    write(clips / "yes/quiet.wav", np.zeros(100))
    dataset = open_data(clips, spec_of())
    list(dataset.read())
    next(dataset.read())
    assert list(dataset.notes.values()) == [
        "1 of 5 clips was cut to 1 s, the longest that the model takes.",
        "1 of 5 clips was padded to 0.05 s, the shortest that the model takes.",
        "1 of 5 clips was silent.",
    ]


LISTED = [("no/a.wav", 0), ("yes/c d.flac", 1)]
UNLABELLED = [(name, -1) for name, _ in LISTED]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.csv", "path,label\nno/a.wav,no\nyes/c d.flac,YES\n", LISTED),
        ("a.csv", "no/a.wav,0\nyes/c d.flac,1\n", LISTED),
        ("a.csv", "\ufeffid;Datei;Wort\r\n7;no\\a.wav;no\r\n8;yes\\c d.flac;yes\r\n", LISTED),
        ("a.tsv", "name\tpath\tclass\nx.wav\tno/a.wav\t0\ny.wav\tyes/c d.flac\t1\n", LISTED),
        ("a.csv", "path,speaker\nno/a.wav,0\nyes/c d.flac,1\n", UNLABELLED),
        ("a.csv", "path,transcript\nno/a.wav,go\nyes/c d.flac,stop\n", UNLABELLED),
        ("a.csv", "no/a.wav,I think not\nyes/c d.flac,So it is\n", UNLABELLED),
        ("a.txt", 'no\\a.wav\r\n\r\n"yes\\c d.flac"\r\n', UNLABELLED),
        ("a.txt", "no/a.wav\tno\nyes/c d.flac\tyes\n", LISTED),
        ("a.jsonl", "\n".join(json.dumps({"audio": n, "label": y}) for n, y in LISTED), LISTED),
    ],
)
def test_lists(clips, name, text, expected):
    (clips / name).write_bytes(text.encode())
    assert summary(clips / name, spec_of()) == expected


def test_a_parquet_list_and_its_columns(clips):
    names = [name for name, _ in LISTED]
    pq.write_table(pa.table({"clean": names, "noisy": names[::-1], "y2": [0, 1]}), clips / "a.pq")
    with pytest.raises(InputError, match=r"'clean', 'noisy', 'y2'(.|\n)*--column"):
        summary(clips / "a.pq", spec_of())
    assert summary(clips / "a.pq", spec_of(columns=("clean",), label_column="y2")) == LISTED


def test_a_list_names_the_line_of_a_missing_clip(clips):
    (clips / "a.csv").write_text("path,label\nno/a.wav,no\ngone.wav,no\n")
    with pytest.raises(InputError, match=r"Line 3 .* column 'path': there is no file 'gone.wav'"):
        open_data(clips / "a.csv", spec_of())


def test_a_recogniser_has_no_class_labels(clips):
    (clips / "a.csv").write_text("path,label\nno/a.wav,no\nyes/c d.flac,yes we can\n")
    data_spec = spec_of(task=tasks.SPEECH_RECOGNITION)
    assert summary(clips / "a.csv", data_spec) == UNLABELLED
    frames = TensorSpec("hidden", "FP32", (1500, 384))
    assert {label for _, label in summary(clips, spec_of(output=frames))} == {-1}


def test_python_data(clips, monkeypatch):
    monkeypatch.chdir(clips)
    names = [name for name, _ in LISTED]
    assert summary(names, spec_of()) == summary([names], spec_of()) == UNLABELLED
    assert summary(zip(names, ("no", "yes"), strict=True), spec_of()) == LISTED
    assert summary([(names, np.array([0, 1]))], spec_of()) == LISTED
    assert summary([{"file": n, "text": "a b", "label": y} for n, y in LISTED], spec_of()) == LISTED


def test_the_rate_is_never_guessed(clips):
    with pytest.raises(InputError, match=r"does not state its sample rate(.|\n)*--sample-rate"):
        open_data(clips, spec_of(preprocessing=Preprocessing()))
    with pytest.raises(InputError, match=r"holds audio, and the model takes image FP32"):
        open_data(clips, spec_of(TensorSpec("image", "FP32", (3, 32, 32))))


def test_only_a_model_that_is_told_of_padding_gets_any(clips):
    assert [len(batch) for batch in open_data(clips, spec_of()).batches(8)] == [1, 1, 1]
    (batch,) = open_data(clips, spec_of(WAVE, TensorSpec("lengths", "INT64", ()))).batches(8)
    assert batch.inputs["wave"].shape == (3, 6400)
    assert batch.inputs["lengths"].tolist() == [3200, 4800, 6400]


@pytest.mark.parametrize("shape", [(2, 900), (900, 2)])
def test_a_stereo_model_keeps_both_channels(tmp_path, shape):
    sound = np.tile(np.int16([1000, -2000]), (900, 1))
    data_spec = spec_of(TensorSpec("x", "INT16", shape))
    (batch,) = open_data(write(tmp_path / "a.wav", sound), data_spec).batches(1)
    assert np.array_equal(batch.inputs["x"][0], sound if shape[1] == 2 else sound.T)


FIXED = TensorSpec("input_values", "FP32", (5600,))
FRAMES = TensorSpec("input_features", "FP32", (-1, 160), ((4, 50),))
TRUNCATED = {"padding": "max_length", "max_length": 5600, "truncation": True}


@pytest.mark.filterwarnings("ignore:At least one mel filter")
@pytest.mark.parametrize(
    ("kind", "made_with", "inputs", "call", "cut"),
    [
        ("Wav2Vec2", {"return_attention_mask": True}, (WAVE, MASK), {"padding": True}, None),
        ("Wav2Vec2", {}, (FIXED,), TRUNCATED, "0.35"),
        ("Whisper", {"chunk_length": 1}, (TensorSpec("x", "FP32", (80, 100)),), {}, None),
        ("AST", {"max_length": 32}, (TensorSpec("x", "FP32", (32, 128)),), {}, "0.335"),
        ("SeamlessM4T", {}, (FRAMES, replace(MASK, bounds=FRAMES.bounds)), {}, None),
    ],
)
def test_a_batch_equals_the_extractors_own(clips, tmp_path, kind, made_with, inputs, call, cut):
    extractor = getattr(transformers, f"{kind}FeatureExtractor")(**made_with)
    dataset = open_data(clips, with_extractor(extractor, tmp_path, *inputs))
    (batch,) = dataset.batches(8)
    sounds = [read_clip(clips / name, RATE, RATE).sound[:, 0] for name in batch.names]
    expected = extractor(sounds, sampling_rate=RATE, return_tensors="np", **call)
    for found, array in zip(batch.inputs.values(), expected.values(), strict=True):
        np.testing.assert_allclose(found, array, atol=1e-5)
    assert f"1 of 3 clips was cut to {cut} s" in dataset.notes["cut"] if cut else not dataset.notes


def test_an_extractor_that_does_not_fit_the_model_is_refused(clips, tmp_path):
    features = TensorSpec("input_features", "FP32", (128, 100))
    extractor = transformers.WhisperFeatureExtractor(chunk_length=1)
    data_spec = with_extractor(extractor, tmp_path, features)
    with pytest.raises(InputError, match=r"makes input_features \[80, 100\], and the model takes"):
        open_data(clips, data_spec)
    with pytest.raises(InputError, match="feature extractor takes 16000 Hz"):
        open_data(clips, replace(data_spec, preprocessing=Preprocessing(sample_rate=8000)))


def test_decoded_sound_gives_what_its_file_does(tmp_path):
    write(path := tmp_path / "a.wav", tone(0.2))
    sound = read_clip(path, RATE, RATE).sound[:, 0]
    decoded = {"array": sound, "sampling_rate": RATE, "path": "gone.wav"}
    items = [{"audio": decoded, "label": 1}, decoded | {"sampling_rate": RATE // 2}]
    same, slower = open_data(items, spec_of()).read()
    assert (same.inputs["wave"].tolist(), same.labels[0]) == ([sound.tolist()], 1)
    assert slower.inputs["wave"].shape == (1, 2 * len(sound))
    with pytest.raises(InputError, match=r"data\[0\] has one dict"):
        summary([{"audio": {"array": sound}}], spec_of())


def test_a_folders_labels_can_be_turned_off_and_its_metadata_is_pointed_to(clips):
    assert [label for _, label in summary(clips, spec_of(label_column="none"))] == [-1] * 3
    (clips / "metadata.csv").write_text("file_name,label\nno/a.wav,yes\n")
    assert f"--data {clips / 'metadata.csv'}" in open_data(clips, spec_of()).notes["metadata.csv"]
