"""The Runner protocol: named arrays in, named arrays out. Nothing here imports torch."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from triton_parity.core.datasets.batches import Batch, Dataset, join_arrays
from triton_parity.core.datasets.preprocessing import Preprocessing
from triton_parity.core.datasets.processor import Processor
from triton_parity.core.datasets.processor_traits import Traits
from triton_parity.core.errors import InputError, ParityError
from triton_parity.core.precision import FP16, STORED_PRECISIONS, coarsest
from triton_parity.core.repository.manifest import Manifest, Parent
from triton_parity.core.repository.store import WRAPPED_GRAPH, Artifact
from triton_parity.core.signature import Array, Arrays, Signature, TensorSpec, fits, reshape_sizes
from triton_parity.core.triton import config as configs
from triton_parity.core.triton.config import Config
from triton_parity.runtime.simulation.twin import Twin

IN_PROCESS = "in process"


@dataclass(frozen=True)
class Provenance:
    """What is known of how a model was made. The defaults stand for nothing known."""

    description: str = "no manifest"
    precision: str | None = None
    allows_tf32: bool = True  # False for an engine that was built without TF32.
    keep_fp32: tuple[str, ...] = ()
    preprocessing: Preprocessing | None = None
    labels: tuple[str, ...] = ()
    weights_sha256: str | None = None
    parent: Parent | None = None
    libraries: Mapping[str, str] = field(default_factory=dict)
    gpu: str | None = None  # The GPU that an engine was built on.
    task: str | None = None
    output_kinds: Mapping[str, str] = field(default_factory=dict)
    processor: Processor | None = None

    @classmethod
    def of(cls, artifact: Artifact) -> "Provenance":
        manifest = artifact.manifest
        if manifest is None:
            precision = _precision_of_graph(artifact)
            return cls(precision=precision, labels=artifact.labels, processor=artifact.processor)
        return cls(
            description=manifest.description,
            precision=manifest.precision,
            allows_tf32=manifest.options.get("tf32") is not False,
            keep_fp32=manifest.keep_fp32,
            preprocessing=manifest.preprocessing,
            labels=manifest.labels,
            weights_sha256=manifest.weights_sha256,
            parent=manifest.parent,
            libraries=manifest.libraries,
            gpu=manifest.gpu,
            task=manifest.task,
            output_kinds=manifest.output_kinds,
            processor=artifact.processor,
        )


def _precision_of_graph(artifact: Artifact) -> str | None:
    """Return the precision that an ONNX file shows, or FP16 if its config has TensorRT use that."""
    from triton_parity.runtime import formats
    from triton_parity.runtime.onnx import graph

    config = artifact.config
    wrapped = artifact.folder / WRAPPED_GRAPH / formats.onnx.ONNX.filename
    path = artifact.path if formats.is_onnx(artifact) else wrapped
    if not path.is_file():
        return None
    with suppress(ParityError, OSError):
        shown = graph.read(path).precision
        accelerators = config.optimization.execution_accelerators.gpu_execution_accelerator
        modes = {each.parameters.get("precision_mode", "").lower() for each in accelerators}
        known = [each for each in STORED_PRECISIONS if each.name == shown]
        if known:
            return coarsest(*known, *([FP16] if FP16.name in modes else [])).name
    return None


@dataclass(frozen=True)
class Meaning:
    """The class names and the preprocessing that a model itself states."""

    labels: tuple[str, ...] = ()
    preprocessing: Preprocessing | None = None
    traits: Traits | None = None  # Of its processor, where the folder itself is not at hand.


@dataclass(frozen=True)
class SimulatedErrors:
    """A model's FP32 outputs on some inputs, and the errors of each simulation of it."""

    fp32_outputs: dict[str, Array]
    errors: list[dict[str, Array]]
    # For each simulation, the outputs that its errors do not determine: those that are not floats,
    # or whose shape differs from the FP32 output's. The list is empty if they were not stored.
    answers: list[dict[str, Array]] = field(default_factory=list)
    last_has_fp16_sums: bool = False  # Whether the last simulation also keeps long sums in FP16.


Simulation = Callable[[Arrays], SimulatedErrors]
# Returns a twin's simulation, given the samples that INT8 takes its ranges from.
Simulations = Callable[[Twin, Sequence[Arrays]], Simulation]


@dataclass(frozen=True)
class Identity:
    """Which model a Runner stands for, and what else it offers. Only `name` is required.

    Attributes:
        name: The model's name in reports.
        version: Its version, if it has one.
        location: Where it runs: "in process", a server's URL, or a few words.
        device: cpu, gpu or unknown.
        sha256: The hash of the file that answers, if that is known.
        artifact: The copy in a local repository, if it is known to be the same model.
        concurrency: How many calls at once keep the model busy.
        timed: False if the time that a call takes says nothing about the model.
        stated_provenance: How the model was made, for a runner that has no `artifact`.
        fixed_data: For a runner that can answer only certain samples, opens those, up to a limit.
        stored_simulation: Gives simulated FP16 errors that were computed earlier.
        confirm: Called after a run. Raises if the model was replaced while it ran.
        stated_meaning: The model's own class names and preprocessing, if the provenance has
            those of the data instead, as a golden file's can.
        served_labels: Given one sample, returns the class names that a server gives, by output.
        loaded_file: Returns a runner of the artifact's file, if this process has one open.
        sharing_cores: For a model in this process that may run at the same time as others. Given
            their number, it returns a context in which new threads use that share of the cores.
        fixed_edges: With `fixed_data`, returns the samples of other sizes that it can answer too.
        served_config: The Triton config that a server reports for the model.
        place: The place that the model was given, as in `pt@local`: "local", or a URL.
        replica_count: The number of servers that its calls are shared out over.
        pin_replica: With several replicas, takes the number of one, and returns a context in which
            this thread's calls all go to it.
        simulations: Simulates any precision, for a model that has no file to simulate.
    """

    name: str
    version: str | None = None
    location: str = IN_PROCESS
    device: str = "unknown"
    sha256: str | None = None
    artifact: Artifact | None = None
    concurrency: int = 1
    timed: bool = True
    stated_provenance: Provenance | None = field(default=None, compare=False, repr=False)
    fixed_data: Callable[[int | None], Dataset] | None = field(
        default=None, compare=False, repr=False
    )
    stored_simulation: Simulation | None = field(default=None, compare=False, repr=False)
    confirm: Callable[[], None] | None = field(default=None, compare=False, repr=False)
    stated_meaning: Meaning | None = field(default=None, compare=False, repr=False)
    served_labels: Callable[[Arrays], Mapping[str, tuple[str, ...]]] | None = field(
        default=None, compare=False, repr=False
    )
    loaded_file: Callable[[], "Runner | None"] | None = field(
        default=None, compare=False, repr=False
    )
    sharing_cores: Callable[[int], AbstractContextManager[None]] | None = field(
        default=None, compare=False, repr=False
    )
    fixed_edges: Callable[[], Mapping[str, Batch]] | None = field(
        default=None, compare=False, repr=False
    )
    served_config: Config | None = field(default=None, compare=False, repr=False)
    place: str | None = None
    replica_count: int = 1
    pin_replica: Callable[[int], AbstractContextManager[object]] = field(
        default=nullcontext, compare=False, repr=False
    )
    simulations: Simulations | None = field(default=None, compare=False, repr=False)

    @property
    def meaning(self) -> Meaning:
        provenance = self.provenance
        return self.stated_meaning or Meaning(provenance.labels, provenance.preprocessing)

    @property
    def manifest(self) -> Manifest | None:
        return self.artifact.manifest if self.artifact else None

    @cached_property
    def provenance(self) -> Provenance:
        if self.stated_provenance:
            return self.stated_provenance
        return Provenance.of(self.artifact) if self.artifact else Provenance()

    @property
    def is_eager(self) -> bool:
        """Whether this is a Python module, and not a published version."""
        return self.location == IN_PROCESS and self.version is None

    @property
    def is_served(self) -> bool:
        """Whether `location` is a server's URL."""
        return "://" in self.location

    def __str__(self) -> str:
        title = f"{self.name}:{self.version}" if self.version else self.name
        return f"{title}@{self.place}" if self.place else title


class Runner(Protocol):
    """A model that can be run: a module, a file, a served model, an endpoint or a golden file."""

    @property
    def signature(self) -> Signature:
        """The model's inputs and outputs, and its batch limit."""

    @property
    def identity(self) -> Identity:
        """Which model this is."""

    def run(self, inputs: Arrays) -> dict[str, Array]:
        """Return the outputs by name. This may be called from several threads at once.

        Args:
            inputs: An array for each input. Its first dimension counts the samples, of which
                there are `signature.batch_limit` at most.

        Raises:
            ModelError: The model failed on these inputs. `compare` reports a failed check.
        """


def require_arrays(runner: Runner, answer: object) -> None:
    """Raise InputError unless a user's Runner has returned its outputs as numpy arrays, by name."""
    if isinstance(answer, Mapping):
        outputs = [answer[spec.name] for spec in runner.signature.outputs if spec.name in answer]
        if all(isinstance(each, np.ndarray | np.generic) for each in outputs):
            return
    raise InputError(f"run() of {runner.identity} must return a dict of numpy arrays.")


def count_samples(arrays: Arrays) -> int:
    return len(next(iter(arrays.values())))


def rows(arrays: Arrays, which: slice | list[int]) -> dict[str, Array]:
    return {name: array[which] for name, array in arrays.items()}


def run_all(runner: Runner, inputs: Arrays) -> dict[str, Array]:
    """Run any number of samples, in as many calls as the batch limit needs."""
    step, total = runner.signature.batch_limit, count_samples(inputs)
    if total <= step:
        return runner.run(inputs)
    parts = (rows(inputs, slice(start, start + step)) for start in range(0, total, step))
    return join_arrays([runner.run(part) for part in parts])


def exchange(
    config: Config, signature: Signature, inputs: Arrays, send: Callable[[Arrays], Arrays]
) -> dict[str, Array]:
    """Run one request through `send`, which takes and returns arrays in the config's shapes.

    A Runner's arrays always have a first dimension that counts samples; a config's may not. An
    output whose shape is not the config's is passed on unchanged, for the caller to report.
    """
    count = count_samples(inputs)
    if count > signature.batch_limit:
        raise InputError(f"The model takes {signature.batch_limit} samples at most, not {count}.")
    reply = send(to_request(config, signature, inputs))
    return {
        spec.name: _from_reply(reply[spec.name], spec, tensor, config)
        for spec, tensor in zip(signature.outputs, config.output, strict=True)
        if spec.name in reply
    }


def to_request(config: Config, signature: Signature, inputs: Arrays) -> dict[str, Array]:
    """Return a Runner's inputs in the shapes that the config declares."""
    tensors = {tensor.name: tensor for tensor in config.input}
    return {
        spec.name: _to_request(inputs[spec.name], spec, tensors[spec.name], config)
        for spec in signature.inputs
    }


def _to_request(array: Array, spec: TensorSpec, tensor: Any, config: Config) -> Array:
    if config.max_batch_size:
        return array if spec.shape else array.reshape(len(array), 1)
    if spec.batch_axis:
        return array.reshape(reshape_sizes(array.shape, configs.model_dims(tensor), tensor.dims))
    return array[0]  # type: ignore[no-any-return]


def _from_reply(array: Array, spec: TensorSpec, tensor: Any, config: Config) -> Array:
    dims = tuple(tensor.dims)
    if config.max_batch_size:
        is_scalar_per_sample = not spec.shape and array.shape[1:] == (1,)
        return array[:, 0] if is_scalar_per_sample else array
    if spec.batch_axis and fits(array.shape, dims):
        return array.reshape(reshape_sizes(array.shape, dims, configs.model_dims(tensor)))
    has_sample_axis = array.shape[:1] == (1,) and fits(array.shape[1:], spec.shape)
    return array if has_sample_axis else array[None]
