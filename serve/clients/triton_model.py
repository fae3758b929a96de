"""One version of a model on a Triton server, as a Runner."""

from typing import Any

from triton_parity.core.errors import ModelError, UnavailableError, last_line
from triton_parity.core.repository.store import Artifact
from triton_parity.core.signature import Array, Arrays
from triton_parity.core.triton import classification
from triton_parity.core.triton import config as configs
from triton_parity.core.triton.config import Config
from triton_parity.runtime.runner import Identity, exchange, to_request
from triton_parity.serve.clients.endpoint import Transport
from triton_parity.serve.clients.find_version import matches_hash
from triton_parity.serve.clients.request_errors import Cause, RejectedError, RequestError, retrying


class ServedModel:
    """One version of a model on a server, as a Runner. Use `connect` to get one.

    Attributes:
        config: The Triton config that the server reported. Empty if it has no configs.
        signature: The model's inputs, outputs and batch limit.
        identity: The model's name, version and server.

    Args:
        transport: The open connection.
        name: The model's name.
        version: The version that every reply must come from.
        local: The repository's copy of that version, if there is one.
    """

    def __init__(
        self, transport: Transport, name: str, version: str, config: Config, local: Artifact | None
    ) -> None:
        self._transport, self.config = transport, config
        if local and not matches_hash(local, config):
            local = None
        manifest = local.manifest if local else None
        digests = [manifest.sha256] if manifest else configs.hashes(config)
        self.signature = configs.signature_of(config, manifest.signature if manifest else None)
        self.identity = Identity(
            name,
            version,
            location=transport.url,
            device=_device(config),
            sha256=digests[0] if len(digests) == 1 else None,
            artifact=local,
            concurrency=2 if config.max_batch_size > 1 else 4,
            confirm=self.confirm,
            served_labels=self._labels,
            served_config=config,
        )

    def run(self, inputs: Arrays) -> dict[str, Array]:
        """Send one batch, and return the outputs by name.

        Args:
            inputs: Arrays by name. The first dimension counts the samples.

        Raises:
            ModelError: The model failed on the batch.
            UnavailableError: The server failed, or no longer serves this version.
        """
        return exchange(self.config, self.signature, inputs, self._send)

    def _send(self, request: Arrays) -> Arrays:
        name, version = self.identity.name, str(self.identity.version)
        try:
            actual, outputs = retrying(lambda: self._transport.infer(name, version, request))
        except RequestError as error:
            raise self._explain(error) from None
        if actual != version:
            raise self._replaced(f"version {actual} answered")
        return outputs

    def _labels(self, sample: Arrays) -> dict[str, tuple[str, ...]]:
        """Ask for the class names of each output that has a label file, in one request."""
        counts = {
            output.name: count
            for output in self.config.output
            if output.label_filename and (count := classification.count_to_request(output))
        }
        if not counts:
            return {}
        name, version = self.identity.name, str(self.identity.version)
        request = to_request(self.config, self.signature, sample)
        _, reply = self._transport.infer(name, version, request, counts)
        try:
            return {each: classification.names_by_index(reply[each]) for each in counts}
        except KeyError as error:
            raise UnavailableError(f"the reply lacks {error}") from None
        except ValueError as error:
            raise UnavailableError(str(error)) from None

    def _explain(self, error: RequestError) -> UnavailableError:
        if error.cause is Cause.OUT_OF_MEMORY:
            return UnavailableError(
                f"{self.identity} ran out of memory: {last_line(error.message)}",
                "Free some memory on the server, or lower the model's batch limit.",
            )
        if error.cause is Cause.MODEL_FAULT:
            return ModelError(f"{self.identity} failed: {last_line(error.message)}")
        if error.cause is Cause.NOT_LOADED:
            return self._replaced(last_line(error.message))
        return UnavailableError(f"{self.identity}: {error.message}", error.hint)

    def _replaced(self, evidence: str) -> UnavailableError:
        return UnavailableError(
            f"{self.identity} was unloaded or replaced during the run: {evidence}",
            "Run it again once the repository has stopped changing.",
        )

    def confirm(self) -> None:
        """Raise unless the server still has this version, under the same config."""
        name, version = self.identity.name, str(self.identity.version)
        try:
            config = retrying(lambda: self._transport.config(name, version))
        except RejectedError as error:
            raise self._replaced(error.message) from None
        if config != self.config:
            raise self._replaced("its config changed")

    def statistics(self) -> dict[str, Any]:
        """Return Triton's own counters for this version."""
        name, version = self.identity.name, str(self.identity.version)
        return retrying(lambda: self._transport.statistics(name, version))


def _device(config: Config) -> str:
    if not config.instance_group:
        return "unknown"
    return "cpu" if all(group.kind == group.KIND_CPU for group in config.instance_group) else "gpu"
