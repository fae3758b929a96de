"""Running the tool and Docker Compose against an engine, as a user does."""

import signal
import uuid
from contextlib import contextmanager
from types import SimpleNamespace

from helpers import TOOL, wait_until

from triton_parity.serve.embedded.server import claim_port

# Long enough to pull one of NVIDIA's images.
TIMEOUT_SECONDS = 1800


@contextmanager
def serving(engine, repo, *options, **variables):
    """`triton-parity serve --engine compose`, which must end with 0 at SIGTERM."""
    output, (http, grpc) = repo.with_name(f"{repo.name}.out"), (claim_port(0), claim_port(0))
    words = ["--repo", repo, "--http-port", http, "--grpc-port", grpc, "--no-metrics", *options]
    with output.open("w") as file:
        process = engine.start(
            TOOL, "serve", "--engine=compose", *words, variables=variables, stdout=file, stderr=file
        )

    def shows(text):
        assert process.poll() is None, output.read_text()
        return text in output.read_text()

    try:
        wait_until(lambda: shows("Serving at"), TIMEOUT_SECONDS)
        yield SimpleNamespace(
            url=f"127.0.0.1:{http}",
            grpc_url=f"grpc://127.0.0.1:{grpc}",
            output=output,
            shows=shows,
        )
    finally:
        process.send_signal(signal.SIGTERM)
        status = process.wait(120)
    assert status == 0, output.read_text()


@contextmanager
def by_hand(engine, folder, **variables):
    """Yields a function that runs `docker compose` on the file in `folder`, in a new project."""
    variables["COMPOSE_PROJECT_NAME"] = f"triton-parity-test-{uuid.uuid4().hex[:8]}"
    variables = {name: str(value) for name, value in variables.items()}

    def compose(*words, check=True, **more):
        return engine.run(
            "docker", "compose", *words, variables=variables | more, cwd=folder, check=check
        )

    compose.variables = variables
    try:
        yield compose
    finally:
        compose("--profile", "*", "down", "--remove-orphans")
