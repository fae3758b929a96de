"""Running a reference in FP32 and in a simulated precision, to get the errors of rounding."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from triton_parity.core import files, output_diff
from triton_parity.core.precision import INT8
from triton_parity.core.repository.store import Artifact
from triton_parity.core.signature import Array, Arrays
from triton_parity.runtime import formats
from triton_parity.runtime.local import as_served, open_runner
from triton_parity.runtime.runner import (
    Runner,
    SimulatedErrors,
    Simulation,
    count_samples,
    rows,
    run_all,
)
from triton_parity.runtime.simulation.twin import Twin
from triton_parity.validate.tolerance.noise import NoSimulationError


@dataclass(frozen=True)
class _Twins:
    runners: Sequence[Runner]
    last_has_fp16_sums: bool = False
    has_state: bool = False


def build_simulation(
    artifact: Artifact,
    twin: Twin,
    calibration: Sequence[Arrays] = (),
    *,
    beside_server: bool,
    loaded: Runner | None = None,
) -> Simulation:
    """Build the simulated models, and return a function that runs them.

    INT8 takes its ranges from `calibration`. `loaded` is the artifact's file, if it is already
    open. Using it saves a copy of the weights.
    """
    artifact = as_served(artifact)
    file_format = formats.for_file(artifact.config, artifact.path)
    is_torchscript = file_format is formats.torchscript.TORCHSCRIPT
    if not is_torchscript and file_format is not formats.onnx.ONNX:
        raise NoSimulationError(f"the reference is {file_format.description}")

    def limiting_threads() -> AbstractContextManager[object]:
        """A server on this machine needs its share of the cores."""
        if not (beside_server and is_torchscript):
            return nullcontext()
        from triton_parity.runtime.jit import script_io

        return script_io.sharing_cores()

    with limiting_threads():
        twins = (_of_torchscript if is_torchscript else _of_onnx)(artifact, twin, calibration)
        # A GPU may compute in TF32, and our calls must not change the state of the caller's model.
        if loaded and loaded.identity.device == "cpu" and not twins.has_state:
            fp32 = loaded
        else:
            fp32 = _open(artifact, artifact.path)

    def run(inputs: Arrays) -> SimulatedErrors:
        errors, answers = [], []
        with limiting_threads():
            expected = run_all(fp32, inputs)
            for runner in twins.runners:
                actual = run_all(runner, inputs)
                answers.append(_undetermined(expected, actual))
                # Each output is dropped as soon as its errors are known.
                errors.append(
                    {name: _errors(expected[name], actual.pop(name)) for name in expected}
                )
        return SimulatedErrors(expected, errors, answers, twins.last_has_fp16_sums)

    return run


def _open(artifact: Artifact, model: Any) -> Runner:
    return open_runner(artifact, "cpu", instead=model, optimize=False)


def _one_by_one(batches: Sequence[Arrays]) -> Iterator[Arrays]:
    return (rows(each, [row]) for each in batches for row in range(count_samples(each)))


def _of_torchscript(artifact: Artifact, twin: Twin, calibration: Sequence[Arrays]) -> _Twins:
    from triton_parity.runtime.simulation import int8, simulate

    if twin.precision is INT8:
        samples = _one_by_one(calibration)
        models = int8.build(artifact.path, twin, lambda own: map(_open(artifact, own).run, samples))
    else:
        models = simulate.build_for_calibration(artifact.path, twin.keep, twin.precision)
    runners = [_open(artifact, each) for each in models.modules]
    return _Twins(runners, models.last_has_fp16_sums, models.has_state)


def _of_onnx(artifact: Artifact, twin: Twin, calibration: Sequence[Arrays]) -> _Twins:
    from triton_parity.runtime.onnx import feeds, simulate

    samples = [feeds.of(artifact, each) for each in _one_by_one(calibration)]
    runners = []
    for for_cpu in (False, True) if twin.precision is INT8 else (False,):
        with files.temporary_folder() as folder:
            file = folder / artifact.path.name
            simulate.write(
                artifact.path,
                file,
                twin.precision,
                twin.keep,
                samples,
                weights=twin.weights,
                for_cpu=for_cpu,
            )
            runners.append(_open(artifact, file))
    return _Twins(runners)


def _errors(expected: Array, actual: Array) -> Array:
    if actual.shape != expected.shape:
        return np.full(expected.shape, np.inf, np.float32)
    errors = output_diff.errors(expected, actual)
    if not np.isfinite(errors).all():
        errors[expected == actual] = 0  # An infinity that both models give is no error.
    return errors


def _undetermined(expected: Arrays, actual: Arrays) -> dict[str, Array]:
    """Return the outputs that cannot be rebuilt from their errors, if they have every sample."""
    return {
        name: actual[name]
        for name, values in expected.items()
        if values.dtype.kind != "f" or actual[name].shape != values.shape
        if actual[name].shape[:1] == values.shape[:1]
    }
