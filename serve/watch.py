"""The `serve` command: running either kind of server, and following its models' states."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from triton_parity.core import files
from triton_parity.core.errors import UnavailableError
from triton_parity.core.repository.store import Repository
from triton_parity.serve import compose
from triton_parity.serve.clients import model_states
from triton_parity.serve.clients.model_states import LOADING, NOT_LOADED, ModelState
from triton_parity.serve.clients.served_model import open_server
from triton_parity.serve.compose import ComposeServer, Engine
from triton_parity.serve.embedded.server import EmbeddedServer


@contextmanager
def running(
    repo: Path,
    engine: Engine,
    *,
    http_port: int,
    grpc_port: int | None,
    metrics_port: int | None,
    poll_seconds: int,
    gpu: bool,
    log_file: Path | None,
) -> Iterator[EmbeddedServer | ComposeServer]:
    """Run a server in poll mode for a `with` block. A port of None turns that service off."""
    with ExitStack() as stack:
        if engine == "embedded":
            server = EmbeddedServer(
                repo,
                http_port=http_port,
                grpc_port=grpc_port,
                metrics_port=metrics_port,
                poll_seconds=poll_seconds,
                gpu=gpu,
                log_file=log_file,
            )
            yield stack.enter_context(server)
            return
        project = compose.project(
            Repository(repo),
            POLL_SECONDS=poll_seconds,
            HTTP_PORT=http_port,
            GRPC_PORT=grpc_port or 0,
            METRICS_PORT=metrics_port or 0,
        )
        container = stack.enter_context(ComposeServer(stack.enter_context(project), gpu=gpu))
        if log_file:
            stack.callback(lambda: files.write_text(log_file, container.log()))
        yield container


def changes(server: EmbeddedServer | ComposeServer, repo: Path) -> Iterator[list[ModelState]]:
    """Yield all states once, and from then on the states that change. Raise if the server ends."""
    # For each version, what has been shown since its state last changed. The index and the log
    # can word one reason differently, so remembering only the last would repeat both for ever.
    shown: dict[tuple[str, str], set[ModelState]] = {}
    for count, states in enumerate(_poll(server, repo)):
        # After the first poll, a model with no state is one that Triton is about to load.
        transitional = (LOADING,) if count == 0 else (LOADING, NOT_LOADED)
        keys = [(state.name, state.version) for state in states]
        shown = {key: shown.get(key, set()) for key in keys}
        changed = []
        for key, state in zip(keys, states, strict=True):
            if state.state not in transitional and state not in shown[key]:
                shown[key] = {state, *(old for old in shown[key] if old.state == state.state)}
                changed.append(state)
        if changed or count == 0:
            yield changed


def _poll(server: EmbeddedServer | ComposeServer, repo: Path) -> Iterator[list[ModelState]]:
    """Yield the models' states every second. The log is read only if the index is incomplete."""
    with open_server(server.url) as client:
        while True:
            try:
                index = client.transport.index()
            except UnavailableError:
                time.sleep(1)
                server.check_running()
                continue
            names = Repository(repo).names()
            all_listed = {row["name"] for row in index if row.get("state")} == set(names)
            loading = any(row.get("state") == LOADING for row in index)
            log = server.log() if loading or not all_listed else ""
            yield model_states.from_index(index, log, names)
            time.sleep(1)
