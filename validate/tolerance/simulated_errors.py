"""What honest FP16 rounding does to a reference: its twins' errors, on any samples asked for."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Protocol

from triton_parity.core import output_diff
from triton_parity.core.repository.store import Artifact
from triton_parity.core.signature import Array, Arrays
from triton_parity.runtime.runner import Runner, run_all


@dataclass(frozen=True)
class Rounded:
    """The FP32 file's outputs, and each twin's errors against them."""

    base: dict[str, Array]
    errors: list[dict[str, Array]]


class Rounding(Protocol):
    def __call__(self, inputs: Arrays) -> Rounded: ...


def twins_of(artifact: Artifact, keep: Sequence[str], *, beside_server: bool) -> Rounding:
    """BatchNorm apart, as `.half()` has it, and folded, as TensorRT has it.

    Rounding the weights shifts every sample alike, so one twin alone can be lucky.
    """
    from triton_parity.runtime.jit import graphs, script_io
    from triton_parity.runtime.local import open_runner
    from triton_parity.runtime.simulation import simulate

    cores = script_io.sharing_cores if beside_server else nullcontext
    with cores():
        modules = [simulate.build(artifact.path, keep, fold=False)]
        if any(graphs.operator(n) == "batch_norm" for n in graphs.walk(modules[0].forward.graph)):
            modules.append(simulate.build(artifact.path, keep))
        base: Runner = open_runner(artifact, "cpu", optimize=False)
        twins = [open_runner(artifact, "cpu", instead=module, optimize=False) for module in modules]

    def rounding(inputs: Arrays) -> Rounded:
        with cores():
            expected, *answers = (run_all(runner, inputs) for runner in (base, *twins))
        errors = []
        for answer in answers:
            errors.append(
                {
                    name: output_diff.errors(values, answer[name])
                    if answer[name].shape == values.shape
                    else output_diff.errors(values, values) + float("inf")
                    for name, values in expected.items()
                }
            )
        return Rounded(expected, errors)

    return rounding
