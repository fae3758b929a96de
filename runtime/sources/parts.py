"""`--submodule`: one part of a model as a model of its own, with the inputs that it gets."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from triton_parity.core.datasets import synthetic
from triton_parity.core.errors import InputError, listing, suggest
from triton_parity.core.signature import TensorSpec
from triton_parity.runtime.jit import script_io
from triton_parity.runtime.sources import flatten_io, restore_model
from triton_parity.runtime.sources.hubs import LoadedModel

_BATCH = 3  # An unusual size, so that a dimension of this size can be taken for the batch.


def full_path(whole: nn.Module, path: str) -> str:
    """Return the dotted path of a part. Its last words will do, if only one part is nearest."""
    known = [str(name) for name, _ in whole.named_modules(remove_duplicate=False) if name]
    if path in known:
        return path
    endings = [name for name in known if name.endswith(f".{path}")]
    depth = min((name.count(".") for name in endings), default=0)
    nearest = [name for name in endings if name.count(".") == depth]
    if len(nearest) == 1:
        return nearest[0]
    if nearest:
        message = f"--submodule {path} could be any of {listing(nearest)}."
        raise InputError(message, "Give its whole path.")
    outermost = [name for name in known if name.count(".") <= max(1, path.count("."))]
    hint = suggest(path, outermost) or "It has no parts. Drop --submodule."
    raise InputError(f"The model has no submodule '{path}'.", hint)


def find(whole: nn.Module, path: str) -> Any:
    part = dict(whole.named_modules(remove_duplicate=False))[full_path(whole, path)]
    if not _runs(part):
        children = [f"{path}.{name}" for name, _ in part.named_children()]
        hint = f"Take one of its own parts: {listing(children)}." if children else ""
        raise InputError(f"The submodule '{path}' has no forward() to serve.", hint)
    return part


def _runs(part: Any) -> bool:
    if isinstance(part, torch.jit.ScriptModule):
        return hasattr(part, "graph")
    return type(part).forward is not nn.Module.forward or "forward" in vars(part)


def take(loaded: LoadedModel, part: Any) -> LoadedModel:
    """Return `part` with what still holds for it of all that the source says about the model."""
    if part is loaded.model:
        return loaded
    runs = [_watch(loaded, part, fraction) for fraction in (0.0, 1.0)] if loaded.inputs else []
    own = set(map(id, (*part.parameters(), *part.buffers())))
    random = {name: each for name, each in loaded.random_tensors.items() if id(each) in own}
    alone = LoadedModel(part, whole=loaded.whole, random_tensors=random)
    if not runs or not all(runs):
        return alone
    (sent, small), (_, large) = (run for run in runs if run)
    specs = {spec.name: spec for spec in loaded.inputs}
    required = flatten_io.parameters_of(part).required
    passed_on, computed = [], []
    for name, tensor in small.items():
        same = [key for key, each in sent.items() if _equal(each, tensor)]
        if same:
            spec = specs[name if name in same else same[0]]
            passed_on.append(replace(spec, name=spec.name and name))
        elif name in required or name == next(iter(small)):
            computed.append(_spec(name, tensor, large.get(name, tensor)))
    if not computed:
        return replace(
            alone,
            inputs=tuple(passed_on),
            preprocessing=loaded.preprocessing,
            processors=loaded.processors,
            notes=loaded.notes,
        )
    known = [spec for spec in computed if spec]
    return replace(alone, inputs=(*known, *passed_on)) if len(known) == len(computed) else alone


class _ReachedError(Exception):
    """Stops the model at the part, since what follows may need more inputs."""


def _watch(
    loaded: LoadedModel, part: Any, fraction: float
) -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]] | None:
    """Run the model as far as the part. Return the model's inputs, and the part's by name."""
    arrays = synthetic.random_inputs(loaded.inputs, _BATCH, fractions=(fraction,))
    sent = {name: script_io.to_torch(array) for name, array in arrays.items()}
    received: dict[str, torch.Tensor] = {}

    def stop(module: nn.Module, arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> None:
        bound = inspect.signature(module.forward).bind(*arguments, **keywords).arguments
        received.update({key: each for key, each in bound.items() if torch.is_tensor(each)})
        raise _ReachedError

    # The model's code can raise anything. Then the user declares the part's inputs.
    with suppress(Exception), restore_model.restoring(loaded.model), torch.no_grad():
        part.register_forward_pre_hook(stop, with_kwargs=True)
        flatten_io.plan_call(loaded.model, loaded.inputs).invoke(loaded.model, [*sent.values()])
    return (sent, received) if received else None


def _equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.dtype == second.dtype and torch.equal(first, second)


def _spec(name: str, small: torch.Tensor, large: torch.Tensor) -> TensorSpec | None:
    """Describe a tensor that the model computes, from its smallest and its largest form."""
    if small.shape[:1] != (_BATCH,) or small.dim() != large.dim() or not small.is_floating_point():
        return None
    sizes = list(zip(small.shape[1:], large.shape[1:], strict=True))
    shape = tuple(low if low == high else -1 for low, high in sizes)
    bounds = tuple((low, high) for low, high in sizes if low != high)
    return TensorSpec(name, script_io.TYPE_NAMES[small.dtype], shape, bounds)
