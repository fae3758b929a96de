"""Exporting a graph whose operators carry the cast plan, as a program that holds the casts.

TensorRT 11, ONNX and AOTInductor take each layer's precision from the graph's types alone.
"""

import io
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import traceback as fx_traceback
from torch.fx.experimental import _config as shape_config
from torch.utils import _pytree as pytree

from triton_parity.convert.exporting import marks, shape_profile
from triton_parity.convert.exporting.unsupported import UnsupportedError
from triton_parity.core.errors import first_line
from triton_parity.core.precision import FP32, precision_named
from triton_parity.core.signature import Signature
from triton_parity.runtime.jit import script_io

log = logging.getLogger(__name__)

Fold = Callable[[fx.GraphModule], fx.GraphModule]
_SIZES_OF_ONE = "sizes_of_one"


def export(
    graph: fx.GraphModule, signature: Signature, opt_batch: int | None, fold: Fold | None = None
) -> Any:
    """Export the graph. Its inputs and outputs keep the signature's types. `fold` is applied once
    the graph has no in-place operators, and before the casts.

    torch assumes that no variable size is 1, which excludes the image sizes at which a feature map
    shrinks to one pixel. The setting that lifts the assumption is experimental, so it is used only
    if the first attempt fails.
    """
    try:
        return _export(graph, signature, opt_batch, fold, sizes_of_one=False)
    except UnsupportedError:
        return _export(graph, signature, opt_batch, fold, sizes_of_one=True)


def as_exported(program: Any) -> Any:
    """Return a context for tracing `program` again, with the same assumption about sizes."""
    return assuming(sizes_of_one=program.graph_module.meta[_SIZES_OF_ONE])


def assuming(*, sizes_of_one: bool) -> Any:
    """Return a context in which export allows a variable size to be 1, or assumes it is not."""
    config: Any = shape_config
    return config.patch(backed_size_oblivious=sizes_of_one)


@contextmanager
def silenced() -> Iterator[None]:
    """Hide the graphs and tracebacks that torch prints when it fails, unless --debug is on."""
    if log.isEnabledFor(logging.DEBUG):
        yield
        return
    disabled = logging.root.manager.disable
    logging.disable()
    try:
        with script_io.quiet(), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(disabled)


@contextmanager
def reporting_failures(signature: Signature) -> Iterator[None]:
    """Turn any error of the exporter into an UnsupportedError."""
    try:
        with silenced():
            yield
    except UnsupportedError:
        raise
    except Exception as error:  # The exporter raises many types.
        raise UnsupportedError.of("torch.export", _cause(error, signature)) from None


def _cause(error: Exception, signature: Signature) -> str:
    """Reword torch.export's error about a variable size. Only its text says which size it is."""
    text = " ".join(str(error).split())
    size = re.match(r"Constraints violated \(L\['inputs'\]\[(\d+)\]\.size\(\)\[(\d+)\]", text)
    if not size:
        return text[:400]
    name, dimension = signature.inputs[int(size[1])].name, int(size[2])
    if dimension == 0:
        return "the graph cannot keep the batch variable; trace it with --max-batch-size 0"
    return (
        f"the graph cannot keep dimension {dimension} of '{name}' variable, as with an LSTM's "
        "length; trace it with one size there"
    )


def _export(
    graph: fx.GraphModule,
    signature: Signature,
    opt_batch: int | None,
    fold: Fold | None,
    *,
    sizes_of_one: bool,
) -> Any:
    inputs = shape_profile.examples(signature, opt_batch)

    def run_export(program: _Program) -> Any:
        shapes = shape_profile.dynamic_shapes(signature)
        return torch.export.export(program, inputs, dynamic_shapes=(shapes,), strict=False)

    with reporting_failures(signature), assuming(sizes_of_one=sizes_of_one):
        # Remove in-place writes before casting: a write into a cast copy would be lost.
        functional = run_export(_Program(graph)).run_decompositions({})
        inner = functional.module(check_guards=False)
        program = run_export(_Program(fold(inner) if fold else inner, _output_types(functional)))
    for each in (functional, program):
        shape_profile.require_sizes_as_numbers(each)
        shape_profile.require_declared_sizes(each, signature)
    program.graph_module.meta[_SIZES_OF_ONE] = sizes_of_one
    return program


def _output_types(program: Any) -> list[torch.dtype]:
    """Return the types of the model's own outputs, which follow any inputs that it writes into."""
    (output,) = program.graph.find_nodes(op="output")
    count = len(program.graph_signature.user_outputs)
    return [node.meta["val"].dtype for node in output.args[0][-count:]]


class _Program(torch.nn.Module):
    """Replays a graph. With `types`, it applies the cast plan and gives its outputs those types."""

    def __init__(self, inner: fx.GraphModule, types: Sequence[torch.dtype] | None = None) -> None:
        super().__init__()
        self.inner, self._types = inner, types

    def forward(self, *inputs: Tensor) -> Any:
        outputs = pytree.tree_leaves(_Replay(self.inner, cast=self._types is not None).run(*inputs))
        for index, dtype in enumerate(self._types or ()):
            if outputs[index].dtype != dtype:
                outputs[index] = torch.ops.aten._to_copy.default(outputs[index], dtype=dtype)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


class _Replay(fx.Interpreter):
    """Runs a graph under export, marking each operator with its origin, and casting if asked."""

    def __init__(self, module: fx.GraphModule, cast: bool) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._cast = cast

    def run_node(self, node: fx.Node) -> Any:
        if node.op != "call_function":
            return super().run_node(node)
        if "_assert_tensor_metadata" in str(node.target):
            return None
        if node.target is torch.ops.aten.detach_.default:  # It fails on a view of a constant.
            return self.env[node.all_input_nodes[0]]
        mark = marks.origin(node)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        if mark and any(each.is_complex() for each in _tensors((args, kwargs))):
            mark["precision"] = FP32.name
        with fx_traceback.preserve_node_meta(), fx_traceback.annotate(mark):
            try:
                if self._cast and mark and _takes_casts(node):
                    dtype = script_io.torch_type(precision_named(mark["precision"]))
                    args, kwargs = _cast((args, kwargs), dtype)
                return self.call_function(node.target, args, kwargs)
            except Exception as error:  # Fake tensors raise many types.
                name = re.sub(r"^(aten|torchvision)\.(\w+).*", r"\1::\2", str(node.target))
                raise UnsupportedError.of(name, first_line(error), mark.get("module", "")) from None


def _takes_casts(node: fx.Node) -> bool:
    """Return whether an operator computes, and does not just view, measure or convert a tensor."""
    target = node.target
    if not isinstance(target, torch._ops.OpOverload):
        return False
    if target is torch.ops.aten.view_as_complex.default:
        return True
    converts = target is torch.ops.aten._to_copy.default
    return not (target.is_view or converts or "sym_" in str(target))


def _tensors(values: Any) -> list[Tensor]:
    return [each for each in pytree.tree_leaves(values) if isinstance(each, Tensor)]


def _cast(values: Any, dtype: torch.dtype) -> Any:
    # Do not cast arithmetic on scalars alone, so that numbers computed from sizes stay exact.
    if not any(each.is_floating_point() and each.dim() for each in _tensors(values)):
        return values

    def cast(tensor: Tensor) -> Any:
        differs = tensor.is_floating_point() and tensor.dtype != dtype
        return torch.ops.aten._to_copy.default(tensor, dtype=dtype) if differs else tensor

    return pytree.tree_map_only(Tensor, cast, values)
