"""Where a server is, and what both protocols have in common."""

import base64
import ipaddress
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol
from urllib.parse import SplitResult, unquote, urlsplit

from triton_parity.core import files
from triton_parity.core.errors import InputError, RequestTooLargeError, UnavailableError
from triton_parity.core.signature import Array, Arrays
from triton_parity.core.triton.config import Config

_PORTS = {"": 8000, "http": 80, "https": 443, "grpc": 8001, "grpcs": 443}


@dataclass(frozen=True)
class Endpoint:
    """`url` is `host:port`, or begins with http://, https://, grpc:// or grpcs://.

    Without one, it is TRITON_URL or localhost:8000. `timeout` bounds one request, and `wait` the
    time that a model may take to load, in seconds.
    """

    url: str | None = field(default=None, repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    timeout: float = 60
    wait: float = 60
    ca_cert: files.StrPath | None = None
    client_cert: files.StrPath | None = None
    client_key: files.StrPath | None = None

    @property
    def address(self) -> str:
        return self.url or os.environ.get("TRITON_URL") or "localhost:8000"


@dataclass(frozen=True)
class Address:
    """An endpoint's URL taken apart, with any password moved into the headers."""

    scheme: str
    host: str
    port: int
    prefix: str
    headers: dict[str, str] = field(repr=False)

    @classmethod
    def of(cls, endpoint: Endpoint) -> "Address":
        text = endpoint.address.strip()
        bad = InputError(
            f"Cannot read the URL '{re.sub(r'[^/]*@', '', text)}'.",
            "Write host:port, with http://, https://, grpc:// or grpcs:// in front if you like.",
        )
        try:
            parts: SplitResult = urlsplit(text if "://" in text else f"//{text}")
            port = parts.port
        except ValueError:
            raise bad from None
        if parts.scheme not in _PORTS or not parts.hostname or " " in parts.hostname:
            raise bad
        if endpoint.timeout <= 0:
            raise InputError(f"--timeout must be above 0, not {endpoint.timeout:g}.")
        headers = dict(endpoint.headers)
        for name, value in headers.items():
            if not re.fullmatch(r"[\w.-]+", name, re.ASCII) or not re.fullmatch(r"[ -~]*", value):
                raise InputError("A header holds a character that is not allowed in one.")
        if parts.username:
            secret = f"{unquote(parts.username)}:{unquote(parts.password or '')}".encode()
            headers["Authorization"] = f"Basic {base64.b64encode(secret).decode()}"
        for path in filter(None, (endpoint.ca_cert, endpoint.client_cert, endpoint.client_key)):
            files.require_file(path, "certificate file")
        prefix = parts.path.rstrip("/").removesuffix("/v2")
        return cls(parts.scheme, parts.hostname, port or _PORTS[parts.scheme], prefix, headers)

    @property
    def authority(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        try:
            address = ipaddress.ip_address(self.host)
        except ValueError:
            return self.host == "localhost" or self.host.endswith(".localhost")
        return address.is_loopback or address.is_unspecified


class TransientError(UnavailableError):
    """Worth another try."""


class WrongProtocolError(TransientError):
    """Something answers, but not in this protocol."""


class RejectedError(UnavailableError):
    """The server understood, and said no."""


class Transport(Protocol):
    """Triton's API over one protocol."""

    url: str

    def ping(self) -> None: ...

    def index(self) -> list[dict[str, Any]]: ...

    def versions(self, name: str) -> list[str]: ...

    def config(self, name: str, version: str) -> Config: ...

    def statistics(self, name: str, version: str) -> dict[str, Any]: ...

    def infer(self, name: str, version: str, inputs: Arrays) -> tuple[str, dict[str, Array]]:
        """The version that answered, and its outputs."""

    def close(self) -> None: ...


def timed_out(url: str, seconds: float) -> UnavailableError:
    return UnavailableError(
        f"The server at {url} did not answer within {seconds:g} s.",
        "See whether it hangs or is overloaded. For a slow model, raise --timeout.",
    )


def denied(url: str, status: object, reason: str = "") -> UnavailableError:
    """`reason` is the server's own. For a restricted API, Triton names the header in it."""
    header = re.search(r"restricted, expecting header '([\w.-]+)'", reason)
    example = f"{header[1]}: ..." if header else "Authorization: Bearer ..."
    return UnavailableError(
        f"The server at {url} denied access ({status}).",
        f"Pass its credentials: --header '{example}'",
    )


def too_large(url: str, reason: str, hint: str) -> RequestTooLargeError:
    return RequestTooLargeError(f"The server at {url} refused a request's size: {reason}", hint)
