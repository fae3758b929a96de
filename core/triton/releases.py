"""The library versions in NVIDIA's monthly Triton images that decide whether a model loads."""

import re
from dataclasses import dataclass
from typing import TypeVar

from triton_parity.core.errors import InputError

T = TypeVar("T")

DEFAULT = "26.10"
# Nothing is claimed about the torch, the ABI or the TensorRT of a later image.
_NEWEST_KNOWN = "26.10"

# The version of torch in some of the images.
_TORCH = {
    "22.10": (1, 13),
    "23.10": (2, 1),
    "24.01": (2, 2),
    "24.04": (2, 3),
    "24.07": (2, 4),
    "24.10": (2, 5),
    "25.01": (2, 6),
    "25.04": (2, 7),
    "25.06": (2, 8),
    "25.10": (2, 9),
    "26.01": (2, 10),
    "26.03": (2, 11),
    "26.05": (2, 12),
    "26.07": (2, 13),
    "26.09": (2, 14),
    "26.10": (2, 15),
}

# In each of these three tables, a value holds from its image until the next entry.
_PYTHON_SINCE = {"23.05": "3.10", "24.11": "3.12"}
# ABI_VERSION in core/runtime/runtime.h, on Torch-TensorRT's release/ngc/YY.MM branches.
_ENGINE_ABI_SINCE = {
    "21.10": "3",
    "23.01": "4",
    "24.02": "5",
    "24.10": "6",
    "25.04": "7",
    "26.02": "8",
    "26.06": "9",
    "26.09": "10",
}
_TENSORRT_MAJOR_SINCE = {"21.10": "8", "24.05": "10", "26.06": "11"}

# The images whose TensorRT is known to its minor version.
_TENSORRT = {
    "25.03": "10.9",
    "25.06": "10.11",
    "25.12": "10.14",
    "26.03": "10.16",
    "26.05": "10.16",
    "26.06": "11.0",
    "26.10": "11.4",
}


@dataclass(frozen=True)
class OnnxLimits:
    """The highest opset and IR version that a version of ONNX Runtime loads."""

    opset: int
    ir_version: int


# What an image loads for certain, from its tag until the next entry. The entries before 24.10
# are cautious ones that were not tried, and neither was the highest opset of 26.02.
_ONNX_SINCE = {
    "21.10": OnnxLimits(15, 8),
    "23.10": OnnxLimits(19, 9),
    "24.10": OnnxLimits(21, 10),
    "26.02": OnnxLimits(21, 13),
    "26.07": OnnxLimits(26, 13),
}
# What no image up to this tag exceeds: the limits of ONNX Runtime 1.19.2, 1.27 and 1.32.
_ONNX_UNTIL = {
    "24.10": OnnxLimits(21, 10),
    "26.07": OnnxLimits(26, 13),
    _NEWEST_KNOWN: OnnxLimits(28, 14),
}


def with_tensorrt(version: str) -> list["Release"]:
    """Return the images that are known to have this version of TensorRT, newest first."""
    tags = [tag for tag, own in _TENSORRT.items() if f"{version}.".startswith(f"{own}.")]
    return [Release(tag) for tag in sorted(tags, reverse=True)]


@dataclass(frozen=True, order=True)
class Release:
    """A monthly image, named by its tag: `26.10`."""

    tag: str

    @classmethod
    def parse(cls, text: str) -> "Release":
        match = re.fullmatch(r"r?([0-9]{2}\.[0-9]{2})(-py3)?", text.strip())
        if not match:
            message = f"'{text}' is no Triton release."
            raise InputError(message, f"Write the image's tag, as in {DEFAULT}.")
        return cls(match[1])

    def __str__(self) -> str:
        return self.tag

    @property
    def newest_torch(self) -> tuple[int, int] | None:
        """An upper bound on the image's torch: its own version, or the next known image's."""
        return next((version for tag, version in _TORCH.items() if tag >= self.tag), None)

    @property
    def python(self) -> str:
        """The version of the image's Python. A later image is assumed to keep the last one."""
        return self._look_up(_PYTHON_SINCE) or "3.8"

    @property
    def engine_abi(self) -> str | None:
        return self._look_up(_ENGINE_ABI_SINCE) if self.tag <= _NEWEST_KNOWN else None

    @property
    def tensorrt(self) -> str | None:
        """As much of the version of the image's TensorRT as is known: `11.4`, `10`, or None."""
        if self.tag > _NEWEST_KNOWN:
            return None
        return _TENSORRT.get(self.tag) or self._look_up(_TENSORRT_MAJOR_SINCE)

    @property
    def onnx_limits(self) -> tuple[OnnxLimits, OnnxLimits | None]:
        """What the image's ONNX Runtime loads for certain, and at most (None if not known)."""
        surely = self._look_up(_ONNX_SINCE) or _ONNX_SINCE[min(_ONNX_SINCE)]
        return surely, next((most for tag, most in _ONNX_UNTIL.items() if tag >= self.tag), None)

    def onnx_opset(self, preferred: int) -> int:
        """Return `preferred`, or the highest opset below it that the image is sure to load."""
        return min(preferred, self.onnx_limits[0].opset)

    def _look_up(self, since: dict[str, T]) -> T | None:
        """Return the value of the latest entry that is no newer than this image."""
        earlier = [tag for tag in since if tag <= self.tag]
        return since[max(earlier)] if earlier else None
