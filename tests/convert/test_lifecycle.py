import json

import pytest
import torch
from helpers import config, constant_model, put, tree

from triton_parity import convert, validate
from triton_parity.convert import ServingOptions
from triton_parity.core import InputError, RefusedError
from triton_parity.core.repository import results
from triton_parity.core.repository.results import Profile, Speed, VersionId
from triton_parity.core.repository.store import Repository
from triton_parity.serve import Endpoint
from triton_parity.validate import Location, Strategy, selection
from triton_parity.validate.measure import throughput


def publish(repo, value, **options):
    return convert.trace(constant_model(value), input_shape="4", repo=repo, **options)


def compare(repo, *candidates):
    return validate.compare("pt", candidates, location=Location(repo, "local"))


def test_config_shows_a_diff_and_keeps_what_it_does_not_manage(tmp_path, cli):
    folder = put(
        tmp_path,
        "m",
        constant_model(0),
        config(batch=8, extra="optimization { priority: PRIORITY_MAX }"),
    )
    options = "--instances 2 --priority-levels 2 --queue-policy level=1,max-size=4,action=delay"
    words = ("convert", "config", "m", "--repo", tmp_path, *options.split())
    before = tree(tmp_path)
    assert "+  priority_levels: 2" in cli(*words, "--dry-run").out
    assert tree(tmp_path) == before
    assert cli(*words).code == 0
    now = Repository(tmp_path).get("m").config
    assert now.optimization.priority == now.optimization.PRIORITY_MAX
    assert now.instance_group[0].count == 2
    assert now.dynamic_batching.priority_queue_policy[1].max_queue_size == 4
    assert "Nothing changes" in cli(*words).out
    text = (folder / "config.pbtxt").read_text()
    for bad in (
        ["--preserve-ordering"],
        ["--parameter", "INFERENCE_MOD=true"],
        ["--queue-delay-us", -1],
    ):
        assert cli("convert", "config", "m", "--repo", tmp_path, *bad).code == 2
    assert (folder / "config.pbtxt").read_text() == text


def test_rollback_brings_the_config_back_and_prune_spares_what_is_served(tmp_path, cli):
    publish(tmp_path, 1, max_batch_size=4, labels=list("abcd"))
    convert.configure("pt", ServingOptions(instances=2), repo=tmp_path)
    first = (tmp_path / "pt" / "config.pbtxt").read_text()
    publish(tmp_path, 2, max_batch_size=0, labels=list("wxyz"))
    publish(tmp_path, 3)
    assert [convert.rollback("pt", repo=tmp_path).version for _ in range(2)] == [2, 1]
    assert (tmp_path / "pt" / "config.pbtxt").read_text() == first
    with pytest.raises(InputError, match="earliest"):
        convert.rollback("pt", repo=tmp_path)
    assert [str(each) for each in convert.prune(keep=1, repo=tmp_path)] == ["pt:2"]
    assert publish(tmp_path, 4).version == 4
    cli("convert", "list", "--repo", tmp_path, "--json", tmp_path / "l.json")
    listed = json.loads((tmp_path / "l.json").read_text())["versions"]
    assert [(each["version"], each["served"]) for each in listed] == [
        (1, False),
        (3, False),
        (4, True),
    ]


def test_several_versions_stay_loaded_while_they_fit_one_config(tmp_path):
    publish(tmp_path, 1, serving=ServingOptions(serve_versions=2))
    assert list(publish(tmp_path, 2).config.version_policy.specific.versions) == [1, 2]
    other_batch_size = publish(tmp_path, 3, max_batch_size=2)
    assert list(other_batch_size.config.version_policy.specific.versions) == [3]


def test_promote_copies_exactly_what_passed(tmp_path):
    staging, live = tmp_path / "staging", tmp_path / "live"
    publish(staging, 1, labels=list("abcd"))
    convert.fp16(repo=staging)
    publish(staging, 2, name="wrong")
    with pytest.raises(RefusedError):
        convert.promote(live, repo=staging)
    compare(staging, "fp16", "wrong")
    with pytest.raises(RefusedError, match="wrong:1"):
        convert.promote(live, ["fp16", "wrong"], repo=staging)
    assert [str(each) for each in convert.promote(live, repo=staging)] == ["fp16:1", "pt:1"]
    assert validate.lint(live, run=False) == []
    assert Repository(live).names() == ["fp16", "pt"]
    before = tree(live)
    convert.promote(live, repo=staging)
    assert tree(live) == before
    convert.fp16(repo=staging)
    with pytest.raises(RefusedError, match="fp16:2"):
        convert.promote(live, ["fp16"], repo=staging)
    torch.jit.script(constant_model(9)).save(staging / "fp16" / "1" / "model.pt")
    with pytest.raises(RefusedError, match="has changed since"):
        convert.promote(live, ["fp16:1"], repo=staging)


def test_select_counts_only_current_versions_that_passed(tmp_path):
    store = Repository(tmp_path)
    speeds = {
        "pt": (100, 9),
        "wide": (900, 30),
        "quick": (200, 3),
        "round": (800, 4),
        "wrong": (9999, 1),
    }
    for name, (rate, ms) in speeds.items():
        artifact = publish(tmp_path, 5 if name == "wrong" else 1, name=name)
        point = Speed(1, 1, rate, ms, ms, ms, 0, 0, 0, stable=True, client_bound=False)
        results.record(store, profiles=[Profile(VersionId.of(artifact), (point,))])
    compare(tmp_path, *list(speeds)[1:])

    def winner(*strategy):
        return validate.select(strategy=Strategy(*strategy), repo=tmp_path).winner.name

    assert winner("throughput") == "wide"
    assert winner("latency") == "quick"
    assert winner("throughput", 3.5) == "quick"
    assert winner() == "round"
    with pytest.raises(RefusedError, match="budget"):
        winner("throughput", 0.5)
    assert selection.chosen(store.get("pt")).name == "round"
    publish(tmp_path, 1, name="round")
    assert selection.chosen(store.get("pt")) is None
    assert winner() == "quick"


def test_profile_agrees_with_the_servers_counts_and_feeds_select(server, repo, cli, tmp_path):
    where = ("--repo", repo, "--url", server.url)
    assert cli("validate", "compare", "pt", "fp16", *where).code == 0
    assert cli("validate", "select", "--repo", repo).code == 2
    done = cli(
        "validate",
        "profile",
        "pt",
        "fp16",
        *where,
        "--window",
        0.05,
        "--concurrency",
        2,
        "--json",
        tmp_path / "p.json",
        "--plot",
        tmp_path / "p.png",
    )
    points = json.loads((tmp_path / "p.json").read_text())["profiles"][0]["points"]
    assert done.code == 0
    assert [point["batch_size"] for point in points] == [1, 16]
    for point in points:
        assert point["throughput"] == pytest.approx(point["server_throughput"], rel=0.1)
        assert 0 < point["p50_ms"] <= point["p95_ms"] <= point["p99_ms"]
        assert point["compute_ms"] > 0
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")
    assert "Selected" in cli("validate", "select", "--repo", repo).out


@pytest.mark.parametrize(
    ("rates", "stable"), [([10, 50, 100, 104, 97], True), ([50, 100] * 5, False)]
)
def test_windows_repeat_until_stable_and_a_busy_client_is_named(
    server, shapes, monkeypatch, rates, stable
):
    windows = iter([throughput._Window(1, [1 / rate] * rate, 0.9, None) for rate in (1, *rates)])
    monkeypatch.setattr(throughput, "_run_window", lambda *_: next(windows))
    monkeypatch.setattr(results, "record", lambda *_, **__: None)
    location = Location(shapes.repo, server=Endpoint(server.url))
    (point,) = validate.profile(["one"], concurrency=[1], location=location)[0].points
    assert (point.stable, point.client_bound, next(windows, None)) == (stable, True, None)


def test_nothing_returns_to_a_version_that_was_rolled_back_from(tmp_path):
    publish(tmp_path, 1)
    publish(tmp_path, 2)
    convert.rollback("pt", repo=tmp_path)
    publish(tmp_path, 3)
    assert [str(each) for each in convert.prune(dry_run=True, repo=tmp_path)] == ["pt:2"]
    assert convert.rollback("pt", repo=tmp_path).version == 1
    assert convert.rollback("pt", 2, repo=tmp_path).version == 2


def test_only_a_verdict_against_the_current_parent_counts(tmp_path):
    staging = tmp_path / "staging"
    publish(staging, 1)
    convert.fp16(name="old", repo=staging)
    compare(staging, "old")
    publish(staging, 2)
    for name in ("new", "unjudged"):
        convert.fp16(name=name, repo=staging)
    compare(staging, "new")
    location = Location(staging, "local")
    assert validate.compare("new", "unjudged", location=location).passed
    assert not validate.compare("pt:1", "pt:2", location=location).passed
    assert list(map(str, convert.promote(tmp_path / "live", repo=staging))) == ["new:1", "pt:2"]
