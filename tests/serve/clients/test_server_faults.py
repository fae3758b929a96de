"""A server that misbehaves gives a bounded retry or exit 3, and never a pass."""

import json
import socket
import ssl
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from unittest.mock import Mock

import grpc
import numpy as np
import pytest
import torch
from faulty_proxy import proxy
from helpers import program
from tritonclient.grpc import service_pb2, service_pb2_grpc

from triton_parity import convert, validate
from triton_parity.core import ModelError, UnavailableError
from triton_parity.serve import EmbeddedServer, Endpoint
from triton_parity.serve.clients import request_errors, served_model
from triton_parity.serve.embedded import install
from triton_parity.serve.embedded.server import claim_port


@pytest.fixture
def compare(server, shapes, cli, monkeypatch):
    monkeypatch.setattr(request_errors, "RETRY_PAUSES", (0.01, 0.01, 0.01))
    models = ("validate", "compare", "pt", "fp16", "--repo", shapes.repo)
    data = ("--data", shapes.data, "--limit", 200)
    return lambda url, *more: cli(*models, *data, "--url", url, *more)


def trickle(request):
    request.send(200, b"", request.size, len(request.content))
    for byte in request.content:
        request.wfile.write(bytes([byte]))
        if request.server.stopped.wait(0.2):
            break
    return request.hang_up()


def cut(request):
    request.send(200, request.content[:-8], request.size, len(request.content))
    return request.hang_up()


FAULTS = {
    "hung": (lambda r: r.server.stopped.wait(60) and r.hang_up(), "did not answer within 2 s"),
    "slow": (trickle, "did not answer within 2 s"),
    "5xx": (lambda r: r.send(503, b"<html>overloaded</html>"), "HTTP 503"),
    "crashed": (lambda r: r.hang_up(), "restarted or crashed"),
    "cut": (cut, "before the reply was whole"),
    "short": (lambda r: r.send(200, r.content[:-8], r.size), "promises"),
    "junk": (lambda r: r.send(200, b"hello"), "damaged"),
    "unloaded": (
        lambda r: r.send(404, b'{"error": "Request for unknown model: \'pt\' is not found"}'),
        "unloaded or replaced",
    ),
    "replaced": (
        lambda r: r.send(200, r.content.replace(b'_version":"1"', b'_version":"2"'), r.size),
        "version 2 answered",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_lasting_fault_is_exit_3_with_the_cause(server, compare, name):
    fault, cause = FAULTS[name]
    with proxy(server.url, lambda r: r.inference and r.server.inferences > 5 and fault(r)) as url:
        done = compare(url, "--timeout", 2)
    assert (done.code, done.out) == (3, "")
    assert cause in done.err


@pytest.mark.parametrize("name", ["5xx", "crashed", "cut", "short"])
def test_a_transient_fault_is_retried(server, compare, name):
    with proxy(
        server.url,
        lambda r: r.inference and r.server.inferences in (5, 6, 20) and FAULTS[name][0](r),
    ) as url:
        assert compare(url).code == 0


def test_a_restart_with_another_config_is_noticed(server, compare):
    def reconfigured(request):
        if request.path.endswith("/config") and request.server.inferences:
            request.content = request.content.replace(b'"true"', b'"false"')

    with proxy(server.url, reconfigured) as url:
        done = compare(url)
    assert done.code == 3
    assert "its config changed" in done.err


@pytest.mark.parametrize("scheme", ["", "http://", "grpc://"])
def test_a_server_that_is_down_or_silent(compare, scheme):
    done = compare(f"{scheme}127.0.0.1:{claim_port(0)}")
    assert done.code == 3
    assert "triton-parity serve" in done.err
    with socket.create_server(("127.0.0.1", 0)) as silent:
        done = compare(f"{scheme}127.0.0.1:{silent.getsockname()[1]}", "--timeout", 0.5)
    assert done.code == 3
    assert "did not answer" in done.err


def test_the_wrong_protocol_is_named(server, compare):
    assert "grpc://" in compare(server.grpc_url.replace("grpc", "http")).err
    assert "gRPC port" in compare(server.url.replace("http", "grpc")).err


@pytest.mark.parametrize(
    ("url", "error", "tries_grpc"),
    [
        ("127.0.0.1:1", request_errors.BrokenConnectionError("Any wording."), True),
        ("127.0.0.1:1", request_errors.WrongProtocolError("Any wording."), True),
        ("127.0.0.1:1", request_errors.TransientError("No server answers at broker."), False),
        ("http://127.0.0.1:1", request_errors.BrokenConnectionError("Any wording."), False),
    ],
)
def test_grpc_is_chosen_by_the_type_of_the_http_error(monkeypatch, url, error, tries_grpc):
    monkeypatch.setattr(served_model.HttpTransport, "ping", Mock(side_effect=error))
    monkeypatch.setattr(served_model, "GrpcTransport", Mock())
    with suppress(type(error)):
        served_model.open_transport(Endpoint(url))
    assert served_model.GrpcTransport.called == tries_grpc


def test_a_server_that_lacks_the_new_version_is_not_judged(server, repo, cli):
    convert.fp16(keep_fp32=["8"], repo=repo)
    done = cli(
        "validate", "compare", "pt", "fp16", "--repo", repo, "--url", server.url, "--wait", 0.5
    )
    assert done.code == 3
    assert "still lacks fp16:2" in done.err


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    cert, key = (tmp_path_factory.mktemp("tls") / name for name in ("cert.pem", "key.pem"))
    options = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [program("openssl"), *options.split(), "-out", cert, "-keyout", key],
        check=True,
        capture_output=True,
    )
    return cert, key


def test_tls_and_a_header_that_no_report_shows(server, compare, certificate, tmp_path):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*certificate)
    trusting, header = ("--ca-cert", certificate[0]), ("--header", "X-Key: s3cret")
    with proxy(
        server.url, lambda r: r.headers["X-Key"] != "s3cret" and r.send(401, b""), context
    ) as url:
        assert "--ca-cert" in compare(url, *header).err
        assert "denied access" in compare(url, *trusting).err
        reports = [
            word
            for kind in ("json", "junit", "markdown", "html")
            for word in (f"--{kind}", tmp_path / kind)
        ]
        done = compare(url.replace("://", "://me:s3cret@"), *trusting, *header, *reports)
    assert done.code == 0
    assert "s3cret" not in done.out + done.err + "".join(
        path.read_text() for path in tmp_path.iterdir()
    )


@contextmanager
def grpc_relay(upstream_url, fault, certificate=None, options=()):
    """Yields the URL of a relay, which calls `fault(reply, context)` before it answers."""
    address = upstream_url.removeprefix("grpc://")
    channel = grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
    upstream = service_pb2_grpc.GRPCInferenceServiceStub(channel)

    class Relay:
        def __getattr__(self, method):
            def forward(request, context):
                reply = getattr(upstream, method)(request)
                fault(reply, context)
                return reply

            return forward

    relay = grpc.server(ThreadPoolExecutor(8), options=options)
    service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(Relay(), relay)
    if certificate:
        cert, key = (path.read_bytes() for path in certificate)
        port = relay.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([(key, cert)]))
    else:
        port = relay.add_insecure_port("127.0.0.1:0")
    relay.start()
    try:
        yield f"{'grpcs' if certificate else 'grpc'}://127.0.0.1:{port}"
    finally:
        relay.stop(0)
        channel.close()


def test_grpc_with_tls_a_header_and_faults(server, compare, certificate):
    faults = []

    def check(reply, context):
        if dict(context.invocation_metadata()).get("x-key") != "s3cret":
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "who?")
        if faults and isinstance(reply, service_pb2.ModelInferResponse):
            faults[-1](reply, context)

    with grpc_relay(server.grpc_url, check, certificate) as url:
        words = (url, "--ca-cert", certificate[0])
        assert "denied access" in compare(*words).err
        words += ("--header", "X-Key: s3cret")
        assert compare(*words).code == 0
        for fault, cause in (
            (lambda reply, _: reply.raw_output_contents.__setitem__(0, b"1234"), "damaged"),
            (
                lambda _, context: context.abort(grpc.StatusCode.UNAVAILABLE, "restarting"),
                "restarting",
            ),
        ):
            faults.append(fault)
            done = compare(*words)
            assert done.code == 3
            assert cause in done.err


def test_a_restricted_server_names_the_header_that_it_needs(
    real_server, tmp_path, monkeypatch, compare
):
    """The real server, with Triton's own restrictions on both protocols."""
    restrictions = [
        "--grpc-restricted-protocol=health,inference:team=s3cret",
        "--http-restricted-api=health,inference:team=s3cret",
    ]
    command = install.Installation.command.fget
    monkeypatch.setattr(
        install.Installation, "command", property(lambda self: command(self) + restrictions)
    )
    monkeypatch.setattr(request_errors, "RETRY_PAUSES", (60,))
    with EmbeddedServer(tmp_path, grpc_port=0, models=[]) as restricted:
        for url, header in (
            (restricted.url, "team"),
            (restricted.grpc_url, "triton-grpc-protocol-team"),
        ):
            started = time.monotonic()
            done = compare(url)
            assert time.monotonic() - started < 60
            assert done.code == 3
            assert f"--header '{header}: ...'" in done.err
            with served_model.open_server(Endpoint(url, {header: "s3cret"})) as opened:
                assert opened.states() == []


def refusal(request, status, message):
    return request.send(status, json.dumps({"error": message}).encode())


SAMPLE_BYTES = 3 * 32 * 32 * 4
TOO_LARGE = {
    "triton": lambda r: refusal(r, 400, "Too large. Use --http-max-input-size to raise the limit."),
    "proxy": lambda r: r.send(413, b"<html>Request Entity Too Large</html>"),
}


@contextmanager
def limited(server, kind, samples):
    """Yield the URL of a relay that refuses requests of more than `samples` samples."""
    most = samples * SAMPLE_BYTES + 1000
    if kind == "grpc":
        options = [("grpc.max_receive_message_length", most)]
        with grpc_relay(server.grpc_url, lambda *_: None, options=options) as url:
            yield url
    else:
        with proxy(server.url, lambda r: r.body_size > most and TOO_LARGE[kind](r)) as url:
            yield url


@pytest.mark.parametrize(("kind", "samples"), [("triton", 11), ("proxy", 1), ("grpc", 5)])
def test_a_limit_on_a_requests_size_still_gives_a_verdict(server, compare, tmp_path, kind, samples):
    with limited(server, kind, samples) as url:
        done = compare(url, "--json", tmp_path / "report.json")
    assert done.code == 0, done.err
    assert json.loads((tmp_path / "report.json").read_text())["samples"] == 200
    assert f"Batches above {samples} were not tried, though the model takes 16" in done.out


def test_a_single_sample_that_is_too_large_is_exit_3(server, compare):
    with limited(server, "triton", 0) as url:
        done = compare(url)
    assert done.code == 3
    assert "use its gRPC port" in done.err


def test_a_profile_leaves_out_the_sizes_that_the_server_refuses(server, repo, caplog):
    with limited(server, "triton", 8) as url:
        (profile,) = validate.profile(
            "pt",
            batch_sizes=(1, 8, 16),
            concurrency=(1,),
            window_seconds=0.01,
            location=validate.Location(repo, server=Endpoint(url)),
        )
    assert [point.batch_size for point in profile.points] == [1, 8]
    assert "Batches of 16 and more are left out" in caplog.text


def torchscript_failure(cause):
    """Return an error as NVIDIA's backend words it: the whole traceback, with the cause last."""

    def fails(x: torch.Tensor):
        # The source is quoted in the traceback, so "out of memory" here must be ignored.
        return x.view(7)

    with pytest.raises(RuntimeError) as raised:
        torch.jit.script(fails)(torch.ones(2))
    traceback = str(raised.value).strip().rpartition("\n")[0]
    return f"PyTorch execute failure: {traceback * 8}\n{cause}"


BELOW_A_CUDA_ERROR = (
    "\nCUDA kernel errors might be asynchronously reported at some other API call."
    "\nException raised from check at CUDAException.cpp:43 (most recent call first):"
    + "\nframe #0: c10::Error::Error() + 0x98 (0x7f0000000000 in libc10.so)"
    * 20
)


@pytest.mark.parametrize("protocol", ["http", "grpc"])
@pytest.mark.parametrize(
    ("cause", "below", "kind"),
    [
        ("RuntimeError: shape '[7]' is invalid", "", ModelError),
        ("RuntimeError: CUDA error: device-side assert", BELOW_A_CUDA_ERROR, ModelError),
        ("RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB.", "", UnavailableError),
        ("RuntimeError: CUDA error: out of memory", BELOW_A_CUDA_ERROR, UnavailableError),
    ],
    ids=["shape", "assert", "allocator", "driver"],
)
def test_a_long_error_keeps_its_cause_and_lack_of_memory_is_not_the_models_fault(
    server, shapes, monkeypatch, protocol, cause, below, kind
):
    monkeypatch.setattr(request_errors, "RETRY_PAUSES", ())
    message = torchscript_failure(cause + below)
    assert message.index(cause) > 2000

    def abort(reply, context):
        if isinstance(reply, service_pb2.ModelInferResponse):
            context.abort(grpc.StatusCode.INTERNAL, message)

    if protocol == "http":
        relay = proxy(server.url, lambda r: r.inference and refusal(r, 500, message))
    else:
        relay = grpc_relay(server.grpc_url, abort)
    with (
        relay as url,
        served_model.connect("pt", url, repo=shapes.repo) as model,
        pytest.raises(UnavailableError) as raised,
    ):
        model.run({"input__0": np.zeros((1, 3, 32, 32), "f4")})
    assert type(raised.value) is kind
    assert raised.value.message.endswith(cause)


@pytest.mark.parametrize("protocol", ["http", "https", "grpc"])
def test_a_run_that_ends_early_leaves_no_thread_waiting_on_the_server(
    server, shapes, certificate, protocol
):
    """Ctrl-C comes while the data are read, and the first requests hang."""
    hanging, release = threading.Event(), threading.Event()

    def hang(is_inference):
        if is_inference:
            hanging.set()
            release.wait(60)

    if protocol == "grpc":
        inference = service_pb2.ModelInferResponse
        relay = grpc_relay(server.grpc_url, lambda reply, _: hang(isinstance(reply, inference)))
    else:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(*certificate)
        relay = proxy(
            server.url, lambda r: hang(r.inference), context if protocol == "https" else None
        )

    def batches():
        for _ in range(4):
            yield {"input__0": np.zeros((16, 3, 32, 32), "f4")}
        assert hanging.wait(60)
        raise KeyboardInterrupt

    with relay as url:
        endpoint = Endpoint(url, ca_cert=certificate[0] if protocol == "https" else None)
        with served_model.connect("pt", endpoint, repo=shapes.repo) as model:
            with pytest.raises(KeyboardInterrupt):
                validate.compare(model, model, data=batches())
            waiting = [each for each in threading.enumerate() if "triton-parity" in each.name]
        release.set()
    assert waiting == []
