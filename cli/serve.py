"""`triton-parity serve`."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from triton_parity.cli import console, options
from triton_parity.core import InputError
from triton_parity.core.repository.store import Repository
from triton_parity.serve import compose, watch
from triton_parity.serve.clients import model_states
from triton_parity.validate import lint

_TITLE_WIDTH = 16


def serve(
    engine: Annotated[
        Literal["embedded", "compose"] | None,
        Option(
            help="How to run Triton: embedded (no Docker) or compose (NVIDIA's image). "
            "Default: compose if Docker has an NVIDIA runtime."
        ),
    ] = None,
    http_port: Annotated[
        int, Option(min=0, max=65535, help="Port on 127.0.0.1. 0 picks free ports (embedded only).")
    ] = 8000,
    grpc_port: Annotated[int | None, Option(help="gRPC port. Default: HTTP port + 1.")] = None,
    metrics_port: Annotated[int | None, Option(help="Default: HTTP port + 2.")] = None,
    no_grpc: Annotated[bool, Option("--no-grpc", help="Disable the gRPC endpoint.")] = False,
    no_metrics: Annotated[bool, Option("--no-metrics", help="Disable metrics.")] = False,
    poll_seconds: Annotated[int, Option(min=1, help="Seconds between repository scans.")] = 1,
    cpu: Annotated[bool, Option("--cpu", help="Run on the CPU even if there is a GPU.")] = False,
    log: Annotated[Path | None, Option(metavar="FILE", help="Write Triton's log here.")] = None,
    export_compose: Annotated[
        Path | None,
        Option(metavar="FOLDER", help="Only write docker-compose.yml into this folder."),
    ] = None,
    repo: options.Repo = options.DEFAULT_REPO,
) -> None:
    """Serve the model repository with Triton. Shows each model's state until Ctrl-C."""
    if export_compose:
        path = compose.export(export_compose)
        console.say(f"Wrote {path}. Start the server from that folder: docker compose up --wait")
        return
    engine = engine or compose.default_engine()
    if engine == "compose" and not http_port:
        raise InputError("The compose server needs a fixed --http-port.")
    if repo == options.DEFAULT_REPO:
        repo.mkdir(exist_ok=True)
    Repository(repo).require()
    console.say(f"Starting Triton ({engine}) on {repo}.", to=console.err)
    with (
        suppress(KeyboardInterrupt),
        watch.running(
            repo,
            engine,
            http_port=http_port,
            grpc_port=None if no_grpc else grpc_port or _port_after(http_port, 1),
            metrics_port=None if no_metrics else metrics_port or _port_after(http_port, 2),
            poll_seconds=poll_seconds,
            gpu=not cpu,
            log_file=log,
        ) as server,
    ):
        for count, changed in enumerate(watch.changes(server, repo)):
            for state in changed:
                _show_state(state, Repository(repo))
            if count == 0:
                urls = " and ".join(filter(None, (server.url, server.grpc_url)))
                console.say(f"Serving at {urls}. New versions load automatically. Ctrl-C stops.")


def _port_after(http_port: int, offset: int) -> int:
    """Return a default port. An HTTP port of 0 asks for free ports, so the others are 0 too."""
    return http_port + offset if http_port else 0


def _show_state(state: model_states.ModelState, repo: Repository) -> None:
    title = f"{state.name}:{state.version}".rstrip(":")
    artifact = None
    with suppress(InputError):
        artifact = repo.find(title)
    parts = [title.ljust(_TITLE_WIDTH), state.state]
    if state.reason:
        parts.append(state.reason)
    elif artifact and artifact.manifest:
        parts.append(artifact.manifest.description)
    console.say(*parts)
    if state.state != "READY":
        advice = _lint_advice(state, repo) or model_states.advice(state, artifact)
        console.say(" " * _TITLE_WIDTH, advice)


def _lint_advice(state: model_states.ModelState, repo: Repository) -> str | None:
    """Return the linter's first error and its fix, if a model failed before any version loaded."""
    if state.version:
        return None
    with suppress(InputError):
        for finding in lint(repo.path / state.name, run=False):
            if finding.severity == "error":
                return f"The linter says: {finding.message.rstrip('.')}. {finding.fix}"
    return None
