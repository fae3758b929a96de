"""The base of the executors whose models take torch tensors."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from triton_parity.core.signature import Array
from triton_parity.runtime.executor import Executor
from triton_parity.runtime.jit import script_io

# A tensor, or the strings of a TYPE_STRING tensor.
TensorValue = torch.Tensor | list[str]


def to_value(array: Array | torch.Tensor, device: str) -> TensorValue:
    """Return a copy, since a model may write into its input."""
    if isinstance(array, torch.Tensor):
        return array.to(device, copy=True)
    if array.dtype.kind in "OSU":
        texts = (
            item.decode(errors="replace") if isinstance(item, bytes) else item
            for item in array.flat
        )
        return [str(text) for text in texts]
    return script_io.to_torch(array, device)


class TorchExecutor(Executor):
    """`forward` takes and returns TensorValues. The tensors are on the executor's device."""

    def to_value(self, array: Array | torch.Tensor) -> TensorValue:
        return to_value(array, self.device)

    def to_array(self, value: TensorValue) -> Array:
        if isinstance(value, list):
            return np.array([item.encode() for item in value], dtype=object)
        return script_io.to_numpy(value)

    def from_dlpack(self, tensor: Any) -> torch.Tensor:
        return torch.utils.dlpack.from_dlpack(tensor).to(self.device)

    def to_dlpack(self, value: torch.Tensor) -> torch.Tensor:
        return torch.empty(value.shape, dtype=value.dtype).copy_(value.detach())

    def is_text(self, value: TensorValue) -> bool:
        return isinstance(value, list)

    def join(self, values: Sequence[TensorValue]) -> TensorValue:
        tensors = [value for value in values if isinstance(value, torch.Tensor)]
        strings = [item for value in values if isinstance(value, list) for item in value]
        return torch.cat(tensors) if tensors else strings

    @staticmethod
    def sharing_cores(shares: int) -> AbstractContextManager[None]:
        return script_io.sharing_cores(shares)

    @property
    def adjustable_threads(self) -> int | None:
        return torch.get_num_threads() if self.device == "cpu" else None

    def set_threads(self, count: int) -> None:
        torch.set_num_threads(count)
