"""A write that runs out of space loses nothing, and its message says what has changed."""

import errno
from pathlib import Path

import pytest
from helpers import constant_model, files_limited_to, tree

from triton_parity import convert, deploy, validate
from triton_parity.core import UnavailableError, files
from triton_parity.core.repository import atomic_write, results
from triton_parity.core.repository.store import Repository


def no_space(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


def fill_disk_at(monkeypatch, name):
    """Make the disk run out when the model `name` is written."""
    land = atomic_write.add_version

    def land_or_fail(model, *rest):
        if model.name == name:
            no_space()
        land(model, *rest)

    monkeypatch.setattr(atomic_write, "add_version", land_or_fail)


def served(repo):
    return list(map(str, Repository(repo).current()))


@pytest.fixture
def compared(repo):
    assert validate.compare("pt", "fp16", location=validate.Location(repo, "local")).passed
    return repo


def test_a_promotion_that_stops_halfway_says_so_and_can_be_repeated(
    compared, tmp_path, monkeypatch
):
    live = tmp_path / "live"
    with monkeypatch.context() as patch:
        fill_disk_at(patch, "pt")
        with pytest.raises(UnavailableError, match="It now serves fp16:1; the other models are"):
            convert.promote(live, repo=compared)
    assert served(live) == ["fp16:1"]
    with monkeypatch.context() as patch:
        patch.setattr(results, "copy_verdicts", no_space)
        with pytest.raises(UnavailableError, match="It now serves fp16:1, pt:1;"):
            convert.promote(live, repo=compared)
    convert.promote(live, repo=compared)
    assert served(live) == ["fp16:1", "pt:1"]
    assert convert.list_versions("fp16", repo=live)[0].verdict == "pass"


def test_a_promotion_that_copies_nothing_says_so(compared, tmp_path):
    with pytest.raises(UnavailableError, match="is unchanged") as raised, files_limited_to(4096):
        convert.promote(tmp_path / "live", repo=compared)
    assert "Free some space" in raised.value.hint
    assert tree(tmp_path / "live") == {}


def test_an_ensemble_that_stops_halfway_says_so(repo, monkeypatch):
    fill_disk_at(monkeypatch, "classify")
    with pytest.raises(UnavailableError, match="classify_preprocess:1, classify_postprocess:1;"):
        deploy.ensemble("pt", repo=repo)


def test_a_rollback_that_cannot_mark_the_old_version_says_what_is_served(tmp_path, monkeypatch):
    for value in (1, 2):
        convert.trace(constant_model(value), input_shape="4", repo=tmp_path)
    monkeypatch.setattr(Path, "touch", no_space)
    with pytest.raises(UnavailableError, match="It now serves pt:1;"):
        convert.rollback("pt", repo=tmp_path)
    assert served(tmp_path) == ["pt:1"]


@pytest.mark.parametrize(
    "write",
    [
        lambda path, _: files.write_json(path, list(range(100_000))),
        lambda path, repo: validate.record(
            "pt", output=path, location=validate.Location(repo, "local")
        ),
        lambda path, repo: deploy.package(["pt"], output=path, repo=repo),
    ],
    ids=["json", "golden", "archive"],
)
def test_an_earlier_output_survives(repo, tmp_path, monkeypatch, write):
    monkeypatch.setattr(validate.linter.commands, "_run", lambda _: None)
    path = tmp_path / "out" / "result"
    files.write_text(path, "earlier")
    with pytest.raises(UnavailableError, match=f"Cannot write {path}:"), files_limited_to(4096):
        write(path, repo)
    assert {each.name: each.read_text() for each in path.parent.iterdir()} == {"result": "earlier"}


def test_lint_does_not_blame_the_model(repo):
    with pytest.raises(UnavailableError, match="temporary folder"), files_limited_to(4096):
        validate.lint(repo / "pt")
