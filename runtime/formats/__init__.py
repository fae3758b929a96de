"""Model file formats. To add one, define a Format in a file of its own and list it in FORMATS."""

from pathlib import Path

from triton_parity.core.repository.store import Artifact
from triton_parity.core.triton import config as configs
from triton_parity.core.triton.config import Config
from triton_parity.runtime.formats import aoti, onnx, tensorrt_plan, torchscript
from triton_parity.runtime.formats.format import Format

FORMATS = (torchscript.TORCHSCRIPT, tensorrt_plan.PLAN, onnx.ONNX, aoti.AOTI)


def for_config(config: Config, backend: str) -> Format | None:
    """Return the format of the file that `backend` loads under this config, if it is known."""
    fitting = (each for each in FORMATS if each.backend == backend and each.fits_config(config))
    return next(fitting, None)


def for_file(config: Config, path: Path | None) -> Format:
    """Return the format that a config calls for, or else the name of its file."""
    return for_config(config, configs.backend(config)) or for_filename(path.name if path else "")


def is_onnx(artifact: Artifact) -> bool:
    """Return whether a version is served as an ONNX file."""
    return for_file(artifact.config, artifact.path) is onnx.ONNX


def for_filename(name: str) -> Format:
    """Return the format whose files have this name. Any other name is taken for TorchScript."""
    return next((each for each in FORMATS if each.filename == name), torchscript.TORCHSCRIPT)


def named(kind: str) -> Format | None:
    """Return the format with this name, or None for a kind of file that Triton does not serve."""
    return next((each for each in FORMATS if each.name == kind), None)
