"""Reports quote the worst texts and rows, and keep them text."""

import html
import json
from dataclasses import replace

import junitparser
import numpy as np
import pytest
from markdown_it import MarkdownIt

from triton_parity import validate
from triton_parity.cli import show
from triton_parity.core.datasets.batches import Batch
from triton_parity.validate.reports import html_figures
from triton_parity.validate.reports.report import (
    CandidateResult,
    DataInfo,
    Evidence,
    ModelInfo,
    Report,
    SampleResult,
    bounded_check,
)

TEXT = "<script>x</script> a|b `c` [link](http://a.b) www.a.b [red] $\\x$ 東京 🙂"
NAME = f'a.csv:12 "{TEXT} @user #1 \x1b[2J \u202e"'
NOTE = "3 of 192 texts were cut to 128 tokens."


def result_for(name):
    answer = {"logits": np.array([[1.0, 2.0]])}
    sample = Batch.unlabelled({"x": np.ones((1, 1, 8, 8), "f4")}, [name])
    return SampleResult(sample, answer, answer)


@pytest.fixture(scope="module")
def report():
    model = ModelInfo("pt", "1", "TorchScript", None, "in process", "cpu", {}, None)
    names = [NAME, "rows.csv:7 age=41, income=5.2", "clips/a b.wav"]
    candidate = CandidateResult(
        **vars(replace(model, name="fp16")),
        precision="fp16",
        checks=(bounded_check("worst-error", "logits", 2, 1, worst=names),),
        evidence=Evidence(worst=tuple(map(result_for, names)), kinds={"logits": "logits"}),
    )
    data = DataInfo("a.csv", "0" * 64, generated=False, skipped=(), notes=(NOTE,))
    return Report(192, model, (candidate,), data)


def test_the_terminal_has_places_in_its_table_and_the_texts_below(report, capsys):
    show.report(report)
    out = capsys.readouterr().out
    assert "worst: a.csv:12, rows.csv:7, clips/a b.wav\n" in out
    assert f'\n  a.csv:12 "{TEXT} @user #1 \\x1b[2J \\u202e"\n  rows.csv:7 age=41' in out
    assert f"Note: {NOTE}" in out
    assert NAME in str(report)


def test_markdown_makes_no_link_tag_or_mention_of_a_text(report):
    markdown = validate.render(report, "markdown")
    page = MarkdownIt().enable("table").render(markdown)
    assert f"<td>a.csv:12 &quot;{html.escape(TEXT)} @\u2060user #\u20601 " in page
    assert "http://a" not in markdown
    assert "www.a" not in markdown
    assert NOTE in page


def test_the_other_formats(report):
    page = validate.render(report, "html")
    assert html.escape(TEXT) in page
    assert NOTE in page
    assert not any(each in page for each in ("<script", "\x1b", "\u202e"))
    ((case,),) = junitparser.JUnitXml.fromstring(validate.render(report, "junit").encode())
    assert TEXT in case.result[0].text
    document = json.loads(validate.render(report, "json"))
    assert document["candidates"][0]["checks"][0]["worst"][0] == NAME
    assert document["data"]["notes"] == [NOTE]


def test_a_spectrogram_or_a_row_is_not_drawn_as_an_image(report):
    worst = (*report.candidates[0].evidence.worst, result_for("digit.png"))
    candidate = replace(report.candidates[0], evidence=Evidence(worst=worst))
    drawn = [each.name for each in html_figures.pictures(report, candidate) if each.image]
    assert drawn == ["digit.png"]
