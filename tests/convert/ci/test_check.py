"""`triton-parity check` on the real server, with models that go wrong in different ways."""

import re
from pathlib import Path

import pytest
from ci_project import OVERFLOWS_FP16, REPORTS, read_reports, table, write_source

from triton_parity import convert
from triton_parity.convert import CheckReport, ModelSpec, VariantSpec
from triton_parity.convert.ci.report import ModelResult, Outcome, Problem
from triton_parity.core import InputError, UnavailableError
from triton_parity.serve.embedded import install

TROUBLE = """
[tool.triton-parity.models.crash]
source = "crash.py:Net"
variants = ["fp16"]

[tool.triton-parity.models.no_data]
source = "sound/model.py:Net"
data = "<b>missing"
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_one_models_trouble_hides_no_other(real_server, cli):
    write_source("sound", width=3)
    write_source("faulty", width=5, gain=OVERFLOWS_FP16)
    Path("crash.py").write_text("import os\nos.kill(os.getpid(), 9)")
    tables = TROUBLE + table("faulty", "variants = ['fp16']") + table("sound")
    Path("pyproject.toml").write_text(tables)

    done = cli("check", *REPORTS, "--save-worst-in", "worst")
    document, statuses = read_reports()
    assert (done.code, document["verdict"]) == (1, "fail")
    assert statuses == {
        "crash": "error",
        "crash.fp16": "error",
        "no_data": "error",
        "faulty": "reference",
        "faulty.fp16": "fail",
        "sound": "pass",
    }
    assert "'crash' ended with signal 9" in done.out
    assert "Matches sound/model.py:Net" in done.out
    assert done.err.count("Started Triton") == 1
    assert [path.name for path in Path("worst").iterdir()] == ["faulty.fp16.golden"]

    page = Path("out/r.html").read_text()
    ids = re.findall(r' id="([^"]*)"', page)
    assert len(ids) == len(set(ids))
    assert set(re.findall(r' href="#([^"]*)"', page)) <= set(ids)
    assert "data:image/png" in page
    assert "&lt;b&gt;missing" in page

    assert cli("convert", "promote", "sound", "--to", "production").code == 0
    assert cli("convert", "promote", "faulty.fp16", "--to", "production").code == 1


def test_a_server_that_cannot_start_is_every_models_error(cli, monkeypatch):
    def refuse():
        raise UnavailableError("No server here.")

    monkeypatch.setattr(install, "ensure_installed", refuse)
    Path("pyproject.toml").write_text(table("a", "variants = 'fp16'") + table("b"))
    assert cli("check", *REPORTS).code == 3
    assert read_reports()[1] == {"a": "error", "a.fp16": "error", "b": "error"}


@pytest.mark.parametrize(("codes", "expected"), [((3,), 3), ((3, 2), 2), ((2, 1, 3), 1), ((1,), 1)])
def test_a_failure_outranks_what_could_not_run(codes, expected):
    outcomes = [Outcome("m", problem=Problem("convert", "No.", "", code)) for code in codes]
    report = CheckReport(tuple(ModelResult("m", (each,)) for each in outcomes))
    assert (report.exit_code, report.passed) == (expected, False)


def test_no_models_or_clashing_names_are_refused():
    with pytest.raises(InputError, match="no model to check"):
        convert.check([])
    clashing = [ModelSpec("a", "m.py:N", [VariantSpec("fp16")]), ModelSpec("A.fp16", "m.py:N")]
    with pytest.raises(InputError, match="both be published"):
        convert.check(clashing)
    assert not Path("model_repository").exists()
