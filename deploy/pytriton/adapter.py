"""The best validated variant of a model, in the form that PyTriton binds."""

import importlib.util
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from triton_parity.core import files
from triton_parity.core.errors import InputError, UnavailableError, missing_extra
from triton_parity.core.repository import results, store
from triton_parity.core.repository.store import Artifact, Repository
from triton_parity.core.signature import NUMPY_TYPES
from triton_parity.core.triton import config as configs
from triton_parity.deploy.pytriton.bind_config import ModelConfig, Tensor
from triton_parity.serve.embedded import install
from triton_parity.validate import selection
from triton_parity.validate.selection import Strategy

if TYPE_CHECKING:
    from triton_parity.runtime.local import FileRunner

log = logging.getLogger(__name__)


class TensorType(Enum):
    NUMPY = "numpy"
    TORCH = "torch"


@dataclass(frozen=True)
class Package:
    """A reference in a repository, with its variants and their stored results.

    Without `variants`, the reference stands alone.
    """

    reference: Artifact
    variants: bool = True

    @classmethod
    def load(cls, reference: str = "pt", *, repo: files.StrPath = store.DEFAULT) -> "Package":
        return cls(Repository(repo).get(reference))

    def best(self, strategy: Strategy | None = None) -> Artifact:
        """Only a variant that passed `compare` can win. With no profiles, the reference does."""
        if not self.variants:
            return self.reference
        field = selection.contenders(self.reference, strategy or Strategy())
        noted = results.read(self.reference.repo)
        measured = any(noted.profile(results.VersionId.of(each.artifact)) for each in field)
        if measured or (strategy and strategy.latency_budget_ms):
            return selection.best(field, strategy or Strategy())
        if len(field) > 1:
            log.warning("Nothing is profiled, so %s is used. Run: validate profile", self.reference)
        return self.reference


class ActivatedRunner:
    """Holds the model between `activate` and `deactivate`, or for a `with` block."""

    def __init__(self, artifact: Artifact, return_type: TensorType) -> None:
        self.artifact, self._return_type = artifact, return_type
        self._model: FileRunner | None = None

    def activate(self) -> None:
        from triton_parity.runtime.local import open_runner

        self._model = self._model or open_runner(self.artifact)

    def deactivate(self) -> None:
        self._model = None

    def __enter__(self) -> Self:
        self.activate()
        return self

    def __exit__(self, *_: object) -> None:
        self.deactivate()

    def infer(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Arrays or tensors by name, shaped as the adapter's `inputs` with any batch in front."""
        if self._model is None:
            raise InputError("The runner is not active.", "Call runner.activate() first.")
        names = [tensor.name for tensor in self.artifact.config.input]
        if set(inputs) != set(names):
            raise InputError(f"The model takes {names}, and was given {list(inputs)}.")
        return self._model.answer(inputs, tensors=self._return_type is TensorType.TORCH)


class PyTritonAdapter:
    """The default strategy wants the best throughput and the least latency.

    With TensorType.TORCH the runner returns tensors, which stay on the model's device. Make
    the adapter before the server: it puts this Python's library on the server's path.
    """

    def __init__(
        self,
        package: Package,
        strategy: Strategy | None = None,
        runner_return_type: TensorType = TensorType.NUMPY,
    ) -> None:
        if importlib.util.find_spec("pytriton"):
            _prepare_pytriton()
        self._runner = ActivatedRunner(package.best(strategy), TensorType(runner_return_type))
        self._source = self._runner.artifact.config
        self._config = ModelConfig(
            self.batching, self._source.max_batch_size or ModelConfig.max_batch_size
        )

    @property
    def batching(self) -> bool:
        return bool(self._source.max_batch_size)

    @property
    def config(self) -> ModelConfig:
        return self._config

    @property
    def inputs(self) -> list[Tensor]:
        return list(map(_tensor, self._source.input))

    @property
    def outputs(self) -> list[Tensor]:
        return list(map(_tensor, self._source.output))

    @property
    def runner(self) -> ActivatedRunner:
        return self._runner

    def bind(self, triton: Any, name: str, config: ModelConfig | None = None) -> None:
        """Check the config, activate the runner, and bind it to a `pytriton.triton.Triton`."""
        try:
            from pytriton import decorators
        except ImportError:
            raise missing_extra("nvidia-pytriton", "pytriton") from None
        config = config or self._config
        config.check()
        limit = self._source.max_batch_size
        if config.batching != self.batching or (self.batching and config.max_batch_size > limit):
            raise InputError(
                f"{self._runner.artifact} was checked for a max_batch_size of {limit}, "
                "which this config exceeds or drops.",
                "Trace it again with another --max-batch-size.",
            )
        self._runner.activate()

        def infer(**inputs: Any) -> dict[str, Any]:
            # PyTriton sends numpy arrays only.
            answer = self._runner.infer(inputs).items()
            return {
                key: value.cpu().numpy() if hasattr(value, "cpu") else value
                for key, value in answer
            }

        decorate = decorators.batch if self.batching else decorators.sample
        triton.bind(name, decorate(infer), self.inputs, self.outputs, config=config)


def _prepare_pytriton() -> None:
    if not np.__version__.startswith("1."):
        raise UnavailableError(
            f"Under numpy {np.__version__}, PyTriton silently corrupts every tensor.",
            "Run, on Python 3.12 or older: pip install 'numpy<2'",
        )
    # Or its server takes the system's libpython, which breaks a Python from pyenv or conda.
    folders = list(filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)))
    if (own := install.libpython_folder()) and str(own) not in folders:
        os.environ["LD_LIBRARY_PATH"] = os.pathsep.join([str(own), *folders])


def _tensor(tensor: Any) -> Tensor:
    return Tensor(tuple(tensor.dims), NUMPY_TYPES[configs.type_name(tensor)], tensor.name)
