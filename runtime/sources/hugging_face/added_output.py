"""Giving a transformers model one more output, after those that it has."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

# Computes the output from the model's outputs, its last hidden state and the attention mask.
Head = Callable[[Mapping[str, Tensor], Tensor, Tensor | None], Tensor]


def with_output(model: Any, name: str, head: Head) -> nn.Module:
    """Return a module with the model's arguments and children, so that their paths stay."""
    signature = inspect.signature(model.forward)

    def forward(self: nn.Module, *arguments: Any, **keywords: Any) -> dict[str, Any]:
        hidden: list[Tensor] = []
        with model.base_model.register_forward_hook(lambda _, __, out: hidden.append(out[0])):
            outputs = model(*arguments, **keywords)
        mask = signature.bind(*arguments, **keywords).arguments.get("attention_mask")
        return {**outputs, name: head(outputs, hidden[0], mask)}

    forward.__signature__ = inspect.signature(type(model).forward)  # type: ignore[attr-defined]
    wrapper: nn.Module = type(type(model).__name__, (nn.Module,), {"forward": forward})()
    for key, member in (*model.named_children(), *model.named_parameters(recurse=False)):
        setattr(wrapper, key, member)
    for key, buffer in model.named_buffers(recurse=False):
        wrapper.register_buffer(key, buffer)
    if isinstance(head, nn.Module):
        wrapper.add_module(name, head)
    return wrapper.eval()
