"""A server's address, and the interface that the HTTP and gRPC clients share."""

import base64
import ipaddress
import os
import re
import urllib.request
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol
from urllib.parse import SplitResult, unquote, urlsplit

from triton_parity.core import files
from triton_parity.core.errors import InputError
from triton_parity.core.signature import Array, Arrays
from triton_parity.core.triton.config import Config

_DEFAULT_PORTS = {"": 8000, "http": 80, "https": 443, "grpc": 8001, "grpcs": 443}


@dataclass(frozen=True)
class Endpoint:
    """Where a server is, and how to connect to it.

    Attributes:
        url: `host:port`, optionally after http://, https://, grpc:// or grpcs://.
        headers: Headers to send with every request.
        timeout: The seconds that one request may take.
        wait: The seconds to wait for a model to load.
        ca_cert: The certificate of the authority that signed the server's.
        client_cert: The client's certificate, for mutual TLS.
        client_key: The private key of `client_cert`.
        ip_address: The address to connect to. The URL's host name is still sent, and the server's
            certificate is checked against it.
    """

    url: str | None = field(default=None, repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    timeout: float = 60
    wait: float = 60
    ca_cert: files.StrPath | None = None
    client_cert: files.StrPath | None = None
    client_key: files.StrPath | None = None
    ip_address: str | None = None

    @property
    def address(self) -> str:
        """The URL to use: `url`, or else TRITON_URL, or else localhost:8000."""
        return self.url or os.environ.get("TRITON_URL") or "localhost:8000"


@dataclass(frozen=True)
class Address:
    """The parts of an endpoint's URL. A password in the URL is moved into the headers."""

    scheme: str
    host: str
    port: int
    prefix: str
    headers: dict[str, str] = field(repr=False)
    ip_address: str | None = None

    @classmethod
    def of(cls, endpoint: Endpoint) -> "Address":
        text = endpoint.address.strip()
        unreadable = InputError(
            f"Cannot read the URL '{re.sub(r'[^/]*@', '', text)}'.",
            "Write host:port, optionally with http://, https://, grpc:// or grpcs:// in front.",
        )
        try:
            parts: SplitResult = urlsplit(text if "://" in text else f"//{text}")
            port = parts.port
        except ValueError:
            raise unreadable from None
        if parts.scheme not in _DEFAULT_PORTS or not parts.hostname or " " in parts.hostname:
            raise unreadable
        if endpoint.timeout <= 0:
            raise InputError(f"--timeout must be above 0, not {endpoint.timeout:g}.")
        headers = dict(endpoint.headers)
        for name, value in headers.items():
            if not re.fullmatch(r"[\w.-]+", name, re.ASCII) or not re.fullmatch(r"[ -~]*", value):
                raise InputError("A header holds a character that HTTP does not allow.")
        if parts.username:
            secret = f"{unquote(parts.username)}:{unquote(parts.password or '')}".encode()
            headers["Authorization"] = f"Basic {base64.b64encode(secret).decode()}"
        for path in filter(None, (endpoint.ca_cert, endpoint.client_cert, endpoint.client_key)):
            files.require_file(path, "certificate file")
        prefix = parts.path.rstrip("/").removesuffix("/v2")
        port = port or _DEFAULT_PORTS[parts.scheme]
        return cls(parts.scheme, parts.hostname, port, prefix, headers, _ip_address_of(endpoint))

    @property
    def authority(self) -> str:
        """The host and port that the URL names."""
        return _host_and_port(self.host, self.port)

    @property
    def target(self) -> str:
        """The host and port to connect to."""
        if self.ip_address is None:
            return self.authority
        # A URL writes the % before an IPv6 zone as %25.
        return _host_and_port(self.ip_address.replace("%", "%25"), self.port)

    @property
    def bypasses_proxy(self) -> bool:
        hosts = filter(None, (self.host, self.ip_address))
        return self.is_loopback or any(urllib.request.proxy_bypass(host) for host in hosts)

    @property
    def is_loopback(self) -> bool:
        try:
            address = ipaddress.ip_address(self.ip_address or self.host)
        except ValueError:
            return self.host == "localhost" or self.host.endswith(".localhost")
        return address.is_loopback or address.is_unspecified


def _host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _ip_address_of(endpoint: Endpoint) -> str | None:
    if endpoint.ip_address is None:
        return None
    try:
        return str(ipaddress.ip_address(endpoint.ip_address))
    except ValueError:
        raise InputError(f"'{endpoint.ip_address}' is not an IPv4 or IPv6 address.") from None


@dataclass(frozen=True)
class TensorMetadata:
    """An input or an output as a server states it. The shape includes any batch dimension."""

    name: str
    datatype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class ModelMetadata:
    """What the Open Inference Protocol says about a model. Any part may be empty."""

    versions: tuple[str, ...] = ()
    inputs: tuple[TensorMetadata, ...] = ()
    outputs: tuple[TensorMetadata, ...] = ()


class Transport(Protocol):
    """The Open Inference Protocol and Triton's extensions, over HTTP or gRPC.

    An empty `version` leaves the choice to the server.
    """

    url: str

    def ping(self) -> None: ...

    def extensions(self) -> list[str]: ...

    def metadata(self, name: str, version: str) -> ModelMetadata: ...

    def is_ready(self, name: str, version: str) -> bool: ...

    def infer_standard(
        self, name: str, version: str, inputs: Arrays
    ) -> tuple[str, dict[str, Array]]:
        """Infer with no extension. Return the version that the reply names, and the outputs."""

    def index(self) -> list[dict[str, Any]]: ...

    def versions(self, name: str) -> list[str]: ...

    def config(self, name: str, version: str) -> Config: ...

    def statistics(self, name: str, version: str) -> dict[str, Any]: ...

    def infer(
        self, name: str, version: str, inputs: Arrays, class_counts: Mapping[str, int] | None = None
    ) -> tuple[str, dict[str, Array]]:
        """Return the version that answered, and its outputs.

        With `class_counts`, only those outputs are asked for, each as that many of its top classes.
        """

    def close(self) -> None: ...
