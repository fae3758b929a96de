"""A user's module or function as a Runner, with the signature of the model on the other side."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from triton_parity.core.errors import ModelError
from triton_parity.core.signature import (
    NUMPY_TYPES,
    Array,
    Arrays,
    Signature,
    TensorSpec,
    fits,
    triton_type,
)
from triton_parity.runtime.python_model import Caller
from triton_parity.runtime.runner import Identity, Provenance, count_samples
from triton_parity.validate.measure import match_tensors


class PythonRunner:
    """Its outputs take the other side's names. Where they differ from those, it declares so."""

    def __init__(self, caller: Caller, other: Signature, example: Arrays, name: str) -> None:
        self.caller = caller
        self.signature = other
        model = caller.model
        self.identity = Identity(
            name,
            device="cpu" if model.device == "cpu" else "gpu",
            stated_provenance=Provenance("eager model", precision=model.precision),
        )
        # For each output of the signature, its position among the model's own.
        self.positions: list[int] = []
        # The model may refuse the example and take the data. If not, the data's pass reports it.
        with suppress(ModelError):
            self._learn_outputs(caller.run(example), count_samples(example))

    def _learn_outputs(self, returned: Arrays, count: int) -> None:
        partners = _partners(self.signature.outputs, list(returned))
        outputs = {}
        for spec in self.signature.outputs:
            if own := partners.get(spec.name):
                array = _conform(returned[own], spec)
                outputs[own] = spec
                # An answer without a row for each sample is left for the contract check to report.
                if array.shape[:1] == (count,) and not fits(array.shape[1:], spec.shape):
                    outputs[own] = replace(spec, shape=array.shape[1:], bounds=(), steps=())
                if not (spec.is_float and array.dtype.kind == "f"):
                    outputs[own] = replace(outputs[own], dtype=triton_type(array.dtype))
        for own, array in returned.items():
            if own not in outputs:
                name = f"{own}_extra" if own in partners else own
                has_rows = array.shape[:1] == (count,)
                shape = array.shape[1:] if has_rows else array.shape
                outputs[own] = TensorSpec(
                    name, triton_type(array.dtype), shape, batch_axis=has_rows
                )
        self.signature = replace(self.signature, outputs=tuple(outputs.values()))
        self.positions = [list(returned).index(own) for own in outputs]

    def run(self, inputs: Arrays) -> dict[str, Array]:
        returned = self.caller.run(inputs)
        partners = _partners(self.signature.outputs, list(returned))
        return {
            spec.name: _conform(returned[partners[spec.name]], spec)
            for spec in self.signature.outputs
            if spec.name in partners
        }


def _partners(declared: Sequence[TensorSpec], returned: Sequence[str]) -> dict[str, str]:
    """Return the name of the model's own output, by the declared output that it stands for."""
    own = [TensorSpec(name, "", ()) for name in returned]
    return {spec.name: partner.name for spec, partner in match_tensors.pair(declared, own)}


def _conform(array: Array, spec: TensorSpec) -> Array:
    """Remove the differences that only serving causes: a float's width, and axes of size 1."""
    if spec.is_float and array.dtype.kind == "f":
        with np.errstate(over="ignore"):  # BF16 arrives from a server as FP32.
            array = array.astype(NUMPY_TYPES.get(spec.dtype, np.float32), copy=False)
    has_sample_axis = array.shape[:1] == (1,) and fits(array.shape[1:], spec.shape)
    if not array.ndim or not (spec.batch_axis or has_sample_axis):
        array = array[None]
    if spec.shape in ((), (1,)) and array.shape[1:] in ((), (1,)):
        return array.reshape(len(array), *spec.shape)
    return array
