"""A server that misbehaves gives a bounded retry or exit 3, and never a pass."""

import socket
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from faulty_proxy import proxy
from helpers import program
from tritonclient.grpc import service_pb2, service_pb2_grpc

from triton_parity import convert
from triton_parity.serve import client
from triton_parity.serve.embedded import claim_port


@pytest.fixture
def compare(server, shapes, cli, monkeypatch):
    monkeypatch.setattr(client, "RETRY_PAUSES", (0.01, 0.01, 0.01))
    base = (
        "validate",
        "compare",
        "pt",
        "fp16",
        "--repo",
        shapes.repo,
        "--data",
        shapes.data,
        "--limit",
        200,
    )
    return lambda url, *more: cli(*base, "--url", url, *more)


def trickle(request):
    request.send(200, b"", request.size, len(request.content))
    for byte in request.content:
        request.wfile.write(bytes([byte]))
        if request.server.over.wait(0.2):
            break
    return request.hang_up()


def cut(request):
    return (
        request.send(200, request.content[:-8], request.size, len(request.content))
        and request.hang_up()
    )


FAULTS = {
    "hung": (lambda r: r.server.over.wait(60) and r.hang_up(), "did not answer within 2 s"),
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
    assert (done.code, done.out) == (3, "") and cause in done.err


@pytest.mark.parametrize("name", ["5xx", "crashed", "cut", "short"])
def test_a_passing_fault_is_retried(server, compare, name):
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
    assert done.code == 3 and "its config changed" in done.err


@pytest.mark.parametrize("scheme", ["", "http://", "grpc://"])
def test_a_server_that_is_down_or_silent(compare, scheme):
    done = compare(f"{scheme}127.0.0.1:{claim_port(0)}")
    assert done.code == 3 and "triton-parity serve" in done.err
    with socket.create_server(("127.0.0.1", 0)) as silent:
        done = compare(f"{scheme}127.0.0.1:{silent.getsockname()[1]}", "--timeout", 0.5)
    assert done.code == 3 and "did not answer" in done.err


def test_the_wrong_protocol_is_named(server, compare):
    assert "grpc://" in compare(server.grpc_url.replace("grpc", "http")).err
    assert "gRPC port" in compare(server.url.replace("http", "grpc")).err


def test_a_server_that_lacks_the_new_version_is_not_judged(server, repo, cli):
    convert.fp16(keep_fp32=["8"], repo=repo)
    done = cli(
        "validate", "compare", "pt", "fp16", "--repo", repo, "--url", server.url, "--wait", 0.5
    )
    assert done.code == 3 and "still lacks fp16:2" in done.err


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


def test_grpc_with_tls_a_header_and_faults(server, compare, certificate):
    channel = grpc.insecure_channel(
        server.grpc_url.removeprefix("grpc://"), [("grpc.enable_http_proxy", 0)]
    )
    upstream, spoil = service_pb2_grpc.GRPCInferenceServiceStub(channel), []

    class Relay:
        def __getattr__(self, method):
            def forward(request, context):
                if dict(context.invocation_metadata()).get("x-key") != "s3cret":
                    context.abort(grpc.StatusCode.UNAUTHENTICATED, "who?")
                reply = getattr(upstream, method)(request)
                if spoil and isinstance(reply, service_pb2.ModelInferResponse):
                    spoil[-1](reply, context)
                return reply

            return forward

    relay = grpc.server(ThreadPoolExecutor(8))
    service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(Relay(), relay)
    cert, key = (path.read_bytes() for path in certificate)
    port = relay.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([(key, cert)]))
    relay.start()
    try:
        words = (f"grpcs://127.0.0.1:{port}", "--ca-cert", certificate[0])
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
            spoil.append(fault)
            done = compare(*words)
            assert done.code == 3 and cause in done.err
    finally:
        relay.stop(0)
        channel.close()
