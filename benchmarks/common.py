"""What the benchmarks share: ResNet-20 and the CIFAR-10 test set, published and served."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from triton_parity.core.signature import Array
from triton_parity.serve.embedded.install import MALLOC

CIFAR = (
    Path(os.environ.get("TRITON_PARITY_SHARED", Path(__file__).parents[2] / "shared")) / "cifar10"
)
DATA = CIFAR / "cifar10-test.npz"
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
TOOL = str(Path(sys.executable).with_name("triton-parity"))


def start() -> None:
    """Run under the server's malloc settings, which glibc reads only as a process starts."""
    if not DATA.exists():
        sys.exit(f"The benchmarks need {CIFAR}; docs/development.md says what goes there.")
    if not MALLOC.items() <= os.environ.items():
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | MALLOC)


def runs() -> int:
    """Five, unless the command line gives a number."""
    return int(sys.argv[1]) if sys.argv[1:] else 5


def user_variables() -> dict[str, str]:
    """The commands run as a user runs them, without the baselines' malloc settings."""
    return {name: value for name, value in os.environ.items() if name not in MALLOC}


def tool(*words: object) -> str:
    command = [TOOL, *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, env=user_variables())
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return done.stdout


def time_and_peak(*words: object) -> tuple[float, int]:
    """Seconds, and bytes. The peak is read from /proc: a child's rusage begins at its parent's."""
    command = [TOOL, *map(str, words)]
    started, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(command, env=user_variables(), stdout=output, stderr=output)
        while process.poll() is None:
            time.sleep(0.05)
            status = Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()
            peak = int(status[0]) * 1024 if status else peak
        if process.returncode:
            output.seek(0)
            sys.exit(f"{output.read()}{' '.join(command)} ended with {process.returncode}")
    return time.perf_counter() - started, peak


def publish(repo: Path, suffix: str, max_batch_size: int) -> None:
    tool(
        *("convert", "trace", f"{CIFAR}/cifar_resnet.py:resnet20", "--repo", repo),
        *("--weights", CIFAR / "resnet20-12fca82f.th", "--name", f"pt{suffix}"),
        *("--mean", MEAN, "--std", STD, "--max-batch-size", max_batch_size),
    )
    tool("convert", "fp16", "--from", f"pt{suffix}", "--name", f"fp16{suffix}", "--repo", repo)


@contextmanager
def repository() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        publish(Path(folder, "models"), "", 64)
        yield Path(folder, "models")


def images() -> Array:
    pixels = np.load(DATA)["images"] / np.float32(255)
    return np.ascontiguousarray(((pixels - MEAN) / STD).transpose(0, 3, 1, 2), np.float32)


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


TURNS, TURN_SECONDS = 10, 0.5
# An instance that has just been busy still counts when the server shares out the cores.
PAUSE_SECONDS = 0.35
# A call that asks for one batch, and the number of clients that make it at once.
Contender = tuple[Callable[[], object], int]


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


def take_turns(contenders: dict[str, Contender]) -> dict[str, float]:
    """Each one's batches a second. A shared machine's speed drifts, so they take short turns."""
    for contender in contenders.values():
        turn(*contender)
    turns = [[turn(*each) for each in contenders.values()] for _ in range(TURNS)]
    rates = {
        name: sum(done for done, _ in own) / sum(seconds for _, seconds in own)
        for name, own in zip(contenders, zip(*turns, strict=True), strict=True)
    }
    print(", ".join(f"{name} {rate:.1f}/s" for name, rate in rates.items()), flush=True)
    return rates


def median_ratio(runs: list[dict[str, float]], one: str, other: str) -> float:
    return statistics.median(run[one] / run[other] for run in runs)


def verdict(what: str, value: float, *, most: float = np.inf, least: float = 0) -> bool:
    met = least <= value <= most
    target = f"at most {most:g}" if least == 0 else f"at least {least:g}"
    print(f"{what}: {value:.2f} (target: {target}) {'met' if met else 'MISSED'}")
    return met
