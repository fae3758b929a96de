"""Torch-TensorRT's real partitioner and converters, and the network that they make.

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

from triton_parity.convert.tensorrt import fx_graph, library, shape_profile
from triton_parity.convert.tensorrt.job import (
    ATTENTION_LAYER,
    MATH_LAYERS,
    EngineOptions,
    Layer,
    Network,
    Unsupported,
)
from triton_parity.convert.tensorrt.library import flavour
from triton_parity.core.errors import RefusedError, first_line, listing
from triton_parity.core.precision import (
    ENGINE_PRECISIONS,
)
from triton_parity.core.signature import Signature
from triton_parity.runtime.jit import script_io

_PRECISIONS = {each.tensorrt_type: each.name for each in ENGINE_PRECISIONS}


def libraries() -> dict[str, str]:
    import tensorrt
    import torch_tensorrt

    suffix = "-rtx" if flavour() == "rtx" else ""
    return {
        "torch": str(torch.__version__),
        f"torch-tensorrt{suffix}": torch_tensorrt.__version__,
        f"tensorrt{suffix}": tensorrt.__version__,
    }


def settings(signature: Signature, options: EngineOptions) -> dict[str, Any]:
    """The arguments that every call of the compiler shares."""
    import torch_tensorrt

    inputs = []
    for spec, (low, best, high) in zip(
        signature.inputs, shape_profile.profile(signature, options), strict=True
    ):
        shape = (
            {"shape": low}
            if low == high
            else {"min_shape": low, "opt_shape": best, "max_shape": high}
        )
        inputs.append(torch_tensorrt.Input(**shape, dtype=script_io.TORCH_TYPES[spec.dtype]))
    return {
        "arg_inputs": inputs,
        # With the default of 5, a small model would silently get no engine.
        "min_block_size": 1,
        "disable_tf32": not options.tf32,
        "truncate_double": True,
        "workspace_size": (options.workspace_mib or 0) << 20,
        "hardware_compatible": options.hardware_compatible,
    }


@dataclass
class Recorder:
    layers: list[Layer] = field(default_factory=list)
    interpreters: int = 0
    inputs: list[dict[str, Any]] = field(default_factory=list)
    outputs: list[dict[str, Any]] = field(default_factory=list)
    current: fx.Node | None = None

    def network(self, batch: tuple[int, ...], unsupported: list[Unsupported]) -> Network:
        # The profile that TensorRT was given, where one engine has the batch as its first size.
        first = self.inputs[0] if self.interpreters == 1 and batch[2] > 1 else None
        if first and not unsupported:
            batch = tuple(first[key][0] for key in ("min", "opt", "max"))
        return Network(
            batch,
            tuple(self.layers),
            tuple(unsupported),
            tuple(self.inputs),
            tuple(self.outputs),
            self.interpreters,
            libraries(),
        )


def _tensor(tensor: Any) -> dict[str, Any]:
    return {
        "name": tensor.name,
        "precision": _PRECISIONS.get(tensor.dtype.name, tensor.dtype.name.lower()),
    }


@contextmanager
def recording() -> Iterator[Recorder]:
    """Note each layer as the converters add it to a network, with the operator that it is for."""
    from torch_tensorrt.dynamo.conversion._TRTInterpreter import TRTInterpreter

    seen, run_node = Recorder(), TRTInterpreter.run_node

    def watched(self: Any, node: fx.Node) -> Any:
        net, mark, seen.current = self.ctx.net, fx_graph.origin(node), node
        before = net.num_layers
        result = run_node(self, node)
        for layer in map(net.get_layer, range(before, net.num_layers)):
            if layer.num_outputs and (precision := _PRECISIONS.get(layer.get_output(0).dtype.name)):
                kind = layer.type.name.lower()
                seen.layers.append(
                    Layer(kind, precision, mark.get("module", ""), mark.get("precision"))
                )
        if node.op == "output":
            seen.interpreters += 1
            seen.outputs += [_tensor(net.get_output(at)) for at in range(net.num_outputs)]
            for at, spec in enumerate(self.input_specs):
                dynamic = isinstance(spec.shape, dict)
                shapes = {
                    k: list(spec.shape[f"{k}_shape"] if dynamic else spec.shape)
                    for k in ("min", "opt", "max")
                }
                seen.inputs.append(_tensor(net.get_input(at)) | shapes)
        return result

    with mock.patch.object(TRTInterpreter, "run_node", watched):
        yield seen


def _name(node: fx.Node, reason: str = "") -> Unsupported:
    name = getattr(node.target, "__name__", str(node.target)).partition(".")[0]
    namespace = getattr(node.target, "namespace", "python")
    if not reason and getattr(node.meta.get("val"), "dtype", None) == torch.float64:
        reason = "TensorRT has no FP64"
    return Unsupported(f"{namespace}::{name}", fx_graph.origin(node).get("module", ""), reason)


def dry_run(program: Any, signature: Signature, options: EngineOptions, *, build: bool) -> Network:
    """Partition the graph and convert each part. With `build`, TensorRT also builds each
    network."""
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
        if (
            build
            and interpreter.builder.build_serialized_network(interpreter.ctx.net, config) is None
        ):
            raise RefusedError(
                "TensorRT cannot build the network that the converters made.",
                "--debug shows its log.",
            )
        # In the engine's place, where the compiler sets one flag on it.
        module.set_output_tensors_as_unowned = lambda _: None
        return module

    with (
        recording() as seen,
        library.compiling(program),
        mock.patch.object(_compiler, "convert_module", convert_only),
    ):
        try:
            # The device is where parts that stay in PyTorch are moved to.
            with mock.patch.object(
                _compiler, "to_torch_device", lambda _: script_io.default_device()
            ):
                parts = torch_tensorrt.dynamo.compile(program, **settings(signature, options))
        except RefusedError:
            raise
        except Exception as error:  # A converter can raise anything.
            if seen.current is None or seen.current.op != "call_function":
                raise
            failed = _name(seen.current, f"its converter fails: {first_line(error)}")
            return Network(options.batches(signature), unsupported=(failed,), libraries=libraries())
    left = [
        node
        for name, part in parts.named_modules()
        if isinstance(part, fx.GraphModule) and "_run_on_acc" not in name
        for node in part.graph.nodes
        if node.op == "call_function" and node.target is not operator.getitem
    ]
    refused = [node for node in left if node not in DYNAMO_CONVERTERS] or left
    return seen.network(options.batches(signature), list(dict.fromkeys(map(_name, refused))))


def check_precision(network: Network, signature: Signature, options: EngineOptions) -> None:
    """Refuse a network whose types are not the plan's."""
    math = [layer for layer in network.layers if layer.kind in (*MATH_LAYERS, ATTENTION_LAYER)]
    default = None if options.keep_fp32 else options.precision
    wrong = [layer for layer in math if (layer.planned or default) not in (None, layer.precision)]
    if wrong:
        raise RefusedError(
            f"{len(wrong)} of {len(math)} layers were not built in the precision that was planned: "
            + listing(f"{each.kind} in '{each.module}' is {each.precision}" for each in wrong)
        )
    declared = [spec.dtype.lower() for spec in (*signature.inputs, *signature.outputs)]
    built = [each["precision"] for each in (*network.inputs, *network.outputs)]
    if (
        network.engines == 1
        and not network.unsupported
        and "fp16" in built
        and "fp16" not in declared
    ):
        raise RefusedError("The network takes or returns FP16, and the model's signature does not.")


def check_bindings(network: Network, signature: Signature) -> None:
    """Triton finds a plan's tensors by the names in the config."""
    built = [each["name"] for each in (*network.inputs, *network.outputs)]
    declared = [spec.name for spec in (*signature.inputs, *signature.outputs)]
    if built != declared:
        raise RefusedError(
            f"The plan's tensors are {listing(built)}, and the config's are {listing(declared)}.",
            "Drop --format plan.",
        )
