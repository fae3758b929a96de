"""From a TorchScript file to an exported program with the cast plan's casts in it.

TensorRT 11 takes each layer's precision from the graph's types alone. The conversion rests on
torch's private TorchScript-to-FX converter, which only this file touches.
"""

import operator
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx
from torch._export import converter
from torch.fx import traceback as fx_traceback
from torch.utils import _pytree as pytree

from triton_parity.convert.trt_job import EngineOptions, Unsupported
from triton_parity.core import samples
from triton_parity.core.errors import first_line
from triton_parity.core.signature import Signature, TensorSpec
from triton_parity.runtime import castplan, jitgraph, sizes, torchscript
from triton_parity.runtime.jitgraph import Graph

Shapes = tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]
# torch's own operators on numbers would turn a variable size into a constant.
_ON_SIZES = {
    **{
        f"aten.{name}.int": getattr(operator, name)
        for name in ("add", "sub", "mul", "floordiv", "neg")
    },
    "aten.remainder.int": operator.mod,
}
_CHECKS = ("_assert_tensor_metadata",)


class UnsupportedError(Exception):
    """The model cannot become one static graph."""

    def __init__(self, found: Sequence[Unsupported]) -> None:
        self.found = tuple(found)


def origin(node: fx.Node) -> dict[str, str]:
    """The module and the precision that the cast plan gave a node's operator."""
    return dict(node.meta.get("custom", {}))


def profile(signature: Signature, options: EngineOptions) -> list[Shapes]:
    """Each input's smallest, optimal and largest shape."""
    by_size = [samples.shapes_between(signature.inputs, at) for at in (0, 0.25, 1)]
    found = []
    for spec in signature.inputs:
        low, best, high = (
            (batch, *shapes[spec.name])[not spec.batch_axis :]
            for batch, shapes in zip(options.batches(signature), by_size, strict=True)
        )
        # Export takes a size of 1 for a constant.
        best = tuple(
            max(size, 2) if most > least else size
            for least, size, most in zip(low, best, high, strict=True)
        )
        found.append((low, best, high))
    return found


def examples(
    signature: Signature, options: EngineOptions, device: str = "cpu"
) -> tuple[Tensor, ...]:
    """Inputs of the optimal shape: Torch-TensorRT tunes for the shape that was exported."""
    tensors = []
    for spec, (_, shape, _) in zip(signature.inputs, profile(signature, options), strict=True):
        whole = shape if spec.batch_axis else (1, *shape)
        fixed = TensorSpec(spec.name, spec.dtype, whole[1:], values=spec.values)
        array = samples.random_inputs([fixed], whole[0])[spec.name]
        tensors.append(torchscript.to_torch(array.reshape(shape), device))
    return tuple(tensors)


def _dynamic_shapes(signature: Signature, options: EngineOptions) -> tuple[dict[int, Any], ...]:
    """Inputs share a size where it has the same place and bounds, as tokens and masks do."""
    dims: dict[tuple[int, int, int], Any] = {}
    found = []
    for low, _, high in profile(signature, options):
        keys = [key for key in zip(range(len(low)), low, high, strict=True) if key[1] != key[2]]
        for key in keys:
            dims.setdefault(key, torch.export.Dim.DYNAMIC(min=key[1], max=key[2]))
        found.append({key[0]: dims[key] for key in keys})
    return tuple(found)


class _Converter(converter.TS2FXGraphConverter):
    def convert_node(self, node: torch._C.Node) -> None:
        last = next(reversed(self.fx_graph.nodes), None)
        try:
            super().convert_node(node)
        except RuntimeError as error:
            reason = first_line(error.__cause__ or error)
            raise UnsupportedError(
                [Unsupported(node.kind(), jitgraph.path_of(node) or "", reason)]
            ) from None
        for made in reversed(self.fx_graph.nodes):
            if made is last:
                break
            made.target = _ON_SIZES.get(str(made.target), made.target)
            if precision := castplan.precision_of(node):
                made.meta["custom"] = {"module": jitgraph.path_of(node), "precision": precision}


def _drop_assertions(graph: Graph) -> None:
    """A scripted model checks its input's rank and the like, which an engine does by itself."""
    for node in reversed(list(jitgraph.walk(graph))):
        if node.kind() == "prim::If" and not node.outputsSize():
            inner = [each for block in node.blocks() for each in jitgraph.walk(block)]
            if not any("!" in each.schema() or each.kind() == "prim::SetAttr" for each in inner):
                node.destroy()
    torch._C._jit_pass_dce(graph)


def _to_fx(module: torchscript.Script, inputs: tuple[Tensor, ...]) -> fx.GraphModule:
    graph = module.forward.graph
    _drop_assertions(graph)
    sizes.keep_as_numbers(graph)
    flow = [node for node in jitgraph.walk(graph) if node.kind() in jitgraph.CONTROL_FLOW]
    if flow:
        why = "control flow that depends on the input"
        found = (
            Unsupported(
                n.kind(),
                jitgraph.path_of(n) or "",
                ", at ".join(filter(None, (why, jitgraph.source_line(n)))),
            )
            for n in flow
        )
        raise UnsupportedError(list(dict.fromkeys(found)))
    graph = converter._create_jit_graph(module, inputs)[0]
    for at, node in enumerate(n for n in jitgraph.walk(graph) if n.kind() == "prim::Constant"):
        # The converter makes attributes of these names, and `a.b` would clash with `a.b.1`.
        node.output().setDebugName(f"constant_{at}")
    lifted, names = converter.get_block_to_lifted_attrs(graph)
    # len() would fix the batch size.
    length = {"aten::len": lambda value: value.size(0) if hasattr(value, "size") else len(value)}
    with mock.patch.dict(converter.kind_to_standard_operators, length):
        return _Converter(graph, {}, {}, lifted, {}, {}, names).convert()


class _Replay(fx.Interpreter):
    """Runs a graph under export, marking each operator with its origin, and casting if asked."""

    def __init__(self, module: fx.GraphModule, cast: bool) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._cast = cast

    def run_node(self, node: fx.Node) -> Any:
        if node.op != "call_function":
            return super().run_node(node)
        if any(word in str(node.target) for word in _CHECKS):
            return None
        mark = origin(node)
        with fx_traceback.preserve_node_meta(), fx_traceback.annotate(mark):
            args, kwargs = self.fetch_args_kwargs_from_env(node)
            try:
                if self._cast and mark and _computes(node):
                    args, kwargs = _cast((args, kwargs), mark["precision"])
                return self.call_function(node.target, args, kwargs)
            except Exception as error:  # Fake tensors raise many types.
                name = re.sub(r"^aten\.(\w+).*", r"aten::\1", str(node.target))
                raise UnsupportedError(
                    [Unsupported(name, mark.get("module", ""), first_line(error))]
                ) from None


def _computes(node: fx.Node) -> bool:
    on_tensors = isinstance(node.target, torch._ops.OpOverload)
    return on_tensors and not node.target.is_view and "sym_" not in str(node.target)  # type: ignore[union-attr]


def _cast(values: Any, precision: str) -> Any:
    def is_float(value: Any) -> bool:
        return isinstance(value, Tensor) and value.is_floating_point()

    # Numbers computed from sizes stay exact.
    if not any(is_float(value) and value.dim() for value in pytree.tree_leaves(values)):
        return values
    dtype = torch.float16 if precision == "fp16" else torch.float32

    def cast(value: Any) -> Any:
        differs = is_float(value) and value.dtype != dtype
        return torch.ops.aten._to_copy.default(value, dtype=dtype) if differs else value

    return pytree.tree_map(cast, values)


class _Program(torch.nn.Module):
    def __init__(self, inner: fx.GraphModule, types: Sequence[torch.dtype] | None = None) -> None:
        super().__init__()
        self.inner, self._types = inner, types

    def forward(self, *inputs: Tensor) -> Any:
        returned = _Replay(self.inner, cast=self._types is not None).run(*inputs)
        outputs = pytree.tree_leaves(returned)
        for at, dtype in enumerate(self._types or ()):
            if outputs[at].dtype != dtype:
                outputs[at] = torch.ops.aten._to_copy.default(outputs[at], dtype=dtype)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


def export(path: Path, signature: Signature, options: EngineOptions) -> Any:
    """The signature's own types go in and come out, whatever is computed in between."""
    inputs = examples(signature, options)
    module = castplan.planned(path, options.keep_fp32, precision=options.precision)

    def run_export(program: _Program) -> Any:
        shapes = _dynamic_shapes(signature, options)
        try:
            return torch.export.export(program, inputs, dynamic_shapes=(shapes,), strict=False)
        except UnsupportedError:
            raise
        except Exception as error:  # The exporter raises many types.
            reason = " ".join(str(error).split())[:400]
            raise UnsupportedError([Unsupported("torch.export", "", reason)]) from None

    with torchscript.quiet():
        # First without writes in place, through which a cast would lose its effect.
        functional = run_export(_Program(_to_fx(module, inputs))).run_decompositions({})
        (output,) = functional.graph.find_nodes(op="output")
        types = [
            node.meta["val"].dtype
            for node in output.args[0][
                len(output.args[0]) - len(functional.graph_signature.user_outputs) :
            ]
        ]
        return run_export(_Program(functional.module(check_guards=False), types))
