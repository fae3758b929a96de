"""Building a plan from an ONNX file with TensorRT's own parser, in the worker process.

A dry run and a real build make the same calls. Only regular TensorRT needs a GPU for them.
"""

import functools
import importlib
import importlib.util
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from triton_parity.convert.exporting import shape_profile
from triton_parity.convert.exporting.unsupported import Unsupported
from triton_parity.convert.tensorrt import job as jobs
from triton_parity.convert.tensorrt.job import Job, Layer, Network
from triton_parity.core import files
from triton_parity.core.errors import RefusedError, UnavailableError, first_line, listing
from triton_parity.core.precision import FP32, INT8
from triton_parity.runtime.onnx import graph as graphs
from triton_parity.runtime.onnx import library, modules

RTX = "tensorrt_rtx"
# Earlier releases of TensorRT-RTX parse an INT8 convolution, and fail to build it.
_RTX_WITH_INT8 = (1, 7)
# TensorRT's types that Triton spells differently.
_TRITON_TYPES = {"FLOAT": "FP32", "HALF": "FP16"}
_FLOATS = ("FP32", "FP16", "BF16")
_NODE_NAME = re.compile(r"\[ONNX Layer: (.*?)\]")


def library_name() -> str | None:
    """Return the TensorRT that works on this machine: the regular one only if there is a GPU."""
    names = ("tensorrt", RTX) if torch.cuda.is_available() else (RTX,)
    return next((name for name in names if importlib.util.find_spec(name)), None)


class Parsed:
    """An ONNX file as a TensorRT network. `report` describes it, and `build` makes the plan."""

    def __init__(self, file: Path, job: Job) -> None:
        self._job, self._name = job, library_name() or RTX
        try:
            self._trt = trt = importlib.import_module(self._name)
        except ImportError as error:
            raise UnavailableError(f"TensorRT does not import: {first_line(error)}") from None
        self._logger = _error_logger(trt)
        self._builder = trt.Builder(self._logger)
        # TensorRT 10 would otherwise choose each layer's precision itself.
        strongly_typed = getattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
        flags = 0 if strongly_typed is None else 1 << int(strongly_typed)
        self._net = self._builder.create_network(flags)
        self._parser = trt.OnnxParser(self._net, self._logger)  # It owns the network's weights.
        self._modules = _modules_by_node(file)
        self.report = Network(
            job.options.batches(job.signature),
            libraries={self._name.replace("_", "-"): trt.__version__},
            route="onnx",
        )
        parsed = self._parser.parse_from_file(str(file))
        if unsupported := self._unfit_tensors() if parsed else self._parser_errors():
            self.report = replace(self.report, unsupported=tuple(unsupported))
        else:
            self._drop_unserved_outputs()
            self.report = self._describe()

    def build(self, timing_cache: Path | None = None) -> bytes:
        config = self._config()
        if timing_cache:
            known = timing_cache.read_bytes() if timing_cache.is_file() else b""
            # TensorRT declines a cache from another GPU or release, and builds without it.
            config.set_timing_cache(config.create_timing_cache(known), False)
        self._logger.errors.clear()
        plan = self._builder.build_serialized_network(self._net, config)
        if plan is None:
            raise self._build_error()
        if timing_cache and (cache := config.get_timing_cache()):
            timing_cache.write_bytes(bytes(cache.serialize()))
        return bytes(plan)

    def _config(self) -> Any:
        trt, options, signature = self._trt, self._job.options, self._job.signature
        config = self._builder.create_builder_config()
        (config.set_flag if options.tf32 else config.clear_flag)(trt.BuilderFlag.TF32)
        if options.workspace_mib:
            limit = options.workspace_mib * files.MIB
            config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, limit)
        if options.hardware_compatible:
            config.hardware_compatibility_level = trt.HardwareCompatibilityLevel.AMPERE_PLUS
        profile, tensors = self._builder.create_optimization_profile(), self._tensors()
        shapes = shape_profile.profile(signature, options.opt_batch)
        for spec, (low, best, high) in zip(signature.inputs, shapes, strict=True):
            if -1 in tuple(tensors[spec.name].shape):
                profile.set_shape(spec.name, low, best, high)
        config.add_optimization_profile(profile)
        return config

    def _build_error(self) -> RefusedError | UnavailableError:
        version = self._trt.__version__
        is_old = self._name == RTX and tuple(map(int, version.split(".")[:2])) < _RTX_WITH_INT8
        if is_old and self.report.math_layers.get(INT8.name):
            return UnavailableError(
                f"TensorRT-RTX {version} parses this INT8 network, and cannot build it. "
                "That needs TensorRT-RTX 1.7.1 or later, or regular TensorRT on a GPU.",
                "torch-tensorrt-rtx pins its own release. So install this tool's 'onnx' extra in "
                "another environment, and run there: pip install 'tensorrt-rtx>=1.7.1'",
            )
        reason = next(iter(self._logger.errors), "it gives no reason")
        message = f"TensorRT parses the graph, and cannot build it: {reason[:400]}"
        return RefusedError(message, "--debug shows its log.")

    def _tensors(self) -> dict[str, Any]:
        net = self._net
        inputs = (net.get_input(index) for index in range(net.num_inputs))
        outputs = (net.get_output(index) for index in range(net.num_outputs))
        return {tensor.name: tensor for tensor in (*inputs, *outputs)}

    def _parser_errors(self) -> list[Unsupported]:
        errors = (self._parser.get_error(index) for index in range(self._parser.num_errors))
        found = [
            Unsupported(
                f"onnx::{error.node_operator()}" if error.node_operator() else "the graph",
                self._modules.get(error.node_name(), ""),
                " ".join(error.desc().split())[:300],
            )
            for error in errors
        ]
        return list(dict.fromkeys(found)) or [Unsupported("the graph", "", "it cannot be parsed")]

    def _unfit_tensors(self) -> list[Unsupported]:
        """Find the tensors that a plan could not exchange as the config declares them."""
        signature, tensors, found = self._job.signature, self._tensors(), []
        for spec in (*signature.inputs, *signature.outputs):
            tensor = tensors.get(spec.name)
            if tensor is None:
                reason = f"the network has only {listing(tensors)}"
            elif _type_of(tensor) != spec.dtype:
                reason = f"it is {spec.dtype}, and TensorRT would make it {_type_of(tensor)}"
            elif tensor.is_network_input and tensor.is_shape_tensor:
                reason = "its values decide a shape, and a profile would need their bounds"
            else:
                continue
            found.append(Unsupported(f"the tensor '{spec.name}'", "", reason))
        return found

    def _drop_unserved_outputs(self) -> None:
        served = {spec.name for spec in self._job.signature.outputs}
        for name, tensor in self._tensors().items():
            if tensor.is_network_output and name not in served:
                self._net.unmark_output(tensor)

    def _describe(self) -> Network:
        signature, tensors = self._job.signature, self._tensors()
        profile = shape_profile.profile(signature, self._job.options.opt_batch)

        def described(name: str) -> dict[str, Any]:
            return {"name": name, "precision": _type_of(tensors[name]).lower()}

        inputs = tuple(
            described(spec.name) | dict(zip(("min", "opt", "max"), map(list, shapes), strict=True))
            for spec, shapes in zip(signature.inputs, profile, strict=True)
        )
        batch = self.report.batch
        if signature.batch_limit > 1:
            batch = tuple(shape[0] for shape in profile[0])
        outputs = tuple(described(spec.name) for spec in signature.outputs)
        layers = tuple(self._layers())
        return replace(
            self.report, batch=batch, layers=layers, inputs=inputs, outputs=outputs, engines=1
        )

    def _layers(self) -> list[Layer]:
        """Describe the floating-point layers. TensorRT computes a convolution or a product in INT8
        if both of its operands come from dequantise layers."""
        layers, dequantised = [], set()
        for layer in map(self._net.get_layer, range(self._net.num_layers)):
            if not layer.num_outputs or _type_of(layer.get_output(0)) not in _FLOATS:
                continue
            kind, result = layer.type.name.lower(), layer.get_output(0)
            operands = filter(None, map(layer.get_input, range(min(layer.num_inputs, 2))))
            from_int8 = [each.name in dequantised for each in operands]
            if kind == "dequantize" or (kind in ("shuffle", "cast") and from_int8[0]):
                dequantised.add(result.name)
            is_int8 = kind in jobs.MATH_LAYERS and from_int8 == [True, True]
            node = _NODE_NAME.search(layer.metadata)
            module = self._modules.get(node[1] if node else layer.name, "")
            layers.append(Layer(kind, INT8.name if is_int8 else _type_of(result).lower(), module))
        return layers


def check_precision(network: Network, job: Job) -> None:
    """Refuse a network that would carry the name of a precision which none of its layers has."""
    counts = network.math_layers
    total = sum(counts.values())
    all_may_be_kept = job.options.keep_fp32 and counts[FP32.name] == total
    if total and not counts.get(job.precision) and not all_may_be_kept:
        raise RefusedError(
            f"None of the network's {total} convolutions and matrix products is in "
            f"{job.precision.upper()}: the graph has that type only elsewhere, as in its weights.",
            "Build from the FP32 model instead.",
        )


def _modules_by_node(file: Path) -> dict[str, str]:
    """Return the name that `--keep-fp32` has for each node. It is empty in the root module."""
    graph = library.load("onnx_ir").from_proto(graphs.load(file)).graph
    names = {node.name: modules.name_of(node) for node in graph.all_nodes() if node.name}
    return {node: "" if name.startswith("/") else name for node, name in names.items()}


def _type_of(tensor: Any) -> str:
    name: str = tensor.dtype.name
    return _TRITON_TYPES.get(name, name)


@functools.cache  # TensorRT keeps using the first logger that it was given.
def _error_logger(trt: Any) -> Any:
    """Return a logger that prints warnings and errors, and keeps the errors in `errors`."""
    printer = trt.Logger(trt.Logger.WARNING)

    class Logger(trt.ILogger):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            printer.log(severity, message)
            if severity in (trt.ILogger.INTERNAL_ERROR, trt.ILogger.ERROR):
                self.errors.append(" ".join(message.split()))

    return Logger()
