"""moto's S3, a relay for SageMaker's runtime API, and the real server's SageMaker port.

That port binds every interface, so this must be started in a private network namespace.
"""

import fcntl
import http.client
import json
import logging
import os
import signal
import socket
import struct
import subprocess
import sys
import tarfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import boto3
from moto.server import ThreadedMotoServer

from triton_parity import deploy, validate
from triton_parity.serve.embedded import install

assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))] == []
with socket.socket() as control:  # SIOCSIFFLAGS: bring loopback up.
    fcntl.ioctl(control, 0x8914, struct.pack("16sH14x", b"lo", 0x41))
repo, data, work = map(Path, sys.argv[1:])
os.environ |= {
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ENDPOINT_URL_S3": "http://127.0.0.1:5000",
    "AWS_ENDPOINT_URL_SAGEMAKER_RUNTIME": "http://127.0.0.1:5001",
}
logging.getLogger("werkzeug").setLevel(logging.ERROR)
ThreadedMotoServer("127.0.0.1", 5000, verbose=False).start()
s3 = boto3.client("s3")
s3.create_bucket(Bucket="bucket")
queue = ThreadPoolExecutor(2)
flowing = threading.Event()  # While it is clear, the endpoint "stalls" stops after ten requests.
received = Counter()
pending = set()
pending_counts = []
flowing.set()


def invoke(body, content_type):
    with closing(http.client.HTTPConnection("127.0.0.1", 8080)) as triton:
        triton.request("POST", "/invocations", body, {"Content-Type": content_type})
        reply = triton.getresponse()
        return reply.status, reply.read(), reply.getheader("Content-Type")


def process(endpoint, key, content_type, number):
    if endpoint == "stalls" and sum(received.values()) > 10:
        flowing.wait(120)
    body = s3.get_object(Bucket="bucket", Key=key)["Body"].read()
    status, reply, kind = invoke(body[:-1] if endpoint == "failing" else body, content_type)
    kind = "binary/octet-stream" if endpoint == "untyped" else kind
    pending.discard(number)
    s3.put_object(
        Bucket="bucket",
        Key=f"{'out' if status == 200 else 'failure'}/{number}",
        Body=reply,
        ContentType=kind,
    )


class Relay(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        _, _, endpoint, action = self.path.split("/")
        if action == "invocations":
            status, reply, kind = invoke(body, self.headers["Content-Type"])
            headers = {"Content-Type": kind}
        else:
            number = time.monotonic_ns()
            key = self.headers["X-Amzn-SageMaker-InputLocation"].removeprefix("s3://bucket/")
            received[key] += 1
            pending.add(number)
            pending_counts.append(len(pending))
            queue.submit(
                process, endpoint, key, self.headers["X-Amzn-SageMaker-Content-Type"], number
            )
            status, reply = 202, b'{"InferenceId": "1"}'
            headers = {
                f"X-Amzn-SageMaker-{kind}Location": f"s3://bucket/{folder}/{number}"
                for kind, folder in (("Output", "out"), ("Failure", "failure"))
            }
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(reply)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(reply)


def start(*words):
    tool = Path(sys.executable).with_name("triton-parity")
    return subprocess.Popen(
        [tool, *map(str, words), "--repo", repo],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def run(*words):
    job = start(*words)
    text = job.communicate()[0]
    return [job.returncode, text[-600:]]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        with suppress(OSError):
            if condition():
                return
        time.sleep(0.1)
    raise TimeoutError


threading.Thread(
    target=ThreadingHTTPServer(("127.0.0.1", 5001), Relay).serve_forever, daemon=True
).start()
packaged = deploy.package(["fp16"], output=work / "model.tar.gz", repo=repo)
with tarfile.open(packaged.archives[0]) as archive:
    archive.extractall(work / "served", filter="data")
server = install.ensure_installed()
flags = [
    "--allow-sagemaker=true",
    "--allow-http=false",
    "--allow-grpc=false",
    "--allow-metrics=false",
]
triton = subprocess.Popen(
    [*server.command, f"--model-repository={work / 'served'}", *flags],
    env=server.variables() | packaged.environment,
    stdout=subprocess.DEVNULL,
)
result = {}
try:
    wait_until(lambda: socket.create_connection(("127.0.0.1", 8080)).close() is None)
    source, queued = ("--data", data, "--limit", 1000), ("--s3", "s3://bucket/in", "--in-flight", 4)
    compare = ("validate", "compare", "--local", *source, "pt")
    result["real-time"] = run(*compare, "sagemaker://live")
    for endpoint in ("typed", "untyped", "failing"):
        result[endpoint] = run(*compare, f"sagemaker://{endpoint}/fp16", *queued)
    wait_until(lambda: not pending)
    result["most in flight"] = max(pending_counts)

    like = deploy.Package.load("fp16", repo=repo).reference
    small = deploy.RealtimeEndpoint("live", like, payload_limit=40_000)
    deploy.run_job(small, data, work / "split.jsonl", data_options=validate.DataOptions(1000))

    received.clear()
    flowing.clear()
    job = ("deploy", "batch", "sagemaker://stalls/fp16", *source, *queued, "-o", work / "job.jsonl")
    first = start(*job)
    journal = work / "job.jsonl.journal"
    wait_until(
        lambda: (
            len(pending) == 4 and journal.read_text().count("\n") == 1 + sum(received.values()) > 11
        )
    )
    first.send_signal(signal.SIGKILL)
    first.wait()
    result["before"] = [sum(received.values()), (work / "job.jsonl").exists()]
    flowing.set()
    result["resumed"] = run(*job)
    result["after"] = [sum(received.values()), max(received.values()), journal.exists()]
finally:
    triton.terminate()
    triton.wait()
print(json.dumps(result))
