"""Does the comparison mean anything? Lineage, a constant reference, and doubts worth a warning."""

from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np

from triton_parity.core import masks, output_diff
from triton_parity.core.datasets import synthetic
from triton_parity.core.datasets.batches import Dataset
from triton_parity.core.errors import ParityError, listing
from triton_parity.runtime.runner import Identity, Runner, rows
from triton_parity.validate.measure import metrics, output_kinds
from triton_parity.validate.measure.data_pass import Measurements, Side
from triton_parity.validate.reports.report import Check
from triton_parity.validate.tolerance.estimate import Noise

FEW_SAMPLES = 32
# FP32 kernels alone can move an answer this much between rows of a batch, as a share of its peak.
_CONSTANT = 1e-5


def lineage(reference: Identity, weights: str | None, candidate: Identity) -> Check:
    manifest = candidate.manifest
    if manifest is None or manifest.parent is None or not (weights and manifest.weights_sha256):
        return Check("lineage", "not applicable", detail="no manifests say what it was made from")
    parent = f"{manifest.parent.name}:{manifest.parent.version}"
    if manifest.weights_sha256 == weights:
        return Check("lineage", "pass", detail=f"made from {parent}")
    own = reference.manifest
    origin = reference.name if own and own.parent is None else None
    command = manifest.rebuild_command(candidate.name, origin)
    return Check(
        "lineage",
        "fail",
        detail=f"made from {parent}, whose weights are not {reference}'s. Run: {command}",
    )


def reference_varies(reference: Runner, found: Measurements) -> Check:
    """Any two models agree on a reference that ignores its input."""
    first = found.first_answers[0]

    def differs(name: str, spread: float) -> bool:
        values = first[name]
        return spread > (_CONSTANT * masks.peak(values) if values.dtype.kind == "f" else 0)

    varies = any(differs(name, spread) for name, spread in found.variation.items())
    if not varies:
        # The data may be one sample, or all of one class, so the reference is asked about others.
        others = synthetic.random_inputs(reference.signature.inputs, 8)
        try:
            varies = any(
                answer.shape[1:] != first[name].shape[1:]
                or differs(name, metrics.largest(output_diff.errors(first[name][:1], answer)).max())
                for row in range(8)
                for name, answer in reference.run(rows(others, [row])).items()
            )
        except ParityError:
            if found.count == 1:
                detail = "there is one sample, and the reference answers no random input"
                return Check("reference-varies", "not applicable", detail=detail)
    if varies or any(v.dtype.kind == "f" and not np.isfinite(v).all() for v in first.values()):
        return Check("reference-varies", "pass")
    return Check(
        "reference-varies",
        "fail",
        detail="the reference gives every input the same answer, so agreeing with it proves "
        "nothing. Check its weights and the preprocessing",
    )


def run_warnings(found: Measurements, dataset: Dataset) -> Iterator[str]:
    if dataset.generated:
        yield (
            "These were random inputs, which prove less: they miss faults in preprocessing, rare "
            "overflows and accuracy. Pass --data."
        )
    elif found.count < FEW_SAMPLES:
        yield (
            f"Only {found.count} sample(s): a fault that shows on some inputs can hide. "
            "A thousand catch one in a thousand."
        )
    if dataset.skipped:
        yield (
            f"{len(dataset.skipped)} unreadable image(s) were left out: {listing(dataset.skipped)}."
        )
    accuracy = found.accuracy
    if accuracy.top1 is None or accuracy.count < 20:
        return
    labels, usual = Counter[int](), Counter[int]()
    for (label, decided), count in accuracy.confusion.most_common():
        if label not in labels and decided not in usual:
            usual[decided] = count
        labels[label] += count
    chance = 1 / (found.classes or len(labels))
    relabelled = usual.total() / accuracy.count
    if (
        len(labels) > 1
        and accuracy.count >= 10 * len(labels)
        and relabelled > max(0.6, accuracy.top1 + 0.15)
    ):
        yield (
            f"The reference scores {accuracy.top1:.1%}, and would score {relabelled:.1%} with the "
            "classes in another order: the data's labels are probably not numbered as the model's."
        )
    elif accuracy.top1 < chance + max(min(chance, 0.1), 3 * (chance / accuracy.count) ** 0.5):
        yield (
            f"The reference scores {accuracy.top1:.1%}, near chance ({chance:.1%}). Its weights "
            "were probably not loaded, or the preprocessing or the labels are not its own."
        )


def candidate_warnings(
    side: Side, found: Measurements, noises: Mapping[str, Noise], precision: str
) -> Iterator[str]:
    floats = {name: t for name, t in side.tallies.items() if t.kind != output_kinds.DISCRETE}
    if (
        precision == "fp16"
        and floats
        and all(t.series("worst").max() < noises[n].worst / 200 for n, t in floats.items())
    ):
        # Later samples go in other batch sizes than the reference's, which changes the last bit.
        identical = not any(t.series("worst")[: len(side.first)].any() for t in floats.values())
        yield (
            "It is judged as FP16, but is "
            f"{'bit-identical to' if identical else 'as close as FP32 to'} "
            "the reference, so it most likely computes in FP32. TensorRT 11 ignores "
            "enabled_precisions; `convert trt` casts the graph. If FP32 is meant, "
            "pass --precision fp32."
        )
    for name in floats:
        if found.count > 1 and 0 < found.variation[name] < 10 * noises[name].worst:
            yield (
                f"'{name}' hardly varies with the input, by {found.variation[name]:.2g} at most, "
                "so faults can hide in the noise. The reference may be untrained."
            )
