"""The peak memory of `validate compare --local` on tiny models whose outputs are large.

A number on the command line limits the samples, for a quick look.
"""

import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import common
import numpy as np
import torch
from torch import nn

MAX_BATCH_SIZE = 8
TARGET_GB = 2


def language_model() -> nn.Module:
    """Logits of 128 x 32,000 for 128 tokens."""
    return nn.Sequential(nn.Embedding(100, 16), nn.Linear(16, 32_000))


def segmenter() -> nn.Module:
    """A map of 21 x 512 x 512 for an image of that size."""
    return nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 21, 1))


def peak_gb(factory: Callable[[], nn.Module], samples: np.ndarray, shape: str) -> float:
    name = factory.__name__
    with tempfile.TemporaryDirectory() as folder:
        repo, data, weights = (Path(folder, each) for each in ("models", "data.npy", "weights.pt"))
        os.environ["TRITON_PARITY_CACHE"] = str(Path(folder, "cache"))
        np.save(data, samples)
        torch.save(factory().state_dict(), weights)
        common.tool(
            *("convert", "trace", f"{__file__}:{name}", "--weights", weights, "--repo", repo),
            *("--max-batch-size", MAX_BATCH_SIZE, "--input-shape", shape),
        )
        common.tool("convert", "fp16", "--repo", repo)
        seconds, peak = common.time_and_peak(
            "validate", "compare", "pt", "fp16", "--local", "--repo", repo, "--data", data
        )
    print(f"{name}, {len(samples)} samples: {seconds:.1f} s, {peak / 1e9:.2f} GB", flush=True)
    return peak / 1e9


def main() -> None:
    limit = int(sys.argv[1]) if sys.argv[1:] else None
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    tokens = rng.integers(100, size=(200, 128))[:limit]
    images = rng.standard_normal((64, 3, 512, 512), np.float32)[:limit]
    logits = peak_gb(language_model, tokens, "128:int64:0..99")
    maps = peak_gb(segmenter, images, "3,512,512")
    met = [
        common.verdict("peak GB, logits of 128 x 32,000", logits, most=TARGET_GB),
        common.verdict("peak GB, maps of 21 x 512 x 512", maps, most=TARGET_GB),
    ]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
