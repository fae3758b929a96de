"""From the URLs that a user gave to one endpoint for each replica."""

import re
import socket
from collections.abc import Sequence
from dataclasses import replace

from triton_parity.core.errors import UnavailableError
from triton_parity.serve.clients.endpoint import Address, Endpoint


def without_credentials(url: str) -> str:
    """Return the URL without its `user:password@`."""
    return re.sub(r"^(\w+://)?.*@", r"\1", url.strip(), flags=re.DOTALL)


def describe(endpoint: Endpoint) -> str:
    """Name a server as the user did, for a message."""
    url = without_credentials(endpoint.address)
    return f"{url} at {endpoint.ip_address}" if endpoint.ip_address else url


def same_server(first: Endpoint, second: Endpoint) -> bool:
    return _server(first) == _server(second)


def _server(endpoint: Endpoint) -> tuple[str, int, str]:
    address = Address.of(endpoint)
    return address.ip_address or address.host, address.port, address.prefix


def replicas_of(endpoints: Sequence[Endpoint], *, all_addresses: bool) -> list[Endpoint]:
    """Return each server once. With `all_addresses`, each address of a host name is a server."""
    if all_addresses:
        endpoints = [each for endpoint in endpoints for each in _each_address(endpoint)]
    distinct: dict[object, Endpoint] = {}
    for endpoint in endpoints:
        # Two host names at one address can be two servers behind a proxy.
        distinct.setdefault((Address.of(endpoint).host, _server(endpoint)), endpoint)
    return list(distinct.values())


def _each_address(endpoint: Endpoint) -> list[Endpoint]:
    address = Address.of(endpoint)
    if address.ip_address:
        return [endpoint]
    try:
        found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise UnavailableError(
            f"Cannot find the addresses of {address.host}: {error}.",
            "Check the host name. A headless service's name resolves only inside its cluster.",
        ) from None
    ip_addresses = sorted({str(socket_address[0]) for *_, socket_address in found})
    if ip_addresses == [address.host]:
        return [endpoint]
    return [replace(endpoint, ip_address=each) for each in ip_addresses]
