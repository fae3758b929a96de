"""Recognising why an INT8 candidate failed: its calibration, its weights, or INT8 itself."""

from collections.abc import Sequence

import numpy as np

from triton_parity.core.datasets import preprocessing
from triton_parity.validate.checks import int8
from triton_parity.validate.checks.verdict import Observations
from triton_parity.validate.measure.int8_findings import Int8Findings
from triton_parity.validate.measure.int8_ranges import (
    CLIPPED_RMS,
    GAUSSIAN,
    IN_WEIGHTS,
    OTHER,
    HeldRanges,
    clipped,
)
from triton_parity.validate.measure.resend import Pattern
from triton_parity.validate.reports.report import Check

_ADVICE = "Calibrate it again on 100 or more real samples, preprocessed as the model's inputs are."
_NEAR = 0.1  # A range ends at a number if it is within this fraction of it.


def of_calibration(seen: Observations, failed: set[str], diagnose: str) -> str | None:
    """Return what the file was calibrated on, if its ranges explain the failed checks."""
    masks = seen.int8.form.masks if seen.int8 and seen.int8.form else ()
    if masks and int8.WEIGHTS not in failed:
        broke = any(each.simulation_broke for each in seen.tolerances.noises.values())
        also = f" Simulated INT8 breaks the model even so. Run: {diagnose}" if broke else ""
        return (
            f"The mask is quantised: {len(masks)} range(s) reach down to its value, which "
            f"leaves no steps for the other numbers. The first is {masks[0]}. "
            "Quantise only the convolutions and products, as `convert int8` does, or ONNX "
            f"Runtime's op_types_to_quantize.{also}"
        )
    held = seen.int8.held if seen.int8 else None
    if held is None:
        return None
    shapes = (array.shape[1:] for array in seen.reference.first_batches[0].inputs.values())
    is_image = any(preprocessing.layout(shape) in ("CHW", "HWC") for shape in shapes)
    misfits = failed & set(int8.CHECKS)
    if not misfits and (int8.WEIGHTS in failed or not _ranges_may_explain(seen, held)):
        return None
    cause = _fixed_scale(held, "pixels" if is_image else "values") if misfits else None
    cause = cause or _noise(held, failed) or _other_data(held, failed)
    if cause is None and clipped(held.on_all).max() > CLIPPED_RMS:
        cause = _too_narrow(held, has_failed=int8.CLIPPING in failed)
    return cause and f"{cause} {_ADVICE}"


def _ranges_may_explain(seen: Observations, held: HeldRanges) -> bool:
    """They do not where the weights are off, or where sound ranges break the model too."""
    ordinary = [each.noise for each in seen.tolerances.values.values()]
    if any(each.simulation_broke and not each.is_simulated for each in ordinary):
        return False
    return min((each.share_left for each in held.errors.values()), default=0) < IN_WEIGHTS


def _first_is_other(held: HeldRanges) -> bool:
    """Whether no choice of samples explains the first range. A wide one may hold an outlier."""
    clips_most = int8.clipped_samples(held)[0] > 1 / 2 and clipped(held.on_data)[0] > _NEAR
    return bool(clips_most or (held.first_is_bounded and held.widths[0] > OTHER))


def _fixed_scale(held: HeldRanges, what: str) -> str | None:
    first = held.ranges[0]
    if not (_first_is_other(held) or held.widths[0] > int8.MAX_WIDTH):
        return None
    for top in (1, 255):
        if abs(first.high / top - 1) > _NEAR:
            continue
        from_zero, both_sides = abs(first.low / top) < _NEAR, abs(first.low / top + 1) < _NEAR
        # A symmetric range does not show whether there were negative values.
        is_symmetric = all(abs(each.low + each.high) < _NEAR * each.high for each in held.ranges)
        if from_zero or (both_sides and is_symmetric):
            also = " or -1..1" if both_sides and top == 1 else ""
            return (
                f"Calibrated on {what} in 0..{top}{also}: {held.describe(0)}. Uniform noise gives "
                "such a range too."
            )
        if both_sides:
            return f"Calibrated on {what} in -{top}..{top}: {held.describe(0)}."
    return None


def _noise(held: HeldRanges, failed: set[str]) -> str | None:
    if held.first_is_gaussian and held.widths[0] > OTHER:
        return f"Calibrated on noise: as for {GAUSSIAN}, {held.describe(0)}."
    name, ratio = held.nearest_noise() or ("", 0)
    # A mere likeness says nothing of ranges that pass, or whose scale is wrong altogether.
    is_alike = ratio > OTHER and int8.CLIPPING in failed and int8.WIDTH not in failed
    if name and (int8.NOISE in failed or is_alike):
        return (
            f"Calibrated on noise: {name} explains its ranges {ratio:.2g} times as well as these "
            f"data do. For one, {held.describe(int(np.abs(np.log(held.widths)).argmax()))}."
        )
    return None


def _other_data(held: HeldRanges, failed: set[str]) -> str | None:
    if int8.WIDTH not in failed and not _first_is_other(held):
        return None
    index = 0 if _first_is_other(held) else int(held.widths.argmax())
    return f"Calibrated on other data, or with other preprocessing: {held.describe(index)}."


def _too_narrow(held: HeldRanges, *, has_failed: bool) -> str | None:
    """Honest ranges clip a rare sample too, so that is a cause only if it is large or common."""
    cut = clipped(held.on_all)
    index = int((int8.clipped_samples(held) if has_failed else cut).argmax())
    if not has_failed and int8.often_clipped(held) is None and cut[index] < _NEAR:
        return None
    return (
        "Calibrated on too few samples, on unlike ones, or with a low percentile: "
        f"{held.describe(index)}."
    )


def of_serving(found: Int8Findings, failed: set[str], *, server_differs: bool) -> str | None:
    """Return a cause that lies in how the file is run."""
    if server_differs and found.layers_that_saturate:
        return (
            f"Saturation on a CPU without VNNI: {found.layers_that_saturate} layer(s) have 8-bit "
            "weights, whose sums overflow there, and the same file answers otherwise here. "
            "Quantise it with 7-bit weights, as `convert int8` does."
        )
    if found.form and found.form.is_dynamic and failed & {each.value for each in Pattern}:
        return (
            "Dynamic quantisation: the ranges come from the whole batch, so a sample's answer "
            "depends on the others. Calibrate it with `convert int8`, or serve it with no batching."
        )
    return None


def is_sound_in_floats(seen: Observations, output: str) -> bool:
    """Return whether most of an output's error goes when no activation is rounded."""
    errors = seen.int8.held.errors.get(output) if seen.int8 and seen.int8.held else None
    return errors is not None and errors.share_left < IN_WEIGHTS


def of_rounding(
    seen: Observations, output: str, checks: Sequence[Check], diagnose: str
) -> str | None:
    """Return a cause for an output of a candidate whose calibration is not at fault."""
    errors = seen.int8.held.errors.get(output) if seen.int8 and seen.int8.held else None
    failed = {each.name for each in checks if each.failed and each.output == output}
    if errors and int8.WEIGHTS in failed:
        return (
            f"Other weights or operations: {min(errors.share_left, 1):.0%} of the error is left "
            "when the file's activations are not rounded, and that is more than INT8 explains."
        )
    # Rounding that wipes out one output of a model leaves little of the others.
    broke = {name for name, each in seen.tolerances.noises.items() if each.simulation_broke}
    if output in broke or (broke and is_sound_in_floats(seen, output)):
        return (
            "INT8 itself is too coarse for this model: the reference also breaks on these data in "
            f"simulated INT8. Some layers must stay in FP32. Run: {diagnose}"
        )
    if errors is None or "typical-error" not in failed:
        return None
    if is_sound_in_floats(seen, output):
        return (
            "Its activations are rounded too coarsely: most of the error goes when they are not "
            f"rounded.{_wide_range(seen)} Run: {diagnose}"
        )
    return (
        "Other weights, or too coarse a rounding of them: most of the error is left when the "
        "file's activations are not rounded. 8 bits with a scale for each channel are the finest."
    )


def _wide_range(seen: Observations) -> str:
    held = seen.int8.held if seen.int8 else None
    if held is None or held.widths.max() <= OTHER:
        return ""
    return (
        " An outlier in the calibration can do that, which a percentile leaves out: "
        f"{held.describe(int(held.widths.argmax()))}."
    )
