"""Finding the requested version of a model on a server, and waiting for it to load."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

from triton_parity.core.errors import InputError, UnavailableError, suggest
from triton_parity.core.repository.store import Artifact, Repository, split_reference
from triton_parity.core.triton import config as configs
from triton_parity.serve.clients import model_states
from triton_parity.serve.clients.endpoint import Transport
from triton_parity.serve.clients.model_states import LOADING, READY, ModelState
from triton_parity.serve.clients.request_errors import RejectedError, retrying

log = logging.getLogger(__name__)

# How long a new version may take to replace a served model whose config has no hash to compare.
_REPLACEMENT_SECONDS = 20


@dataclass(frozen=True)
class ServedVersion:
    """A version that is ready on a server. `local` is the repository's version of that number."""

    name: str
    version: int
    config: configs.Config
    local: Artifact | None

    def __str__(self) -> str:
        return f"{self.name}:{self.version}"


def matches_hash(local: Artifact, config: configs.Config) -> bool:
    """Return whether a config lists the artifact's hash. One with no manifest is assumed to fit."""
    return local.manifest is None or local.manifest.sha256 in configs.hashes(config)


class VersionSearch:
    """A search for `NAME:VERSION`, or for the version of `NAME` that the repository serves."""

    def __init__(
        self, transport: Transport, read_log: Callable[[], str], reference: str, repo: Repository
    ) -> None:
        self._transport, self._read_log, self._repo = transport, read_log, repo
        self._name, self._requested = split_reference(reference)
        self._local = repo.find(reference)
        self._title = str(self._local or reference)

    def wait(self, seconds: float) -> ServedVersion:
        """Poll until the server has the version. Raise early if the server will never have it."""
        started = time.monotonic()
        announced = False
        while True:
            served = self._ready_version()
            timed_out = time.monotonic() - started >= seconds
            if served and self._accepts(served, timed_out):
                return served
            states = model_states.on_server(self._transport, self._read_log)
            self._require_no_failure(states)
            self._require_known(states, served)
            if timed_out:
                raise self._timeout_error(seconds, served)
            if not announced:
                log.info("Waiting for %s to load %s.", self._transport.url, self._title)
                announced = True
            time.sleep(0.2)

    def _ready_version(self) -> ServedVersion | None:
        """Return the requested version if it is ready. If none was requested, return the newest."""
        name = self._name
        try:
            ready = [int(each) for each in retrying(lambda: self._transport.versions(name))]
            version = max(ready, default=None) if self._requested is None else self._requested
            if version is None or version not in ready:
                return None
            config = retrying(lambda: self._transport.config(name, str(version)))
        except RejectedError:
            return None
        return ServedVersion(name, version, config, self._repo.find(f"{name}:{version}"))

    def _accepts(self, served: ServedVersion, timed_out: bool) -> bool:
        """Return False while the server is expected to replace `served` with the local version."""
        local = self._local
        if local is None or self._requested is not None:
            return True
        same_version = served.version == local.version
        served_has_hash = bool(configs.hashes(served.config))
        local_has_hash = local.manifest is not None and matches_hash(local, local.config)
        if local_has_hash and served_has_hash:
            same_file = served.local is not None and matches_hash(served.local, served.config)
            return same_version and same_file
        if not local_has_hash and (served_has_hash or same_version):
            return True
        # There are no hashes to compare, so wait only if the local version is very recent.
        age = time.time() - local.folder.stat().st_mtime
        if age < _REPLACEMENT_SECONDS and not timed_out:
            return False
        log.warning("The served %s is not the repository's %s.", served, local)
        return True

    def _require_no_failure(self, states: list[ModelState]) -> None:
        """Raise with the server's reason if it tried to load the version and failed."""
        version = self._requested
        if version is None and self._local:
            version = self._local.version
        failed = [state for state in states if state.failed]
        for state in failed:
            same_version = version is None or state.version in ("", str(version))
            if state.name == self._name and same_version:
                shown = [state]
                # Only a server started for this command has a log. All of its models matter.
                if self._read_log():
                    shown += [other for other in failed if other.name != self._name]
                lines = (f"The server could not load '{s.name}': {s.reason}" for s in shown)
                raise UnavailableError("\n".join(lines), model_states.advice(state, self._local))

    def _require_known(self, states: list[ModelState], served: ServedVersion | None) -> None:
        """Raise if the server lacks the model or version, and has no reason to load it."""
        own = [state for state in states if state.name == self._name]
        if any(state.state == LOADING for state in own):
            return
        ready = [state.version for state in own if state.state == READY]
        will_load = self._local is not None and _is_pinned(self._local)
        if self._requested is not None and ready and not will_load:
            raise InputError(
                f"The server has no version {self._requested} of '{self._name}'; it serves "
                f"{', '.join(ready)}.",
                "An earlier version runs with --local.",
            )
        if not own and self._local is None and served is None:
            raise InputError(
                f"There is no model '{self._name}' on the server at {self._transport.url}.",
                suggest(self._name, {state.name for state in states}) or "Check --url.",
            )

    def _timeout_error(self, seconds: float, served: ServedVersion | None) -> UnavailableError:
        actual = f"it serves {served}" if served else "it is not loaded"
        if served and str(served) == self._title:
            actual = f"it serves another model as {served}"
        hint = "See the server's log, and that it polls this repository. --wait sets the time."
        if served:
            hint += f" To judge what is served, name it {served}."
        return UnavailableError(
            f"After {seconds:g} s, {self._transport.url} still lacks {self._title}: {actual}.", hint
        )


def _is_pinned(artifact: Artifact) -> bool:
    """Return whether the model's current config tells the server to load this version."""
    current = artifact.repo.get(artifact.name)
    return artifact.version in (*current.config.version_policy.specific.versions, current.version)
