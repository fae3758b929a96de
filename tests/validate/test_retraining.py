"""`compare --retrained`, on models whose inputs say what each of them is to answer."""

import json
import runpy

import numpy as np
import pytest
import torch
from helpers import ROOT, failed
from torch import nn

from triton_parity import convert, validate
from triton_parity.core import InputError, Preprocessing
from triton_parity.serve import Endpoint
from triton_parity.validate import DataOptions, Location, Policy
from triton_parity.validate.checks import retrain_statistics
from triton_parity.validate.measure.paired_outcomes import Counts

CLASSES = ("ant", "bee", "cat", "<b>rare</b>")


class Reads(nn.Module):
    """Its scores are the first half of the input, or the second."""

    def __init__(self, half):
        super().__init__()
        self.start = 4 * half

    def forward(self, x):
        return 3 * x[:, self.start : self.start + 4]


def samples(count, *, lost=0, gained=0, rare=0, rare_lost=False):
    """Return inputs and labels. The last `rare` samples are of the last class."""
    labels = np.concatenate([np.arange(count - rare) % 3, np.full(rare, 3)])
    old, new = labels.copy(), labels.copy()
    new[:lost] = (labels[:lost] + 1) % 3
    old[lost : lost + gained] = (labels[lost : lost + gained] + 1) % 3
    if rare_lost:
        new[labels == 3] = 0
    noise = np.random.default_rng(0).normal(0, 0.05, (count, 8))
    return (np.hstack([np.eye(4)[old], np.eye(4)[new]]) + noise).astype("f4"), labels


def judge(data, old=None, new=None, **policy):
    old, new = old or Reads(0), new or Reads(1)
    policy = Policy(retrained=True, **policy)
    return validate.compare(old, new, data=[data], policy=policy).candidates[0]


@pytest.mark.parametrize(
    ("data", "policy", "failures"),
    [
        (samples(2000, lost=20, gained=40), {}, set()),
        (samples(800), {}, set()),
        (samples(2000, lost=60, gained=5), {}, {"accuracy-change"}),
        (samples(2000, lost=60, gained=5), {"max_drop": 0.05}, set()),
        (samples(2000, lost=20, gained=20), {}, {"enough-samples"}),
        (samples(2000, lost=20, gained=40, rare=6), {}, set()),
        (samples(2000, gained=40, rare=6, rare_lost=True), {}, {"class-drop"}),
        (
            samples(2000, gained=40, rare=6, rare_lost=True),
            {"tolerances": {"class-drop": 1}},
            set(),
        ),
        (samples(2000, lost=50, gained=100, rare=2, rare_lost=True), {}, {"enough-samples"}),
        (samples(2000, lost=20, gained=40), {"min_top1": 0.985}, set()),  # The old model is below.
        (samples(2000, lost=2), {"min_top1": 1}, {"min-top1"}),
    ],
)
def test_the_verdict(data, policy, failures):
    assert failed(judge(data, **policy)) == failures


@pytest.mark.parametrize("count", [1, 20, 700])
def test_agreeing_on_a_few_samples_is_no_pass(count):
    result = judge(samples(count))
    assert failed(result) == {"enough-samples"}
    assert "about 770 samples" in result.failed_checks[0].detail
    assert judge(samples(result.retrain.samples_needed)).verdict == "pass"


def test_the_number_that_is_asked_for_mostly_settles_it():
    needed = retrain_statistics.judge_accuracy(Counts(500, 450, 10, 10), 0.005).samples_needed
    draws = np.random.default_rng(0).multinomial(needed, (0.02, 0.02, 0.96), 300).tolist()
    found = (retrain_statistics.judge_accuracy(Counts(needed, 0, *d[:2]), 0.005) for d in draws)
    assert 0.72 < np.mean([each.outcome == "no worse" for each in found]) < 0.88


def test_no_number_is_promised_where_none_would_do():
    result = judge(samples(100), max_drop=0)
    assert result.retrain.samples_needed is None
    assert "no number of samples" in result.failed_checks[0].detail


def test_unlabelled_samples_are_no_evidence():
    inputs, labels = samples(1000)
    labels[50:] = -1
    result = judge((inputs, labels))
    assert (failed(result), result.retrain.samples) == ({"enough-samples"}, 50)


def test_classes_that_could_not_be_checked_are_named():
    assert "no sample of 1 of the 4 classes" in judge(samples(800)).warnings[0]
    one = judge(samples(2000, gained=40, rare=1, rare_lost=True))
    assert [each for each in one.warnings if "class 3" in each] == list(one.warnings) != []


@pytest.mark.parametrize(
    ("change", "check"),
    [
        (lambda y: y[:, :3], "contract"),
        (lambda y: y.softmax(1), "contract"),
        (lambda y: y.sigmoid(), "contract"),
        (lambda y: y + y.mean(0) / 100, "alone"),
        (lambda y: y + torch.rand_like(y) / 10, "repeated"),
        (lambda y: torch.where(y < -0.5, torch.nan, y), "finite"),
        (lambda y: torch.where(y < -0.5, -torch.inf, y), "finite"),
        (lambda y: y[100], "answers"),
    ],
)
def test_an_accurate_model_can_still_be_broken(change, check):
    def new(x: torch.Tensor):
        return change(Reads(1)(x))

    assert check in failed(judge(samples(1000, gained=20), new=new))


def test_dropping_the_softmax_breaks_the_contract():
    result = judge(samples(800), old=nn.Sequential(Reads(0), nn.Softmax(1)))
    assert failed(result) == {"contract"}


def test_scores_on_another_scale_are_no_fault():
    assert judge(samples(800), new=lambda x: 1000 * Reads(1)(x) + 7).verdict == "pass"


@pytest.mark.parametrize(
    "head",
    [lambda y: y.sigmoid(), lambda y: y.argmax(1), lambda y: (y[:, 1:2] - y[:, :1]).sigmoid()],
)
def test_sigmoids_and_class_indexes(head):
    old, new = (lambda x, half=half: head(Reads(half)(x)) for half in (0, 1))
    inputs, labels = samples(1500)
    inputs, labels = inputs[labels < 2], labels[labels < 2]
    assert judge((inputs, labels), old, new).verdict == "pass"
    inputs[labels == 1, 4] = 2
    result = judge((inputs, labels), old, new)
    assert failed(result) == {"accuracy-change", "class-drop"}
    assert {(each.label, each.predicted) for each in result.retrain.regressions} == {
        ("class 1", "class 0")
    }


@pytest.mark.parametrize(
    ("head", "words"),
    [
        (lambda y: y[:, :1], "needs a model that classifies"),
        (lambda y: {"embedding": y}, "embedding as embedding"),
        (lambda y: y[:, :1].sigmoid(), "has the label 2"),
        (lambda y: y[:, :2], "has the label 2"),
    ],
)
def test_outputs_with_no_accuracy(head, words):
    def model(x: torch.Tensor):
        return head(Reads(0)(x))

    with pytest.raises(InputError, match=words):
        judge(samples(100), model, model)


def test_unlabelled_data_are_refused_before_all_are_read():
    batches = iter([samples(32)[0]] * 1000)
    with pytest.raises(InputError, match="needs labelled data"):
        validate.compare(Reads(0), Reads(1), data=batches, policy=Policy(retrained=True))
    assert len(list(batches)) > 900


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    folder = tmp_path_factory.mktemp("retrains")
    for half, labels in ((0, CLASSES), (1, CLASSES), (1, CLASSES[::-1])):
        convert.trace(
            Reads(half), input_shape=(8,), max_batch_size=8, labels=labels, repo=folder / "models"
        )
    for name, rare_lost in (("better", False), ("lost", True)):
        inputs, labels = samples(1000, lost=3, gained=40, rare=10, rare_lost=rare_lost)
        np.savez(folder / f"{name}.npz", x=inputs, labels=labels)
    return folder


@pytest.fixture
def compare(cli, versions, monkeypatch):
    monkeypatch.chdir(versions)
    return lambda line: cli("validate", "compare", "--local", "--repo", "models", *line.split())


def test_every_format_shows_the_samples_that_were_lost(compare, versions):
    files = "--json r.json --html r.html --markdown r.md --junit r.xml"
    ran = compare(f"pt:1 pt:2 --retrained --data lost.npz --all-checks {files}")
    assert ran.code == 1
    texts = {kind: (versions / f"r.{kind}").read_text() for kind in ("json", "html", "md", "xml")}
    report = json.loads(texts.pop("json"))
    retrain = report["candidates"][0]["retrain"]
    names = [each["sample"] for each in retrain["regressions"]]
    assert set(names[:10]) == {f"lost.npz[{row}]" for row in range(990, 1000)}
    assert set(names[10:]) == {f"lost.npz[{row}]" for row in range(3)}
    assert (report["retrained"], retrain["lost"], retrain["gained"]) == (True, 13, 40)
    assert (report["reference"]["top1"], report["candidates"][0]["top1"]) == (0.96, 0.987)
    for text in (ran.out, *texts.values()):
        assert names[0] in text.replace("\\", "")
        assert not any(words in text for words in ("same model", "FP16", "tolerances", "Parity"))
    assert CLASSES[3] not in texts["html"]


def test_the_ordinary_comparison_points_to_retrained_and_hashes_the_same_data(compare, versions):
    ordinary = compare("pt:1 pt:2 --data better.npz --json a.json")
    retrained = compare("pt:1 pt:2 --data better.npz --json b.json --retrained")
    assert (ordinary.code, retrained.code) == (1, 0)
    assert "Pass --retrained" in ordinary.out
    first, second = (json.loads((versions / f"{name}.json").read_text()) for name in "ab")
    assert (first["data"], first["samples"]) == (second["data"], second["samples"])


def test_other_labels_fail(compare):
    ran = compare("pt:1 pt:3 --retrained --data better.npz")
    assert ran.code == 1
    assert "are in another order" in ran.out


def test_a_golden_file_as_the_old_model(compare, versions):
    where = Location("models", "local")
    for name, code in (("better", 0), ("lost", 1)):
        validate.record("pt:1", output=f"{name}.golden", data=f"{name}.npz", location=where)
        assert compare(f"{name}.golden pt:2 --retrained").code == code


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--retrained", "needs labelled data"),
        ("--data better.npz --max-drop 0.01", "only with --retrained"),
        ("--data better.npz --retrained --max-drop 1", "is a fraction"),
        ("--data better.npz --retrained --max-drop -0.1", "is a fraction"),
        ("--data better.npz --retrained --max-drop nan", "is a fraction"),
        ("--data better.npz --retrained --tolerance accuracy-drop=0.1", "means nothing"),
        ("--data better.npz --retrained --tolerance class-drop=20", "is a fraction"),
        ("--data better.npz --retrained --save-worst w.golden", "--json lists"),
    ],
)
def test_bad_options(compare, options, words):
    ran = compare(f"pt:1 pt:2 {options}")
    assert ran.code == 2
    assert words in ran.err


def test_other_preprocessing_fails(shapes, repo):
    steps = Preprocessing(shapes.steps.mean, tuple(1.05 * each for each in shapes.steps.std))
    convert.trace(shapes.model, labels=shapes.classes, preprocessing=steps, repo=repo)
    report = validate.compare(
        "pt:1",
        "pt:2",
        data=shapes.data,
        data_options=DataOptions(limit=64),
        location=Location(repo, "local"),
        policy=Policy(retrained=True, max_drop=0.2),
    )
    assert failed(report.candidates[0]) == {"preprocessing"}
    assert "train with the old preprocessing" in report.candidates[0].summary


def test_served_models(server, shapes, repo):
    report = validate.compare(
        "pt",
        "fp16",
        data=shapes.data,
        location=Location(repo, server=Endpoint(server.url)),
        policy=Policy(retrained=True),
    )
    passed = {check.name for check in report.candidates[0].checks if check.status == "pass"}
    assert report.passed
    assert {"labels", "concurrent", "accuracy-change"} <= passed


def test_the_interval_agrees_with_a_search_of_the_likelihood():
    """At each end, Pearson's statistic against the likeliest rates must be 1.96 squared."""
    seen = np.array([12, 5, 183])
    for change in retrain_statistics.interval(Counts(200, 150, 12, 5), 0.95):
        lost = np.linspace(max(0, -change) + 1e-6, 0.4, 400_000)
        rates = np.array([lost, lost + change, 1 - 2 * lost - change])
        expected = 200 * rates[:, (seen @ np.log(rates)).argmax()]
        assert ((seen - expected) ** 2 / expected).sum() == pytest.approx(1.96**2, rel=1e-3)


def test_error_rates_in_simulation():
    bench = runpy.run_path(str(ROOT / "benchmarks" / "retrain_error_rates.py"))
    case, rates, noise = bench["Case"], bench["rates"], bench["FROM_SCRATCH"]
    assert rates(case("many classes", [10] * 300, noise, 0.76), 50)["class alarm"] <= 0.02
    assert rates(case("few samples", [20] * 10, noise), 200)["fail"] <= 0.02
    assert rates(case("at the limit", [200] * 10, noise, change=-0.005), 200)["pass"] <= 0.06
    assert rates(case("lost", [200] * 9 + [10], noise, 0.92, 0.02, 1), 100)["pass"] <= 0.02
