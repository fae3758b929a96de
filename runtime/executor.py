"""A model file that is loaded under its config, and run as Triton's backend for it would run it.

Values are in the shapes that the model sees: Triton's core applies the config's `reshape` before
a call, and again after it.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence

import torch

from triton_parity.core.errors import InputError, ModelError
from triton_parity.core.triton.config import Config
from triton_parity.core.triton.findings import Finding

# A tensor, or the strings of a TYPE_STRING tensor.
TensorValue = torch.Tensor | list[str]
Tensors = dict[str, TensorValue]


class ConfigMismatchError(InputError):
    """A file does not fit its config, so the backend would fail to load it."""

    def __init__(self, findings: Sequence[Finding]) -> None:
        super().__init__(f"{findings[0].message}.", findings[0].fix)
        self.findings = findings


class ForwardError(ModelError):
    """The model's own code raised an error, as opposed to returning something unusable."""


class Executor(ABC):
    """A format's `load` returns one of these. A subclass need only implement `forward`."""

    def __init__(self, config: Config, device: str) -> None:
        self.config = config
        self.device = device
        self.optimize = True  # Whether the runtime may spend its first calls on optimising.

    @abstractmethod
    def forward(self, inputs: Mapping[str, TensorValue]) -> Tensors:
        """Run one batch and return every declared output, or raise ModelError."""

    def apply_process_settings(self) -> None:  # noqa: B027
        """Apply the config's process-wide parameters. Only a server's own process calls this."""

    def findings(self) -> Iterator[Finding]:
        """Report to the linter what loads, but would fail requests or bind them wrongly."""
        return iter(())

    @property
    def in_training_mode(self) -> bool:
        """Whether the file was saved in training mode, and has layers that depend on the mode."""
        return False

    def execute(self, requests: Sequence[Mapping[str, TensorValue]]) -> list[Tensors | ModelError]:
        """Run a dynamic batch as one forward pass, and give each request its own rows."""
        if not self.config.max_batch_size:
            return [self._try(request) for request in requests]
        outputs = self._try(requests[0] if len(requests) == 1 else _merge(requests))
        if isinstance(outputs, ModelError):
            return [outputs] * len(requests)
        replies = []
        start = 0
        for request in requests:
            stop = start + len(next(iter(request.values())))
            replies.append(_rows(outputs, start, stop))
            start = stop
        return replies

    def _try(self, inputs: Mapping[str, TensorValue]) -> Tensors | ModelError:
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


def _merge(requests: Sequence[Mapping[str, TensorValue]]) -> Tensors:
    merged: Tensors = {}
    for name in requests[0]:
        values = [request[name] for request in requests]
        tensors = [value for value in values if isinstance(value, torch.Tensor)]
        strings = [item for value in values if isinstance(value, list) for item in value]
        merged[name] = torch.cat(tensors) if tensors else strings
    return merged
