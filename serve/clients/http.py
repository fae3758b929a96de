"""The HTTP API, on urllib3, because tritonclient's HTTP client works in one thread only."""

import json
import time
import urllib.request
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

import msgspec
import urllib3
from google.protobuf import json_format

from triton_parity.core import files
from triton_parity.core.errors import UnavailableError, first_line, shortened
from triton_parity.core.signature import Array, Arrays
from triton_parity.core.triton import config as configs
from triton_parity.core.triton import wire
from triton_parity.core.triton.config import Config
from triton_parity.serve.clients import connections, request_errors, request_pool
from triton_parity.serve.clients.endpoint import Address, Endpoint, ModelMetadata, TensorMetadata
from triton_parity.serve.clients.request_errors import RejectedError, RequestError, TransientError

HEADER_SIZE = "Inference-Header-Content-Length"


class HttpTransport:
    def __init__(self, endpoint: Endpoint, address: Address) -> None:
        scheme = address.scheme or ("https" if endpoint.ca_cert else "http")
        self.url = f"{scheme}://{address.target}{address.prefix}"
        self._timeout, self._headers = endpoint.timeout, address.headers
        options: dict[str, Any] = {"maxsize": 256, "retries": False}
        if scheme == "https":
            options |= {"ca_certs": endpoint.ca_cert, "cert_file": endpoint.client_cert}
            options |= {"key_file": endpoint.client_key}
        if address.ip_address:
            options |= {"server_hostname": address.host} if scheme == "https" else {}
            if "host" not in map(str.lower, self._headers):
                host = address.authority.removesuffix(":443" if scheme == "https" else ":80")
                self._headers = {"Host": host, **self._headers}
        proxy = None if address.bypasses_proxy else urllib.request.getproxies().get(scheme)
        self._pool = urllib3.PoolManager(**options)
        if proxy:
            proxy = proxy if "://" in proxy else f"http://{proxy}"
            secret = urllib3.util.make_headers(proxy_basic_auth=urllib3.util.parse_url(proxy).auth)
            self._pool = urllib3.ProxyManager(proxy, proxy_headers=secret, **options)
        connections.make_abortable(self._pool)

    def _call(
        self, path: str, body: bytes | None = None, headers: dict[str, str] | None = None
    ) -> tuple[bytes, str | None]:
        """Send a request, and return the reply's body and the size of its JSON header."""
        deadline = time.monotonic() + self._timeout
        timeout = urllib3.Timeout(connect=min(self._timeout, 10), read=self._timeout)
        blocks = []
        try:
            reply = self._pool.request(
                "GET" if body is None else "POST",
                f"{self.url}/v2{path}",
                body=body,
                headers={**self._headers, **(headers or {})},
                timeout=timeout,
                preload_content=False,
                redirect=False,
            )
            # urllib3's timeout applies to each read, so a slow reply needs a deadline too.
            while block := reply.read1(files.MIB):
                blocks.append(block)
                if time.monotonic() > deadline:
                    reply.close()
                    raise request_errors.timed_out(self.url, self._timeout)
            reply.release_conn()
        except urllib3.exceptions.HTTPError as error:
            raise self._explain(error) from None
        finally:
            request_pool.finished()
        content = b"".join(blocks)
        if reply.status != 200:
            raise self._refusal(reply.status, _reason(content))
        return content, reply.headers.get(HEADER_SIZE)

    def _refusal(self, status: int, reason: str) -> UnavailableError:
        if status in (401, 403, 407):
            return request_errors.denied(self.url, f"HTTP {status}", reason)
        if "--http-max-input-size" in reason:
            hint = "Start Triton with a larger --http-max-input-size, or use its gRPC port."
            return request_errors.too_large(self.url, reason, hint)
        if status == 413:
            hint = "Raise the limit on a request's body in the proxy in front of the server."
            return request_errors.too_large(self.url, "HTTP 413.", hint)
        transient = status == 429 or (status >= 500 and status != 501)
        error_type = TransientError if transient else RejectedError
        message = f"The server at {self.url} answered HTTP {status}: {reason}"
        return error_type(message, cause=request_errors.cause_of(reason), status=status)

    def _explain(self, error: urllib3.exceptions.HTTPError) -> UnavailableError:
        """Return the error for a request that got no complete reply."""
        if isinstance(error, urllib3.exceptions.NewConnectionError):
            return TransientError(
                f"No server answers at {self.url}: {str(error).rpartition('] ')[2][:200]}.",
                "Check --url, start one with `triton-parity serve`, "
                "or pass --start-server or --local.",
            )
        if isinstance(error, urllib3.exceptions.TimeoutError):
            return request_errors.timed_out(self.url, self._timeout)
        if isinstance(error, urllib3.exceptions.SSLError):
            return UnavailableError(
                f"TLS with {self.url} failed: {first_line(error)}",
                "Pass the server's authority with --ca-cert, or use http:// if it has no TLS.",
            )
        if "BadStatusLine" in repr(error):
            return request_errors.WrongProtocolError(
                f"What answers at {self.url} does not speak HTTP.",
                "If this is Triton's gRPC port, write grpc:// in front, or use its HTTP port.",
            )
        return request_errors.BrokenConnectionError(
            f"The connection to {self.url} broke before the reply was whole: {first_line(error)}",
            "See the server's log: it may have restarted or crashed.",
        )

    def _json(self, path: str, expected: type, body: bytes | None = None) -> Any:
        content, _ = self._call(path, body)
        try:
            document = json.loads(content)
        except ValueError:
            document = None
        if not isinstance(document, expected):
            raise UnavailableError(f"What answers at {self.url} is not Triton.", "Check --url.")
        return document

    def ping(self) -> None:
        try:
            self._call("/health/live")
        except RejectedError as error:
            hint = "Is this Triton's HTTP port?"
            raise request_errors.WrongProtocolError(error.message, hint) from None

    def extensions(self) -> list[str]:
        content, _ = self._call("")
        try:
            return list(map(str, json.loads(content).get("extensions") or ()))
        except (ValueError, AttributeError, TypeError):
            raise RejectedError(f"The metadata of {self.url} cannot be read.") from None

    def metadata(self, name: str, version: str) -> ModelMetadata:
        fields = self._json(_model_path(name, version), dict)
        try:
            inputs, outputs = (
                msgspec.convert(fields.get(side) or (), tuple[TensorMetadata, ...], strict=False)
                for side in ("inputs", "outputs")
            )
            return ModelMetadata(tuple(map(str, fields.get("versions") or ())), inputs, outputs)
        except (msgspec.ValidationError, TypeError) as error:
            message = f"Cannot read the metadata of '{name}' at {self.url}: {error}."
            raise UnavailableError(message) from None

    def is_ready(self, name: str, version: str) -> bool:
        try:
            self._call(f"{_model_path(name, version)}/ready")
        except RequestError as error:
            if error.status in (400, 503):
                return False
            raise
        return True

    def infer_standard(
        self, name: str, version: str, inputs: Arrays
    ) -> tuple[str, dict[str, Array]]:
        path, body = f"{_model_path(name, version)}/infer", wire.encode_json_request(inputs)
        content, _ = self._call(path, body, {"Content-Type": "application/json"})
        try:
            return wire.decode_json_reply(content)
        except ValueError as error:
            raise request_errors.damaged_reply(self.url, name, error) from None

    def index(self) -> list[dict[str, Any]]:
        return list(self._json("/repository/index", list, b"{}"))

    def versions(self, name: str) -> list[str]:
        return list(self._json(f"/models/{quote(name)}", dict).get("versions", []))

    def config(self, name: str, version: str) -> Config:
        fields = self._json(f"{_model_path(name, version)}/config", dict)
        try:
            config = json_format.ParseDict(fields, configs.new(), ignore_unknown_fields=True)
        except json_format.ParseError as error:
            raise UnavailableError(f"Cannot read the served config of '{name}': {error}") from None
        return configs.as_published(config)

    def statistics(self, name: str, version: str) -> dict[str, Any]:
        return dict(self._json(f"{_model_path(name, version)}/stats", dict)["model_stats"][0])

    def infer(
        self, name: str, version: str, inputs: Arrays, class_counts: Mapping[str, int] | None = None
    ) -> tuple[str, dict[str, Array]]:
        body, size = wire.encode_request(inputs, class_counts=class_counts)
        path = f"{_model_path(name, version)}/infer"
        content, header_size = self._call(path, body, {HEADER_SIZE: str(size)})
        try:
            header, outputs = wire.decode(content, int(header_size) if header_size else None)
        except ValueError as error:
            raise request_errors.damaged_reply(self.url, name, error) from None
        return str(header.get("model_version", version)), outputs

    def close(self) -> None:
        # Triton does not shut down while a connection is open.
        for key in self._pool.pools.keys():  # noqa: SIM118 (this container cannot be iterated)
            self._pool.pools[key].close()


def _model_path(name: str, version: str) -> str:
    path = f"/models/{quote(name)}"
    return f"{path}/versions/{quote(version, safe='')}" if version else path


def _reason(content: bytes) -> str:
    try:
        return shortened(str(json.loads(content)["error"]))
    except (ValueError, KeyError, TypeError):
        return first_line(content.decode(errors="replace") or "no reason given")
