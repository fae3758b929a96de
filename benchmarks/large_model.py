"""The client's peak memory in `validate compare`, on a model with 1 GB of weights."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import common
import torch
from torch import nn

from triton_parity import convert
from triton_parity.serve import EmbeddedServer

WIDTH, LAYERS = 4096, 15
TARGET_GB = 4


def publish(repo: Path) -> None:
    """Publish `pt`, its simulated FP16 model, and `faulty`, in which one layer is 5% too large."""
    layers = [nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)]
    for layer in layers:
        nn.init.kaiming_normal_(layer.weight)
    hidden = [nn.Sequential(layer, nn.ReLU()) for layer in layers]
    model = nn.Sequential(*hidden, nn.Linear(WIDTH, 10)).eval()
    convert.trace(model, input_shape=str(WIDTH), max_batch_size=8, repo=repo)
    convert.fp16(repo=repo)
    with torch.no_grad():
        layers[0].weight *= 1.05
    convert.trace(model, name="faulty", input_shape=str(WIDTH), max_batch_size=8, repo=repo)


def peak_gb(repo: Path, candidate: str, where: list[str], exit_code: int) -> float:
    """The peak is read from /proc: a child's rusage begins at its parent's."""
    words = ["validate", "compare", "pt", candidate, "--repo", repo, "--limit", "32", *where]
    command, peak = [common.TOOL, *map(os.fspath, words)], 0
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with tempfile.TemporaryDirectory() as cache:  # An empty one, so that each run simulates FP16.
        variables = common.user_variables() | {"TRITON_PARITY_CACHE": cache}
        with subprocess.Popen(command, env=variables, **quiet) as process:
            while process.poll() is None:
                status = Path(f"/proc/{process.pid}/status").read_text()
                fields = status.partition("VmHWM:")[2].split()
                peak = int(fields[0]) if fields else peak
                time.sleep(0.05)
    if process.returncode != exit_code:
        sys.exit(f"compare ended with {process.returncode} on {candidate}")
    return peak * 1024 / 1e9


def meets_target(repo: Path, place: str, where: list[str]) -> bool:
    met = [
        common.verdict(
            f"peak GB, {place}, {outcome}", peak_gb(repo, candidate, where, code), most=TARGET_GB
        )
        for candidate, outcome, code in (("fp16", "passing", 0), ("faulty", "failing", 1))
    ]
    return all(met)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        repo = Path(folder, "models")
        publish(repo)
        met = [meets_target(repo, "in process", ["--local"])]
        with EmbeddedServer(repo) as server:
            met.append(meets_target(repo, "served", ["--url", server.url]))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
