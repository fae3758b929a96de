"""Working out an added file's signature: which of its tensors is which of its parent's."""

import difflib
import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from triton_parity.core.datasets import synthetic
from triton_parity.core.errors import InputError, listing, suggest
from triton_parity.core.signature import Signature, TensorSpec
from triton_parity.core.triton.onnx_rules import GraphTensor, Interface
from triton_parity.validate.measure import match_tensors

Pair = tuple[TensorSpec, GraphTensor]  # The parent's tensor, and the file's.

_SIMILAR_NAMES = 0.6
_WORDS_WITHOUT_MEANING = re.compile(r"input|output|[\W_\d]", re.IGNORECASE)


def of_graph(
    parent: Signature, graph: Interface, given: Mapping[str, str], batch_limit: int | None = None
) -> Signature:
    """Return the graph's tensors in the order of the parent's. Further outputs are left out.

    `given` has the parent's name for a tensor, by the file's. A `batch_limit` of None means the
    parent's if the file can batch, and else 0.
    """
    _require_known(given, "The file", [each.name for each in (*graph.inputs, *graph.outputs)])
    _require_parents(given, parent)
    if len(graph.inputs) != len(parent.inputs):
        raise InputError(
            f"The file takes {listing(graph.inputs) or 'no input'}, "
            f"and its parent takes {listing(parent.inputs)}.",
            "Export it with the same inputs, or name its real parent with --from.",
        )
    inputs = _pair(parent.inputs, graph.inputs, given)
    outputs = _pair(parent.outputs, graph.outputs, given)
    if stray := given.keys() - {
        own.name for s, own in (*inputs, *outputs) if s.name in given.values()
    }:
        name = min(stray)
        raise InputError(f"--tensor {name}={given[name]} pairs an input with an output.")
    for spec, own in outputs:
        if not own.shape and spec.shape and any(size != 1 for size in spec.shape):
            raise InputError(
                f"The file's output '{own.name}' is a scalar or has no declared shape, so Triton "
                f"cannot serve it as {spec}.",
                "Declare the output's shape in the graph.",
            )
    fixed = [own for s, own in (*inputs, *outputs) if not _has_batch(s, own) or own.shape[0] != -1]
    if batch_limit is None:
        batch_limit = 0 if fixed else parent.batch_limit
    elif batch_limit and fixed:
        raise InputError(
            f"The file's {fixed[0]} has no variable batch, so it cannot be served in batches.",
            "Drop --max-batch-size, or export the file with a variable first dimension.",
        )
    is_batched = batch_limit > 0
    signature = Signature(
        tuple(_input(spec, own, is_batched=is_batched) for spec, own in inputs),
        tuple(_output(spec, own, is_batched=is_batched) for spec, own in outputs),
        batch_limit,
    )
    _require_same_pairs(parent, signature)
    return signature


def of_plan(
    parent: Signature, given: Mapping[str, str], batch_limit: int | None = None
) -> Signature:
    """Return the parent's signature under the plan's names. Only a GPU can read a plan's own."""
    _require_parents(given, parent)
    names = {theirs: own for own, theirs in given.items()}
    inputs, outputs = (
        tuple(replace(spec, name=names.get(spec.name, spec.name)) for spec in side)
        for side in (parent.inputs, parent.outputs)
    )
    limit = parent.max_batch_size if batch_limit is None else batch_limit
    signature = Signature(inputs, outputs, limit)
    _require_same_pairs(parent, signature)
    return signature


def _require_known(names: Sequence[str] | Mapping[str, str], owner: str, known: list[str]) -> None:
    for name in names:
        if name not in known:
            hint = f"--tensor takes FILE_NAME=PARENT_NAME. {suggest(name, known)}"
            raise InputError(f"{owner} has no tensor '{name}'.", hint)


def _require_parents(given: Mapping[str, str], parent: Signature) -> None:
    names = list(given.values())
    _require_known(names, "The parent", [spec.name for spec in (*parent.inputs, *parent.outputs)])
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"--tensor gives the parent's '{twice[0]}' two partners.")


def _require_same_pairs(parent: Signature, own: Signature) -> None:
    """`compare` pairs by name, then by a name's number, then by order. It has to agree."""
    for theirs, ours in ((parent.inputs, own.inputs), (parent.outputs, own.outputs)):
        meant = dict(zip(theirs, ours, strict=False))
        for spec, partner in match_tensors.pair(theirs[: len(ours)], ours):
            if partner != meant[spec]:
                raise InputError(
                    f"The file's '{meant[spec].name}' would stand for '{spec.name}', but by their "
                    f"names a comparison takes '{partner.name}' for it.",
                    "Export the file with other names for these tensors.",
                )


def _pair(
    parent: Sequence[TensorSpec], tensors: Sequence[GraphTensor], given: Mapping[str, str]
) -> list[Pair]:
    """Pair the most alike first. Among equals, the order decides."""

    def likeness(pair: Pair) -> tuple[float, ...]:
        spec, own = pair
        shape = own.shape[1:] if _has_batch(spec, own) else own.shape
        return (
            given.get(own.name) == spec.name,
            own.name not in given and spec.name not in given.values(),
            own.name == spec.name,
            spec.is_float == _is_float(own) or synthetic.is_mask(spec),
            match_tensors.shapes_agree(spec.shape, shape),
            _name_likeness(spec.name, own.name),
            spec.shape == shape,
            _number(spec.name) is not None and _number(spec.name) == _number(own.name),
        )

    partners: dict[TensorSpec, GraphTensor] = {}
    every_pair = [(spec, own) for spec in parent for own in tensors]
    for spec, own in sorted(every_pair, key=likeness, reverse=True):  # The sort is stable.
        if spec not in partners and own not in partners.values():
            partners[spec] = own
    return [(spec, partners[spec]) for spec in parent if spec in partners]


def _name_likeness(first: str, second: str) -> float:
    """Return 1 for `mask` and `attention_mask`, and 0 for names that have little in common."""
    first, second = (_WORDS_WITHOUT_MEANING.sub("", name).lower() for name in (first, second))
    if min(len(first), len(second)) < len("ids"):
        return 0
    if first in second or second in first:
        return 1
    ratio = difflib.SequenceMatcher(None, first, second).ratio()
    return ratio if ratio >= _SIMILAR_NAMES else 0


def _number(name: str) -> int | None:
    """Return the position that a name such as `output__1` states."""
    match = re.search(r"__(\d+)$", name)
    return int(match[1]) if match else None


def _is_float(tensor: GraphTensor) -> bool:
    return tensor.dtype.startswith(("FP", "BF"))


def _has_batch(spec: TensorSpec, own: GraphTensor) -> bool:
    return spec.batch_axis and len(own.shape) == len(spec.shape) + 1


def _input(spec: TensorSpec, own: GraphTensor, *, is_batched: bool) -> TensorSpec:
    """Where the file's size varies, the parent's applies, with its bounds."""
    has_batch = _has_batch(spec, own)
    sample = own.shape[1:] if has_batch else own.shape
    if len(sample) != len(spec.shape):
        return TensorSpec(own.name, own.dtype, own.shape, batch_axis=False)
    shape = tuple(
        theirs if ours == -1 else ours for theirs, ours in zip(spec.shape, sample, strict=True)
    )
    still_varies = [
        size == -1 for size, theirs in zip(shape, spec.shape, strict=True) if theirs == -1
    ]
    bounds = tuple(itertools.compress(spec.bounds, still_varies))
    steps = tuple(itertools.compress(spec.steps, still_varies))
    values = spec.values if spec.is_float == _is_float(own) else None
    batch_axis = has_batch and (is_batched or own.shape[0] in (1, -1))
    if has_batch and not batch_axis:
        shape = (own.shape[0], *shape)
    return TensorSpec(own.name, own.dtype, shape, bounds, values, batch_axis, steps)


def _output(spec: TensorSpec, own: GraphTensor, *, is_batched: bool) -> TensorSpec:
    """Triton wants an output's shape exactly as the graph has it."""
    if _has_batch(spec, own) and (is_batched or own.shape[0] == 1):
        return TensorSpec(own.name, own.dtype, own.shape[1:])
    return TensorSpec(own.name, own.dtype, own.shape, batch_axis=False)
