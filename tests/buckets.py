"""moto's S3 on loopback, and the real server polling it."""

import logging
import uuid
from contextlib import contextmanager

import boto3
from moto.server import ThreadedMotoServer

from triton_parity.serve.embedded.server import EmbeddedServer


class MotoBucket:
    def __init__(self, endpoint):
        self.client = boto3.Session().client("s3", endpoint_url=endpoint)
        self.name = f"b-{uuid.uuid4().hex}"
        self.client.create_bucket(Bucket=self.name)
        self.url = f"s3://{self.name}/live"
        self.url_with_server = f"s3://{endpoint}/{self.name}/live"

    def objects(self):
        listed = self.client.list_objects_v2(Bucket=self.name).get("Contents", ())
        return {each["Key"].removeprefix("live/"): each["ETag"] for each in listed}

    def read(self, key):
        return self.client.get_object(Bucket=self.name, Key=f"live/{key}")["Body"].read()

    def write(self, key, content):
        self.client.put_object(Bucket=self.name, Key=f"live/{key}", Body=content)


@contextmanager
def moto_bucket(monkeypatch):
    """Yield an empty bucket, with the environment pointing boto3 and Triton at its server."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    for name, value in {
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": endpoint,
    }.items():
        monkeypatch.setenv(name, value)
    try:
        yield MotoBucket(endpoint)
    finally:
        server.stop()


class BucketServer(EmbeddedServer):
    """The embedded server, with a bucket in place of `folder` as its repository."""

    def __init__(self, folder, bucket):
        super().__init__(folder)
        self._bucket = bucket

    def _flags(self, models, shm_prefix):
        return super()._flags(self._bucket.url_with_server, shm_prefix)
