"""One model on several servers, as a single Runner that shares its requests out."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from triton_parity.core.errors import listing
from triton_parity.core.signature import Array, Arrays
from triton_parity.runtime.runner import Runner
from triton_parity.serve.clients.request_pool import request_pools


class ReplicaSet:
    """Sends each request to the least busy replica. Its identity is that of the first.

    Attributes:
        not_compared: Why the replicas' answers could not be compared, if they could not.

    Args:
        replicas: The model on each server that is in use.
        faults: What is wrong with each replica that was left out, by its URL.
        place: The place that the user gave the model, if any.
        doubt: Set if the replicas differ, and nothing tells which of them are right.
    """

    def __init__(
        self,
        replicas: Sequence[Runner],
        faults: Mapping[str, str],
        place: str | None,
        doubt: str = "",
    ) -> None:
        self.replicas, self.faults, self.doubt = tuple(replicas), dict(faults), doubt
        self.not_compared = ""
        self._lock = threading.Lock()
        self._in_flight = [0] * len(replicas)
        self._sent = [0] * len(replicas)
        self._pinned = threading.local()

        identities = [each.identity for each in replicas]
        smallest_limit = min(each.signature.max_batch_size for each in replicas)
        self.signature = replace(replicas[0].signature, max_batch_size=smallest_limit)
        first = identities[0]
        if doubt:  # The result must not be held for or against any file.
            first = replace(first, sha256=None, artifact=None, stated_provenance=first.provenance)
        self.identity = replace(
            first,
            location=listing(each.location for each in identities),
            place=place,
            # A GPU rounds more coarsely, and any replica may answer any sample.
            device="gpu" if any(each.device == "gpu" for each in identities) else first.device,
            concurrency=sum(each.concurrency for each in identities),
            confirm=self._confirm,
            replica_count=len(replicas),
            pin_replica=self._pin,
        )

    def run(self, inputs: Arrays) -> dict[str, Array]:
        with self._lock:
            index = getattr(self._pinned, "index", None)
            if index is None:
                loads = list(zip(self._in_flight, self._sent, strict=True))
                index = loads.index(min(loads))
            self._in_flight[index] += 1
            self._sent[index] += 1
        try:
            return self.replicas[index].run(inputs)
        finally:
            with self._lock:
                self._in_flight[index] -= 1

    @contextmanager
    def _pin(self, number: int) -> Iterator[None]:
        self._pinned.index = number % len(self.replicas)
        try:
            yield
        finally:
            self._pinned.index = None

    def _confirm(self) -> None:
        confirms = [each.identity.confirm for each in self.replicas]
        with request_pools(len(confirms)) as (pool,):
            for future in [pool.submit(confirm) for confirm in confirms if confirm]:
                future.result()
