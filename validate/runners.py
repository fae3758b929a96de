"""From a model's name to a Runner: on a server, on one started for the call, or in process."""

import ast
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from triton_parity.core import files
from triton_parity.core.errors import InputError
from triton_parity.core.repository import store
from triton_parity.core.repository.results import VersionId
from triton_parity.core.repository.store import Artifact, Repository
from triton_parity.runtime import formats
from triton_parity.runtime.formats import detect
from triton_parity.runtime.runner import Identity, Runner
from triton_parity.serve.clients.endpoint import Endpoint
from triton_parity.serve.clients.served_model import Server, open_server
from triton_parity.serve.embedded.server import EmbeddedServer
from triton_parity.validate import golden, golden_reader
from triton_parity.validate.reports.report import ModelInfo
from triton_parity.validate.tolerance import cache

Model = str | os.PathLike[str] | Runner


@dataclass(frozen=True)
class Location:
    """Where models that are given by name are found and run.

    Attributes:
        repo: The model repository.
        mode: `server` uses a running server, `start-server` starts an embedded one for the call,
            and `local` runs the files in this process.
        server: The running server. By default TRITON_URL, or localhost.
    """

    repo: files.StrPath = store.DEFAULT
    mode: Literal["server", "start-server", "local"] = "server"
    server: Endpoint | None = None

    def __post_init__(self) -> None:
        if self.mode not in ("server", "start-server", "local"):
            raise InputError(f"The mode is server, start-server or local, not '{self.mode}'.")


@contextmanager
def open_models(
    models: Sequence[Model], location: Location, *, will_simulate: bool = False
) -> Iterator[list[Runner]]:
    """Yield a Runner for each model, in order. One that is already a Runner is passed through.

    `will_simulate` says that FP16 is to be simulated on the first model. Unless the cache may have
    the result, torch is then imported while a server starts.
    """
    repo = Repository(location.repo)
    given = [model for model in models if isinstance(model, str | os.PathLike)]
    golden_files = [model for model in given if golden.names_golden_file(model, repo)]
    names = [str(model) for model in given if model not in golden_files]
    for name in names:
        store.split_reference(name)  # Fails on a malformed name before anything is started.
    with ExitStack() as stack:
        opened: dict[object, Runner] = {}
        for path in golden_files:
            opened[path] = stack.enter_context(golden_reader.opened(Path(path)))
        if names and location.mode == "local":
            artifacts = dict(zip(names, map(repo.get, names), strict=True))
            from triton_parity.runtime.local import open_runner

            opened |= {name: open_runner(artifact) for name, artifact in artifacts.items()}
        elif names:
            simulated = names[0] if will_simulate and str(models[0]) == names[0] else None
            server = stack.enter_context(_connect(names, location, repo, simulated))
            opened |= {name: server.model(name, repo.path) for name in names}
        yield [opened[model] if isinstance(model, str | os.PathLike) else model for model in models]


@contextmanager
def _connect(
    names: Sequence[str], location: Location, repo: Repository, simulated: str | None
) -> Iterator[Server]:
    endpoint = location.server or Endpoint()
    if location.mode == "server":
        with open_server(endpoint) as server:
            yield server
        return
    to_load = list(dict.fromkeys(repo.get(name).name for name in names))
    needs_torch = simulated is not None and not cache.may_hold(repo.get(simulated))
    meanwhile = _import_torch if needs_torch else None
    with EmbeddedServer(repo.path, models=to_load, while_starting=meanwhile) as embedded:
        endpoint = Endpoint(embedded.url, timeout=endpoint.timeout, wait=0)
        with open_server(endpoint, embedded.log) as server:
            yield server


def _import_torch() -> None:
    import torch  # noqa: F401


@contextmanager
def open_eager(artifact: Artifact, *, trust_pickle: bool) -> Iterator[Runner]:
    """Build the model from the source that its manifest names, as that source is today."""
    manifest = artifact.manifest
    # A module that was passed in as an object is recorded as `<ClassName>`.
    if manifest is None or manifest.source.get("name", "<").startswith("<"):
        raise InputError(f"{artifact} has no record of a source that can be built again.")
    from triton_parity.runtime.local import ModuleRunner
    from triton_parity.runtime.sources import flatten_io, load

    stored = manifest.source
    try:
        arguments = {key: ast.literal_eval(value) for key, value in stored["arguments"].items()}
    except (ValueError, SyntaxError):
        raise InputError(
            f"{artifact} cannot be built again: its source's arguments, {stored['arguments']}, "
            "are not all plain values.",
            "Compare without --eager, or trace a factory that takes no such arguments.",
        ) from None
    source = load.Source(
        stored["name"],
        weights=Path(stored["weights"]) if stored["weights"] else None,
        weights_key=stored["weights_key"],
        arguments=arguments,
        pretrained=stored["pretrained"],
        trusted=trust_pickle,
        ignore_weights=tuple(stored.get("ignore_weights", ())),
    )
    with load.open_model(source) as loaded:
        module = flatten_io.adapt(loaded.model, flatten_io.recorded_call(loaded.model, manifest))
        runner = ModuleRunner(module, manifest.signature, stored["name"])
        runner.identity = replace(runner.identity, artifact=artifact)
        yield runner


def describe(identity: Identity, top1: float | None = None) -> ModelInfo:
    provenance = identity.provenance
    return ModelInfo(
        name=identity.name,
        version=identity.version,
        description="eager model" if identity.is_eager else provenance.description,
        sha256=identity.sha256,
        location=identity.location,
        device=provenance.gpu or identity.device,
        libraries=provenance.libraries,
        top1=top1,
    )


def weights_digest(identity: Identity) -> str | None:
    """Return the hash of the model's weights: as stated, or else computed from its file."""
    artifact = identity.artifact
    if artifact is None or artifact.manifest or not artifact.path.is_file():
        return identity.provenance.weights_sha256
    file_format = formats.named(detect.kind_of(artifact.path))
    if file_format and file_format.weights_digest:
        return file_format.weights_digest(artifact.path)
    return None


def version_id(identity: Identity, location: Location) -> VersionId | None:
    """Identify the exact file that answered, if that is known."""
    if identity.sha256 and identity.version:
        return VersionId(identity.name, int(identity.version), identity.sha256)
    # A server that was started for this call has loaded the repository's own file.
    if location.mode == "start-server" and identity.is_served and identity.artifact:
        return VersionId.of(identity.artifact)
    return None
