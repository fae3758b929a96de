"""`validate predict` on models that give a known answer."""

import json

import numpy as np
import pytest
import text_models
from PIL import Image

from triton_parity import validate
from triton_parity.cli import show_prediction
from triton_parity.core import InputError, ModelError, Preprocessing, Signature, TensorSpec, tasks
from triton_parity.core.datasets.processor import Processor
from triton_parity.core.signature import triton_type
from triton_parity.runtime.runner import Identity, Provenance
from triton_parity.validate.prediction import word_tags

NUMBERS = (TensorSpec("x", "FP32", (2,)),)
NAMED = (TensorSpec("age", "FP32", (1,)), TensorSpec("income", "FP32", (1,)))
TOKENS = tuple(
    TensorSpec(name, "INT64", (-1,), bounds=((1, 12),)) for name in ("input_ids", "attention_mask")
)
TAGS = ("O", "B-LOC", "I-LOC")


class Model:
    """Answers with `outputs`, and keeps the inputs that it was sent."""

    def __init__(self, inputs, outputs, **stated):
        self.outputs = {
            name: np.asarray(each, getattr(each, "dtype", "f4"))[None]
            for name, each in outputs.items()
        }
        specs = (TensorSpec(k, triton_type(v.dtype), v.shape[1:]) for k, v in self.outputs.items())
        self.signature = Signature(inputs, tuple(specs), 4)
        self.identity = Identity("model", stated_provenance=Provenance(**stated))

    def run(self, inputs):
        self.sent = {name: array[0].tolist() for name, array in inputs.items()}
        return self.outputs


@pytest.fixture(scope="module")
def processor(tmp_path_factory):
    folder = tmp_path_factory.mktemp("processor")
    text_models.tokenizer().save_pretrained(folder)
    return Processor(folder)


def sigmoid(logit):
    return 1 / (1 + np.exp(-logit))


@pytest.mark.parametrize(
    ("outputs", "stated", "options", "expected"),
    [
        ({"y": [0, np.log(3)]}, {}, {}, {"b": 0.75, "a": 0.25}),
        ({"y": [1, 2]}, {}, {"multi_label": True}, {"b": sigmoid(2), "a": sigmoid(1)}),
        ({"y": [0.9, 0.8]}, {}, {"output_kinds": {"y": "sigmoid"}}, {"a": 0.9, "b": 0.8}),
        (
            {"logits": [1, 2], "probabilities": [0.7, 0.9]},
            {"output_kinds": {"logits": "values", "probabilities": "sigmoid"}},
            {},
            {"b": 0.9, "a": 0.7},
        ),
        ({"logit": [0.5]}, {}, {}, {"b": sigmoid(0.5), "a": sigmoid(-0.5)}),
        ({"y": -3}, {}, {}, {"a": sigmoid(3), "b": sigmoid(-3)}),
        ({"probability": [0.2]}, {}, {}, {"a": 0.8, "b": 0.2}),
    ],
)
def test_classes(outputs, stated, options, expected):
    model = Model(NUMBERS, outputs, labels=("a", "b"), **stated)
    result = validate.predict(model, row=[1, 2], **options)
    assert [each.label for each in result.guesses] == list(expected)
    assert [each.probability for each in result.guesses] == pytest.approx(list(expected.values()))
    assert (result.notes, result.values) == ((), {})


def test_a_guess_at_what_an_output_holds_is_said_and_can_be_corrected(capsys):
    model = Model(NUMBERS, {"y": [1.5, 2, 3]})
    assert "--output-kind y=values" in validate.predict(model, row="1,2").notes[0]
    result = validate.predict(model, row="1,2", output_kinds={"y": "values"})
    assert json.loads(json.dumps(result.to_json()))["values"] == {"y": [1.5, 2, 3]}
    show_prediction.prediction(result, top=2)
    assert capsys.readouterr().out.splitlines()[2].split() == ["y", "[3]", "1.5,", "2,", "..."]
    with pytest.raises(ModelError, match="NaN"):
        validate.predict(Model(NUMBERS, {"price": np.nan}), row="1,2")


def test_a_row_is_typed_or_picked_by_the_name_that_a_report_gives_it(tmp_path):
    model, path = Model(NAMED, {"price": [7]}), tmp_path / "rows.csv"
    path.write_text("income,age,label\n1,2,0\n\n5.5,41,1\n")
    for sample in ({"row": "income=5.5, age=41"}, {"row": {"age": 41, "income": 5.5}}):
        assert validate.predict(model, **sample).values["price"] == [7]
        assert model.sent == {"age": [41], "income": [5.5]}
    validate.predict(model, f"{path}:2")
    assert model.sent == {"age": [2], "income": [1]}
    np.savez(tmp_path / "a.npz", age=[[1.0], [3.0]], income=[[2.0], [4.0]])
    validate.predict(model, tmp_path / "a.npz[1]")
    assert model.sent == {"age": [3], "income": [4]}
    for sample, message in (
        ({"image": path}, r"holds 2 samples(.|\n)*rows.csv:2"),
        ({"image": f"{path}:3"}, "from rows.csv:2 to rows.csv:4"),
        ({"row": "age=41,income=5,5"}, "point for decimals"),
        ({"row": "age=old,income=5"}, "^--row.*'age'"),
        ({"text": "Hello"}, "no text"),
        ({"image": "A sentence. " * 40}, "after --text"),
        ({"image": path, "row": "1,2"}, "given 2 of those"),
        ({}, "given none"),
    ):
        with pytest.raises(InputError, match=message):
            validate.predict(model, **sample)


def test_texts(processor, tmp_path):
    model = Model(TOKENS, {"logits": [3.5]}, processor=processor, task=tasks.TEXT_RANKING)
    pair = ("who wrote it", "the actor")
    result = validate.predict(model, text=pair)
    assert (result.values["logits"], result.notes) == ([3.5], ())
    assert model.sent["input_ids"] == processor.tokenizer(*pair)["input_ids"]
    lines = [{"query": "who", "passage": "long " * 20}, {"query": "what", "passage": "paris"}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert validate.predict(model, tmp_path / "a.jsonl:1").notes == (
        "The pair was cut to 12 tokens.",
    )
    assert validate.predict(model, tmp_path / "a.jsonl:2").notes == ()
    assert model.sent["input_ids"] == processor.tokenizer("what", "paris")["input_ids"]
    for text, message in (("one", "twice"), (" ", "empty"), ("caf\udce9", "UTF-8")):
        with pytest.raises(InputError, match=message):
            validate.predict(model, text=text)


def test_tags_join_pieces_and_words_and_are_printed_as_text(processor, capsys):
    text = "the  [red]\x1b\nabc Paris london"  # the [ r ##e ##d ] a ##b ##c paris london
    numbers = [0, 0, 0, 0, 1, 1, 0, 1, 0, 0, 2, 0]
    model = Model(TOKENS, {"logits": 20 * np.eye(3)[numbers]}, processor=processor, labels=TAGS)
    result = validate.predict(model, text=text)
    assert [(each.text, each.label, each.start, each.end) for each in result.tags] == [
        ("abc Paris", "LOC", 12, 21)
    ]
    assert result.notes == ("The text was cut to 12 tokens.",)
    model = Model(
        TOKENS, {"logits": np.eye(3)[[0, 0, 1, *[2] * 9]]}, processor=processor, labels=TAGS
    )
    show_prediction.prediction(validate.predict(model, text=text), top=10)
    assert "[red]\\x1b abc Paris" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ("B-X I-X B-X O", ["a b", "c"]),
        ("I-X I-X I-Y I-Y", ["a b", "c d"]),
        ("B-X E-X I-X S-X", ["a b", "c", "d"]),
        ("NOUN NOUN O VERB", ["a", "b", "d"]),
    ],
)
def test_tagging_schemes(labels, expected):
    # As a tokenizer gives them that takes the whole text for one word, and keeps the spaces.
    spans = [(0, 0, 1), (0, 1, 3), (0, 3, 5), (0, 5, 7)]
    tags = word_tags.tags_of("a b c d", spans, np.eye(4), labels.split())
    assert [each["text"] for each in tags] == expected


def test_the_answer_to_a_question_lies_in_the_second_text(processor):
    starts, ends = np.zeros((2, 9))
    starts[[1, 4]], ends[[1, 6]] = (30, 20), (30, 20)
    model = Model(TOKENS, {"start_logits": starts, "end_logits": ends}, processor=processor)
    (answer,) = validate.predict(model, text=("who", "not The good actor.")).tags
    assert (answer.text, answer.start) == ("The good actor", 4)


@pytest.mark.parametrize(
    ("steps", "unit", "corners"),
    [
        ({}, 1, (50, 25, 150, 100)),
        ({}, 20, (50, 25, 150, 100)),
        ({"resize": (20,)}, 20, (75, 25, 125, 100)),
    ],
)
def test_boxes_are_in_the_pixels_of_the_image(steps, unit, corners, tmp_path):
    Image.new("RGB", (200, 100)).save(tmp_path / "a.png")
    outputs = {
        "boxes": unit * np.array([[0.25, 0.25, 0.75, 1], [0, 0, 0.5, 0.5]]),
        "scores": [0.9, 0.4],
        "labels": np.array([2, 1]),
    }
    model = Model(
        (TensorSpec("images", "FP32", (3, 20, 20)),),
        outputs,
        labels=("none", "dog", "cat"),
        preprocessing=Preprocessing((0,), (1,), **steps),
    )
    result = validate.predict(model, tmp_path / "a.png", top=1)
    (box,) = result.boxes
    assert (box.label, box.score, box.corners) == ("cat", pytest.approx(0.9), corners)
    assert result.guesses == ()
    assert "best 1 of 2" in result.notes[0]
