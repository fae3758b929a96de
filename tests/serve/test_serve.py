"""The `serve` command, and the embedded server from start to finish."""

import copy
import json
import os
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
import tritonclient.http as triton
from helpers import TOOL, config, constant_model, put, wait_until
from PIL import Image

from triton_parity import convert, validate
from triton_parity.cli import demo_model
from triton_parity.core import ModelError
from triton_parity.serve import EmbeddedServer, Endpoint, connect
from triton_parity.validate import Location


def processes_of(repo):
    pids = []
    for entry in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            if os.fsencode(repo) in entry.read_bytes():
                pids.append(int(entry.parent.name))
    return pids


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_serve_shows_states_binds_loopback_and_leaves_nothing_behind(real_server, tmp_path, ending):
    repo, output = tmp_path / "models", tmp_path / "output"
    put(repo, "good", constant_model(1), config())
    put(repo, "typo", constant_model(1), config(extra="max_bach_size: 2"))
    if ending == signal.SIGINT:
        put(repo, "greedy", constant_model(1), config("a:FP32:4 b:FP32:4"))
    with output.open("w") as file:
        process = subprocess.Popen(
            [TOOL, "serve", "--engine", "embedded", "--repo", repo, "--http-port", "0"], stdout=file
        )
    try:
        text = wait_until(lambda: "Serving at" in output.read_text() and output.read_text())
        assert re.search(r"good:1 +READY", text)
        assert re.search(r"typo +UNAVAILABLE .*max_bach_size", text)
        if ending == signal.SIGINT:
            assert re.search(r"greedy:1 +UNAVAILABLE configuration expects 2 inputs", text)
        sockets = Path("/proc/net/tcp").read_text() + Path("/proc/net/tcp6").read_text()
        for port in map(int, re.findall(r"127\.0\.0\.1:(\d+)", text)):
            assert re.search(rf"0100007F:{port:04X} 0+:0000 0A", sockets)
        assert len(processes_of(repo)) >= 3
        commands = " ".join(Path(f"/proc/{pid}/cmdline").read_text() for pid in processes_of(repo))
        regions = re.search(r"shm-region-prefix-name=([\w-]+)", commands)[1] + "*"
        assert list(Path("/dev/shm").glob(regions))
        process.send_signal(ending)
        assert process.wait(60) == (-9 if ending == signal.SIGKILL else 0)
        wait_until(lambda: not processes_of(repo), 40 if ending == signal.SIGKILL else 1)
        if ending != signal.SIGKILL:
            assert not list(Path("/dev/shm").glob(regions))
    finally:
        process.kill()


def test_a_busy_port_is_exit_3(real_server, cli, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = cli(
            "serve",
            "--engine",
            "embedded",
            "--repo",
            tmp_path,
            "--http-port",
            taken.getsockname()[1],
        )
    assert done.code == 3
    assert "--http-port" in done.err


def test_a_plain_client_gets_classes_from_the_default_config(server, shapes):
    image = ((shapes.images[0].transpose(2, 0, 1) / 255 - 0.3) / 0.25).astype("f4")
    given = triton.InferInput("input__0", image.shape, "FP32").set_data_from_numpy(
        image, binary_data=False
    )
    asked = triton.InferRequestedOutput("output__0", binary_data=False, class_count=6)
    with triton.InferenceServerClient(server.url.removeprefix("http://")) as client:
        ranked = client.infer("one", [given], "1", [asked]).as_numpy("output__0")
    assert ranked[0].split(":")[1:] == [str(shapes.labels[0]), shapes.classes[shapes.labels[0]]]


def test_predict(server, shapes, cli, tmp_path):
    Image.fromarray(shapes.images[0]).resize((96, 96)).save(tmp_path / "a.JPG")
    done = cli(
        "validate",
        "predict",
        "one",
        tmp_path / "a.JPG",
        "--top",
        2,
        "--url",
        server.url,
        "--repo",
        shapes.repo,
    )
    lines = done.out.splitlines()[2:]
    assert len(lines) == 2
    assert re.fullmatch(rf"{shapes.classes[shapes.labels[0]]} +\d+\.\d\d%", lines[0])


class Counter(torch.nn.Module):
    def forward(self, x: torch.Tensor):
        return x * 10 + x.size(0)


class Words(torch.nn.Module):
    def forward(self, words: list[str]):
        return [word.upper() for word in words]


def test_the_backend_batches_survives_a_bad_index_and_follows_a_publish(real_server, tmp_path):
    batching = (
        "dynamic_batching { preferred_batch_size: [4] max_queue_delay_microseconds: 20000000 }"
    )
    put(tmp_path, "counter", Counter(), config(batch=4, extra=batching))
    put(tmp_path, "aborts", constant_model(0), config("input__1:FP32:4"))
    put(tmp_path, "empty", Counter(), config("x:FP32:-1", "y:FP32:-1"))
    put(tmp_path, "words", Words(), config("x:STRING:-1", "y:STRING:-1"))
    convert.trace(constant_model(1), input_shape="4", repo=tmp_path)
    with EmbeddedServer(tmp_path) as server:
        with (
            connect("aborts", server.url, repo=tmp_path) as model,
            pytest.raises(ModelError, match="index 1"),
        ):
            model.run({"input__1": np.ones((1, 4), "f4")})
        with connect("counter", server.url, repo=tmp_path) as model, ThreadPoolExecutor(4) as pool:
            answers = pool.map(
                lambda n: model.run({"x": np.full((1, 4), n, "f4")})["y"][0, 0], range(4)
            )
            assert list(answers) == [4, 14, 24, 34]
        with connect("words", server.url, repo=tmp_path) as model:
            assert model.run({"x": np.array([[b"a", b"bc"]], object)})["y"].tolist() == [
                [b"A", b"BC"]
            ]
        with connect("empty", server.url, repo=tmp_path) as model:
            for size in (0, 2):
                assert model.run({"x": np.ones((1, size), "f4")})["y"].shape == (1, size)
        convert.trace(constant_model(2), repo=tmp_path)
        convert.fp16(repo=tmp_path)
        report = validate.compare(
            "pt", "fp16", location=Location(tmp_path, server=Endpoint(server.url))
        )
        assert report.passed
        assert report.reference.version == "2"
        assert [(f.model, f.rule) for f in validate.lint_server(server.url)] == [
            ("aborts", "libtorch-input-index")
        ]


@pytest.mark.acceptance
def test_two_jobs_at_once_each_get_their_own_verdict(real_server, tmp_path):
    jobs = []
    for name, value in (("sound", 1), ("faulty", 1.1)):
        put(tmp_path / name, "pt", constant_model(1), config())
        put(tmp_path / name, "trt", constant_model(value), config())
        words = [
            "validate",
            "compare",
            "--start-server",
            "--repo",
            tmp_path / name,
            "--json",
            tmp_path / f"{name}.json",
        ]
        jobs.append(subprocess.Popen([TOOL, *words], stdout=subprocess.DEVNULL))
    assert [job.wait(300) for job in jobs] == [0, 1]
    assert [
        json.loads((tmp_path / f"{n}.json").read_text())["verdict"] for n in ("sound", "faulty")
    ] == ["pass", "fail"]
    assert not processes_of(tmp_path)


@pytest.fixture
def already_trained(shapes, monkeypatch):
    """The `shapes` fixture has run the demo's training, so the demo need not repeat it."""
    monkeypatch.setattr(demo_model, "train", lambda: copy.deepcopy(shapes.model))


def test_the_demo(real_server, already_trained, cli):
    done = cli("demo")
    assert done.code == 0
    assert "tritonserver is serving" in done.out
    assert "fp16, onnx, int8 passed and broken failed" in done.out
    assert re.search(r"^int8:1 .* [\d.]+x +PASS", done.out, re.MULTILINE)
    assert "For your own model" in done.out


def test_the_demo_with_neither_the_server_nor_the_onnx_extra(already_trained, cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    monkeypatch.setattr("platform.machine", lambda: "ppc64")
    done = cli("demo")
    assert done.code == 0
    assert "uses --local" in done.out
    assert "This step is left out. This needs onnxruntime" in done.out
