"""Matching a candidate's inputs and outputs to the reference's, whatever they are called."""

from collections.abc import Sequence
from dataclasses import dataclass

from triton_parity.core.signature import Array, Arrays, Signature, TensorSpec
from triton_parity.core.triton import libtorch_rules
from triton_parity.runtime.runner import Identity, Runner, require_arrays
from triton_parity.validate.measure import added_file

Pair = tuple[TensorSpec, TensorSpec]  # The reference's tensor, and the candidate's.


@dataclass(frozen=True)
class MatchedRunner:
    """A candidate that takes and returns arrays under the reference's names."""

    runner: Runner
    signature: Signature
    identity: Identity
    input_names: dict[str, str]  # The candidate's name for each input, by the reference's.
    outputs: dict[str, TensorSpec]  # The candidate's declarations, by the reference's names.
    mismatches: tuple[str, ...]  # How its signature differs from the reference's.
    runnable: bool  # False if its inputs differ, so that it cannot be sent the reference's data.

    def run(self, inputs: Arrays) -> dict[str, Array]:
        answer = self.runner.run({own: inputs[name] for name, own in self.input_names.items()})
        require_arrays(self.runner, answer)
        return {name: answer[own.name] for name, own in self.outputs.items() if own.name in answer}


def match(reference: Signature, candidate: Runner) -> MatchedRunner:
    """Match the tensors by name, and those that are left by position."""
    candidate = added_file.fitted(candidate, *_pairs(reference, candidate.signature))
    signature = candidate.signature
    inputs, outputs = _pairs(reference, signature)
    return MatchedRunner(
        candidate,
        signature,
        candidate.identity,
        input_names={expected.name: actual.name for expected, actual in inputs},
        outputs={expected.name: actual for expected, actual in outputs},
        mismatches=differences(reference, signature),
        runnable=len(signature.inputs) == len(reference.inputs) and not _mismatches("", inputs),
    )


def differences(reference: Signature, own: Signature) -> tuple[str, ...]:
    """Return how a signature breaks the reference's contract. Further outputs do not."""
    inputs, outputs = _pairs(reference, own)
    found = _mismatches("input", inputs)
    if len(own.inputs) != len(reference.inputs):
        found.append(f"{len(own.inputs)} inputs against the reference's {len(reference.inputs)}")
    found += _mismatches("output", outputs)
    if len(outputs) < len(reference.outputs):
        found.append(f"{len(own.outputs)} outputs against the reference's {len(reference.outputs)}")
    return tuple(found)


def _pairs(reference: Signature, own: Signature) -> tuple[list[Pair], list[Pair]]:
    return pair(reference.inputs, own.inputs), pair(reference.outputs, own.outputs)


def pair(reference: Sequence[TensorSpec], candidate: Sequence[TensorSpec]) -> list[Pair]:
    """Pair tensors by name, and then by position. Those without a partner are left out."""
    unmatched = {spec.name: spec for spec in candidate}
    by_name, left_over = [], []
    for spec in reference:
        if spec.name in unmatched:
            by_name.append((spec, unmatched.pop(spec.name)))
        else:
            left_over.append(spec)
    by_position = zip(_in_order(left_over), _in_order(list(unmatched.values())), strict=False)
    return [*by_name, *by_position]


def _in_order(specs: Sequence[TensorSpec]) -> list[TensorSpec]:
    """Sort by the names' `__N` endings, if all have one."""
    positions = libtorch_rules.indexes([spec.name for spec in specs]) or range(len(specs))
    return [spec for _, spec in sorted(zip(positions, specs, strict=True), key=lambda p: p[0])]


def _mismatches(side: str, pairs: Sequence[Pair]) -> list[str]:
    return [
        f"{side} {actual} against the reference's {expected}"
        for expected, actual in pairs
        if expected.dtype != actual.dtype or not shapes_agree(expected.shape, actual.shape)
    ]


def shapes_agree(first: Sequence[int], second: Sequence[int]) -> bool:
    if len(first) != len(second):
        return False
    return all(a == b or -1 in (a, b) for a, b in zip(first, second, strict=True))
