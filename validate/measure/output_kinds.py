"""What kind of thing an output is, which decides the checks that fit it."""

import re
from collections.abc import Mapping

import numpy as np

from triton_parity.core.errors import InputError, suggest
from triton_parity.core.signature import Array, Arrays, Signature

KINDS = ("logits", "probabilities", "embedding", "values")
CLASSES = ("logits", "probabilities")
DISCRETE = "discrete"


def softmax(logits: Array) -> Array:
    with np.errstate(all="ignore"):
        powers = np.exp(logits.astype("f8") - logits.max(-1, keepdims=True))
        return np.asarray(powers / powers.sum(-1, keepdims=True))


def probabilities(values: Array, kind: str) -> Array:
    """Softmax is applied once: here, or in the model."""
    return values if kind == "probabilities" else softmax(values)


def check_kinds(given: Mapping[str, str], signature: Signature) -> None:
    names = [spec.name for spec in signature.outputs]
    for name, kind in given.items():
        if name not in names:
            raise InputError(f"The reference has no output '{name}'.", suggest(name, names))
        if kind not in KINDS:
            raise InputError(f"'{kind}' is no kind of output.", suggest(kind, KINDS))


def kinds_of(
    signature: Signature, outputs: Arrays, classes: int, given: Mapping[str, str]
) -> dict[str, str]:
    """From the first answers, the outputs' names, and the number of class names (0 if none)."""
    kinds: dict[str, str] = {}
    varying = {spec.name for spec in signature.outputs if -1 in spec.shape}
    for name, values in outputs.items():
        # Foreign configs often write -1 for a number of classes that is fixed.
        fixed = name not in varying or not any(-1 in spec.shape for spec in signature.inputs)
        vector = values.ndim == 2 and values.shape[1] > 1 and fixed
        if values.dtype.kind != "f":
            kind = DISCRETE
        elif name in given:
            kind = given[name] if vector else "values"
        elif not vector:
            kind = "values"
        elif values.min() >= 0 and np.allclose(values.sum(1, dtype="f8"), 1, atol=5e-3):
            kind = "probabilities"
        elif re.search("embed|feat|hidden|pool", name, re.IGNORECASE):
            kind = "embedding"
        elif values.shape[1] == classes or "logit" in name.lower():
            kind = "logits"
        else:
            first = not kinds and not classes and not re.search("box|reg|coord|value", name, re.I)
            kind = "logits" if first else "values"
        kinds[name] = kind
    return kinds


def deciding_output(outputs: Arrays, kinds: Mapping[str, str]) -> str | None:
    """The output that is held against the labels."""
    ranked = [name for name, kind in kinds.items() if kind in CLASSES]
    indexes = [n for n, v in outputs.items() if v.dtype.kind in "iu" and v.shape[1:] in ((), (1,))]
    return next(iter(ranked + indexes), None)


def decisions(values: Array) -> Array:
    if values.dtype.kind != "f":
        return values.reshape(-1)
    return np.asarray(np.where(np.isfinite(values).all(1), values.argmax(1), -2))
