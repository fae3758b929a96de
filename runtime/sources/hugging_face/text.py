"""The inputs, tokenizer and task of a text model."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from triton_parity.core import tasks
from triton_parity.core.errors import InputError
from triton_parity.core.signature import TensorSpec
from triton_parity.runtime.sources.hubs import LoadedModel
from triton_parity.runtime.sources.hugging_face import tokenizers

log = logging.getLogger(__name__)

MAX_TOKENS = 512


def describe(name: str, model: Any, options: Mapping[str, Any]) -> LoadedModel:
    values = {"input_ids": (0, model.config.vocab_size - 1), "attention_mask": (0, 1)}
    if getattr(model.config, "type_vocab_size", 0) > 1:
        values["token_type_ids"] = (0, 1)
    sequence = TensorSpec("", "INT64", (-1,), bounds=((1, _longest(model)),))
    inputs = [replace(sequence, name=key, values=each) for key, each in values.items()]
    try:
        processors: tuple[Any, ...] = (tokenizers.load(name, options),)
    except InputError as error:
        log.warning("%s To use text as data, pass --tokenizer.", error.message)
        processors = ()
    return LoadedModel(model, tuple(inputs), task=_task(model), processors=processors)


def _longest(model: Any) -> int:
    """Return the most tokens that the model has positions for."""
    positions = getattr(model.config, "max_position_embeddings", MAX_TOKENS)
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    # RoBERTa and its kin count positions from just after the padding's index.
    if (padding := getattr(table, "padding_idx", None)) is not None:
        positions -= padding + 1
    return min(positions, MAX_TOKENS) if positions > 0 else MAX_TOKENS


def _task(model: Any) -> str | None:
    kind = type(model).__name__
    if kind.endswith("ForTokenClassification"):
        return tasks.TOKEN_CLASSIFICATION
    if kind.endswith("ForSequenceClassification"):
        return tasks.TEXT_RANKING if model.config.num_labels == 1 else tasks.TEXT_CLASSIFICATION
    return None
