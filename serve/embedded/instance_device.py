"""The device of one model instance in the embedded server."""

import torch

from triton_parity.core.errors import UnavailableError

# The oldest driver that supports each major version of CUDA.
_DRIVERS = {"12": 525, "13": 580}


def select(kind: str, index: int) -> str:
    """Make the device that Triton chose the current one, and return torch's name for it.

    A GPU that torch cannot use is an error. If the model ran on the CPU instead, it would still
    be reported as on a GPU, and be judged with TF32's looser tolerances.
    """
    if kind != "GPU":
        return "cpu"
    if not torch.cuda.is_available():
        raise UnavailableError(
            f"Triton chose GPU {index}, and torch {torch.__version__} cannot use it: {_cause()}.",
            "Install a driver and a torch that fit each other. Or use the CPU: `serve --cpu`, or "
            "CUDA_VISIBLE_DEVICES='' with --start-server.",
        )
    # Torch-TensorRT loads an engine onto the current device, whatever map_location says.
    torch.cuda.set_device(index)
    return f"cuda:{index}"


def _cause() -> str:
    cuda = torch.version.cuda
    if cuda is None:
        return "it is built without CUDA"
    driver = _DRIVERS.get(cuda.partition(".")[0])
    needed = f"NVIDIA driver {driver} or later" if driver else "an NVIDIA driver that supports it"
    return f"it is built for CUDA {cuda}, which needs {needed}"
