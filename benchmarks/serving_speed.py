"""ResNet-20 at batch 64: served against in process, frozen against plain, and `profile` against
the server's own counts.

Ratios are medians of five runs. Served models are asked over HTTP by two clients.
"""

import statistics
import sys
import warnings
from contextlib import ExitStack
from functools import partial

import common
import torch

from triton_parity import validate
from triton_parity.serve import EmbeddedServer, Endpoint, connect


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
        contenders: dict[str, common.Contender] = {}
        for name in ("pt", "frozen"):
            model = torch.jit.load(repo / name / "1/model.pt")
            served = stack.enter_context(connect(name, server.url, repo=repo))
            contenders[f"{name} in process"] = partial(model, torch.from_numpy(batch)), 1
            contenders[f"{name} served"] = partial(served.run, {"input__0": batch}), 2
        runs, gaps = [], []
        for _ in range(common.runs()):
            runs.append(common.take_turns(contenders))
            gaps.append(profile_gap(validate.Location(repo, server=Endpoint(server.url))))

    ratio = partial(common.median_ratio, runs)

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
