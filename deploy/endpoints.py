"""SageMaker's real-time and async endpoints as Runners.

An endpoint shows no config, so each is given `like`: the local model whose config it serves.
"""

import hashlib
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from triton_parity.core import files
from triton_parity.core.errors import (
    InputError,
    ModelError,
    UnavailableError,
    first_line,
    missing_extra,
)
from triton_parity.core.repository import Artifact
from triton_parity.core.samples import join_arrays
from triton_parity.core.signature import Array, Arrays
from triton_parity.deploy import codec
from triton_parity.deploy.journal import Journal, Locations
from triton_parity.runtime.runner import Identity, count_samples, exchange, rows
from triton_parity.serve.client import is_model_fault

# botocore's own bound. AWS's documents give 6 MB or 25 MB.
REALTIME_BYTES = 6_291_456
# SageMaker takes 1 GB, and Triton from 25.06 on takes 64 MiB.
ASYNC_BYTES = 64 << 20
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 15.0


@contextmanager
def _aws(action: str) -> Iterator[None]:
    try:
        from botocore.exceptions import BotoCoreError, ClientError
    except ImportError:
        raise missing_extra("boto3", "sagemaker") from None
    try:
        yield
    except (BotoCoreError, ClientError) as error:
        raise _failure(action, str(error)) from None


def _failure(action: str, cause: str) -> UnavailableError:
    kind = ModelError if is_model_fault(cause) else UnavailableError
    return kind(
        f"{action} failed: {first_line(cause)}",
        "Check the name, region and credentials, and the endpoint's log.",
    )


def client(service: str, session: Any = None) -> Any:
    with _aws(f"Connecting to {service}"):
        import boto3
        from botocore.config import Config

        settings = Config(
            max_pool_connections=64,
            connect_timeout=10,
            read_timeout=70,
            retries={"mode": "standard"},
        )
        return (session or boto3.Session()).client(service, config=settings)


def split_uri(uri: str) -> tuple[str, str]:
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    if not uri.startswith("s3://") or not bucket:
        raise InputError(f"'{uri}' is no S3 location.", "Write s3://bucket/prefix.")
    return bucket, key


def fetch(s3: Any, uri: str) -> tuple[bytes, str | None] | None:
    """An object and its Content-Type, or None while it is not there."""
    bucket, key = split_uri(uri)
    with _aws(f"Reading {uri}"):
        try:
            found = s3.get_object(Bucket=bucket, Key=key)
        except s3.exceptions.NoSuchKey:
            return None
        return found["Body"].read(), found.get("ContentType")


def _ask(
    like: Artifact,
    inputs: Arrays,
    limit: int,
    send: Callable[[bytes, str], tuple[bytes, str | None]],
) -> dict[str, Array]:
    """Halve a batch until each part is within the payload limit."""

    def request(arrays: Arrays) -> Arrays:
        body, content_type = codec.encode(arrays)
        if len(body) <= limit:
            reply = send(body, content_type)
            try:
                return codec.decode(*reply)
            except InputError as error:
                raise UnavailableError(
                    f"The endpoint's reply is unusable. {error.message}"
                ) from None
        count = count_samples(arrays) if like.config.max_batch_size else 1
        if count == 1:
            raise InputError(
                f"One sample makes a request of {len(body):,} bytes; the limit is {limit:,}."
            )
        halves = (slice(count // 2), slice(count // 2, None))
        return join_arrays([request(rows(arrays, half)) for half in halves])

    return exchange(like.config, like.signature, inputs, request)


class RealtimeEndpoint:
    """`target_model` names the archive on a multi-model endpoint. `session` is boto3's."""

    def __init__(
        self,
        name: str,
        like: Artifact,
        *,
        target_model: str | None = None,
        payload_limit: int = REALTIME_BYTES,
        session: Any = None,
    ) -> None:
        self._like, self._limit = like, payload_limit
        self._runtime = client("sagemaker-runtime", session)
        self._target = {"EndpointName": name} | (
            {"TargetModel": target_model} if target_model else {}
        )
        self.signature = like.signature
        self.identity = Identity(
            name, location="SageMaker, real-time", artifact=like, concurrency=4
        )

    def run(self, inputs: Arrays) -> dict[str, Array]:
        return _ask(self._like, inputs, self._limit, self._send)

    def _send(self, body: bytes, content_type: str) -> tuple[bytes, str | None]:
        with _aws(f"Invoking {self.identity}"):
            reply = self._runtime.invoke_endpoint(
                **self._target, Body=body, ContentType=content_type
            )
            return reply["Body"].read(), reply.get("ContentType")


class AsyncEndpoint:
    """Requests are put under `s3`, at most `in_flight` at a time, and awaited for `timeout`
    seconds.

    With a `journal`, a run that repeats an interrupted one picks up the answers to what that one
    had sent. The journal is deleted when a `with` block ends without an exception.
    """

    def __init__(
        self,
        name: str,
        like: Artifact,
        *,
        s3: str,
        in_flight: int = 8,
        timeout: float = 3600,
        journal: files.StrPath | None = None,
        payload_limit: int = ASYNC_BYTES,
        session: Any = None,
    ) -> None:
        if not 1 <= in_flight <= 64:
            raise InputError(f"--in-flight lies in 1..64, not {in_flight}.")
        self._bucket, prefix = split_uri(s3)
        self._prefix = f"{prefix.rstrip('/')}/".lstrip("/")
        self._like, self._limit, self._timeout = like, payload_limit, timeout
        self._runtime, self._s3 = client("sagemaker-runtime", session), client("s3", session)
        self._slots, self._closed = threading.Semaphore(in_flight), threading.Event()
        self._journal = Journal(Path(journal) if journal else None, name)
        self.signature = like.signature
        self.identity = Identity(
            name, location="SageMaker, async", artifact=like, concurrency=in_flight, timed=False
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._closed.set()
        if failure is None:
            self._journal.finish()

    def run(self, inputs: Arrays) -> dict[str, Array]:
        return _ask(self._like, inputs, self._limit, self._send)

    def _send(self, body: bytes, content_type: str) -> tuple[bytes, str | None]:
        key = self._journal.key(hashlib.sha256(body).hexdigest()[:48])
        with self._slots:
            return self._await(key, self._journal.get(key) or self._submit(key, body, content_type))

    def _submit(self, key: str, body: bytes, content_type: str) -> Locations:
        self._require_open()
        with _aws(f"Invoking {self.identity}"):
            self._s3.put_object(
                Bucket=self._bucket, Key=self._prefix + key, Body=body, ContentType=content_type
            )
            accepted = self._runtime.invoke_endpoint_async(
                EndpointName=self.identity.name,
                InputLocation=f"s3://{self._bucket}/{self._prefix}{key}",
                ContentType=content_type,
                InferenceId=key,
            )
        locations = accepted["OutputLocation"], accepted.get("FailureLocation")
        self._journal.put(key, locations)
        return locations

    def _await(self, key: str, locations: Locations) -> tuple[bytes, str | None]:
        output, failure = locations
        deadline, pause = time.monotonic() + self._timeout, _FIRST_PAUSE
        while (answer := fetch(self._s3, output)) is None:
            if failure and (cause := fetch(self._s3, failure)):
                self._journal.put(key, None)
                raise _failure(f"A request to {self.identity}", cause[0].decode(errors="replace"))
            if time.monotonic() > deadline:
                self._journal.put(key, None)
                raise UnavailableError(
                    f"{self.identity} wrote nothing to {output} within {self._timeout:g} s.",
                    "Run it again to go on. Without an S3FailurePath, an endpoint fails silently.",
                )
            self._closed.wait(min(pause, max(deadline - time.monotonic(), 0)))
            self._require_open()
            pause = min(pause * 1.5, _LONGEST_PAUSE)
        return answer

    def _require_open(self) -> None:
        if self._closed.is_set():
            raise UnavailableError(f"The job on {self.identity} has ended.")
