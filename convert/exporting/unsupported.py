"""What keeps a model from becoming a program or an engine."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from triton_parity.core.errors import RefusedError

EXPORT_ADVICE = (
    "This is a limit of triton-parity's export, not of TensorRT, ONNX or AOTInductor. "
    "The model can still be served as it is, or after `convert freeze`."
)
_SHOWN = 20


@dataclass(frozen=True)
class Unsupported:
    """An operator that does not reach the engine.

    `module` is the model's class for an operator of its own forward(). `stage` is `tensorrt` where
    TensorRT's side rejected the operator, and `export` where this tool's export failed before that.
    """

    operator: str
    module: str
    reason: str = ""
    stage: Literal["tensorrt", "export"] = "tensorrt"

    def __str__(self) -> str:
        module = f" in module '{self.module}'" if self.module else ""
        reason = f" ({self.reason})" if self.reason else ""
        return f"{self.operator}{module}{reason}"


def lines(operators: Sequence[Unsupported]) -> str:
    """Return the first operators as indented lines, to follow a colon."""
    return "".join(f"\n  {each}" for each in operators[:_SHOWN])


class UnsupportedError(RefusedError):
    """The model cannot be exported as one fixed graph."""

    def __init__(self, operators: Sequence[Unsupported]) -> None:
        super().__init__(f"The model could not be exported:{lines(operators)}", EXPORT_ADVICE)
        self.operators = tuple(operators)

    @classmethod
    def of(cls, operator: str, reason: str, module: str = "") -> "UnsupportedError":
        return cls([Unsupported(operator, module, reason, stage="export")])
