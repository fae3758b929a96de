"""Runners in this process: `open_runner` for a published model, ModuleRunner for a module.

torch is imported only for a model that needs it.
"""

import math
import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from triton_parity.core.errors import (
    InputError,
    ModelError,
    UnavailableError,
    is_out_of_memory,
    last_line,
)
from triton_parity.core.repository import model_files
from triton_parity.core.repository.store import Artifact
from triton_parity.core.signature import Array, Arrays, Signature, fits, reshape_sizes
from triton_parity.core.triton import config as configs
from triton_parity.core.triton.config import Config
from triton_parity.runtime import formats
from triton_parity.runtime.executor import Executor
from triton_parity.runtime.runner import Identity, exchange

if TYPE_CHECKING:
    from triton_parity.runtime.jit.script_io import Script


def device_for(config: Config, path: Path | None = None) -> str:
    """Return the GPU if the model's library finds one, and the config does not ask for the CPU."""
    on_gpu = not configs.is_cpu_only(config) and formats.for_file(config, path).finds_gpu()
    return "cuda" if on_gpu else "cpu"


def failure(identity: Identity | str, cause: str, hint: str = "") -> UnavailableError:
    if is_out_of_memory(cause):
        hint = "Free some memory, or lower the model's batch limit."
        return UnavailableError(f"{identity} ran out of memory: {cause}", hint)
    return ModelError(f"{identity} failed: {cause}", hint)


def open_runner(
    artifact: Artifact,
    device: str | None = None,
    *,
    instead: "Path | Script | None" = None,
    optimize: bool = True,
) -> "FileRunner":
    """Open a model of a repository in this process, whatever its format.

    `device` defaults to the GPU, if there is one and the config does not ask for the CPU. `instead`
    is run in place of the artifact's own file. `optimize` lets the runtime spend its first calls on
    optimising, which pays only over many batches.
    """
    device = device or device_for(artifact.config, artifact.path)
    executor: Executor
    try:
        if instead is None or isinstance(instead, Path):
            executor = load_executor(artifact.config, instead or artifact.path, device)
        else:
            from triton_parity.runtime.jit.executor import TorchScriptExecutor

            executor = TorchScriptExecutor(artifact.config, instead, device)
    except InputError as error:
        raise InputError(f"{artifact} does not load: {error.message}", error.hint) from None
    executor.optimize = optimize
    digest = model_files.sha256(artifact.path) if instead is None else None
    return FileRunner(artifact, executor, digest)


def load_executor(config: Config, path: Path, device: str) -> Executor:
    """Load a model file with the format that its config, or else its name, calls for."""
    backend = configs.backend(config)
    file_format = formats.for_file(config, path)
    if file_format.load is None or backend not in (file_format.backend, ""):
        raise InputError(
            f"it needs the {backend or file_format.backend} backend, which cannot run in process.",
            "Compare it on a server: drop --local.",
        )
    return file_format.load(config, path, device)


def as_served(artifact: Artifact) -> Artifact:
    """Return an artifact with the tensors that its backend adds to a config that lacks them."""
    config = artifact.config
    if (config.input and config.output) or not artifact.path.is_file():
        return artifact
    if not formats.for_file(config, artifact.path).completes_config:
        return artifact
    return replace(artifact, config=open_runner(artifact, "cpu").executor.config)


class FileRunner:
    """A model of a repository, run through its config as the server would run it."""

    def __init__(self, artifact: Artifact, executor: Executor, sha256: str | None) -> None:
        self.executor = executor
        known = artifact.manifest.signature if artifact.manifest else None
        self.signature = configs.signature_of(executor.config, known)
        self.identity = Identity(
            artifact.name,
            str(artifact.version),
            device="cpu" if executor.device == "cpu" else "gpu",
            sha256=sha256,
            artifact=artifact,
            # The reference is weak, so that dropping the runner frees its weights at once.
            loaded_file=weakref.ref(self) if sha256 else None,
            sharing_cores=executor.sharing_cores if executor.device == "cpu" else None,
        )

    def run(self, inputs: Arrays) -> dict[str, Array]:
        return exchange(self.executor.config, self.signature, inputs, self.answer)

    def answer(self, request: Mapping[str, Any], *, tensors: bool = False) -> dict[str, Any]:
        """Run one request in the config's shapes, applying its `reshape` as Triton's core does.

        With `tensors`, the outputs are tensors on the model's device, and not arrays.
        """
        config = self.executor.config
        values = {}
        for tensor in config.input:
            if tensor.optional and tensor.name not in request:
                continue
            given = _reshape_input(request[tensor.name], tensor, config)
            values[tensor.name] = self.executor.to_value(given)
        (reply,) = self.executor.execute([values])
        if isinstance(reply, ModelError):
            raise failure(self.identity, reply.message, reply.hint)
        outputs = {}
        for tensor in config.output:
            value = reply[tensor.name]
            is_tensor = tensors and not self.executor.is_text(value)
            output = _as_tensor(value) if is_tensor else self.executor.to_array(value)
            outputs[tensor.name] = _reshape_output(output, tensor, config)
        return outputs


def _as_tensor(value: Any) -> Any:
    import torch

    return torch.as_tensor(value)


def _split_batch(shape: tuple[int, ...], config: Config) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return a shape's batch dimension, which is empty for an unbatched model, and the rest."""
    return (shape[:1], shape[1:]) if config.max_batch_size else ((), shape)


def _reshape_input(value: Any, tensor: Any, config: Config) -> Any:
    batch, sample = _split_batch(tuple(value.shape), config)
    dims = tuple(tensor.dims)
    if not fits(sample, dims):
        declared = [-1, *dims] if config.max_batch_size else list(dims)
        raise InputError(f"'{tensor.name}' has the shape {list(value.shape)}, not {declared}.")
    return value.reshape(batch + reshape_sizes(sample, dims, configs.model_dims(tensor)))


def _reshape_output(value: Any, tensor: Any, config: Config) -> Any:
    if not tensor.HasField("reshape"):
        return value
    batch, sample = _split_batch(tuple(value.shape), config)
    dims, model_dims = tuple(tensor.dims), configs.model_dims(tensor)
    if fits(sample, model_dims):
        return value.reshape(batch + reshape_sizes(sample, model_dims, dims))
    return value.reshape(batch + dims) if math.prod(sample) == math.prod(dims) else value


class ModuleRunner:
    """A callable that takes the signature's inputs in order and returns its outputs in order."""

    def __init__(
        self, module: Callable[..., Any], signature: Signature, name: str, device: str = "cpu"
    ) -> None:
        self._module, self._device = module, device
        self.signature = signature
        self.identity = Identity(name, device="cpu" if device == "cpu" else "gpu")

    def run(self, inputs: Arrays) -> dict[str, Array]:
        import torch

        from triton_parity.runtime.jit import script_io

        arguments = [
            script_io.to_torch(inputs[s.name] if s.batch_axis else inputs[s.name][0], self._device)
            for s in self.signature.inputs
        ]
        try:
            # Unoptimised, since the JIT would spend longer profiling each shape than running it.
            with torch.no_grad(), script_io.optimizing(False):
                returned = self._module(*arguments)
        except Exception as error:  # The user's code can raise anything.
            raise failure(self.identity, last_line(error)) from error
        values = returned if isinstance(returned, tuple) else (returned,)
        return {
            spec.name: script_io.to_numpy(value if spec.batch_axis else value[None])
            for spec, value in zip(self.signature.outputs, values, strict=False)
        }
