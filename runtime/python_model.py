"""Calling a user's `nn.Module` or function on arrays, whatever it takes and returns."""

import dataclasses
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import nn

from triton_parity.core.errors import InputError, is_out_of_memory, last_line
from triton_parity.core.repository.manifest import Manifest
from triton_parity.core.signature import Array, Arrays, TensorSpec
from triton_parity.core.triton import libtorch_rules
from triton_parity.runtime import local, torch_executor
from triton_parity.runtime.jit import script_io
from triton_parity.runtime.sources import flatten_io, restore_model
from triton_parity.runtime.sources.flatten_io import Call, KeyPath, Parameters

log = logging.getLogger(__name__)

_COARSE_TYPES = {torch.bfloat16: "bf16", torch.float16: "fp16"}


class _Function(nn.Module):
    """A function in the form whose parameters `flatten_io` can read."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function


class PythonModel:
    """A module, one of its methods, or any other callable."""

    def __init__(self, target: Callable[..., Any]) -> None:
        if isinstance(target, type):
            raise InputError(f"{target.__name__} is a class.", "Pass an instance of it.")
        self.target = target
        # The brackets keep it from being taken for a model of the repository.
        self.name = f"{getattr(target, '__name__', type(target).__name__)}()"
        owner = target if isinstance(target, nn.Module) else getattr(target, "__self__", None)
        self.module = owner if isinstance(owner, nn.Module) else None
        self.with_forward = target if isinstance(target, nn.Module) else _Function(target)

        tensors = (
            list(chain(self.module.parameters(), self.module.buffers()))
            if self.module is not None
            else []
        )
        if any(nn.parameter.is_lazy(each) or each.is_meta for each in tensors):
            message = f"{self.name} has lazy or meta tensors, which hold no weights yet."
            raise InputError(message, "Load its weights first.")
        float_types = [each.dtype for each in tensors if each.is_floating_point()]
        self.device = str(tensors[0].device) if tensors else "cpu"
        self.float_type = float_types[0] if float_types else None
        coarse = (name for dtype, name in _COARSE_TYPES.items() if dtype in float_types)
        self.precision = next(coarse, None)  # None unless it has 16-bit weights.

    @property
    def parameters(self) -> Parameters:
        """Those of the function or of forward(). A built-in function may not show any."""
        try:
            return flatten_io.parameters_of(self.with_forward)
        except (ValueError, TypeError):
            return Parameters([], [])

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Put a module into eval mode. Afterwards restore its modes, attributes and buffers."""
        if self.module is None:
            yield
            return
        buffers = [(each, each.detach().clone()) for each in self.module.buffers()]
        try:
            with restore_model.restoring(self.module):
                if any(getattr(each, "training", False) for each in self.module.modules()):
                    log.info("%s is in training mode, and is compared in eval mode.", self.name)
                    with suppress(NotImplementedError):  # An exported module has only one mode.
                        self.module.eval()
                yield
        finally:
            for buffer, saved in buffers:
                # A needless write would invalidate a backward pass that the user has pending.
                if buffer.layout == torch.strided and not torch.equal(buffer, saved):
                    buffer.data = saved


@dataclass(frozen=True)
class Convention:
    """One way of passing a signature's inputs to a model."""

    inputs: tuple[TensorSpec, ...]  # In the order that `call` takes them.
    call: Call
    takes_numpy: bool = False


class Caller:
    """Runs a model on a signature's inputs, in the first convention that the model accepts."""

    def __init__(
        self, model: PythonModel, inputs: Sequence[TensorSpec], traced: Manifest | None = None
    ) -> None:
        """`traced` is the manifest of a trace that has these inputs, if there is one."""
        self.model = model
        self._conventions = _conventions(model, tuple(inputs), traced)
        self.accepted: Convention | None = None
        self._lock = threading.Lock()  # A model that keeps values on itself is not thread-safe.

    def run(self, inputs: Arrays) -> dict[str, Array]:
        """Return the outputs in order, named as `convert trace` names them. Raises ModelError."""
        errors: list[tuple[str, Exception]] = []
        with self._lock:
            for convention in [self.accepted] if self.accepted else self._conventions:
                try:
                    outputs = self._call(convention, inputs)
                except Exception as error:  # The user's code can raise anything.
                    errors.append(("arrays" if convention.takes_numpy else "tensors", error))
                    if is_out_of_memory(str(error)):
                        raise local.failure(self.model.name, last_line(error)) from error
                else:
                    self.accepted = convention
                    return outputs
        raise local.failure(self.model.name, _causes(errors)) from errors[-1][1]

    def _call(self, convention: Convention, inputs: Arrays) -> dict[str, Array]:
        arrays = [inputs[s.name] if s.batch_axis else inputs[s.name][0] for s in convention.inputs]
        # Either way the model gets a copy, since it may write into its input.
        values: list[Any] = [
            np.array(each) if convention.takes_numpy else torch_executor.to_value(each, "cpu")
            for each in arrays
        ]
        call = convention.call
        # Unoptimised, since the JIT would spend longer profiling each shape than running it.
        with torch.no_grad(), script_io.optimizing(False):
            returned = call.invoke(_Placing(self.model), values)
        if isinstance(returned, list) and returned and all(isinstance(x, str) for x in returned):
            returned = np.array(returned)
        found: list[tuple[KeyPath, Array]] = [
            (path, _array(value))
            for path, value in flatten_io.leaves(returned)
            if isinstance(value, torch.Tensor | np.ndarray | np.generic)
        ]
        if not found:
            raise TypeError(f"it returned {type(returned).__name__}, with no tensor or array in it")
        paths, outputs = [path for path, _ in found], [array for _, array in found]
        for index, dim in enumerate(call.output_batch_dims[: len(outputs)]):
            if 0 < dim < outputs[index].ndim:
                outputs[index] = np.ascontiguousarray(np.moveaxis(outputs[index], dim, 0))
        names = flatten_io.output_names(paths, taken=list(inputs))
        return dict(zip(names, outputs, strict=True))


class _Placing:
    """Calls a model with its arguments on its device, and floats in the type of its weights."""

    def __init__(self, model: PythonModel) -> None:
        self._model = model
        self.forward = model.with_forward.forward  # `Call` reads its annotations.

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._model.target(*self._placed(arguments), **self._placed(keywords))

    def _placed(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            dtype = self._model.float_type if value.is_floating_point() else None
            return value.to(self._model.device, dtype)
        if isinstance(value, dict):
            return {key: self._placed(item) for key, item in value.items()}
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return replace(value, **self._placed(vars(value)))
        if isinstance(value, tuple | list):
            items = [self._placed(item) for item in value]
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        return value


def _array(value: Any) -> Array:
    """Return a copy, since a model may reuse its output."""
    if isinstance(value, torch.Tensor):
        return script_io.to_numpy(value.float() if value.dtype == torch.bfloat16 else value)
    array = np.array(value, order="C")
    if array.dtype.kind not in "OSU":
        return array
    items = [item if isinstance(item, bytes) else str(item).encode() for item in array.flat]
    return np.array(items, object).reshape(array.shape)


def _causes(errors: Sequence[tuple[str, Exception]]) -> str:
    """Give the first error for arrays, and the first for tensors."""
    causes: dict[str, str] = {}
    for given, error in errors:
        line, kind = last_line(error), type(error).__name__
        causes.setdefault(given, line if line.startswith(kind) else f"{kind}: {line}")
    if len(set(causes.values())) == 1:
        return next(iter(causes.values()))
    return "; ".join(f"given {given}, {cause}" for given, cause in causes.items())


def _conventions(
    model: PythonModel, inputs: tuple[TensorSpec, ...], traced: Manifest | None
) -> list[Convention]:
    """Return the ways in which the model might take these inputs, the likeliest first."""
    positions = libtorch_rules.indexes([spec.name for spec in inputs]) or range(len(inputs))
    ordered = tuple(inputs[index] for index in np.argsort(positions))
    by_position = Call(tuple(replace(spec, name=f"x{i}") for i, spec in enumerate(ordered)))
    calls = [by_position]
    if model.parameters.names or model.parameters.has_kwargs:
        with suppress(InputError):  # The names are no identifiers, or an argument is missing.
            planned = flatten_io.plan_call(model.with_forward, ordered)
            # A wrapper such as torch.compile's shows no names, and may refuse ours.
            calls = [planned] if model.parameters.names else [planned, by_position]
    found = [Convention(ordered, call) for call in calls]

    if model.module is None and not _asks_for_tensors(model):
        # Arrays go first. Torch code refuses them, while numpy code can misread a tensor silently.
        found = [*(replace(each, takes_numpy=True) for each in found), *found]
    if traced:
        with suppress(InputError, ValueError, TypeError):  # It has other parameters, or shows none.
            recorded = Convention(inputs, flatten_io.recorded_call(model.with_forward, traced))
            # An eager module is likely the trace's source, which takes the inputs as it did then.
            is_source = model.module is not None and not isinstance(
                model.module, torch.jit.ScriptModule
            )
            if not recorded.call.is_plain:
                found = [recorded, *found] if is_source else [*found, recorded]
    return found


def _asks_for_tensors(model: PythonModel) -> bool:
    annotations = getattr(model.target, "__annotations__", {})
    return any("Tensor" in str(kind) for name, kind in annotations.items() if name != "return")
