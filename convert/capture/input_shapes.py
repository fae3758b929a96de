"""Settling what a model's inputs are, from what the user typed and what the model accepts."""

import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from triton_parity.convert.capture import test_inputs
from triton_parity.convert.capture.audit import Subject
from triton_parity.core import shape_syntax
from triton_parity.core.datasets import synthetic
from triton_parity.core.errors import InputError, last_line, listing
from triton_parity.core.signature import TensorSpec
from triton_parity.core.triton import libtorch_rules
from triton_parity.runtime.sources import flatten_io, load
from triton_parity.runtime.sources.flatten_io import Call

log = logging.getLogger(__name__)

Shape = str | Sequence[int] | TensorSpec
DEFAULT_SHAPE = "3,32,32"
_MAX_READINGS = 256


@dataclass(frozen=True)
class Declared:
    """An input as the user gave it. `batch_dim` is None if nothing says where the batch lies."""

    spec: TensorSpec
    batch_dim: int | None


def parse(
    given: Shape | Sequence[Shape], batch_dims: Mapping[str, int] | None = None
) -> list[Declared]:
    """Read one input or several. `batch_dims` places the batch of those that are TensorSpecs."""
    several: Any = given
    if isinstance(given, str | TensorSpec) or all(isinstance(item, int) for item in given):
        several = [given]
    parsed = []
    for item in several:
        if isinstance(item, TensorSpec):
            parsed.append(Declared(item, (batch_dims or {}).get(item.name, 0)))
            continue
        text = item if isinstance(item, str) else ",".join(map(str, item))
        rest, batch_dim = shape_syntax.take_batch(text)
        parsed.append(Declared(shape_syntax.parse_input(rest if batch_dim else text), batch_dim))
    for each in parsed:
        if each.spec.dtype not in libtorch_rules.TYPES - {"BYTES"}:
            raise InputError(f"A traced model cannot take {each.spec.dtype}.", "Use int64 or fp32.")
    return parsed


def _output_shapes(model: Any, call: Call, count: int) -> list[tuple[int, ...]] | None:
    """For a batch of `count`, or None if the model fails on it."""
    try:
        outputs = Subject(model, call).run(synthetic.random_inputs(call.inputs, count))
    except Exception:  # The user's code can raise anything.
        return None
    return [output.shape for output in outputs]


def _failure(model: Any, call: Call, limit: int) -> Exception | None:
    """The model's error, if it takes neither the example nor a single sample."""
    failure: Exception | None = None
    for count in {limit, 1}:
        try:
            Subject(model, call).run(test_inputs.example(call.inputs, count))
        except TypeError as error:
            if "BFloat16" in str(error):  # The audit says what to do about such an output.
                return None
            failure = error
        except Exception as error:  # The user's code can raise anything.
            failure = error
        else:
            return None
    return failure


def settle(model: Any, declared: Sequence[Declared], limit: int) -> Call:
    """Find the call that the model accepts, and where it has the batch."""
    call = flatten_io.plan_call(model, [each.spec for each in declared])
    pairs = zip(call.inputs, declared, strict=True)
    call = replace(call, batch_dims={spec.name: d.batch_dim for spec, d in pairs if d.batch_dim})
    other = _other_reading(model, call, declared, limit)
    call = other or _without_leading_batch(model, call, declared, limit)
    call = replace(call, output_batch_dims=_output_batch_dims(model, call, limit))
    moved = [
        *call.batch_dims,
        *(f"output {at}" for at, d in enumerate(call.output_batch_dims) if d),
    ]
    if moved:
        log.info(
            "The model has the batch in a later dimension of %s. Clients have it first, as Triton "
            "needs, and the file moves it.",
            listing(moved),
        )
    return call


def _other_reading(model: Any, call: Call, declared: Sequence[Declared], limit: int) -> Call | None:
    """A call that the model takes where it rejects `call`: with lists for tuples, or with the
    batch second, as in a recurrent state of [layers, batch, hidden]."""
    readings = list(itertools.islice(_readings(model, call, declared), _MAX_READINGS))
    # Two batch sizes, since one could equal the number of layers.
    counts = {1, min(limit, 3)}

    def works(each: Call) -> bool:
        return all(_output_shapes(model, each, count) is not None for count in counts)

    if not readings or works(call):
        return None
    if _output_shapes(model, call, 1) is not None:
        # One sample works as it is, so it must keep its shape.
        readings = [each for each in readings if _one_sample(each) == _one_sample(call)]
    return next(filter(works, readings), None)


def _one_sample(call: Call) -> list[tuple[int, ...]]:
    """The shapes that the model gets for one sample."""
    dims = [call.batch_dims.get(spec.name, 0) for spec in call.inputs]
    return [(*s.shape[:d], 1, *s.shape[d:]) for s, d in zip(call.inputs, dims, strict=True)]


def _readings(model: Any, call: Call, declared: Sequence[Declared]) -> Iterator[Call]:
    """What else the inputs could mean, the smallest changes first."""
    nested = any("." in spec.name for spec in call.inputs)
    if nested:
        yield replace(call, lists=True)
    # Only a recurrent network is likely to take its first input with the batch second.
    first = 0 if flatten_io.is_recurrent(model) else 1
    groups: dict[object, list[TensorSpec]] = {}
    for spec, each in list(zip(call.inputs, declared, strict=True))[first:]:
        has_batch_of_one = len(spec.shape) == 3 and spec.shape[1] == 1
        if each.batch_dim is None and (len(spec.shape) == 2 or has_batch_of_one):
            # With many inputs, those of one shape move together.
            groups.setdefault(spec.shape if len(declared) > 5 else spec.name, []).append(spec)
    for count in range(1, len(groups) + 1):
        for chosen in itertools.combinations(reversed(groups.values()), count):
            moved = [spec for group in chosen for spec in group]
            specs = tuple(
                replace(s, shape=(s.shape[0], s.shape[-1])) if s in moved else s
                for s in call.inputs
            )
            dims = {**call.batch_dims, **{spec.name: 1 for spec in moved}}
            yield replace(call, inputs=specs, batch_dims=dims)
            if nested:
                yield replace(call, inputs=specs, batch_dims=dims, lists=True)


def _output_batch_dims(model: Any, call: Call, limit: int) -> tuple[int, ...]:
    """For each output, the one dimension that grows with the batch. Empty if it is the first."""
    if limit == 1 and not call.batch_dims:
        return ()
    counts = (2, 3) if limit > 2 else (1, 2)
    fewer, more = (_output_shapes(model, call, count) or [] for count in counts)
    dims = []
    for one, other in zip(fewer, more, strict=False):
        changes = {
            dim: pair
            for dim, pair in enumerate(zip(one, other, strict=False))
            if pair[0] != pair[1]
        }
        only_the_batch = len(one) == len(other) and list(changes.values()) == [counts]
        dims.append(next(iter(changes)) if only_the_batch else 0)
    return tuple(dims) if any(dims) else ()


def _without_leading_batch(
    model: Any, call: Call, declared: Sequence[Declared], limit: int
) -> Call:
    """`call`, or that for 3,32,32 where 1,3,32,32 was meant to include the batch."""
    failure = _failure(model, call, limit)
    leads = {
        each.spec.shape[0] if each.batch_dim is None and len(each.spec.shape) > 1 else -1
        for each in declared
    }
    rank = len(call.inputs[0].shape)
    if len(leads) == 1 and -1 not in leads and (leads <= {1, limit} or rank > 3):
        shorter = replace(call, inputs=tuple(replace(s, shape=s.shape[1:]) for s in call.inputs))
        doubtful = failure or (leads == {1} and rank in (2, 4))
        if doubtful and not _failure(model, shorter, limit):
            long, short = (_as_typed(each.inputs[0]) for each in (call, shorter))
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
        hint = f"Pass the shape of one sample with --input-shape. {shape_syntax.FORM}"
        tried = listing(call.inputs)
        if any(spec.bounds for spec in call.inputs):
            example = test_inputs.example(call.inputs, limit).values()
            tried += f", as {test_inputs.describe(array.shape for array in example)}"
            hint = f"If it takes only multiples of a size, give a step, as in 32..128/16. {hint}"
        raise InputError(
            f"The model does not take {tried}{load.user_line(failure)}: {last_line(failure)}",
            hint,
        ) from failure
    return call


def _as_typed(spec: TensorSpec) -> str:
    words = []
    for sizes in spec.sizes:
        word = f"{sizes[0]}..{sizes[-1]}" if len(sizes) > 1 else str(sizes[0])
        words.append(f"{word}/{sizes.step}" if sizes.step > 1 else word)
    return ",".join(words)
