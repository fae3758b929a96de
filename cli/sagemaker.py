"""Opening `sagemaker://ENDPOINT[/MODEL]` addresses, which commands take in place of a model."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from typer import Option

from triton_parity.core import InputError
from triton_parity.core.repository.store import Artifact, Repository
from triton_parity.deploy import AsyncEndpoint, RealtimeEndpoint
from triton_parity.deploy.python_backend import generate
from triton_parity.validate import Runner, golden, places

SCHEME = "sagemaker://"


@dataclass(frozen=True)
class EndpointFlags:
    s3: Annotated[
        str | None,
        Option(
            metavar="s3://BUCKET/PREFIX",
            help="Call SageMaker as an async endpoint, and upload the requests here.",
        ),
    ] = None
    journal: Annotated[
        Path | None, Option(metavar="FILE", help="Record async requests here, so a run can resume.")
    ] = None
    in_flight: Annotated[int, Option(metavar="N", help="Concurrent async requests.")] = 8
    async_timeout: Annotated[
        float, Option(metavar="SECONDS", help="Timeout for one async SageMaker request.")
    ] = 3600
    target_model: Annotated[
        str | None, Option(metavar="ARCHIVE", help="The model to call on a multi-model endpoint.")
    ] = None
    inference_component: Annotated[
        str | None, Option(metavar="NAME", help="The SageMaker inference component to call.")
    ] = None

    @contextmanager
    def resolved(self, models: Sequence[str], repo: Path) -> Iterator[list[str | Runner]]:
        """Yield `models`, with each sagemaker:// address replaced by a Runner for its endpoint.

        MODEL names the local copy of the endpoint's model. A candidate without MODEL gets the
        signature of the reference, `models[0]`, and no manifest.
        """
        if self.s3 and self.target_model:
            raise InputError("Async endpoints have no --target-model.")
        if self.s3 and self.inference_component:
            raise InputError("Async endpoints have no --inference-component.")
        store = Repository(repo)
        resolved: list[str | Runner] = list(models)
        with ExitStack() as stack:
            for index, model in enumerate(models):
                if not model.startswith(SCHEME):
                    continue
                name, _, local_name = model.removeprefix(SCHEME).partition("/")
                like_reference = index > 0 and not local_name
                if like_reference and _is_in_repository(models[0], store):
                    local_name = places.parse(models[0]).reference
                runner = self._open(name, generate.resolve(store, local_name or None), stack)
                if like_reference:
                    runner.identity = replace(runner.identity, artifact=None)
                resolved[index] = runner
            yield resolved

    def _open(
        self, name: str, like: Artifact, stack: ExitStack
    ) -> AsyncEndpoint | RealtimeEndpoint:
        if not self.s3:
            return RealtimeEndpoint(
                name,
                like,
                target_model=self.target_model,
                inference_component=self.inference_component,
            )
        endpoint = AsyncEndpoint(
            name,
            like,
            s3=self.s3,
            in_flight=self.in_flight,
            timeout=self.async_timeout,
            journal=self.journal,
        )
        return stack.enter_context(endpoint)


def _is_in_repository(model: str, store: Repository) -> bool:
    if model.startswith(SCHEME) or golden.names_golden_file(model, store):
        return False
    return places.parse(model).name in store.names()
