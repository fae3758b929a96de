"""The rules of NVIDIA's libtorch backend, shared by the embedded backend and the linter."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from triton_parity.core.triton import config as configs
from triton_parity.core.triton import parameter_values
from triton_parity.core.triton.config import Config
from triton_parity.core.triton.findings import Finding, error

TYPES = {"BOOL", "UINT8", "INT8", "INT16", "INT32", "INT64", "FP16", "FP32", "FP64", "BYTES"}
BOOLEAN_PARAMETERS = (
    "DISABLE_OPTIMIZED_EXECUTION",
    "INFERENCE_MODE",
    "DISABLE_CUDNN",
    "ENABLE_CACHE_CLEANING",
    "ENABLE_WEIGHT_SHARING",
    "ENABLE_TENSOR_FUSER",
    "ENABLE_JIT_PROFILING",
    "ENABLE_JIT_EXECUTOR",
)
INTEGER_PARAMETERS = ("INTRA_OP_THREAD_COUNT", "INTER_OP_THREAD_COUNT")


@dataclass(frozen=True)
class Argument:
    """An argument of forward(). `kind` is its TorchScript type's kind, such as `TensorType`."""

    name: str
    kind: str
    annotation: str


def takes_dict(arguments: Sequence[Argument]) -> bool:
    return len(arguments) == 1 and arguments[0].kind == "DictType"


def indexes(names: Sequence[str]) -> list[int] | None:
    """Return the number after each name's first `__`, or None unless every name has one."""
    numbers = []
    for name in names:
        _, separator, digits = name.partition("__")
        if not separator or not re.fullmatch(r"[0-9]*", digits):
            return None
        numbers.append(int(digits[:18] or 0))
    return numbers


def output_positions(config: Config) -> list[int]:
    """Return the position of each of the config's outputs in what forward() returns."""
    names = [tensor.name for tensor in config.output]
    return indexes(names) or list(range(len(names)))


def input_positions(config: Config, arguments: Sequence[Argument]) -> list[int]:
    """Return the position of each of the config's inputs among forward()'s arguments."""
    names = [tensor.name for tensor in config.input]
    known = [argument.name for argument in arguments]
    if all(name in known for name in names):
        return [known.index(name) for name in names]
    return indexes(names) or list(range(len(names)))


def expected_arguments(config: Config) -> int:
    sequence = config.sequence_batching
    extra = sum(len(batch.target_name) for batch in config.batch_input)
    return len(config.input) + extra + len(sequence.control_input) + len(sequence.state)


def config_problems(config: Config) -> Iterator[Finding]:
    """Yield the problems that stop the model loading, whatever the model file holds."""
    for side, tensors in (("input", config.input), ("output", config.output)):
        if not tensors:
            yield error(
                "libtorch-no-tensors",
                f"model configuration must contain at least one {side}, none were specified",
                f"Declare each {side}: this backend cannot work them out from the file.",
            )
        for tensor in tensors:
            dtype = configs.type_name(tensor)
            rank = len(configs.model_dims(tensor))
            if config.max_batch_size:
                rank += 1
            if dtype not in TYPES:
                yield error(
                    "libtorch-data-type",
                    f"unsupported datatype TYPE_{dtype} for {side} '{tensor.name}'",
                    "Use a type that the backend has, and cast inside the model.",
                )
            elif dtype == "BYTES" and rank > 1:
                yield error(
                    "libtorch-string-rank",
                    f"string {side} '{tensor.name}' has rank {rank}, counting the batch; "
                    "the backend takes rank 1 only",
                    "With batching, write dims: [1] and reshape { shape: [] }.",
                )
    for tensor in config.input:
        if tensor.optional:
            cause = f"input '{tensor.name}' is optional, which the backend does not support"
            yield error("libtorch-optional-input", cause, "Remove `optional: true`.")
    rule = "libtorch-parameter-value"
    yield from parameter_values.problems(config, rule, BOOLEAN_PARAMETERS, INTEGER_PARAMETERS)


def argument_problems(config: Config, arguments: Sequence[Argument]) -> Iterator[Finding]:
    """Yield the problems with forward()'s arguments that stop the model loading."""
    if takes_dict(arguments) or not arguments:
        return
    for argument in arguments:
        if argument.kind not in ("TensorType", "ListType"):
            yield error(
                "libtorch-argument-type",
                f"forward() takes `{argument.name}: {argument.annotation}`; the backend passes "
                "only tensors, or one Dict[str, Tensor]",
                "Run `convert trace` on the model: it leaves such arguments at their defaults.",
            )
    if len(arguments) != expected_arguments(config):
        names = ", ".join(argument.name for argument in arguments)
        yield error(
            "libtorch-input-count",
            f"configuration expects {expected_arguments(config)} inputs, "
            f"model provides {len(arguments)} ({names})",
            "Declare one input for every argument, also for those with a default.",
        )


def binding_problems(config: Config, arguments: Sequence[Argument]) -> Iterator[Finding]:
    """Yield the problems that let the model load, then fail every request or crash the server."""
    if takes_dict(arguments):
        return
    taken: dict[int, str] = {}
    for tensor, position in zip(config.input, input_positions(config, arguments), strict=True):
        if position >= expected_arguments(config):
            yield error(
                "libtorch-input-index",
                f"input '{tensor.name}' has index {position}, but the model has "
                f"{expected_arguments(config)} inputs; the first request aborts NVIDIA's server",
                "Number the inputs from 0, without gaps.",
            )
        elif position in taken:
            cause = f"inputs '{taken[position]}' and '{tensor.name}' both have index {position}"
            yield error("libtorch-input-index", cause, "Give each input its own index.")
        taken[position] = tensor.name
