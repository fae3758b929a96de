"""Running a reference in FP32 and in simulated FP16, to get the errors that rounding causes."""

from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np

from triton_parity.core import output_diff
from triton_parity.core.repository.store import Artifact
from triton_parity.core.signature import Array, Arrays
from triton_parity.runtime.runner import Runner, SimulatedErrors, Simulation, run_all


def build_simulation(
    artifact: Artifact, keep: Sequence[str], *, beside_server: bool, loaded: Runner | None = None
) -> Simulation:
    """Build simulated FP16 models, with `keep` in FP32, and return a function that runs them.

    `loaded` is the artifact's file, if it is already open. Using it saves a copy of the weights.
    """
    from triton_parity.runtime.jit import script_io
    from triton_parity.runtime.local import open_runner
    from triton_parity.runtime.simulation import simulate

    # A server on this machine needs its share of the cores.
    limiting_threads = script_io.sharing_cores if beside_server else nullcontext
    with limiting_threads():
        models = simulate.build_for_calibration(artifact.path, keep)
        simulated = [
            open_runner(artifact, "cpu", instead=each, optimize=False) for each in models.modules
        ]
        # A GPU may compute in TF32, and our calls must not change the state of the caller's model.
        if loaded and loaded.identity.device == "cpu" and not models.has_state:
            fp32 = loaded
        else:
            fp32 = open_runner(artifact, "cpu", instead=artifact.path, optimize=False)

    def run(inputs: Arrays) -> SimulatedErrors:
        errors, answers = [], []
        with limiting_threads():
            expected = run_all(fp32, inputs)
            for runner in simulated:
                actual = run_all(runner, inputs)
                answers.append(_undetermined(expected, actual))
                # Each output is dropped as soon as its errors are known.
                errors.append(
                    {name: _errors(expected[name], actual.pop(name)) for name in expected}
                )
        return SimulatedErrors(expected, errors, answers, models.last_has_fp16_sums)

    return run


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
