"""Each model's state on a server, with the reason for a failure and what to do about it."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from triton_parity.core.errors import UnavailableError
from triton_parity.core.repository.store import Artifact
from triton_parity.runtime.formats import tensorrt_engine
from triton_parity.serve import server_log
from triton_parity.serve.clients.endpoint import Transport
from triton_parity.serve.clients.request_errors import retrying

READY = "READY"
LOADING = "LOADING"
UNLOADING = "UNLOADING"
UNAVAILABLE = "UNAVAILABLE"
NOT_LOADED = "NOT LOADED"  # For a model that has no state in Triton's index.

# The link through which the embedded server reaches a repository with an unusual path.
_LINK = re.compile(r"[\w/.-]*/triton-parity-\w+/models\b")


@dataclass(frozen=True)
class ModelState:
    name: str
    version: str
    state: str
    reason: str

    @property
    def failed(self) -> bool:
        return self.state == UNAVAILABLE and self.reason not in ("", "unloaded")


def on_server(transport: Transport, read_log: Callable[[], str]) -> list[ModelState]:
    """Return the states of the models that a server's index or its log mentions."""
    try:
        index = retrying(transport.index)
    except UnavailableError:  # A server can restrict its index and still allow inference.
        return []
    log = read_log()
    return from_index(index, log, dict.fromkeys(name for name, _ in server_log.failures(log)))


def from_index(index: list[dict[str, Any]], log: str, names: Iterable[str]) -> list[ModelState]:
    """Return a state for each row of the index, and for each of `names` that the index omits."""
    logged = server_log.failures(log)
    omitted = [{"name": name} for name in names if all(row["name"] != name for row in index)]
    states = []
    for row in (*index, *omitted):
        name, version = row["name"], row.get("version", "")
        state, reason = row.get("state", ""), _tidy(row.get("reason", ""))
        # A failed load is tried again at every poll, and the index shows no reason meanwhile.
        if state in ("", LOADING) and (name, version) in logged:
            state, reason = UNAVAILABLE, _tidy(logged[name, version])
        if reason != "unloaded" and state != UNLOADING:
            states.append(ModelState(name, version, state or NOT_LOADED, reason))
    return states


def _tidy(reason: str) -> str:
    """Remove the Python stub's prefix and traceback, and show the repository's real path."""
    reason = _LINK.sub(lambda link: str(Path(link[0]).resolve()), reason)
    reason = re.split(r"\n+At:\n", reason)[0]
    return re.sub(r"^Internal: (\S*TritonModelException: )?", "", " ".join(reason.split()))


def advice(state: ModelState, artifact: Artifact | None) -> str:
    explained = tensorrt_engine.explain_load_failure(state.reason, artifact)
    return explained or f"Run: validate lint {artifact.folder.parent if artifact else ''}".strip()
