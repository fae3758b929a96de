"""Loading and unloading models on an embedded server that was started with a list of `models`."""

from urllib.parse import quote

import urllib3

from triton_parity.core.errors import UnavailableError, first_line
from triton_parity.serve.embedded.server import START_SECONDS


def load(url: str, name: str) -> None:
    """Load a model and wait for it. Raise UnavailableError with the server's reason if it fails."""
    _request(url, name, "load")


def unload(url: str, name: str) -> None:
    """Ask the server to unload a model, if it is loaded. This does not wait for it."""
    _request(url, name, "unload")


def _request(url: str, name: str, action: str) -> None:
    address = f"{url}/v2/repository/models/{quote(name)}/{action}"
    try:
        with urllib3.PoolManager() as pool:
            reply = pool.request("POST", address, timeout=START_SECONDS, retries=False)
    except urllib3.exceptions.HTTPError as error:
        raise UnavailableError(f"The server did not {action} '{name}': {error}") from None
    if reply.status != 200:
        reason = first_line(reply.json()["error"])
        raise UnavailableError(f"The server could not {action} '{name}': {reason}")
