"""A place for each model: NAME[:VERSION][@local|@URL]."""

import base64
import json
import shlex
import time

import pytest
from faulty_proxy import proxy

from triton_parity import convert, validate
from triton_parity.core import InputError
from triton_parity.core.repository.store import Repository
from triton_parity.serve import Endpoint
from triton_parity.validate import DataOptions, Location, golden, places, runners

FEW = DataOptions(16)


def noting(header, seen):
    return lambda request: seen.add(request.headers.get(header))


@pytest.mark.parametrize(
    ("text", "reference", "shown"),
    [
        ("pt", "pt", "pt"),
        ("pt:v1.2@grpc://host", "pt:v1.2", "pt:v1.2@grpc://host"),
        ("pt:2@local", "pt:2", "pt:2@local"),
        ("pt@host:8000/prefix", "pt", "pt@host:8000/prefix"),
        ("pt:2@https://me:s3@cret@host/a", "pt:2", "pt:2@https://host/a"),
        ("pt@me:s3cret@host:1", "pt", "pt@host:1"),
    ],
)
def test_a_place_is_read_and_shown_without_its_password(text, reference, shown):
    model = places.parse(text)
    assert (model.reference, str(model)) == (reference, shown)
    assert "cret" not in repr(model)
    assert not golden.names_golden_file(text, Repository())


@pytest.mark.parametrize(
    "text",
    [
        "pt@",
        "@local",
        "http://me:s3cret@host",
        "pt@ftp://me:s3cret@host",
        "pt@http://me:s3cret/x@host",
        "pt@http://me:1/s3cret@host",
    ],
)
def test_a_malformed_place_is_bad_input(text, repo, cli):
    done = cli("validate", "compare", "pt@local", text, "--repo", repo)
    assert done.code == 2
    assert "s3cret" not in done.out + done.err


@pytest.mark.parametrize("path", ["pt@v2.golden", "runs@2/pt.golden", "a/pt@local", "pt@saved"])
def test_the_path_of_a_golden_file_may_hold_an_at_sign(path, repo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / path).parent.mkdir(exist_ok=True)
    validate.record("pt@local", output=path, data_options=FEW, location=Location(repo))
    report = validate.compare(path, "pt@local", location=Location(repo))
    assert report.passed and path in report.reference.location


def test_a_local_model_against_a_served_one(server, repo):
    location = Location(repo, server=Endpoint(server.url))
    report = validate.compare("pt@local", "fp16", data_options=FEW, location=location)
    assert report.passed
    assert (report.reference.title, report.reference.location) == ("pt:1@local", "in process")
    assert (report.candidates[0].title, report.candidates[0].location) == ("fp16:1", server.url)


@pytest.mark.parametrize("local", ["newer", "absent"])
def test_two_servers_of_one_name_are_told_apart(local, server, shapes, repo, cli, tmp_path):
    if local == "newer":
        convert.trace(shapes.model, max_batch_size=8, repo=repo)
    seen = set()
    with proxy(server.url, noting("Authorization", seen)) as url:
        started = time.monotonic()
        done = cli(
            *("validate", "compare", f"pt@{server.url}", "pt@" + url.replace("//", "//me:s3cret@")),
            *("--repo", repo if local == "newer" else tmp_path / "none", "--wait", 600),
            *("--limit", 16, "--json", tmp_path / "r.json", "--markdown", tmp_path / "r.md"),
        )
    assert done.code == 0 and time.monotonic() - started < 300
    assert f"pt:1@{url} against pt:1@{server.url}" in done.out
    assert json.loads((tmp_path / "r.json").read_text())["candidates"][0]["place"] == url
    assert seen == {"Basic " + base64.b64encode(b"me:s3cret").decode()}
    written = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert b"s3cret" not in b"".join(written) + (done.out + done.err).encode()


def test_headers_go_to_a_placed_server_only_if_none_runs_at_the_url(server, repo):
    main, placed = set(), set()
    with (
        proxy(server.url, noting("Key", main)) as first,
        proxy(server.url, noting("Key", placed)) as second,
    ):
        location = Location(repo, server=Endpoint(first, headers={"Key": "k"}))
        with runners.open_models(["pt", f"fp16@{first}", f"fp16@{second}"], location):
            assert (main, placed) == ({"k"}, {None})
        placed.clear()
        with runners.open_models(["pt@local", f"fp16@{second}"], location):
            assert placed == {"k"}


def test_a_started_server_loads_only_the_models_without_a_place(server, repo, monkeypatch):
    loaded, real = [], runners.EmbeddedServer

    def start(*arguments, models, **options):
        loaded.append(models)
        return real(*arguments, models=models, **options)

    monkeypatch.setattr(runners, "EmbeddedServer", start)

    location = Location(repo, "start-server")
    with runners.open_models(["pt@local", f"fp16@{server.url}"], location):
        assert loaded == []
    with runners.open_models(["pt@local", f"fp16@{server.url}", "one"], location):
        assert loaded == [["one"]]


def test_a_placed_server_is_not_taken_for_the_one_that_was_started(repo):
    artifact, location = Repository(repo).get("pt"), Location(repo, "start-server")
    served = {"name": "pt", "version": "1", "location": "http://a", "artifact": artifact}
    assert runners.version_id(validate.Identity(**served), location).version == 1
    assert runners.version_id(validate.Identity(**served, place="http://a"), location) is None


def test_the_replay_keeps_each_place_and_no_password(server, repo, cli, tmp_path):
    with_password = server.url.replace("//", "//me:s3cret@")
    done = cli(
        *("validate", "compare", "pt@local", f"fp16:1@{with_password}", "--repo", repo),
        *("--limit", 16, "--precision", "fp32", "--save-worst", tmp_path / "w@1.golden"),
    )
    assert done.code == 1 and "s3cret" not in done.out
    words = shlex.split(done.out.partition("Replay the worst samples:")[2].splitlines()[0])
    assert f"fp16:1@{server.url}" in words and "--url" not in words
    assert cli(*words).code == 1


def test_record_names_its_file_after_the_model(server, repo, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = "pt@" + server.url.replace("//", "//me:s3cret@")
    assert cli("validate", "record", model, "--repo", repo, "--limit", 2).code == 0
    assert [path.name for path in tmp_path.glob("*.golden")] == ["pt.golden"]


def test_an_eager_reference_cannot_be_on_a_server(server, repo):
    with pytest.raises(InputError, match="--eager runs the reference in this process"):
        validate.compare(f"pt@{server.url}", "fp16", eager=True, location=Location(repo))
