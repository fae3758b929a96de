"""Importing Torch-TensorRT, and working around what its releases 2.11 to 2.14 get wrong.

This patches torch and the library, so it is for the worker process only.
"""

import functools
import importlib.metadata
import importlib.util
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any, Literal
from unittest import mock

import torch
from torch import fx

from triton_parity.convert.exporting import casting
from triton_parity.core.errors import UnavailableError, first_line
from triton_parity.core.signature import Signature
from triton_parity.runtime import user_without_account

_FFT = re.compile(r"aten\.(_?fft_|i?stft)")


def flavour() -> Literal["regular", "rtx"] | None:
    if importlib.util.find_spec("torch_tensorrt") is None:
        return None
    names = importlib.metadata.packages_distributions().get("torch_tensorrt", ())
    return "rtx" if any("rtx" in name for name in names) else "regular"


@functools.cache
def import_library() -> Any:
    """Import Torch-TensorRT. With no GPU, fake the GPU queries that only its import needs."""
    if not torch.cuda.is_available():
        card = SimpleNamespace(name="no GPU", major=8, minor=6, total_memory=1 << 34)
        answers = {
            "get_device_capability": (card.major, card.minor),
            "get_device_properties": card,
            "current_device": 0,
            "mem_get_info": (card.total_memory, card.total_memory),
        }
        for name, answer in answers.items():
            setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    try:
        with user_without_account.named_user():
            import torch_tensorrt
    except Exception as error:  # It raises a bare Exception when its libraries are missing.
        raise UnavailableError(
            f"Torch-TensorRT does not import: {first_line(error)}",
            f"Install the release that was built for torch {torch.__version__}.",
        ) from None
    _add_cast_converter()
    return torch_tensorrt


def _add_cast_converter() -> None:
    """Add the converter that the library lacks for a cast of variable size from an engine's input
    straight to its output. The cast plan puts such casts next to each part left to PyTorch."""
    import tensorrt
    from torch_tensorrt.dynamo.conversion import ConverterPriority, dynamo_tensorrt_converter

    types = {torch.float16: tensorrt.float16, torch.float32: tensorrt.float32}

    def applies(node: fx.Node, _settings: Any = None) -> bool:
        reads_input = node.all_input_nodes[0].op == "placeholder"
        is_output = any(user.op == "output" for user in node.users)
        return reads_input and is_output and node.kwargs.get("dtype") in types

    def convert(context: Any, _target: Any, args: Any, kwargs: Any, _name: str) -> Any:
        return context.net.add_cast(args[0], types[kwargs["dtype"]]).get_output(0)

    dynamo_tensorrt_converter(
        torch.ops.aten._to_copy.default,
        capability_validator=applies,
        priority=ConverterPriority.HIGH,
        supports_dynamic_shapes=True,
    )(convert)


@contextmanager
def compiling(program: Any) -> Iterator[None]:
    """Apply the workarounds for compiling `program`, which the library traces again."""
    with (
        casting.as_exported(program),
        _separate_outputs(),
        _variable_resize(),
        ExitStack() as stack,
    ):
        if any(_FFT.match(str(node.target)) for node in program.graph.nodes):
            stack.enter_context(_complex_left_to_pytorch())
        yield


@contextmanager
def _complex_left_to_pytorch() -> Iterator[None]:
    """Skip the library's rewrite of complex arithmetic as real, which fails next to an FFT. Hide
    the converters for complex tensors too, or 2.11 would then hand such tensors to TensorRT."""
    from torch_tensorrt.dynamo.conversion import DYNAMO_CONVERTERS
    from torch_tensorrt.dynamo.lowering.passes._aten_lowering_pass import (
        ATEN_POST_LOWERING_PASSES as lowering,
    )

    others = [each for each in lowering.passes if "complex" not in each.__name__]
    registry = type(DYNAMO_CONVERTERS)
    has_converter = registry.__contains__

    def converts(self: Any, key: Any) -> bool:
        return not _is_on_complex(key) and has_converter(self, key)

    with (
        mock.patch.object(lowering, "passes", others),
        mock.patch.object(registry, "__contains__", converts),
    ):
        yield


def _is_on_complex(node: Any) -> bool:
    if not isinstance(node, fx.Node):
        return False
    values = (each.meta.get("val") for each in (node, *node.all_input_nodes))
    return any(isinstance(value, torch.Tensor) and value.is_complex() for value in values)


@contextmanager
def _variable_resize() -> Iterator[None]:
    """Let a resize have both a variable batch and a variable target size. The library fills in the
    batch only if the other sizes are constants."""
    from torch_tensorrt.dynamo.conversion.impl import shape, upsample

    def full_shape(context: Any, target: Any, ir: Any, name: str, sizes: Any, source: Any) -> Any:
        filled = [
            shape.shape(context, target, ir, f"{name}_size_{axis}", source, axis)
            if isinstance(size, int) and size == -1
            else size
            for axis, size in enumerate(sizes)
        ]
        return upsample.unify_trt_shape_tensors(context, target, name, filled, concat_axis=0)

    with mock.patch.object(upsample, "get_shape_with_dynamic_shape", full_shape):
        yield


@contextmanager
def _separate_outputs() -> Iterator[None]:
    """Give each output a tensor of its own. The library renames an input that is also returned,
    and leaves out an output that repeats another."""
    import tensorrt
    from torch_tensorrt.dynamo.conversion._TRTInterpreter import TRTInterpreter

    original = TRTInterpreter.output

    def output(self: Any, target: Any, args: Any, kwargs: Any) -> Any:
        net = self.ctx.net
        tensors = list(args[0]) if isinstance(args[0], tuple | list) else [args[0]]
        for index, tensor in enumerate(tensors):
            repeated = any(tensor is earlier for earlier in tensors[:index])
            if isinstance(tensor, tensorrt.ITensor) and (tensor.is_network_input or repeated):
                tensors[index] = net.add_identity(tensor).get_output(0)
        return original(self, target, (tuple(tensors),), kwargs)

    with mock.patch.object(TRTInterpreter, "output", output):
        yield


@contextmanager
def named_bindings(signature: Signature) -> Iterator[None]:
    """Name a plan's tensors as the config does. Before 2.14 the library has no such option."""
    from torch_tensorrt.dynamo.conversion._TRTInterpreter import TRTInterpreter

    add_input, add_outputs = TRTInterpreter.placeholder, TRTInterpreter.output

    def placeholder(self: Any, _target: Any, args: Any, kwargs: Any) -> Any:
        return add_input(self, signature.inputs[self.ctx.net.num_inputs].name, args, kwargs)

    def output(self: Any, target: Any, args: Any, kwargs: Any) -> Any:
        tensors = add_outputs(self, target, args, kwargs)
        for index, spec in enumerate(signature.outputs[: self.ctx.net.num_outputs]):
            self.ctx.net.get_output(index).name = self._output_names[index] = spec.name
        return tensors

    with mock.patch.multiple(TRTInterpreter, placeholder=placeholder, output=output):
        yield
