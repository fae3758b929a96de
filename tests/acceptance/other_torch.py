"""Other releases of torch, each in a folder of its own that goes in front on PYTHONPATH."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from filelock import FileLock

FOLDER = Path(sys.prefix, "other-torch")
_TENSORRT = [
    f"tensorrt-rtx{part}==1.4.0.76" for part in ("", "-cu13", "-cu13-bindings", "-cu13-libs")
]
PACKAGES = {
    "2.11": ["torch==2.11.0", "torchvision==0.26.0", "torch-tensorrt-rtx==2.11.0", *_TENSORRT],
    "2.12": ["torch==2.12.1", "torchvision==0.27.1", "torch-tensorrt-rtx==2.12.1", *_TENSORRT],
    # No Torch-TensorRT is published for this one. It links against a newer NVSHMEM.
    "2.15": ["torch==2.15.0", "torchvision==0.29.2", "nvidia-nvshmem-cu13==3.7.2"],
    # No torch: only the first TensorRT-RTX that builds INT8 convolutions.
    "rtx-1.7": [each.replace("1.4.0.76", "1.7.1.116") for each in _TENSORRT],
}


def search_path(release):
    """The PYTHONPATH that gives this release. Skips the test if it cannot be installed."""
    folder = FOLDER / release
    FOLDER.mkdir(exist_ok=True)
    with FileLock(FOLDER / f"{release}.lock"):
        if not folder.exists():
            _install(release, folder)
    return str(folder)


def _install(release, folder):
    # CUDA's libraries are several GB and never called here, so this environment's are shared.
    cuda_libraries = Path(torch.__file__).parents[1] / "nvidia"
    if not cuda_libraries.is_dir():
        pytest.skip(f"torch {release} needs the CUDA libraries of a CUDA build of torch")
    partial = folder.with_name(f"{release}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    options = ["--quiet", "--no-deps", "--no-compile", "--target", partial]
    done = subprocess.run(
        [sys.executable, "-m", "pip", "install", *options, *PACKAGES[release]],
        # Constraints are for the main environment, whose torch they pin.
        env=os.environ | {"PIP_CONSTRAINT": os.devnull},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        pytest.skip(f"pip cannot install torch {release}: {done.stderr.strip()[-300:]}")
    # In TensorRT-RTX 1.4 this package imports a module that is not shipped. Torch-TensorRT 2.11
    # looks into it, if it is there.
    shutil.rmtree(partial / "tensorrt_rtx" / "plugin", ignore_errors=True)
    (partial / "nvidia").mkdir(exist_ok=True)
    for library in cuda_libraries.iterdir():
        link = partial / "nvidia" / library.name
        if not link.exists():
            link.symlink_to(library)
    partial.rename(folder)
