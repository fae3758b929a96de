"""Promotes to a bucket, and is killed with SIGKILL just before it writes a given file."""

import os
import signal
import sys

from triton_parity import convert
from triton_parity.core.repository.bucket import Bucket

repo, destination, last_name = sys.argv[1:]


def dying(method):
    def call(bucket, key, *arguments, **options):
        if key.endswith(f"/{last_name}"):
            os.kill(os.getpid(), signal.SIGKILL)
        return method(bucket, key, *arguments, **options)

    return call


Bucket.write, Bucket.upload = dying(Bucket.write), dying(Bucket.upload)
convert.promote(destination, ["pt"], repo=repo)
