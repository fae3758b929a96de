"""The one protocol: named arrays in, named arrays out. Nothing here imports torch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from triton_parity.core.datasets.batches import join_arrays
from triton_parity.core.errors import InputError
from triton_parity.core.repository.manifest import Manifest
from triton_parity.core.repository.store import Artifact
from triton_parity.core.signature import Array, Arrays, Signature, carry, fits
from triton_parity.core.triton import config as configs
from triton_parity.core.triton.config import Config

IN_PROCESS = "in process"


@dataclass(frozen=True)
class Identity:
    """What answered. `device` is cpu, gpu or unknown.

    `artifact` is the local copy, where one is known to be the same model. `concurrency` is how many
    calls it takes to keep the model busy. `timed` is false where timing a call would say nothing.
    """

    name: str
    version: str | None = None
    location: str = IN_PROCESS
    device: str = "unknown"
    sha256: str | None = None
    artifact: Artifact | None = None
    concurrency: int = 1
    timed: bool = True

    @property
    def manifest(self) -> Manifest | None:
        return self.artifact.manifest if self.artifact else None

    @property
    def is_eager(self) -> bool:
        return self.location == IN_PROCESS and self.version is None

    def __str__(self) -> str:
        return f"{self.name}:{self.version}" if self.version else self.name


class Runner(Protocol):
    """A model that can be asked. `run` may be called from several threads at once."""

    @property
    def signature(self) -> Signature: ...

    @property
    def identity(self) -> Identity: ...

    def run(self, inputs: Arrays) -> dict[str, Array]:
        """Answer up to `signature.batch_limit` samples, which the first dimension counts."""


def count_samples(arrays: Arrays) -> int:
    return len(next(iter(arrays.values())))


def rows(arrays: Arrays, which: slice | list[int]) -> dict[str, Array]:
    return {name: array[which] for name, array in arrays.items()}


def run_all(runner: Runner, inputs: Arrays) -> dict[str, Array]:
    """Answer any number of samples."""
    step, total = runner.signature.batch_limit, count_samples(inputs)
    if total <= step:
        return runner.run(inputs)
    parts = [runner.run(rows(inputs, slice(at, at + step))) for at in range(0, total, step)]
    return join_arrays(parts)


def exchange(
    config: Config, signature: Signature, inputs: Arrays, send: Callable[[Arrays], Arrays]
) -> dict[str, Array]:
    """Call `send` with the shapes of a Triton request, and give its reply a sample dimension.

    An output whose shape is not the config's is handed on as it came, for the caller to judge.
    """
    count = count_samples(inputs)
    if count > signature.batch_limit:
        raise InputError(f"The model takes {signature.batch_limit} samples at most, not {count}.")
    tensors = {tensor.name: tensor for tensor in config.input}
    request = {}
    for spec in signature.inputs:
        array, tensor = inputs[spec.name], tensors[spec.name]
        if config.max_batch_size:
            request[spec.name] = array if spec.shape else array.reshape(count, 1)
        elif spec.batch_axis:
            shape = carry(array.shape, configs.model_dims(tensor), tuple(tensor.dims))
            request[spec.name] = array.reshape(shape)
        else:
            request[spec.name] = array[0]
    reply = send(request)
    outputs = {}
    for spec, tensor in zip(signature.outputs, config.output, strict=True):
        if spec.name not in reply:
            continue
        array, dims = reply[spec.name], tuple(tensor.dims)
        if config.max_batch_size:
            array = array[:, 0] if not spec.shape and array.shape[1:] == (1,) else array
        elif spec.batch_axis and fits(array.shape, dims):
            array = array.reshape(carry(array.shape, dims, configs.model_dims(tensor)))
        elif array.shape[:1] != (1,) or not fits(array.shape[1:], spec.shape):
            array = array[None]
        outputs[spec.name] = array
    return outputs
