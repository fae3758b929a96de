"""Opening a repository that may be a folder or a bucket."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from triton_parity.core import files
from triton_parity.core.errors import InputError, ParityError
from triton_parity.core.repository.bucket import Bucket
from triton_parity.core.repository.mirror import Mirror
from triton_parity.core.repository.store import Artifact, Repository


def is_bucket(where: files.StrPath) -> bool:
    """Return whether this is an S3 location. Raise InputError for any other kind of URL."""
    text = os.fspath(where)
    scheme = re.match(r"([a-z][a-z0-9+.-]+):/", text, re.IGNORECASE)
    if scheme and not text.startswith("s3://"):
        hint = "Give a folder, or s3://BUCKET/PREFIX."
        if scheme[1].lower() != "s3":
            hint += " For other storage, promote to a folder and copy that, with the configs last."
        raise InputError(f"'{text}' is neither a folder nor an S3 location.", hint)
    return scheme is not None


@contextmanager
def opened(where: files.StrPath, *, write: bool = False) -> Iterator[Repository]:
    """Yield a folder's repository, or a bucket's mirror, whose model files are stand-ins.

    With `write`, what the block has changed in a mirror is sent to the bucket at its end.
    """
    if not is_bucket(where):
        yield Repository(where)
        return
    bucket = Bucket(os.fspath(where))
    with files.temporary_folder() as folder:
        local = folder.resolve() / "mirror"
        try:
            mirror = Mirror(bucket, local)
            yield mirror.repo
            if write:
                mirror.push()
        except ParityError as error:  # Name the bucket's files, and not the mirror's.
            error.message = error.message.replace(str(local), bucket.url)
            error.hint = error.hint.replace(str(local), bucket.url)
            raise


def located(artifact: Artifact, where: files.StrPath) -> Artifact:
    """Return an artifact to give to a caller. A bucket's does not point into the mirror."""
    if not is_bucket(where):
        return artifact
    return replace(artifact, folder=Path(where, artifact.name, str(artifact.version)))
