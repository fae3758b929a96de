"""A text model and its tokenizer, through each command that takes data."""

import json
import logging
import shutil
from types import SimpleNamespace

import pytest
import text_models
import torch
import transformers
from helpers import failed
from torch import Tensor, nn

from triton_parity import convert, validate
from triton_parity.core.datasets import processor_traits
from triton_parity.core.datasets.processor import Processor
from triton_parity.core.errors import InputError
from triton_parity.core.repository import results
from triton_parity.core.repository.store import Repository
from triton_parity.validate import DataOptions, Location, Policy
from triton_parity.validate.checks import processors
from triton_parity.validate.measure import edge_inputs, edge_texts
from triton_parity.validate.measure.statements import Statements

TEXTS = text_models.sentences(40)
LONG = "good " * 200


class Bag(nn.Module):
    """The mean of the tokens' and positions' embeddings, with a fault if one is named."""

    def __init__(self, fault=None):
        super().__init__()
        torch.manual_seed(0)
        self.words = nn.Embedding(len(text_models.VOCABULARY), 16)
        self.places, self.types = nn.Embedding(64, 16), nn.Embedding(2, 16)
        self.head, self.fault = nn.Linear(16, 2), fault

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor):
        places = torch.arange(input_ids.shape[1])
        mask = attention_mask * 0 + 1 if self.fault == "mask" else attention_mask
        mask = mask * (places < 32) if self.fault == "cut" else mask
        types = token_type_ids * 0 if self.fault == "types" else token_type_ids
        hidden = torch.tanh(self.words(input_ids) + self.places(places) + self.types(types))
        return self.head((hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1))


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    """`Bag` as `pt` and `fp16`, and a labelled CSV of which one text is too long."""
    folder = tmp_path_factory.mktemp("text")
    tokenizer, repo, data = folder / "tokenizer", folder / "models", folder / "reviews.csv"
    text_models.tokenizer().save_pretrained(tokenizer)
    options = {"tokenizer": str(tokenizer), "labels": text_models.CLASSES, "max_batch_size": 8}
    convert.trace(Bag(), repo=repo, **options)
    convert.fp16(repo=repo)
    rows = (f"{each},{text_models.CLASSES[n % 2]}\n" for n, each in enumerate([*TEXTS, LONG]))
    data.write_text("text,label\n" + "".join(rows), encoding="utf-8")
    return SimpleNamespace(
        repo=repo, data=data, options=options, here=Location(repo=repo, mode="local")
    )


def test_a_variant_passes_on_a_csv_and_on_its_golden_file(text, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    note = "1 of 41 texts was cut to 64 tokens. It is reviews.csv:42."
    validate.record("pt", output=tmp_path / "a.golden", data=text.data, location=text.here)
    assert note in caplog.messages
    direct = validate.compare("pt", "fp16", data=text.data, location=text.here)
    replayed = validate.compare(tmp_path / "a.golden", "fp16", location=text.here)
    for report in (direct, replayed):
        assert report.passed and report.samples == 41 and report.data.notes == (note,)
        assert report.reference.top1 == direct.reference.top1 is not None
        checks = report.candidates[0].checks
        assert {c.status for c in checks if c.name in ("sizes", "preprocessing")} == {"pass"}


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("mask", "Mask ignored"), ("types", "Token types ignored"), ("cut", "first 32 tokens")],
)
def test_a_fault_is_named_and_can_be_replayed(text, tmp_path, fault, cause):
    pairs, worst = list(zip(TEXTS, reversed(TEXTS), strict=True)), tmp_path / "worst.golden"
    report = validate.compare("pt", Bag(fault), data=pairs, location=text.here, save_worst=worst)
    (result,) = report.candidates
    assert result.verdict == "fail" and cause in result.causes[0]
    replayed = validate.compare(worst, [Bag(fault), "fp16"], location=text.here)
    assert [each.verdict for each in replayed.candidates] == ["fail", "pass"]


def test_a_cause_must_fit_the_ordinary_samples_too(text):
    class BlindOnlyWherePaddedMost(Bag):
        def forward(self, input_ids, attention_mask, token_type_ids):
            sound = super().forward(input_ids, attention_mask, token_type_ids)
            blind = super().forward(input_ids, torch.ones_like(attention_mask), token_type_ids)
            is_short = attention_mask.sum(1, keepdim=True) <= 3
            return torch.where(is_short, blind, sound + 0.02)

    data = ["good", "bad", *(f"good bad {each}" for each in TEXTS[:5]), LONG]
    report = validate.compare("pt", BlindOnlyWherePaddedMost(), data=data, location=text.here)
    (result,) = report.candidates
    assert result.verdict == "fail"
    assert not any("Mask ignored" in cause for cause in result.causes)


def test_diagnose_tries_the_same_long_texts_as_compare(text, monkeypatch):
    tried = []
    run_together = edge_texts.run_together

    def recording(*arguments):
        inputs = run_together(*arguments)
        tried.append(inputs["input_ids"].tolist())
        return inputs

    monkeypatch.setattr(edge_inputs, "run_together", recording)
    validate.compare("pt", "fp16", data=TEXTS, location=text.here)
    by_compare, tried[:] = max(tried, key=lambda ids: len(ids[0])), []
    assert validate.diagnose(data=TEXTS, repo=text.repo).keep_fp32 == ()
    assert by_compare in tried


def test_a_kind_that_the_manifest_states_is_not_recorded_as_given(text, tmp_path):
    repo = shutil.copytree(text.repo, tmp_path / "models")
    path = repo / "pt" / "1" / "manifest.json"
    stated = {"output_kinds": {"output__0": "values"}}
    path.write_text(json.dumps(json.loads(path.read_text()) | stated))
    report = validate.compare("pt", "fp16", data=TEXTS, location=Location(repo, "local"))
    assert "Judged output__0 as values" in report.candidates[0].notes[0]
    assert results.read(Repository(repo)).verdicts[-1].tolerances == ()


def test_short_texts_try_the_whole_of_a_fixed_length(text, tmp_path):
    names = ("input_ids", "attention_mask", "token_type_ids")
    shapes = [f"{name}=64:int64" for name in names]
    convert.trace(Bag(), input_shape=shapes, repo=tmp_path, **text.options)
    here = Location(repo=tmp_path, mode="local")
    cut, same = validate.compare("pt", [Bag("cut"), Bag()], data=TEXTS, location=here).candidates
    assert (failed(cut), failed(same)) == ({"sizes"}, set())


def test_modules_alone_take_a_tokenizer_in_the_options():
    options = DataOptions(tokenizer=text_models.tokenizer())
    report = validate.compare(Bag(), [Bag(), Bag("cut")], data=iter(TEXTS), data_options=options)
    assert [failed(each) for each in report.candidates] == [set(), {"sizes"}]
    assert not any("padded" in each for each in report.warnings)
    shared = validate.compare(Bag("mask"), Bag("mask"), data=TEXTS[:8], data_options=options)
    assert shared.passed and any("changes when a text is padded" in w for w in shared.warnings)
    with pytest.raises(InputError, match="cannot be used as the tokenizer"):
        validate.compare(Bag(), Bag(), data=TEXTS, data_options=DataOptions(tokenizer=len))


def test_diagnose_says_what_was_cut(text, caplog):
    caplog.set_level(logging.INFO)
    assert validate.diagnose("pt", data=text.data, repo=text.repo).keep_fp32 == ()
    assert "1 of 41 texts was cut" in caplog.text


def test_another_tokenizer_fails_against_a_model_and_its_golden_file(text, tmp_path):
    repo = shutil.copytree(text.repo, tmp_path / "models")
    here, golden = Location(repo=repo, mode="local"), tmp_path / "a.golden"
    validate.record("pt", output=golden, data=TEXTS[:8], location=here)
    stored = repo / "fp16" / "1" / "processor"
    text_models.tokenizer(do_lower_case=False).save_pretrained(stored)
    retrained = Policy(retrained=True)
    for report in (
        validate.compare(golden, "fp16", location=here),
        validate.compare("pt", "fp16", data=text.data, location=here, policy=retrained),
    ):
        (check,) = (c for c in report.candidates[0].checks if c.name == "preprocessing")
        assert check.failed and "capitals" in check.detail
    shutil.rmtree(stored)
    assert validate.compare(golden, "fp16", location=here).passed


def extractor(**settings):
    return transformers.Wav2Vec2FeatureExtractor(**settings)


SWAPPED = (*text_models.VOCABULARY[:-2], *text_models.VOCABULARY[:-3:-1])


@pytest.mark.parametrize(
    ("make", "changes", "named"),
    [
        (text_models.tokenizer, {"vocabulary": SWAPPED}, "vocabulary"),
        (text_models.tokenizer, {"strip_accents": False}, "accents"),
        (text_models.tokenizer, {"padding_side": "left"}, "padding side"),
        (text_models.tokenizer, {"model_max_length": 32}, "length limit"),
        (text_models.tokenizer, {"clean_up_tokenization_spaces": True, "saved_by": "4.50"}, None),
        (extractor, {"sampling_rate": 8000}, "sampling_rate"),
        (extractor, {"do_normalize": False}, "do_normalize"),
        (extractor, {"padding_value": 0, "new_in_a_later_release": 1}, None),
    ],
)
def test_processors_are_compared_by_what_they_do(tmp_path, make, changes, named):
    def stated(name, processor):
        processor.save_pretrained(tmp_path / name)
        return Statements(name, traits=processor_traits.of(Processor(tmp_path / name)))

    first, second = stated("a", make()), stated("b", make(**changes))
    assert first.traits.sha256 != second.traits.sha256
    check = processors.check(first, second, retrained=False)
    assert check.status == ("fail" if named else "pass") and (named or "") in check.detail


def test_a_manifests_output_kind_is_the_default(text, tmp_path):
    repo = shutil.copytree(text.repo, tmp_path / "models")
    manifest = repo / "pt" / "1" / "manifest.json"
    fields = json.loads(manifest.read_text(encoding="utf-8"))
    output = fields["signature"]["outputs"][0]["name"]
    manifest.write_text(json.dumps(fields | {"output_kinds": {output: "embedding"}}), "utf-8")
    here, golden = Location(repo=repo, mode="local"), tmp_path / "a.golden"
    validate.record("pt", output=golden, data=text.data, data_options=DataOptions(8), location=here)
    assert validate.compare(golden, "fp16", location=here).reference.top1 is None
    given = Policy(output_kinds={output: "logits"})
    assert validate.compare(golden, "fp16", location=here, policy=given).reference.top1 is not None
