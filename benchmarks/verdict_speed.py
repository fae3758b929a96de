"""The whole `validate compare` command on ResNet-20, against baselines.

Ratios are medians of interleaved runs. Every command starts with no simulated FP16 errors in the
cache, except in `repeat`. It compares 10,000 images, or 100 in `start-server`.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import warnings
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import common
import numpy as np
import torch
import tritonclient.http as triton

from triton_parity.serve import EmbeddedServer
from triton_parity.serve.embedded import install

# The baselines that take one image at a time are timed on this many, and scaled.
LOOP_IMAGES = 500
SINGLE_IMAGES = 1000


@dataclass(frozen=True)
class Ratio:
    """The time of one of `Jobs` over that of another, and its target if it has one."""

    job: str
    baseline: str
    most: float = np.inf
    least: float = 0


RATIOS = {
    "served": Ratio("served", "bare", most=1.3),
    "repeat": Ratio("served_repeat", "bare", most=1.3),
    "local": Ratio("local", "bare", most=1.5),
    "local-unbatched": Ratio("local_unbatched", "bare_single", most=1.5),
    "start-server": Ratio("start_server", "import_torch", most=3.5),
    "loop": Ratio("json_loop", "served", least=10),
    "loop-repeat": Ratio("json_loop", "served_repeat", least=10),
    "served-unbatched": Ratio("served_unbatched", "bare"),
    "loop-unbatched": Ratio("json_loop", "served_unbatched"),
}


class Jobs:
    """Each public method does one job, and returns its seconds."""

    def __init__(self, repo: Path, stack: ExitStack) -> None:
        self._repo, self._stack = repo, stack
        self._images = common.images()
        self._model = torch.jit.load(repo / "pt/1/model.pt")
        # A cache of its own, in which the server is already installed.
        self._cache = repo.parent / "cache"
        packages = install.ensure_installed().packages
        shutil.copytree(packages, self._cache / packages.name, symlinks=True)
        os.environ["TRITON_PARITY_CACHE"] = str(self._cache)
        install.ensure_installed()

    def bare(self) -> float:
        """The 20,000 FP32 forward passes, in batches of 64."""
        return self._forward(torch.from_numpy(self._images).split(64) * 2)

    def bare_single(self) -> float:
        """The same one image at a time, on every core or on one, whichever is faster."""
        singles = torch.from_numpy(self._images[:SINGLE_IMAGES]).split(1) * 2
        threads = torch.get_num_threads()
        on_every_core = self._forward(singles)
        torch.set_num_threads(1)
        on_one_core = self._forward(singles)
        torch.set_num_threads(threads)
        return min(on_every_core, on_one_core) * len(self._images) / SINGLE_IMAGES

    def import_torch(self) -> float:
        command = [sys.executable, "-c", "import torch"]
        variables = common.user_variables()
        return common.seconds(lambda: subprocess.run(command, env=variables, check=True))

    def json_loop(self) -> float:
        """A client that sends each model one image at a time, as JSON."""

        def send_all() -> None:
            for image in self._images[:LOOP_IMAGES]:
                for name in ("pt_one", "fp16_one"):
                    given = triton.InferInput("input__0", image.shape, "FP32")
                    given.set_data_from_numpy(image, binary_data=False)
                    asked = triton.InferRequestedOutput("output__0", False, class_count=10)
                    client.infer(name, [given], outputs=[asked]).as_numpy("output__0")

        with triton.InferenceServerClient(self._url.removeprefix("http://")) as client:
            return common.seconds(send_all) * len(self._images) / LOOP_IMAGES

    def served(self) -> float:
        return self._first_run("pt", "fp16", "--url", self._url)

    def served_repeat(self) -> float:
        arguments = ("pt", "fp16", "--url", self._url)
        self._compare(*arguments)  # Fills the cache, which another job may have emptied.
        return self._compare(*arguments)

    def served_unbatched(self) -> float:
        return self._first_run("pt_one", "fp16_one", "--url", self._url)

    def local(self) -> float:
        return self._first_run("pt", "fp16", "--local")

    def local_unbatched(self) -> float:
        return self._first_run("pt_one", "fp16_one", "--local")

    def start_server(self) -> float:
        return self._first_run("pt", "fp16", "--start-server", "--limit", 100)

    @cached_property
    def _url(self) -> str:
        return self._stack.enter_context(EmbeddedServer(self._repo)).url

    def _forward(self, batches: tuple[torch.Tensor, ...]) -> float:
        def run(some: tuple[torch.Tensor, ...]) -> None:
            for batch in some:
                self._model(batch)

        with torch.inference_mode():
            run(batches[:3])  # The JIT spends its first calls on optimising.
            return common.seconds(lambda: run(batches))

    def _first_run(self, *arguments: object) -> float:
        shutil.rmtree(self._cache / "twins", ignore_errors=True)
        return self._compare(*arguments)

    def _compare(self, *arguments: object) -> float:
        words = ("validate", "compare", *arguments, "--data", common.DATA, "--repo", self._repo)
        return common.seconds(lambda: common.tool(*words))


def read_options() -> tuple[list[Ratio], int]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="?", type=int, default=5, help="Default: 5.")
    parser.add_argument("--only", nargs="+", choices=RATIOS, default=RATIOS, help="Default: all.")
    options = parser.parse_args()
    if options.runs < 1:
        parser.error("runs must be at least 1")
    return [RATIOS[name] for name in options.only], options.runs


def report(ratio: Ratio, runs: list[dict[str, float]]) -> bool:
    values = [run[ratio.job] / run[ratio.baseline] for run in runs]
    what = f"{ratio.job} / {ratio.baseline}, from {min(values):.2f} to {max(values):.2f}"
    if ratio.least or ratio.most < np.inf:
        return common.verdict(what, statistics.median(values), most=ratio.most, least=ratio.least)
    print(f"{what}: {statistics.median(values):.2f}")
    return True


def main() -> None:
    ratios, run_count = read_options()
    common.start()
    warnings.simplefilter("ignore")
    names = dict.fromkeys(name for each in ratios for name in (each.job, each.baseline))
    runs = []
    with common.repository() as repo, ExitStack() as stack:
        common.publish(repo, "_one", 0)
        jobs = Jobs(repo, stack)
        for _ in range(run_count):
            run = {name: getattr(jobs, name)() for name in names}
            print(", ".join(f"{name} {value:.1f} s" for name, value in run.items()), flush=True)
            runs.append(run)
    met = [report(ratio, runs) for ratio in ratios]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
