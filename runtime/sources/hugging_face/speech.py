"""The inputs, feature extractor and task of a model that takes sound."""

import inspect
import logging
from typing import Any

import numpy as np

from triton_parity.core import tasks
from triton_parity.core.errors import first_line
from triton_parity.core.signature import Array, TensorSpec
from triton_parity.runtime.sources.hubs import LoadedModel

log = logging.getLogger(__name__)

# The `main_input_name` of such a model: a waveform or a spectrogram.
INPUT_NAMES = ("input_values", "input_features")
# The clips that a model of variable length takes, unless --input-shape says otherwise.
SHORTEST_SECONDS, LONGEST_SECONDS = 0.1, 20.0
# An x-vector head takes a deviation over frames that each span a third of a second.
_SHORTEST_FOR_X_VECTORS = 0.5


def describe(name: str, model: Any) -> LoadedModel:
    import transformers

    kind = type(model).__name__
    task = _task(kind)
    try:
        extractor = transformers.AutoFeatureExtractor.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, ImportError) as error:
        message = "The feature extractor of hf:%s cannot be loaded, so none is stored: %s"
        log.warning(message, name, first_line(error))
        return LoadedModel(model, task=task)
    shortest = _SHORTEST_FOR_X_VECTORS if kind.endswith("ForXVector") else SHORTEST_SECONDS
    short, long = (_features(extractor, seconds) for seconds in (shortest, LONGEST_SECONDS))
    taken = inspect.signature(model.forward).parameters
    inputs = tuple(_spec(key, short[key], long[key]) for key in taken if key in short)
    tokenizers = _tokenizers(name) if kind.endswith("ForCTC") else ()
    return LoadedModel(model, inputs, task=task, processors=(extractor, *tokenizers))


def _task(kind: str) -> str | None:
    if kind.endswith("ForCTC"):
        return tasks.SPEECH_RECOGNITION
    if kind.endswith(("ForSequenceClassification", "ForAudioClassification")):
        return tasks.AUDIO_CLASSIFICATION
    return None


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


def _tokenizers(name: str) -> tuple[Any, ...]:
    """Return the tokenizer that turns a CTC model's classes into text, if it can be loaded."""
    import transformers

    try:
        return (transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False),)
    except (OSError, ValueError, TypeError, ImportError) as error:
        message = "The tokenizer of hf:%s cannot be loaded, so `predict` shows no transcript: %s"
        log.warning(message, name, first_line(error))
        return ()
