"""Adapting any model to what the libtorch backend accepts: tensors in, a flat tuple out."""

import dataclasses
import enum
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from triton_parity.core.datasets.preprocessing import Preprocessing, geometry, layout
from triton_parity.core.errors import InputError, listing
from triton_parity.core.repository.manifest import Manifest
from triton_parity.core.signature import TensorSpec
from triton_parity.runtime.jit import graphs, script_io
from triton_parity.runtime.sources import nested_arguments

# The keys and indexes that lead to an item of a nested output.
KeyPath = tuple[str | int, ...]
ForwardWrapper = Callable[[Sequence[Tensor], Callable[[], list[Tensor]]], list[Tensor]]


class CallStyle(enum.Enum):
    POSITIONAL = enum.auto()  # model(a, b)
    KEYWORD = enum.auto()  # model(a=a, b=b)
    DICT = enum.auto()  # model({"a": a, "b": b})


@dataclass(frozen=True)
class Call:
    """How the served inputs, which have the batch first, are passed to forward()."""

    inputs: tuple[TensorSpec, ...]
    style: CallStyle = CallStyle.POSITIONAL
    # If set, the one input arrives as uint8 [N, H, W, C], and is normalised first.
    preprocessing: Preprocessing | None = None
    # Where the model has the batch, for the inputs that do not have it first.
    batch_dims: Mapping[str, int] = dataclasses.field(default_factory=dict)
    output_batch_dims: tuple[int, ...] = ()  # For every output, or () if all have it first.
    lists: bool = False  # Whether an argument's numbered items form a list, and not a tuple.
    picked: tuple[str, ...] = ()  # The outputs to serve, in this order, or () for all.

    @property
    def served(self) -> tuple[TensorSpec, ...]:
        """The inputs as clients send them."""
        specs = [replace(s, name=nested_arguments.served_name(s.name)) for s in self.inputs]
        if self.preprocessing is None:
            return tuple(specs)
        (spec,) = specs
        channels, height, width = geometry(spec)
        return (replace(spec, dtype="UINT8", shape=(height, width, channels), values=None),)

    @property
    def has_nested_arguments(self) -> bool:
        return any("." in spec.name for spec in self.inputs)

    @property
    def is_plain(self) -> bool:
        """Whether tensors pass to and from the model unchanged."""
        moves_batch = self.batch_dims or self.output_batch_dims
        return not (self.has_nested_arguments or self.preprocessing or moves_batch or self.picked)

    def invoke(self, model: Any, tensors: Sequence[Tensor]) -> Any:
        """Call the model on the served inputs, and return what it does, or what is `picked`."""
        if self.preprocessing is not None:
            tensors = [self._normalise(tensors[0], self.preprocessing)]
        named = {spec.name: tensor for spec, tensor in zip(self.inputs, tensors, strict=True)}
        for name, dim in self.batch_dims.items():
            named[name] = named[name].movedim(0, dim).contiguous()
        if self.has_nested_arguments:
            sequence = list if self.lists else tuple
            named = nested_arguments.assemble(named, nested_arguments.annotations(model), sequence)
        if self.style is CallStyle.POSITIONAL:
            returned = model(*named.values())
        else:
            returned = model(**named) if self.style is CallStyle.KEYWORD else model(named)
        return self._pick(returned) if self.picked else returned

    def named_outputs(self, returned: Any) -> dict[str, Any]:
        """Return the tensors in what a model returned, by the names that they are served under."""
        found = [(path, value) for path, value in leaves(returned) if isinstance(value, Tensor)]
        names = output_names([path for path, _ in found], [spec.name for spec in self.served])
        return {name: value for name, (_, value) in zip(names, found, strict=True)}

    def _pick(self, returned: Any) -> Any:
        named = self.named_outputs(returned)
        if unknown := [name for name in self.picked if name not in named]:
            raise InputError(f"The model returned no '{unknown[0]}', only {listing(named)}.")
        # The backend reads the number in `output__1` as a position, so those are numbered anew.
        if "output__0" in named:
            return tuple(named[name] for name in self.picked)
        return {name: named[name] for name in self.picked}

    def outputs(self, model: Any, tensors: Sequence[Tensor]) -> list[Tensor]:
        outputs = flat_outputs(self.invoke(model, tensors))
        for index, dim in enumerate(self.output_batch_dims[: len(outputs)]):
            if 0 < dim < outputs[index].dim():
                outputs[index] = outputs[index].movedim(dim, 0).contiguous()
        return outputs

    def to_options(self) -> dict[str, Any]:
        """Return the manifest's options, from which `recorded_call` rebuilds this call."""
        return {
            "inputs": [dataclasses.asdict(spec) for spec in self.inputs],
            "embed_preprocessing": self.preprocessing is not None,
            "batch_dims": dict(self.batch_dims),
            "output_batch_dims": list(self.output_batch_dims),
            "lists": self.lists,
            **({"outputs": list(self.picked)} if self.picked else {}),
        }

    def _normalise(self, pixels: Tensor, steps: Preprocessing) -> Tensor:
        (spec,) = self.inputs
        values = (pixels.float() / 255 - torch.tensor(steps.mean)) / torch.tensor(steps.std)
        order = layout(spec.shape)
        if order != "HWC":
            values = values.permute(0, 3, 1, 2).contiguous() if order == "CHW" else values[..., 0]
        return values.to(script_io.TORCH_TYPES[spec.dtype])


@dataclass(frozen=True)
class Parameters:
    names: list[str]
    required: list[str]  # The names without a default.
    has_kwargs: bool = False


def parameters_of(model: Any) -> Parameters:
    if isinstance(model, torch.jit.ScriptModule):
        names = [argument.name for argument in script_io.arguments(model)]
        schema = model.forward.schema.arguments[1:]  # type: ignore[attr-defined]
        return Parameters(names, [each.name for each in schema if not each.has_default_value()])
    declared = inspect.signature(model.forward).parameters.values()
    named = [p for p in declared if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    required = [p.name for p in named if p.default is p.empty]
    has_kwargs = any(p.kind is p.VAR_KEYWORD for p in declared)
    return Parameters([p.name for p in named], required, has_kwargs)


def plan_call(model: Any, inputs: Sequence[TensorSpec]) -> Call:
    """Name the inputs that have no name, and work out how to pass them."""
    parameters = parameters_of(model)
    names = _name_inputs(inputs, parameters.names)
    nested_arguments.check_names(names)
    arguments = set(map(nested_arguments.argument_of, names))
    style = _choose_style(parameters, arguments, all_named=all(spec.name for spec in inputs))
    if style is CallStyle.KEYWORD:
        missing = [name for name in parameters.required if name not in arguments]
    else:
        missing = parameters.required[len(arguments) :]
    if missing:
        raise InputError(
            f"forward() also needs {listing(missing)}.",
            "Give one --input-shape for each argument, as in: --input-shape tokens=16:int64 "
            "--input-shape mask=16. The items of a tuple or list are state.0, state.1 and so on.",
        )
    named = [replace(spec, name=name) for spec, name in zip(inputs, names, strict=True)]
    return Call(tuple(_with_value_range(spec, named, model) for spec in named), style)


def _name_inputs(inputs: Sequence[TensorSpec], parameters: Sequence[str]) -> list[str]:
    """Return the inputs' names. An unnamed input takes that of the parameter in its position."""
    if len(inputs) == 1 and not inputs[0].name:
        return ["input__0"]
    names: list[str] = []
    for spec in inputs:
        position = len({nested_arguments.argument_of(name) for name in names})
        default = parameters[position] if position < len(parameters) else f"input_{position}"
        names.append(spec.name or default)
    return names


def _choose_style(parameters: Parameters, arguments: set[str], *, all_named: bool) -> CallStyle:
    """Use keywords if forward() takes these names, and a dict if it has too few parameters."""
    matching = arguments.intersection(parameters.names)
    if matching and (matching == arguments or parameters.has_kwargs):
        return CallStyle.KEYWORD
    if all_named and parameters.has_kwargs and not parameters.names:
        return CallStyle.KEYWORD
    if all_named and len(parameters.required) == 1 and len(parameters.names) < len(arguments):
        return CallStyle.DICT
    return CallStyle.POSITIONAL


def _with_value_range(spec: TensorSpec, inputs: Sequence[TensorSpec], model: Any) -> TensorSpec:
    """Give an integer input the range of its likely use: a length, or an embedding's index."""
    integers = [each for each in inputs if each.dtype in ("INT32", "INT64")]
    if spec not in integers or spec.values or re.search("mask|type|segment", spec.name):
        return spec
    sequences = [each for each in inputs if each.shape]
    if not spec.shape and sequences and re.search("len(gth)?s?$", spec.name):
        # Stop at the sequences' lower bound, so that the length fits every test input.
        longest = max((each.ranges[0][0] for each in sequences if each.bounds), default=0)
        return replace(spec, values=(1, longest or sequences[0].ranges[0][0]))
    table_sizes = embedding_sizes(model)
    if not table_sizes:
        return spec
    # A single integer input indexes the first table. One of several could index any table.
    size = table_sizes[0] if len(integers) == 1 else min(table_sizes)
    return replace(spec, values=(0, size - 1))


def embedding_sizes(model: Any) -> list[int]:
    tables = [m.weight for m in model.modules() if _class_name(m) in ("Embedding", "EmbeddingBag")]
    # In a quantized layer, `weight` is a method.
    return [len(table() if callable(table) else table) for table in tables]


def recorded_call(model: Any, manifest: Manifest) -> Call:
    """Rebuild the call that `convert trace` recorded in a manifest."""
    options = manifest.options
    return replace(
        plan_call(model, [TensorSpec.from_json(spec) for spec in options["inputs"]]),
        preprocessing=manifest.preprocessing if options["embed_preprocessing"] else None,
        batch_dims=options.get("batch_dims", {}),
        output_batch_dims=tuple(options.get("output_batch_dims", ())),
        lists=options.get("lists", False),
        picked=tuple(options.get("outputs", ())),
    )


def is_recurrent(model: Any) -> bool:
    return any(re.search("LSTM|GRU|RNN", _class_name(module)) for module in model.modules())


def _class_name(module: Any) -> str:
    return str(getattr(module, "original_name", type(module).__name__))


def leaves(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yield every item of a nested output that is not None, with the keys that lead to it."""
    items: Any
    if isinstance(value, Mapping):
        items = ((str(key), item) for key, item in value.items())
    elif dataclasses.is_dataclass(value):
        items = ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
    elif isinstance(value, tuple | list):
        items = zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    else:
        if value is not None:
            yield path, value
        return
    for key, item in items:
        yield from leaves(item, (*path, key))


def output_names(paths: Sequence[KeyPath], taken: Sequence[str] = ()) -> list[str]:
    """Name outputs after their keys, or `output__N` if no output has a named key."""
    if not any(isinstance(key, str) for path in paths for key in path):
        return [f"output__{index}" for index in range(len(paths))]
    names: list[str] = []
    for path in paths:
        words = path if isinstance(path[0], str) else ("output", *path)
        name = re.sub(r"[^\w.-]", "_", "_".join(map(str, words)))
        name = re.sub(r"__+", "_", name) or "output"  # The backend would read `__1` as a position.
        while name in (*names, *taken):
            name += "_out"
        names.append(name)
    return names


def flat_outputs(returned: Any) -> list[Tensor]:
    """Return the tensors in an output. A scalar gets one dimension, as the backend requires."""
    tensors = [value for _, value in leaves(returned) if isinstance(value, Tensor)]
    return [tensor if tensor.dim() else tensor.unsqueeze(0) for tensor in tensors]


def adapt(model: Any, call: Call, wrapper: ForwardWrapper | None = None) -> nn.Module:
    """Return a module that takes the served inputs, and has the model's children as its own.

    `wrapper` gets the inputs and a function that computes the outputs. It must return the outputs.
    """

    def forward(self: nn.Module, *tensors: Tensor) -> Tensor | tuple[Tensor, ...]:
        def compute() -> list[Tensor]:
            return call.outputs(getattr(self, graphs.WRAPPED, model), tensors)

        outputs = wrapper(tensors, compute) if wrapper else compute()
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
