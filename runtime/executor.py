"""A model file that is loaded under its config, and run as Triton's backend for it would run it.

Values are in the shapes that the model sees: Triton's core applies the config's `reshape` before
a call, and again after it.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from triton_parity.core.errors import InputError, ModelError
from triton_parity.core.signature import Array
from triton_parity.core.triton.config import Config
from triton_parity.core.triton.findings import Finding
from triton_parity.runtime import dlpack

# What a model takes and returns: a numpy array, unless an executor converts to another type.
Value = Any
Tensors = dict[str, Value]


class ConfigMismatchError(InputError):
    """A file does not fit its config, so the backend would fail to load it."""

    def __init__(self, findings: Sequence[Finding]) -> None:
        super().__init__(f"{findings[0].message}.", findings[0].fix)
        self.findings = findings


class ForwardError(ModelError):
    """The model's own code raised an error, as opposed to returning something unusable."""


class Executor(ABC):
    """A format's `load` returns one of these. A subclass need only implement `forward`.

    Its values are numpy arrays. For torch tensors, subclass TorchExecutor instead.
    """

    def __init__(self, config: Config, device: str) -> None:
        self.config = config
        self.device = device
        self.optimize = True  # Whether the runtime may spend its first calls on optimising.

    @abstractmethod
    def forward(self, inputs: Mapping[str, Value]) -> Tensors:
        """Run one batch and return every declared output, or raise ModelError."""

    def to_value(self, array: Array) -> Value:
        """Return an input as `forward` takes it. Triton's strings are bytes, and a model's str."""
        if array.dtype.kind not in "OSU":
            return array
        texts = [x.decode(errors="replace") if isinstance(x, bytes) else str(x) for x in array.flat]
        return np.array(texts, dtype=object).reshape(array.shape)

    def to_array(self, value: Value) -> Array:
        """Return an output of `forward` as an array that the caller may keep."""
        array: Array = value
        if not self.is_text(array):
            return array
        return np.array([text.encode() for text in array.flat], dtype=object).reshape(array.shape)

    def from_dlpack(self, tensor: Any) -> Value:
        """Return a server's tensor as `forward` takes it, without a copy if that can be done."""
        return np.from_dlpack(tensor)

    def to_dlpack(self, value: Value) -> Any:
        """Return an output for a server: on the CPU, with C's strides even where a size is 1."""
        return dlpack.capsule_of(value)

    def is_text(self, value: Value) -> bool:
        return bool(value.dtype.hasobject)

    def join(self, values: Sequence[Value]) -> Value:
        """Return one input of several requests as one batch."""
        return np.concatenate(values)

    @staticmethod  # An Identity holds it, and must not keep the weights alive.
    def sharing_cores(shares: int) -> AbstractContextManager[None]:
        """Return a context for running beside other models, if threads would otherwise spin."""
        return nullcontext()

    @property
    def adjustable_threads(self) -> int | None:
        """The number of threads, if a server should lower it while other models are busy."""
        return None

    def set_threads(self, count: int) -> None:  # noqa: B027
        """Change the number of threads. It is called only if there are `adjustable_threads`."""

    def apply_process_settings(self) -> None:  # noqa: B027
        """Apply the config's process-wide parameters. Only a server's own process calls this."""

    def findings(self) -> Iterator[Finding]:
        """Report to the linter what loads, but would fail requests or bind them wrongly."""
        return iter(())

    @property
    def in_training_mode(self) -> bool:
        """Whether the file was saved in training mode, and has layers that depend on the mode."""
        return False

    @property
    def fix_for_mixed_rows(self) -> str:
        """The linter's advice if a sample's output depends on the rest of its batch."""
        return "Save the model in eval mode, or set max_batch_size to 0."

    def execute(self, requests: Sequence[Mapping[str, Value]]) -> list[Tensors | ModelError]:
        """Run a dynamic batch as one forward pass, and give each request its own rows."""
        if not self.config.max_batch_size:
            return [self._try(request) for request in requests]
        outputs = self._try(requests[0] if len(requests) == 1 else self._merge(requests))
        if isinstance(outputs, ModelError):
            return [outputs] * len(requests)
        replies = []
        start = 0
        for request in requests:
            stop = start + len(next(iter(request.values())))
            replies.append(_rows(outputs, start, stop))
            start = stop
        return replies

    def _merge(self, requests: Sequence[Mapping[str, Value]]) -> Tensors:
        return {name: self.join([request[name] for request in requests]) for name in requests[0]}

    def _try(self, inputs: Mapping[str, Value]) -> Tensors | ModelError:
        try:
            return self.forward(inputs)
        except ModelError as error:
            return error


def _rows(outputs: Tensors, start: int, stop: int) -> Tensors | ModelError:
    for name, value in outputs.items():
        if len(value) < stop:
            return ModelError(
                f"output '{name}' has {len(value)} rows, too few to share out over the batch.",
                "Return one row for each sample, or set max_batch_size to 0.",
            )
    return {name: value[start:stop] for name, value in outputs.items()}
