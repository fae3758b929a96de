"""The inputs, feature extractor and task of a model that takes sound."""

import inspect
import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from triton_parity.core import tasks
from triton_parity.core.errors import first_line
from triton_parity.core.signature import Array, TensorSpec
from triton_parity.runtime.sources.hubs import LoadedModel
from triton_parity.runtime.sources.hugging_face.added_output import with_output

log = logging.getLogger(__name__)

# The `main_input_name` of such a model: a waveform or a spectrogram.
INPUT_NAMES = ("input_values", "input_features")
# The clips that a model of variable length takes, unless --input-shape says otherwise.
SHORTEST_SECONDS, LONGEST_SECONDS = 0.1, 20.0
# An x-vector head takes a deviation over frames that each span a third of a second.
_SHORTEST_FOR_X_VECTORS = 0.5


def describe(name: str, model: Any, location: Mapping[str, Any] | None = None) -> LoadedModel:
    import transformers

    options = {**(location or {}), "trust_remote_code": False}
    kind = type(model).__name__
    loaded = _for_task(model)
    try:
        extractor = transformers.AutoFeatureExtractor.from_pretrained(name, **options)
    except (OSError, ValueError, ImportError) as error:
        message = "The feature extractor of hf:%s cannot be loaded, so none is stored: %s"
        log.warning(message, name, first_line(error))
        return loaded
    shortest = _SHORTEST_FOR_X_VECTORS if kind.endswith("ForXVector") else SHORTEST_SECONDS
    short, long = (_features(extractor, seconds) for seconds in (shortest, LONGEST_SECONDS))
    taken = inspect.signature(model.forward).parameters
    inputs = tuple(_spec(key, short[key], long[key]) for key in taken if key in short)
    tokenizers = _tokenizers(name, options) if kind.endswith("ForCTC") else ()
    return replace(loaded, inputs=inputs, processors=(extractor, *tokenizers))


def _for_task(model: Any) -> LoadedModel:
    kind = type(model).__name__
    if kind.endswith(("ForCTC", "ForAudioFrameClassification")):
        is_ctc = kind.endswith("ForCTC")
        best = "token_ids" if is_ctc else "tags"
        model = with_output(model, best, lambda outputs, *_: outputs["logits"].argmax(-1))
        kinds = {"logits": "values", best: "class-map"}
        task = tasks.SPEECH_RECOGNITION if is_ctc else None
        return LoadedModel(model, task=task, output_kinds=kinds)
    if kind.endswith(("ForSequenceClassification", "ForAudioClassification")):
        return LoadedModel(model, task=tasks.AUDIO_CLASSIFICATION)
    if kind.endswith("ForXVector"):  # Its `logits` are a second embedding, and no classes.
        return LoadedModel(model, output_kinds={"logits": "embedding", "embeddings": "embedding"})
    return LoadedModel(model)


def _features(extractor: Any, seconds: float) -> dict[str, Array]:
    """Return what the extractor makes of a clip. That shows the inputs, and which sizes vary."""
    rate = extractor.sampling_rate
    noise = np.random.default_rng(0).normal(0, 0.1, round(seconds * rate)).astype(np.float32)
    made = extractor(noise, sampling_rate=rate, return_tensors="np")
    return {key: np.asarray(value)[0] for key, value in made.items()}


def _spec(name: str, short: Array, long: Array) -> TensorSpec:
    sizes = list(zip(short.shape, long.shape, strict=True))
    shape = tuple(low if low == high else -1 for low, high in sizes)
    bounds = tuple((low, high) for low, high in sizes if low != high)
    if "mask" in name:
        return TensorSpec(name, "INT64", shape, bounds, values=(0, 1))
    return TensorSpec(name, "BOOL" if short.dtype.kind == "b" else "FP32", shape, bounds)


def _tokenizers(name: str, options: Mapping[str, Any]) -> tuple[Any, ...]:
    """Return the tokenizer that turns a CTC model's classes into text, if it can be loaded."""
    import transformers

    try:
        return (transformers.AutoTokenizer.from_pretrained(name, **options),)
    except (OSError, ValueError, TypeError, ImportError) as error:
        message = "The tokenizer of hf:%s cannot be loaded, so `predict` shows no transcript: %s"
        log.warning(message, name, first_line(error))
        return ()
