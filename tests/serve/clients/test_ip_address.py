"""`Endpoint.ip_address` says where to connect. The URL's host name is still sent and checked."""

import socket
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import pytest
from helpers import program
from tritonclient.grpc import service_pb2, service_pb2_grpc

from triton_parity.core import InputError, UnavailableError
from triton_parity.serve import Endpoint
from triton_parity.serve.clients.served_model import open_transport

NAME = "triton.invalid"


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    cert, key = (tmp_path_factory.mktemp("tls") / name for name in ("cert.pem", "key.pem"))
    options = f"req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=DNS:{NAME}"
    command = [program("openssl"), *options.split(), "-out", cert, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    return cert, key


@pytest.fixture(params=["127.0.0.1", "::1"])
def ip(request):
    try:
        socket.create_server((request.param, 0), family=family(request.param)).close()
    except OSError:
        pytest.skip(f"cannot listen on {request.param}")
    return request.param


def family(ip):
    return socket.AF_INET6 if ":" in ip else socket.AF_INET


def in_url(ip):
    return f"[{ip}]" if ":" in ip else ip


@contextmanager
def http_listener(ip, certificate, hosts):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            hosts.extend(self.headers.get_all("Host"))
            self.send_response_only(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

    class Listener(ThreadingHTTPServer):
        address_family = family(ip)

    with Listener((ip, 0), Handler) as listener:
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*certificate)
            listener.socket = context.wrap_socket(listener.socket, server_side=True)
        threading.Thread(target=listener.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield listener.server_port
        finally:
            listener.shutdown()


@contextmanager
def grpc_listener(ip, certificate, _hosts):
    class Live(service_pb2_grpc.GRPCInferenceServiceServicer):
        def ServerLive(self, request, context):
            return service_pb2.ServerLiveResponse(live=True)

    listener = grpc.server(ThreadPoolExecutor(1))
    service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(Live(), listener)
    if certificate:
        cert, key = (path.read_bytes() for path in certificate)
        credentials = grpc.ssl_server_credentials([(key, cert)])
        port = listener.add_secure_port(f"{in_url(ip)}:0", credentials)
    else:
        port = listener.add_insecure_port(f"{in_url(ip)}:0")
    listener.start()
    try:
        yield port
    finally:
        listener.stop(0)


@pytest.mark.parametrize("scheme", ["http", "https", "grpc", "grpcs"])
def test_the_address_is_dialled_and_the_name_is_kept(certificate, ip, scheme):
    listener = http_listener if scheme.startswith("http") else grpc_listener
    secure, hosts = scheme.endswith("s"), []
    options = {"ip_address": ip, "ca_cert": certificate[0] if secure else None}
    with listener(ip, certificate if secure else None, hosts) as port:
        with closing(open_transport(Endpoint(f"{scheme}://{NAME}:{port}", **options))) as transport:
            assert transport.url == f"{scheme}://{in_url(ip)}:{port}"
        if secure:
            with pytest.raises(UnavailableError, match=r"(?i)mismatch|verif|peer name"):
                open_transport(Endpoint(f"{scheme}://other.invalid:{port}", **options))
    assert hosts == ([f"{NAME}:{port}"] if scheme.startswith("http") else [])


def test_a_host_header_of_the_users_own_is_kept():
    hosts = []
    with http_listener("127.0.0.1", None, hosts) as port:
        open_transport(Endpoint(f"{NAME}:{port}", {"host": "mine"}, ip_address="127.0.0.1")).close()
    assert hosts == ["mine"]


def test_a_name_is_not_an_address():
    with pytest.raises(InputError, match="not an IPv4 or IPv6 address"):
        open_transport(Endpoint("localhost:1", ip_address="localhost"))
