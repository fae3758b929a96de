"""What a reviewer sees: failures first, one sentence for each, and every check explained."""

import base64
import io
import json
import re
from dataclasses import replace

import numpy as np
import pytest
from helpers import ROOT
from PIL import Image

from triton_parity import validate
from triton_parity.cli import show
from triton_parity.core.datasets.batches import Batch
from triton_parity.validate.checks.policy import ADJUSTABLE_CHECKS
from triton_parity.validate.reports import explanations, html_figures, overlays, plots
from triton_parity.validate.reports.report import (
    CandidateResult,
    Check,
    DataInfo,
    Drawing,
    Evidence,
    ModelInfo,
    Overlay,
    Report,
    SampleResult,
)

REFERENCE = ModelInfo("pt", "1", "traced", None, "in process", "cpu", {}, None)
PASSED = Check("class-bias", "pass", "y", 0.1, 1)
FAILED = Check("worst-error", "fail", "y", 2, 1)
MARKUP = "<script>x</script>|*"


def candidate(*checks, name="trt", **fields):
    model = vars(replace(REFERENCE, name=name))
    return CandidateResult(**model, precision="fp16", checks=checks, **fields)


def report_of(*candidates, **fields):
    return Report(8, REFERENCE, candidates, DataInfo("data", "0" * 64, False, ()), **fields)


@pytest.fixture
def text_of(capfd):
    def render(report, format):
        if format != "terminal":
            return validate.render(report, format).replace("\\", "").replace("&#39;", "'")
        show.report(report)
        return capfd.readouterr().out

    return render


def test_every_documented_check_is_explained():
    manual = (ROOT / "docs" / "verdict.md").read_text()
    tables = re.findall(r"^\| Check \|.*\n((?:\|.*\n)+)", manual, re.MULTILINE)
    cells = [row.split("|")[1] for table in tables for row in table.splitlines()]
    names = set(re.findall(r"`([\w-]+)`", " ".join(cells)))
    assert {"contract", "alone", "top5-agreement"} <= names
    assert {*names, *ADJUSTABLE_CHECKS} - set(explanations.EXPLANATIONS) == set()


@pytest.mark.parametrize("output", ["y", None])
def test_every_summary_is_one_sentence(output):
    for name in explanations.EXPLANATIONS:
        summary = candidate(Check(name, "fail", output)).summary
        assert re.fullmatch(r"[A-Z][^.{}]+; [a-z][^.{}]+\.", summary), summary


def test_the_summary_takes_the_most_telling_check_and_its_own_cause():
    other = Check("finite", "fail", "z", 3, 0)
    causes = ("y: Classes permuted: a holds b.", "z: Overflow: NaN. Run: validate diagnose pt")
    assert candidate(FAILED, other, causes=causes).summary == (
        "There is NaN or infinity in 'z' (apparently, overflow); run `validate diagnose pt`."
    )
    assert "apparently" not in candidate(FAILED, other, causes=causes[:1]).summary
    assert "outputs scaled by 1.5)" in candidate(FAILED, causes=("Outputs scaled by 1.5.",)).summary
    labels = Check("labels", "fail")
    assert candidate(FAILED, labels, causes=causes).summary == candidate(labels).summary
    assert candidate(PASSED).summary == ""


@pytest.mark.parametrize("format", ["terminal", "markdown", "html"])
def test_failures_come_first_and_passing_checks_are_folded(text_of, format):
    bad = candidate(PASSED, FAILED, Check("lineage", "not applicable"), name="bad")
    text = text_of(report_of(candidate(PASSED, name="good"), bad), format)
    parts = (bad.summary, FAILED.explanation, "1 check passed, and 1 did not apply")
    places = [text.index(part) for part in parts]
    assert places == sorted(places) and text.index("bad:1") < text.index("good:1")
    assert "class-bias" not in re.sub("<details>.*?</details>", "", text, flags=re.DOTALL)
    assert (PASSED.explanation in text) == (format != "terminal")


def test_markdown_tables_keep_their_rows():
    lines = validate.render(report_of(candidate(PASSED, FAILED)), "markdown").splitlines()
    assert [line.count("|") for line in lines if re.match(r"\| (Check|\w+-\w+) ", line)] == [8] * 4


@pytest.mark.parametrize("format", ["terminal", "markdown", "html", "junit", "json"])
def test_notes_the_summary_and_an_unknown_check_are_in_every_format(text_of, format):
    result = candidate(Check("brand-new", "fail", "y", 2, 1), notes=("Tried both ends.",))
    text = text_of(report_of(result), format)
    assert "Tried both ends." in text and "The check 'brand-new' failed" in text


def test_an_accuracy_drop_is_a_percentage():
    check = Check("accuracy-drop", "fail", None, 0.0123, 0)
    assert (check.value_text, check.limit_text) == ("1.23%", "<= 0.00%")


def test_all_checks_lists_those_that_passed(repo, cli):
    words = ("validate", "compare", "pt", "fp16", "--local", "--repo", repo, "--limit", 8)
    brief, full = cli(*words).out, cli(*words, "--all-checks").out
    assert "typical-error" not in brief and "checks passed" in brief
    assert explanations.of("typical-error").meaning in full


def test_one_format_that_fails_does_not_stop_the_others(repo, cli, tmp_path, monkeypatch):
    render = validate.render
    monkeypatch.setattr(
        validate, "render", lambda report, to: 1 / 0 if "j" in to else render(report, to)
    )
    formats = ("json", "junit", "markdown", "html")
    flags = [word for each in formats for word in (f"--{each}", tmp_path / "out" / each)]
    done = cli("validate", "compare", "pt", "fp16", "--local", "--repo", repo, "--limit", 8, *flags)
    assert done.code == 3 and "PASS" in done.out and "junit was not written" in done.err
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"markdown", "html"}


def with_overlay(overlay, shape=(3, 50, 100)):
    sample = Batch.unlabelled({"x": np.zeros((1, *shape), "f4")}, ["first"])
    outputs = {"y": np.zeros((1, 2), "f4")}
    evidence = Evidence(
        (SampleResult(sample, outputs, outputs),), {"y": np.ones(3)}, overlays={"first": overlay}
    )
    return report_of(candidate(FAILED, evidence=evidence), classes=("sky", MARKUP))


def comparison_of(report):
    return next(html_figures.pictures(report, report.candidates[0])).comparison


@pytest.mark.parametrize("box", [(10, 10, 60, 40), (0.1, 0.2, 0.6, 0.8)])
def test_boxes_are_placed_in_pixels_or_in_fractions(box):
    overlay = Overlay(Drawing(np.array([box]), ("cat",)), Drawing(np.empty((0, 4))))
    expected, actual = comparison_of(with_overlay(overlay)).panels
    (drawn,) = expected.boxes
    assert (drawn.left, drawn.top, drawn.width, drawn.height) == pytest.approx((10, 20, 50, 60))
    assert (drawn.caption, actual.boxes, actual.remark) == ("cat", (), "0 boxes")


@pytest.mark.parametrize("shape", [(3, 50, 100), (7,)])
def test_boxes_of_a_larger_frame_are_scaled_to_fit(shape):
    boxes = np.array([[100, 100, 640, 480], [np.nan, 0, 1, 1]])
    comparison = comparison_of(with_overlay(Overlay(Drawing(boxes), Drawing(boxes)), shape))
    (box,) = comparison.panels[0].boxes
    assert 90 < max(box.left + box.width, box.top + box.height) < 100
    assert comparison.panels[0].remark == "2 boxes, 1 drawn"
    assert bool(comparison.remark) == (len(shape) == 3)


def test_one_changed_place_in_a_large_class_map_is_visible():
    expected = np.zeros((1000, 2000), "i8")
    actual = expected.copy()
    actual[501, 1503] = 1
    report = with_overlay(Overlay(Drawing(class_map=expected), Drawing(class_map=actual)))
    comparison = comparison_of(report)
    assert comparison.panels[2].remark == "1 of 2,000,000 places"
    assert comparison.legend[1][1] == f"{MARKUP}: 0 \u2192 1"
    encoded = re.findall(r'base64,([^"]+)', validate.render(report, "html"))[-1]
    pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(encoded))))
    assert np.argwhere(pixels[..., 0] != pixels[..., 1]).tolist() == [[80, 240]]


def test_captions_class_names_and_notes_stay_text():
    drawing = Drawing(np.array([[1, 1, 9, 9]]), (f'"{MARKUP}',), np.ones((4, 4), "i4"))
    report = with_overlay(Overlay(drawing, drawing))
    failed = replace(FAILED, output=MARKUP)
    result = replace(report.candidates[0], checks=(failed,), notes=(MARKUP,))
    report = replace(report, candidates=(result,))
    assert "&#34;&lt;script&gt;" in validate.render(report, "html")
    for format in ("html", "markdown"):
        assert "<script>" not in validate.render(report, format)
    assert "overlays" not in json.loads(validate.render(report, "json"))["candidates"][0]


def test_a_figure_that_fails_does_not_cost_the_report(monkeypatch, caplog):
    monkeypatch.setattr(plots, "errors", lambda *_: 1 / 0)
    monkeypatch.setattr(overlays, "compare", lambda *_: 1 / 0)
    page = validate.render(with_overlay(Overlay(Drawing(), Drawing())), "html")
    assert "worst-error" in page and "<b>first</b>" in page and "Provenance" in page
    assert caplog.text.count("leaves out the drawing") == 2
