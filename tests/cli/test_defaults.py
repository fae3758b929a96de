"""Settings in pyproject.toml, and empty values on the command line."""

import shutil

import pytest
import typer
from helpers import ROOT

from triton_parity.cli import defaults, main
from triton_parity.core import InputError

COMMANDS = typer.main.get_command(main.app)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Return a function that writes pyproject.toml and returns `validate compare`'s defaults."""
    monkeypatch.chdir(tmp_path)

    def write(text, encoding="utf-8"):
        (tmp_path / "pyproject.toml").write_text(text, encoding)
        return defaults.default_map(COMMANDS, COMMANDS, [])["validate"]["compare"]

    return write


@pytest.mark.parametrize(
    "text",
    [
        "[tool.triton-parity]\nrequire-data = true\nmin-top1 = 0.9",
        "[tool.triton_parity]\nrequire_data = true\nmin_top1 = 0.9",
        "[tool.Triton_Parity]\nrequire-data = true\n[tool.Triton_Parity.compare]\nmin_top1 = 0.9",
        "[tool.triton-parity]\nrequire-data = true\n[tool.triton_parity]\nmin-top1 = 0.9",
        "[tool.triton-parity.compare]\nrequire-data = true\n"
        "[tool.triton_parity.compare]\nmin-top1 = 0.9",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_table_is_read_in_any_spelling(project, text, encoding):
    assert project(text, encoding) == {"require_data": True, "min_top1": "0.9"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[tool.triton-parity]\nlimit = 1\n[tool.triton_parity]\nlimit = 2", "'limit' twice"),
        ("[tool.triton-parity.compare]\nmin-top1 = 0.9\nmin_top1 = 0.5", "'min-top1' twice"),
        ("[tool.triton-partiy]\nlimit = 1", r"\[tool.triton-partiy\], whose settings"),
        ("[tools.triton-parity]\nlimit = 1", r"\[tools.triton-parity\], whose settings"),
        ("[triton_parity]\nlimit = 1", r"\[triton_parity\], whose settings"),
        ("[tool.triton_parity]\nlimit = ", "not valid TOML"),
        ("[[tool.triton_parity]]\nlimit = 1", "not a table"),
        ("[tool.triton_parity]\ndata = ''", "'data' to an empty path"),
    ],
)
def test_settings_that_would_be_lost_are_refused(project, text, cause):
    with pytest.raises(InputError, match=cause):
        project(text)


@pytest.mark.parametrize(
    "text", ["[tool.other\n", "tool = 3", "[tool.triton]\nx = 1", "[tool.uv.sources.triton-parity]"]
)
def test_other_tools_settings_are_left_alone(project, text):
    assert project(text) == {}


def test_a_commands_location_overrides_the_shared_one(project):
    text = "[tool.triton-parity]\nurl = 'localhost:1'\n[tool.triton-parity.compare]\nlocal = true"
    assert project(text) == {"local": True}


def test_a_golden_file_ignores_the_projects_data(project, repo, shapes, cli):
    project(f"[tool.triton_parity]\nrepo = 'models'\nlocal = true\ndata = '{shapes.data}'")
    assert cli("validate", "record", "pt", "--limit", 12).code == 0
    done = cli("validate", "compare", "pt.golden", "fp16", "--require-data")
    assert done.code == 0, done.err
    assert "on 12 samples" in done.out
    typed = cli("validate", "compare", "pt.golden", "fp16", "--data", shapes.data)
    assert typed.code == 2
    assert "Drop --data" in typed.err


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["validate", "compare", "--local", "--data", ""], "after --data is empty"),
        (["validate", "compare", "--local", "--data="], "of --data is empty"),
        (["validate", "compare", "--local", "--labels", " "], "after --labels is empty"),
        (["convert", "list", "--repo", ""], "after --repo is empty"),
        (["convert", "promote", "--to", ""], "after --to is empty"),
        (["validate", "lint", ""], "after lint is empty"),
        (["validate", "lint", "--release", ""], "after --release is empty"),
    ],
)
def test_an_unset_variable_is_not_the_current_folder(cli, tmp_path, monkeypatch, words, cause):
    shutil.copytree(ROOT / "tests" / "stored" / "format-1", tmp_path / "model_repository")
    monkeypatch.chdir(tmp_path)
    done = cli(*words)
    assert (done.code, done.out) == (2, "")
    assert cause in done.err
