"""The inputs, tokenizer and task of a text model, and the output that its task adds."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from triton_parity.core import tasks
from triton_parity.core.errors import ParityError
from triton_parity.core.signature import TensorSpec
from triton_parity.runtime.sources.hubs import LoadedModel
from triton_parity.runtime.sources.hugging_face import tokenizers
from triton_parity.runtime.sources.hugging_face.added_output import (
    reads_end,
    traceable,
    with_output,
)

MAX_TOKENS = 512


def describe(name: str, model: Any, location: Mapping[str, Any]) -> LoadedModel:
    values = {"input_ids": (0, model.config.vocab_size - 1), "attention_mask": (0, 1)}
    if getattr(model.config, "type_vocab_size", 0) > 1:
        values["token_type_ids"] = (0, 1)
    # A decoder's shifted ids can be exported only from 3 on: a word between two special tokens.
    shortest = 3 if reads_end(model) else 1
    sequence = TensorSpec("", "INT64", (-1,), bounds=((shortest, _longest(model)),))
    inputs = tuple(replace(sequence, name=key, values=each) for key, each in values.items())
    loaded = replace(_for_task(model), inputs=inputs)
    try:
        return replace(loaded, processors=(tokenizers.load(name, location),))
    except ParityError as error:
        note = f"{error.message} To use texts as data, pass --tokenizer."
        return replace(loaded, notes={tokenizers.NOTE: note})


def _longest(model: Any) -> int:
    """Return the most tokens that the model has positions for."""
    positions = getattr(model.config, "max_position_embeddings", MAX_TOKENS)
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    # RoBERTa and its kin count positions from just after the padding's index.
    if (padding := getattr(table, "padding_idx", None)) is not None:
        positions -= padding + 1
    return min(positions, MAX_TOKENS) if positions > 0 else MAX_TOKENS


def _for_task(model: Any) -> LoadedModel:
    head = type(model).__name__
    if head.endswith("ForTokenClassification"):
        tagger = with_output(model, "tags", lambda outputs, *_: outputs["logits"].argmax(-1))
        kinds = {"logits": "values", "tags": "class-map"}
        return LoadedModel(tagger, task=tasks.TOKEN_CLASSIFICATION, output_kinds=kinds)
    if head.endswith(("ForQuestionAnswering", "ForQuestionAnsweringSimple")):
        kinds = {"start_logits": "values", "end_logits": "values"}
        return LoadedModel(model, task=tasks.QUESTION_ANSWERING, output_kinds=kinds)
    if not head.endswith("ForSequenceClassification"):
        return LoadedModel(model)
    config, task, kinds = model.config, tasks.TEXT_CLASSIFICATION, {"logits": "values"}
    if config.problem_type == "multi_label_classification":
        model = with_output(model, "probabilities", lambda outputs, *_: outputs["logits"].sigmoid())
        return LoadedModel(model, task=task, output_kinds=kinds | {"probabilities": "sigmoid"})
    if config.num_labels == 1 and (config.problem_type is None or _is_cross_encoder(config)):
        task = tasks.TEXT_RANKING
    elif config.num_labels > 1 and config.problem_type != "regression":
        kinds = {"logits": "logits"}
    return LoadedModel(traceable(model), task=task, output_kinds=kinds)


def _is_cross_encoder(config: Any) -> bool:
    marks = ("sentence_transformers", "sbert_ce_default_activation_function")
    return any(hasattr(config, mark) for mark in marks)
