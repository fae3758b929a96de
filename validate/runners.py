"""From a model's name to a Runner: on a server, on one started for the purpose, or in process."""

import ast
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from triton_parity.core import files
from triton_parity.core.datasets import labels as label_files
from triton_parity.core.datasets.batches import DataSpec
from triton_parity.core.datasets.preprocessing import Preprocessing
from triton_parity.core.errors import InputError
from triton_parity.core.repository import store
from triton_parity.core.repository.results import VersionId
from triton_parity.core.repository.store import Artifact, Repository
from triton_parity.runtime.formats import detect
from triton_parity.runtime.formats.torchscript import weights_digest
from triton_parity.runtime.runner import Runner
from triton_parity.serve.clients.endpoint import Endpoint
from triton_parity.serve.clients.served_model import ServedModel, Server, open_server
from triton_parity.serve.embedded.server import EmbeddedServer
from triton_parity.validate import golden

Model = str | os.PathLike[str] | Runner


@dataclass(frozen=True)
class Location:
    """Where names are run: on the `server`, on an embedded one started for the call, or locally."""

    repo: files.StrPath = store.DEFAULT
    mode: Literal["server", "start-server", "local"] = "server"
    server: Endpoint | None = None


@dataclass(frozen=True)
class DataOptions:
    """How to read the data. `preprocessing` and `labels` take the place of the manifest's.

    With `preprocessed`, arrays are sent as they are, even if they look like pixels.
    """

    limit: int | None = None
    preprocessing: Preprocessing | None = None
    labels: files.StrPath | Sequence[str] | None = None
    preprocessed: bool = False


@contextmanager
def open_models(models: Sequence[Model], location: Location) -> Iterator[list[Runner]]:
    repo = Repository(location.repo)
    names = [
        model
        for model in models
        if isinstance(model, str) and not golden.names_golden_file(model, repo)
    ]
    plain = [store.split_reference(name)[0] for name in names]
    with ExitStack() as stack:
        opened: dict[object, Runner] = {
            model: stack.enter_context(golden.opened(Path(model)))
            for model in models
            if isinstance(model, str | os.PathLike) and model not in names
        }
        if names and location.mode == "local":
            artifacts = {name: repo.get(name) for name in names}
            from triton_parity.runtime.local import open_runner

            opened |= {name: open_runner(artifact) for name, artifact in artifacts.items()}
        elif names:
            server = stack.enter_context(_server(location, repo, names, plain))
            opened |= {name: server.model(name, repo.path) for name in names}
        yield [opened[m] if isinstance(m, str | os.PathLike) else m for m in models]


@contextmanager
def _server(
    location: Location, repo: Repository, names: list[str], plain: list[str]
) -> Iterator[Server]:
    endpoint = location.server or Endpoint()
    if location.mode == "server":
        with open_server(endpoint) as server:
            yield server
        return
    for name in names:
        repo.get(name)
    with EmbeddedServer(repo.path, models=list(dict.fromkeys(plain))) as embedded:
        own = Endpoint(embedded.url, timeout=endpoint.timeout, wait=0)
        with open_server(own, embedded.log) as server:
            yield server


@contextmanager
def open_eager(artifact: Artifact, *, trust_pickle: bool) -> Iterator[Runner]:
    """The model as its source builds it today, by the manifest's record of that source."""
    manifest = artifact.manifest
    if manifest is None or manifest.source.get("name", "<").startswith("<"):
        raise InputError(f"{artifact} has no record of a source that can be built again.")
    from triton_parity.runtime.local import ModuleRunner
    from triton_parity.runtime.sources import flatten_io, load

    record = manifest.source
    try:
        arguments = {key: ast.literal_eval(value) for key, value in record["arguments"].items()}
    except (ValueError, SyntaxError):
        raise InputError(
            f"{artifact} cannot be built again: its source's arguments, {record['arguments']}, "
            "are not all plain values.",
            "Compare without --eager, or trace a factory that takes no such arguments.",
        ) from None
    source = load.Source(
        record["name"],
        Path(record["weights"]) if record["weights"] else None,
        record["weights_key"],
        arguments,
        record["pretrained"],
        trust_pickle,
        tuple(record.get("ignore_weights", ())),
    )
    with load.opened(source) as loaded:
        call = flatten_io.recorded_call(loaded.model, manifest)
        runner = ModuleRunner(
            flatten_io.adapt(loaded.model, call), manifest.signature, record["name"]
        )
        runner.identity = replace(runner.identity, artifact=artifact)
        yield runner


def wanted_by(runners: Sequence[Runner], options: DataOptions) -> DataSpec:
    """What the data must become for the first runner. The others may know what it does not."""
    steps = None
    classes: tuple[str, ...] = ()
    for runner in reversed(runners):
        artifact = runner.identity.artifact
        own = runner.header if isinstance(runner, golden.Recording) else runner.identity.manifest
        steps = (own.preprocessing if own else None) or steps
        recorded = runner.header.classes if isinstance(runner, golden.Recording) else ()
        classes = recorded or (artifact.labels if artifact else ()) or classes
    if options.labels is not None:
        classes = label_files.resolve(options.labels)
        outputs = runners[0].signature.outputs
        sizes = {size for spec in outputs if spec.is_float for size in spec.shape}
        if sizes and not sizes & {len(classes), -1, 1}:
            raise InputError(
                f"There are {len(classes)} labels, and the model returns "
                f"{', '.join(map(str, outputs))}.",
                "Give one name for each class.",
            )
    steps = (options.preprocessing or Preprocessing()).over(steps)
    return DataSpec(runners[0].signature, steps, classes, options.limit, options.preprocessed)


def weights_of(runner: Runner) -> str | None:
    if isinstance(runner, golden.Recording):
        return runner.header.weights_sha256
    artifact = runner.identity.artifact
    if artifact is None or artifact.manifest:
        return artifact.manifest.weights_sha256 if artifact and artifact.manifest else None
    readable = artifact.path.is_file() and detect.kind_of(artifact.path) == "torchscript"
    return weights_digest(artifact.path) if readable else None


def subject_of(runner: Runner, location: Location) -> VersionId | None:
    """The exact file that answered, where that is known."""
    identity = runner.identity
    if identity.sha256 and identity.version:
        return VersionId(identity.name, int(identity.version), identity.sha256)
    own_server = location.mode == "start-server" and isinstance(runner, ServedModel)
    return VersionId.of(identity.artifact) if own_server and identity.artifact else None
