"""The audit: is the model fit to serve, and does a saved file equal it?"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from triton_parity.convert.capture import blame
from triton_parity.convert.capture.test_inputs import Probe
from triton_parity.core import masks, output_diff
from triton_parity.core.datasets import synthetic
from triton_parity.core.errors import InputError, RefusedError, last_line, listing
from triton_parity.core.signature import Array, Arrays, Signature, TensorSpec
from triton_parity.runtime.jit import script_io
from triton_parity.runtime.runner import rows
from triton_parity.runtime.sources import flatten_io, load
from triton_parity.runtime.sources.flatten_io import Call

log = logging.getLogger(__name__)

# The same operators may run as other kernels, which sum in another order. In units of the type's
# epsilon, as a share of the output's largest value.
ROUNDINGS = {"float16": 8, "float32": 200, "float64": 200}
# How many times the effect of nudging the inputs by one epsilon is still rounding.
CONDITIONING = 100
_UNBATCHED = "Change that, or pass --max-batch-size 0 to serve one sample at a time."


def run(function: Callable[..., Any], inputs: Arrays) -> list[Array]:
    with torch.no_grad(), script_io.quiet():
        returned = function(*(script_io.to_torch(array) for array in inputs.values()))
    return [script_io.to_numpy(tensor) for tensor in flatten_io.flat_outputs(returned)]


@dataclass(frozen=True)
class Subject:
    """The eager model, behind the call that serving will make."""

    model: Any
    call: Call

    def raw(self, *tensors: torch.Tensor) -> Any:
        return self.call.invoke(self.model, tensors)

    def run(self, inputs: Arrays) -> list[Array]:
        return run(lambda *tensors: self.call.outputs(self.model, tensors), inputs)

    def watch(self, inputs: Arrays) -> list[blame.Step]:
        return blame.watch(lambda: self.run(inputs))

    def difference(
        self, inputs: Arrays, expected: Sequence[Array], found: Sequence[Array], slack: float = 1
    ) -> str | None:
        """How `found` departs from `expected` by more than rounding, if it does."""
        if len(expected) != len(found):
            return f"{len(found)} outputs instead of {len(expected)}"
        for at, (one, other) in enumerate(zip(expected, found, strict=True)):
            if (one.shape, one.dtype) != (other.shape, other.dtype):
                return f"{other.dtype} {list(other.shape)} instead of {one.dtype} {list(one.shape)}"
            gap = output_diff.difference(one, other).gap
            if one.dtype.kind != "f":
                # Ties between classes can fall either way under another kernel.
                if gap > 1e-4 * slack:
                    return f"{gap:.2%} of the values differ"
                continue
            peak = masks.peak(one)
            limit = slack * ROUNDINGS[one.dtype.name] * float(np.finfo(one.dtype).eps) * peak
            # Other kernels round otherwise, and an ill-conditioned model can make anything of that.
            most = 0.01 * peak if slack == 1 else np.inf
            if gap > limit and gap > min(self._sensitivity(inputs, at), most):
                return f"values differ by {gap:.3g}, where the largest is {peak:.3g}"
        return None

    def _sensitivity(self, inputs: Arrays, output: int) -> float:
        nudged = {
            n: np.nextafter(a, 2 * a) if a.dtype.kind == "f" else a for n, a in inputs.items()
        }
        first, again, moved = (self.run(each)[output] for each in (inputs, inputs, nudged))
        steady = (
            first.shape == again.shape == moved.shape
            and not output_diff.difference(first, again).gap
        )
        return CONDITIONING * output_diff.difference(first, moved).gap if steady else 0


@dataclass(frozen=True)
class Expectation:
    probe: Probe
    outputs: list[Array]


def _at(line: str) -> str:
    return f"\n  {line}" if line else ""


def examine(
    subject: Subject, probes: Sequence[Probe], max_batch_size: int
) -> tuple[Signature, list[Expectation]]:
    """Run the model on every probe, and refuse it if no file could serve it faithfully."""
    names = _name_outputs(subject, probes[0].inputs)
    statistics = _statistics(subject.model)
    expectations = []
    for probe in probes:
        try:
            outputs = subject.run(probe.inputs)
        except Exception as error:  # The user's code can raise anything.
            if probe.optional:
                continue
            raise RefusedError(
                f"The model itself fails on {probe.description}{load.user_line(error)}: "
                f"{last_line(error)}",
                "Change it, or narrow --input-shape or --max-batch-size.",
            ) from error
        if len(outputs) != len(names):
            raise RefusedError(
                f"The model returns {len(outputs)} tensors on {probe.description}, and "
                f"{len(names)} on {probes[0].description}.",
                "Return the same outputs every time, stacked along the batch.",
            )
        expectations.append(Expectation(probe, outputs))
    for each in (*expectations[:2], expectations[-1]):
        _require_repeatable(subject, each)
    if any(
        not torch.equal(*pair) for pair in zip(statistics, _statistics(subject.model), strict=True)
    ):
        raise RefusedError(
            "Running the model moves its BatchNorm statistics: it was traced in training mode, or "
            "stays in it.",
            "Convert it from its source, where eval() takes effect.",
        )
    if max_batch_size:
        _require_batch_dimension(subject, names, expectations)
    outputs_specs = tuple(_spec(name, at, expectations) for at, name in enumerate(names))
    if max_batch_size > 1:
        _require_separate_rows(subject, expectations)
    return Signature(subject.call.served, outputs_specs, max_batch_size), expectations


def _statistics(model: Any) -> list[torch.Tensor]:
    return [b.nan_to_num() for name, b in model.named_buffers() if name.endswith("running_mean")]


def _name_outputs(subject: Subject, inputs: Arrays) -> list[str]:
    try:
        with torch.no_grad(), script_io.quiet():
            found = list(flatten_io.leaves(subject.raw(*map(script_io.to_torch, inputs.values()))))
    except Exception as error:  # The user's code can raise anything.
        raise RefusedError(
            f"The model itself fails on a batch of 1{load.user_line(error)}: {last_line(error)}",
            "A server is sent batches of every size. Change the model to take them.",
        ) from error
    tensors = [(place, value) for place, value in found if isinstance(value, torch.Tensor)]
    if not tensors:
        raise RefusedError("forward() returns no tensor.", "Return tensors, not numbers or arrays.")
    others = [f"{type(v).__name__} at {list(p)}" for p, v in found if not torch.is_tensor(v)]
    if others:
        log.warning("Only tensors can be served. Left out of the outputs: %s.", listing(others))
    names = flatten_io.output_names([place for place, _ in tensors], list(inputs))
    for name, (_, tensor) in zip(names, tensors, strict=True):
        if tensor.dtype not in script_io.TYPE_NAMES:
            raise InputError(
                f"The output '{name}' is {tensor.dtype}, which the libtorch backend lacks.",
                "Return it as .float().",
            )
    return names


def _require_repeatable(subject: Subject, each: Expectation) -> None:
    inputs = each.probe.inputs
    if problem := subject.difference(inputs, each.outputs, subject.run(inputs)):
        one, other = subject.watch(inputs), subject.watch(inputs)
        line = next((step.line for step in one if step.random), "") or blame.first_difference(
            one, other, lambda a, b: a.first_row != b.first_row
        )
        raise RefusedError(
            f"The model's answer is random, or depends on earlier calls, even in eval mode: on the "
            f"same input twice, {problem}.{_at(line)}",
            "Remove the randomness or the state. F.dropout needs training=self.training.",
        )


def _require_batch_dimension(
    subject: Subject, names: Sequence[str], expectations: Sequence[Expectation]
) -> None:
    for at, name in enumerate(names):
        usual = max(each.outputs[at].ndim for each in expectations)
        for each in expectations:
            shape = each.outputs[at].shape
            if shape[0] != len(each.probe) or len(shape) != usual:
                one, many = (subject.watch(_draw(subject, count, 1)) for count in (1, 7))
                line = blame.first_difference(
                    one, many, lambda a, b: len(a.shape or ()) != len(b.shape or ())
                )
                raise RefusedError(
                    f"On {each.probe.description}, the output '{name}' has the shape {list(shape)}"
                    ": it lacks the batch dimension, by which Triton shares a reply out among its "
                    f"clients.{_at(line or (one[-1].line if one else ''))}",
                    _UNBATCHED,
                )


def _draw(subject: Subject, count: int, seed: int) -> dict[str, Array]:
    return synthetic.random_inputs(subject.call.served, count, seed, (0.1,))


def _among_others(subject: Subject, inputs: Arrays, row: int) -> dict[str, Array]:
    """The same row in the same place, with other neighbours."""
    others = _draw(subject, len(next(iter(inputs.values()))), 77)
    for name, array in others.items():
        if array.dtype.kind == "f":
            array *= 3
        array[row] = inputs[name][row]
    return others


def _require_separate_rows(subject: Subject, expectations: Sequence[Expectation]) -> None:
    batches = [
        e for e in expectations if e.probe.description.startswith("a batch") and len(e.probe) > 1
    ]
    for each in {len(e.probe): e for e in (*batches[:2], batches[-1])}.values():
        inputs, last = each.probe.inputs, len(each.probe) - 1
        for row in sorted({*range(min(last, 7)), last}):
            alone = rows(inputs, [row])
            expected = [output[row : row + 1] for output in each.outputs]
            # Kernels differ with the batch size, and not with the neighbours.
            problem = subject.difference(alone, expected, subject.run(alone), slack=10)
            if not problem and row in (0, last):
                moved = subject.run(_among_others(subject, inputs, row))
                problem = subject.difference(alone, expected, [o[row : row + 1] for o in moved])
            if problem:
                seven = _draw(subject, 7, 1)
                line = blame.first_difference(
                    subject.watch(seven),
                    subject.watch(_among_others(subject, seven, 0)),
                    lambda a, b: (a.shape or ())[:1] == (7,) and a.first_row != b.first_row,
                )
                raise RefusedError(
                    "A sample's answer depends on the rest of its batch, so batching would mix one "
                    f"client's data into another's: in row {row} of {last + 1}, "
                    f"{problem}.{_at(line)}",
                    _unmixing_hint(subject),
                )


def _unmixing_hint(subject: Subject) -> str:
    if any("quantized.dynamic" in type(module).__module__ for module in subject.model.modules()):
        return (
            "Dynamic quantization takes its scale from the whole batch. Quantize statically, or "
            "pass --max-batch-size 0 to serve one sample at a time."
        )
    if all(getattr(module, "batch_first", True) for module in subject.model.modules()):
        return _UNBATCHED
    return (
        f"{_UNBATCHED} The model has layers with batch_first=False: if it takes the batch second, "
        "write N there, as in --input-shape 10,N,16."
    )


def _spec(name: str, at: int, expectations: Sequence[Expectation]) -> TensorSpec:
    outputs = [each.outputs[at] for each in expectations]
    if len({(output.ndim, output.dtype) for output in outputs}) > 1:
        forms = {(each.ndim, each.dtype): f"{each.dtype} {list(each.shape)}" for each in outputs}
        raise RefusedError(
            f"The output '{name}' changes its rank or its type from input to input: "
            f"{listing(forms.values())}.",
            "Return it in one form: a config can declare only one. squeeze() needs a dimension.",
        )
    batch_axis = all(len(each.outputs[at]) == len(each.probe) for each in expectations)
    sizes = zip(*(output.shape[batch_axis:] for output in outputs), strict=True)
    shape = tuple(each[0] if len(set(each)) == 1 and each[0] else -1 for each in sizes)
    dtype = script_io.TYPE_NAMES[torch.from_numpy(outputs[0]).dtype]
    return TensorSpec(name, dtype, shape, batch_axis=batch_axis)


def mismatch(subject: Subject, file: Any, expectations: Sequence[Expectation]) -> str | None:
    """The first probe on which a loaded file departs from the model, and how.

    The last rounds repeat one probe under the JIT's optimiser, which rewrites the graph as it runs.
    """
    rounds = [(each, False) for each in expectations] + [(expectations[0], True)] * 3
    for each, optimised in rounds:
        try:
            with script_io.optimizing(optimised):
                found = run(file, each.probe.inputs)
        except Exception as error:  # Scripted `raise` statements arrive as other types.
            return f"on {each.probe.description} it fails: {last_line(error)}"
        if problem := subject.difference(each.probe.inputs, each.outputs, found):
            return f"on {each.probe.description}, {problem}"
    return None
