"""Wrapping a transformers model, to give it one more output or a forward() that can be traced."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

# Computes the output from the model's outputs, its last hidden state and the attention mask.
Head = Callable[[Mapping[str, Tensor], Tensor, Tensor | None], Tensor]


def with_output(model: Any, name: str, head: Head) -> nn.Module:
    """Return the model with the output `name` after those that it has."""

    def compute(arguments: dict[str, Any]) -> dict[str, Any]:
        hidden: list[Tensor] = []
        with model.base_model.register_forward_hook(lambda _, __, out: hidden.append(out[0])):
            outputs = _call(model, arguments)
        return {**outputs, name: head(outputs, hidden[0], arguments.get("attention_mask"))}

    wrapper = _wrapped(model, compute)
    if isinstance(head, nn.Module):
        wrapper.add_module(name, head)
    return wrapper.eval()


def traceable(model: Any) -> Any:
    """Return the model, in a form that takes any batch if it is a classifier like BART's."""
    return _wrapped(model, lambda arguments: _call(model, arguments)) if reads_end(model) else model


def reads_end(model: Any) -> bool:
    return model.config.is_encoder_decoder and hasattr(model, "classification_head")


def _call(model: Any, arguments: dict[str, Any]) -> Mapping[str, Any]:
    """Call the model. BART and its kin classify a text by its last end token.

    Their own code rejects a batch whose rows have different numbers of those, or none.
    """
    if not reads_end(model):
        return dict(model(**arguments))
    ids, config = arguments["input_ids"], model.config
    # BART shifts the ids in place, which TensorRT lacks. These two shift them another way.
    if config.model_type not in ("mbart", "plbart"):
        start = torch.full_like(ids[:, :1], config.decoder_start_token_id)
        arguments = {"decoder_input_ids": torch.cat([start, ids[:, :-1]], 1), **arguments}
    outputs = dict(model.base_model(**arguments))
    hidden = outputs.pop("last_hidden_state")
    positions = torch.arange(ids.shape[1], device=ids.device)[None]
    last_end = (positions * (ids == config.eos_token_id)).amax(1, keepdim=True)
    at_end = (positions == last_end).unsqueeze(-1).to(hidden.dtype)
    return {"logits": model.classification_head((hidden * at_end).sum(1)), **outputs}


def _wrapped(model: Any, compute: Callable[[dict[str, Any]], Mapping[str, Any]]) -> nn.Module:
    """Return a module with the model's arguments and children, so that their paths stay."""
    names = list(inspect.signature(model.forward).parameters)

    def forward(self: nn.Module, *arguments: Any, **keywords: Any) -> Mapping[str, Any]:
        return compute(dict(zip(names, arguments, strict=False), **keywords))

    forward.__signature__ = inspect.signature(type(model).forward)  # type: ignore[attr-defined]
    wrapper: nn.Module = type(type(model).__name__, (nn.Module,), {"forward": forward})()
    for key, member in (*model.named_children(), *model.named_parameters(recurse=False)):
        setattr(wrapper, key, member)
    for key, buffer in model.named_buffers(recurse=False):
        wrapper.register_buffer(key, buffer)
    return wrapper.eval()
