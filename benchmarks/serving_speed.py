"""ResNet-20 at batch 64: served against in process, frozen against plain, and `profile` against
the server's own counts. Ratios are medians of five interleaved runs."""

import statistics
import sys
import warnings

import common
import torch

from triton_parity import validate
from triton_parity.serve import EmbeddedServer, Endpoint

RUNS, BATCHES = 5, 100


def main() -> None:
    common.start()
    warnings.simplefilter("ignore")
    batch = torch.from_numpy(common.images()[:64])
    with common.repository() as repo:
        common.tool("convert", "freeze", "--repo", repo)
        model = torch.jit.load(repo / "pt/1/model.pt")

        def in_process(count: int) -> float:
            with torch.inference_mode():
                return 64 * count / common.seconds(lambda: [model(batch) for _ in range(count)])

        in_process(5)
        runs = []
        with EmbeddedServer(repo, models=["pt", "frozen"]) as server:
            location = validate.Location(repo, server=Endpoint(server.url))
            for _ in range(RUNS):
                local = in_process(BATCHES)
                found = validate.profile(
                    ["pt", "frozen"], batch_sizes=[64], concurrency=[2], location=location
                )
                plain, frozen = (each.points[0] for each in found)
                # From the server's own count of samples, and from its own time for computing them.
                counted = (plain.server_throughput or 0, 64_000 / (plain.compute_ms or 1))
                gap = max(abs(plain.throughput / each - 1) for each in counted)
                print(
                    f"in process {local:.0f}/s, served {plain.throughput:.0f}/s, "
                    f"frozen {frozen.throughput:.0f}/s"
                )
                runs.append(
                    (plain.throughput / local, frozen.throughput / plain.throughput, 100 * gap)
                )
    served, tuned, gap = map(statistics.median, zip(*runs, strict=True))
    met = [
        common.verdict("served / in process", served, least=0.9),
        common.verdict("frozen / plain, served", tuned, least=1.3),
        common.verdict("profile against the server's counts, %", gap, most=10),
    ]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
