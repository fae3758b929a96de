"""The time of `validate compare` on four replicas against one, each behind a slow proxy.

The model is the demo's, which is small: the replicas share this machine's cores, so the time has to
go on waiting for them, as it does when they are elsewhere.
"""

import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import common
import numpy as np

from triton_parity import convert
from triton_parity.cli import demo_model
from triton_parity.core import Preprocessing
from triton_parity.serve import EmbeddedServer

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from faulty_proxy import proxy

LATENCY_SECONDS = 0.15
SAMPLES = 10_000


def publish(repo: Path, data: Path) -> None:
    steps = Preprocessing(demo_model.MEAN, demo_model.STD)
    model, classes = demo_model.train(), demo_model.CLASSES
    convert.trace(model, max_batch_size=64, labels=classes, preprocessing=steps, repo=repo)
    convert.fp16(repo=repo)
    images, labels = demo_model.draw(SAMPLES, seed=1)
    np.savez(data, images=images, labels=labels)


def main() -> None:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        repo, data = folder / "models", folder / "shapes.npz"
        publish(repo, data)
        servers = [stack.enter_context(EmbeddedServer(repo)) for _ in range(4)]
        slow = [
            stack.enter_context(proxy(server.url, lambda _request: time.sleep(LATENCY_SECONDS)))
            for server in servers
        ]

        def compare(urls: list[str]) -> float:
            words = ["validate", "compare", "pt", "fp16", "--repo", repo, "--data", data]
            return common.seconds(lambda: common.tool(*words, *(f"--url={url}" for url in urls)))

        compare([server.url for server in servers])  # Warms the servers and the simulation's cache.
        times = [(compare(slow[:1]), compare(slow)) for _ in range(common.runs())]
    one, four = map(statistics.median, zip(*times, strict=True))
    print(f"{SAMPLES:,} samples, {LATENCY_SECONDS * 1000:g} ms added to each request")
    print(f"one replica: {one:.1f} s; four replicas: {four:.1f} s")
    sys.exit(not common.verdict("time of four replicas against one", four / one, most=0.4))


if __name__ == "__main__":
    main()
