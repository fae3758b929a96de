"""Promoting to S3, and listing and rolling back there."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from buckets import BucketServer, moto_bucket
from helpers import ROOT, constant_model, traffic, wait_until

from triton_parity import convert, validate
from triton_parity.core import InputError, RefusedError, UnavailableError
from triton_parity.core.repository.bucket import Bucket
from triton_parity.core.triton import config as configs


@pytest.fixture
def bucket(monkeypatch):
    with moto_bucket(monkeypatch) as made:
        yield made


def release(repo, value, **options):
    """Publish x + value as `pt`, with a variant that passes."""
    convert.trace(constant_model(value), input_shape="4", labels=list("abcd"), repo=repo, **options)
    convert.fp16(repo=repo)
    assert validate.compare("pt", "fp16", location=validate.Location(repo, "local")).passed


def served(bucket):
    return [str(each.artifact) for each in convert.list_versions(repo=bucket.url) if each.served]


def watch_writes(monkeypatch, before_each):
    def watched(method):
        def call(bucket, key, *rest, **options):
            before_each(key)
            return method(bucket, key, *rest, **options)

        return call

    monkeypatch.setattr(Bucket, "write", watched(Bucket.write))
    monkeypatch.setattr(Bucket, "upload", watched(Bucket.upload))


def test_promote_list_and_rollback_work_on_a_bucket(bucket, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    repo, written = tmp_path / "staging", []
    watch_writes(monkeypatch, written.append)
    for value in (1, 2):
        release(repo, value)
        written.clear()
        done = cli("convert", "promote", "--to", bucket.url, "--repo", repo)
        assert f"{bucket.url} now serves fp16:{value}, pt:{value}." in done.out
        assert written[-2:] == ["fp16/config.pbtxt", "pt/config.pbtxt"]
    assert [path.name for path in tmp_path.iterdir()] == ["staging"]
    assert bucket.read("pt/2/model.pt") == (repo / "pt" / "2" / "model.pt").read_bytes()
    before = bucket.objects()
    convert.promote(bucket.url_with_server + "/", repo=repo)
    assert bucket.objects() == before

    done = cli("convert", "rollback", "pt", "--repo", bucket.url)
    assert "now serves version 1" in done.out
    assert "fp16:2 was made from other weights" in done.out
    cli("convert", "list", "--repo", bucket.url, "--json", "l.json")
    listed = json.loads(Path("l.json").read_text())["versions"]
    assert [(each["served"], each["standing"]) for each in listed] == [
        (False, "pass"),
        (True, "pass"),
        (True, "pass"),
        (False, "pass"),
    ]
    with pytest.raises(RefusedError, match="rolled back"):
        convert.promote(bucket.url, ["pt"], repo=repo)
    assert convert.rollback("pt", 2, repo=bucket.url).version == 2
    assert "pt/2/rolled-back" not in bucket.objects()


@pytest.mark.parametrize("moment", ["fp16/2/", "pt/2/model.pt", "fp16/config.pbtxt"])
def test_of_two_promotions_at_once_one_wins_whole(bucket, tmp_path, monkeypatch, moment):
    slow, quick = tmp_path / "slow", tmp_path / "quick"
    release(slow, 1)
    convert.promote(bucket.url, repo=slow)
    release(slow, 2)
    release(quick, 3)
    pending = [moment]

    def overtake(key):
        if key in pending:
            pending.clear()
            convert.promote(bucket.url, repo=quick)

    watch_writes(monkeypatch, overtake)
    with pytest.raises(UnavailableError, match=r"changed by someone else.*serves is unchanged"):
        convert.promote(bucket.url, repo=slow)
    for model in served(bucket):
        name, version = model.split(":")
        assert (
            bucket.read(f"{name}/{version}/model.pt") == (quick / name / "1/model.pt").read_bytes()
        )
    assert len(served(bucket)) == 2


def test_a_rollback_that_loses_a_race_leaves_no_mark(bucket, tmp_path, monkeypatch):
    for value in (1, 2):
        release(tmp_path, value)
        convert.promote(bucket.url, repo=tmp_path)

    def edit(key):
        if key == "pt/config.pbtxt":
            bucket.write(key, bucket.read(key) + b"\n")

    watch_writes(monkeypatch, edit)
    with pytest.raises(UnavailableError, match="changed by someone else"):
        convert.rollback("pt", repo=bucket.url)
    assert "pt/2/rolled-back" not in bucket.objects()


def test_a_config_that_serves_the_latest_version_is_pinned_before_any_file(
    bucket, tmp_path, monkeypatch
):
    release(tmp_path, 1)
    config = configs.read(tmp_path / "pt" / "config.pbtxt")
    config.ClearField("version_policy")
    bucket.write("pt/config.pbtxt", configs.render(config).encode())
    bucket.write("pt/1/model.pt", (tmp_path / "pt" / "1" / "model.pt").read_bytes())
    bucket.write("../outside.txt", b"")
    with pytest.raises(RefusedError, match=f"{bucket.url}/pt/config.pbtxt was written or edited"):
        convert.promote(bucket.url, ["pt"], repo=tmp_path)
    pinned = {}

    def note(key):
        policy = configs.parse(bucket.read("pt/config.pbtxt").decode()).version_policy
        pinned[key] = list(policy.specific.versions)

    watch_writes(monkeypatch, note)
    convert.promote(bucket.url, ["pt"], edited_config="replace", repo=tmp_path)
    assert pinned["pt/2/"] == pinned["pt/2/model.pt"] == [1]
    assert served(bucket) == ["pt:2"]


@pytest.mark.parametrize(
    "words",
    [
        ("promote", "--to", "gs://bucket/live"),
        ("promote", "--to", "https://example.invalid/live"),
        ("promote", "--to", "s3:/bucket/live"),
        ("promote", "--to", "S3://bucket/live"),
        ("promote", "--to", "s3://"),
        ("promote", "--to", "s3://no-such-bucket/live"),
        ("list", "--repo", "as://account/live"),
        ("prune", "--repo", "s3://bucket/live"),
        ("fp16", "--repo", "s3://bucket/live"),
    ],
)
def test_a_location_that_cannot_be_used_is_refused_and_makes_no_folder(
    bucket, tmp_path, cli, monkeypatch, words
):
    monkeypatch.chdir(tmp_path)
    Path("model_repository").mkdir()
    assert cli("convert", *words).code == 2
    assert [path.name for path in tmp_path.iterdir()] == ["model_repository"]


def test_a_missing_model_is_named_with_the_bucket(bucket):
    with pytest.raises(InputError, match=f"no model 'pt' in {bucket.url}"):
        convert.rollback("pt", repo=bucket.url)


@pytest.mark.acceptance
@pytest.mark.parametrize("killed_before", ["model.pt", "config.pbtxt"])
def test_a_polling_server_drops_and_mixes_no_request(bucket, real_server, tmp_path, killed_before):
    repo = tmp_path / "staging"
    release(repo, 1)
    convert.promote(bucket.url, ["pt"], repo=repo)
    expected = {1: 1}  # What each version in the bucket adds to its input.

    def now_serves(version, value):
        expected[version] = value
        wait_until(lambda: replies and replies[-1][0] == version, seconds=180)

    with BucketServer(repo, bucket) as server, traffic(server.url, "pt") as replies:
        now_serves(1, 1)
        release(repo, 2)
        convert.promote(bucket.url, ["pt"], repo=repo)
        now_serves(2, 2)

        release(repo, 3)
        program = ROOT / "tests" / "programs" / "killed_promotion.py"
        reloads = server.log().count("successfully loaded 'pt'")
        done = subprocess.run([sys.executable, program, repo, bucket.url, killed_before])
        assert done.returncode == -signal.SIGKILL
        assert "pt/3/manifest.json" in bucket.objects()
        wait_until(lambda: server.log().count("successfully loaded 'pt'") > reloads, seconds=180)
        assert served(bucket) == ["pt:2"]

        assert convert.promote(bucket.url, ["pt"], repo=repo)[0].version == 4
        now_serves(4, 3)
        assert convert.rollback("pt", repo=bucket.url).version == 2
        now_serves(2, 2)
    assert set(replies) == set(expected.items())
