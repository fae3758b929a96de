"""Splitting a batch so that each request and each reply is within an endpoint's size limit."""

import math
from collections.abc import Callable

from triton_parity.core.datasets.batches import join_arrays
from triton_parity.core.errors import InputError, UnavailableError
from triton_parity.core.repository.store import Artifact
from triton_parity.core.signature import NUMPY_TYPES, Array, Arrays
from triton_parity.deploy.sagemaker import codec
from triton_parity.runtime.runner import count_samples, exchange, rows

# Sends a request's body and Content-Type, and returns those of the reply.
Send = Callable[[bytes, str], tuple[bytes, str | None]]
# An upper bound on the bytes that one output adds to a reply's JSON header.
_HEADER_BYTES = 512


class Splitter:
    """Sends batches for the model `like`, halving one until its parts fit the limits."""

    def __init__(
        self, like: Artifact, send: Send, request_limit: int, reply_limit: int | None = None
    ) -> None:
        self._config = like.config
        self._signature = like.signature
        self._send = send
        self._request_limit = request_limit
        self._reply_limit = reply_limit
        # The bytes of one sample's reply, by the shapes of that sample.
        self._measured: dict[object, int] = {}

    def run(self, inputs: Arrays) -> dict[str, Array]:
        return exchange(self._config, self._signature, inputs, self._request)

    def _request(self, arrays: Arrays) -> Arrays:
        count = count_samples(arrays) if self._config.max_batch_size else 1
        body, content_type = codec.encode(arrays)
        too_large = len(body) > self._request_limit
        if too_large and count == 1:
            raise InputError(
                f"One sample makes a request of {len(body):,} bytes; "
                f"the limit is {self._request_limit:,}."
            )
        if too_large or (count != 1 and not self._reply_fits(arrays, count)):
            halves = (slice(count // 2), slice(count // 2, None))
            return join_arrays([self._request(rows(arrays, half)) for half in halves])
        reply = self._send(body, content_type)
        try:
            return codec.decode(*reply)
        except InputError as error:
            raise UnavailableError(f"The endpoint's reply is unusable. {error.message}") from None

    def _reply_fits(self, arrays: Arrays, count: int) -> bool:
        if self._reply_limit is None:
            return True
        header = _HEADER_BYTES * len(self._signature.outputs)
        return header + count * self._sample_reply_bytes(arrays) <= self._reply_limit

    def _sample_reply_bytes(self, arrays: Arrays) -> int:
        """Return the size of one sample's outputs. If it can vary, send a sample to measure it."""
        outputs = self._signature.outputs
        fixed_width = NUMPY_TYPES.keys() - {"BYTES"}
        if all(spec.dtype in fixed_width and -1 not in spec.shape for spec in outputs):
            return sum(math.prod(spec.shape) * spec.numpy_type.itemsize for spec in outputs)
        shapes = tuple(array.shape[1:] for array in arrays.values())
        if shapes not in self._measured:
            reply, _ = self._send(*codec.encode(rows(arrays, slice(1))))
            self._measured[shapes] = len(reply)
        return self._measured[shapes]
