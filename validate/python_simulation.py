"""Simulating a precision on a user's module, by tracing it to a temporary file."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from triton_parity.core.errors import first_line
from triton_parity.core.repository.store import Artifact
from triton_parity.core.signature import Array, Arrays, Signature, TensorSpec
from triton_parity.core.triton import config as configs
from triton_parity.runtime.jit import script_io
from triton_parity.runtime.runner import SimulatedErrors, Simulation, Simulations
from triton_parity.runtime.simulation.twin import Twin
from triton_parity.runtime.sources import flatten_io, restore_model
from triton_parity.validate.python_runner import PythonRunner
from triton_parity.validate.tolerance import simulated_errors
from triton_parity.validate.tolerance.noise import NoSimulationError


def prepare(runner: PythonRunner, example: Arrays, folder: Path) -> Simulations:
    """Trace the module now, while nothing else runs it.

    The trace is not audited: `compare` drops a simulation whose answers are not the reference's.
    """
    try:
        artifact = _trace(runner, example, folder)
    except NoSimulationError as error:
        return _unavailable(error.reason)
    except Exception as error:  # The tracer raises many types.
        return _unavailable(f"the reference cannot be traced ({first_line(error)})")
    signature, traced = runner.signature, artifact.signature

    def as_traced(inputs: Arrays) -> dict[str, Array]:
        assert runner.caller.accepted
        pairs = zip(runner.caller.accepted.inputs, traced.inputs, strict=True)
        return {own.name: inputs[spec.name].astype(own.numpy_type) for spec, own in pairs}

    def renamed(outputs: Arrays) -> dict[str, Array]:
        pairs = zip(signature.outputs, traced.outputs, strict=True)
        return {spec.name: outputs[own.name] for spec, own in pairs if own.name in outputs}

    def as_declared(found: SimulatedErrors) -> SimulatedErrors:
        return replace(
            found,
            fp32_outputs=renamed(found.fp32_outputs),
            errors=list(map(renamed, found.errors)),
            answers=list(map(renamed, found.answers)),
        )

    def build(twin: Twin, calibration: Sequence[Arrays]) -> Simulation:
        samples = list(map(as_traced, calibration))
        try:
            built = simulated_errors.build_simulation(artifact, twin, samples, beside_server=False)
        except RuntimeError as error:  # From the JIT, for a trace that no audit has loaded.
            reason = f"{twin.precision} cannot be simulated ({first_line(error)})"
            raise NoSimulationError(reason) from None
        return lambda inputs: as_declared(built(as_traced(inputs)))

    return build


def _unavailable(reason: str) -> Simulations:
    def refuse(_twin: Twin, _calibration: Sequence[Arrays]) -> Simulation:
        raise NoSimulationError(reason)

    return refuse


def _trace(runner: PythonRunner, example: Arrays, folder: Path) -> Artifact:
    model, convention = runner.caller.model, runner.caller.accepted
    if model.module is not model.target:
        raise NoSimulationError("the reference is a function, and not an nn.Module")
    if model.precision or model.float_type not in (None, torch.float32):
        raise NoSimulationError("the reference's weights are not all FP32")
    if convention is None or not runner.positions:
        raise NoSimulationError("the reference fails on the inputs that it would be traced with")
    assert model.module is not None
    inputs = _numbered("input", convention.inputs)
    outputs = _numbered("output", runner.signature.outputs)

    def in_order(
        _inputs: Sequence[torch.Tensor], compute: Callable[[], list[torch.Tensor]]
    ) -> list[torch.Tensor]:
        computed = compute()
        pairs = zip(outputs, runner.positions, strict=True)
        return [
            computed[at].reshape(-1, *spec.shape) if spec.shape in ((), (1,)) else computed[at]
            for spec, at in pairs
        ]

    tensors = tuple(
        script_io.to_torch(example[spec.name].astype(own.numpy_type))[
            slice(None) if spec.batch_axis else 0
        ]
        for spec, own in zip(convention.inputs, inputs, strict=True)
    )
    config = configs.new(platform="pytorch_libtorch")
    configs.set_signature(config, Signature(inputs, outputs, runner.signature.max_batch_size))
    artifact = Artifact("reference", 1, folder, config, None)
    with restore_model.borrowed(model.module), script_io.quiet(), torch.no_grad():
        adapter = flatten_io.adapt(model.module, convention.call, in_order)
        script_io.save(torch.jit.trace(adapter, tensors, check_trace=False), artifact.path)
    return artifact


def _numbered(side: str, specs: Sequence[TensorSpec]) -> tuple[TensorSpec, ...]:
    """Name the tensors by position, as the backend reads them, and make the floats FP32."""
    return tuple(
        replace(spec, name=f"{side}__{index}", dtype="FP32" if spec.is_float else spec.dtype)
        for index, spec in enumerate(specs)
    )
