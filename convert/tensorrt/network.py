"""Running Torch-TensorRT's partitioner and converters, and checking the network that they build.

Everything here runs without a GPU, in the worker process only: it patches torch and the library.
"""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import fx

from triton_parity.convert.exporting import marks, shape_profile
from triton_parity.convert.exporting.unsupported import Unsupported
from triton_parity.convert.tensorrt import job, library
from triton_parity.convert.tensorrt.job import EngineOptions, Layer, Network
from triton_parity.core import files
from triton_parity.core.errors import RefusedError, first_line, listing
from triton_parity.core.precision import ENGINE_PRECISIONS, FP16
from triton_parity.core.signature import Signature
from triton_parity.runtime.jit import script_io

_PRECISION_NAMES = {each.tensorrt_type: each.name for each in ENGINE_PRECISIONS}


def libraries() -> dict[str, str]:
    import tensorrt
    import torch_tensorrt

    suffix = "-rtx" if library.flavour() == "rtx" else ""
    return {
        "torch": str(torch.__version__),
        f"torch-tensorrt{suffix}": torch_tensorrt.__version__,
        f"tensorrt{suffix}": tensorrt.__version__,
    }


def compiler_settings(signature: Signature, options: EngineOptions) -> dict[str, Any]:
    """Return the arguments that every call of the compiler shares."""
    import torch_tensorrt

    inputs = []
    profile = shape_profile.profile(signature, options.opt_batch)
    for spec, (low, best, high) in zip(signature.inputs, profile, strict=True):
        variable = {"min_shape": low, "opt_shape": best, "max_shape": high}
        shape = {"shape": low} if low == high else variable
        inputs.append(torch_tensorrt.Input(**shape, dtype=script_io.TORCH_TYPES[spec.dtype]))
    return {
        "arg_inputs": inputs,
        # With the default of 5, a small model would silently get no engine.
        "min_block_size": 1,
        "disable_tf32": not options.tf32,
        "truncate_double": True,
        "workspace_size": (options.workspace_mib or 0) * files.MIB,
        "hardware_compatible": options.hardware_compatible,
    }


@dataclass
class LayerRecorder:
    """Collects what the converters build. `current` is the node that they are converting."""

    layers: list[Layer] = field(default_factory=list)
    engines: int = 0
    inputs: list[dict[str, Any]] = field(default_factory=list)
    outputs: list[dict[str, Any]] = field(default_factory=list)
    current: fx.Node | None = None

    def add_layer(self, layer: Any, origin: dict[str, str]) -> None:
        if layer.num_outputs and (built := _PRECISION_NAMES.get(layer.get_output(0).dtype.name)):
            module, planned = origin.get("module", ""), origin.get("precision")
            self.layers.append(Layer(layer.type.name.lower(), built, module, planned))

    def add_engine(self, net: Any, input_specs: Any) -> None:
        self.engines += 1
        self.outputs += [_describe(net.get_output(index)) for index in range(net.num_outputs)]
        for index, spec in enumerate(input_specs):
            dynamic = isinstance(spec.shape, dict)
            shapes = {
                key: list(spec.shape[f"{key}_shape"] if dynamic else spec.shape)
                for key in ("min", "opt", "max")
            }
            self.inputs.append(_describe(net.get_input(index)) | shapes)

    def network(self, batch: tuple[int, ...], unsupported: list[Unsupported]) -> Network:
        # If the model is one batched engine, report the sizes that TensorRT was really given.
        if self.engines == 1 and not unsupported and max(batch) > 1:
            batch = tuple(self.inputs[0][key][0] for key in ("min", "opt", "max"))
        return Network(
            batch=batch,
            layers=tuple(self.layers),
            unsupported=tuple(unsupported),
            inputs=tuple(self.inputs),
            outputs=tuple(self.outputs),
            engines=self.engines,
            libraries=libraries(),
        )


def _describe(tensor: Any) -> dict[str, Any]:
    dtype = tensor.dtype.name
    return {"name": tensor.name, "precision": _PRECISION_NAMES.get(dtype, dtype.lower())}


@contextmanager
def recording() -> Iterator[LayerRecorder]:
    """Record each layer as the converters add it to a network, with the operator that it is for."""
    from torch_tensorrt.dynamo.conversion._TRTInterpreter import TRTInterpreter

    recorder, run_node = LayerRecorder(), TRTInterpreter.run_node

    def run_and_record(self: Any, node: fx.Node) -> Any:
        recorder.current = node
        net, origin = self.ctx.net, marks.origin(node)
        layers_before = net.num_layers
        result = run_node(self, node)
        for index in range(layers_before, net.num_layers):
            recorder.add_layer(net.get_layer(index), origin)
        if node.op == "output":
            recorder.add_engine(net, self.input_specs)
        return result

    with mock.patch.object(TRTInterpreter, "run_node", run_and_record):
        yield recorder


def _as_unsupported(node: fx.Node, reason: str = "") -> Unsupported:
    name = getattr(node.target, "__name__", str(node.target)).partition(".")[0]
    namespace = getattr(node.target, "namespace", "python")
    if not reason and getattr(node.meta.get("val"), "dtype", None) == torch.float64:
        reason = "TensorRT has no FP64"
    return Unsupported(f"{namespace}::{name}", marks.module_of(node), reason)


def dry_run(program: Any, signature: Signature, options: EngineOptions, *, build: bool) -> Network:
    """Partition the graph and convert each part. With `build`, TensorRT also builds each part."""
    import torch_tensorrt
    from torch_tensorrt.dynamo import _compiler
    from torch_tensorrt.dynamo.conversion import DYNAMO_CONVERTERS, _conversion
    from torch_tensorrt.dynamo.conversion._TRTInterpreter import TRTInterpreter

    def convert_only(module: Any, inputs: Any, settings: Any, **_: Any) -> Any:
        types = _conversion.infer_module_output_dtypes(module, truncate_double=True)
        interpreter = TRTInterpreter(
            module, inputs, output_dtypes=types, compilation_settings=settings
        )
        interpreter._construct_trt_network_def()
        config = interpreter._populate_trt_builder_config()
        builder = interpreter.builder
        if build and builder.build_serialized_network(interpreter.ctx.net, config) is None:
            raise RefusedError(
                "TensorRT cannot build the converters' network.", "--debug shows its log."
            )
        # The module takes the engine's place, so it needs the one method that the compiler calls.
        module.set_output_tensors_as_unowned = lambda _: None
        return module

    with (
        recording() as recorder,
        library.compiling(program),
        mock.patch.object(_compiler, "convert_module", convert_only),
        # The compiler moves the parts that stay in PyTorch to this device.
        mock.patch.object(_compiler, "to_torch_device", lambda _: script_io.default_device()),
    ):
        try:
            parts = torch_tensorrt.dynamo.compile(program, **compiler_settings(signature, options))
        except RefusedError:
            raise
        except Exception as error:  # A converter can raise anything.
            if recorder.current is None or recorder.current.op != "call_function":
                raise
            failed = _as_unsupported(recorder.current, f"its converter fails: {first_line(error)}")
            return Network(options.batches(signature), unsupported=(failed,), libraries=libraries())
    in_pytorch = [
        node
        for name, part in parts.named_modules()
        if isinstance(part, fx.GraphModule) and "_run_on_acc" not in name
        for node in part.graph.nodes
        if node.op == "call_function" and node.target is not operator.getitem
    ]
    rejected = [node for node in in_pytorch if node not in DYNAMO_CONVERTERS] or in_pytorch
    unsupported = list(dict.fromkeys(map(_as_unsupported, rejected)))
    return recorder.network(options.batches(signature), unsupported)


def check_precision(network: Network, signature: Signature, options: EngineOptions) -> None:
    """Refuse a network whose types differ from the cast plan or from the signature."""
    math = [each for each in network.layers if each.kind in (*job.MATH_LAYERS, job.ATTENTION_LAYER)]
    default = None if options.keep_fp32 else options.precision
    wrong = [layer for layer in math if (layer.planned or default) not in (None, layer.precision)]
    if wrong:
        raise RefusedError(
            f"{len(wrong)} of {len(math)} layers were not built in the precision that was planned: "
            + listing(f"{each.kind} in '{each.module}' is {each.precision}" for each in wrong)
        )
    declared = [spec.dtype.lower() for spec in (*signature.inputs, *signature.outputs)]
    built = [each["precision"] for each in (*network.inputs, *network.outputs)]
    is_one_engine = network.engines == 1 and not network.unsupported
    if is_one_engine and FP16.name in built and FP16.name not in declared:
        raise RefusedError("The network takes or returns FP16, and the model's signature does not.")


def check_bindings(network: Network, signature: Signature) -> None:
    """Refuse a plan whose tensor names differ from the config's, by which Triton finds them."""
    built = [each["name"] for each in (*network.inputs, *network.outputs)]
    declared = [spec.name for spec in (*signature.inputs, *signature.outputs)]
    if built != declared:
        raise RefusedError(
            f"The plan's tensors are {listing(built)}, and the config's are {listing(declared)}.",
            "Drop --format plan.",
        )
