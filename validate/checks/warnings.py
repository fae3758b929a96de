"""Doubts about a comparison that are worth a warning, and fail nothing."""

from collections.abc import Iterator, Sequence

from triton_parity.core.datasets.batches import Dataset
from triton_parity.core.errors import listing
from triton_parity.core.precision import BF16, FP16
from triton_parity.runtime import formats
from triton_parity.runtime.runner import Identity
from triton_parity.validate.checks import accuracy, int8
from triton_parity.validate.checks.policy import Policy
from triton_parity.validate.measure.data_pass import CandidateRun, ReferenceRun
from triton_parity.validate.measure.int8_findings import Int8Findings
from triton_parity.validate.measure.int8_ranges import clipped
from triton_parity.validate.measure.resend import Resent
from triton_parity.validate.reports.report import Check
from triton_parity.validate.tolerance.limits import Tolerances

_FEW_SAMPLES = 32
_FEW_TO_COUNT = 8
_TOO_EXACT = 200  # Errors this many times below FP16's noise come from FP32.
_MIN_VARIATION = 10  # An output should vary with its input by at least this many times its noise.


def about_run(reference: ReferenceRun, dataset: Dataset) -> Iterator[str]:
    if dataset.generated:
        yield (
            "These were random inputs, which prove less: they miss faults in preprocessing, rare "
            "overflows and accuracy. Pass --data."
        )
    elif reference.sample_count < _FEW_SAMPLES:
        yield (
            f"Only {reference.sample_count} sample(s): a fault that affects only some inputs can "
            "be missed. Finding one that affects 1 input in 1,000 takes 1,000 samples or more."
        )
    yield from _about_data(reference, dataset)


def about_retrain_run(reference: ReferenceRun, dataset: Dataset) -> Iterator[str]:
    if unlabelled := reference.sample_count - reference.accuracy.count:
        yield f"{unlabelled:,} sample(s) have no label, and count for nothing in the accuracy."
    yield from _about_data(reference, dataset)


def _about_data(reference: ReferenceRun, dataset: Dataset) -> Iterator[str]:
    if dataset.skipped:
        names = listing(dataset.skipped)
        yield f"{len(dataset.skipped)} unreadable file(s) were left out: {names}."
    yield from accuracy.reference_warnings(reference)


def about_candidate(
    reference: ReferenceRun, candidate: CandidateRun, tolerances: Tolerances, resent: Resent | None
) -> Iterator[str]:
    if tolerances.precision is FP16:
        yield from _too_exact_for_fp16(candidate, tolerances)
        yield from _other_file_of_unknown_precision(reference.identity, candidate.identity)
    yield from _sound_only_in_fp32(candidate, tolerances)
    counted = [*candidate.stats.detections, *candidate.stats.discrete]
    if counted and reference.sample_count < _FEW_TO_COUNT:
        yield (
            f"The checks on {listing(counted)} count how often something changes. On fewer than "
            f"{_FEW_TO_COUNT} samples, even a gross fault can pass as chance."
        )
    for name in candidate.stats.values:
        variation, noise = reference.variation[name], tolerances.values[name].noise
        # A coarser precision's noise is large in any model, so it is counted as FP16's would be.
        least = _MIN_VARIATION * noise.worst / max(tolerances.values[name].factor, 1)
        if reference.sample_count > 1 and 0 < variation < least:
            yield (
                f"'{name}' hardly varies with the input, by {variation:.2g} at most, "
                "so faults can hide in the noise. The reference may be untrained."
            )
    if resent:
        yield from about_batches(resent)


def about_int8(found: Int8Findings | None, checks: Sequence[Check]) -> Iterator[str]:
    if found is None:
        return
    if found.form and found.form.is_dynamic:
        yield (
            "It is quantised dynamically, with ranges from the whole batch. So a sample's answer "
            "moves with the others in its batch, which dynamic batching takes from other clients."
        )
    if found.held is None and (found.form is None or found.form.has_ranges):
        yield (
            f"Its ranges were not checked, since {found.not_held}. A calibration on noise or on "
            "too few samples can pass unseen."
        )
    held = found.held
    index = int8.often_clipped(held) if held else None
    if held and index is not None and not any(check.failed for check in checks):
        yield (
            f"A range clips many samples, by {clipped(held.on_data)[index]:.1%} of the rms in all: "
            f"{held.describe(index)}. Unless a percentile was meant, calibrate on more samples."
        )


def about_batches(resent: Resent) -> Iterator[str]:
    if resent.refusal:
        yield (
            f"Batches above {resent.largest_tried} were not tried, though the model takes "
            f"{resent.batch_limit}. {resent.refusal}"
        )


def about_tolerances(policy: Policy, checks: Sequence[Check]) -> Iterator[str]:
    """Warn of a tolerance for a check that this candidate's outputs do not get."""
    used = {key for check in checks for key in (check.name, f"{check.output}.{check.name}")}
    for key in policy.tolerances:
        if key not in used:
            name = key.rpartition(".")[2]
            others = [check.output for check in checks if check.name == name and check.output]
            why = f"that check goes by {listing(others)}" if others else "no such check was made"
            yield f"The tolerance for {key} had no effect, since {why}."


def _other_file_of_unknown_precision(reference: Identity, candidate: Identity) -> Iterator[str]:
    """One name suggests one file, which FP16's tolerances cannot confirm."""
    hashes = {reference.sha256, candidate.sha256}
    is_other_file = None not in hashes and len(hashes) == 2
    if reference.name == candidate.name and is_other_file and not candidate.provenance.precision:
        yield (
            f"It is another file than the reference: sha256 {candidate.sha256!s:.12}, not "
            f"{reference.sha256!s:.12}. Its precision is unknown, so FP16 tolerances were used. "
            "If FP32 is meant, pass --precision fp32."
        )


def _sound_only_in_fp32(candidate: CandidateRun, tolerances: Tolerances) -> Iterator[str]:
    """ONNX Runtime computes most of an FP16 graph in FP32 on a CPU, which hides an overflow."""
    precision, identity = tolerances.precision, candidate.identity
    artifact = identity.artifact
    if precision not in (FP16, BF16) or identity.provenance.precision != precision.name:
        return
    is_onnx = artifact and formats.is_onnx(artifact)
    broke = any(noise.simulation_broke for noise in tolerances.noises.values())
    if is_onnx and broke and identity.device != "gpu":
        yield (
            f"The reference breaks in simulated {precision}. On a CPU, ONNX Runtime computes most "
            f"of this file in FP32, which hides that. A GPU computes it in {precision}, so compare "
            "it there, or find the modules to keep in FP32 with `validate diagnose`."
        )


def _too_exact_for_fp16(candidate: CandidateRun, tolerances: Tolerances) -> Iterator[str]:
    errors = {name: stats.largest_error.values for name, stats in candidate.stats.values.items()}
    is_too_exact = all(
        values.max() < tolerances.values[name].noise.worst / _TOO_EXACT
        for name, values in errors.items()
    )
    masks_differ = any(stats.mask_faults.count() for stats in candidate.stats.values.values())
    if not errors or not is_too_exact or masks_differ:
        return
    # Later samples go in other batch sizes than the reference's, which changes the last bit.
    differs = any(values[: len(candidate.first_samples)].any() for values in errors.values())
    identity = candidate.identity
    may_be_engine = not identity.is_eager and (identity.manifest or identity.device == "gpu")
    of_engines = "TensorRT 11 ignores enabled_precisions; `convert trt` casts the graph. "
    yield (
        f"It is {'as close as FP32 to' if differs else 'bit-identical to'} "
        "the reference, so it most likely computes in FP32, yet FP16 tolerances were used. "
        f"{of_engines if may_be_engine else ''}"
        "If FP32 is meant, pass --precision fp32."
    )
