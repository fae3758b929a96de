"""`triton-parity check` on the real server, with models that go wrong in different ways."""

import re
from pathlib import Path

import numpy as np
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


def test_a_reference_below_the_floor_is_refused_itself(cli):
    write_source("weak")
    np.savez("data.npz", input__0=np.tile(np.eye(4, dtype="f4"), (3, 1)), labels=np.arange(12) % 3)
    lines = ("variants = 'fp16'", "data = 'data.npz'", "min-top1 = 0.9")
    Path("pyproject.toml").write_text(table("weak", *lines))
    done = cli("check", "--local", *REPORTS)
    assert (done.code, read_reports()[1]) == (1, {"weak": "refused", "weak.fp16": "fail"})
    assert "failed as the reference" in done.out


def test_a_mistake_in_a_table_replaces_the_last_runs_reports(cli):
    Path("out").mkdir()
    for name in REPORTS[1::2]:
        Path(name).write_text("PASS")
    Path("pyproject.toml").write_text(table("a", "min-topp1 = 0.9"))
    assert cli("check", *REPORTS).code == 2
    document, statuses = read_reports()
    assert (document["exit_code"], statuses) == (2, {"check": "error"})
    assert "min-topp1" in Path("out/r.xml").read_text()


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


@pytest.mark.acceptance
def test_onnx_int8_and_aoti_variants_are_served_judged_and_promoted(real_server, cli):
    write_source("net", width=32)
    np.savez("data.npz", input__0=np.random.default_rng(0).normal(size=(600, 4)).astype("f4"))
    lines = ("data = 'data.npz'", "max-batch-size = 8", "variants = ['onnx', 'int8', 'aoti']")
    Path("pyproject.toml").write_text(table("net", *lines))
    for converted in (True, False):
        assert cli("check", *REPORTS).code == 0
        document, statuses = read_reports()
        assert statuses == {"net": "reference"} | dict.fromkeys(
            ["net.onnx", "net.int8", "net.aoti"], "pass"
        )
        assert bool(document["converted"]) == converted
    assert cli("convert", "promote", "--to", "production").code == 0
    assert not list(Path("production").rglob("export.pt2"))
