"""A model on an Open Inference Protocol server that has none of Triton's extensions."""

import logging
import time
from dataclasses import replace
from typing import Any

import numpy as np

from triton_parity.core.errors import (
    InputError,
    ModelError,
    RequestTooLargeError,
    UnavailableError,
    last_line,
    listing,
)
from triton_parity.core.repository import store
from triton_parity.core.repository.store import Artifact, Repository
from triton_parity.core.signature import Array, Arrays, Signature, TensorSpec
from triton_parity.core.triton import config as configs
from triton_parity.runtime.runner import Identity, Meaning, Provenance, count_samples
from triton_parity.serve.clients.endpoint import ModelMetadata, Transport
from triton_parity.serve.clients.request_errors import Cause, RejectedError, RequestError, retrying
from triton_parity.serve.clients.standard_signature import Contract, contract_of
from triton_parity.serve.clients.triton_model import ServedModel

log = logging.getLogger(__name__)

# How a server reports that a model refused a request or raised an error. A gateway that cannot
# reach the server answers with other statuses.
_MODEL_STATUSES = (400, 422, 500, "INVALID_ARGUMENT", "INTERNAL", "UNKNOWN")
_NO_SUCH_VERSION = "987654321"


class StandardModel(ServedModel):
    """A served model of which only the standard metadata are known.

    Nothing shows which file answers, so its identity has no artifact and no hash. `local` only
    lends the preprocessing and the class names to read data with.
    """

    def __init__(
        self,
        transport: Transport,
        name: str,
        requested: str,
        contract: Contract,
        local: Artifact | None,
    ) -> None:
        self._transport, self._requested, self._contract = transport, requested, contract
        self._answering = requested  # If none was requested, the first that a reply names.
        versions = contract.metadata.versions
        is_unlisted = bool(requested) and requested not in versions
        self._reply_must_name_version = is_unlisted and _ignores_versions(transport, name)
        self.config = configs.new(name=name)
        self.signature = contract.signature
        lent = Provenance.of(local) if local else Provenance()
        self.identity = Identity(
            name,
            requested or (versions[0] if len(versions) == 1 else None),
            location=transport.url,
            concurrency=2 if self.signature.max_batch_size > 1 else 4,
            confirm=self.confirm,
            stated_provenance=Provenance(
                preprocessing=lent.preprocessing,
                labels=lent.labels,
                task=lent.task,
                output_kinds=lent.output_kinds,
                processor=lent.processor,
            ),
            stated_meaning=Meaning(),
        )

    def run(self, inputs: Arrays) -> dict[str, Array]:
        count, limit = count_samples(inputs), self.signature.batch_limit
        if count > limit:
            raise InputError(f"The model takes {limit} samples at most, not {count}.")
        name, request = self.identity.name, self._contract.to_request(inputs)
        try:
            version, reply = retrying(
                lambda: self._transport.infer_standard(name, self._requested, request)
            )
        except RequestError as error:
            raise self._explain(error) from None
        self._require_same_version(version)
        return self._contract.from_reply(reply)

    def _require_same_version(self, version: str) -> None:
        if self._reply_must_name_version and version != self._requested:
            raise InputError(
                f"The server at {self._transport.url} ignores the version in a request, so it "
                f"cannot be asked for {self.identity}.",
                f"Name the model as {self.identity.name}, with no version.",
            )
        self._answering = self._answering or version
        if version and version != self._answering:
            raise self._replaced(f"version {version} answered")

    def _explain(self, error: RequestError) -> UnavailableError:
        if error.cause is Cause.OUT_OF_MEMORY:
            return super()._explain(error)
        if error.is_not_found or error.status in _MODEL_STATUSES:
            self.confirm()
        if error.status not in _MODEL_STATUSES:
            return UnavailableError(f"{self.identity}: {error.message}", error.hint)
        specs = (*self.signature.inputs, *self.signature.outputs)
        over_json = self._transport.url.startswith("http")
        if over_json and any(s.dtype in ("FP16", "BF16") for s in specs) and "16" in error.message:
            hint = "Many servers have no JSON form for 16-bit floats. Use the server's gRPC port."
            return UnavailableError(f"{self.identity}: {error.message}", hint)
        return ModelError(f"{self.identity} failed: {last_line(error.message)}")

    def confirm(self) -> None:
        """Raise unless the model is still ready, with the same metadata."""
        name, before = self.identity.name, self._contract.metadata
        try:
            now = retrying(lambda: self._transport.metadata(name, self._requested))
        except RejectedError as error:
            raise self._replaced(error.message) from None
        if self._requested:  # Other versions may come and go.
            now = replace(now, versions=before.versions)
        if now != before:
            raise self._replaced("its metadata changed")
        if not _is_ready(self._transport, name, self._requested):
            raise self._replaced("it is no longer ready")

    def statistics(self) -> dict[str, Any]:
        """Raise UnavailableError, because statistics are an extension of Triton's."""
        raise UnavailableError(f"The server at {self._transport.url} gives no statistics.")


def open_model(
    transport: Transport,
    name: str,
    version: str | None,
    repo: Repository,
    *,
    like: Signature | None,
    wait: float,
) -> StandardModel:
    """Wait for a model that the server has to be ready. One that it lacks is an error at once."""
    requested = version or ""
    title = f"{name}:{version}" if version else name
    _metadata(transport, name, requested)
    _wait_until_ready(transport, name, requested, wait)
    metadata = _metadata(transport, name, requested)  # A model may state more once it has loaded.
    has_local_version = requested in map(str, store.versions(repo.path / name))
    local = repo.find(title if has_local_version else name)
    contract = contract_of(metadata, local.signature if local else like)
    if contract is None:
        raise InputError(
            f"The server at {transport.url} does not state the inputs and outputs of '{name}', "
            f"and {repo.path} has no model of that name to take them from.",
            f"State them in the model's metadata, or run: convert trace SOURCE --name {name}",
        )
    log.info(
        "%s is served without Triton's extensions. Its file, config, labels and server times "
        "cannot be read, and no result is stored for it.",
        title,
    )
    if contract.signature.max_batch_size > 1 and not (local and contract.limit_is_known):
        contract = _with_tried_limit(transport, name, requested, contract)
    return StandardModel(transport, name, requested, contract, local)


def _metadata(transport: Transport, name: str, version: str) -> ModelMetadata:
    try:
        metadata = retrying(lambda: transport.metadata(name, version))
    except RejectedError as error:
        if not error.is_not_found and error.cause is not Cause.NOT_LOADED:
            raise
        if not version:
            message = f"There is no model '{name}' on the server at {transport.url}."
            raise InputError(message, "Check the name and --url.") from None
        served = _metadata(transport, name, "").versions
        raise _no_version(name, version, served) from None
    if version and metadata.versions and version not in metadata.versions:
        raise _no_version(name, version, metadata.versions)
    return metadata


def _no_version(name: str, version: str, served: tuple[str, ...]) -> InputError:
    actual = f"it serves {listing(served)}" if served else "it lists no versions"
    return InputError(
        f"The server has no version {version} of '{name}'; {actual}.",
        f"For the version that the server chooses, name the model as {name}.",
    )


def _ignores_versions(transport: Transport, name: str) -> bool:
    """Return whether the server answers for a version that it lacks, as KServe's gRPC does."""
    try:
        retrying(lambda: transport.metadata(name, _NO_SUCH_VERSION))
    except RejectedError:
        return False
    return True


def _is_ready(transport: Transport, name: str, version: str) -> bool:
    try:
        return retrying(lambda: transport.is_ready(name, version))
    except RejectedError as error:
        return error.is_not_found  # The model has metadata, so it is the route that is missing.


def _wait_until_ready(transport: Transport, name: str, version: str, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    announced = False
    while not _is_ready(transport, name, version):
        if time.monotonic() >= deadline:
            raise UnavailableError(
                f"After {seconds:g} s, '{name}' is still not ready at {transport.url}.",
                "See the server's log. --wait sets the time.",
            )
        if not announced:
            log.info("Waiting for %s to load %s.", transport.url, name)
            announced = True
        time.sleep(0.2)


def _with_tried_limit(
    transport: Transport, name: str, version: str, contract: Contract
) -> Contract:
    """Halve the assumed batch limit until the model takes a batch of zeros of that size."""

    def send(count: int) -> bool:
        zeros = {spec.name: _zeros(spec, count) for spec in contract.signature.inputs}
        try:
            transport.infer_standard(name, version, contract.to_request(zeros))
        except RequestTooLargeError:
            return False
        except RequestError as error:
            if error.status in _MODEL_STATUSES:
                return False
            raise
        return True

    def takes(count: int) -> bool:
        return retrying(lambda: send(count))

    limit = contract.signature.max_batch_size
    if takes(limit) or not takes(1):  # If it refuses the zeros themselves, they tell nothing.
        return contract
    limit //= 2
    while limit > 1 and not takes(limit):
        limit //= 2
    log.warning(
        "'%s' states no batch limit and refuses a batch of %d, so it is sent %d at most.",
        *(name, 2 * limit, limit),
    )
    return replace(contract, signature=replace(contract.signature, max_batch_size=limit))


def _zeros(spec: TensorSpec, count: int) -> Array:
    # A variable size is given as 1, because a size beyond an unknown bound can crash a server.
    sizes = [low for low, _ in spec.ranges] if spec.bounds else [abs(each) for each in spec.shape]
    return np.full((count, *sizes), b"" if spec.dtype == "BYTES" else 0, spec.numpy_type)
