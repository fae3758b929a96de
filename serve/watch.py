"""`serve`: run either server, and follow its models' states."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from triton_parity.core import files
from triton_parity.core.errors import UnavailableError
from triton_parity.core.repository.store import Repository
from triton_parity.serve import compose
from triton_parity.serve.clients import model_states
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
        ports = {
            "HTTP_PORT": http_port,
            "GRPC_PORT": grpc_port or 0,
            "METRICS_PORT": metrics_port or 0,
        }
        project = compose.project(Repository(repo), POLL_SECONDS=poll_seconds, **ports)
        container = stack.enter_context(ComposeServer(stack.enter_context(project), gpu=gpu))
        if log_file:
            stack.callback(lambda: files.write_text(log_file, container.log()))
        yield container


def changes(
    server: EmbeddedServer | ComposeServer, repo: Path
) -> Iterator[list[model_states.ModelState]]:
    """The states at first, and from then on those that change. Raises if the server ends."""
    # For each version, what has been shown since its state last changed. The index and the log
    # can word one reason differently, so remembering only the last would repeat both for ever.
    shown: dict[tuple[str, str], set[model_states.ModelState]] = {}
    first = True
    with open_server(server.url) as client:
        while True:
            try:
                index = client.transport.index()
            except UnavailableError:
                time.sleep(1)
                server.check_running()
                continue
            names = Repository(repo).names()
            silent = {row["name"] for row in index if row.get("state")} != set(names) or any(
                row.get("state") == "LOADING" for row in index
            )
            found = model_states.of(index, server.log() if silent else "", names)
            keys = [(state.name, state.version) for state in found]
            shown = {key: shown.get(key, set()) for key in keys}
            news = []
            for key, state in zip(keys, found, strict=True):
                passing = state.state == "LOADING" or (state.state == "NOT LOADED" and not first)
                if not passing and state not in shown[key]:
                    shown[key] = {state, *(old for old in shown[key] if old.state == state.state)}
                    news.append(state)
            if news or first:
                yield news
            first = False
            time.sleep(1)
