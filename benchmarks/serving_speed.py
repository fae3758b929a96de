"""ResNet-20 at batch 64: served against in process, frozen against plain, and `profile` against
the server's own counts.

A shared machine's speed drifts within seconds, so a run is many short turns of each contender.
Ratios are medians of five runs. Served models are asked over HTTP by two clients.
"""

import statistics
import sys
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import common
import torch

from triton_parity import validate
from triton_parity.serve import EmbeddedServer, Endpoint, connect

TURNS, TURN_SECONDS = 10, 0.5
# An instance that has just been busy still counts when the server shares out the cores.
PAUSE_SECONDS = 0.35


def turn(ask: Callable[[], object], clients: int) -> tuple[int, float]:
    """The batches answered, and the seconds that they took."""

    def client(_: int = 0) -> int:
        done = 0
        while time.perf_counter() < started + TURN_SECONDS:
            ask()
            done += 1
        return done

    time.sleep(PAUSE_SECONDS)
    ask()
    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        done = client() if clients == 1 else sum(pool.map(client, range(clients)))
    return done, time.perf_counter() - started


def profile_gap(location: validate.Location) -> float:
    """In percent, to the server's count of samples or to its time for computing them."""
    (found,) = validate.profile(["pt"], batch_sizes=[64], concurrency=[2], location=location)
    (point,) = found.points
    counted = (point.server_throughput or 0, 64_000 / (point.compute_ms or 1))
    return 100 * max(abs(point.throughput / each - 1) for each in counted)


def main() -> None:
    common.start()
    warnings.simplefilter("ignore")
    batch = common.images()[:64]
    with common.repository() as repo, ExitStack() as stack, torch.inference_mode():
        print(common.tool("convert", "freeze", "--repo", repo), end="")
        server = stack.enter_context(EmbeddedServer(repo, models=["pt", "frozen"]))
        contenders: dict[str, tuple[Callable[[], object], int]] = {}
        for name in ("pt", "frozen"):
            model = torch.jit.load(repo / name / "1/model.pt")
            served = stack.enter_context(connect(name, server.url, repo=repo))
            contenders[f"{name} in process"] = partial(model, torch.from_numpy(batch)), 1
            contenders[f"{name} served"] = partial(served.run, {"input__0": batch}), 2
        for contender in contenders.values():
            turn(*contender)
        runs, gaps = [], []
        for _ in range(common.runs()):
            turns = [[turn(*each) for each in contenders.values()] for _ in range(TURNS)]
            run = {
                name: 64 * sum(done for done, _ in own) / sum(seconds for _, seconds in own)
                for name, own in zip(contenders, zip(*turns, strict=True), strict=True)
            }
            print(", ".join(f"{name} {rate:.0f}/s" for name, rate in run.items()), flush=True)
            runs.append(run)
            gaps.append(profile_gap(validate.Location(repo, server=Endpoint(server.url))))

    def ratio(one: str, other: str) -> float:
        return statistics.median(run[one] / run[other] for run in runs)

    met = [
        common.verdict("served / in process", ratio("pt served", "pt in process"), least=0.9),
        *(
            common.verdict(
                f"frozen / plain, {where}", ratio(f"frozen {where}", f"pt {where}"), least=1.2
            )
            for where in ("in process", "served")
        ),
        common.verdict("profile against the server's counts, %", statistics.median(gaps), most=10),
    ]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
