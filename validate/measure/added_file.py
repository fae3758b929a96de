"""Calling a file that `convert add` took in the reference's number types and batch layout.

Another exporter may have chosen FP16 or INT32 inputs, or one fixed batch size. For any other
candidate such a difference is a broken contract.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from triton_parity.core.datasets import synthetic
from triton_parity.core.signature import NUMPY_TYPES, Array, Arrays, Signature, TensorSpec
from triton_parity.runtime.runner import Runner, count_samples

Pairs = Sequence[tuple[TensorSpec, TensorSpec]]  # The reference's tensor, and the file's.


def fitted(candidate: Runner, inputs: Pairs, outputs: Pairs) -> Runner:
    """Return a Runner that converts for an added file, or else the candidate itself."""
    manifest = candidate.identity.manifest
    if manifest is None or manifest.kind != "added":
        return candidate
    signature = as_called(candidate.signature, inputs, outputs)
    return candidate if signature == candidate.signature else _Converting(candidate, signature)


def as_called(own: Signature, inputs: Pairs, outputs: Pairs) -> Signature:
    """Return the file's signature as it is seen from outside the conversions."""
    specs = {spec: _as_called(expected, spec) for expected, spec in (*inputs, *outputs)}
    sizes = {spec.shape[0] for expected, spec in inputs if _holds_batch(expected, spec)}
    return Signature(
        tuple(specs.get(spec, spec) for spec in own.inputs),
        tuple(specs.get(spec, spec) for spec in own.outputs),
        max(0, *sizes) if sizes else own.max_batch_size,
    )


def _holds_batch(expected: TensorSpec, own: TensorSpec) -> bool:
    """Return whether an unbatched config has the batch as one more of a tensor's dimensions."""
    return expected.batch_axis and not own.batch_axis and len(own.shape) == len(expected.shape) + 1


def _as_called(expected: TensorSpec, own: TensorSpec) -> TensorSpec:
    if _holds_batch(expected, own):
        own = replace(own, shape=own.shape[1:], batch_axis=True)
    has_numpy_types = {expected.dtype, own.dtype} <= NUMPY_TYPES.keys() - {"BYTES"}
    # A mask's zeros and ones are the same in every type.
    if has_numpy_types and (expected.is_float == own.is_float or synthetic.is_mask(expected)):
        own = replace(own, dtype=expected.dtype)
    return own


class _Converting:
    def __init__(self, model: Runner, signature: Signature) -> None:
        self._model = model
        self.signature = signature
        self.identity = model.identity
        if ask := model.identity.served_labels:
            self.identity = replace(self.identity, served_labels=lambda x: ask(self._request(x)))

    def run(self, inputs: Arrays) -> dict[str, Array]:
        answer = dict(self._model.run(self._request(inputs)))
        for called, own in zip(self.signature.outputs, self._model.signature.outputs, strict=True):
            # An answer that is not as declared is passed on, for the contract's check to find.
            if own.name not in answer or answer[own.name].dtype != NUMPY_TYPES.get(own.dtype):
                continue
            array = answer[own.name].astype(called.numpy_type, copy=False)
            if called.shape != own.shape and array.shape[:2] == (1, self.signature.batch_limit):
                array = array[0, : count_samples(inputs)]
            answer[own.name] = array
        return answer

    def _request(self, inputs: Arrays) -> dict[str, Array]:
        request = {}
        for called, own in zip(self.signature.inputs, self._model.signature.inputs, strict=True):
            with np.errstate(over="ignore"):  # A value that FP16 cannot hold shows in the answer.
                array = inputs[own.name].astype(own.numpy_type, copy=False)
            if called.shape != own.shape:  # Fill the fixed batch with repeats of the samples.
                array = array[np.arange(self.signature.batch_limit) % len(array)][None]
            request[own.name] = array
        return request
