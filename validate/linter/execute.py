"""A TorchScript file's real signature and real outputs, against its config.

This runs the file's code, so it is a program of its own. It reads one JSON line for each model
on standard input, and appends a line of findings for each to the file that it is given.
"""

import json
import math
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from triton_parity.core import files, output_diff
from triton_parity.core.datasets import synthetic
from triton_parity.core.errors import InputError, ModelError, UnavailableError
from triton_parity.core.repository import manifest as manifests
from triton_parity.core.signature import Array, TensorSpec, carry, fill, fits
from triton_parity.core.triton import config as configs
from triton_parity.core.triton.config import Config
from triton_parity.core.triton.findings import Finding, error, warning
from triton_parity.runtime import local
from triton_parity.runtime.executor import ConfigMismatchError, Executor
from triton_parity.runtime.formats import archives, tensorrt_engine
from triton_parity.runtime.jit import script_io

_SIZES = (32, 8, 224, 4, 3, 2, 1, 16, 64, 128)
_MAX_ELEMENTS = 1 << 25
_WRONG_AT_ANY_SIZE = re.compile(
    r"dtype|[Tt]ype|\dD |dimensional|Dimension out of range|KeyError|argument"
)
Tensors = dict[str, Array]
# For each input, a size for each of its variable dimensions.
Sizes = dict[str, list[int]]


def check(config: Config, file: Path) -> Iterator[Finding]:
    device = local.device_for(config)
    try:
        executor = local.load_executor(config, file, device)
    except ConfigMismatchError as mismatch:
        yield from mismatch.findings
        return
    except UnavailableError as problem:
        yield warning("not-run", problem.message.rstrip("."), "Lint it on the GPU machine too.")
        return
    except InputError as problem:
        yield _load_failure(file, problem)
        return
    findings = list(executor.findings())
    yield from findings
    has_hidden_inputs = config.batch_input or config.HasField("sequence_batching")
    if has_hidden_inputs or any(each.severity == "error" for each in findings):
        return
    executor.optimize = False
    yield from _answers(executor, _declared_sizes(config, file))
    for sample in (each for each in config.model_warmup if each.batch_size):
        sizes = {
            t.name: carry(sample.inputs[t.name].dims, t.dims, configs.model_dims(t))
            for t in config.input
        }
        lead = (sample.batch_size,) * bool(config.max_batch_size)
        inputs = _inputs(
            config, {name: lead + shape for name, shape in sizes.items()}, 0, constant=0
        )
        if isinstance(failure := _forward(executor, inputs), ModelError):
            fix = "Correct it: a warm-up that fails can crash the whole server."
            yield error("warmup", f"warm-up '{sample.name}' fails: {failure.message}", fix)


def _load_failure(file: Path, problem: InputError) -> Finding:
    """An engine loads only where the GPU and the libraries are those that built it. So a failure
    on this machine says nothing about the server."""
    message = problem.message.rstrip(".")
    try:
        has_engine = archives.code_mentions(file, script_io.ENGINE_CLASS)
        built = tensorrt_engine.engines_in(file)
    except InputError:
        has_engine = False
    if not has_engine:
        return error("model-file", message, problem.hint)
    # A later Torch-TensorRT may store its engines in a layout that cannot be read.
    details = f" ({built[0]})" if built else ""
    return warning(
        "not-run",
        f"its TensorRT engine{details} does not load on this machine: {message}",
        "Compare it on the server that it was built for.",
    )


def _declared_sizes(config: Config, file: Path) -> list[Sizes]:
    """Sizes to try that the file's manifest allows: the smallest, and some a little larger.

    Empty if no manifest describes this file and each of the config's variable dimensions.
    """
    try:
        manifest = manifests.Manifest.read(file.with_name(manifests.FILE))
    except InputError:
        return []
    specs = {spec.name: spec for spec in manifest.signature.inputs}
    smallest, larger = {}, {}
    for tensor in config.input:
        spec = specs.get(tensor.name)
        if spec is None or len(spec.bounds) != _variable_dims(tensor):
            return []
        variable = [each for size, each in zip(spec.shape, spec.sizes, strict=True) if size == -1]
        smallest[tensor.name] = [allowed[0] for allowed in variable]
        larger[tensor.name] = [_a_little_larger(allowed) for allowed in variable]
    if manifest.sha256 != files.sha256(file):
        return []
    return [smallest] if larger == smallest else [smallest, larger]


def _a_little_larger(allowed: range) -> int:
    """An allowed size about 32 above the smallest, and at least one step above it."""
    steps = max(32 // allowed.step, 1)
    return allowed[min(steps, len(allowed) - 1)]


def _everywhere(config: Config, size: int) -> Sizes:
    """The same size for every variable dimension."""
    return {tensor.name: [size] * _variable_dims(tensor) for tensor in config.input}


def _variable_dims(tensor: Any) -> int:
    return list(configs.model_dims(tensor)).count(-1)


def _inputs(
    config: Config, shapes: Mapping[str, tuple[int, ...]], seed: int, constant: int | None = None
) -> Tensors:
    found = {}
    for at, tensor in enumerate(config.input):
        first, *rest = shapes[tensor.name]
        spec = TensorSpec(tensor.name, configs.type_name(tensor), tuple(rest))
        array = synthetic.random_inputs([spec], first, seed * 100 + at)[tensor.name]
        found[tensor.name] = (
            array if constant is None or spec.dtype == "BYTES" else np.full_like(array, constant)
        )
    return found


def _forward(executor: Executor, inputs: Tensors) -> Tensors | ModelError:
    try:
        answer = executor.forward(
            {n: local.to_value(a, executor.device) for n, a in inputs.items()}
        )
    except ModelError as failure:
        return failure
    return {name: local.to_array(value) for name, value in answer.items()}


def _shapes(config: Config, batch: int, sizes: Sizes) -> dict[str, tuple[int, ...]] | None:
    lead = (batch,) * bool(config.max_batch_size)
    shapes = {t.name: lead + fill(configs.model_dims(t), sizes[t.name]) for t in config.input}
    return shapes if sum(map(math.prod, shapes.values())) <= _MAX_ELEMENTS else None


def _attempt(executor: Executor, shapes: Mapping[str, tuple[int, ...]]) -> Tensors | ModelError:
    """Zeros and ones as well, so that a model that checks its values is not blamed for ours."""
    failures = []
    for constant in (None, 0, 1):
        answer = _forward(executor, _inputs(executor.config, shapes, 0, constant))
        if not isinstance(answer, ModelError):
            return answer
        failures.append(answer)
    return failures[0]


def _answers(executor: Executor, declared: list[Sizes]) -> Iterator[Finding]:
    """Send requests of the declared sizes, or of guessed ones where none are declared."""
    config = executor.config
    variable = any(-1 in tensor.dims for tensor in config.input)
    guessing = variable and not declared
    if guessing:
        candidates = [_everywhere(config, size) for size in _SIZES]
    else:
        candidates = declared or [_everywhere(config, 1)]
    working: list[Sizes] = []
    failures = []
    for sizes in candidates:
        if len(working) == 2 or not (shapes := _shapes(config, 1, sizes)):
            continue
        answer = _attempt(executor, shapes)
        if not isinstance(answer, ModelError):
            working.append(sizes)
            continue
        failures.append((shapes, answer))
        if guessing and len(candidates) < 30:
            # The message often names the size that it wanted.
            named = {int(word) for word in re.findall(r"[1-9][0-9]{0,4}", answer.message)}
            guesses = [_everywhere(config, size) for size in sorted(named)]
            candidates += [each for each in guesses if each not in candidates]
    if not working and not failures:
        yield warning("not-run", "one request is too large to try", "Compare it on a server.")
    elif not working:
        shapes, failure = failures[0]
        sure = (
            not variable
            or not failure.message.startswith("PyTorch")
            or all(_WRONG_AT_ANY_SIZE.search(each.message) for _, each in failures)
        )
        yield _failed(error if sure else warning, shapes, failure)
    limit = max(config.max_batch_size, 1)
    tries = [
        (batch, sizes)
        for sizes in working[:1]
        for batch in sorted({1, min(2, limit), min(3, limit), limit})
    ]
    for batch, sizes in tries + [(1, sizes) for sizes in working[1:]]:
        if shapes := _shapes(config, batch, sizes):
            answer = _attempt(executor, shapes)
            if isinstance(answer, ModelError):
                found = [_failed(error, shapes, answer)]
            else:
                found = [
                    f for t in config.output for f in _output(config, t, answer[t.name], batch)
                ]
            yield from found
            if found and (batch > 1 or any(each.severity == "error" for each in found)):
                return
    if working and (shapes := _shapes(config, min(limit, 3), working[0])):
        yield from _behaviour(executor, shapes)


def _failed(report: Any, shapes: Mapping[str, tuple[int, ...]], failure: ModelError) -> Finding:
    given = ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items())
    fix = (
        "Check dims and data_type. With max_batch_size above 0, "
        "Triton adds the batch dimension itself."
    )
    found: Finding = report(
        "request-fails", f"given {given}: {failure.message.rstrip('.')}", failure.hint or fix
    )
    return found


def _output(config: Config, tensor: Any, array: Array, batch: int) -> Iterator[Finding]:
    who, dims = f"output '{tensor.name}'", configs.model_dims(tensor)
    shape = array.shape[bool(config.max_batch_size) :]
    if array.dtype.hasobject != (configs.type_name(tensor) == "BYTES"):
        yield error(
            "output-type",
            f"{who} is returned as strings, and declared otherwise",
            "Use TYPE_STRING.",
        )
    elif config.max_batch_size and len(array) != batch:
        yield error(
            "output-batch",
            f"for a batch of {batch}, {who} has the shape {list(array.shape)}; Triton slices its "
            "first dimension among the requests, so clients would get each other's values",
            "Return one row for each sample, or set max_batch_size to 0.",
        )
    elif not fits(shape, dims):
        squeezed = fits([s for s in shape if s != 1], [s for s in dims if s != 1])
        squeezed = squeezed or (shape[:1] == (1,) and fits(shape[1:], dims))
        relabelled = (
            tensor.HasField("reshape") and -1 not in dims and math.prod(shape) == math.prod(dims)
        )
        message = f"{who} is declared as {list(dims)}, and the model returns {list(shape)}"
        if not (squeezed and relabelled):
            fix = "Declare the real shape: Triton does not check it, and clients rely on it."
            yield (warning if squeezed or relabelled else error)("output-shape", message, fix)


def _behaviour(executor: Executor, shapes: Mapping[str, tuple[int, ...]]) -> Iterator[Finding]:
    config = executor.config
    inputs, others = _inputs(config, shapes, 1), _inputs(config, shapes, 2)
    first, again = _forward(executor, inputs), _forward(executor, inputs)

    def differs(one: Tensors | ModelError, other: Tensors | ModelError, rows: slice) -> bool:
        if isinstance(one, ModelError) or isinstance(other, ModelError):
            return False
        return any(
            output_diff.difference(values[rows], other[name][rows]).exceeds(relative_gap=1e-3)
            for name, values in one.items()
            if values.shape == other[name].shape and values.dtype.kind == "f"
        )

    if differs(first, again, slice(None)):
        fix = "Call eval() before saving: the backend never does."
        yield warning("random-output", "the same request gets different answers", fix)
        return
    for row in (0, len(next(iter(inputs.values()))) - 1) if config.max_batch_size > 1 else ():
        mixed = {name: array.copy() for name, array in others.items()}
        for name, array in mixed.items():
            array[row] = inputs[name][row]
        if differs(first, _forward(executor, mixed), slice(row, row + 1)):
            yield (error if config.HasField("dynamic_batching") else warning)(
                "rows-mixed",
                "a sample's answer depends on the other rows of its batch, which under dynamic "
                "batching are other clients' data",
                "Save the model in eval mode, or set max_batch_size to 0.",
            )
            return
    if executor.in_training_mode:
        yield warning(
            "training-mode", "the file was saved in training mode", "Call eval() before saving."
        )


def main(results: Path) -> None:
    torch.manual_seed(0)
    for line in sys.stdin:
        task = json.loads(line)
        findings = check(configs.parse(task["config"]), Path(task["file"]))
        text = json.dumps([asdict(each) for each in findings])
        with results.open("a") as file:
            file.write(text + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
