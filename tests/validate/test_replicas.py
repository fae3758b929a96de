"""Replicas: real servers, some of them stale. A proxy makes one server into several replicas."""

import copy
import shlex
import shutil
import socket
import time
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from faulty_proxy import SIZE, proxy
from helpers import failed

from triton_parity import convert, validate
from triton_parity.core import InputError, UnavailableError
from triton_parity.core.repository.store import Repository
from triton_parity.core.triton import wire
from triton_parity.serve import EmbeddedServer, Endpoint
from triton_parity.validate import DataOptions, Location, Policy


def publish_other_weights(shapes, repo):
    model = copy.deepcopy(shapes.model)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter *= 1.01
    steps = {"labels": shapes.classes, "preprocessing": shapes.steps}
    convert.trace(model, max_batch_size=16, repo=repo, **steps)
    convert.fp16(repo=repo)


@pytest.fixture(scope="module")
def stale(real_server, shapes, tmp_path_factory):
    """Two servers with other weights in `pt` and `fp16`. Both have the true `one`.

    `swapped` has other files under the same configs. `republished` has a pt:1 with another hash,
    and fp16:2.
    """
    republished = tmp_path_factory.mktemp("stale") / "republished"
    shutil.copytree(shapes.repo / "one", republished / "one")
    publish_other_weights(shapes, republished)
    swapped = shutil.copytree(shapes.repo, republished.with_name("swapped"))
    for name in ("pt", "fp16"):
        shutil.copy(republished / name / "1" / "model.pt", swapped / name / "1")
    convert.fp16(keep_fp32=["0"], repo=republished)
    assert Repository(republished).get("fp16").version == 2
    with EmbeddedServer(swapped) as first, EmbeddedServer(republished) as second:
        yield {"swapped": first.url, "republished": second.url}


@pytest.fixture
def through():
    """Returns the URL of a new proxy, which lasts for the test."""
    with ExitStack() as stack:
        yield lambda url, fault=lambda _request: False, **options: stack.enter_context(
            proxy(url, fault, **options)
        )


def compare(shapes, repo, urls, reference="pt", candidate="fp16", limit=32, **options):
    options = {"data": shapes.data, "data_options": DataOptions(limit)} | options
    location = Location(repo, server=Endpoint(wait=0), replicas=urls)
    return validate.compare(reference, candidate, location=location, **options)


def check_of(report):
    (check,) = (each for each in report.candidates[0].checks if each.name == "replicas")
    return check


def assert_names(report, wrong, healthy):
    assert failed(report.candidates[0]) == {"replicas"}
    detail = check_of(report).detail
    assert all(f"{url} " in detail for url in wrong), detail
    assert not any(f"{url} " in detail for url in healthy), detail


def changing(change, model=""):
    """A fault that replaces the floats of each answer by `change(inputs, floats)`."""

    def fault(request):
        if not request.inference or model not in request.path or b"classification" in request.body:
            return False
        (inputs,) = wire.decode(request.body, int(request.headers[SIZE]))[1].values()
        size = int(request.size)
        floats = np.frombuffer(request.content[size:], "f4").reshape(len(inputs), -1)
        changed = change(inputs, floats).astype("f4").tobytes()
        return request.send(200, request.content[:size] + changed, request.size)

    return fault


def test_of_three_real_servers_the_stale_one_is_named(server, stale, shapes, repo, cli, tmp_path):
    with EmbeddedServer(repo, models=["pt", "fp16"]) as second:
        urls = [stale["republished"], server.url, second.url]
        started = time.monotonic()
        done = cli(
            *("validate", "compare", "pt", "fp16", "--repo", repo, "--data", shapes.data),
            *(word for url in urls for word in ("--url", url)),
            *("--wait", 600, "--limit", 64, "--save-worst", tmp_path / "worst.golden"),
        )
        assert done.code == 1 and time.monotonic() - started < 300
        said = " ".join(done.out.split())
        assert f"{urls[0]} serves fp16:2, and the repository has fp16:1" in said
        assert f"{urls[0]} serves a pt:1 with another hash" in said
        assert f"{urls[1]} serves" not in said and f"{urls[2]} serves" not in said

        words = shlex.split(done.out.partition("Replay the worst samples:")[2].splitlines()[0])
        assert set(urls) < set(words)
        assert cli(*words, "--wait", 0).code == 1


@pytest.mark.parametrize(
    ("kind", "pair", "order"),
    [
        ("swapped", ("one", "fp16"), "SH"),
        ("swapped", ("pt", "one"), "HS"),
        ("swapped", ("pt", "fp16"), "SHS"),
        ("republished", ("pt", "fp16"), "SSH"),
        ("republished", ("one", "fp16:1"), "SH"),
    ],
)
def test_a_stale_replica_fails_alone(kind, pair, order, server, stale, shapes, repo, through):
    urls = [through(stale[kind] if each == "S" else server.url) for each in order]
    report = compare(shapes, repo, urls, *pair)
    healthy = urls[order.index("H")]
    assert_names(report, set(urls) - {healthy}, [healthy])
    for model in (report.reference, report.candidates[0]):
        assert model.sha256 == Repository(repo).get(model.name).manifest.sha256


def test_without_a_repository_the_other_model_or_the_majority_decides(
    server, stale, shapes, tmp_path, through
):
    wrong, good, none = stale["swapped"], server.url, tmp_path / "none"
    options = {"data": None}
    also_wrong, also_good = through(wrong), through(good)
    report = compare(shapes, none, [wrong, also_wrong, good], "one", "fp16", **options)
    assert_names(report, [wrong, also_wrong], [good])
    report = compare(shapes, none, [wrong, good, also_good], **options)
    assert_names(report, [wrong], [good, also_good])

    report = compare(shapes, none, [wrong, good], **options)
    assert failed(report.candidates[0]) == {"replicas"}
    assert "nothing tells which are right" in check_of(report).detail
    assert report.candidates[0].sha256 is None


def test_another_file_under_the_same_name_is_told(server, stale, shapes, repo):
    def warnings(url):
        report = compare(shapes, repo, [], "pt@local", f"pt@{url}")
        return " ".join(report.candidates[0].warnings)

    assert "another file than the reference" in warnings(stale["republished"])
    assert "another file" not in warnings(server.url)


def test_replicas_without_tritons_extensions(server, stale, shapes, repo, through):
    def no_extensions(request):
        return request.path == "/v2" and request.send(200, b'{"extensions": []}')

    wrong, good = (through(url, no_extensions) for url in (stale["swapped"], server.url))
    report = compare(shapes, repo, [wrong, good], "pt@local", limit=8)
    assert_names(report, [wrong], [good])


def test_a_retrain_is_judged_on_the_good_replicas(server, stale, shapes, repo):
    urls, policy = [stale["swapped"], server.url], Policy(retrained=True, max_drop=0.05)
    report = compare(shapes, repo, urls, limit=400, policy=policy)
    assert_names(report, urls[:1], urls[1:])
    assert report.candidates[0].retrain.samples == 400


def test_replicas_that_are_all_behind_the_repository_fail(server, shapes, repo, through):
    publish_other_weights(shapes, repo)
    urls = [server.url, through(server.url)]
    assert_names(compare(shapes, repo, urls), urls, [])
    assert compare(shapes, repo, urls, "pt:1", "fp16:1").passed


def test_honest_replicas_share_the_data_and_may_round_differently(server, shapes, repo, through):
    counts = [0, 0, 0]

    def replica(index):
        def change(inputs, floats):
            counts[index] += len(inputs)
            return floats * np.float32(1 + index * 2e-7)

        return through(server.url, changing(change, "/pt/"))

    rounded = through(server.url, changing(lambda _, floats: floats * 1.0003, "/fp16/"))
    report = compare(shapes, repo, [*map(replica, range(3)), rounded], limit=1000)
    assert report.passed and check_of(report).status == "pass"
    assert report.samples == 1000 and all(64 < count < 1000 for count in counts)
    alone = compare(shapes, repo, [server.url], limit=1000)
    assert report.data.sha256 == alone.data.sha256
    assert "replicas" not in {check.name for check in alone.candidates[0].checks}


def test_an_iterator_loses_no_sample_to_the_common_one(server, shapes, repo, through):
    data = iter(shapes.images[:70])
    report = compare(shapes, repo, [server.url, through(server.url)], data=data, limit=None)
    assert report.passed and report.samples == 70


def test_a_replica_that_is_wrong_only_after_the_common_sample(server, shapes, repo, through):
    data = np.random.default_rng(0).normal(size=(400, *shapes_of(repo))).astype("f4")
    data[:, 0, 0, 0] = np.arange(400) >= 100
    late = changing(lambda inputs, floats: floats + inputs[:, 0, 0, :1], "/fp16/")
    wrong, good = through(server.url, late), through(server.url)
    report = compare(shapes, repo, [wrong, good], data=[data], limit=None)
    assert_names(report, [wrong], [good])


def shapes_of(repo):
    return Repository(repo).get("pt").signature.inputs[0].shape


@pytest.mark.parametrize("fault", ["nan", "labels"])
def test_a_first_replica_with_nan_or_other_labels(fault, server, shapes, repo, through):
    def relabel(request):
        name = shapes.classes[0].encode()
        if request.inference and b"classification" in request.body:
            return request.send(200, request.content.replace(name, name.upper()), request.size)
        return False

    nan = changing(lambda _, floats: floats * np.nan)
    wrong = through(server.url, nan if fault == "nan" else relabel)
    assert_names(compare(shapes, repo, [wrong, server.url]), [wrong], [server.url])


def test_a_random_model_is_not_blamed_on_a_replica(server, shapes, repo, through):
    noisy = changing(lambda _, floats: floats + np.random.normal(size=floats.shape), "/fp16/")
    report = compare(shapes, repo, [through(server.url, noisy) for _ in range(2)])
    assert "repeated" in failed(report.candidates[0])
    assert check_of(report).status == "not applicable"


@pytest.mark.parametrize("answers", [0, 14])
def test_a_replica_that_is_down_is_named(answers, server, shapes, repo, through, monkeypatch):
    monkeypatch.setattr("triton_parity.serve.clients.request_errors.RETRY_PAUSES", ())
    down = through(server.url, lambda each: each.server.inferences >= answers and each.hang_up())
    with pytest.raises(UnavailableError, match=down) as raised:
        compare(shapes, repo, [server.url, down.replace("//", "//me:s3cret@")], limit=1000)
    assert raised.value.exit_code == 3
    assert server.url not in str(raised.value) and "s3cret" not in str(raised.value)


def test_every_address_of_a_host_name(server, stale, shapes, repo, through, monkeypatch):
    hosts, resolve = set(), socket.getaddrinfo
    good = through(server.url, lambda request: hosts.add(request.headers["Host"]))
    port = int(good.rpartition(":")[2])
    wrong = through(stale["swapped"], address=("127.0.0.2", port))

    def headless(host, *arguments, **options):
        addresses = ["127.0.0.2", "127.0.0.1"] if host == "triton.localhost" else [host]
        return [row for each in addresses for row in resolve(each, *arguments, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", headless)
    location = Location(repo, server=Endpoint(f"triton.localhost:{port}"), all_addresses=True)
    report = validate.compare("pt", "fp16", data_options=DataOptions(16), location=location)
    assert_names(report, [wrong], [good])
    assert hosts == {f"triton.localhost:{port}"}


def test_a_list_of_urls_in_pyproject(server, repo, cli, through, tmp_path, monkeypatch):
    urls = [server.url, through(server.url), server.url + "/"]
    (tmp_path / "pyproject.toml").write_text(f"[tool.triton-parity]\nurl = {urls}")
    monkeypatch.chdir(tmp_path)
    done = cli("validate", "compare", "pt", "fp16", "--repo", repo, "--limit", 8, "--all-checks")
    assert done.code == 0 and "2 replicas of fp16:1" in " ".join(done.out.split())
    for command in ("record", "profile", "lint"):
        done = cli("validate", command, "--repo", repo)
        assert done.code == 2 and "Only `compare` takes several servers" in done.err


def test_a_location_refuses_replicas_that_it_cannot_use(server, repo, tmp_path):
    for options in ({"replicas": server.url}, {"replicas": [""]}, {"replicas": [Endpoint()]}):
        with pytest.raises(InputError, match="replicas"):
            Location(repo, **options)
    with pytest.raises(InputError, match="mode cannot be local"):
        Location(repo, "local", replicas=[server.url])
    with pytest.raises(InputError, match="Only `compare`"):
        location = Location(repo, replicas=[server.url, server.grpc_url])
        validate.record("pt", output=tmp_path / "pt.golden", location=location)
