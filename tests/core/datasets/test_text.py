"""Texts from files and from Python become what the tokenizer itself gives a client."""

import csv
import json
from dataclasses import replace

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import text_models
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from triton_parity.core import tasks
from triton_parity.core.datasets import sample_hashes
from triton_parity.core.datasets.batches import DataSpec
from triton_parity.core.datasets.processor import Processor
from triton_parity.core.datasets.readers import open_data
from triton_parity.core.datasets.text.encoding import Encoder
from triton_parity.core.errors import InputError
from triton_parity.core.signature import Signature, TensorSpec

NAMES = ("input_ids", "attention_mask", "token_type_ids")
LOGITS = TensorSpec("logits", "FP32", (2,))


def sequence(name, dtype="INT64", bounds=(1, 16), step=1, **fields):
    return TensorSpec(name, dtype, (-1,), (bounds,), steps=(step,), **fields)


@pytest.fixture(scope="module")
def spec_of():
    tokenizer = text_models.tokenizer()

    def make(*inputs, batch=4, output=LOGITS, **fields):
        signature = Signature(inputs or tuple(map(sequence, NAMES)), (output,), batch)
        return DataSpec(
            signature, **{"classes": text_models.CLASSES, "tokenizer": tokenizer} | fields
        )

    return make


def read(data, spec):
    """Return each sample's name without its place, and its label."""
    samples = list(open_data(data, spec).read())
    return [(each.names[0].split(" ", 1)[1], int(each.labels[0])) for each in samples]


def write(path, headings, rows):
    if path.suffix == ".parquet":
        columns = dict(zip(headings, zip(*rows, strict=True), strict=True))
        pyarrow.parquet.write_table(pyarrow.table(columns), path)
    elif path.suffix == ".jsonl":
        lines = (json.dumps(dict(zip(headings, row, strict=True))) + "\n" for row in rows)
        path.write_text("".join(lines), encoding="utf-8")
    else:
        with path.open("w", encoding="utf-8", newline="") as file:
            delimiter = "\t" if path.suffix == ".tsv" else ","
            csv.writer(file, delimiter=delimiter).writerows([headings, *rows])
    return path


PIECES = [*text_models.WORDS, "Ünï", "日本", "🙂", '"', ",", ";", "\t", "\n", "[SEP]", "3.5", "'"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=18).map(lambda words: " ".join(["it", *words]))


@settings(max_examples=40)
@given(
    rows=st.lists(st.tuples(TEXTS, TEXTS, st.integers(0, 1)), min_size=1, max_size=9),
    suffix=st.sampled_from([".csv", ".tsv", ".jsonl", ".parquet"]),
    is_pair=st.booleans(),
    side=st.sampled_from(["left", "right"]),
    step=st.sampled_from([1, 4]),
    size=st.integers(2, 4),
)
def test_batches_are_the_tokenizers_own(
    spec_of, tmp_path_factory, rows, suffix, is_pair, side, step, size
):
    tokenizer = text_models.tokenizer(padding_side=side)
    headings = ("sentence1", "sentence2", "label") if is_pair else ("text", "label")
    rows = rows if is_pair else [row[1:] for row in rows]
    path = write(tmp_path_factory.getbasetemp() / f"texts{suffix}", headings, rows)
    inputs = (sequence(name, bounds=(step, 16), step=step) for name in NAMES)
    dataset = open_data(path, spec_of(*inputs, tokenizer=tokenizer))

    starts = range(0, len(rows), size)
    for start, batch in zip(starts, dataset.batches(size), strict=True):
        *texts, labels = map(list, zip(*rows[start : start + size], strict=True))
        expected = tokenizer(
            *texts, padding=True, truncation=True, max_length=16, pad_to_multiple_of=step
        )
        assert {name: array.tolist() for name, array in batch.inputs.items()} == dict(expected)
        assert batch.labels.tolist() == labels
    cut = sum(len(tokenizer(*row[:-1], verbose=False)["input_ids"]) > 16 for row in rows)
    assert dataset.notes.get("cut", f"0 of {len(rows)} ").startswith(f"{cut} of {len(rows)} ")
    assert dataset.size == len(rows)


@given(st.lists(TEXTS, min_size=1, max_size=6))
@settings(max_examples=15)
def test_a_samples_hash_does_not_depend_on_its_batch(spec_of, texts):
    def hashes(size):
        batches = open_data(texts, spec_of()).batches(size)
        return [each for batch in batches for each in sample_hashes.of(batch.inputs, batch.padding)]

    assert hashes(1) == hashes(4)


ONE, PAIR = '"good film"', '"who wrote it", "the actor"'


@pytest.mark.parametrize(
    ("name", "content", "fields", "expected"),
    [
        ("a.txt", "\ufeffgood film\r\n\r\n", {}, (ONE, -1)),
        ("a.txt", "good film\t1\n", {}, (ONE, 1)),
        ("a.txt", "text,label\ngood film,1\n", {"columns": ("text",)}, (ONE, 1)),
        ("a.csv", "id,title,Review,label\n7,A title,good film,positive\n", {}, (ONE, 1)),
        ("a.csv", "Satz;Urteil\ngood film;NEGATIVE\n", {}, (ONE, 0)),
        ("a.csv", "text,sentiment\ngood film,1\n", {}, (ONE, 1)),
        ("a.csv", "text,label\ngood film,1\n", {"label_column": "none"}, (ONE, -1)),
        ("a.csv", "x,y z\ngood film,bad plot\n", {"columns": ("x",)}, (ONE, -1)),
        ("a.tsv", "question\tsentence\tlabel\nwho wrote it\tthe actor\t1\n", {}, (PAIR, 1)),
        ("a.jsonl", '{"passage": "the actor", "query": "who wrote it"}', {}, (PAIR, -1)),
        ("a.jsonl", '["who wrote it", "the actor"]', {}, (PAIR, -1)),
        (
            "a.jsonl",
            '{"search": "who wrote it", "text": "the actor", "label": 3.5}',
            {"task": tasks.TEXT_RANKING, "classes": (), "output": replace(LOGITS, shape=(1,))},
            (PAIR, -1),
        ),
        ("a.csv", "text,label\ngood film,x\n", {"task": tasks.SENTENCE_SIMILARITY}, (ONE, -1)),
        (
            "a.csv",
            "text,label\ngood film,O O\n",
            {"output": replace(LOGITS, shape=(-1, 2))},
            (ONE, -1),
        ),
    ],
)
def test_columns_are_found(spec_of, tmp_path, name, content, fields, expected):
    (tmp_path / name).write_bytes(content.encode())
    assert read(tmp_path / name, spec_of(**fields)) == [expected]


@pytest.mark.parametrize(
    ("name", "content", "fields", "words"),
    [
        ("a.csv", "text,sentence\na b,c d\n", {}, "columns are 'text', 'sentence'"),
        ("a.jsonl", '{"title": "a b", "summary": "c d"}', {}, "columns are 'title', 'summary'"),
        ("a.csv", "sentence1,sentence2\na,b\n", {"task": tasks.SENTENCE_SIMILARITY}, "--column"),
        ("a.csv", "a,b,c\nx,y,z\n", {"columns": ("a", "b", "c")}, "one text or a pair"),
        ("a.jsonl", '{"text": "a"}\n{"text": ["a"]}', {}, "Line 2 .* 'text' holds a list"),
        ("a.jsonl", '{"text": "good \\ud83d"}', {}, "a.jsonl:1 has half of a character"),
        ("a.txt", "a" * 1_000_001, {}, "limit"),
    ],
    ids=range(7),
)
def test_unclear_files_are_refused(spec_of, tmp_path, name, content, fields, words):
    (tmp_path / name).write_text(content, encoding="utf-8")
    with pytest.raises(InputError, match=words):
        read(tmp_path / name, spec_of(**fields))


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (["good film"], (ONE, -1)),
        ([("good film", np.int64(1))], (ONE, 1)),
        ([("good film", "Negative")], (ONE, 0)),
        ([("who wrote it", "the actor")], (PAIR, -1)),
        ([("who wrote it", "the actor", 1)], (PAIR, 1)),
        ([(("who wrote it", "the actor"), "POSITIVE")], (PAIR, 1)),
        ([{"idx": 4, "sentence": "good film", "label": 1}], (ONE, 1)),
        ({"premise": ["who wrote it"], "hypothesis": ["the actor"]}, (PAIR, -1)),
        ([[("good film",), torch.tensor([1])]], (ONE, 1)),
    ],
)
def test_python_data(spec_of, data, expected):
    assert read(data, spec_of()) == [expected]


def test_an_endless_stream_is_read_up_to_the_limit(spec_of):
    assert len(read(iter(lambda: "good film", None), spec_of(limit=3))) == 3


def test_arrays_are_still_taken_by_a_model_with_a_tokenizer(spec_of):
    arrays = dict.fromkeys(NAMES, np.ones((3, 5), np.int64))
    (batch,) = open_data(arrays, spec_of()).read()
    assert batch.form == ((5,),) * 3


def test_empty_texts_are_sent_and_counted(spec_of, tmp_path):
    path = write(tmp_path / "a.csv", ("text", "label"), [("good", 1), ("", 0)])
    dataset = open_data(path, spec_of())
    (batch,) = dataset.batches(4)
    assert batch.inputs["attention_mask"].sum(1).tolist() == [3, 2]
    assert list(dataset.notes.values()) == [
        "1 of 2 texts was empty, and sent all the same. It is a.csv:3."
    ]


IDS, MASK = [[2, 17, 7, 3], [2, 18, 3, 0]], [[1, 1, 1, 1], [1, 1, 1, 0]]


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        ([sequence("mask", "FP32"), sequence("ids", "INT32")], [MASK, IDS]),
        ([sequence("input__0"), sequence("input__1")], [IDS, MASK]),
        ([sequence("sentence")], [IDS]),
        ([sequence("x"), TensorSpec("lengths", "INT64", ())], [IDS, [4, 3]]),
        (
            [sequence("src"), sequence("key_padding_mask", "BOOL")],
            [IDS, np.equal(MASK, 0).tolist()],
        ),
        ([sequence("tokens"), sequence("position_ids")], [IDS, [[0, 1, 2, 3], [0, 1, 2, 0]]]),
        ([TensorSpec("ids", "INT64", (6,))], [[[*row, 0, 0] for row in IDS]]),
        ([sequence("ids", bounds=(5, 9))], [[[*row, 0] for row in IDS]]),
    ],
)
def test_the_tokenizers_outputs_are_matched_to_the_inputs(spec_of, inputs, expected):
    (batch,) = open_data(["good film", "bad"], spec_of(*inputs)).batches(2)
    assert [array.tolist() for array in batch.inputs.values()] == expected
    assert [array.dtype for array in batch.inputs.values()] == [each.numpy_type for each in inputs]


def test_texts_keep_their_lengths_where_padding_cannot_be_used(spec_of):
    no_pad_token = text_models.tokenizer()
    no_pad_token.pad_token = None
    for spec in (spec_of(batch=0), spec_of(sequence("ids"), tokenizer=no_pad_token)):
        batches = open_data(["good film", "bad"], spec).batches(2)
        assert [batch.form[0] for batch in batches] == [(4,), (3,)]
    (masked,) = open_data(["good film", "bad"], spec_of(tokenizer=no_pad_token)).batches(2)
    assert masked.inputs["attention_mask"].tolist() == MASK


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ([sequence("ids", values=(0, 9))], r"data\[0\] has the token id 17.* up to 9"),
        ([sequence("ids"), sequence("decoder_input_ids")], "nothing for .* decoder_input_ids"),
        ([sequence("ids"), TensorSpec("age", "FP32", (1,))], "nothing for .* age"),
        ([sequence("ids", bounds=(1, 2))], "takes 2 token"),
    ],
)
def test_inputs_that_a_text_cannot_feed_are_refused(spec_of, inputs, words):
    with pytest.raises(InputError, match=words):
        read(["good film"], spec_of(*inputs))


def test_a_model_of_strings_gets_the_raw_text(spec_of, tmp_path):
    path = write(tmp_path / "a.csv", ("text",), [("café, fine",)])
    (batch,) = open_data(path, spec_of(TensorSpec("text", "BYTES", (1,)), tokenizer=None)).read()
    assert batch.inputs["text"].tolist() == [["café, fine".encode()]]


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        ("tokenizer.json", None, "has no vocabulary"),
        ("tokenizer.json", '{"model": ', "cannot be loaded"),
        ("tokenizer.json", "version https://git-lfs.github.com/spec/v1\n", "LFS"),
        ("tokenizer_config.json", "[", "cannot be loaded"),
    ],
)
def test_a_damaged_processor_is_named(tmp_path, file, content, words):
    text_models.tokenizer().save_pretrained(tmp_path)
    if content is None:
        (tmp_path / file).unlink()
    else:
        (tmp_path / file).write_text(content, encoding="utf-8")
    with pytest.raises(InputError, match=words):
        _ = Processor(tmp_path).tokenizer


def test_a_stored_tokenizers_own_code_is_not_run(tmp_path):
    text_models.tokenizer().save_pretrained(tmp_path)
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config), encoding="utf-8")
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')", encoding="utf-8")
    with pytest.raises(InputError, match="needs code of its own"):
        _ = Processor(tmp_path).tokenizer
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "texts", "note"),
    [
        ("text,label\ngood film,1\n", ["good film"], ""),
        ("title\nGood | BBC\nBad | CNN\n", ["Good | BBC", "Bad | CNN"], ""),
        ("text\nWell, good\nNo, bad\n", ["Well, good", "No, bad"], ""),
        ("Good film, 1\nBad film, 0\n", ["Good film", "Bad film"], "from column 1 of 2"),
        ("0\ngood film\nbad\n", ["good film", "bad"], "'0', was read as headings"),
        (",0\n0,good film\n1,bad\n", ["good film", "bad"], "',0', was read as headings"),
        ("Avis\ngood film\n", ["Avis", "good film"], "'Avis', was read as a sample"),
        ("Awful\nit was a bad film\n", ["it was a bad film"], "'Awful', was read as headings"),
        ("Export\ntext,label\ngood,1\n", ["good"], "above it was left out"),
    ],
)
def test_a_reading_that_is_in_doubt_is_noted(spec_of, tmp_path, content, texts, note):
    (path := tmp_path / "a.csv").write_text(content)
    assert [name for name, _ in read(path, spec_of())] == [f'"{text}"' for text in texts]
    notes = " ".join(open_data(path, spec_of()).notes.values())
    assert note in notes if note else not notes


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("Well, it was good\nNo, it was bad\n", r"(?s)Line 1 .* ',' is part of the text.*\.txt"),
        ("It was good; I stayed\nIt was bad; I left\n", "';' is part of the text"),
        ("Titel\nGood news | BBC\nBad news | CNN\n", r"Line 2 .* '\|' is part of the text"),
        ("label\nspam\nham\n", "only a column of labels"),
        ("positive\nnegative\n", "only a column of labels"),
        ("1\n0\n", "only a column of labels"),
        ("text,class,guess\ngood,pos,positive\n", "class names are in 'guess'"),
    ],
)
def test_no_text_is_cut_or_made_up_by_a_guess(spec_of, tmp_path, content, words):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(InputError, match=words):
        read(tmp_path / "a.csv", spec_of())


def test_of_two_columns_of_labels_the_one_with_the_class_names_is_taken(spec_of, tmp_path):
    (path := tmp_path / "a.csv").write_text("text,category,sentiment\ngood film,books,positive\n")
    assert read(path, spec_of()) == [(ONE, 1)]
    assert "'sentiment'" in open_data(path, spec_of()).notes["labels"]


def test_a_list_of_texts_is_told_how_to_be_a_batch(spec_of):
    with pytest.raises(InputError, match=r'yield \{"text": batch\}'):
        read([["good film", "bad", "plot"]], spec_of())
    assert read([{"text": ["good film"] * 3}], spec_of()) == [(ONE, -1)] * 3


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("counts", [(70, 90), (90, 70), (80, 80), (49, 49)])
def test_a_pair_of_long_texts_is_shortened_and_gives_the_tokenizers_ids(spec_of, side, counts):
    tokenizer = text_models.tokenizer()
    tokenizer.truncation_side = side
    words = text_models.WORDS * 20
    pair = (" ".join(words[: counts[0]]), " ".join(words[5 : 5 + counts[1]]))
    spec = spec_of(tokenizer=tokenizer)
    dataset = open_data([pair], spec)
    (batch,) = dataset.read()
    expected = tokenizer(*pair, truncation=True, max_length=16)
    assert batch.inputs["input_ids"].tolist() == [expected["input_ids"]]
    assert "cut" in dataset.notes
    assert len("".join(Encoder(spec)._shortened(pair))) < len("".join(pair))
