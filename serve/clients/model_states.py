"""Each model's state on a server, with the reason for a failure and what to do about it."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from triton_parity.core.repository.store import Artifact
from triton_parity.runtime.formats import tensorrt_engine
from triton_parity.serve import server_log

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
        return self.state == "UNAVAILABLE" and self.reason not in ("", "unloaded")


def of(
    index: Iterable[Mapping[str, Any]], log: str = "", names: Iterable[str] = ()
) -> list[ModelState]:
    """`names` are the repository's folders: Triton's index leaves out those with no version."""
    logged = server_log.failures(log)
    rows = list(index)
    rows += [{"name": name} for name in names if all(row["name"] != name for row in rows)]
    found = []
    for row in rows:
        name, version = row["name"], row.get("version", "")
        state, reason = row.get("state", ""), _short(row.get("reason", ""))
        # A failed load is tried again at every poll, and the index shows no reason meanwhile.
        if state in ("", "LOADING") and (name, version) in logged:
            state, reason = "UNAVAILABLE", _short(logged[name, version])
        if reason != "unloaded" and state != "UNLOADING":
            found.append(ModelState(name, version, state or "NOT LOADED", reason))
    return found


def _short(reason: str) -> str:
    """Without the Python stub's wrapping and traceback, and with the repository's own path."""
    reason = _LINK.sub(lambda link: str(Path(link[0]).resolve()), reason)
    reason = re.split(r"\n+At:\n", reason)[0]
    return re.sub(r"^Internal: (\S*TritonModelException: )?", "", " ".join(reason.split()))


def advice(state: ModelState, artifact: Artifact | None) -> str:
    explained = tensorrt_engine.explain_load_failure(state.reason, artifact)
    return explained or f"Run: validate lint {artifact.folder.parent if artifact else ''}".strip()
