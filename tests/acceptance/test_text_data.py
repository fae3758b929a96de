"""Text models from the hub, from `convert trace` to a served verdict on their owner's files."""

import csv
import json

import pytest
import torch
import transformers

from triton_parity import validate
from triton_parity.validate import Location

pytestmark = pytest.mark.acceptance

SST = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"

FAULTS = """
import transformers
from torch import nn

class Wrapper(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.model = transformers.AutoModelForSequenceClassification.from_pretrained(name)

class NoMask(Wrapper):
    def forward(self, input_ids, attention_mask):
        return {"logits": self.model(input_ids, attention_mask * 0 + 1).logits}

class Cut(Wrapper):
    def forward(self, input_ids, attention_mask, token_type_ids):
        inputs = (each[:, :128] for each in (input_ids, attention_mask, token_type_ids))
        return {"logits": self.model(*inputs).logits}
"""
ANSWERS = {
    "who wrote hamlet": "Hamlet was written by William Shakespeare.",
    "what is the capital of france": "Paris is the capital of France.",
    "how tall is mount everest": "Everest rises 8,849 metres above the sea.",
    "why is the sky blue": "Air scatters blue light more than red.",
    "what do pandas eat": "Pandas eat almost only bamboo.",
    "where is the nile": "The Nile flows north through Egypt.",
}


@pytest.fixture
def compare(cli, real_server, tmp_path, monkeypatch):
    """Trace a model, its FP16 variant and a faulty copy, and compare them on a server."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "faults.py").write_text(FAULTS, encoding="utf-8")

    def run(model, fault, data, *shape):
        options = ("--max-batch-size", 4, "--no-export", *shape)
        faulty = (f"faults.py:{fault}", "--arg", f"name={model}", "--tokenizer", model)
        for words in (
            ("trace", f"hf:{model}", *options),
            ("fp16",),
            ("trace", *faulty, "--name", "faulty", *options),
        ):
            done = cli("convert", *words, "--repo", "models")
            assert done.code == 0, done.err
        where = ("--start-server", "--repo", "models", "--json", "report.json")
        done = cli("validate", "compare", "pt", "fp16", "faulty", "--data", data, *where)
        assert done.code == 1, done.err
        report = json.loads((tmp_path / "report.json").read_text(encoding="utf-8"))
        assert [each["verdict"] for each in report["candidates"]] == ["pass", "fail"]
        assert not any("padded" in each for each in report["warnings"])
        return report, done.out

    return run


def failed_checks(candidate):
    return {check["name"] for check in candidate["checks"] if check["status"] == "fail"}


def test_a_classifier_on_a_labelled_csv(compare, tmp_path):
    subjects = ("The film", "Her second novel", "Dinner at the café", "Our trip to the coast")
    verdicts = {
        "positive": ("was good", "was, to my surprise, wonderful", "was worth it", "was not bad"),
        "negative": ("was dull", 'was a "mess"', "never felt fresh", "went on far too long"),
    }
    rows = [
        (f"{subject} {words}.", label)
        for subject in subjects
        for label, phrases in verdicts.items()
        for words in phrases
    ]
    rows.append(("It was awful. " * 30, "negative"))
    with (tmp_path / "reviews.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([("Review", "Label"), *rows])

    report, out = compare(SST, "NoMask", "reviews.csv", "--input-shape", "1..48")

    classify = transformers.pipeline("text-classification", SST)
    answers = classify([text for text, _ in rows], truncation=True, max_length=48)
    right = [each["label"].lower() == row[1] for each, row in zip(answers, rows, strict=True)]
    assert report["reference"]["top1"] == pytest.approx(sum(right) / len(rows))
    assert report["reference"]["top1"] > 0.9 and "Top-1" in out
    assert "1 of 33 texts was cut to 48 tokens" in out
    assert "Mask ignored" in report["candidates"][1]["causes"][0]


def test_a_reranker_on_short_pairs(compare, tmp_path):
    lines = (
        json.dumps({"query": query, "passage": passage, "label": int(passage == answer)}) + "\n"
        for query, answer in ANSWERS.items()
        for passage in ANSWERS.values()
    )
    (tmp_path / "pairs.jsonl").write_text("".join(lines), encoding="utf-8")

    report, _ = compare(RERANKER, "Cut", "pairs.jsonl")

    faulty = report["candidates"][1]
    assert failed_checks(faulty) == {"sizes"} and "first 128 tokens" in faulty["causes"][0]

    model = transformers.AutoModelForSequenceClassification.from_pretrained(RERANKER)

    def cut_later(input_ids: torch.Tensor, attention_mask, token_type_ids):
        return model(input_ids[:, :256], attention_mask[:, :256], token_type_ids[:, :256])

    def no_types(input_ids: torch.Tensor, attention_mask, token_type_ids):
        return model(input_ids, attention_mask)

    report = validate.compare(
        "pt",
        [cut_later, no_types],
        data=list(ANSWERS.items())[:4],
        location=Location(repo="models", mode="local"),
    )
    assert [each.verdict for each in report.candidates] == ["fail", "fail"]
    assert "first 256 tokens" in report.candidates[0].causes[0]
    assert "Token types ignored" in report.candidates[1].causes[0]
