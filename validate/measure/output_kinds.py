"""Recognising an output as logits, an embedding and so on. Its kind decides its checks."""

import re
from collections.abc import Mapping

import numpy as np

from triton_parity.core.signature import Array, Arrays, Signature

LOGITS = "logits"
PROBABILITIES = "probabilities"
EMBEDDING = "embedding"
VALUES = "values"
SIGMOID = "sigmoid"
CLASS_MAP = "class-map"
RANKING = "ranking"
DETECTIONS = "detections"
# Integers, booleans and strings, before `layout` has told class maps and rankings apart.
DISCRETE = "discrete"

KINDS = (LOGITS, PROBABILITIES, SIGMOID, EMBEDDING, VALUES, CLASS_MAP, RANKING, DETECTIONS)
CLASSES = (LOGITS, PROBABILITIES)
COUNTED = (CLASS_MAP, RANKING, DETECTIONS)  # Judged by how often they change.
SIGMOID_THRESHOLD = 0.5
# The decision on a sample whose scores are not finite. It equals no label, not even NO_LABEL.
_NO_DECISION = -2


def softmax(logits: Array) -> Array:
    with np.errstate(all="ignore"):
        powers = np.exp(logits.astype("f8") - logits.max(-1, keepdims=True))
        return np.asarray(powers / powers.sum(-1, keepdims=True))


def probabilities(values: Array, kind: str) -> Array:
    """Return class probabilities, applying softmax unless the model already has."""
    return values if kind == PROBABILITIES else softmax(values)


def kinds_of(
    signature: Signature, outputs: Arrays, class_count: int, given: Mapping[str, str]
) -> dict[str, str]:
    """Guess each output's kind from one batch. `layout` refines this, from more samples."""
    # Configs often write -1 for a fixed number of classes. With fixed inputs, assume that they did.
    inputs_vary = any(-1 in spec.shape for spec in signature.inputs)
    varying = {spec.name for spec in signature.outputs if inputs_vary and -1 in spec.shape}
    kinds: dict[str, str] = {}
    for name, values in outputs.items():
        is_vector = values.ndim == 2 and values.shape[1] > 1 and name not in varying
        if values.dtype.kind != "f":
            kinds[name] = DISCRETE
        elif not is_vector:
            kinds[name] = VALUES
        elif given.get(name) in (*CLASSES, EMBEDDING, VALUES):
            kinds[name] = given[name]
        else:
            kinds[name] = _guess_vector_kind(name, values, class_count, is_first=not kinds)
    return kinds


def _guess_vector_kind(name: str, values: Array, class_count: int, *, is_first: bool) -> str:
    if values.min() >= 0 and np.allclose(values.sum(1, dtype="f8"), 1, atol=5e-3):
        return PROBABILITIES
    if re.search("embed|feat|hidden|pool", name, re.IGNORECASE):
        return EMBEDDING
    if values.shape[1] == class_count or "logit" in name.lower():
        return LOGITS
    is_named_as_regression = re.search("box|reg|coord|value", name, re.IGNORECASE)
    return LOGITS if is_first and not class_count and not is_named_as_regression else VALUES


def decisions(values: Array) -> Array:
    """Return the class that each sample's scores, its one sigmoid, or its index stand for."""
    if values.dtype.kind != "f":
        return values.reshape(-1)
    scores = values.reshape(len(values), -1)
    decided = scores.argmax(1) if scores.shape[1] > 1 else scores[:, 0] > SIGMOID_THRESHOLD
    # Minus infinity is a mask, and leaves the other classes to decide between.
    return np.asarray(np.where(np.isfinite(scores.max(1)), decided, _NO_DECISION))
