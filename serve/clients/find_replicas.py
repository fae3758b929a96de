"""Connecting to replicas, and finding which version of a model each of them serves."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from triton_parity.core.errors import InputError, UnavailableError
from triton_parity.core.repository.store import Artifact, Repository
from triton_parity.core.signature import Signature
from triton_parity.core.triton import config as configs
from triton_parity.runtime.runner import Identity, Runner
from triton_parity.serve.clients import addresses, request_pool
from triton_parity.serve.clients.endpoint import Endpoint
from triton_parity.serve.clients.find_version import VersionSearch, matches_hash
from triton_parity.serve.clients.model_states import LOADING
from triton_parity.serve.clients.replica_set import ReplicaSet
from triton_parity.serve.clients.served_model import ServedModel, Server, open_server, split_served

# A replica has this long to begin loading a version that was published moments ago.
_POLL_SECONDS = 3
_RECENT_SECONDS = 20


@dataclass(frozen=True)
class Search:
    """What to look for on a server.

    Attributes:
        reference: `NAME` or `NAME:VERSION`.
        repo: The local repository.
        like: The signature to assume if neither the server nor the repository has one.
        wait: The seconds to wait for a model that is loading.
    """

    reference: str
    repo: Repository
    like: Signature | None
    wait: float

    def local(self) -> Artifact | None:
        _, version = split_served(self.reference)
        return self.repo.find(self.reference) if version is None or version.isdecimal() else None


def served_now(server: Server, search: Search, place: str) -> Runner:
    """Return the model as the server has it, whichever version the repository has."""
    name, _ = split_served(search.reference)
    if server.gives_config(name):
        no_repo = Repository(os.devnull)  # So there is no local version to wait for.
        version_search = VersionSearch(server.transport, lambda: "", search.reference, no_repo)
        served = version_search.wait(search.wait)
        local = search.repo.find(str(served))
        model = ServedModel(server.transport, name, str(served.version), served.config, local)
    else:
        model = server.model(search.reference, search.repo.path, search.like)
    model.identity = replace(model.identity, place=place)
    return model


@contextmanager
def connect_all(endpoints: Sequence[Endpoint]) -> Iterator[list[Server]]:
    """Connect to all replicas at once. The error names every one that is down."""
    with ExitStack() as stack:
        servers, failures = [], []
        with request_pool.request_pools(len(endpoints)) as (pool,):
            futures = [pool.submit(stack.enter_context, open_server(each)) for each in endpoints]
            for endpoint, future in zip(endpoints, futures, strict=True):
                try:
                    servers.append(future.result())
                except UnavailableError as error:
                    failures.append((addresses.describe(endpoint), error))
        if failures:
            lines = (f"Cannot use the replica {name}. {error.message}" for name, error in failures)
            raise UnavailableError("\n".join(lines), failures[0][1].hint)
        yield servers


def find(servers: Sequence[Server], search: Search, place: str | None) -> ReplicaSet:
    """Return the model on all replicas. Those that state another version or hash are left out.

    A model with a `place` is whatever is served there, so it need not be the repository's.
    """
    reference, local = search.reference, search.local()
    expected = None if place else local
    with request_pool.request_pools(len(servers)) as (pool,):
        futures = [pool.submit(_look_up, each, search, expected) for each in servers]
        found = [future.result() for future in futures]
    replicas = [each for each in found if not isinstance(each, InputError)]
    lacking = {
        server.transport.url: each
        for server, each in zip(servers, found, strict=True)
        if isinstance(each, InputError)
    }
    if not replicas:
        raise next(iter(lacking.values()))
    faults = dict.fromkeys(lacking, f"does not serve {reference}")

    if local and any(_is(local, each.identity) for each in replicas):
        stale = [each for each in replicas if _contradicts(local, each.identity)]
        faults |= {each.identity.location: _other_than(local, each.identity) for each in stale}
        replicas = [each for each in replicas if each not in stale]
        replicas.sort(key=lambda each: not _is(local, each.identity))
    elif expected and ":" not in reference and _all_lack(expected, replicas):
        # No replica is right. What they serve is still compared, for the rest of the report.
        faults |= {
            each.identity.location: _other_than(expected, each.identity) for each in replicas
        }

    # The data are read for one signature, so a replica with another cannot be sent any.
    contracts = [_contract(each) for each in replicas]
    usual = max(contracts, key=contracts.count)
    if local and _is(local, replicas[0].identity) and _contract(local) in contracts:
        usual = _contract(local)
    for replica, contract in zip(replicas, contracts, strict=True):
        if contract != usual:
            faults[replica.identity.location] = f"serves {reference} as {replica.signature}"
    return ReplicaSet([each for each in replicas if _contract(each) == usual], faults, place)


def _look_up(server: Server, search: Search, expected: Artifact | None) -> Runner | InputError:
    """Return the replica's model, or why it has none. Wait only if it is about to catch up."""
    started, url = time.monotonic(), server.transport.url
    while True:
        found: Runner | InputError
        try:
            found = served_now(server, search, url)
        except InputError as error:
            found = error
        except UnavailableError as error:
            message = f"Cannot use the replica {url}. {error.message}"
            raise UnavailableError(message, error.hint) from None
        if expected is None:
            return found
        if not isinstance(found, InputError) and not _contradicts(expected, found.identity):
            return found
        waited = time.monotonic() - started
        if waited >= search.wait or not _may_catch_up(server, expected, waited):
            return found
        request_pool.pause(0.2)


def _may_catch_up(server: Server, expected: Artifact, waited: float) -> bool:
    age = time.time() - expected.folder.stat().st_mtime
    if age < _RECENT_SECONDS and waited < _POLL_SECONDS:
        return True
    return any(each.name == expected.name and each.state == LOADING for each in server.states())


def _stated_hashes(served: Identity) -> list[str]:
    return configs.hashes(served.served_config) if served.served_config else []


def _is(local: Artifact, served: Identity) -> bool:
    return served.artifact is not None and served.artifact.version == local.version


def _contradicts(local: Artifact, served: Identity) -> bool:
    """Return whether a replica states another version or hash. It may state no hash at all."""
    if served.served_config is None:  # The versions of a server other than Triton are its own.
        return False
    if served.version != str(local.version):
        return True
    hashes = _stated_hashes(served)
    return bool(local.manifest and hashes and local.manifest.sha256 not in hashes)


def _all_lack(local: Artifact, replicas: Sequence[Runner]) -> bool:
    """Return whether hashes prove that no replica has the repository's version."""
    has_hash = local.manifest is not None and matches_hash(local, local.config)
    identities = [each.identity for each in replicas]
    return has_hash and all(_stated_hashes(each) for each in identities)


def _other_than(local: Artifact, served: Identity) -> str:
    if served.version != str(local.version):
        return f"serves {served.name}:{served.version}, and the repository has {local}"
    return f"serves a {local} with another hash than the repository's"


def _contract(model: Runner | Artifact) -> set[tuple[str, str, tuple[int, ...]]]:
    signature = model.signature
    return {(spec.name, spec.dtype, spec.shape) for spec in (*signature.inputs, *signature.outputs)}
