"""Settling what a model's inputs are, from what the user typed and what the model accepts."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from triton_parity.convert import probes
from triton_parity.convert.audit import Subject
from triton_parity.core import libtorch, shapes
from triton_parity.core.errors import InputError, last_line, listing
from triton_parity.core.signature import TensorSpec
from triton_parity.runtime import adapter, sources
from triton_parity.runtime.adapter import Call

log = logging.getLogger(__name__)

Shape = str | Sequence[int] | TensorSpec
DEFAULT_SHAPE = "3,32,32"


def parse(given: Shape | Sequence[Shape]) -> list[tuple[TensorSpec, bool]]:
    """Each input, and whether its first dimension might be meant for the batch."""
    several: Any = given
    if isinstance(given, str | TensorSpec) or all(isinstance(item, int) for item in given):
        several = [given]
    parsed = []
    for item in several:
        if isinstance(item, TensorSpec):
            parsed.append((item, False))
            continue
        text = item if isinstance(item, str) else ",".join(map(str, item))
        parsed.append((shapes.parse_input(text), shapes.take_batch(text)[1] is None))
    for spec, _ in parsed:
        if spec.dtype not in libtorch.TYPES - {"BYTES"}:
            raise InputError(f"A traced model cannot take {spec.dtype}.", "Use int64 or fp32.")
    return parsed


def _failure(model: Any, call: Call, limit: int) -> Exception | None:
    """The model's error, if it takes neither the example nor a single sample."""
    failure: Exception | None = None
    for count in {limit, 1}:
        try:
            Subject(model, call).run(probes.example(call.inputs, count))
        except TypeError as error:
            if "BFloat16" in str(error):  # The audit says what to do about such an output.
                return None
            failure = error
        except Exception as error:  # The user's code can raise anything.
            failure = error
        else:
            return None
    return failure


def settle(model: Any, parsed: Sequence[tuple[TensorSpec, bool]], limit: int) -> Call:
    call = adapter.plan_call(model, [spec for spec, _ in parsed])
    failure = _failure(model, call, limit)
    leads = {spec.shape[0] if doubt and len(spec.shape) > 1 else -1 for spec, doubt in parsed}
    rank = len(call.inputs[0].shape)
    if len(leads) == 1 and -1 not in leads and (leads <= {1, limit} or rank > 3):
        shorter = replace(call, inputs=tuple(replace(s, shape=s.shape[1:]) for s in call.inputs))
        doubtful = failure or (leads == {1} and rank in (2, 4))
        if doubtful and not _failure(model, shorter, limit):
            long, short = (",".join(map(str, each.inputs[0].shape)) for each in (call, shorter))
            if not failure:
                raise InputError(
                    f"--input-shape {long} is ambiguous: the model runs whether or not the leading "
                    "1 is the batch.",
                    f"Write N,{short} if it is, and N,{long} if it is not.",
                )
            log.info(
                "The first dimension of %s is taken as the batch: a sample is %s.", long, short
            )
            return shorter
    if failure:
        raise InputError(
            f"The model does not take {listing(call.inputs)}{sources.user_line(failure)}: "
            f"{last_line(failure)}",
            f"Pass the shape of one sample with --input-shape. {shapes.FORM}",
        ) from failure
    return call
