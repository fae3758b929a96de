"""Each model's state on a server, with the reason for a failure and what to do about it."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from triton_parity.core.repository import Artifact
from triton_parity.runtime import engines

# Faults of a config appear in the log alone.
_LOGGED = (
    re.compile(r"Poll failed for model directory '([^']*)': (.*)"),
    re.compile(r"failed to load model '([^']*)': (.*)"),
)
_FAILED_VERSION = re.compile(r"failed to load '([^']*)' version (\d+): (.*)")


@dataclass(frozen=True)
class State:
    name: str
    version: str
    state: str
    reason: str

    @property
    def failed(self) -> bool:
        return self.state == "UNAVAILABLE" and self.reason not in ("", "unloaded")


def of(index: Iterable[Mapping[str, Any]], log: str = "", names: Iterable[str] = ()) -> list[State]:
    """`names` are the repository's folders: Triton's index leaves out those with no version."""
    logged = {match[1]: match[2].rstrip('"') for p in _LOGGED for match in p.finditer(log)}
    # A failed load is tried again at every poll, and the index shows no reason meanwhile.
    retried = {
        (match[1], match[2]): match[3].rstrip('"') for match in _FAILED_VERSION.finditer(log)
    }
    rows = list(index)
    rows += [{"name": name} for name in names if all(row["name"] != name for row in rows)]
    found = []
    for row in rows:
        state, reason = row.get("state", ""), _short(row.get("reason", ""))
        if state == "LOADING" and (earlier := retried.get((row["name"], row.get("version", "")))):
            state, reason = "UNAVAILABLE", _short(earlier.replace("\\n", "\n"))
        if not state and row["name"] in logged:
            state, reason = "UNAVAILABLE", logged[row["name"]].replace('\\"', '"')
        if reason != "unloaded" and state != "UNLOADING":
            found.append(State(row["name"], row.get("version", ""), state or "NOT LOADED", reason))
    return found


def _short(reason: str) -> str:
    """Without the Python stub's wrapping and traceback."""
    reason = re.split(r"\n+At:\n", reason)[0]
    return re.sub(r"^Internal: (\S*TritonModelException: )?", "", " ".join(reason.split()))


def advice(state: State, artifact: Artifact | None) -> str:
    explained = engines.explain_load_failure(state.reason, artifact)
    return explained or f"Run: validate lint {artifact.folder.parent if artifact else ''}".strip()
