"""The job through the compose file's server, in real containers."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
from helpers import ROOT, TOOL, config, constant_model, put, wait_until
from jobs import TIMEOUT_SECONDS, by_hand, serving

from triton_parity import convert

pytestmark = pytest.mark.compose


def compare(engine, repo, url, *words):
    """Return the exit code and the JSON report."""
    report = repo.with_name(f"{repo.name}.json")
    report.unlink(missing_ok=True)
    options = ("--repo", repo, "--url", url, "--json", report, "--wait", 180)
    done = engine.run(TOOL, "validate", "compare", *words, *options, check=False)
    assert report.exists(), done.stderr
    return done.returncode, json.loads(report.read_text())


def test_serve_publish_under_polling_compare_and_tear_down(engine, shapes, tmp_path):
    repo, log = tmp_path / "josé's models", tmp_path / "triton.log"
    convert.trace(
        shapes.model,
        input_shape="3,32,32",
        max_batch_size=16,
        preprocessing=shapes.steps,
        repo=repo,
    )
    put(repo, "typo", constant_model(1), config(extra="max_bach_size: 2"))
    data = ("pt", "fp16", "--data", shapes.data, "--limit", 200)
    with serving(engine, repo, "--cpu", "--log", log) as server:
        shown = server.output.read_text()
        assert re.search(r"pt:1 +READY", shown)
        assert re.search(r'typo +UNAVAILABLE .*no field named "max_bach_size"', shown)
        for version, url, keep in (("1", server.url, []), ("2", server.grpc_url, ["8"])):
            convert.fp16(keep_fp32=keep, repo=repo)
            code, report = compare(engine, repo, url, *data)
            assert (code, report["samples"]) == (0, 200)
            assert report["candidates"][0]["version"] == version
            assert report["candidates"][0]["top1"] > 0.9
        wait_until(lambda: server.shows("fp16:2"))
    assert "successfully loaded 'fp16'" in log.read_text()
    assert engine.run("curl", "--noproxy", "*", server.url, check=False).returncode == 7


def test_two_jobs_at_once_each_get_their_own_verdict(engine, tmp_path):
    both = Barrier(2, timeout=TIMEOUT_SECONDS)

    def job(name, value):
        put(tmp_path / name, "pt", constant_model(1), config())
        put(tmp_path / name, "trt", constant_model(value), config())
        try:
            with serving(engine, tmp_path / name, "--cpu") as server:
                both.wait()
                code, report = compare(engine, tmp_path / name, server.url)
                both.wait()
        except BaseException:
            both.abort()
            raise
        return code, report["verdict"]

    with ThreadPoolExecutor(2) as pool:
        verdicts = list(pool.map(job, ("sound", "faulty"), (1, 1.1)))
    assert verdicts == [(0, "pass"), (1, "fail")]


def test_the_file_by_hand_and_no_command_stops_its_server(engine, tmp_path):
    """The steps of examples/gpu-parity.yml, with other commands under the same project's name."""
    repo = tmp_path / "models"
    convert.trace(constant_model(1), input_shape="4", max_batch_size=4, repo=repo)
    ports = {"HTTP_PORT": 0, "GRPC_PORT": 0, "METRICS_PORT": 0}
    with by_hand(engine, ROOT, MODEL_REPOSITORY=repo, **ports) as compose:
        compose("up", "--wait", "triton")
        url = compose("port", "triton", "8000").stdout.strip()
        assert url.startswith("127.0.0.1:")
        same = {"variables": compose.variables, "check": False}
        second = engine.run(TOOL, "serve", "--engine=compose", "--repo", repo, **same)
        assert second.returncode == 3
        assert "is running already" in second.stderr
        compiled = engine.run(TOOL, "convert", "trt", "--engine=compose", "--repo", repo, **same)
        assert "Compiling in" in compiled.stderr
        assert compare(engine, repo, url, "pt", "pt")[0] == 0
