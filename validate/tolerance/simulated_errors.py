"""Running a reference in FP32 and in simulated FP16, to get the errors that rounding causes."""

from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np

from triton_parity.core import output_diff
from triton_parity.core.repository.store import Artifact
from triton_parity.core.signature import Array, Arrays
from triton_parity.runtime.runner import SimulatedErrors, Simulation, run_all


def build_simulation(artifact: Artifact, keep: Sequence[str], *, beside_server: bool) -> Simulation:
    """Build simulated FP16 models, with `keep` in FP32, and return a function that runs them.

    A model with BatchNorm gets two: one with BatchNorm as a layer of its own, as `.half()` runs it,
    and one with it folded into the convolutions, as TensorRT does. Rounding the weights shifts all
    samples alike, so the errors of a single one can be small by chance.
    """
    from triton_parity.runtime.jit import graphs, script_io
    from triton_parity.runtime.local import open_runner
    from triton_parity.runtime.simulation import simulate

    # A server on this machine needs its share of the cores.
    limiting_threads = script_io.sharing_cores if beside_server else nullcontext
    with limiting_threads():
        modules = [simulate.build(artifact.path, keep, fold=False)]
        operators = map(graphs.operator, graphs.walk(modules[0].forward.graph))
        if "batch_norm" in operators:
            modules.append(simulate.build(artifact.path, keep, fold=True))
        fp32 = open_runner(artifact, "cpu", optimize=False)
        simulated = [open_runner(artifact, "cpu", instead=each, optimize=False) for each in modules]

    def run(inputs: Arrays) -> SimulatedErrors:
        with limiting_threads():
            expected = run_all(fp32, inputs)
            answers = [run_all(runner, inputs) for runner in simulated]
        return SimulatedErrors(expected, [_errors(expected, answer) for answer in answers])

    return run


def _errors(expected: Arrays, actual: Arrays) -> dict[str, Array]:
    errors = {}
    for name, values in expected.items():
        if actual[name].shape == values.shape:
            errors[name] = output_diff.errors(values, actual[name])
        else:
            errors[name] = np.full(values.shape, np.inf, np.float32)
    return errors
