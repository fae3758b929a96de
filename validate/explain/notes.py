"""What a comparison covered, what it excused, and what it could not see."""

from collections.abc import Iterator

from triton_parity.core.datasets.preprocessing import Preprocessing
from triton_parity.core.errors import listing
from triton_parity.core.precision import INT8
from triton_parity.core.signature import Signature
from triton_parity.runtime.simulation.twin import IntegerWeights
from triton_parity.validate.checks.verdict import Observations
from triton_parity.validate.measure import edge_inputs
from triton_parity.validate.measure.int8_findings import Int8Findings
from triton_parity.validate.measure.statements import Statements


def notes(seen: Observations, signature: Signature) -> Iterator[str]:
    stats = seen.candidate.stats
    by_kind: dict[str, list[str]] = {}
    for name, kind in stats.layout.kinds.items():
        by_kind.setdefault(kind, []).append(name)
    judged = "; ".join(f"{listing(names)} as {kind}" for kind, names in by_kind.items())
    yield f"Judged {judged}. If that is wrong, pass --output-kind."
    if stats.layout.detections:
        yield stats.layout.detections.description
    yield from _stated_by_one_side(*seen.statements)

    for name, values in stats.values.items():
        if values.masked:
            yield f"{values.masked:,} masked values of {name} agree, and were left out."
    padded = {name: each.padded for name, each in stats.values.items()}
    padded |= {name: each.padded for name, each in stats.discrete.items()}
    for name, count in padded.items():
        if count:
            yield f"{count:,} values of {name} are at padded positions, and were left out."

    if tried := [edge.title for edge in seen.edges if edge.measured]:
        yield f"Beyond the data, it was tried with {'; '.join(tried)}."
    for edge in seen.edges:
        if edge.skipped:
            yield f"It was not tried with {edge.title}: {edge.skipped}."
    if unknown := edge_inputs.unknown_bounds(signature):
        names = listing(unknown)
        yield f"The reference states no bounds for {names}, so only the data's sizes were tried."
    if seen.int8:
        yield from _of_int8(seen.int8, seen.reference.sample_count)
    if seen.tolerances.no_simulation and seen.tolerances.precision is INT8:
        yield (
            "Without simulating INT8 on the reference, the tolerances are those of an ordinary "
            "convolutional network. They can miss a fault of under about 10% of an output, and can "
            "fail a sound model that is more sensitive. Compare it with the reference's FP32 file."
        )
    elif seen.tolerances.no_simulation:
        yield (
            "Without simulating the reference, this run can miss a fault of under about 0.5% of an "
            "output, and can fail a sound model that amplifies rounding. A golden file mends both: "
            "run `validate record` where the model's file is, and compare with that."
        )


def _of_int8(found: Int8Findings, sample_count: int) -> Iterator[str]:
    if found.form and found.form.weights != IntegerWeights():
        yield f"It has {found.form.weights}, which the tolerances allow for if INT8 was simulated."
    if found.calibration_samples:
        yield (
            f"It was calibrated on {found.calibration_samples:,} of these {sample_count:,} "
            "samples. Its ranges fit those by construction, so only others show what it clips."
        )
    if found.layers_that_saturate:
        yield (
            f"{found.layers_that_saturate} layer(s) have 8-bit weights, whose sums saturate in "
            "NVIDIA's backend on an x86 CPU without VNNI. --local and the embedded server avoid "
            "that, so a pass there does not hold for such a CPU. 7-bit weights are safe on any."
        )


def _stated_by_one_side(reference: Statements, candidate: Statements) -> Iterator[str]:
    models = (reference, candidate)
    silent = {
        "class names": [each.model for each in models if not each.labels],
        "preprocessing": [
            each.model for each in models if each.preprocessing in (None, Preprocessing())
        ],
    }
    for what, names in silent.items():
        if len(names) == 1:
            yield f"The {what} could not be compared, since none could be read for {names[0]}."
