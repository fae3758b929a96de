"""The rules of Triton's core and of the libtorch backend that a config can break by itself."""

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
from triton_parity.runtime.formats.torchscript import TORCHSCRIPT

_PAIRED_BACKENDS = {"pytorch", "tensorrt", "onnxruntime", "tensorflow"}
_OTHER_RUNTIME = {"NUM_THREADS", "NUM_INTEROP_THREADS", "TORCH_COMPILE_OPTIONAL_PARAMETERS"}


def is_libtorch(config: Config, backend: str) -> bool:
    return formats.for_config(config, backend) is TORCHSCRIPT


def check(config: Config, backend: str) -> Iterator[Finding]:
    """`backend` is the config's own, or the one that Triton infers from the files."""
    yield from _platform(config)
    if config.max_batch_size < 0:
        yield error("max-batch-size", "max_batch_size is negative", "Write 0 for no batching.")
    # The other backends fill in what is left out from the model file.
    complete = is_libtorch(config, backend) or config.platform == "ensemble"
    for side, tensors in (("input", config.input), ("output", config.output)):
        for tensor in tensors:
            yield from _tensor(config, backend, side, tensor, complete)
        for name, count in Counter(tensor.name for tensor in tensors).items():
            if count > 1:
                report = error if side == "input" and complete else warning
                yield report(
                    "duplicate-tensor", f"{side} '{name}' is declared {count} times", "Keep one."
                )
    yield from batching(config)
    yield from _batch_tensors(config)
    yield from _instances(config, backend)
    yield from _warmup(config)
    sequenced = config.HasField("sequence_batching")
    if config.response_cache.enable and (sequenced or config.model_transaction_policy.decoupled):
        yield error(
            "response-cache",
            "the response cache works neither with sequences nor with a decoupled model",
            "Remove response_cache.",
        )
    if is_libtorch(config, backend):
        yield from (error(p.rule, p.cause, p.fix) for p in libtorch_rules.config_problems(config))
        if not config.batch_input and not sequenced:
            yield from _input_indexes(config)
        yield from _parameters(config)


def _platform(config: Config) -> Iterator[Finding]:
    platform, backend = config.platform, config.backend
    implied = configs.backend_of_platform(platform)
    if platform == "ensemble" and backend:
        yield error("platform", f"an ensemble cannot have the backend '{backend}'", "Remove it.")
    elif platform and platform != "ensemble" and not backend and not implied:
        fix = f'Write platform: "{configs.LIBTORCH}" for TorchScript, or give `backend` alone.'
        yield error("platform", f"'{platform}' is not a platform that Triton knows", fix)
    elif platform and backend in _PAIRED_BACKENDS and backend != implied:
        yield error(
            "platform", f"platform '{platform}' does not go with backend '{backend}'", "Keep one."
        )
    elif near := difflib.get_close_matches(backend.lower(), [*_PAIRED_BACKENDS, "python"], 1, 0.85):
        if near[0] != backend:
            yield error("platform", f"Triton has no backend '{backend}'", f"Write '{near[0]}'.")
    elif backend in (configs.LIBTORCH, configs.PLAN, "onnxruntime_onnx"):
        yield error(
            "platform", f"'{backend}' is a platform, not a backend", "Write it after `platform:`."
        )


def _runs(dims: Sequence[int]) -> list[int]:
    """The number of elements between each variable size and the next."""
    runs = [1]
    for size in dims:
        runs = [*runs, 1] if size == -1 else [*runs[:-1], runs[-1] * size]
    return runs


def _tensor(
    config: Config, backend: str, side: str, tensor: Any, complete: bool
) -> Iterator[Finding]:
    who, dims = f"{side} '{tensor.name}'", list(tensor.dims)
    shape = list(tensor.reshape.shape)
    for field, missing in (
        ("name", not tensor.name),
        ("data_type", not tensor.data_type),
        ("dims", not dims),
    ):
        if missing and (complete or field == "name"):
            yield error(
                "tensor-incomplete", f"{who} has no {field}", "Add it. A scalar has dims: [1]."
            )
    if any(size < 1 and size != -1 for size in dims + shape):
        yield error("dims", f"{who} has a size below 1", "Use sizes from 1 up, or -1 for any size.")
    elif tensor.HasField("reshape") and not shape and not config.max_batch_size:
        fix = "Remove the reshape, or set max_batch_size above 0."
        yield error("reshape", f"{who} has an empty reshape, which needs a batched model", fix)
    elif tensor.HasField("reshape") and dims and _runs(dims) != _runs(shape):
        fix = "Make both hold the same elements, with each -1 in the same place."
        yield error(
            "reshape", f"{who} has dims {dims} and reshape {shape}, which differ in size", fix
        )
    elif config.max_batch_size and side == "input" and len(dims) == 3 and shape == [1, *dims]:
        yield warning(
            "batch-dimension",
            f"{who} is reshaped to {shape}, and max_batch_size puts a batch dimension before that",
            "Remove the reshape, unless the model takes five dimensions.",
        )
    if side == "input" and tensor.format and len(dims) != 3 and (dims or complete):
        fix = "Remove `format`, or take the batch dimension out of dims."
        yield error("format", f"{who} has an image format and {len(dims)} dims; it needs 3", fix)
    special = tensor.is_shape_tensor or tensor.is_non_linear_format_io
    if special and backend not in ("tensorrt", ""):
        yield error(
            "tensorrt-only", f"{who} is a shape or non-linear tensor", "Only a plan can have one."
        )


def batching(config: Config) -> Iterator[Finding]:
    batcher, limit = config.dynamic_batching, config.max_batch_size
    for size in (
        *batcher.preferred_batch_size,
        *config.sequence_batching.oldest.preferred_batch_size,
    ):
        if not 1 <= size <= limit:
            message = f"the preferred batch size {size} lies outside 1..max_batch_size ({limit})"
            yield error("dynamic-batching", message, "Remove it, or raise max_batch_size.")
    if not 0 <= config.sequence_batching.direct.minimum_slot_utilization <= 1:
        yield error(
            "sequence-batching", "minimum_slot_utilization lies outside 0..1", "Give a fraction."
        )
    if config.HasField("dynamic_batching") and not limit:
        message = "dynamic_batching does nothing while max_batch_size is 0"
        yield warning("dynamic-batching", message, "Set max_batch_size, or remove it.")
    levels = batcher.priority_levels
    named = [("the default priority", batcher.default_priority_level)]
    named += [
        ("a queue policy's priority", level) for level in sorted(batcher.priority_queue_policy)
    ]
    for what, level in named:
        if levels and not 1 <= level <= levels:
            message = f"{what} is {level}, outside 1..priority_levels ({levels})"
            yield error("dynamic-batching", message, "Priorities count from 1.")
        elif level and not levels:
            yield warning(
                "dynamic-batching",
                f"{what} is ignored without priority_levels",
                "Set priority_levels.",
            )
    policies = [batcher.default_queue_policy, *batcher.priority_queue_policy.values()]
    delays = any(p.timeout_action == p.DELAY and p.default_timeout_microseconds for p in policies)
    if batcher.preserve_ordering and (levels > 1 or delays):
        other = "more than one priority level" if levels > 1 else "a timeout whose action is DELAY"
        yield error(
            "dynamic-batching", f"preserve_ordering cannot go with {other}", "Remove one of them."
        )


def _batch_tensors(config: Config) -> Iterator[Finding]:
    inputs, outputs = ({tensor.name for tensor in side} for side in (config.input, config.output))
    for each in (*config.batch_input, *config.batch_output):
        if len(each.source_input) != 1:
            message = f"{list(each.target_name)} has {len(each.source_input)} source inputs"
            yield error("batch-io", message, "Give exactly one.")
        elif inputs and each.source_input[0] not in inputs:
            yield error(
                "batch-io", f"there is no input '{each.source_input[0]}'", "Name a declared input."
            )
    for each in config.batch_input:
        if configs.type_name(each) not in ("INT32", "FP32"):
            yield error(
                "batch-io",
                f"batch input {list(each.target_name)} has another type",
                "Use TYPE_INT32 or TYPE_FP32.",
            )
    for each in config.batch_output:
        for name, count in Counter(each.target_name).items():
            if count > 1 or (outputs and name not in outputs):
                yield error(
                    "batch-io",
                    f"the target '{name}' is repeated or is no output",
                    "Name each output once.",
                )


def _instances(config: Config, backend: str) -> Iterator[Finding]:
    kinds = schema.ModelInstanceGroup
    for group in config.instance_group:
        if group.gpus and group.kind in (kinds.KIND_CPU, kinds.KIND_MODEL):
            message = f"an instance group of {kinds.Kind.Name(group.kind)} lists GPUs"
            yield error("instance-group", message, "Remove `gpus`, or use KIND_GPU.")
        if group.profile and backend not in ("tensorrt", ""):
            yield error("instance-group", "only a TensorRT plan has profiles", "Remove `profile`.")
        if group.kind == kinds.KIND_CPU and backend == "tensorrt":
            yield error("instance-group", "a TensorRT plan cannot run on KIND_CPU", "Use KIND_GPU.")


def _warmup(config: Config) -> Iterator[Finding]:
    tensors = {tensor.name: tensor for tensor in config.input}
    plain = tensors and not config.batch_input and not config.HasField("sequence_batching")
    for sample in config.model_warmup:
        problems = []
        if not sample.batch_size:
            yield warning(
                "warmup",
                f"warm-up '{sample.name}' has no batch_size, and is skipped",
                "Add batch_size: 1.",
            )
            continue
        if config.max_batch_size and sample.batch_size > config.max_batch_size:
            problems.append(f"its batch_size {sample.batch_size} is above max_batch_size")
        problems += [
            f"it lacks '{n}'"
            for n, t in tensors.items()
            if n not in sample.inputs and not t.optional
        ]
        for name, given in sorted(sample.inputs.items()):
            tensor = tensors.get(name)
            if given.WhichOneof("input_data_type") is None or min(given.dims, default=0) < 0:
                problems.append(f"'{name}' needs fixed dims and a source of data")
            elif tensor is None:
                problems += [f"'{name}' is no input"] if plain else []
            elif tensor.data_type and given.data_type != tensor.data_type:
                problems.append(f"'{name}' has another type than the input")
            elif tensor.dims and not fits(given.dims, tensor.dims):
                problems.append(
                    f"'{name}' has dims {list(given.dims)}, and the input {list(tensor.dims)}"
                )
        for problem in problems:
            fix = "Correct it: a warm-up that fails can crash the whole server."
            yield error("warmup", f"warm-up '{sample.name}': {problem}", fix)


def _input_indexes(config: Config) -> Iterator[Finding]:
    """Names such as `input__1` are argument names only in theory, so no file is needed to tell."""
    names = [tensor.name for tensor in config.input]
    if libtorch_rules.indexes(names) and all(name.lower().startswith("input__") for name in names):
        yield from (
            error(p.rule, p.cause, p.fix) for p in libtorch_rules.binding_problems(config, ())
        )


def _parameters(config: Config) -> Iterator[Finding]:
    known = (*libtorch_rules.BOOLEAN_PARAMETERS, *libtorch_rules.INTEGER_PARAMETERS)
    for key in sorted(config.parameters):
        near = difflib.get_close_matches(key.upper()[:100], known, 1, 0.75)
        if key in known or key.startswith("triton_parity_"):
            continue
        if key in _OTHER_RUNTIME:
            fix = "It belongs to the Python runtime. INTRA_OP_THREAD_COUNT sets the threads here."
        else:
            fix = f"Write {near[0]}." if near else "Remove it, unless something else reads it."
        yield warning(
            "unknown-parameter", f"the libtorch backend ignores the parameter '{key}'", fix
        )
