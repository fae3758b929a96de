"""Versions with a stored tokenizer or stored columns, as their first release wrote them."""

import json
import shutil

import pytest
from helpers import ROOT

from triton_parity import validate
from triton_parity.validate import Location


@pytest.fixture
def here(tmp_path):
    return Location(shutil.copytree(ROOT / "tests/stored/processors-1", tmp_path / "m"), "local")


def test_a_stored_tokenizer_gives_the_stored_prediction(here):
    stored = json.loads((here.repo / "prediction.json").read_text())
    now = validate.predict("text", text="A good film.", location=here).to_json()
    assert stored.keys() <= now.keys()
    for old, new in zip(stored["guesses"], now["guesses"], strict=True):
        assert new == pytest.approx(old)


def test_a_golden_file_of_texts_still_checks_the_tokenizer(here):
    report = validate.compare(here.repo / "text.golden", "text", location=here)
    checks = {check.name: check.status for check in report.candidates[0].checks}
    assert (report.passed, report.samples, checks["preprocessing"]) == (True, 3, "pass")


def test_stored_columns_put_a_row_in_order(here, tmp_path):
    (tmp_path / "row.csv").write_text("income,age\n2,1\n")
    answer = validate.predict("table", tmp_path / "row.csv", location=here)
    assert answer.to_json()["values"] == {"output__0": [21.0]}  # The model gives age + 10 * income.
