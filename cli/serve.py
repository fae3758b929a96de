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


def serve(
    engine: Annotated[
        Literal["embedded", "compose"] | None,
        Option(help="Default: compose if Docker has an NVIDIA runtime."),
    ] = None,
    http_port: Annotated[
        int, Option(min=0, max=65535, help="On loopback. With 0, embedded takes free ports.")
    ] = 8000,
    grpc_port: Annotated[int | None, Option(help="Default: the next after the HTTP port.")] = None,
    metrics_port: Annotated[int | None, Option(help="Default: the next after that.")] = None,
    no_grpc: Annotated[bool, Option("--no-grpc", help="Serve no gRPC.")] = False,
    no_metrics: Annotated[bool, Option("--no-metrics", help="Serve no metrics.")] = False,
    poll_seconds: Annotated[int, Option(min=1, help="How often the repository is read.")] = 1,
    cpu: Annotated[bool, Option("--cpu", help="Use no GPU.")] = False,
    log: Annotated[Path | None, Option(metavar="FILE", help="Keep Triton's log here.")] = None,
    export_compose: Annotated[
        Path | None,
        Option(metavar="FOLDER", help="Only write docker-compose.yml into this folder."),
    ] = None,
    repo: options.Repo = options.DEFAULT_REPO,
) -> None:
    """Run NVIDIA's tritonserver in poll mode, and show each model's state until Ctrl-C."""
    if export_compose:
        console.say(
            f"Wrote {compose.export(export_compose)}. Start it there with: docker compose up --wait"
        )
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
            grpc_port=None if no_grpc else grpc_port or (http_port and http_port + 1),
            metrics_port=None if no_metrics else metrics_port or (http_port and http_port + 2),
            poll_seconds=poll_seconds,
            gpu=not cpu,
            log_file=log,
        ) as server,
    ):
        for count, changed in enumerate(watch.changes(server, repo)):
            for state in changed:
                _show(state, Repository(repo))
            if not count:
                urls = " and ".join(filter(None, (server.url, server.grpc_url)))
                console.say(
                    f"Serving at {urls}. New versions load as they are published. Ctrl-C stops."
                )


def _show(state: model_states.ModelState, repo: Repository) -> None:
    title, artifact = f"{state.name}:{state.version}".rstrip(":"), None
    with suppress(InputError):
        artifact = repo.find(title)
    about = state.reason or (
        artifact.manifest.description if artifact and artifact.manifest else ""
    )
    advice = model_states.advice(state, artifact)
    console.say(f"{title:<16}", state.state, *filter(None, [about]))
    if state.state != "READY":
        console.say(f"{'':<16}", _lint_advice(state, repo) or advice)


def _lint_advice(state: model_states.ModelState, repo: Repository) -> str | None:
    """For a fault in a config or a layout, the linter can add the fix to Triton's reason."""
    if state.version:
        return None
    with suppress(InputError):
        for finding in lint(repo.path / state.name, run=False):
            if finding.severity == "error":
                return f"The linter says: {finding.message.rstrip('.')}. {finding.fix}"
    return None
