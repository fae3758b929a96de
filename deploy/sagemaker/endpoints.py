"""SageMaker's real-time and async endpoints as Runners.

An endpoint does not expose its config, so each Runner takes `like`: the local copy of its model.
"""

import hashlib
import logging
import math
import os
import threading
import time
from typing import Any, Self

from triton_parity.core import files
from triton_parity.core.errors import InputError, UnavailableError
from triton_parity.core.repository.store import Artifact
from triton_parity.core.signature import Array, Arrays
from triton_parity.deploy.sagemaker import aws_errors
from triton_parity.deploy.sagemaker.journal import Journal, Locations
from triton_parity.deploy.sagemaker.payloads import Splitter
from triton_parity.runtime.runner import Identity

log = logging.getLogger(__name__)

# botocore's own limit, for a request and for a reply. AWS's documents give 6 MB or 25 MB.
REALTIME_BYTES = 6_291_456
# SageMaker takes 1 GB, and Triton from 25.06 on takes 64 MiB.
ASYNC_BYTES = 64 << 20
# How long a multi-model endpoint gets to load a model.
LOAD_SECONDS = 600
# botocore's default of 3 gives up on throttling after a few seconds.
_ATTEMPTS = 8
_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 15.0
# SageMaker's limits on an async request's time in the queue, and on its processing time.
_SHORTEST_QUEUE_SECONDS = 60
_LONGEST_QUEUE_SECONDS = 21_600
_LONGEST_PROCESSING_SECONDS = 3600


def client(service: str, session: Any = None) -> Any:
    with aws_errors.reporting(f"Connecting to {service}"):
        import boto3
        from botocore.config import Config

        retries: dict[str, object] = {"mode": "standard"}
        if "AWS_MAX_ATTEMPTS" not in os.environ:
            retries["total_max_attempts"] = _ATTEMPTS
        settings = Config(
            max_pool_connections=64, connect_timeout=10, read_timeout=70, retries=retries
        )
        return (session or boto3.Session()).client(service, config=settings)


def split_uri(uri: str) -> tuple[str, str]:
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    if not uri.startswith("s3://") or not bucket:
        raise InputError(f"'{uri}' is not an S3 location.", "Write s3://bucket/prefix.")
    return bucket, key


def fetch(s3: Any, uri: str) -> tuple[bytes, str | None] | None:
    """Return an S3 object's bytes and Content-Type, or None if the object does not exist."""
    bucket, key = split_uri(uri)
    with aws_errors.reporting(f"Reading {uri}"):
        try:
            reply = s3.get_object(Bucket=bucket, Key=key)
        except s3.exceptions.NoSuchKey:
            return None
        return reply["Body"].read(), reply.get("ContentType")


class RealtimeEndpoint:
    """A SageMaker real-time endpoint, as a Runner.

    Args:
        name: The endpoint's name.
        like: The local copy of the model that it serves.
        target_model: The archive's name, on a multi-model endpoint.
        inference_component: The component's name, on an endpoint that has components.
        payload_limit: The most bytes in a request or a reply. Larger batches are split.
        session: A boto3 session.
    """

    def __init__(
        self,
        name: str,
        like: Artifact,
        *,
        target_model: str | None = None,
        inference_component: str | None = None,
        payload_limit: int = REALTIME_BYTES,
        session: Any = None,
    ) -> None:
        self._splitter = Splitter(like, self._send, payload_limit, reply_limit=payload_limit)
        self._runtime = client("sagemaker-runtime", session)
        self._target = {"EndpointName": name}
        if target_model:
            self._target["TargetModel"] = target_model
        if inference_component:
            self._target["InferenceComponentName"] = inference_component
        self._logged_loading = False
        self.signature = like.signature
        self.identity = Identity(
            name, location="SageMaker, real-time", artifact=like, concurrency=4
        )

    def run(self, inputs: Arrays) -> dict[str, Array]:
        """Send one batch of arrays by name, and return the outputs by name."""
        return self._splitter.run(inputs)

    def _send(self, body: bytes, content_type: str) -> tuple[bytes, str | None]:
        deadline, pause = time.monotonic() + LOAD_SECONDS, _FIRST_PAUSE
        while (reply := self._invoke(body, content_type)) is None:
            if time.monotonic() > deadline:
                raise UnavailableError(
                    f"{self.identity} was still loading the model after {LOAD_SECONDS:g} s.",
                    "See the endpoint's log in CloudWatch, or run this again.",
                )
            if not self._logged_loading:
                self._logged_loading = True
                log.info("Waiting for %s to load the model.", self.identity)
            time.sleep(pause)
            pause = min(pause * 2, _LONGEST_PAUSE)
        return reply

    def _invoke(self, body: bytes, content_type: str) -> tuple[bytes, str | None] | None:
        """Return the reply and its Content-Type, or None while the model is loading."""
        with aws_errors.reporting(f"Invoking {self.identity}"):
            try:
                reply = self._runtime.invoke_endpoint(
                    **self._target, Body=body, ContentType=content_type
                )
            except self._runtime.exceptions.ModelNotReadyException:
                return None
            return reply["Body"].read(), reply.get("ContentType")


class AsyncEndpoint:
    """A SageMaker async endpoint, as a Runner and a context manager.

    Args:
        name: The endpoint's name.
        like: The local copy of the model that it serves.
        s3: The `s3://bucket/prefix` under which requests are uploaded.
        in_flight: The most requests that may be unanswered at a time.
        timeout: The seconds to wait for each reply.
        journal: A file that records the requests sent, so that an interrupted run can resume.
            It is deleted when a `with` block ends without an exception.
        payload_limit: The most bytes in a request. Larger batches are split.
        session: A boto3 session.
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
            raise InputError(f"--in-flight must be in 1..64, not {in_flight}.")
        if not timeout > 0:
            raise InputError(f"--async-timeout must be above 0, not {timeout:g}.")
        self._bucket, prefix = split_uri(s3)
        self._prefix = f"{prefix.rstrip('/')}/".lstrip("/")
        self._splitter, self._timeout = Splitter(like, self._send, payload_limit), timeout
        self._runtime, self._s3 = client("sagemaker-runtime", session), client("s3", session)
        self._slots, self._closed = threading.Semaphore(in_flight), threading.Event()
        self._journal = Journal(files.as_path(journal, "journal") if journal else None, name)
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
        """Send one batch of arrays by name, and return the outputs by name."""
        return self._splitter.run(inputs)

    def _send(self, body: bytes, content_type: str) -> tuple[bytes, str | None]:
        key = self._journal.key(hashlib.sha256(body).hexdigest()[:48])
        with self._slots:
            locations = self._journal.get(key) or self._submit(key, body, content_type)
            return self._await(key, locations)

    def _submit(self, key: str, body: bytes, content_type: str) -> Locations:
        self._require_open()
        # By default SageMaker stops processing too early, and keeps a request queued too long.
        seconds = math.ceil(min(self._timeout, _LONGEST_QUEUE_SECONDS))
        with aws_errors.reporting(f"Invoking {self.identity}"):
            self._s3.put_object(
                Bucket=self._bucket, Key=self._prefix + key, Body=body, ContentType=content_type
            )
            accepted = self._runtime.invoke_endpoint_async(
                EndpointName=self.identity.name,
                InputLocation=f"s3://{self._bucket}/{self._prefix}{key}",
                ContentType=content_type,
                InferenceId=key,
                RequestTTLSeconds=max(seconds, _SHORTEST_QUEUE_SECONDS),
                InvocationTimeoutSeconds=min(seconds, _LONGEST_PROCESSING_SECONDS),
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
                reply = cause[0].decode(errors="replace")
                raise aws_errors.from_container(f"A request to {self.identity}", reply)
            if time.monotonic() > deadline:
                self._journal.put(key, None)
                raise UnavailableError(
                    f"{self.identity} wrote nothing to {output} within {self._timeout:g} s.",
                    "Run it again to resume. Without an S3FailurePath, an endpoint fails silently.",
                )
            self._closed.wait(min(pause, max(deadline - time.monotonic(), 0)))
            self._require_open()
            pause = min(pause * 1.5, _LONGEST_PAUSE)
        return answer

    def _require_open(self) -> None:
        if self._closed.is_set():
            raise UnavailableError(f"The job on {self.identity} has ended.")
