"""Loading TorchScript, and moving values between numpy and torch."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from triton_parity.core import thread_warnings
from triton_parity.core.errors import InputError, UnavailableError, first_line
from triton_parity.core.precision import Precision
from triton_parity.core.signature import Array
from triton_parity.core.triton.libtorch_rules import Argument
from triton_parity.runtime import free_memory, user_without_account
from triton_parity.runtime.formats import archives, detect
from triton_parity.runtime.formats.tensorrt_engine import HOLDS_AN_ENGINE

Script = Any  # torch.jit.ScriptModule, nearly all of whose attributes are made at run time.
ENGINE_CLASS = "torch.classes.tensorrt.Engine"

TORCH_TYPES = {
    "BOOL": torch.bool,
    "UINT8": torch.uint8,
    "INT8": torch.int8,
    "INT16": torch.int16,
    "INT32": torch.int32,
    "INT64": torch.int64,
    "FP16": torch.float16,
    "FP32": torch.float32,
    "FP64": torch.float64,
}
# Silences the deprecation warning that torch.jit gives at every call.
quiet = thread_warnings.ignored
optimizing = torch.jit._fuser.optimized_execution
TYPE_NAMES = {dtype: name for name, dtype in TORCH_TYPES.items()}


@contextmanager
def sharing_cores(shares: int = 2) -> Iterator[None]:
    """Divide torch's threads, for work beside other work. Too many would spin on each other.

    This applies to the calling thread, and to those that first use torch within the block.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(max(1, threads // shares))
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def identifier(word: str) -> str:
    """Return `word` as an ASCII identifier: TorchScript cannot load other class or module names."""
    return re.sub(r"\W|^(?=\d)", "_", word, flags=re.ASCII)


def torch_type(precision: Precision) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, precision.dtype.name)
    return dtype


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def load(path: Path, device: str = "cpu") -> Script:
    detect.require_torchscript(path)
    if archives.code_mentions(path, ENGINE_CLASS):
        _load_engine_runtime(path, device)
    if archives.uses_torchvision(path):
        import torchvision  # noqa: F401
    try:
        with quiet():
            return torch.jit.load(path, map_location=device)
    except (RuntimeError, ValueError, IndexError) as error:
        raise InputError(
            f"torch {torch.__version__} cannot load {path}: {first_line(error)}",
            "If a newer torch or a custom operator made it, convert it again with this one.",
        ) from None


def _load_engine_runtime(path: Path, device: str) -> None:
    problem = f"{path} {HOLDS_AN_ENGINE}, which needs a GPU and Torch-TensorRT"
    hint = "Serve it in NVIDIA's image: triton-parity serve --engine compose"
    if device == "cpu":
        raise UnavailableError(f"{problem}; this would run it on the CPU.", hint)
    try:
        with user_without_account.named_user():
            import torch_tensorrt  # noqa: F401
    except Exception as error:  # It raises a bare Exception when its libraries are missing.
        raise UnavailableError(f"{problem}: {first_line(error)}", hint) from None


def save(module: Script, path: Path) -> None:
    """Save through a Python file, so that a full disk is an OSError and not a C++ assertion."""
    with quiet():
        path.write_bytes(module.save_to_buffer())


def reload(module: Script) -> Script:
    with quiet():
        return torch.jit.load(io.BytesIO(module.save_to_buffer()), map_location="cpu")


def arguments(module: Script) -> list[Argument]:
    if not module._c._has_method("forward"):
        raise InputError("The TorchScript file has no forward() method.")
    return [
        Argument(argument.name, argument.type.kind(), argument.type.annotation_str)
        for argument in module.forward.schema.arguments[1:]
    ]


def to_torch(array: Array, device: str = "cpu") -> torch.Tensor:
    """Return a copy, since a model may write into its input."""
    return torch.from_numpy(np.array(array, order="C")).to(device)


def to_numpy(tensor: torch.Tensor) -> Array:
    """Return a contiguous copy, made in one step, since a model may reuse its output."""
    if tensor.device.type != "cpu":
        return tensor.detach().contiguous().cpu().numpy()
    array: Array = tensor.detach().numpy().copy(order="C")
    free_memory.release_if_large(array.nbytes)
    return array
