"""An ONNX parent of an engine: the precision that it gives, and the graph that TensorRT parses.

TensorRT takes precision from the graph's types alone. So a graph that is not FP32 is built as it
is, and an FP32 graph must become an FP16 graph before it can give an FP16 engine.
"""

import logging
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from triton_parity.convert import onnx_variant
from triton_parity.convert.tensorrt import onnx_fp16
from triton_parity.convert.tensorrt.job import EngineOptions
from triton_parity.core.errors import InputError, RefusedError, UnavailableError
from triton_parity.core.precision import FP16, FP32, INT8, STORED_PRECISIONS
from triton_parity.core.repository import model_files, store
from triton_parity.core.repository.store import Artifact
from triton_parity.runtime.onnx import graph as graphs
from triton_parity.runtime.onnx import library, sessions

log = logging.getLogger(__name__)

_QUANTISERS = ("QuantizeLinear", "DequantizeLinear")
_INTEGER_KERNELS = ("QLinear", "Integer", "QGemm", "QAttention", "DynamicQuantize", "NBits")
_BUILD_ELSEWHERE = "Build the plan with trtexec, and publish it with `convert add`."


def settle(parent: Artifact, options: EngineOptions) -> tuple[EngineOptions, str]:
    """Return the options that apply to this parent, and the precision that its graph is in."""
    if options.allow_fallback:
        raise InputError(
            f"{parent} is an ONNX file, which gives a plan, and a plan has no fallback.",
            "Drop --allow-fallback, or build from the PyTorch model.",
        )
    options = replace(options, format="plan")
    model = graphs.load(parent.path)
    precision = graphs.precision_of(model)
    if precision == FP32.name:
        return options, precision
    if precision not in [each.name for each in STORED_PRECISIONS]:
        raise RefusedError(
            f"{parent} is in {precision.upper()}, in which an engine cannot be checked.",
            _BUILD_ELSEWHERE,
        )
    kept = parent.manifest.keep_fp32 if parent.manifest else ()
    if options.precision == FP32.name or options.keep_fp32 not in ((), kept):
        flag = "--precision fp32" if options.precision == FP32.name else "--keep-fp32"
        raise InputError(
            f"{parent} is in {precision.upper()}, and TensorRT builds a graph in its own types, "
            f"so {flag} would do nothing.",
            f"Drop {flag}, or pass it with --from and an FP32 model.",
        )
    if precision == INT8.name and (problem := _cpu_form_problem(model)):
        raise RefusedError(
            f"{parent} is INT8 in the form for a CPU, which TensorRT does not parse: {problem}.",
            _tensorrt_form_hint(parent),
        )
    return replace(options, keep_fp32=kept), precision


def require_runs(parent: Artifact) -> None:
    """Refuse, before a long build, a graph that the plan could not be checked against."""
    try:
        sessions.open_session(parent.path, optimize=False)
    except sessions.NoKernelError as error:
        message = f"A plan is checked against its parent on the CPU, and {error.message}"
        raise UnavailableError(message, _BUILD_ELSEWHERE) from None


def _cpu_form_problem(model: Any) -> str | None:
    """TensorRT takes only pairs of QuantizeLinear and DequantizeLinear, with signed symmetric
    values. Its parser has the last word on what is not found here."""
    onnx = library.load("onnx")
    weights = {each.name: each for each in model.graph.initializer}
    for node in graphs.nodes(model):
        if any(word in node.op_type for word in _INTEGER_KERNELS):
            return f"it has the operator {node.op_type}"
        if node.op_type not in _QUANTISERS:
            continue
        zero = weights.get(node.input[2]) if len(node.input) > 2 else None
        if zero is None or onnx.external_data_helper.uses_external_data(zero):
            continue
        values = onnx.numpy_helper.to_array(zero)
        if values.dtype != INT8.dtype:
            return f"'{node.input[0]}' is quantised to {values.dtype.name.upper()}"
        if values.any():
            return f"'{node.input[0]}' has a zero point other than 0"
    return None


def _tensorrt_form_hint(parent: Artifact) -> str:
    manifest, name = parent.manifest, f"{parent.name}-trt"
    origin = manifest.parent.name if manifest and manifest.parent else "FP32_MODEL"
    flags = manifest.options.get("flags", []) if manifest and manifest.kind == "int8" else []
    make = ["convert", "int8", "--from", origin, "--name", name, "--target", "tensorrt"]
    make += flags if "--data" in flags else ["--data", "DATA"]
    for module in manifest.keep_fp32 if manifest else ():
        make += ["--keep-fp32", module]
    where = store.repo_flag(parent.repo.path)
    return (
        f"Make the form for TensorRT: {shlex.join([*make, *where])}\n"
        f"Then run: {shlex.join(['convert', 'trt', '--from', name, *where])}"
    )


def write_fp16(parent: Artifact, keep: Sequence[str], file: Path) -> None:
    """Write an FP32 parent's graph in FP16, with its inputs and outputs in their own types.

    A file from `convert onnx` is exported again, because only its model knows the whole cast plan.
    """
    if source := _exported_from(parent):
        log.info("%s is FP32, so %s is exported again in FP16.", parent, source)
        with suppress(RefusedError):  # The exporter for control flow has no FP16.
            onnx_variant.write_onnx(source, file, FP16, keep)
            return
    log.info("%s is FP32, so its graph is rewritten in FP16.", parent)
    onnx_fp16.write(parent.path, file, keep)


def _exported_from(parent: Artifact) -> Artifact | None:
    """Return the version that `convert onnx` made this file from, if it is still there."""
    manifest = parent.manifest
    if manifest is None or manifest.kind != "onnx" or manifest.parent is None:
        return None
    source = parent.repo.find(f"{manifest.parent.name}:{manifest.parent.version}")
    if source is None or not source.path.is_file():
        return None
    same_file = model_files.sha256(source.path) == manifest.parent.sha256
    return source if same_file and source.signature == parent.signature else None
