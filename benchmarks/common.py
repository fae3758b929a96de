"""What the benchmarks share: ResNet-20 and the CIFAR-10 test set, published and served."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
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


def verdict(what: str, value: float, *, most: float = np.inf, least: float = 0) -> bool:
    met = least <= value <= most
    target = f"at most {most:g}" if least == 0 else f"at least {least:g}"
    print(f"{what}: {value:.2f} (target: {target}) {'met' if met else 'MISSED'}")
    return met
