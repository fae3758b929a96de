"""Finding out how a model takes its declared inputs and where its batch is, by running it."""

import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from triton_parity.convert.capture import audit_inputs
from triton_parity.convert.capture.audit import EagerModel
from triton_parity.convert.capture.input_shapes import DeclaredInput
from triton_parity.core import shape_syntax
from triton_parity.core.datasets import synthetic
from triton_parity.core.errors import InputError, last_line, listing
from triton_parity.core.signature import TensorSpec
from triton_parity.runtime.jit import script_io
from triton_parity.runtime.sources import flatten_io, load
from triton_parity.runtime.sources.flatten_io import Call

log = logging.getLogger(__name__)

_MAX_ALTERNATIVES = 256
_MANY_INPUTS = 5


def infer_call(
    model: Any,
    declared: Sequence[DeclaredInput],
    limit: int,
    choose_outputs: Callable[[list[str]], tuple[str, ...]] | None = None,
) -> Call:
    """Return the call that the model accepts, with the batch dimension of each tensor.

    `choose_outputs` gets the names of the model's outputs, and returns those to serve.
    """
    call = flatten_io.plan_call(model, [each.spec for each in declared])
    pairs = zip(call.inputs, declared, strict=True)
    # The inputs whose shape says where the batch is. Only the others are open to guessing.
    marked = {spec.name: each.batch_dim for spec, each in pairs if each.batch_dim is not None}
    call = replace(call, batch_dims={name: dim for name, dim in marked.items() if dim})
    alternative = _working_alternative(model, call, set(marked), limit)
    call = alternative or _without_leading_batch(model, call, set(marked), limit)
    if choose_outputs:
        call = replace(call, picked=choose_outputs(_output_names(model, call, limit)))
    call = replace(call, output_batch_dims=_output_batch_dims(model, call, limit))
    moved_outputs = [f"output {index}" for index, dim in enumerate(call.output_batch_dims) if dim]
    if call.batch_dims or moved_outputs:
        log.info(
            "The model has the batch in a later dimension of %s. Clients have it first, as Triton "
            "needs, and the file moves it.",
            listing([*call.batch_dims, *moved_outputs]),
        )
    return call


def _output_names(model: Any, call: Call, limit: int) -> list[str]:
    for count in (limit, 1):  # The model runs on one of these. The audit says if not on both.
        tensors = [*map(script_io.to_torch, audit_inputs.example(call.inputs, count).values())]
        with suppress(Exception), torch.no_grad(), script_io.quiet():
            return list(call.named_outputs(call.invoke(model, tensors)))
    return []


def _output_shapes(model: Any, call: Call, count: int) -> list[tuple[int, ...]] | None:
    """Return the output shapes for a batch of `count`, or None if the model fails on it."""
    try:
        outputs = EagerModel(model, call).run(synthetic.random_inputs(call.inputs, count))
    except Exception:  # The user's code can raise anything.
        return None
    return [output.shape for output in outputs]


def _failure(model: Any, call: Call, limit: int) -> Exception | None:
    """Return the model's error if it fails both on the example and on a single sample."""
    failure = None
    for count in {limit, 1}:
        try:
            EagerModel(model, call).run(audit_inputs.example(call.inputs, count))
            return None
        except Exception as error:  # The user's code can raise anything.
            if _is_bfloat16_output(error):  # The model ran. The audit reports the output's type.
                return None
            failure = error
    return failure


def _is_bfloat16_output(error: Exception) -> bool:
    return isinstance(error, TypeError) and "BFloat16" in str(error)


def _working_alternative(model: Any, call: Call, marked: set[str], limit: int) -> Call | None:
    """Return the first alternative that works, or None if `call` works or no alternative does."""
    alternatives = list(itertools.islice(_alternatives(model, call, marked), _MAX_ALTERNATIVES))
    # Try two batch sizes, since one could equal the number of layers.
    counts = {1, min(limit, 3)}

    def works(each: Call) -> bool:
        return all(_output_shapes(model, each, count) is not None for count in counts)

    if not alternatives or works(call):
        return None
    if _output_shapes(model, call, 1) is not None:
        # A single sample already works, so an alternative must not change its shape.
        alternatives = [each for each in alternatives if _one_sample(each) == _one_sample(call)]
    return next(filter(works, alternatives), None)


def _one_sample(call: Call) -> list[tuple[int, ...]]:
    """Return the shapes that the model gets for a batch of one."""
    dims = [call.batch_dims.get(spec.name, 0) for spec in call.inputs]
    return [(*s.shape[:d], 1, *s.shape[d:]) for s, d in zip(call.inputs, dims, strict=True)]


def _alternatives(model: Any, call: Call, marked: set[str]) -> Iterator[Call]:
    """Yield the call with lists for tuples, or with the batch second, smallest changes first."""
    if call.has_nested_arguments:
        yield replace(call, lists=True)
    groups = _batch_second_candidates(model, call, marked)
    for count in range(1, len(groups) + 1):
        for chosen in itertools.combinations(reversed(groups), count):
            moved = [spec for group in chosen for spec in group]
            specs = tuple(
                replace(spec, shape=(spec.shape[0], spec.shape[-1])) if spec in moved else spec
                for spec in call.inputs
            )
            dims = {**call.batch_dims, **{spec.name: 1 for spec in moved}}
            yield replace(call, inputs=specs, batch_dims=dims)
            if call.has_nested_arguments:
                yield replace(call, inputs=specs, batch_dims=dims, lists=True)


def _batch_second_candidates(model: Any, call: Call, marked: set[str]) -> list[list[TensorSpec]]:
    """Group the inputs that could be [layers, batch, hidden], as a recurrent state is."""
    # Only a recurrent network is likely to take its first input with the batch second.
    first = 0 if flatten_io.is_recurrent(model) else 1
    groups: dict[object, list[TensorSpec]] = {}
    for spec in call.inputs[first:]:
        has_batch_of_one = len(spec.shape) == 3 and spec.shape[1] == 1
        if spec.name not in marked and (len(spec.shape) == 2 or has_batch_of_one):
            # With many inputs, those of one shape move together, to limit the combinations.
            key = spec.shape if len(call.inputs) > _MANY_INPUTS else spec.name
            groups.setdefault(key, []).append(spec)
    return list(groups.values())


def _output_batch_dims(model: Any, call: Call, limit: int) -> tuple[int, ...]:
    """Return the dimension of each output that grows with the batch, or () if all are first."""
    if limit == 1 and not call.batch_dims:
        return ()
    counts = (2, 3) if limit > 2 else (1, 2)
    fewer, more = (_output_shapes(model, call, count) or [] for count in counts)
    dims = []
    for smaller, larger in zip(fewer, more, strict=False):
        sizes = list(zip(smaller, larger, strict=False))
        changed = [(before, after) for before, after in sizes if before != after]
        only_batch_changed = len(smaller) == len(larger) and changed == [counts]
        dims.append(sizes.index(counts) if only_batch_changed else 0)
    return tuple(dims) if any(dims) else ()


def _without_leading_batch(model: Any, call: Call, marked: set[str], limit: int) -> Call:
    """Drop a leading batch size, as in 1,3,32,32. Raise InputError if no form of the call works."""
    failure = _failure(model, call, limit)
    rank = len(call.inputs[0].shape)
    leading = {spec.shape[0] if len(spec.shape) > 1 else -1 for spec in call.inputs}
    share_fixed_size = not marked and len(leading) == 1 and -1 not in leading
    could_be_batch = share_fixed_size and (leading <= {1, limit} or rank > 3)
    looks_like_batch = leading == {1} and rank in (2, 4)
    if could_be_batch and (failure or looks_like_batch):
        shorter = replace(call, inputs=tuple(replace(s, shape=s.shape[1:]) for s in call.inputs))
        if not _failure(model, shorter, limit):
            long, short = _as_typed(call.inputs[0]), _as_typed(shorter.inputs[0])
            if not failure:
                raise InputError(
                    f"--input-shape {long} is ambiguous: the model runs whether or not the leading "
                    "1 is the batch.",
                    f"Write N,{short} if it is, and N,{long} if it is not.",
                )
            log.info("The first dimension of %s is read as the batch: a sample is %s.", long, short)
            return shorter
    if failure:
        raise _rejected_inputs_error(call, limit, failure) from failure
    return call


def _rejected_inputs_error(call: Call, limit: int, failure: Exception) -> InputError:
    hint = f"Pass the shape of one sample with --input-shape. {shape_syntax.SYNTAX_HINT}"
    tried = listing(call.inputs)
    if any(spec.bounds for spec in call.inputs):
        example = audit_inputs.example(call.inputs, limit).values()
        tried += f", as {audit_inputs.describe(array.shape for array in example)}"
        hint = f"If it takes only multiples of a size, give a step, as in 32..128/16. {hint}"
    where = load.user_line(failure)
    return InputError(f"The model does not take {tried}{where}: {last_line(failure)}", hint)


def _as_typed(spec: TensorSpec) -> str:
    """Format a shape as --input-shape takes it."""
    words = []
    for sizes in spec.sizes:
        word = f"{sizes[0]}..{sizes[-1]}" if len(sizes) > 1 else str(sizes[0])
        words.append(f"{word}/{sizes.step}" if sizes.step > 1 else word)
    return ",".join(words)
