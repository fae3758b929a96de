"""The SageMaker runners through botocore, against a runtime API and an S3 on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from triton_parity import deploy
from triton_parity.core import ModelError, Signature, TensorSpec, UnavailableError
from triton_parity.core.repository.store import Artifact
from triton_parity.core.triton import config as configs
from triton_parity.deploy.sagemaker import endpoints

TRACEBACK = (
    "PyTorch execute failure: The following operation failed in the TorchScript interpreter.\n"
    + '  File "code/__torch__/torch/nn/modules/conv.py", line 10, in forward\n' * 25
    + "RuntimeError: expected 3 channels, but got 4\n"
    + "Exception raised from check_shape at Convolution.cpp:1 (most recent call first):\n"
)
X = np.arange(32, dtype="f4").reshape(8, 4)


def model(output_size=4):
    config = configs.new()
    tensors = (TensorSpec("x", "FP32", (4,)),), (TensorSpec("y", "FP32", (output_size,)),)
    configs.set_signature(config, Signature(*tensors, max_batch_size=8))
    return Artifact("m", 1, Path("m", "1"), config, None)


def result(y):
    output = {"name": "y", "datatype": "FP32", "shape": y.shape}
    output["parameters"] = {"binary_data_size": y.nbytes}
    return json.dumps({"outputs": [output]}).encode() + y.tobytes()


def failure(status, code, **fields):
    return status, json.dumps({"message": code, **fields}).encode(), {"x-amzn-ErrorType": code}


@pytest.fixture
def aws(monkeypatch):
    """Run a fake AWS. It sends the `failures` first, and then echoes x, tiled `repeat` times."""
    state = SimpleNamespace(failures=[], repeat=1, requests=[], replies=[], objects={})

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def log_message(self, *_):
            pass

        def answer(self, status, body, headers):
            self.send_response(status)
            for name, value in {**headers, "Content-Length": len(body)}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        def body(self):
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))

        def do_PUT(self):
            self.body()
            self.answer(200, b"", {})

        def do_GET(self):
            if self.path in state.objects:
                return self.answer(200, state.objects[self.path], {})
            self.answer(404, b"<Error><Code>NoSuchKey</Code></Error>", {})

        def do_POST(self):
            body = self.body()
            state.requests.append(self.headers)
            if state.failures:
                return self.answer(*state.failures.pop(0))
            if self.path.endswith("async-invocations"):
                places = {
                    "X-Amzn-SageMaker-OutputLocation": "s3://bucket/out",
                    "X-Amzn-SageMaker-FailureLocation": "s3://bucket/failure",
                }
                return self.answer(202, b"{}", places)
            state.replies.append(result(np.tile(deploy.decode(body)["x"], state.repeat)))
            self.answer(200, state.replies[-1], {})

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        for name, value in {
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}",
        }.items():
            monkeypatch.setenv(name, value)
        monkeypatch.delenv("AWS_MAX_ATTEMPTS", raising=False)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield state
        server.shutdown()


def test_a_model_that_is_still_loading_is_waited_for(aws, monkeypatch):
    endpoint = deploy.RealtimeEndpoint("e", model(), target_model="m.tar.gz")
    aws.failures = [failure(429, "ModelNotReadyException")] * 3
    np.testing.assert_array_equal(endpoint.run({"x": X})["y"], X)
    assert [each["X-Amzn-SageMaker-Target-Model"] for each in aws.requests] == ["m.tar.gz"] * 4
    aws.failures = [failure(429, "ModelNotReadyException")] * 100
    monkeypatch.setattr(endpoints, "LOAD_SECONDS", 0.1)
    with pytest.raises(UnavailableError, match="still loading"):
        endpoint.run({"x": X})


def test_throttling_is_retried(aws, monkeypatch):
    monkeypatch.setattr("botocore.retries.standard.ExponentialBackoff.delay_amount", lambda *_: 0)
    aws.failures = [failure(400, "ThrottlingException")] * 7
    np.testing.assert_array_equal(deploy.RealtimeEndpoint("e", model()).run({"x": X})["y"], X)
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    aws.failures = [failure(400, "ThrottlingException")] * 2
    with pytest.raises(UnavailableError, match="AWS_MAX_ATTEMPTS"):
        deploy.RealtimeEndpoint("e", model()).run({"x": X})


def test_the_cause_at_the_end_of_a_traceback_is_shown(aws):
    reply = json.dumps({"error": TRACEBACK})
    cause = "PyTorch execute failure: .* expected 3 channels, but got 4"
    aws.failures = [failure(424, "ModelError", OriginalMessage=reply, OriginalStatusCode=500)]
    with pytest.raises(ModelError, match=cause) as raised:
        deploy.RealtimeEndpoint("e", model()).run({"x": X})
    assert "credentials" not in raised.value.hint
    assert "conv.py" not in raised.value.message
    for text in (reply, f'Received server error (500) from model with message "{reply}".'):
        aws.objects["/bucket/failure"] = text.encode()
        with pytest.raises(ModelError, match=cause):
            deploy.AsyncEndpoint("e", model(), s3="s3://bucket/in").run({"x": X})


def test_a_long_message_of_one_line_keeps_its_end(aws):
    reply = json.dumps({"error": f"ValueError: {'so and ' * 250}the cause"})
    aws.failures = [failure(424, "ModelError", OriginalMessage=reply)]
    with pytest.raises(UnavailableError, match=r"ValueError: .*the cause"):
        deploy.RealtimeEndpoint("e", model()).run({"x": X})


@pytest.mark.parametrize("declared", [4000, -1])
def test_batches_are_split_so_that_replies_fit(aws, declared):
    aws.repeat = 1000
    endpoint = deploy.RealtimeEndpoint("e", model(declared), payload_limit=40_000)
    np.testing.assert_array_equal(endpoint.run({"x": X})["y"], np.tile(X, 1000))
    assert 32_000 < max(map(len, aws.replies)) <= 40_000
    aws.replies.clear()
    endpoint.run({"x": X})
    assert len(aws.replies) == 4


@pytest.mark.parametrize(
    ("timeout", "queued", "working"),
    [(3600, 3600, 3600), (4.5, 60, 5), (7200, 7200, 3600), (float("inf"), 21600, 3600)],
)
def test_an_async_request_lives_as_long_as_it_is_awaited(aws, timeout, queued, working):
    aws.objects["/bucket/out"] = result(X)
    endpoint = deploy.AsyncEndpoint("e", model(), s3="s3://bucket/in", timeout=timeout)
    np.testing.assert_array_equal(endpoint.run({"x": X})["y"], X)
    (headers,) = aws.requests
    assert int(headers["X-Amzn-SageMaker-RequestTTLSeconds"]) == queued
    assert int(headers["X-Amzn-SageMaker-InvocationTimeoutSeconds"]) == working


def test_a_job_names_its_inference_component_and_passes_nan_on(aws, cli, tmp_path):
    (tmp_path / "models" / "m" / "1").mkdir(parents=True)
    (tmp_path / "models" / "m" / configs.FILE).write_text(configs.render(model().config))
    data = np.where(X == 5, np.nan, X)
    np.save(tmp_path / "x.npy", data)
    words = ("deploy", "batch", "e/m", "--data", tmp_path / "x.npy", "-o", tmp_path / "out.jsonl")
    words += ("--repo", tmp_path / "models", "--inference-component", "blue")
    done = cli(*words)
    assert done.code == 0, done.err
    assert {each["X-Amzn-SageMaker-Inference-Component"] for each in aws.requests} == {"blue"}
    lines = (tmp_path / "out.jsonl").read_text().splitlines()
    np.testing.assert_array_equal([json.loads(line)["outputs"]["y"] for line in lines], data)
    assert cli(*words, "--s3", "s3://bucket/in").code == 2
