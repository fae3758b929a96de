"""`validate profile` against NVIDIA's perf_analyzer, on ResNet-20 as a trace and as ONNX.

The two take turns on one server, over gRPC with two clients. Ratios are medians of five runs.
"""

import csv
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import common

from triton_parity import validate
from triton_parity.serve import EmbeddedServer, Endpoint

CLIENTS = 2
CASES = (("pt", 64), ("onnx", 64), ("onnx", 8))


def theirs(address: str, model: str, batch_size: int, file: Path) -> dict[str, float] | None:
    """Samples a second and the median latency in milliseconds. None if it never settled."""
    words = ["perf_analyzer", "-m", model, "-i", "grpc", "-u", address, "-b", batch_size]
    words += ["--concurrency-range", CLIENTS, "--sync", "-p", 1000, "-f", file]
    if subprocess.run([*map(str, words)], capture_output=True).returncode:
        return None
    (row,) = csv.DictReader(file.read_text().splitlines())
    return {"throughput": float(row["Inferences/Second"]), "p50": float(row["p50 latency"]) / 1000}


def ours(location: validate.Location, model: str, batch_size: int) -> dict[str, float]:
    (found,) = validate.profile(
        [model], batch_sizes=[batch_size], concurrency=[CLIENTS], location=location
    )
    return {"throughput": found.points[0].throughput, "p50": found.points[0].p50_ms}


def main() -> None:
    common.start()
    if not shutil.which("perf_analyzer"):
        print("Not run: perf_analyzer is not on the PATH. docs/development.md says how to get it.")
        return
    met = []
    with common.repository() as repo:
        common.tool("convert", "onnx", "--repo", repo)
        with EmbeddedServer(repo, models=["pt", "onnx"], grpc_port=0) as server:
            address = server.grpc_url.removeprefix("grpc://")
            location = validate.Location(repo, server=Endpoint(server.grpc_url))
            for model, size in CASES:
                ratios = []
                for _ in range(common.runs()):
                    own = ours(location, model, size)
                    if other := theirs(address, model, size, repo.parent / "result.csv"):
                        ratios.append({key: own[key] / other[key] for key in own})
                if not ratios:
                    sys.exit(f"perf_analyzer gave no result for {model} at batch {size}.")
                for what in ("throughput", "p50"):
                    ratio = statistics.median(each[what] for each in ratios)
                    title = f"{model} at batch {size}, {what} {ratio:.2f} times theirs, gap in %"
                    met.append(common.verdict(title, 100 * abs(ratio - 1), most=10))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
