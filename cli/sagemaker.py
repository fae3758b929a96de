"""`sagemaker://ENDPOINT[/MODEL]` wherever a command takes a model."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from typer import Option

from triton_parity.core import InputError
from triton_parity.core.repository.store import Repository
from triton_parity.deploy import AsyncEndpoint, RealtimeEndpoint
from triton_parity.deploy.python_backend import generate
from triton_parity.validate import Runner

SCHEME = "sagemaker://"


@dataclass(frozen=True)
class EndpointFlags:
    s3: Annotated[
        str | None,
        Option(
            "--s3",
            metavar="s3://BUCKET/PREFIX",
            help="A sagemaker:// endpoint is async; requests go here.",
        ),
    ] = None
    journal: Annotated[
        Path | None, Option(metavar="FILE", help="Lets an interrupted async run resume.")
    ] = None
    in_flight: Annotated[int, Option(metavar="N", help="Async requests at a time.")] = 8
    async_timeout: Annotated[
        float, Option(metavar="SECONDS", help="The longest to await one of them.")
    ] = 3600
    target_model: Annotated[
        str | None, Option(metavar="ARCHIVE", help="For a multi-model endpoint.")
    ] = None
    inference_component: Annotated[
        str | None, Option(metavar="NAME", help="For an endpoint with inference components.")
    ] = None

    @contextmanager
    def resolved(self, models: Sequence[str], repo: Path) -> Iterator[list[str | Runner]]:
        """MODEL is the local model that the endpoint serves. Without it, a candidate is taken to
        have the reference's tensors and no manifest."""
        if self.s3 and self.target_model:
            raise InputError("Async endpoints have no --target-model.")
        if self.s3 and self.inference_component:
            raise InputError("Async endpoints have no --inference-component.")
        store, found = Repository(repo), list[str | Runner](models)
        with ExitStack() as stack:
            for at, model in enumerate(models):
                if not model.startswith(SCHEME):
                    continue
                name, _, local = model.removeprefix(SCHEME).partition("/")
                first = (
                    models[0]
                    if at and "/" not in models[0] and models[0].partition(":")[0] in store.names()
                    else None
                )
                like = generate.resolve(store, local or first)
                runner: AsyncEndpoint | RealtimeEndpoint
                if self.s3:
                    runner = stack.enter_context(
                        AsyncEndpoint(
                            name,
                            like,
                            s3=self.s3,
                            in_flight=self.in_flight,
                            timeout=self.async_timeout,
                            journal=self.journal,
                        )
                    )
                else:
                    runner = RealtimeEndpoint(
                        name,
                        like,
                        target_model=self.target_model,
                        inference_component=self.inference_component,
                    )
                if at and not local:
                    runner.identity = replace(runner.identity, artifact=None)
                found[at] = runner
            yield found
