"""Giving any model the form that the libtorch backend accepts: tensors in, a flat tuple out."""

import dataclasses
import inspect
import keyword
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from triton_parity.core import libtorch, preprocessing
from triton_parity.core.errors import InputError, listing
from triton_parity.core.preprocessing import Preprocessing
from triton_parity.core.signature import TensorSpec
from triton_parity.runtime import jitgraph, torchscript

Place = tuple[str | int, ...]


@dataclasses.dataclass(frozen=True)
class Call:
    """How the served inputs reach forward(): by position, by keyword, or as one dict.

    With `pixels`, the one input arrives as uint8 [N, H, W, C] and is normalised on the way.
    """

    inputs: tuple[TensorSpec, ...]
    style: str = "position"
    pixels: Preprocessing | None = None

    @property
    def served(self) -> tuple[TensorSpec, ...]:
        if self.pixels is None:
            return self.inputs
        (spec,) = self.inputs
        channels, height, width = preprocessing.geometry(spec)
        return (TensorSpec(spec.name, "UINT8", (height, width, channels), spec.bounds),)

    def invoke(self, model: Any, tensors: Sequence[Tensor]) -> Any:
        if self.pixels is not None:
            tensors = [self._normalise(tensors[0], self.pixels)]
        named = {spec.name: tensor for spec, tensor in zip(self.inputs, tensors, strict=True)}
        if self.style == "position":
            return model(*tensors)
        return model(**named) if self.style == "keyword" else model(named)

    def _normalise(self, pixels: Tensor, steps: Preprocessing) -> Tensor:
        (spec,) = self.inputs
        values = (pixels.float() / 255 - torch.tensor(steps.mean)) / torch.tensor(steps.std)
        order = preprocessing.layout(spec.shape)
        if order != "HWC":
            values = values.permute(0, 3, 1, 2).contiguous() if order == "CHW" else values[..., 0]
        return values.to(torchscript.TORCH_TYPES[spec.dtype])


def _parameters(model: Any) -> tuple[list[str], list[str], bool]:
    """forward()'s arguments, those without a default, and whether it takes any keyword."""
    if isinstance(model, torch.jit.ScriptModule):
        names = [argument.name for argument in torchscript.arguments(model)]
        schema = model.forward.schema.arguments[1:]  # type: ignore[attr-defined]
        return names, [each.name for each in schema if not each.has_default_value()], False
    found = inspect.signature(model.forward).parameters.values()
    plain = [p for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    required = [p.name for p in plain if p.default is p.empty]
    return [p.name for p in plain], required, any(p.kind is p.VAR_KEYWORD for p in found)


def plan_call(model: Any, inputs: Sequence[TensorSpec]) -> Call:
    """Name the inputs that have no name, and work out how to pass them."""
    known, required, any_keyword = _parameters(model)
    given = [spec.name for spec in inputs]
    if len(inputs) == 1 and not given[0]:
        names = ["input__0"]
    else:
        names = [
            n or (known[at] if at < len(known) else f"input_{at}") for at, n in enumerate(given)
        ]
    if len(set(names)) < len(names) or libtorch.indexes(names) not in (None, [*range(len(names))]):
        raise InputError(
            f"The input names {listing(names)} are repeated, or their __N endings are out of order."
        )
    for name in names:
        if (
            not (name.isidentifier() and name.isascii())
            or keyword.iskeyword(name)
            or name == "self"
        ):
            raise InputError(f"{name!r} cannot name an input.", "Use a Python identifier.")
    by_name = any(name in known for name in names) or (any_keyword and not known and all(given))
    style = "keyword" if by_name and (any_keyword or set(names) <= set(known)) else "position"
    if style == "position" and len(required) == 1 and len(known) < len(names) and all(given):
        style = "dict"
    missing = (
        [n for n in required if n not in names] if style == "keyword" else required[len(names) :]
    )
    if missing:
        raise InputError(
            f"forward() also needs {listing(missing)}.",
            "Give one --input-shape for each argument, as in: --input-shape tokens=16:int64 "
            "--input-shape mask=16",
        )
    tables = [m.weight for m in model.modules() if _class_name(m) in ("Embedding", "EmbeddingBag")]
    specs = []
    for spec, name in zip(inputs, names, strict=True):
        indexes = spec.dtype in ("INT32", "INT64") and not re.search("mask|type|segment", name)
        if indexes and tables and spec.values is None:
            # With one integer input the first table is its own; with more, any could be.
            alone = sum(each.dtype in ("INT32", "INT64") for each in inputs) == 1
            rows = min(len(table) for table in (tables[:1] if alone else tables))
            spec = dataclasses.replace(spec, values=(0, rows - 1))
        specs.append(dataclasses.replace(spec, name=name))
    return Call(tuple(specs), style)


def _class_name(module: Any) -> str:
    return str(getattr(module, "original_name", type(module).__name__))


def leaves(value: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    """Everything in a nested output that is not None, with the keys that lead to it."""
    items: Any
    if isinstance(value, Mapping):
        items = ((str(key), item) for key, item in value.items())
    elif dataclasses.is_dataclass(value):
        items = ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
    elif isinstance(value, tuple | list):
        items = zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    else:
        if value is not None:
            yield place, value
        return
    for key, item in items:
        yield from leaves(item, (*place, key))


def output_names(places: Sequence[Place], taken: Sequence[str] = ()) -> list[str]:
    """`output__N` for plain tuples, and the keys where there are any."""
    if not any(isinstance(key, str) for place in places for key in place):
        return [f"output__{at}" for at in range(len(places))]
    names: list[str] = []
    for place in places:
        words = place if isinstance(place[0], str) else ("output", *place)
        # The backend would read `__1` as a position.
        name = re.sub(r"__+", "_", re.sub(r"[^\w.-]", "_", "_".join(map(str, words)))) or "output"
        while name in (*names, *taken):
            name += "_out"
        names.append(name)
    return names


def flat_outputs(returned: Any) -> list[Tensor]:
    """The backend refuses a tensor with no dimensions."""
    tensors = [value for _, value in leaves(returned) if isinstance(value, Tensor)]
    return [tensor if tensor.dim() else tensor.unsqueeze(0) for tensor in tensors]


def adapt(model: Any, call: Call) -> nn.Module:
    """A module with the served inputs as its arguments, and the model's children as its own."""

    def forward(self: nn.Module, *tensors: Tensor) -> Tensor | tuple[Tensor, ...]:
        outputs = flat_outputs(call.invoke(getattr(self, jitgraph.WRAPPED, model), tensors))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    names = ["self", *(spec.name for spec in call.inputs)]
    forward.__signature__ = inspect.Signature([inspect.Parameter(n, kind) for n in names])  # type: ignore[attr-defined]
    name = torchscript.identifier(_class_name(model))
    adapter: nn.Module = type(name, (nn.Module,), {"forward": forward, "__module__": "served"})()
    if isinstance(model, torch.jit.ScriptModule):
        # The tracer keeps a scripted module's control flow only if that module is a child.
        adapter.add_module(jitgraph.WRAPPED, model)
    else:
        adapter._modules.update(model._modules)
        adapter._parameters.update(model._parameters)
        adapter._buffers.update(model._buffers)
    adapter.training = False
    return adapter
