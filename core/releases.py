"""What NVIDIA's monthly Triton images hold, as far as it decides whether a model loads."""

import re
from dataclasses import dataclass

from triton_parity.core.errors import InputError

DEFAULT = "26.10"
# Some images, and their torch.
_TORCH = {
    "22.10": (1, 13),
    "23.10": (2, 1),
    "24.01": (2, 2),
    "24.04": (2, 3),
    "24.07": (2, 4),
    "24.10": (2, 5),
    "25.01": (2, 6),
    "25.03": (2, 7),
    "25.06": (2, 8),
    "25.09": (2, 9),
    "25.11": (2, 10),
    "26.08": (2, 14),
    "26.10": (2, 15),
}
_ENGINE_ABI = {"26.08": "9", "26.10": "10"}
_TENSORRT = {"26.10": "11.4"}


@dataclass(frozen=True, order=True)
class Release:
    tag: str

    @classmethod
    def parse(cls, text: str) -> "Release":
        if not (match := re.fullmatch(r"r?([0-9]{2}\.[0-9]{2})(-py3)?", text.strip())):
            raise InputError(
                f"'{text}' is no Triton release.", f"Write the image's tag, as in {DEFAULT}."
            )
        return cls(match[1])

    def __str__(self) -> str:
        return self.tag

    @property
    def newest_torch(self) -> tuple[int, int] | None:
        """A bound from above: that of this image, or of the next one that is known."""
        return next((version for tag, version in _TORCH.items() if tag >= self.tag), None)

    @property
    def python(self) -> str:
        return "3.12" if self.tag >= "24.11" else "3.10" if self.tag >= "23.06" else "3.8"

    @property
    def engine_abi(self) -> str | None:
        return _ENGINE_ABI.get(self.tag)

    @property
    def tensorrt(self) -> str | None:
        return _TENSORRT.get(self.tag)
