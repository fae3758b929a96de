"""The rules of NVIDIA's onnxruntime backend, shared by the embedded backend and the linter."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from triton_parity.core.errors import listing
from triton_parity.core.signature import NUMPY_TYPES, fits
from triton_parity.core.triton import config as configs
from triton_parity.core.triton import parameter_values
from triton_parity.core.triton.config import Config
from triton_parity.core.triton.findings import Finding, error, warning
from triton_parity.core.triton.releases import Release

TYPES = {*NUMPY_TYPES, "BF16"}
_BF16_SINCE = Release("26.03")
BOOLEAN_PARAMETERS = ("enable_mem_arena", "enable_mem_pattern")
INTEGER_PARAMETERS = ("intra_op_thread_count", "inter_op_thread_count", "execution_mode")
_GPU_PARAMETERS = (
    "arena_extend_strategy",
    "cudnn_conv_algo_search",
    "do_copy_in_default_stream",
    "gpu_mem_limit",
)
PARAMETERS = (
    *BOOLEAN_PARAMETERS,
    *INTEGER_PARAMETERS,
    *_GPU_PARAMETERS,
    "memory.enable_memory_arena_shrinkage",
    "session.use_device_allocator_for_initializers",
)
NO_OPTIMIZATION = 2
# ONNX Runtime's name for each `optimization.graph.level`. Any other level means all optimisations.
_LEVELS = {-1: "ORT_ENABLE_BASIC", 1: "ORT_ENABLE_EXTENDED", NO_OPTIMIZATION: "ORT_DISABLE_ALL"}
_DEFAULT_MAX_BATCH_SIZE = 4


@dataclass(frozen=True)
class GraphTensor:
    """An input or an output of a graph.

    Attributes:
        name: Its name in the graph, which the config must use too.
        dtype: Triton's name for the data type, or ONNX's if Triton has none.
        shape: The whole shape, with -1 where a size varies. Empty for a scalar or an unknown rank.
    """

    name: str
    dtype: str
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.name} {self.dtype} {list(self.shape)}"


@dataclass(frozen=True)
class Interface:
    """A graph's tensors. `overridable` are weights that a request may replace."""

    inputs: tuple[GraphTensor, ...]
    outputs: tuple[GraphTensor, ...]
    overridable: tuple[GraphTensor, ...] = ()

    @property
    def can_batch(self) -> bool:
        return all(each.shape[:1] == (-1,) for each in (*self.inputs, *self.outputs))

    def __str__(self) -> str:
        return " -> ".join(", ".join(map(str, side)) for side in (self.inputs, self.outputs))


def optimization_level(config: Config) -> str:
    return _LEVELS.get(config.optimization.graph.level, "ORT_ENABLE_ALL")


def uses_tensorrt(config: Config) -> bool:
    """Return whether ONNX Runtime hands the graph to TensorRT. A CPU instance ignores that."""
    accelerators = config.optimization.execution_accelerators.gpu_execution_accelerator
    return not configs.is_cpu_only(config) and any(a.name == "tensorrt" for a in accelerators)


def precision_problems(config: Config, precision: str) -> Iterator[Finding]:
    """Yield what makes a graph of this precision load, and then answer wrongly."""
    if precision == "fp8" and config.optimization.graph.level != NO_OPTIMIZATION:
        report = warning if uses_tensorrt(config) else error
        yield report(
            "onnx-fp8",
            "the graph has FP8 tensors, for which ONNX Runtime's optimiser can return wrong values "
            "with no error",
            "Add: optimization { graph { level: 2 } }",
        )


def release_problems(config: Config, release: Release) -> Iterator[Finding]:
    for tensor in (*config.input, *config.output):
        if configs.type_name(tensor) == "BF16" and release < _BF16_SINCE:
            cause = f"the onnxruntime backend of Triton {release} cannot take BF16 '{tensor.name}'"
            yield error("release", cause, f"Cast it in the graph, or use {_BF16_SINCE} or later.")


def is_complete(config: Config) -> bool:
    """Return whether the backend leaves the config as it is, since it has inputs and outputs."""
    return bool((config.input or config.batch_input) and config.output)


def completed(config: Config, graph: Interface) -> Config:
    """Return the config as the backend completes it from the graph."""
    if is_complete(config):
        return config
    config = configs.copy(config)
    if graph.can_batch:
        config.max_batch_size = config.max_batch_size or _DEFAULT_MAX_BATCH_SIZE
        if config.max_batch_size > 1 and not config.WhichOneof("scheduling_choice"):
            config.dynamic_batching.SetInParent()
    if not (config.input or config.batch_input):
        _declare(config.input, graph.inputs, config)
    if not config.output:
        _declare(config.output, graph.outputs, config)
    return config


def _declare(declared: Any, tensors: Sequence[GraphTensor], config: Config) -> None:
    for each in sorted(tensors, key=lambda tensor: tensor.name):
        dims = each.shape[1:] if config.max_batch_size else each.shape
        data_type = configs.config_type(each.dtype if each.dtype in TYPES else "INVALID")
        tensor = declared.add(name=each.name, data_type=data_type, dims=dims or (1,))
        if config.max_batch_size and not dims:
            tensor.reshape.SetInParent()


def config_problems(config: Config) -> Iterator[Finding]:
    """Yield the problems that stop the model loading, whatever the model file holds."""
    rule = "onnx-parameter-value"
    yield from parameter_values.problems(config, rule, BOOLEAN_PARAMETERS, INTEGER_PARAMETERS)
    if (mode := parameter_values.integer(config, "execution_mode")) not in (None, 0, 1):
        fix = "Write 0 for sequential, or 1 for parallel."
        yield error(rule, f"parameter execution_mode is {mode}", fix)
    for tensor in config.input:
        if tensor.optional and (config.max_batch_size or tensor.allow_ragged_batch):
            cause = f"input '{tensor.name}' is optional, which a batched model does not support"
            fix = "Remove `optional: true`, or set max_batch_size to 0."
            yield error("onnx-optional-input", cause, fix)
    accelerators = config.optimization.execution_accelerators
    on_gpu = any(group.kind == group.KIND_GPU for group in config.instance_group)
    for requested, known in (
        (accelerators.cpu_execution_accelerator, ("openvino",)),
        (accelerators.gpu_execution_accelerator if on_gpu else (), ("tensorrt", "cuda")),
    ):
        for each in requested:
            if each.name not in known:
                cause = f"unknown Execution Accelerator '{each.name}' is requested"
                yield error("onnx-accelerator", cause, f"The backend has: {listing(known)}.")


def graph_problems(written: Config, graph: Interface) -> Iterator[Finding]:
    """Yield the ways in which a config contradicts the graph. Each stops the model loading."""
    tensors = (*graph.inputs, *graph.outputs)
    config = completed(written, graph)
    declared = {tensor.name for tensor in (*config.input, *config.output)}
    for each in tensors:
        # An output that is left undeclared may have any element type, but must be a tensor.
        if each.dtype not in TYPES and (each.name in declared or "(" in each.dtype):
            cause = f"the graph's '{each.name}' is {each.dtype}, which the backend does not support"
            fix = "Export the model with plain tensors, in a type that Triton has."
            yield error("onnx-data-type", cause, fix)
            return
    if not is_complete(written) and written.max_batch_size and not graph.can_batch:
        yield _cannot_batch(next(each for each in tensors if each.shape[:1] != (-1,)))
        return
    yield from _input_count_problems(config, graph)
    inputs = {each.name: each for each in (*graph.inputs, *graph.overridable)}
    for tensor in config.input:
        yield from _tensor_problems(config, "input", tensor, inputs)
    for tensor in config.output:
        yield from _tensor_problems(config, "output", tensor, {t.name: t for t in graph.outputs})


def _input_count_problems(config: Config, graph: Interface) -> Iterator[Finding]:
    sequence = config.sequence_batching
    hidden = len(config.batch_input) + len(sequence.control_input) + len(sequence.state)
    expected = sum(not tensor.optional for tensor in config.input) + hidden
    if expected != len(graph.inputs):
        provided = f"{len(graph.inputs)} ({listing(each.name for each in graph.inputs)})"
        yield error(
            "onnx-input-count",
            f"configuration expects {expected} inputs, model provides {provided}",
            "Declare each of the graph's inputs, and none of them as optional.",
        )


def _tensor_problems(
    config: Config, side: str, tensor: Any, known: Mapping[str, GraphTensor]
) -> Iterator[Finding]:
    actual = known.get(tensor.name)
    if actual is None:
        yield error(
            "onnx-name",
            f"unexpected inference {side} '{tensor.name}', allowed {side}s are: {listing(known)}",
            "Use the graph's own names: this backend binds nothing by position.",
        )
        return
    if configs.type_name(tensor) != actual.dtype:
        yield error(
            "onnx-data-type",
            f"configuration expects datatype {configs.config_type(configs.type_name(tensor))} for "
            f"{side} '{tensor.name}', model provides {configs.config_type(actual.dtype)}",
            "Declare the graph's type: nothing is cast.",
        )
    if side == "input" and tensor.allow_ragged_batch:
        if actual.shape != (-1,):
            cause = f"ragged input '{tensor.name}' has the shape {list(actual.shape)} in the graph"
            yield error("onnx-shape", cause, "A ragged input needs the shape [-1] there.")
    elif not any(tensor.name in each.target_name for each in config.batch_output):
        yield from _shape_problems(config, side, tensor, actual)


def _shape_problems(
    config: Config, side: str, tensor: Any, actual: GraphTensor
) -> Iterator[Finding]:
    dims = configs.model_dims(tensor)
    if not actual.shape:
        if any(size != 1 for size in dims):
            yield error(
                "onnx-shape",
                f"{side} '{tensor.name}' is a scalar or has no known rank in the graph, but the "
                f"config gives it {list(dims)}",
                "Write dims: [1] for a scalar. Otherwise declare the shape in the graph.",
            )
        return
    if config.max_batch_size and actual.shape[0] != -1:
        yield _cannot_batch(actual)
        return
    whole = (-1, *dims) if config.max_batch_size else dims
    # The config may fix a size that varies in the graph, but only for an input.
    if whole == actual.shape or (side == "input" and fits(whole, actual.shape)):
        return
    wanted = actual.shape[1:] if config.max_batch_size else actual.shape
    fix = f"Write dims: {list(wanted)}."
    if not wanted:
        fix = "Write dims: [1] and reshape { shape: [] }."
    elif not config.max_batch_size and len(dims) == len(wanted) - 1:
        fix += " With max_batch_size 0, dims hold the batch dimension too."
    with_batch = ", with the batch dimension" if config.max_batch_size else ""
    cause = (
        f"{side} '{tensor.name}' has the shape {list(actual.shape)} in the graph, but the config "
        f"gives it {list(whole)}{with_batch}"
    )
    yield error("onnx-shape", cause, fix)


def _cannot_batch(tensor: GraphTensor) -> Finding:
    return error(
        "onnx-batch",
        f"max_batch_size is above 0, so the first size of '{tensor.name}' must vary, but ONNX "
        f"Runtime infers the shape {list(tensor.shape)}",
        "Export the model with a variable batch, or set max_batch_size to 0 and put the whole "
        "shape in dims.",
    )
