"""Time and the client's peak memory of `validate compare`, on 10,000 and on 100,000 samples."""

import os
import sys
from pathlib import Path

import common
import numpy as np

from triton_parity.serve import EmbeddedServer


def measure(repo: Path, url: str, data: Path) -> tuple[float, float]:
    """Seconds, and MiB."""
    words = ["validate", "compare", "pt", "fp16", "--repo", repo, "--url", url, "--data", data]
    seconds, peak = common.time_and_peak(*words)
    return seconds, peak / 2**20


def main() -> None:
    common.start()
    stored, found = dict(np.load(common.DATA)), []
    with common.repository() as repo, EmbeddedServer(repo) as server:
        for copies in (1, 10):
            # An empty cache each time, so that both runs simulate FP16.
            os.environ["TRITON_PARITY_CACHE"] = str(repo.parent / f"cache-{copies}")
            data = repo.parent / f"{copies}.npz"
            np.savez(
                data,
                **{key: np.concatenate([stored[key]] * copies) for key in ("images", "labels")},
            )
            found.append(measure(repo, server.url, data))
            print(f"{copies * 10_000:,} samples: {found[-1][0]:.1f} s, {found[-1][1]:.0f} MiB")
    met = [
        common.verdict("time at ten times the samples", found[1][0] / found[0][0], most=11),
        common.verdict("peak memory at ten times the samples", found[1][1] / found[0][1], most=1.2),
    ]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
