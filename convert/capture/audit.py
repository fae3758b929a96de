"""The audit: checking that a model is safe to serve, and that a saved file equals it."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from triton_parity.convert.capture import faulty_line
from triton_parity.convert.capture.audit_inputs import USUAL_FRACTION, TestInput
from triton_parity.core import masked_outputs, output_diff
from triton_parity.core.datasets import synthetic
from triton_parity.core.errors import InputError, RefusedError, last_line, listing
from triton_parity.core.signature import Array, Arrays, Signature, TensorSpec
from triton_parity.runtime.jit import script_io
from triton_parity.runtime.runner import rows
from triton_parity.runtime.sources import flatten_io, load
from triton_parity.runtime.sources.flatten_io import Call

log = logging.getLogger(__name__)

# The tolerance, in epsilons of the output's largest value. Other kernels sum in another order.
_EPSILONS = {"float16": 8, "float32": 200, "float64": 200}
# This few values can all be near zero by chance, so their scale is at least the output's usual one.
_FEW_VALUES = 4
# An ill-conditioned model amplifies rounding. It may be off by this many times the effect of the
# smallest change to its inputs, up to the cap, which is a fraction of the output's largest value.
_SENSITIVITY_FACTOR = 100
_SENSITIVITY_CAP = 0.01
# The fraction of an integer output that may differ: another kernel can break a tie another way.
_CHANGED_INTEGERS = 1e-4
# A `loose` comparison, of runs known to use different kernels, is this much wider and has no cap.
_LOOSE_FACTOR = 10
# An unusual batch size, so that a dimension of this size can be taken for the batch.
_MARKER_BATCH = 7
_UNBATCHED_HINT = "Change that, or pass --max-batch-size 0 to serve one sample at a time."


def run(function: Callable[..., Any], inputs: Arrays) -> list[Array]:
    with torch.no_grad(), script_io.quiet():
        returned = function(*map(script_io.to_torch, inputs.values()))
    return [script_io.to_numpy(tensor) for tensor in flatten_io.flat_outputs(returned)]


@dataclass(frozen=True)
class EagerModel:
    """The PyTorch model, called with the inputs that a server would get."""

    module: Any
    call: Call

    def run(self, inputs: Arrays) -> list[Array]:
        return run(lambda *tensors: self.call.outputs(self.module, tensors), inputs)

    def record_steps(self, inputs: Arrays) -> list[faulty_line.Step]:
        return faulty_line.record_steps(lambda: self.run(inputs))

    def difference(
        self,
        inputs: Arrays,
        expected: list[Array],
        actual: list[Array],
        *,
        loose: bool = False,
        usual_peaks: Sequence[float] = (),
    ) -> str | None:
        """Describe the first output that differs by more than rounding, or return None."""
        if len(expected) != len(actual):
            return f"{len(actual)} outputs instead of {len(expected)}"
        factor = _LOOSE_FACTOR if loose else 1
        for index, (reference, output) in enumerate(zip(expected, actual, strict=True)):
            if (reference.shape, reference.dtype) != (output.shape, output.dtype):
                return f"{_type_and_shape(output)} instead of {_type_and_shape(reference)}"
            diff, dtype = output_diff.difference(reference, output), reference.dtype
            if dtype.kind != "f":
                if diff.exceeds(gap=factor * _CHANGED_INTEGERS):
                    return f"{diff.gap:.2%} of the values differ"
                continue
            rounding = factor * _EPSILONS[dtype.name] * float(np.finfo(dtype).eps)
            scale = diff.expected_peak
            if usual_peaks and reference.size <= _FEW_VALUES:
                scale = max(scale, usual_peaks[index])
            if not diff.exceeds(gap=rounding * scale):
                continue
            amplified = _SENSITIVITY_FACTOR * self._sensitivity(inputs, index)
            cap = None if loose else _SENSITIVITY_CAP
            if diff.exceeds(gap=amplified, relative_gap=cap):
                peak = diff.expected_peak
                return f"values differ by {diff.gap:.3g}, where the largest is {peak:.3g}"
        return None

    def _sensitivity(self, inputs: Arrays, index: int) -> float:
        """Return how far an output moves when inputs move to the next float, or 0 if random."""
        nudged = {
            name: np.nextafter(array, 2 * array) if array.dtype.kind == "f" else array
            for name, array in inputs.items()
        }
        first, again, moved = (self.run(each)[index] for each in (inputs, inputs, nudged))
        if output_diff.difference(first, again).exceeds(gap=0) or first.shape != moved.shape:
            return 0
        return output_diff.difference(first, moved).gap


@dataclass(frozen=True)
class Expectation:
    """A test input, with the eager model's outputs for it."""

    test: TestInput
    outputs: list[Array]


def check_model(
    model: EagerModel, tests: list[TestInput], max_batch_size: int
) -> tuple[Signature, list[Expectation]]:
    """Run the model on every test input. Raise RefusedError if no file could serve it correctly."""
    log.info("Auditing the model on %d test inputs.", len(tests))
    names = _output_names(model, tests[0].arrays)
    means_before = [mean.nan_to_num() for mean in load.running_means(model.module)]
    expectations = _run_tests(model, tests, len(names))
    for each in (*expectations[:2], expectations[-1]):
        _require_repeatable(model, each)
    means = zip(means_before, load.running_means(model.module), strict=True)
    if not all(torch.equal(before, after.nan_to_num()) for before, after in means):
        raise RefusedError(
            "Running the model changes its BatchNorm statistics: it is fixed in training mode.",
            "If it was traced in that mode, convert it from its source, where eval() takes effect.",
        )
    if max_batch_size:
        _require_batch_dimension(model, names, expectations)
    outputs = tuple(_output_spec(name, index, expectations) for index, name in enumerate(names))
    if max_batch_size > 1:
        batches = [e for e in expectations if e.test.tests_batch_size and e.test.batch_size > 1]
        del batches[2:-1]  # The two smallest and the largest are enough.
        usual_peaks = _usual_peaks(expectations)
        for each in batches:
            _require_independent_rows(model, each, usual_peaks)
    return Signature(model.call.served, outputs, max_batch_size), expectations


def file_difference(model: EagerModel, file: Any, expectations: list[Expectation]) -> str | None:
    """Describe the first test input on which a loaded file differs from the model, if any."""
    # The last rounds turn on the JIT's optimiser, which rewrites the graph after a few runs.
    rounds = [(each, False) for each in expectations] + [(expectations[0], True)] * 3
    usual_peaks = _usual_peaks(expectations)
    for each, optimised in rounds:
        try:
            with script_io.optimizing(optimised):
                actual = run(file, each.test.arrays)
        except Exception as error:  # Scripted `raise` statements arrive as other types.
            return f"on {each.test.description} it fails: {last_line(error)}"
        problem = model.difference(each.test.arrays, each.outputs, actual, usual_peaks=usual_peaks)
        if problem:
            return f"on {each.test.description}, {problem}"
    return None


def _usual_peaks(expectations: Sequence[Expectation]) -> list[float]:
    """Return, for each output, the median over the tests of its largest value."""
    peaks = [
        [masked_outputs.peak(output) if output.dtype.kind == "f" else 0 for output in each.outputs]
        for each in expectations
    ]
    return [float(each) for each in np.median(peaks, axis=0)]


def _output_names(model: EagerModel, inputs: Arrays) -> list[str]:
    try:
        with torch.no_grad(), script_io.quiet():
            returned = model.call.invoke(model.module, [*map(script_io.to_torch, inputs.values())])
            leaves = list(flatten_io.leaves(returned))
    except Exception as error:  # The user's code can raise anything.
        raise RefusedError(
            f"The model itself fails on a batch of 1{load.user_line(error)}: {last_line(error)}",
            "A server is sent batches of every size. Change the model to take them.",
        ) from error
    tensors = [(keys, value) for keys, value in leaves if isinstance(value, torch.Tensor)]
    if not tensors:
        raise RefusedError("forward() returns no tensor.", "Return tensors, not numbers or arrays.")
    others = [f"{type(v).__name__} at {list(keys)}" for keys, v in leaves if not torch.is_tensor(v)]
    if others:
        log.warning("Only tensors can be served. Left out of the outputs: %s.", listing(others))
    names = flatten_io.output_names([keys for keys, _ in tensors], taken=list(inputs))
    for name, (_, tensor) in zip(names, tensors, strict=True):
        if tensor.dtype not in script_io.TYPE_NAMES:
            raise InputError(
                f"The output '{name}' is {tensor.dtype}, which the libtorch backend lacks.",
                "Return it as .float().",
            )
    return names


def _run_tests(model: EagerModel, tests: list[TestInput], output_count: int) -> list[Expectation]:
    expectations = []
    for test in tests:
        try:
            outputs = model.run(test.arrays)
        except Exception as error:  # The user's code can raise anything.
            if test.optional:
                continue
            raise RefusedError(
                f"The model itself fails on {test.description}{load.user_line(error)}: "
                f"{last_line(error)}",
                "Change it, or narrow --input-shape or --max-batch-size.",
            ) from error
        if len(outputs) != output_count:
            raise RefusedError(
                f"The model returns {len(outputs)} tensors on {test.description}, and "
                f"{output_count} on {tests[0].description}.",
                "Return the same outputs every time, stacked along the batch.",
            )
        expectations.append(Expectation(test, outputs))
    return expectations


def _require_repeatable(model: EagerModel, expectation: Expectation) -> None:
    inputs = expectation.test.arrays
    if problem := model.difference(inputs, expectation.outputs, model.run(inputs)):
        first, second = model.record_steps(inputs), model.record_steps(inputs)
        line = next((step.line for step in first if step.is_random), "")
        line = line or faulty_line.first_difference(
            first, second, lambda a, b: a.checksum != b.checksum
        )
        raise RefusedError(
            f"The model's answer is random, or depends on earlier calls, even in eval mode: on the "
            f"same input twice, {problem}.{_indented(line)}",
            "Remove the randomness or the state. F.dropout needs training=self.training.",
        )


def _require_batch_dimension(
    model: EagerModel, names: Sequence[str], expectations: Sequence[Expectation]
) -> None:
    for index, name in enumerate(names):
        rank = max(each.outputs[index].ndim for each in expectations)
        for each in expectations:
            shape = each.outputs[index].shape
            if shape[0] == each.test.batch_size and len(shape) == rank:
                continue
            single, many = (model.record_steps(_random_batch(model, n)) for n in (1, _MARKER_BATCH))
            line = faulty_line.first_difference(
                single, many, lambda a, b: len(a.shape) != len(b.shape)
            )
            if single and not line:
                line = single[-1].line
            raise RefusedError(
                f"On {each.test.description}, the output '{name}' has the shape {list(shape)}: it "
                "lacks the batch dimension, along which Triton splits a reply among its "
                f"clients.{_indented(line)}",
                _UNBATCHED_HINT,
            )


def _require_independent_rows(
    model: EagerModel, batch: Expectation, usual_peaks: Sequence[float]
) -> None:
    """Check that rows give the same outputs alone, and beside other rows, as in the batch."""
    inputs, last = batch.test.arrays, batch.test.batch_size - 1
    for row in (*range(min(last, 7)), last):
        alone = rows(inputs, [row])
        expected = [output[row : row + 1] for output in batch.outputs]
        # The batch size decides which kernels run. The other rows' values do not.
        problem = model.difference(
            alone, expected, model.run(alone), loose=True, usual_peaks=usual_peaks
        )
        if not problem and row in (0, last):
            outputs = model.run(_replace_other_rows(model, inputs, row))
            beside_others = [each[row : row + 1] for each in outputs]
            problem = model.difference(alone, expected, beside_others, usual_peaks=usual_peaks)
        if problem:
            marked = _random_batch(model, _MARKER_BATCH)
            line = faulty_line.first_difference(
                model.record_steps(marked),
                model.record_steps(_replace_other_rows(model, marked, 0)),
                lambda a, b: a.shape[:1] == (_MARKER_BATCH,) and a.checksum != b.checksum,
            )
            raise RefusedError(
                "A sample's answer depends on the rest of its batch, so batching would mix one "
                f"client's data into another's: in row {row} of {last + 1}, "
                f"{problem}.{_indented(line)}",
                _mixed_rows_hint(list(model.module.modules())),
            )


def _random_batch(model: EagerModel, size: int, seed: int = 1) -> dict[str, Array]:
    return synthetic.random_inputs(model.call.served, size, seed, (USUAL_FRACTION,))


def _replace_other_rows(model: EagerModel, inputs: Arrays, row: int) -> dict[str, Array]:
    """Return a batch that keeps `row`, and has new, larger values in every other row."""
    batch = _random_batch(model, len(next(iter(inputs.values()))), seed=77)
    for name, array in batch.items():
        if array.dtype.kind == "f":
            array *= 3
        array[row] = inputs[name][row]
    return batch


def _mixed_rows_hint(modules: Sequence[Any]) -> str:
    if any("quantized.dynamic" in type(module).__module__ for module in modules):
        return (
            "Dynamic quantization takes its scale from the whole batch. Quantize statically, or "
            "pass --max-batch-size 0 to serve one sample at a time."
        )
    if all(getattr(module, "batch_first", True) for module in modules):
        return _UNBATCHED_HINT
    return (
        f"{_UNBATCHED_HINT} The model has layers with batch_first=False: if it takes the batch "
        "second, write N there, as in --input-shape 10,N,16."
    )


def _output_spec(name: str, index: int, expectations: Sequence[Expectation]) -> TensorSpec:
    """Describe an output. A size is variable unless it is the same, and not 0, in every test."""
    outputs = [each.outputs[index] for each in expectations]
    forms = {(output.ndim, output.dtype): _type_and_shape(output) for output in outputs}
    if len(forms) > 1:
        raise RefusedError(
            f"The output '{name}' changes its rank or its type from input to input: "
            f"{listing(forms.values())}.",
            "Return it in one form: a config can declare only one. squeeze() needs a dimension.",
        )
    has_batch = all(len(each.outputs[index]) == each.test.batch_size for each in expectations)
    shapes = [output.shape[1:] if has_batch else output.shape for output in outputs]
    sizes_by_dim = zip(*shapes, strict=True)
    shape = tuple(sizes[0] if len(set(sizes)) == 1 and sizes[0] else -1 for sizes in sizes_by_dim)
    dtype = script_io.TYPE_NAMES[torch.from_numpy(outputs[0]).dtype]
    return TensorSpec(name, dtype, shape, batch_axis=has_batch)


def _type_and_shape(array: Array) -> str:
    return f"{array.dtype} {list(array.shape)}"


def _indented(line: str) -> str:
    return f"\n  {line}" if line else ""
