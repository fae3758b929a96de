"""Checks of a config alone, against the rules of Triton's core and of its backend."""

import difflib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from triton_parity.core.signature import fits
from triton_parity.core.triton import config as configs
from triton_parity.core.triton import libtorch_rules
from triton_parity.core.triton.config import Config, schema
from triton_parity.core.triton.findings import Finding, error, warning
from triton_parity.runtime import formats
from triton_parity.runtime.formats.format import Format
from triton_parity.runtime.formats.torchscript import TORCHSCRIPT

WARMUP_FIX = "Correct the warm-up: a failing one can crash the whole server."
# Backends that also have a platform name, which must agree with `backend`.
_PAIRED_BACKENDS = {"pytorch", "tensorrt", "onnxruntime", "tensorflow"}
_PYTHON_RUNTIME_PARAMETERS = {
    "NUM_THREADS",
    "NUM_INTEROP_THREADS",
    "TORCH_COMPILE_OPTIONAL_PARAMETERS",
}


def check(config: Config, backend: str) -> Iterator[Finding]:
    """Check a config. `backend` is the config's own, or the one that Triton infers from files."""
    yield from _check_platform(config)
    if config.max_batch_size < 0:
        yield error("max-batch-size", "max_batch_size is negative", "Write 0 for no batching.")
    file_format = formats.for_config(config, backend)
    is_libtorch = file_format is TORCHSCRIPT
    # `strict`: every tensor must be declared in full. Other backends read them from the file.
    strict = is_libtorch or config.platform in ("ensemble", configs.AOTI)
    yield from _check_tensors(config, backend, strict)
    yield from check_batching(config)
    yield from _check_batch_io(config)
    yield from _check_instances(config, backend)
    yield from _check_warmups(config)
    has_sequences = config.HasField("sequence_batching")
    is_decoupled = config.model_transaction_policy.decoupled
    if config.response_cache.enable and (has_sequences or is_decoupled):
        message = "the response cache works neither with sequences nor with a decoupled model"
        yield error("response-cache", message, "Remove response_cache.")
    if file_format and file_format.load:
        yield from file_format.check_config(config)
        if is_libtorch and not config.batch_input and not has_sequences:
            yield from _check_input_indexes(config)
        yield from _check_parameters(config, file_format)


def _check_platform(config: Config) -> Iterator[Finding]:
    platform, backend = config.platform, config.backend
    implied = configs.backend_of_platform(platform)
    known = [*_PAIRED_BACKENDS, "python"]
    near = difflib.get_close_matches(backend.lower(), known, n=1, cutoff=0.85)
    if platform == "ensemble" and backend:
        yield error("platform", f"an ensemble cannot have the backend '{backend}'", "Remove it.")
    elif platform and platform != "ensemble" and not backend and not implied:
        fix = f'Write platform: "{configs.LIBTORCH}" for TorchScript, or give `backend` alone.'
        yield error("platform", f"'{platform}' is not a platform that Triton knows", fix)
    elif platform and backend in _PAIRED_BACKENDS and backend != implied:
        message = f"platform '{platform}' conflicts with backend '{backend}'"
        yield error("platform", message, "Keep only one of them.")
    elif near:
        if near[0] != backend:
            yield error("platform", f"Triton has no backend '{backend}'", f"Write '{near[0]}'.")
    elif backend in (configs.LIBTORCH, configs.PLAN, configs.ONNX, configs.AOTI):
        message = f"'{backend}' is a platform, not a backend"
        yield error("platform", message, "Write it after `platform:`.")


def _check_tensors(config: Config, backend: str, strict: bool) -> Iterator[Finding]:
    required = ("name", "data_type", "dims") if strict else ("name",)
    for side, tensors in (("input", config.input), ("output", config.output)):
        for tensor in tensors:
            for field in required:
                if not getattr(tensor, field):
                    message = f"{side} '{tensor.name}' has no {field}"
                    yield error("tensor-incomplete", message, "Add it. A scalar has dims: [1].")
            yield from _check_dims(config, side, tensor)
            yield from _check_format(backend, side, tensor, strict)
        for name, count in Counter(tensor.name for tensor in tensors).items():
            if count > 1:
                report = error if side == "input" and strict else warning
                message = f"{side} '{name}' is declared {count} times"
                yield report("duplicate-tensor", message, "Keep one.")


def _check_dims(config: Config, side: str, tensor: Any) -> Iterator[Finding]:
    title = f"{side} '{tensor.name}'"
    dims, shape = list(tensor.dims), list(tensor.reshape.shape)
    if any(size < 1 and size != -1 for size in dims + shape):
        yield error("dims", f"{title} has a size below 1", "Use a positive size, or -1 for any.")
    elif tensor.HasField("reshape") and not shape and not config.max_batch_size:
        fix = "Remove the reshape, or set max_batch_size above 0."
        yield error("reshape", f"{title} has an empty reshape, which needs a batched model", fix)
    elif tensor.HasField("reshape") and dims and _element_counts(dims) != _element_counts(shape):
        message = f"{title} has dims {dims} and reshape {shape}, which differ in size"
        fix = "Give both the same number of elements, with each -1 in the same place."
        yield error("reshape", message, fix)
    elif config.max_batch_size and side == "input" and len(dims) == 3 and shape == [1, *dims]:
        message = f"{title} is reshaped to {shape}, and max_batch_size adds a batch dimension too"
        fix = "Remove the reshape, unless the model takes five dimensions."
        yield warning("batch-dimension", message, fix)


def _element_counts(dims: Sequence[int]) -> list[int]:
    """Split `dims` at each -1, and return the number of elements in each part."""
    counts = [1]
    for size in dims:
        if size == -1:
            counts.append(1)
        else:
            counts[-1] *= size
    return counts


def _check_format(backend: str, side: str, tensor: Any, strict: bool) -> Iterator[Finding]:
    title, rank = f"{side} '{tensor.name}'", len(tensor.dims)
    if side == "input" and tensor.format and rank != 3 and (rank or strict):
        fix = "Remove `format`, or take the batch dimension out of dims."
        yield error("format", f"{title} has an image format and {rank} dims; it needs 3", fix)
    needs_tensorrt = tensor.is_shape_tensor or tensor.is_non_linear_format_io
    if needs_tensorrt and backend not in ("tensorrt", ""):
        message = f"{title} is a shape or non-linear tensor"
        yield error("tensorrt-only", message, "Only a TensorRT plan can have one.")


def check_batching(config: Config) -> Iterator[Finding]:
    limit = config.max_batch_size
    dynamic, sequences = config.dynamic_batching, config.sequence_batching
    for size in (*dynamic.preferred_batch_size, *sequences.oldest.preferred_batch_size):
        if not 1 <= size <= limit:
            message = f"the preferred batch size {size} is outside 1..max_batch_size ({limit})"
            yield error("dynamic-batching", message, "Remove it, or raise max_batch_size.")
    if not 0 <= sequences.direct.minimum_slot_utilization <= 1:
        message = "minimum_slot_utilization is outside 0..1"
        yield error("sequence-batching", message, "Give a fraction.")
    if config.HasField("dynamic_batching") and not limit:
        message = "dynamic_batching does nothing while max_batch_size is 0"
        yield warning("dynamic-batching", message, "Set max_batch_size, or remove it.")
    yield from _check_priorities(dynamic)


def _check_priorities(batcher: Any) -> Iterator[Finding]:
    levels = batcher.priority_levels
    used = [("the default priority", batcher.default_priority_level)]
    used += [("a queue policy's priority", n) for n in sorted(batcher.priority_queue_policy)]
    for setting, level in used:
        if levels and not 1 <= level <= levels:
            message = f"{setting} is {level}, outside 1..priority_levels ({levels})"
            yield error("dynamic-batching", message, "Priorities count from 1.")
        elif level and not levels:
            message = f"{setting} is ignored without priority_levels"
            yield warning("dynamic-batching", message, "Set priority_levels.")
    policies = [batcher.default_queue_policy, *batcher.priority_queue_policy.values()]
    delays = any(p.timeout_action == p.DELAY and p.default_timeout_microseconds for p in policies)
    if batcher.preserve_ordering and (levels > 1 or delays):
        other = "more than one priority level" if levels > 1 else "a timeout whose action is DELAY"
        message = f"preserve_ordering cannot be combined with {other}"
        yield error("dynamic-batching", message, "Remove one of them.")


def _check_batch_io(config: Config) -> Iterator[Finding]:
    inputs = {tensor.name for tensor in config.input}
    outputs = {tensor.name for tensor in config.output}
    for each in (*config.batch_input, *config.batch_output):
        if len(each.source_input) != 1:
            message = f"{list(each.target_name)} has {len(each.source_input)} source inputs"
            yield error("batch-io", message, "Give exactly one.")
        elif inputs and each.source_input[0] not in inputs:
            message = f"there is no input '{each.source_input[0]}'"
            yield error("batch-io", message, "Name a declared input.")
    for each in config.batch_input:
        if configs.type_name(each) not in ("INT32", "FP32"):
            message = f"batch input {list(each.target_name)} has an unsupported type"
            yield error("batch-io", message, "Use TYPE_INT32 or TYPE_FP32.")
    for each in config.batch_output:
        for name, count in Counter(each.target_name).items():
            if count > 1 or (outputs and name not in outputs):
                message = f"the target '{name}' is repeated or is not an output"
                yield error("batch-io", message, "Name each output once.")


def _check_instances(config: Config, backend: str) -> Iterator[Finding]:
    kinds = schema.ModelInstanceGroup
    for group in config.instance_group:
        if group.gpus and group.kind in (kinds.KIND_CPU, kinds.KIND_MODEL):
            message = f"an instance group of {kinds.Kind.Name(group.kind)} lists GPUs"
            yield error("instance-group", message, "Remove `gpus`, or use KIND_GPU.")
        if group.profile and backend not in ("tensorrt", ""):
            yield error("instance-group", "only a TensorRT plan has profiles", "Remove `profile`.")
        if group.kind == kinds.KIND_CPU and backend == "tensorrt":
            yield error("instance-group", "a TensorRT plan cannot run on KIND_CPU", "Use KIND_GPU.")


def _check_warmups(config: Config) -> Iterator[Finding]:
    for sample in config.model_warmup:
        if not sample.batch_size:
            message = f"warm-up '{sample.name}' has no batch_size, and is skipped"
            yield warning("warmup", message, "Add batch_size: 1.")
            continue
        problems = list(_warmup_input_problems(config, sample))
        if config.max_batch_size and sample.batch_size > config.max_batch_size:
            problems.insert(0, f"its batch_size {sample.batch_size} is above max_batch_size")
        for problem in problems:
            yield error("warmup", f"warm-up '{sample.name}': {problem}", WARMUP_FIX)


def _warmup_input_problems(config: Config, sample: Any) -> Iterator[str]:
    tensors = {tensor.name: tensor for tensor in config.input}
    has_hidden_inputs = config.batch_input or config.HasField("sequence_batching")
    for name, tensor in tensors.items():
        if name not in sample.inputs and not tensor.optional:
            yield f"the input '{name}' is missing"
    for name, actual in sorted(sample.inputs.items()):
        expected = tensors.get(name)
        if actual.WhichOneof("input_data_type") is None or min(actual.dims, default=0) < 0:
            yield f"'{name}' needs fixed dims and a source of data"
        elif expected is None:
            if tensors and not has_hidden_inputs:
                yield f"'{name}' is not an input"
        elif expected.data_type and actual.data_type != expected.data_type:
            yield f"'{name}' has a different type from the input"
        elif expected.dims and not fits(actual.dims, expected.dims):
            yield f"'{name}' has dims {list(actual.dims)}, but the input has {list(expected.dims)}"


def _check_input_indexes(config: Config) -> Iterator[Finding]:
    """Check names such as `input__1` without the file, assuming no argument is named like that."""
    names = [tensor.name for tensor in config.input]
    if libtorch_rules.indexes(names) and all(name.lower().startswith("input__") for name in names):
        yield from libtorch_rules.binding_problems(config, ())


def _check_parameters(config: Config, file_format: Format) -> Iterator[Finding]:
    known = {each.upper(): each for each in file_format.parameters}
    for key in sorted(config.parameters):
        if key in known.values() or key.startswith("triton_parity_"):
            continue
        if key in _PYTHON_RUNTIME_PARAMETERS and file_format is TORCHSCRIPT:
            fix = "It belongs to the Python runtime. INTRA_OP_THREAD_COUNT sets the threads here."
        else:
            near = difflib.get_close_matches(key.upper()[:100], known, n=1, cutoff=0.75)
            fix = (
                f"Write {known[near[0]]}." if near else "Remove it, unless something else reads it."
            )
        message = f"the {file_format.backend_title} ignores the parameter '{key}'"
        yield warning("unknown-parameter", message, fix)
