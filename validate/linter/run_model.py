"""Running a model file, and checking its real inputs and outputs against its config.

This executes the file's code, so it runs as a child process. Each line of standard input is a JSON
pair of a config's text and a file's path. For each, it adds a line of findings to `sys.argv[1]`.
"""

import json
import math
import re
import sys
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from triton_parity.core import output_diff
from triton_parity.core.datasets import synthetic
from triton_parity.core.errors import InputError, ModelError, UnavailableError
from triton_parity.core.signature import Array, TensorSpec, fits, reshape_sizes
from triton_parity.core.triton import config as configs
from triton_parity.core.triton.config import Config
from triton_parity.core.triton.findings import Finding, error, warning
from triton_parity.runtime import local
from triton_parity.runtime.executor import ConfigMismatchError, Executor, ForwardError
from triton_parity.runtime.formats import archives, tensorrt_engine
from triton_parity.validate.linter import config_rules, request_sizes
from triton_parity.validate.linter.request_sizes import Shapes, Sizes

Tensors = dict[str, Array]
Failures = list[tuple[Shapes, ModelError]]
_ON_GPU = "Lint it on the GPU machine too."
_SIZES_CHECKED = 2
_MAX_GUESSES = 30
# Outputs count as equal if they differ by at most this fraction of their largest value.
_EQUAL_WITHIN = 1e-3
# PyTorch errors that another input size would not cure.
_WRONG_AT_ANY_SIZE = re.compile(
    r"dtype|[Tt]ype|\dD |dimensional|Dimension out of range|KeyError|argument"
)


def check(config: Config, file: Path) -> Iterator[Finding]:
    """Load a model file, send it test requests, and report what contradicts its config."""
    device = local.device_for(config, file)
    try:
        executor = local.load_executor(config, file, device)
    except ConfigMismatchError as mismatch:
        yield from mismatch.findings
        return
    except UnavailableError as problem:
        yield warning("not-run", problem.message.rstrip("."), problem.hint or _ON_GPU)
        return
    except InputError as problem:
        yield _load_failure(file, problem)
        return
    config = executor.config  # The backend may have completed it.
    findings = list(executor.findings())
    yield from findings
    if any(each.severity == "error" for each in findings):
        return
    if config.batch_input or config.HasField("sequence_batching"):
        message = "it was loaded but not run, since Triton's scheduler makes some of its inputs"
        yield warning("not-run", message, "Send it requests on a server.")
        return
    executor.optimize = False
    yield from _check_requests(executor, request_sizes.declared(config, file))
    yield from _check_warmups(executor)


def _load_failure(file: Path, problem: InputError) -> Finding:
    """An engine only gets a warning: the server may have the GPU and libraries that built it."""
    message = problem.message.rstrip(".")
    if not archives.is_zip(file):
        return error("model-file", message, problem.hint)
    from triton_parity.runtime.jit import script_io

    try:
        has_engine = archives.code_mentions(file, script_io.ENGINE_CLASS)
        engines = tensorrt_engine.engines_in(file)
    except InputError:
        has_engine = False
    if not has_engine:
        return error("model-file", message, problem.hint)
    # The list is empty if a newer Torch-TensorRT stored the engine in an unknown layout.
    details = f" ({engines[0]})" if engines else ""
    return warning(
        "not-run",
        f"its TensorRT engine{details} does not load on this machine: {message}",
        "Compare it on the server that it was built for.",
    )


def _make_inputs(config: Config, shapes: Shapes, seed: int, constant: int | None = None) -> Tensors:
    """Return random inputs. With `constant`, numeric inputs are filled with that value."""
    inputs = {}
    for index, tensor in enumerate(config.input):
        rows, *rest = shapes[tensor.name]
        spec = TensorSpec(tensor.name, configs.type_name(tensor), tuple(rest))
        array = synthetic.random_inputs([spec], rows, seed * 100 + index)[tensor.name]
        if constant is not None and spec.dtype != "BYTES":
            array = np.full_like(array, constant)
        inputs[tensor.name] = array
    return inputs


def _forward(executor: Executor, inputs: Tensors) -> Tensors:
    values = {name: executor.to_value(array) for name, array in inputs.items()}
    return {name: executor.to_array(value) for name, value in executor.forward(values).items()}


def _send(executor: Executor, shapes: Shapes) -> Tensors:
    """Try random values, then zeros, then ones, since a model may validate its input values."""
    failures = []
    for constant in (None, 0, 1):
        try:
            return _forward(executor, _make_inputs(executor.config, shapes, 0, constant))
        except ModelError as failure:
            failures.append(failure)
    raise failures[0]


def _check_warmups(executor: Executor) -> Iterator[Finding]:
    config = executor.config
    for sample in (each for each in config.model_warmup if each.batch_size):
        batch_dim = (sample.batch_size,) if config.max_batch_size else ()
        shapes = {
            t.name: batch_dim
            + reshape_sizes(sample.inputs[t.name].dims, t.dims, configs.model_dims(t))
            for t in config.input
        }
        try:
            _forward(executor, _make_inputs(config, shapes, seed=0, constant=0))
        except ModelError as failure:
            message = f"warm-up '{sample.name}' fails: {failure.message}"
            yield error("warmup", message, config_rules.WARMUP_FIX)


def _check_requests(executor: Executor, declared: list[Sizes]) -> Iterator[Finding]:
    """Find input sizes that the model accepts, then check its outputs at several batch sizes."""
    config = executor.config
    working, failures = _find_working_sizes(executor, declared)
    if not working:
        yield _no_request_worked(config, failures)
        return
    limit = max(config.max_batch_size, 1)
    batches = sorted({1, min(2, limit), min(3, limit), limit})
    requests = [(batch, working[0]) for batch in batches] + [(1, sizes) for sizes in working[1:]]
    for batch, sizes in requests:
        findings = list(_check_request(executor, batch, sizes))
        yield from findings
        # Further requests would only repeat the finding.
        if any(batch > 1 or each.severity == "error" for each in findings):
            return
    shapes = request_sizes.shapes(config, min(3, limit), working[0])
    if shapes:
        yield from _check_consistency(executor, shapes)


def _find_working_sizes(executor: Executor, declared: list[Sizes]) -> tuple[list[Sizes], Failures]:
    """Try the declared sizes, or else guesses. Return those that worked, and the failures."""
    config = executor.config
    guessing = request_sizes.has_variable_dims(config) and not declared
    candidates = declared or request_sizes.guessed(config)
    working: list[Sizes] = []
    failures: Failures = []
    for sizes in candidates:  # The list grows as errors suggest more sizes.
        shapes = request_sizes.shapes(config, 1, sizes)
        if not shapes or len(working) == _SIZES_CHECKED:
            continue
        try:
            _send(executor, shapes)
            working.append(sizes)
        except ModelError as failure:
            failures.append((shapes, failure))
            if guessing and len(candidates) < _MAX_GUESSES:
                guesses = request_sizes.named_in_error(config, failure.message)
                candidates += [each for each in guesses if each not in candidates]
    return working, failures


def _no_request_worked(config: Config, failures: Failures) -> Finding:
    """Report an error, or only a warning if a size that was not tried might still work."""
    if not failures:
        return warning("not-run", "even one request is too large to try", "Compare it on a server.")
    shapes, failure = failures[0]
    size_may_be_the_cause = (
        request_sizes.has_variable_dims(config)
        and isinstance(failure, ForwardError)
        and not all(_WRONG_AT_ANY_SIZE.search(each.message) for _, each in failures)
    )
    return _request_failure(shapes, failure, is_certain=not size_may_be_the_cause)


def _request_failure(shapes: Shapes, failure: ModelError, *, is_certain: bool) -> Finding:
    inputs = ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items())
    fix = "Check dims and data_type. With max_batch_size above 0, Triton adds the batch dimension."
    report = error if is_certain else warning
    message = f"given {inputs}: {failure.message.rstrip('.')}"
    return report("request-fails", message, failure.hint or fix)


def _check_request(executor: Executor, batch: int, sizes: Sizes) -> Iterator[Finding]:
    shapes = request_sizes.shapes(executor.config, batch, sizes)
    if not shapes:
        return
    try:
        outputs = _send(executor, shapes)
    except ModelError as failure:
        yield _request_failure(shapes, failure, is_certain=True)
        return
    for tensor in executor.config.output:
        yield from _check_output(executor.config, tensor, outputs[tensor.name], batch)


def _check_output(config: Config, tensor: Any, array: Array, batch: int) -> Iterator[Finding]:
    if array.dtype.hasobject != (configs.type_name(tensor) == "BYTES"):
        message = f"output '{tensor.name}' is returned as strings, but is declared as another type"
        yield error("output-type", message, "Use TYPE_STRING.")
    elif config.max_batch_size and len(array) != batch:
        yield error(
            "output-batch",
            f"for a batch of {batch}, output '{tensor.name}' has the shape {list(array.shape)}; "
            "Triton splits the first dimension among requests, so clients get each other's values",
            "Return one row for each sample, or set max_batch_size to 0.",
        )
    else:
        yield from _check_shape(tensor, array.shape[1:] if config.max_batch_size else array.shape)


def _check_shape(tensor: Any, shape: tuple[int, ...]) -> Iterator[Finding]:
    """Check an output's shape. A mismatch that clients can still decode is only a warning."""
    dims = configs.model_dims(tensor)
    fits_squeezed = fits([s for s in shape if s != 1], [s for s in dims if s != 1])
    only_ones_differ = fits_squeezed or (shape[:1] == (1,) and fits(shape[1:], dims))
    same_size = -1 not in dims and math.prod(shape) == math.prod(dims)
    is_reshaped = tensor.HasField("reshape") and same_size
    if fits(shape, dims) or (only_ones_differ and is_reshaped):
        return
    report = warning if only_ones_differ or is_reshaped else error
    yield report(
        "output-shape",
        f"output '{tensor.name}' is declared as {list(dims)}, but the model returns {list(shape)}",
        "Declare the real shape: Triton does not check it, and clients rely on it.",
    )


def _check_consistency(executor: Executor, shapes: Shapes) -> Iterator[Finding]:
    """Check that a sample's output is repeatable, and independent of the rest of its batch."""
    config = executor.config
    inputs = _make_inputs(config, shapes, seed=1)
    expected = _try_forward(executor, inputs)
    if _differ(expected, _try_forward(executor, inputs), slice(None)):
        fix = "Call eval() before saving: the backend does not call it."
        yield warning("random-output", "the same request gets different outputs", fix)
    elif config.max_batch_size > 1 and _mixes_rows(executor, inputs, expected):
        report = error if config.HasField("dynamic_batching") else warning
        yield report(
            "rows-mixed",
            "a sample's output depends on the other rows of its batch, which under dynamic "
            "batching are other clients' data",
            executor.fix_for_mixed_rows,
        )
    elif executor.in_training_mode:
        message = "the file was saved in training mode"
        yield warning("training-mode", message, "Call eval() before saving.")


def _mixes_rows(executor: Executor, inputs: Tensors, expected: Tensors | None) -> bool:
    """Return whether the first or last row's output changes when the other rows are replaced."""
    shapes = {name: array.shape for name, array in inputs.items()}
    batch = len(next(iter(inputs.values())))
    for row in (0, batch - 1):
        mixed = _make_inputs(executor.config, shapes, seed=2)
        for name, array in mixed.items():
            array[row] = inputs[name][row]
        if _differ(expected, _try_forward(executor, mixed), slice(row, row + 1)):
            return True
    return False


def _try_forward(executor: Executor, inputs: Tensors) -> Tensors | None:
    try:
        return _forward(executor, inputs)
    except ModelError:
        return None


def _differ(expected: Tensors | None, actual: Tensors | None, rows: slice) -> bool:
    """Return whether any float output differs in `rows`. A request that failed proves nothing."""
    if expected is None or actual is None:
        return False
    return any(
        output_diff.difference(values[rows], actual[name][rows]).exceeds(relative_gap=_EQUAL_WITHIN)
        for name, values in expected.items()
        if values.shape == actual[name].shape and values.dtype.kind == "f"
    )


def main(results: Path) -> None:
    for line in sys.stdin:
        config_text, path = json.loads(line)
        findings = [asdict(each) for each in check(configs.parse(config_text), Path(path))]
        with results.open("a") as file:
            file.write(json.dumps(findings) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
