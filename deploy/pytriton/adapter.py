"""The best validated variant of a model, in the form that PyTriton binds."""

import importlib.util
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any, Self

import numpy as np

from triton_parity.core import files
from triton_parity.core.errors import InputError, UnavailableError, listing, missing_extra
from triton_parity.core.repository import gate, results, store
from triton_parity.core.repository.store import Artifact, Repository
from triton_parity.core.signature import NUMPY_TYPES
from triton_parity.core.triton import config as configs
from triton_parity.deploy.pytriton.bind_config import ModelConfig, Tensor
from triton_parity.runtime import local
from triton_parity.runtime.formats import FORMATS
from triton_parity.serve.embedded import install
from triton_parity.validate import selection
from triton_parity.validate.selection import Strategy

log = logging.getLogger(__name__)


class TensorType(Enum):
    """What a runner returns: numpy arrays, or torch tensors that stay on the model's device."""

    NUMPY = "numpy"
    TORCH = "torch"


@dataclass(frozen=True)
class Package:
    """A reference model in a repository, with its variants and their stored results.

    Attributes:
        reference: The model that the variants were made from.
        variants: Whether `best` may choose a variant.
    """

    reference: Artifact
    variants: bool = True

    @classmethod
    def load(cls, reference: str = "pt", *, repo: files.StrPath = store.DEFAULT) -> "Package":
        """Return the package of a model in a repository.

        Args:
            reference: The model's `NAME` or `NAME:VERSION`.
            repo: The model repository.
        """
        return cls(Repository(repo).get(reference))

    def best(self, strategy: Strategy | None = None) -> Artifact:
        """Return the fastest model that passed `compare`, or the reference if none is profiled.

        Args:
            strategy: How speed is ranked. By default by throughput and latency together.
        """
        if not self.variants:
            return self.reference
        strategy = strategy or Strategy()
        contenders = selection.contenders(self.reference, strategy)
        stored = results.read(self.reference.repo)
        profiled = any(stored.profile(results.VersionId.of(each.artifact)) for each in contenders)
        if profiled or strategy.latency_budget_ms:
            return selection.best(contenders, strategy)
        if len(contenders) > 1:
            log.warning("Nothing is profiled, so %s is used. Run: validate profile", self.reference)
        return self.reference


class ActivatedRunner:
    """Holds the model between `activate` and `deactivate`, or for a `with` block."""

    def __init__(self, artifact: Artifact, return_type: TensorType) -> None:
        self.artifact, self._return_type = artifact, return_type
        self._model: local.FileRunner | None = None

    def activate(self) -> None:
        """Load the model, unless it is loaded already."""
        backend = configs.backend(self.artifact.config)
        loadable = [each for each in FORMATS if each.load]
        if backend and all(each.backend != backend for each in loadable):
            raise InputError(
                f"The PyTriton adapter runs only {listing(each.description for each in loadable)}, "
                f"and {self.artifact} is for the {backend} backend.",
                "Name another model, or serve this one with: triton-parity serve",
            )
        self._model = self._model or local.open_runner(self.artifact)

    def deactivate(self) -> None:
        self._model = None

    def __enter__(self) -> Self:
        self.activate()
        return self

    def __exit__(self, *_: object) -> None:
        self.deactivate()

    def infer(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Run the model on arrays or tensors by name. With batching, the batch comes first."""
        if self._model is None:
            raise InputError("The runner is not active.", "Call runner.activate() first.")
        tensors = self.artifact.config.input
        names = [each.name for each in tensors if not each.optional or each.name in inputs]
        if set(inputs) != set(names):
            raise InputError(f"The model takes {names}, and was given {list(inputs)}.")
        return self._model.answer(inputs, tensors=self._return_type is TensorType.TORCH)


class PyTritonAdapter:
    """The best model of a package, with everything that PyTriton's `bind` takes.

    Create the adapter before the server: it puts this Python's library on the server's path.

    Args:
        package: The reference and its variants.
        strategy: How the best model is chosen. By default by throughput and latency together.
        runner_return_type: Whether the runner returns numpy arrays or torch tensors.

    Attributes:
        batching: Whether the model takes batches.
        config: The default config, with the model's own batch limit.
        inputs: The input tensors.
        outputs: The output tensors.
        runner: Runs the model. Call `activate` before `infer`.
    """

    def __init__(
        self,
        package: Package,
        strategy: Strategy | None = None,
        runner_return_type: TensorType = TensorType.NUMPY,
    ) -> None:
        gate.refuse_failed(package.reference)
        artifact = package.best(strategy)
        gate.require_deployable(artifact)
        if importlib.util.find_spec("pytriton"):
            _prepare_pytriton()
        self._runner = ActivatedRunner(local.as_served(artifact), TensorType(runner_return_type))
        self._model_config = self._runner.artifact.config
        limit = self._model_config.max_batch_size or ModelConfig.max_batch_size
        self._config = ModelConfig(batching=self.batching, max_batch_size=limit)

    @property
    def batching(self) -> bool:
        return bool(self._model_config.max_batch_size)

    @property
    def config(self) -> ModelConfig:
        return self._config

    @property
    def inputs(self) -> list[Tensor]:
        return list(map(_tensor, self._model_config.input))

    @property
    def outputs(self) -> list[Tensor]:
        return list(map(_tensor, self._model_config.output))

    @property
    def runner(self) -> ActivatedRunner:
        return self._runner

    def bind(self, triton: Any, name: str, config: ModelConfig | None = None) -> None:
        """Check the config, activate the runner, and bind it to a server.

        Args:
            triton: A `pytriton.triton.Triton`.
            name: The name to serve the model under.
            config: A config to use in place of the adapter's own.
        """
        try:
            from pytriton import decorators
        except ImportError:
            raise missing_extra("nvidia-pytriton", "pytriton") from None
        config = config or self._config
        config.check()
        limit = self._model_config.max_batch_size
        if config.batching != self.batching or (self.batching and config.max_batch_size > limit):
            raise InputError(
                f"{self._runner.artifact} was checked for a max_batch_size of {limit}, "
                "which this config exceeds or drops.",
                "Trace it again with another --max-batch-size.",
            )
        self._runner.activate()

        def infer(**inputs: Any) -> dict[str, Any]:
            # PyTriton can send only numpy arrays.
            outputs = self._runner.infer(inputs)
            return {k: v.cpu().numpy() if hasattr(v, "cpu") else v for k, v in outputs.items()}

        decorate = decorators.batch if self.batching else decorators.sample
        triton.bind(name, decorate(infer), self.inputs, self.outputs, config=config)


def _prepare_pytriton() -> None:
    if not np.__version__.startswith("1."):
        raise UnavailableError(
            f"Under numpy {np.__version__}, PyTriton silently corrupts every tensor.",
            "Run, on Python 3.12 or older: pip install 'numpy<2'",
        )
    # By default PyTriton's server loads the system's libpython, which breaks pyenv and conda.
    folders = list(filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)))
    libpython = install.libpython_folder()
    if libpython and str(libpython) not in folders:
        os.environ["LD_LIBRARY_PATH"] = os.pathsep.join([str(libpython), *folders])


def _tensor(tensor: Any) -> Tensor:
    dtype = NUMPY_TYPES[configs.type_name(tensor)]
    return Tensor(tuple(tensor.dims), dtype, tensor.name, getattr(tensor, "optional", False))
