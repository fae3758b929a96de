"""ONNX: what `convert onnx` and `convert int8` publish, and Triton's onnxruntime backend loads."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from triton_parity.core.errors import InputError, UnavailableError
from triton_parity.core.repository import model_files
from triton_parity.core.triton import config as configs
from triton_parity.core.triton import onnx_rules, releases
from triton_parity.core.triton.config import Config
from triton_parity.core.triton.findings import Finding, error, warning
from triton_parity.core.triton.releases import Release
from triton_parity.runtime.formats.format import Contents, Format, ModelFile
from triton_parity.runtime.onnx import graph as graphs
from triton_parity.runtime.onnx import sessions
from triton_parity.runtime.onnx.executor import OnnxExecutor
from triton_parity.runtime.onnx.graph import Graph


def _check(file: ModelFile) -> Iterator[Finding]:
    try:
        model_files.data_files(file.path)
        graph = graphs.read(file.path)
        yield from _check_release(graph, file.release or Release(releases.DEFAULT))
        yield from _check_fp8(graph, file.config)
        yield from _check_interface(file, graph)
    except model_files.DataFileError as problem:
        yield error("onnx-data-file", problem.message.rstrip("."), problem.hint)
    except InputError as problem:
        yield error("model-file", problem.message.rstrip("."), problem.hint)
    except UnavailableError as problem:
        message = f"the config was not held against the graph. {problem.message.rstrip('.')}"
        yield warning("not-run", message, problem.hint)


def _check_interface(file: ModelFile, graph: Graph) -> Iterator[Finding]:
    """Go by ONNX Runtime's shapes. If only the server can load the graph, by the declared ones."""
    config = file.config
    try:
        interface = sessions.interface(sessions.open_session(file.path, config))
    except (InputError, sessions.NoKernelError) as problem:
        groups = config.instance_group
        on_cpu = bool(groups) and all(group.kind == group.KIND_CPU for group in groups)
        may_load_on_gpu = isinstance(problem, sessions.NoKernelError) and not on_cpu
        if not (
            may_load_on_gpu or config.model_operations.op_library_filename or _uses_trt(config)
        ):
            raise InputError(problem.message, problem.hint) from None
        message = f"only the graph's declared tensors were checked. {problem.message.rstrip('.')}"
        yield warning("not-run", message, "Compare it on the server that it was made for.")
        interface = graph.interface
    yield from onnx_rules.graph_problems(config, interface)


def _uses_trt(config: Config) -> bool:
    """TensorRT's provider has operators of its own."""
    accelerators = config.optimization.execution_accelerators.gpu_execution_accelerator
    return any(each.name == "tensorrt" for each in accelerators)


def _check_release(graph: Graph, release: Release) -> Iterator[Finding]:
    surely, at_most = release.onnx_limits
    for what, found, low, high in (
        ("opset", graph.opset or 0, surely.opset, at_most and at_most.opset),
        ("IR version", graph.ir_version, surely.ir_version, at_most and at_most.ir_version),
    ):
        fix = f"Export it with {what} {low} or lower, or name another release with --release."
        if high and found > high:
            message = f"the file has {what} {found}, and Triton {release} loads {high} at most"
            yield error("release", message, fix)
        elif found > low:
            message = f"the file has {what} {found}; Triton {release} is known to load up to {low}"
            yield warning("release", message, fix)


def _check_fp8(graph: Graph, config: Config) -> Iterator[Finding]:
    is_optimized = config.optimization.graph.level != onnx_rules.NO_OPTIMIZATION
    if graph.precision == "fp8" and is_optimized:
        report = warning if _uses_trt(config) else error
        yield report(
            "onnx-fp8",
            "the graph has FP8 tensors, for which ONNX Runtime's optimiser can return wrong values "
            "with no error",
            "Add: optimization { graph { level: 2 } }",
        )


def _adapt_config(config: Config, path: Path) -> None:
    with suppress(UnavailableError):
        if graphs.read(path).precision == "fp8":
            config.optimization.graph.level = onnx_rules.NO_OPTIMIZATION


def _describe(path: Path) -> Contents:
    graph = graphs.read(path)
    details = {
        "inputs": ", ".join(map(str, graph.interface.inputs)),
        "outputs": ", ".join(map(str, graph.interface.outputs)),
        "opset": f"{graph.opset}",
        "IR version": f"{graph.ir_version}",
        "precision": graph.precision,
        "producer": graph.producer,
    }
    try:
        data = model_files.data_files(path).items()
        details["data files"] = ", ".join(f"{n} ({p.stat().st_size:,} bytes)" for n, p in data)
    except model_files.DataFileError as problem:
        details["data files"] = problem.message
    return Contents(details={name: text for name, text in details.items() if text})


ONNX = Format(
    name="onnx",
    description="an ONNX file",
    backend="onnxruntime",
    platform=configs.ONNX,
    filename=model_files.ONNX_FILE,
    how_to_make="Make one with `convert onnx`, or copy the whole file again.",
    matches=model_files.is_onnx,
    load=OnnxExecutor,
    needs_torch=False,
    finds_gpu=sessions.finds_gpu,
    completes_config=True,
    check_config=onnx_rules.config_problems,
    check=_check,
    describe=_describe,
    parameters=onnx_rules.PARAMETERS,
    adapt_config=_adapt_config,
)
