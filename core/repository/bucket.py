"""The objects of a model repository in S3: listing, reading, and writing on a condition."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from triton_parity.core.errors import InputError, UnavailableError, missing_extra, shortened
from triton_parity.core.repository import model_files

# As in Triton's --model-repository, a server other than AWS's may come before the bucket.
_URL = re.compile(
    r"s3://(?:(?P<scheme>https?://)?(?P<server>[\w.-]+:[0-9]+)/)?"
    r"(?P<bucket>[a-zA-Z0-9][\w.-]*)(?:/(?P<prefix>.*))?"
)
_CONFLICTS = ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey")


class ConflictError(UnavailableError):
    """An object is no longer as it was when it was read."""


class Bucket:
    """The objects under `s3://BUCKET/PREFIX`, by their keys without the prefix."""

    def __init__(self, url: str) -> None:
        parts = _URL.fullmatch(url)
        if not parts:
            raise InputError(f"Cannot read the location '{url}'.", "Write s3://BUCKET/PREFIX.")
        try:
            import boto3
        except ImportError:
            raise missing_extra("boto3", "s3") from None
        self.url = url.rstrip("/")
        self._name = parts["bucket"]
        self._prefix = "".join(f"{each}/" for each in (parts["prefix"] or "").split("/") if each)
        server = f"{parts['scheme'] or 'http://'}{parts['server']}" if parts["server"] else None
        with self._reporting("connect to"):
            self._client: Any = boto3.Session().client("s3", endpoint_url=server)

    def etags(self) -> dict[str, str]:
        """Return every object's ETag, which changes whenever its content does."""
        with self._reporting("list"):
            pages = self._client.get_paginator("list_objects_v2")
            return {
                each["Key"].removeprefix(self._prefix): each["ETag"]
                for page in pages.paginate(Bucket=self._name, Prefix=self._prefix)
                for each in page.get("Contents", ())
            }

    def read(self, key: str, etag: str) -> bytes:
        with self._reporting("read", key):
            return bytes(self._client.get_object(**self._at(key), IfMatch=etag)["Body"].read())

    def stated_sha256(self, key: str) -> str | None:
        """Return the hash that `upload` stored with an object. Other tools store none."""
        with self._reporting("read", key):
            stated = self._client.head_object(**self._at(key))["Metadata"].get("sha256")
        return str(stated) if stated else None

    def write(self, key: str, content: bytes, *, replacing: str | None) -> str:
        """Write an object if it still has the ETag `replacing`, or for None if it does not exist.

        Returns the new ETag, or raises ConflictError.
        """
        condition = {"IfMatch": replacing} if replacing else {"IfNoneMatch": "*"}
        with self._reporting("write", key):
            return str(self._client.put_object(**self._at(key), Body=content, **condition)["ETag"])

    def upload(self, key: str, path: Path) -> None:
        """Write a file of any size. S3 shows an object only once it is whole."""
        metadata = {"Metadata": {"sha256": model_files.sha256(path)}}
        with self._reporting("write", key):
            self._client.upload_file(str(path), **self._at(key), ExtraArgs=metadata)

    def delete(self, key: str) -> None:
        with self._reporting("delete", key):
            self._client.delete_object(**self._at(key))

    def _at(self, key: str) -> dict[str, str]:
        return {"Bucket": self._name, "Key": self._prefix + key}

    @contextmanager
    def _reporting(self, verb: str, key: str = "") -> Iterator[None]:
        from boto3.exceptions import Boto3Error
        from botocore.exceptions import BotoCoreError, ClientError

        where = f"{self.url}/{key}" if key else self.url
        try:
            yield
        except (Boto3Error, BotoCoreError, ClientError) as error:
            code = error.response["Error"].get("Code") if isinstance(error, ClientError) else None
            if code in _CONFLICTS:
                raise ConflictError(
                    f"{where} was changed by someone else while this command ran.",
                    "See what is served with `convert list`, and run this again.",
                ) from None
            if code == "NoSuchBucket":
                message = f"The bucket '{self._name}' does not exist."
                raise InputError(message, "Check its name, or create it.") from None
            raise UnavailableError(
                f"Cannot {verb} {where}: {shortened(str(error), 600).rstrip('.')}.",
                "Check the AWS credentials, their permissions, and AWS_ENDPOINT_URL if it is set.",
            ) from None
