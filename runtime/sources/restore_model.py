"""Using a caller's model in place, and restoring it afterwards.

A deep copy would behave differently: its hooks and other closures would still point into the
original, and so write to one object while forward() reads from the other.
"""

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

_CONTAINERS = (dict, OrderedDict, defaultdict, list, set)


class Snapshot:
    """A shallow copy of each module's class and attributes, and of its dicts, lists and sets."""

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        scripts = [each for each in modules if isinstance(each, torch.jit.ScriptModule)]
        eager = [each for each in modules if not isinstance(each, torch.jit.ScriptModule)]
        self._modes = [(each, each.training) for each in scripts if hasattr(each, "training")]
        self._classes = [(module, type(module)) for module in eager]
        self._containers: list[tuple[Any, Any]] = [
            (container, copy.copy(container))
            for module in eager
            for container in (vars(module), *vars(module).values())
            if type(container) in _CONTAINERS
        ]

    def restore(self) -> None:
        for container, content in self._containers:
            container.clear()
            if isinstance(container, list):
                container.extend(content)
            else:
                container.update(content)
        for module, kind in self._classes:
            module.__class__ = kind
        for script, training in self._modes:
            script.training = training

    def is_current(self) -> bool:
        """Return whether the model still holds the same objects."""
        return all(_ids(container) == _ids(content) for container, content in self._containers)


def _ids(container: Any) -> list[int]:
    items = container.values() if isinstance(container, dict) else container
    return sorted(map(id, items))


@contextmanager
def restoring(model: nn.Module) -> Iterator[None]:
    """Undo what the block does to the model's attributes."""
    snapshot = Snapshot(model)
    try:
        yield
    finally:
        snapshot.restore()


@contextmanager
def borrowed(model: nn.Module) -> Iterator[None]:
    """Do as `restoring` does, and also give the block a CPU copy of the weights."""
    tensors = (*model.parameters(), *model.buffers())
    originals = [(each, each.data, each.grad) for each in tensors if not nn.parameter.is_lazy(each)]
    try:
        for tensor, data, _ in originals:
            tensor.grad = None
            tensor.data = data.to("cpu", copy=True)
        with restoring(model):
            _replace_lazy_tensors(model)
            yield
    finally:
        for tensor, data, gradient in originals:
            tensor.data = data
            tensor.grad = gradient


def _replace_lazy_tensors(model: nn.Module) -> None:
    """Give lazy layers new tensors, since their first call initialises them in place."""
    spares: dict[int, Any] = {}
    for module in model.modules():
        stores: tuple[Any, ...] = (module._parameters, module._buffers)
        for store in stores:
            for name, tensor in list(store.items()):
                if nn.parameter.is_lazy(tensor):
                    kind: Any = type(tensor)
                    spare = kind(tensor.requires_grad, device="cpu", dtype=tensor.dtype)
                    store[name] = spares.setdefault(id(tensor), spare)
