"""A served model as a Runner: finding the right version, and holding the server to it."""

import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any, TypeVar

from triton_parity.core import files
from triton_parity.core.errors import (
    InputError,
    ModelError,
    UnavailableError,
    is_out_of_memory,
    last_line,
    suggest,
)
from triton_parity.core.repository.store import DEFAULT, Artifact, Repository, split_reference
from triton_parity.core.signature import Array, Arrays
from triton_parity.core.triton import config as configs
from triton_parity.core.triton.config import Config
from triton_parity.runtime.runner import Identity, exchange
from triton_parity.serve.clients import model_states, request_pool
from triton_parity.serve.clients.endpoint import (
    Address,
    Endpoint,
    RejectedError,
    TransientError,
    Transport,
    WrongProtocolError,
)
from triton_parity.serve.clients.grpc import GrpcTransport
from triton_parity.serve.clients.http import HttpTransport
from triton_parity.serve.server_log import failures

log = logging.getLogger(__name__)
T = TypeVar("T")

RETRY_PAUSES = (0.2, 0.8, 2.0)
# How long a fresh publish may take to replace a served model that has no hash of ours.
_TAKEOVER_SECONDS = 20
# The backends' words for a fault of the model, as against one of the server.
_MODEL_FAULT = re.compile(
    r"PyTorch execute failure|configuration expects datatype|too few to share out|is a scalar"
    r"|has index \d|forward\(\) (must )?return|model expected the shape|batch-size must be"
)


def is_model_fault(message: str) -> bool:
    return _MODEL_FAULT.search(message) is not None and not is_out_of_memory(message)


def retrying(call: Callable[[], T]) -> T:
    for pause in (*RETRY_PAUSES, None):
        try:
            return call()
        except TransientError as error:
            if pause is None or is_model_fault(error.message):
                raise
            log.debug("Trying again: %s", error.message)
            request_pool.pause(pause)
    raise AssertionError("unreachable")


def open_transport(endpoint: Endpoint) -> Transport:
    """Without a scheme in the URL, whichever protocol the port speaks."""
    address = Address.of(endpoint)

    def attempt(transport: Transport) -> Transport:
        try:
            transport.ping()
        except BaseException:
            transport.close()
            raise
        return transport

    def either() -> Transport:
        if address.scheme.startswith("grpc"):
            return attempt(GrpcTransport(endpoint, address))
        try:
            return attempt(HttpTransport(endpoint, address))
        except TransientError as error:
            if not address.scheme and (
                isinstance(error, WrongProtocolError) or "broke" in error.message
            ):
                with suppress(UnavailableError):
                    return attempt(GrpcTransport(endpoint, address))
            raise

    return retrying(either)


class ServedModel:
    """One version of a model on a server. Every reply must come from that version."""

    def __init__(
        self, transport: Transport, name: str, version: str, config: Config, local: Artifact | None
    ) -> None:
        self._transport, self.config = transport, config
        manifest = local.manifest if local else None
        digests = configs.hashes(config)
        if manifest and manifest.sha256 not in digests:
            local = manifest = None
        self.signature = configs.signature_of(config, manifest.signature if manifest else None)
        kinds = {group.kind == group.KIND_CPU for group in config.instance_group}
        self.identity = Identity(
            name,
            version,
            location=transport.url,
            device="unknown" if not kinds else "cpu" if all(kinds) else "gpu",
            sha256=manifest.sha256 if manifest else digests[-1] if len(digests) == 1 else None,
            artifact=local,
            concurrency=2 if config.max_batch_size > 1 else 4,
            confirm=self.confirm,
        )

    def run(self, inputs: Arrays) -> dict[str, Array]:
        return exchange(self.config, self.signature, inputs, self._send)

    def _send(self, request: Arrays) -> Arrays:
        name, version = self.identity.name, str(self.identity.version)
        try:
            answered, outputs = retrying(lambda: self._transport.infer(name, version, request))
        except (RejectedError, TransientError) as error:
            if is_out_of_memory(error.message):
                raise UnavailableError(
                    f"{self.identity} ran out of memory: {last_line(error.message)}",
                    "Free some memory on the server, or lower the model's batch limit.",
                ) from None
            if is_model_fault(error.message):
                raise ModelError(f"{self.identity} failed: {last_line(error.message)}") from None
            if re.search("unknown model|not found|not at ready state|no available", error.message):
                raise self._replaced(last_line(error.message)) from None
            raise UnavailableError(f"{self.identity}: {error.message}", error.hint) from None
        if answered != version:
            raise self._replaced(f"version {answered} answered")
        return outputs

    def _replaced(self, evidence: str) -> UnavailableError:
        return UnavailableError(
            f"{self.identity} was unloaded or replaced during the run: {evidence}",
            "Run it again once the repository has settled.",
        )

    def confirm(self) -> None:
        """Raise unless the server still has this version, under the same config."""
        name, version = self.identity.name, str(self.identity.version)
        try:
            config = retrying(lambda: self._transport.config(name, version))
        except RejectedError as error:
            raise self._replaced(error.message) from None
        if config != self.config:
            raise self._replaced("its config changed")

    def statistics(self) -> dict[str, Any]:
        """Triton's own counters for this version."""
        name, version = self.identity.name, str(self.identity.version)
        return retrying(lambda: self._transport.statistics(name, version))


class Server:
    """A connection to a running Triton. It never loads or unloads a model."""

    def __init__(self, transport: Transport, wait: float, server_log: Callable[[], str]) -> None:
        self.transport, self._wait, self._log = transport, wait, server_log

    def states(self) -> list[model_states.ModelState]:
        try:
            index = retrying(self.transport.index)
        except UnavailableError:  # The index can be closed off while inference is open.
            return []
        text = self._log()
        return model_states.of(index, text, dict.fromkeys(name for name, _ in failures(text)))

    def model(self, reference: str, repo: files.StrPath = DEFAULT) -> ServedModel:
        """`NAME:VERSION`, or `NAME` once the server has caught up with the repository."""
        name, asked = split_reference(reference)
        repository = Repository(repo)
        local = repository.find(reference)
        started, said = time.monotonic(), False
        while True:
            served = self._newest(name, asked, repository)
            waited = time.monotonic() - started
            if served and (asked is not None or self._is_current(served, local, waited)):
                return served
            self._check_loadable(name, asked, local, served)
            if waited >= self._wait:
                raise self._late(reference, local, served)
            if not said:
                log.info("Waiting for %s to load %s.", self.transport.url, local or reference)
                said = True
            time.sleep(0.2)

    def _newest(self, name: str, asked: int | None, repository: Repository) -> ServedModel | None:
        try:
            ready = [int(v) for v in retrying(lambda: self.transport.versions(name))]
            version = max(ready, default=None) if asked is None else asked
            if version not in ready:
                return None
            config = retrying(lambda: self.transport.config(name, str(version)))
        except RejectedError:
            return None
        local = repository.find(f"{name}:{version}")
        return ServedModel(self.transport, name, str(version), config, local)

    def _is_current(self, served: ServedModel, local: Artifact | None, waited: float) -> bool:
        if local is None:
            return True
        ours = bool(configs.hashes(served.config))
        if local.manifest and local.manifest.sha256 in configs.hashes(local.config):
            if ours:
                return served.identity.artifact is not None and (
                    served.identity.version == str(local.version)
                )
        elif ours or served.identity.version == str(local.version):
            return True
        age = time.time() - local.folder.stat().st_mtime
        if age < _TAKEOVER_SECONDS and waited < self._wait:
            return False
        log.warning("The served %s is not the repository's %s.", served.identity, local)
        return True

    def _check_loadable(
        self, name: str, asked: int | None, local: Artifact | None, served: ServedModel | None
    ) -> None:
        known = self.states()
        version = asked if asked is not None else local.version if local else None
        mine = [state for state in known if state.name == name]
        for state in mine:
            if state.failed and (version is None or state.version in ("", str(version))):
                # Only a server started for this command has a log, and it loads no other models.
                others = [s for s in known if s.failed and s.name != name] if self._log() else []
                lines = (
                    f"The server could not load '{s.name}': {s.reason}" for s in (state, *others)
                )
                raise UnavailableError("\n".join(lines), model_states.advice(state, local))
        if any(state.state == "LOADING" for state in mine):
            return
        ready = [state for state in mine if state.state == "READY"]
        behind = local is not None and local.version in _pinned(local)
        if asked is not None and ready and not behind:
            raise InputError(
                f"The server has no version {asked} of '{name}'; it serves "
                f"{', '.join(state.version for state in ready)}.",
                "An earlier version runs with --local.",
            )
        if not mine and local is None and served is None:
            raise InputError(
                f"There is no model '{name}' on the server at {self.transport.url}.",
                suggest(name, {state.name for state in known}) or "Check --url.",
            )

    def _late(
        self, reference: str, local: Artifact | None, served: ServedModel | None
    ) -> UnavailableError:
        has = f"it serves another model as {served.identity}" if served else "it is not loaded"
        hint = "See the server's log, and that it polls this repository. --wait sets the time."
        if served:
            hint += f" To judge what is served, name it {served.identity}."
        return UnavailableError(
            f"After {self._wait:g} s, {self.transport.url} still lacks {local or reference}: "
            f"{has}.",
            hint,
        )


def _pinned(artifact: Artifact) -> list[int]:
    """The versions that the repository asks the server for today."""
    current = artifact.repo.get(artifact.name)
    return [*current.config.version_policy.specific.versions, current.version]


@contextmanager
def open_server(endpoint: Endpoint | str, server_log: Callable[[], str] = str) -> Iterator[Server]:
    endpoint = Endpoint(endpoint) if isinstance(endpoint, str) else endpoint
    with closing(open_transport(endpoint)) as transport:
        yield Server(transport, endpoint.wait, server_log)


@contextmanager
def connect(
    model: str, url: Endpoint | str | None = None, *, repo: files.StrPath = DEFAULT
) -> Iterator[ServedModel]:
    """A served model as a Runner. `repo` supplies its manifest, if the served config names it."""
    with open_server(url or Endpoint()) as server:
        yield server.model(model, repo)
