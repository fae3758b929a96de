"""Giving any model the form that the libtorch backend accepts: tensors in, a flat tuple out."""

import dataclasses
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from triton_parity.core.datasets import preprocessing
from triton_parity.core.datasets.preprocessing import Preprocessing
from triton_parity.core.errors import InputError, listing
from triton_parity.core.repository.manifest import Manifest
from triton_parity.core.signature import TensorSpec
from triton_parity.runtime.jit import graphs, script_io
from triton_parity.runtime.sources import nested_arguments

Place = tuple[str | int, ...]
Around = Callable[[Sequence[Tensor], Callable[[], list[Tensor]]], list[Tensor]]


@dataclasses.dataclass(frozen=True)
class Call:
    """How the served inputs reach forward(): by position, by keyword, or as one dict.

    With `pixels`, the one input arrives as uint8 [N, H, W, C] and is normalised on the way.

    Triton has the batch first. `batch_dims` names the inputs that the model takes with the batch
    elsewhere, and `output_batch_dims`, unless empty, says where it lies in each output. With
    `lists`, the numbered items of an argument are passed as a list and not as a tuple.
    """

    inputs: tuple[TensorSpec, ...]
    style: str = "position"
    pixels: Preprocessing | None = None
    batch_dims: Mapping[str, int] = dataclasses.field(default_factory=dict)
    output_batch_dims: tuple[int, ...] = ()
    lists: bool = False

    @property
    def served(self) -> tuple[TensorSpec, ...]:
        specs = [
            dataclasses.replace(s, name=nested_arguments.served_name(s.name)) for s in self.inputs
        ]
        if self.pixels is None:
            return tuple(specs)
        (spec,) = specs
        channels, height, width = preprocessing.geometry(spec)
        return (
            dataclasses.replace(spec, dtype="UINT8", shape=(height, width, channels), values=None),
        )

    @property
    def is_plain(self) -> bool:
        """Whether tensors pass to and from the model as they are served."""
        nested = any("." in spec.name for spec in self.inputs)
        return not (nested or self.pixels or self.batch_dims or self.output_batch_dims)

    def invoke(self, model: Any, tensors: Sequence[Tensor]) -> Any:
        """What forward() returns for the served inputs."""
        if self.pixels is not None:
            tensors = [self._normalise(tensors[0], self.pixels)]
        named = {spec.name: tensor for spec, tensor in zip(self.inputs, tensors, strict=True)}
        for name, dim in self.batch_dims.items():
            named[name] = named[name].movedim(0, dim).contiguous()
        if any("." in name for name in named):
            sequence = list if self.lists else tuple
            named = nested_arguments.assemble(named, nested_arguments.annotations(model), sequence)
        if self.style == "position":
            return model(*named.values())
        return model(**named) if self.style == "keyword" else model(named)

    def outputs(self, model: Any, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The served outputs for the served inputs."""
        found = flat_outputs(self.invoke(model, tensors))
        for at, dim in enumerate(self.output_batch_dims[: len(found)]):
            if 0 < dim < found[at].dim():
                found[at] = found[at].movedim(dim, 0).contiguous()
        return found

    def to_options(self) -> dict[str, Any]:
        """For the manifest, from which `recorded_call` makes this call again."""
        return {
            "inputs": [dataclasses.asdict(spec) for spec in self.inputs],
            "embed_preprocessing": self.pixels is not None,
            "batch_dims": dict(self.batch_dims),
            "output_batch_dims": list(self.output_batch_dims),
            "lists": self.lists,
        }

    def _normalise(self, pixels: Tensor, steps: Preprocessing) -> Tensor:
        (spec,) = self.inputs
        values = (pixels.float() / 255 - torch.tensor(steps.mean)) / torch.tensor(steps.std)
        order = preprocessing.layout(spec.shape)
        if order != "HWC":
            values = values.permute(0, 3, 1, 2).contiguous() if order == "CHW" else values[..., 0]
        return values.to(script_io.TORCH_TYPES[spec.dtype])


def _parameters(model: Any) -> tuple[list[str], list[str], bool]:
    """forward()'s arguments, those without a default, and whether it takes any keyword."""
    if isinstance(model, torch.jit.ScriptModule):
        names = [argument.name for argument in script_io.arguments(model)]
        schema = model.forward.schema.arguments[1:]  # type: ignore[attr-defined]
        return names, [each.name for each in schema if not each.has_default_value()], False
    found = inspect.signature(model.forward).parameters.values()
    plain = [p for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    required = [p.name for p in plain if p.default is p.empty]
    return [p.name for p in plain], required, any(p.kind is p.VAR_KEYWORD for p in found)


def _name_inputs(inputs: Sequence[TensorSpec], known: Sequence[str]) -> list[str]:
    """An input with no name takes that of the argument in its place."""
    if len(inputs) == 1 and not inputs[0].name:
        return ["input__0"]
    names: list[str] = []
    for spec in inputs:
        at = len({nested_arguments.argument_of(name) for name in names})
        names.append(spec.name or (known[at] if at < len(known) else f"input_{at}"))
    return names


def plan_call(model: Any, inputs: Sequence[TensorSpec]) -> Call:
    """Name the inputs that have no name, and work out how to pass them."""
    known, required, any_keyword = _parameters(model)
    names = _name_inputs(inputs, known)
    nested_arguments.check_names(names)
    passed = list(dict.fromkeys(map(nested_arguments.argument_of, names)))
    all_named = all(spec.name for spec in inputs)
    by_name = any(name in known for name in passed) or (any_keyword and not known and all_named)
    style = "keyword" if by_name and (any_keyword or set(passed) <= set(known)) else "position"
    if style == "position" and len(required) == 1 and len(known) < len(passed) and all_named:
        style = "dict"
    if style == "keyword":
        missing = [name for name in required if name not in passed]
    else:
        missing = required[len(passed) :]
    if missing:
        raise InputError(
            f"forward() also needs {listing(missing)}.",
            "Give one --input-shape for each argument, as in: --input-shape tokens=16:int64 "
            "--input-shape mask=16. The items of a tuple or list are state.0, state.1 and so on.",
        )
    named = [dataclasses.replace(s, name=name) for s, name in zip(inputs, names, strict=True)]
    return Call(tuple(_with_values(spec, named, model) for spec in named), style)


def _with_values(spec: TensorSpec, inputs: Sequence[TensorSpec], model: Any) -> TensorSpec:
    """Give an integer input the range that its use suggests: a length, or a table's index."""
    integers = [each for each in inputs if each.dtype in ("INT32", "INT64")]
    if spec not in integers or spec.values or re.search("mask|type|segment", spec.name):
        return spec
    sequences = [each for each in inputs if each.shape]
    if not spec.shape and sequences and re.search("len(gth)?s?$", spec.name):
        longest = max((each.ranges[0][0] for each in sequences if each.bounds), default=0)
        return dataclasses.replace(spec, values=(1, longest or sequences[0].ranges[0][0]))
    tables = [m.weight for m in model.modules() if _class_name(m) in ("Embedding", "EmbeddingBag")]
    tables = [table() if callable(table) else table for table in tables]  # Quantized ones.
    if not tables:
        return spec
    # With one integer input the first table is its own; with more, any could be.
    rows = min(len(table) for table in (tables[:1] if len(integers) == 1 else tables))
    return dataclasses.replace(spec, values=(0, rows - 1))


def recorded_call(model: Any, manifest: Manifest) -> Call:
    """The call that `convert trace` made, by its manifest."""
    options = manifest.options
    return dataclasses.replace(
        plan_call(model, [TensorSpec.from_json(spec) for spec in options["inputs"]]),
        pixels=manifest.preprocessing if options["embed_preprocessing"] else None,
        batch_dims=options.get("batch_dims", {}),
        output_batch_dims=tuple(options.get("output_batch_dims", ())),
        lists=options.get("lists", False),
    )


def is_recurrent(model: Any) -> bool:
    return any(re.search("LSTM|GRU|RNN", _class_name(module)) for module in model.modules())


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


def adapt(model: Any, call: Call, around: Around | None = None) -> nn.Module:
    """A module with the served inputs as its arguments, and the model's children as its own.

    `around` gets the inputs and a function that computes the outputs, and returns those.
    """

    def forward(self: nn.Module, *tensors: Tensor) -> Tensor | tuple[Tensor, ...]:
        def compute() -> list[Tensor]:
            return call.outputs(getattr(self, graphs.WRAPPED, model), tensors)

        outputs = around(tensors, compute) if around else compute()
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    names = ["self", *(spec.name for spec in call.served)]
    forward.__signature__ = inspect.Signature([inspect.Parameter(n, kind) for n in names])  # type: ignore[attr-defined]
    name = script_io.identifier(_class_name(model))
    adapter: nn.Module = type(name, (nn.Module,), {"forward": forward, "__module__": "served"})()
    if isinstance(model, torch.jit.ScriptModule):
        # The tracer keeps a scripted module's control flow only if that module is a child.
        adapter.add_module(graphs.WRAPPED, model)
    else:
        adapter._modules.update(model._modules)
        adapter._parameters.update(model._parameters)
        adapter._buffers.update(model._buffers)
    adapter.training = False
    return adapter
