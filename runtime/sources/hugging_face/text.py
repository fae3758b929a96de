"""The inputs, tokenizer and task of a text model."""

from dataclasses import replace
from typing import Any

from triton_parity.core.signature import TensorSpec
from triton_parity.runtime.sources.hubs import LoadedModel

MAX_TOKENS = 512


def describe(name: str, model: Any) -> LoadedModel:
    longest = min(getattr(model.config, "max_position_embeddings", MAX_TOKENS), MAX_TOKENS)
    values = {"input_ids": (0, model.config.vocab_size - 1), "attention_mask": (0, 1)}
    if getattr(model.config, "type_vocab_size", 0) > 1:
        values["token_type_ids"] = (0, 1)
    sequence = TensorSpec("", "INT64", (-1,), bounds=((1, longest),))
    inputs = [replace(sequence, name=key, values=each) for key, each in values.items()]
    return LoadedModel(model, tuple(inputs))
