"""Comparing a model's answers with and without nn.TransformerEncoder's fast path.

A conversion turns that path off. In inference PyTorch takes it for batches that are padded on the
right, and it gives zeros at the padded positions, where the ordinary path gives other values.
"""

import inspect
import logging
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
from torch import nn

from triton_parity.convert.capture.audit import EagerModel, Expectation
from triton_parity.core.errors import RefusedError
from triton_parity.core.signature import Array, Arrays
from triton_parity.runtime.sources import load

log = logging.getLogger(__name__)


def require_same_answers(model: EagerModel, expectations: Sequence[Expectation]) -> None:
    """Refuse a model if the fast path changes its outputs anywhere but at padded positions."""
    encoders = [each for each in model.module.modules() if isinstance(each, nn.TransformerEncoder)]
    encoders = [each for each in encoders if getattr(each, "use_nested_tensor", False)]
    if not encoders:
        return
    only_padding_differs = False
    for each in expectations:
        inputs = each.test.arrays
        actual, masks = _run_fused(model, encoders, inputs)
        if not masks or any(mask.all(axis=1).any() for mask in masks):
            continue  # Nothing is padded, or a row is nothing but padding.
        if not model.difference(inputs, each.outputs, actual, loose=True):
            continue
        only_padding_differs = True
        pairs = zip(actual, each.outputs, strict=False)
        filled = [_fill_padding(fused, ordinary, masks) for fused, ordinary in pairs]
        if problem := model.difference(inputs, each.outputs, filled, loose=True):
            raise RefusedError(
                "The model's answer depends on its padded positions, which nn.TransformerEncoder "
                "fills with zeros only in inference, and only if the whole batch is padded on the "
                f"right. On {each.test.description}, with and without those zeros, {problem}.",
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
    model: EagerModel, encoders: Sequence[nn.Module], inputs: Arrays
) -> tuple[list[Array], list[Array]]:
    """Return the fast path's outputs, and each encoder's [batch, length] padding mask."""
    masks: list[Array] = []

    def record_mask(encoder: nn.Module, args: Any, kwargs: Any) -> None:
        given = inspect.signature(encoder.forward).bind(*args, **kwargs).arguments
        mask = given.get("src_key_padding_mask")
        if mask is not None and mask.dim() == 2:
            masks.append(mask.bool().numpy())

    with ExitStack() as stack:
        for encoder in encoders:
            stack.enter_context(encoder.register_forward_pre_hook(record_mask, with_kwargs=True))
        stack.enter_context(load.attention_fast_path(enabled=True))
        with suppress(Exception):  # If the fast path fails, there is nothing to compare.
            return model.run(inputs), masks
    return [], []


def _fill_padding(fused: Array, ordinary: Array, masks: Sequence[Array]) -> Array:
    """Copy the ordinary values into the padded positions, on each axis of a mask's length."""
    if fused.shape != ordinary.shape:
        return fused
    for mask in masks:
        count, length = mask.shape
        for axis, size in enumerate(fused.shape):
            rows_line_up = count <= 1 or (axis > 0 and len(fused) == count)
            if size != length or not rows_line_up:
                continue
            shape = [count] + [1] * (fused.ndim - 1)
            shape[axis] = length
            fused = np.where(mask.reshape(shape), ordinary, fused)
    return fused
