"""Making ONNX Runtime sessions. All other code gets them from `open_session`."""

import re
from pathlib import Path
from typing import Any

from triton_parity.core.errors import InputError, UnavailableError, is_out_of_memory
from triton_parity.core.repository import model_files
from triton_parity.core.triton import config as configs
from triton_parity.core.triton import onnx_rules, parameter_values
from triton_parity.core.triton.config import Config
from triton_parity.core.triton.onnx_rules import GraphTensor, Interface
from triton_parity.runtime import cpu_count
from triton_parity.runtime.onnx import graph, library

Session = Any  # onnxruntime.InferenceSession, which has no annotations.

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_FATAL_ONLY = 4  # Errors are raised, and need not be logged too.
_STATUS = re.compile(r"^\[ONNXRuntimeError\] : \d+ : \w+ : (Load model from .*? failed:)?")
# A place in ONNX Runtime's source, and the C++ signature of the function there.
_SOURCE_PLACE = re.compile(r"/\S+\.(?:cc|h|cpp):\d+ [^(]*\((?:[^()]|\([^()]*\))*\)(?: const)? ")
_TOO_NEW = re.compile(r"IR version|[Oo]pset \d+ is under development")
_MAX_CAUSE_LENGTH = 600


class NoKernelError(UnavailableError):
    """The graph is valid, but has an operator that this ONNX Runtime cannot run on the device."""


class TooNewError(InputError):
    """The file's opset or IR version is above what this ONNX Runtime knows."""


def finds_gpu() -> bool:
    """Return whether ONNX Runtime is installed in its build for CUDA."""
    try:
        return _CUDA in library.load("onnxruntime").get_available_providers()
    except UnavailableError:
        return False


def open_session(
    model: Path | bytes,
    config: Config | None = None,
    device: str = "cpu",
    *,
    optimize: bool = True,
    exact_int8: bool = True,
    save_to: Path | None = None,
) -> Session:
    """Load a file, or a serialised ModelProto. Raises InputError or UnavailableError.

    The threads and the optimisations are those of `config`, as NVIDIA's backend reads it. Without
    `optimize`, the graph runs as it is written, with no fusions. `exact_int8` avoids the INT8
    kernels that overflow on an x86 CPU without VNNI, so that a file answers alike on every CPU.
    NVIDIA's backend does not avoid them. `save_to` is a file for the optimised graph.
    """
    runtime = library.load("onnxruntime")
    options = _options(runtime, configs.new() if config is None else config)
    if not optimize:
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if exact_int8:
        options.add_session_config_entry("session.x64quantprecision", "1")
    if save_to:
        options.optimized_model_filepath = str(save_to)
        data_key = "session.optimized_model_external_initializers_file_name"
        options.add_session_config_entry(data_key, f"{save_to.name}.data")
    providers: list[object] = [_CPU]
    if device != "cpu" and finds_gpu():
        providers.insert(0, (_CUDA, {"device_id": int(device.partition(":")[2] or 0)}))
    if isinstance(model, Path):
        model_files.data_files(model)
    try:
        return runtime.InferenceSession(model, options, providers, enable_fallback=False)
    except Exception as error:  # Its errors share no base class.
        name = model if isinstance(model, Path) else "the graph"
        message = f"ONNX Runtime {runtime.__version__} cannot load {name}: {cause_of(error)}"
        if type(error).__name__ == "NotImplemented":
            hint = "Its operators need another device or number type. Compare it on a GPU server."
            raise NoKernelError(message, hint) from None
        if is_out_of_memory(message):
            raise UnavailableError(message, "Free some memory.") from None
        if _TOO_NEW.search(message):
            raise TooNewError(message, "Export it with a lower opset and IR version.") from None
        raise InputError(message) from None


def is_on_gpu(session: Session) -> bool:
    """Return where a session runs. ONNX Runtime falls back to the CPU without an error."""
    return _CUDA in session.get_providers()


def interface(session: Session) -> Interface:
    """Return the graph's tensors with the shapes that ONNX Runtime infers, which Triton goes by."""
    sides = (session.get_inputs(), session.get_outputs(), session.get_overridable_initializers())
    inputs, outputs, overridable = (tuple(map(_tensor, side)) for side in sides)
    return Interface(inputs, outputs, overridable)


def cause_of(error: Exception) -> str:
    """Return an error of ONNX Runtime's as one line, without its status code and C++ details."""
    text = _SOURCE_PLACE.sub("", _STATUS.sub("", " ".join(str(error).split())))
    return text.strip()[:_MAX_CAUSE_LENGTH]


def _options(runtime: Any, config: Config) -> Any:
    options = runtime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    level = onnx_rules.optimization_level(config)
    options.graph_optimization_level = getattr(runtime.GraphOptimizationLevel, level)
    if parameter_values.integer(config, "execution_mode") == 1:
        options.execution_mode = runtime.ExecutionMode.ORT_PARALLEL
    for pool in ("intra_op", "inter_op"):
        # Left to itself, ONNX Runtime takes all of the host's cores, and pins a thread to each.
        threads = max(parameter_values.integer(config, f"{pool}_thread_count") or 0, 0)
        setattr(options, f"{pool}_num_threads", threads or cpu_count.usable())
        # A thread that spins while it waits takes its core from the models beside it.
        options.add_session_config_entry(f"session.{pool}.allow_spinning", "0")
    options.enable_cpu_mem_arena = parameter_values.flag(config, "enable_mem_arena", True)
    options.enable_mem_pattern = parameter_values.flag(config, "enable_mem_pattern", True)
    return options


def _tensor(argument: Any) -> GraphTensor:
    element = re.fullmatch(r"tensor\((\w+)\)", argument.type)
    shape = tuple(max(size, -1) if isinstance(size, int) else -1 for size in argument.shape or ())
    dtype = graph.type_name(element[1]) if element else argument.type
    return GraphTensor(argument.name, dtype, shape)
