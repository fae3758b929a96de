"""Recognising the likely cause of a failure, such as an overflow or permuted classes."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from triton_parity.core import output_diff
from triton_parity.core.datasets import batches, preprocessing
from triton_parity.core.errors import ParityError, listing
from triton_parity.core.precision import BF16, FLOAT_PRECISIONS, FP16, INT8, Precision
from triton_parity.core.signature import Array
from triton_parity.runtime.runner import Runner, run_all
from triton_parity.validate.checks import int8
from triton_parity.validate.checks.verdict import Observations
from triton_parity.validate.explain import detection_causes, int8_causes, text_causes
from triton_parity.validate.kinds.values import ValueStats
from triton_parity.validate.measure import metrics, output_kinds
from triton_parity.validate.measure.data_pass import CandidateRun
from triton_parity.validate.measure.resend import Pattern
from triton_parity.validate.reports.report import Check, SampleResult
from triton_parity.validate.tolerance.limits import MULTIPLE, Tolerances, ValueNoise

# A cause is accepted if undoing it leaves less than this fraction of the error.
_MAX_LEFT_OVER = 0.2
# Looking for a permutation takes time in the square of the number of classes.
_MAX_CLASSES = 4096
_MAX_VALUES = 1 << 21  # A cause is looked for in this many values at most.


def recognise(
    reference: Runner,
    seen: Observations,
    checks: Sequence[Check],
    diagnose: str,
    *,
    server_differs: bool = False,
) -> Iterator[str]:
    """Yield at most one cause for each output that failed. `diagnose` is that command."""
    failed = {check.name for check in checks if check.failed}
    if "lineage" in failed:
        return  # Other weights explain any difference, and that check says what to do.
    if seen.int8 and any(
        check.failed and (check.output or check.name in int8.CHECKS) for check in checks
    ):
        of_all_outputs = int8_causes.of_serving(seen.int8, failed, server_differs=server_differs)
        if server_differs and failed.isdisjoint(int8.CHECKS):
            seen = replace(seen, int8=None)  # The file does not explain what a server changed.
        if of_all_outputs := of_all_outputs or int8_causes.of_calibration(seen, failed, diagnose):
            yield of_all_outputs
            return
    for name, cause in _by_output(reference, seen, checks, diagnose):
        yield f"{name}: {cause}" if len(seen.candidate.stats.names) > 1 else cause


def _by_output(
    reference: Runner, seen: Observations, checks: Sequence[Check], diagnose: str
) -> Iterator[tuple[str, str]]:
    candidate, precision = seen.candidate, seen.tolerances.precision

    def of_int8(name: str) -> str | None:
        is_int8 = precision is INT8
        return int8_causes.of_rounding(seen, name, checks, diagnose) if is_int8 else None

    for name, stats in candidate.stats.values.items():
        failed = _failed_on(name, checks)
        if not failed:
            continue
        noise = seen.tolerances.values[name]
        samples = _samples_of_one_shape(candidate, name)
        cause = _from_failed_checks(stats, failed, diagnose)
        cause = cause or _other_output(samples, name)
        cause = cause or _from_simulation(noise, seen.tolerances, diagnose)
        # An output that rounding has wiped out would look scaled, or shifted.
        if cause is None and int8_causes.is_sound_in_floats(seen, name):
            cause = of_int8(name)
        cause = cause or of_text(reference, candidate, name)
        if cause is None and samples:
            cause = _from_values(samples, name, stats, seen.classes, noise.factor)
            cause = cause or _reversed_channels(reference, samples[:4], name)
        cause = cause or of_int8(name) or _from_signal(failed, precision, diagnose)
        cause = cause or _from_error_spread(stats, noise)
        if cause:
            yield name, cause
    for name, detections in candidate.stats.detections.items():
        failed = _failed_on(name, checks)
        if failed and (
            cause := detection_causes.recognise(detections.samples, failed) or of_int8(name)
        ):
            yield name, cause
    for name in candidate.stats.discrete:
        if not _failed_on(name, checks):
            continue
        samples = _samples_of_one_shape(candidate, name)
        cause = _reversed_channels(reference, samples[:4], name) if samples else None
        if cause := cause or of_int8(name):
            yield name, cause


def of_text(reference: Runner, run: CandidateRun, name: str) -> str | None:
    return text_causes.recognise(reference, run, name, _explains)


def _failed_on(output: str, checks: Sequence[Check]) -> set[str]:
    return {check.name for check in checks if check.failed and check.output == output}


def _samples_of_one_shape(candidate: CandidateRun, name: str) -> list[SampleResult]:
    form = candidate.first_samples[0].sample.form if candidate.first_samples else None
    same_input = [
        each
        for each in candidate.stats.ordinary(candidate.first_samples)
        if each.sample.form == form
        and name in each.actual
        and each.actual[name].shape == each.expected[name].shape
    ]
    return [
        each for each in same_input if each.actual[name].shape == same_input[0].actual[name].shape
    ]


def _stacked(samples: Sequence[SampleResult], name: str) -> tuple[Array, Array]:
    expected = np.concatenate([each.expected[name] for each in samples])
    return expected, np.concatenate([each.actual[name] for each in samples])


def _explains(error: Array, left_over: Array) -> bool:
    return bool(np.linalg.norm(left_over) < _MAX_LEFT_OVER * np.linalg.norm(error))


def _from_failed_checks(stats: ValueStats, failed: set[str], diagnose: str) -> str | None:
    if stats.reference_not_finite.count():
        return "The reference itself gives NaN. Check the data and its weights."
    if stats.not_finite.count():
        return (
            f"Overflow: NaN or infinity on {stats.not_finite.count()} sample(s), as when a value "
            f"passes {FP16.max:.0f}. Run: {diagnose}"
        )
    if patterns := {pattern for pattern in Pattern if pattern.value in failed}:
        has_mixed_rows = any(group.mixed_batches for group in stats.groups.values())
        return _batching_cause(patterns, has_mixed_rows=has_mixed_rows)
    return None


def _other_output(samples: Sequence[SampleResult], name: str) -> str | None:
    for other in samples[0].expected.keys() - {name} if samples else ():
        if all(each.expected[other].shape == each.actual[name].shape for each in samples):
            expected, actual = _stacked(samples, name)
            theirs = np.concatenate([each.expected[other] for each in samples])
            # It must follow the other's variation, and not only be nearer to it in size.
            is_float = theirs.dtype.kind == "f"
            if is_float and all(
                _explains(each, actual - theirs)
                for each in (actual - expected, theirs - theirs.mean())
            ):
                return (
                    f"Outputs swapped: it holds the reference's '{other}'. Pair them with --tensor "
                    "in `convert add`, or return them in the reference's order."
                )
    return None


def _from_simulation(noise: ValueNoise, tolerances: Tolerances, diagnose: str) -> str | None:
    broke = any(each.simulation_broke for each in noise.groups.values())
    if broke and tolerances.precision in (FP16, BF16):
        return (
            "Overflow, underflow or amplified rounding: the reference also breaks on these data "
            f"in simulated {tolerances.simulated}. Run: {diagnose}"
        )
    return None


def _batching_cause(failed: set[Pattern], *, has_mixed_rows: bool) -> str:
    # Failing even alone and with other clients too, it could be any of the causes at the end.
    fails_everywhere = {Pattern.ALONE, Pattern.CONCURRENT} <= failed
    if Pattern.REPEATED in failed and not has_mixed_rows and not fails_everywhere:
        return "The same request gets different answers: the model keeps state between calls."
    if has_mixed_rows and failed != {Pattern.REPEATED}:
        return "Rows mixed: some samples get the answer of another row of their batch."
    return (
        "A sample's answer changes with its batch or from call to call: rows mixed, BatchNorm "
        "or dropout left in training mode, state kept between calls, or a size baked in."
    )


def _from_values(
    samples: Sequence[SampleResult],
    name: str,
    stats: ValueStats,
    classes: Sequence[str],
    factor: float,
) -> str | None:
    count = max(1, _MAX_VALUES // max(samples[0].expected[name].size, 1))
    inputs = batches.join([each.sample for each in samples[:count]]).inputs
    stacked = _stacked(samples[:count], name)
    aligned = stats.layout.align(inputs, *stacked)
    expected = metrics.flat(aligned.expected)[:, :_MAX_VALUES].astype("f8")
    actual, kind = expected + metrics.flat(aligned.errors)[:, :_MAX_VALUES], stats.layout.kind
    if not expected.size:
        return None
    return (
        _softmax(expected, actual, kind)
        or _sigmoid(expected, actual)
        or _scaled(expected, actual)
        or _permuted(expected, actual, classes)
        or _reordered(expected, actual)
        or _shifted(expected, actual)
        or _coarser_precision(stacked[1], factor)
    )


def _softmax(expected: Array, actual: Array, kind: str) -> str | None:
    expects_probabilities = kind == output_kinds.PROBABILITIES
    error = actual - expected
    if _explains(error, actual - output_kinds.softmax(expected)):
        if expects_probabilities:
            return "Softmax twice: the reference already returns probabilities."
        return "Softmax inside: the candidate returns probabilities, and the reference logits."
    if expects_probabilities and _explains(error, output_kinds.softmax(actual) - expected):
        return "Softmax missing: it returns logits where the reference returns probabilities."
    return None


def _sigmoid(expected: Array, actual: Array) -> str | None:
    def sigmoid(values: Array) -> Array:
        return np.asarray((1 + np.tanh(values / 2)) / 2)

    # Undoing it must leave little of the sigmoid's own variation, since the error itself is huge.
    if _explains(expected - expected.mean(), sigmoid(actual) - expected):
        return "Sigmoid missing: the candidate returns the values from before it."
    if _explains(actual - actual.mean(), actual - sigmoid(expected)):
        return "One sigmoid too many: the candidate returns the sigmoid of the reference's values."
    return None


def _reordered(expected: Array, actual: Array) -> str | None:
    if expected.shape[-1] <= 2:  # Two logits are often opposites, which any changed class swaps.
        return None
    # Sorting brings any two similar rows closer, so only an error as small as rounding counts.
    left_over = np.linalg.norm(np.sort(actual) - np.sort(expected))
    if left_over < _MAX_LEFT_OVER**2 * np.linalg.norm(actual - expected):
        return "The same values in another order, as from a top-k that is not sorted."
    return None


def _scaled(expected: Array, actual: Array) -> str | None:
    if not np.ptp(actual, axis=0).any() and np.ptp(expected, axis=0).any():
        return "Constant outputs: the candidate gives every sample the same answer."
    factor = float((expected * actual).sum() / max((expected**2).sum(), metrics.TINY))
    if _explains(actual - expected, actual - factor * expected):
        return f"Outputs scaled by {factor:.4g}."
    return None


def _permuted(expected: Array, actual: Array, classes: Sequence[str]) -> str | None:
    count = expected.shape[1]
    if not 1 < count <= _MAX_CLASSES or len(expected) < 2:
        return None
    # For each of the candidate's columns, the nearest of the reference's.
    nearest = (np.square(expected).sum(0)[None] - 2 * actual.T @ expected).argmin(1)
    if len(set(nearest)) < count or not _explains(actual - expected, actual - expected[:, nearest]):
        return None
    names = classes if len(classes) == count else range(count)
    moved = [f"{names[own]} holds {names[held]}" for own, held in enumerate(nearest) if own != held]
    return f"Classes permuted: {listing(moved, 4)}."


def _shifted(expected: Array, actual: Array) -> str | None:
    error = actual - expected
    if len(expected) > 3 and _explains(error, error - error.mean(0)):
        return "Outputs shifted by a constant, as by a bias that was lost or added twice."
    return None


def _coarser_precision(actual: Array, factor: float) -> str | None:
    values = actual.astype(np.float32)
    for precision in FLOAT_PRECISIONS:
        if precision.noise_factor <= max(factor, FP16.noise_factor) or not values.any():
            continue
        if np.array_equal(values.astype(precision.dtype).astype(np.float32), values):
            return (
                f"Every output is a {precision} number: it computes in {precision}, "
                f"which is {precision.noise_factor:g} times coarser than FP16."
            )
    return None


def _reversed_channels(reference: Runner, samples: Sequence[SampleResult], name: str) -> str | None:
    inputs = batches.join([each.sample for each in samples]).inputs
    expected, actual = _stacked(samples, name)
    for key, array in inputs.items():
        layout = preprocessing.layout(array.shape[1:])
        if layout not in ("CHW", "HWC"):
            continue
        as_bgr = {**inputs, key: np.flip(array, layout.index("C") + 1)}
        with suppress(ParityError):
            answer = run_all(reference, as_bgr)[name]
            if answer.shape != actual.shape:
                continue
            if _explains(output_diff.errors(expected, actual), output_diff.errors(answer, actual)):
                return "Channels reversed: the candidate seems to swap red and blue (RGB and BGR)."
    return None


def _from_signal(failed: set[str], precision: Precision, diagnose: str) -> str | None:
    if failed != {"signal-error"}:
        return None
    if precision is INT8:
        return (
            "INT8 itself is too coarse for how little the output varies on these data. Some layers "
            f"must stay in FP32. Run: {diagnose}"
        )
    return (
        "An offset too large for the precision: its steps are too coarse for how little the output "
        "varies. Keep the last layer in FP32, or add the offset outside the model."
    )


def _from_error_spread(stats: ValueStats, noise: ValueNoise) -> str | None:
    group, typical = stats.groups[stats.ordinary_group], noise.noise.typical
    far_off = int((group.largest_error.values > MULTIPLE * noise.noise.worst).sum())
    median_error = float(np.sqrt(np.median(group.squared_error.values)))
    if far_off and median_error <= noise.typical_multiple * typical:
        return (
            f"Only {far_off} of {len(stats.largest_error)} samples are far off: an overflow, "
            "a clamp or a branch that depends on the data."
        )
    if median_error <= noise.typical_multiple * typical or not typical:
        return None
    if noise.factor < FP16.noise_factor and median_error <= MULTIPLE * typical / noise.factor:
        return (
            "FP16 or TF32 rounding: the errors are of that size, and FP32's tolerances were used. "
            "If that precision is meant, pass --precision fp16."
        )
    return (
        f"Most samples are off, by {median_error / typical:.3g} times what rounding explains: "
        "other weights, other operations (such as preprocessing or a mask), or a coarser precision."
    )
