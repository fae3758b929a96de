"""The steps that an ensemble puts around a model, and the one that ranks a classifier's scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from triton_parity.core.repository.store import Artifact
from triton_parity.core.signature import TensorSpec
from triton_parity.core.triton import config as configs
from triton_parity.deploy.python_backend import generate
from triton_parity.validate.measure.output_kinds import LOGITS, SIGMOID


@dataclass(frozen=True)
class Step:
    """A generated Python model. Its tensors have the same names in the ensemble."""

    code: str
    inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]
    files: Mapping[str, Path] = field(default_factory=dict)
    requirements: Sequence[str] = ()  # The packages that it imports, but for numpy.


@dataclass(frozen=True)
class Plan:
    """An ensemble. The maps lead from the names of the model's tensors to the ensemble's."""

    before: Step
    input_map: Mapping[str, str]
    output_map: Mapping[str, str]
    after: Step | None
    outputs: Sequence[TensorSpec]


def as_declared(artifact: Artifact, side: str, name: str, new_name: str) -> TensorSpec:
    """Return a model's "input" or "output" with its config's dims, which a step has to match."""
    (tensor,) = (each for each in getattr(artifact.config, side) if each.name == name)
    return TensorSpec(new_name, configs.type_name(tensor), tuple(tensor.dims))


def ranking(
    artifact: Artifact, scores: TensorSpec, labels: Sequence[str], top: int, multi_label: bool
) -> Step:
    """Return the step from a classifier's `values` to the likeliest labels and their scores."""
    kind = artifact.manifest.output_kinds.get(scores.name) if artifact.manifest else None
    activation: str | None = "softmax" if kind == LOGITS else "softmax unless done"
    if kind == SIGMOID:
        activation = None
    elif multi_label:
        activation = "sigmoid"
    top = min(top, len(labels))
    inputs = [as_declared(artifact, "output", scores.name, "values")]
    outputs = [TensorSpec("labels", "BYTES", (top,)), TensorSpec("scores", "FP32", (top,))]
    code = generate.render(
        "postprocess",
        max_batch_size=artifact.signature.max_batch_size,
        inputs=generate.declarations(inputs),
        outputs=generate.declarations(outputs),
        top=top,
        labels=list(labels),
        activation=activation,
    )
    return Step(code, inputs, outputs)
