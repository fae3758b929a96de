"""The steps of a text ensemble, run outside Triton. The acceptance tests serve them."""

import json
import runpy
import sys
from types import ModuleType

import numpy as np
import pytest
import text_models
import torch
from helpers import config, put
from hypothesis import given, settings
from hypothesis import strategies as st

from triton_parity import convert, deploy, validate
from triton_parity.core import InputError
from triton_parity.core.datasets.batches import DataSpec
from triton_parity.core.datasets.readers import open_data
from triton_parity.core.repository.store import Repository
from triton_parity.core.triton import input_bounds

WORDS = st.sampled_from(text_models.WORDS) | st.text(min_size=1, max_size=4)
TEXTS = st.lists(WORDS, max_size=20).map(lambda words: " ".join(["a", *words]))
TOKENS = "input_ids:INT64:-1 attention_mask:INT64:-1 token_type_ids:INT32:-1"


@pytest.fixture
def publish(tmp_path):
    """Lay out a model with a tokenizer and labels. Its file is never run."""

    def lay_out(
        inputs=TOKENS, outputs="logits:FP32:2", batch=4, tokenizer=None, labels="", extra=""
    ):
        text = config(inputs, outputs, batch, extra)
        if labels:
            text = text.replace('name: "logits"', 'name: "logits" label_filename: "labels.txt"')
        folder = put(tmp_path, "pt", torch.nn.Identity(), text)
        (folder / "labels.txt").write_text("\n".join(labels.split()))
        if tokenizer is not False:
            (tokenizer or text_models.tokenizer(model_max_length=16)).save_pretrained(
                folder / "1" / "processor"
            )
        return Repository(tmp_path).get("pt")

    return lay_out


@pytest.fixture
def step(monkeypatch, tmp_path):
    """Return a function that loads a step. That takes its inputs, and returns outputs by name."""
    monkeypatch.setitem(sys.modules, "triton_python_backend_utils", ModuleType("utils"))
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")

    def load(name):
        folder = tmp_path / f"classify_{name}" / "1"
        monkeypatch.syspath_prepend(folder)
        code = runpy.run_path(str(folder / "model.py"))
        model = code["TritonPythonModel"]()
        model.initialize({})
        names = [each["name"].removeprefix("tokenized_") for each in code["OUTPUTS"]]
        return lambda *inputs: dict(zip(names, model.infer(inputs), strict=True))

    return load


def encoded(*texts):
    return np.array([[text.encode()] for text in texts], object)


def byte_tokenizer():
    import transformers

    return transformers.ByT5Tokenizer(model_max_length=16)


@pytest.mark.parametrize(
    ("layout", "tokenizer", "pairs", "package"),
    [
        ({}, None, True, "tokenizers"),
        (
            {"inputs": "tokens:INT32:10 padding_mask:BOOL:10 length:INT64:1"},
            lambda: text_models.tokenizer(padding_side="left", truncation_side="left"),
            True,
            "tokenizers",
        ),
        (
            {
                "inputs": "input_ids:INT64:-1",
                "extra": f'parameters {{ key: "{input_bounds.KEY}" '
                'value { string_value: "input_ids=8..16/4" } }',
            },
            None,
            False,
            "tokenizers",
        ),
        ({"inputs": "input_ids:INT64:1,-1", "batch": 0}, None, False, "tokenizers"),
        ({}, byte_tokenizer, True, "transformers"),
    ],
    ids=["pairs", "fixed, on the left", "in steps", "unbatched", "written in Python"],
)
def test_texts_become_what_the_data_reader_makes(
    layout, tokenizer, pairs, package, publish, step, tmp_path
):
    artifact = publish(**layout, tokenizer=tokenizer and tokenizer())
    deploy.ensemble(pairs=pairs, repo=tmp_path)
    listed = (tmp_path / "classify_preprocess" / "1" / "requirements.txt").read_text()
    assert listed.startswith(f"{package}==")
    assert not [each for each in validate.lint(tmp_path, run=False) if each.model != "pt"]
    tokenise = step("preprocess")
    data_spec = DataSpec(artifact.signature, processor=artifact.processor, labelled=False)
    limit = artifact.signature.batch_limit

    @settings(max_examples=25)
    @given(st.lists(st.tuples(*[TEXTS] * (1 + pairs)), min_size=1, max_size=limit))
    def check(samples):
        dataset = open_data(samples, data_spec)
        (expected,) = dataset.batches(limit)
        actual = tokenise(*(encoded(*column) for column in zip(*samples, strict=True)))
        assert actual.pop("truncated").any() == ("cut" in dataset.notes)
        assert {name: array.tolist() for name, array in actual.items()} == {
            name: array.astype(int).tolist() for name, array in expected.inputs.items()
        }

    check()
    if pairs:
        (expected,) = open_data([("a", "")], data_spec).batches(limit)
        actual = tokenise(encoded("a"), encoded(""))
        for name, array in expected.inputs.items():
            assert actual[name].tolist() == array.astype(int).tolist()
    for bad, message in ((b"\xff", "not UTF-8"), (b"a " * 60_000, "the limit is")):
        with pytest.raises(ValueError, match=rf"text\[0\].*{message}"):
            tokenise(*[np.array([[bad]], object)] * (1 + pairs))


@pytest.mark.parametrize(("multi_label", "scores"), [(False, [0.75, 0.25]), (True, [0.75, 0.5])])
def test_a_classifier_answers_with_labels(multi_label, scores, publish, step, tmp_path):
    publish(labels="no yes")
    deploy.ensemble(multi_label=multi_label, repo=tmp_path)
    answer = step("postprocess")(np.log([[1, 3]]))
    assert answer["labels"].tolist() == [[b"yes", b"no"]]
    assert answer["scores"][0] == pytest.approx(scores)


def test_logits_that_sum_to_one_by_chance_get_their_softmax(step, tmp_path):
    source = text_models.save_bert(tmp_path.with_name(f"{tmp_path.name}-bert"))
    shapes = ["input_ids=8:int64:0..104", "attention_mask=8:int64:0..1"]
    convert.trace(f"hf:{source}", input_shape=shapes, repo=tmp_path)
    deploy.ensemble(repo=tmp_path)
    scores = step("postprocess")(np.array([0.0, 1.0]))["scores"]
    assert scores.ravel()[0] == pytest.approx(np.e / (1 + np.e))


def test_a_tagger_answers_with_words(publish, step, tmp_path):
    publish(outputs="logits:FP32:-1,3", labels="O B-LOC I-LOC")
    deploy.ensemble(repo=tmp_path)
    texts = encoded("é Zug, London", "fine")
    spans = step("preprocess")(texts)["spans"]
    logits = 30 * np.eye(3)[[[1, 0, 1, 0, 0, 0, 1, 1], [1, 0, 1, 1, 1, 1, 1, 1]]]
    first, second = map(json.loads, step("postprocess")(texts, spans, logits)["tags"])
    assert [(each["text"], each["start"]) for each in first] == [("Zug", 2), ("London", 7)]
    assert second == []


def test_packaging_warns_of_the_packages(publish, tmp_path, caplog):
    publish()
    deploy.ensemble(repo=tmp_path)
    deploy.kserve(tmp_path, storage_uri="pvc://claim/models")
    assert "classify_preprocess:1 needs the packages in its requirements.txt" in caplog.text


@pytest.mark.parametrize(
    ("inputs", "outputs", "message"),
    [
        (TOKENS, "logits:FP32:2", "--tokenizer"),
        ("x:FP32:8", "logits:FP32:2", "no image and no text"),
        ("x:FP32:3,8,8", "logits:FP32:5,2 boxes:FP32:5,4", "is a detector"),
    ],
)
def test_other_models_are_refused_for_the_true_cause(inputs, outputs, message, publish, tmp_path):
    publish(inputs, outputs, tokenizer=False, labels="a b")
    with pytest.raises(InputError, match=message):
        deploy.ensemble(repo=tmp_path)
    assert Repository(tmp_path).names() == ["pt"]
