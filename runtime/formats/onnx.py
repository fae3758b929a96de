"""ONNX: what `convert onnx` and `convert int8` publish, and Triton's onnxruntime backend loads."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from triton_parity.core.errors import InputError, ParityError, UnavailableError
from triton_parity.core.repository import model_files
from triton_parity.core.triton import config as configs
from triton_parity.core.triton import onnx_rules, releases
from triton_parity.core.triton.config import Config
from triton_parity.core.triton.findings import Finding, error, warning
from triton_parity.core.triton.releases import Release
from triton_parity.runtime.formats.format import Contents, Format, ModelFile
from triton_parity.runtime.onnx import graph as graphs
from triton_parity.runtime.onnx import saturation, sessions
from triton_parity.runtime.onnx.executor import OnnxExecutor
from triton_parity.runtime.onnx.graph import Graph

_EXPORT_AGAIN = "Export it again. For custom operators, name their library in model_operations."


def _load(config: Config, path: Path, device: str) -> OnnxExecutor:
    from triton_parity.runtime.formats import detect  # It imports every format.

    if (kind := detect.kind_of(path)) != ONNX.name:
        message = f"{path} is {detect.description(kind)}, not {ONNX.description}."
        raise InputError(message, ONNX.how_to_make)
    return OnnxExecutor(config, path, device)


def _check(file: ModelFile) -> Iterator[Finding]:
    try:
        model_files.data_files(file.path)
        graph = graphs.read(file.path)
        yield from _check_versions(graph, file.release or Release(releases.DEFAULT))
        yield from onnx_rules.precision_problems(file.config, graph.precision)
        yield from _check_loaded(file, graph)
    except model_files.DataFileError as problem:
        yield error("onnx-data-file", problem.message.rstrip("."), problem.hint)
    except InputError as problem:
        yield error("model-file", problem.message.rstrip("."), problem.hint or _EXPORT_AGAIN)
    except UnavailableError as problem:
        message = f"the config was not held against the graph. {problem.message.rstrip('.')}"
        yield warning("not-run", message, problem.hint)


def _check_loaded(file: ModelFile, graph: Graph) -> Iterator[Finding]:
    """Go by ONNX Runtime's shapes. If only the server can load the graph, by the declared ones."""
    config = file.config
    try:
        interface = sessions.interface(sessions.open_session(file.path, config))
    except (InputError, sessions.NoKernelError) as problem:
        if not _may_load_on_server(config, problem):
            raise InputError(problem.message, problem.hint) from None
        message = f"only the graph's declared tensors were checked. {problem.message.rstrip('.')}"
        yield warning("not-run", message, "Compare it on the server that it was made for.")
        yield from onnx_rules.graph_problems(config, graph.interface)
        return
    yield from onnx_rules.graph_problems(config, interface)
    if graph.precision == "int8":
        yield from _check_saturation(file)


def _may_load_on_server(config: Config, problem: ParityError) -> bool:
    if isinstance(problem, sessions.TooNewError):  # `_check_versions` speaks for the server.
        return True
    if isinstance(problem, sessions.NoKernelError) and not configs.is_cpu_only(config):
        return True
    # A custom library, and TensorRT's provider, have operators of their own.
    return bool(config.model_operations.op_library_filename) or onnx_rules.uses_tensorrt(config)


def _check_saturation(file: ModelFile) -> Iterator[Finding]:
    groups = file.config.instance_group
    if groups and all(group.kind == group.KIND_GPU for group in groups):
        return
    if count := saturation.layers_at_risk(file.path, file.config):
        yield warning(
            "onnx-int8-saturation",
            f"{count} INT8 layer(s) have 8-bit weights, whose sums saturate on an x86 CPU without "
            "VNNI. NVIDIA's backend then loses accuracy with no error; this tool's does not",
            "Serve it on CPUs that have VNNI, or quantise it with 7-bit weights, as `convert int8` "
            "and ONNX Runtime's reduce_range=True do.",
        )


def _check_versions(graph: Graph, release: Release) -> Iterator[Finding]:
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
    load=_load,
    needs_torch=False,
    finds_gpu=sessions.finds_gpu,
    completes_config=True,
    check_config=onnx_rules.config_problems,
    check_release=onnx_rules.release_problems,
    check=_check,
    describe=_describe,
    weights_digest=model_files.sha256,
    parameters=onnx_rules.PARAMETERS,
    adapt_config=_adapt_config,
)
