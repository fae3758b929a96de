"""Lining a candidate's tensors up with the reference's, whatever they are called."""

from collections.abc import Sequence
from dataclasses import dataclass

from triton_parity.core.signature import Array, Arrays, Signature, TensorSpec
from triton_parity.core.triton import libtorch_rules
from triton_parity.runtime.runner import Identity, Runner


def _in_order(specs: Sequence[TensorSpec]) -> list[TensorSpec]:
    positions = libtorch_rules.indexes([spec.name for spec in specs]) or range(len(specs))
    return [spec for _, spec in sorted(zip(positions, specs, strict=True), key=lambda p: p[0])]


def _pairs(
    ours: Sequence[TensorSpec], theirs: Sequence[TensorSpec]
) -> list[tuple[TensorSpec, TensorSpec]]:
    """By name where the names are the same, and the rest by position."""
    named = {spec.name: spec for spec in theirs}
    shared = [(spec, named.pop(spec.name)) for spec in ours if spec.name in named]
    rest = [spec for spec in ours if all(spec is not one for one, _ in shared)]
    return shared + list(zip(_in_order(rest), _in_order(list(named.values())), strict=False))


def _compatible(one: TensorSpec, other: TensorSpec) -> bool:
    return len(one.shape) == len(other.shape) and all(
        a == b or -1 in (a, b) for a, b in zip(one.shape, other.shape, strict=True)
    )


@dataclass(frozen=True)
class Paired:
    """A candidate that is asked, and answers, in the reference's names."""

    runner: Runner
    signature: Signature
    identity: Identity
    inputs: dict[str, str]
    outputs: dict[str, TensorSpec]
    problems: tuple[str, ...]
    runnable: bool

    def run(self, inputs: Arrays) -> dict[str, Array]:
        answer = self.runner.run({theirs: inputs[ours] for ours, theirs in self.inputs.items()})
        return {
            ours: answer[spec.name] for ours, spec in self.outputs.items() if spec.name in answer
        }


def pair(reference: Signature, candidate: Runner) -> Paired:
    own = candidate.signature
    inputs, outputs = _pairs(reference.inputs, own.inputs), _pairs(reference.outputs, own.outputs)

    def clashes(side: str, pairs: Sequence[tuple[TensorSpec, TensorSpec]]) -> list[str]:
        return [
            f"{side} {theirs} against the reference's {ours}"
            for ours, theirs in pairs
            if ours.dtype != theirs.dtype or not _compatible(ours, theirs)
        ]

    blocking = clashes("input", inputs)
    if len(own.inputs) != len(reference.inputs):
        blocking.append(f"{len(own.inputs)} inputs against the reference's {len(reference.inputs)}")
    problems = blocking + clashes("output", outputs)
    if len(outputs) < len(reference.outputs):
        problems.append(
            f"{len(own.outputs)} outputs against the reference's {len(reference.outputs)}"
        )
    return Paired(
        candidate,
        own,
        candidate.identity,
        {ours.name: theirs.name for ours, theirs in inputs},
        {ours.name: theirs for ours, theirs in outputs},
        tuple(problems),
        runnable=not blocking,
    )
