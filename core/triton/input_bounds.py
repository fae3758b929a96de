"""The bounds of a model's inputs as text, for a config's `parameters`. Its `dims` only say -1."""

import json
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from triton_parity.core import stored_json
from triton_parity.core.shape_syntax import MAX_SAMPLE_ELEMENTS
from triton_parity.core.signature import NUMPY_TYPES, TensorSpec

KEY = "triton_parity_input_bounds"
_FIELDS = ("bounds", "steps", "values")


def to_text(inputs: Sequence[TensorSpec]) -> str:
    """Return JSON with each input's bounds, steps and values, or "" if no size has bounds."""
    if not any(spec.bounds for spec in inputs):
        return ""
    entries = {}
    for spec in inputs:
        if known := {name: getattr(spec, name) for name in _FIELDS if getattr(spec, name)}:
            entries[spec.name] = {"shape": spec.shape, **known}
    return json.dumps(entries, separators=(",", ":"))


def applied(text: str, inputs: Sequence[TensorSpec]) -> tuple[TensorSpec, ...]:
    """Return `inputs` with the bounds in `text`. What is malformed or does not fit is ignored."""
    try:
        entries = json.loads(text)
    except (ValueError, RecursionError):
        return tuple(inputs)
    if not isinstance(entries, dict):
        return tuple(inputs)
    return tuple(_bounded(spec, entries.get(spec.name)) for spec in inputs)


def _bounded(spec: TensorSpec, entry: object) -> TensorSpec:
    if not isinstance(entry, dict):
        return spec
    try:
        stored = stored_json.convert({**entry, "name": spec.name, "dtype": spec.dtype}, TensorSpec)
        stored_json.check_tensor(stored)
    except stored_json.DamageError:
        return spec
    is_too_large = math.prod(high for _, high in stored.ranges) > MAX_SAMPLE_ELEMENTS
    if stored.shape != spec.shape or is_too_large or not _values_fit_type(stored):
        return spec
    return replace(spec, bounds=stored.bounds, steps=stored.steps, values=stored.values)


def _values_fit_type(spec: TensorSpec) -> bool:
    dtype = NUMPY_TYPES.get(spec.dtype)
    if spec.values is None or dtype is None or dtype.kind not in "iu":
        return True
    limits = np.iinfo(dtype)
    return limits.min <= spec.values[0] and spec.values[1] <= limits.max
