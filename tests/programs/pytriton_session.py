"""Binds a repository's best model in real PyTriton, and prints what the server then does."""

import json
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from google.protobuf import json_format
from pytriton.decorators import batch
from pytriton.triton import Triton, TritonConfig

from triton_parity import deploy, validate
from triton_parity.core import UnavailableError
from triton_parity.deploy import DynamicBatcher, ModelConfig, QueuePolicy, Tensor, TimeoutAction
from triton_parity.serve import connect
from triton_parity.serve.clients import request_errors
from triton_parity.serve.embedded.server import HOST, claim_port

repo, data = sys.argv[1:]
port, gate = claim_port(0), threading.Event()
url = f"{HOST}:{port}"
settings = TritonConfig(
    http_address=HOST,
    http_port=port,
    grpc_address=HOST,
    grpc_port=claim_port(0),
    allow_metrics=False,
    cache_config=["local,size=1048576"],
)
batcher = DynamicBatcher(
    max_queue_delay_microseconds=100,
    preferred_batch_size=[1],
    priority_levels=2,
    default_priority_level=2,
    default_queue_policy=QueuePolicy(max_queue_size=2),
    priority_queue_policy={1: QueuePolicy(TimeoutAction.DELAY, 5000, True, 7)},
)


@batch
def held(x):
    gate.wait(60)
    return {"y": x}


def ask(number):
    try:
        return model.run({"x": np.full((1, 2), number, "f4")})["y"][0, 0] == number
    except UnavailableError as error:
        return error.message


request_errors.RETRY_PAUSES = ()
result = {}
adapters = [deploy.PyTritonAdapter(deploy.Package.load(name, repo=repo)) for name in ("pt", "one")]
with Triton(config=settings) as triton:
    for adapter, name in zip(adapters, ("bound", "unbatched"), strict=True):
        adapter.bind(triton, name)
    inputs = [Tensor((2,), np.float32, "x"), Tensor((1,), np.dtype("i4"), "hint", optional=True)]
    triton.bind(
        "queued",
        held,
        inputs,
        [Tensor((2,), np.float32, "y")],
        config=ModelConfig(max_batch_size=1, batcher=batcher, response_cache=True),
    )
    triton.bind(
        "ordered",
        held,
        inputs[:1],
        [Tensor((2,), np.float32, "y")],
        config=ModelConfig(batcher=DynamicBatcher(preserve_ordering=True)),
    )
    with connect("bound", url) as bound, connect("unbatched", url) as unbatched:
        options = {
            "data": data,
            "data_options": validate.DataOptions(1000),
            "location": validate.Location(repo, "local"),
        }
        result["verdict"] = validate.compare(
            "pt", [bound, unbatched], policy=validate.Policy("fp32"), **options
        ).verdict
    with connect("ordered", url) as model:
        result["ordered"] = model.config.dynamic_batching.preserve_ordering
    with connect("queued", url) as model, ThreadPoolExecutor(10) as pool:
        result["config"] = json_format.MessageToDict(model.config, preserving_proto_field_name=True)
        answers = [pool.submit(ask, number) for number in range(10)]
        deadline = time.monotonic() + 30
        while not any(each.done() for each in answers) and time.monotonic() < deadline:
            time.sleep(0.05)
        gate.set()
        result["answers"] = sorted({str(each.result()) for each in answers})
print(json.dumps(result))
