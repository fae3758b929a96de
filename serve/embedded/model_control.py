"""Loading and unloading models on an embedded server that was started with a list of `models`."""

from pathlib import Path
from urllib.parse import quote

import urllib3
from google.protobuf import json_format

from triton_parity.core.errors import UnavailableError, first_line
from triton_parity.serve.embedded import repository_view
from triton_parity.serve.embedded.server import START_SECONDS


def load(url: str, name: str, repo: Path | None = None) -> None:
    """Load a model and wait for it. Raise UnavailableError with the server's reason if it fails.

    `repo` is the served repository. Without it, a model that needs another config on the embedded
    server is loaded with its own.
    """
    config = repository_view.replaced_config(repo / name) if repo else None
    if config is None:
        _request(url, name, "load")
        return
    text = json_format.MessageToJson(config, preserving_proto_field_name=True)
    _request(url, name, "load", {"parameters": {"config": text}})


def unload(url: str, name: str) -> None:
    """Ask the server to unload a model, if it is loaded. This does not wait for it."""
    _request(url, name, "unload")


def _request(url: str, name: str, action: str, body: object = None) -> None:
    address = f"{url}/v2/repository/models/{quote(name)}/{action}"
    try:
        with urllib3.PoolManager() as pool:
            reply = pool.request("POST", address, json=body, timeout=START_SECONDS, retries=False)
    except urllib3.exceptions.HTTPError as error:
        raise UnavailableError(f"The server did not {action} '{name}': {error}") from None
    if reply.status != 200:
        reason = first_line(reply.json()["error"])
        raise UnavailableError(f"The server could not {action} '{name}': {reason}")
