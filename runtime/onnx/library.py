"""Importing the libraries of the `onnx` extra. All other code imports them through this module."""

import importlib
import os
from typing import Any

from triton_parity.core.errors import missing_extra


def load(module: str) -> Any:
    """Import onnx, onnxscript, onnxruntime or one of their submodules, with telemetry off."""
    # ONNX Runtime reports its first event while it is imported, before any call could stop it.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = (error.name or module).partition(".")[0]
        raise missing_extra(package, "onnx") from None
