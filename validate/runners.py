"""From a model's name to a Runner: on a server, on one started for the call, or in process."""

import ast
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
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
from triton_parity.serve.clients import addresses, find_replicas
from triton_parity.serve.clients.endpoint import Address, Endpoint
from triton_parity.serve.clients.served_model import Server, open_server
from triton_parity.serve.embedded.server import EmbeddedServer
from triton_parity.validate import golden, golden_reader, places
from triton_parity.validate.reports.report import ModelInfo
from triton_parity.validate.tolerance import cache

log = logging.getLogger(__name__)

Model = str | os.PathLike[str] | Runner


@dataclass(frozen=True)
class Location:
    """Where models that are given by name are found and run.

    A model with a place of its own, as in `pt@local` or `pt@URL`, runs there in any mode.

    Attributes:
        repo: The model repository.
        mode: `server` uses a running server, `start-server` starts an embedded one for the call,
            and `local` runs the files in this process.
        server: The running server. By default TRITON_URL, or localhost. Its headers, timeouts and
            certificates also apply to `replicas` that are given as URLs.
        replicas: For `compare`, servers that should all serve the same models. If `server` has a
            URL, it is one more of them.
        all_addresses: For `compare`, take each address of a server's host name as a replica.
    """

    repo: files.StrPath = store.DEFAULT
    mode: Literal["server", "start-server", "local"] = "server"
    server: Endpoint | None = None
    replicas: Sequence[Endpoint | str] = field(default=(), repr=False)
    all_addresses: bool = False

    def __post_init__(self) -> None:
        if self.mode not in ("server", "start-server", "local"):
            raise InputError(f"The mode is server, start-server or local, not '{self.mode}'.")
        if isinstance(self.replicas, str) or not isinstance(self.replicas, Sequence):
            raise InputError("`replicas` takes a list of URLs or Endpoints.")
        for each in self.replicas:
            url = each.url if isinstance(each, Endpoint) else each
            if not isinstance(url, str) or not url.strip():
                raise InputError("Each of `replicas` needs a URL.")
        if self.replicas and self.mode != "server":
            raise InputError(f"Replicas are running servers, so the mode cannot be {self.mode}.")


def require_one_server(location: Location) -> None:
    """Raise InputError if the location has replicas, for a command that cannot compare them."""
    if len(_endpoints(location)) > 1 or location.all_addresses:
        raise InputError("Only `compare` takes several servers.", "Give one, with --url.")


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
    # A malformed name or URL, or a missing local model, fails before anything is started.
    named = {str(model): places.parse(str(model)) for model in given if model not in golden_files}
    in_process = {
        text: repo.get(model.reference)
        for text, model in named.items()
        if model.place == places.LOCAL or (model.place is None and location.mode == "local")
    }
    served = {text: model for text, model in named.items() if text not in in_process}
    unplaced = [text for text, model in served.items() if model.url is None]
    uses_url = bool(unplaced) and location.mode == "server"
    endpoints = {
        url: [_placed_endpoint(url, location, shares_headers=not uses_url)]
        if url
        else _endpoints(location)
        for url in dict.fromkeys(model.url for model in served.values())
    }

    with ExitStack() as stack:
        opened: dict[object, Runner] = {}
        for path in golden_files:
            opened[path] = stack.enter_context(golden_reader.opened(Path(path)))
        servers: dict[str | None, list[Server]] = {}  # By a model's own URL, or None.
        for url, given_endpoints in endpoints.items():
            if url or uses_url:
                servers[url] = stack.enter_context(_connect(given_endpoints, location))
            else:
                simulated = unplaced[0] if will_simulate and models[0] == unplaced[0] else None
                started = _start_server(unplaced, location, repo, simulated)
                servers[url] = [stack.enter_context(started)]
        for text, artifact in in_process.items():
            opened[text] = _open_file(artifact, named[text].place)
        for text, model in served.items():
            known = [opened.get(m) if isinstance(m, str | os.PathLike) else m for m in models]
            like = next((each.signature for each in known if each is not None), None)
            wait = max(each.wait for each in endpoints[model.url])
            search = find_replicas.Search(model.reference, repo, like, wait)
            opened[text] = _open_served(servers[model.url], search, model.shown_place)
        yield [opened[model] if isinstance(model, str | os.PathLike) else model for model in models]


def _endpoints(location: Location) -> list[Endpoint]:
    """Return the servers of the models that have no place of their own."""
    server = location.server or Endpoint()
    replicas = [
        replace(server, url=each, ip_address=None) if isinstance(each, str) else each
        for each in location.replicas
    ]
    return [server, *replicas] if server.url or not replicas else replicas


def _placed_endpoint(url: str, location: Location, *, shares_headers: bool) -> Endpoint:
    """Headers hold secrets, so they go to another server only if no model runs at --url."""
    endpoint = replace(location.server or Endpoint(), url=url, ip_address=None)
    Address.of(endpoint)
    if shares_headers or not endpoint.headers:
        return endpoint
    if any(addresses.same_server(endpoint, each) for each in _endpoints(location)):
        return endpoint
    log.warning(
        "--header is for the server at --url, and is not sent to %s. To send it to both, give "
        "every served model its @URL.",
        addresses.describe(endpoint),
    )
    return replace(endpoint, headers={})


@contextmanager
def _connect(endpoints: Sequence[Endpoint], location: Location) -> Iterator[list[Server]]:
    replicas = addresses.replicas_of(endpoints, all_addresses=location.all_addresses)
    if len(replicas) > 1:
        with find_replicas.connect_all(replicas) as servers:
            yield servers
    else:
        with open_server(replicas[0]) as server:
            yield [server]


def _open_served(
    servers: Sequence[Server], search: find_replicas.Search, place: str | None
) -> Runner:
    if len(servers) > 1:
        return find_replicas.find(servers, search, place)
    if place:
        return find_replicas.served_now(servers[0], search, place)
    return servers[0].model(search.reference, search.repo.path, search.like)


def _open_file(artifact: Artifact, place: str | None) -> Runner:
    from triton_parity.runtime.local import open_runner

    runner = open_runner(artifact)
    runner.identity = replace(runner.identity, place=place)
    return runner


@contextmanager
def _start_server(
    names: Sequence[str], location: Location, repo: Repository, simulated: str | None
) -> Iterator[Server]:
    timeout = (location.server or Endpoint()).timeout
    to_load = list(dict.fromkeys(repo.get(name).name for name in names))
    needs_torch = simulated is not None and not cache.may_hold(repo.get(simulated))
    meanwhile = _import_torch if needs_torch else None
    with (
        EmbeddedServer(repo.path, models=to_load, while_starting=meanwhile) as embedded,
        open_server(Endpoint(embedded.url, timeout=timeout, wait=0), embedded.log) as server,
    ):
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
        submodule=stored.get("submodule"),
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
    if identity.sha256 and identity.version and identity.version.isdecimal():
        return VersionId(identity.name, int(identity.version), identity.sha256)
    # A server that was started for this call has loaded the repository's own file.
    was_started = location.mode == "start-server" and identity.is_served and not identity.place
    if was_started and identity.artifact:
        return VersionId.of(identity.artifact)
    return None
