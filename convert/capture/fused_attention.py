"""Holding a model against its own answers on nn.TransformerEncoder's fast path.

A conversion turns that path off. In inference PyTorch takes it for batches that are padded on the
right, and it gives zeros at the padded positions, where the ordinary path gives other values.
"""

import inspect
import logging
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
import torch
from torch import nn

from triton_parity.convert.capture.audit import Expectation, Subject
from triton_parity.core.errors import RefusedError
from triton_parity.core.signature import Array, Arrays

log = logging.getLogger(__name__)


def require_same_answers(subject: Subject, expectations: Sequence[Expectation]) -> None:
    """Refuse a model whose padded positions reach the rest of its answer."""
    encoders = [
        module
        for module in subject.model.modules()
        if isinstance(module, nn.TransformerEncoder)
        if getattr(module, "use_nested_tensor", False)
    ]
    only_padding_differs = False
    for each in expectations if encoders else ():
        inputs = each.probe.inputs
        found, masks = _run_fused(subject, encoders, inputs)
        if not masks or any(mask.all(axis=1).any() for mask in masks):
            continue  # Nothing is padded, or a row is nothing but padding.
        if not subject.difference(inputs, each.outputs, found, slack=10):
            continue
        only_padding_differs = True
        pairs = zip(found, each.outputs, strict=False)
        excused = [_excusing_padding(fused, ordinary, masks) for fused, ordinary in pairs]
        if problem := subject.difference(inputs, each.outputs, excused, slack=10):
            raise RefusedError(
                "The model's answer depends on its padded positions, which nn.TransformerEncoder "
                "fills with zeros only in inference, and only if the whole batch is padded on the "
                f"right. On {each.probe.description}, with and without those zeros, {problem}.",
                "Leave those positions out: mask the pooling, and give a decoder its "
                "memory_key_padding_mask. Or set the encoder's use_nested_tensor to False, to "
                "serve the answers that the model gave in training.",
            )
    if only_padding_differs:
        log.warning(
            "At padded positions the file gives ordinary values, where nn.TransformerEncoder's "
            "fast path gives zeros. Clients should ignore those positions."
        )


def _run_fused(
    subject: Subject, encoders: Sequence[nn.Module], inputs: Arrays
) -> tuple[list[Array], list[Array]]:
    """The outputs, and each encoder's mask of [batch, length], which is true at the padding."""
    masks: list[Array] = []

    def note_mask(encoder: nn.Module, args: Any, kwargs: Any) -> None:
        given = inspect.signature(encoder.forward).bind(*args, **kwargs).arguments
        mask = given.get("src_key_padding_mask")
        if mask is not None and mask.dim() == 2:
            masks.append(mask.bool().numpy())

    with ExitStack() as stack:
        for encoder in encoders:
            stack.enter_context(encoder.register_forward_pre_hook(note_mask, with_kwargs=True))
        mha = torch.backends.mha
        stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(True)
        with suppress(Exception):  # Where the fast path fails, the model has no other answer.
            return subject.run(inputs), masks
    return [], []


def _excusing_padding(fused: Array, ordinary: Array, masks: Sequence[Array]) -> Array:
    """`fused`, with the ordinary values at padded positions, on any axis as long as a mask."""
    if fused.shape != ordinary.shape:
        return fused
    for mask in masks:
        count, length = mask.shape
        for axis, size in enumerate(fused.shape):
            if size != length or (count > 1 and (axis == 0 or len(fused) != count)):
                continue
            shape = [count] + [1] * (fused.ndim - 1)
            shape[axis] = length
            fused = np.where(mask.reshape(shape), ordinary, fused)
    return fused
