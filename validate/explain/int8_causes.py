"""Recognising why an INT8 candidate failed: its calibration, its weights, or INT8 itself."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from triton_parity.core.datasets import preprocessing
from triton_parity.validate.checks import int8
from triton_parity.validate.checks.verdict import Observations
from triton_parity.validate.measure.int8_findings import Int8Findings
from triton_parity.validate.measure.int8_ranges import GAUSSIAN, HeldRanges
from triton_parity.validate.measure.resend import Pattern
from triton_parity.validate.reports.report import Check

_ADVICE = "Calibrate it again on 100 or more real samples, preprocessed as the model's inputs are."
_NEAR = 0.1  # A range ends at a number if it is within this fraction of it.
# The error lies in the weights if this share of it is left when no activation is rounded.
_IN_WEIGHTS = 0.7


def of_calibration(seen: Observations, failed: set[str]) -> str | None:
    """Return what the file was calibrated on, if its ranges explain the failed checks."""
    held = seen.int8.held if seen.int8 else None
    if held is None:
        return None
    shapes = (array.shape[1:] for array in seen.reference.first_batches[0].inputs.values())
    is_image = any(preprocessing.layout(shape) in ("CHW", "HWC") for shape in shapes)
    if failed & {int8.CLIPPING, int8.WIDTH}:
        cause = _fixed_scale(held, "pixels" if is_image else "values")
        cause = cause or _noise(held, failed) or _other_data(held, failed) or _too_narrow(held)
    elif int8.NOISE in failed or (int8.WEIGHTS not in failed and _clipping_may_explain(seen, held)):
        cause = _noise(held, failed) or _other_data(held, failed) or _too_narrow(held)
    else:
        return None
    return f"{cause} {_ADVICE}"


def _clipping_may_explain(seen: Observations, held: HeldRanges) -> bool:
    """It does not where the weights are off, or where sound ranges break the model too."""
    ordinary = [each.noise for each in seen.tolerances.values.values()]
    if any(each.simulation_broke and not each.is_simulated for each in ordinary):
        return False
    clipped = replace(held, on_data=held.with_worst).clipped.max()
    shares = (each.share_left for each in held.errors.values())
    return clipped > int8.CLIPPED_RMS and min(shares, default=0) < _IN_WEIGHTS


def _is_other(width: float) -> bool:
    return not 1 / int8.OTHER < width < int8.OTHER


def _fixed_scale(held: HeldRanges, what: str) -> str | None:
    first = held.ranges[0]
    lacks_negatives = first.low == 0 and held.clipped[0] > _NEAR
    if not (_is_other(held.widths[0]) or lacks_negatives):
        return None
    for top in (1, 255):
        if abs(first.high / top - 1) < _NEAR and first.low > -top * (1 + _NEAR):
            also = " Uniform noise, or -1..1, gives such a range too." if top == 1 else ""
            return f"Calibrated on {what} in 0..{top}: {held.describe(0)}.{also}"
    return None


def _noise(held: HeldRanges, failed: set[str]) -> str | None:
    if held.first_is_gaussian and _is_other(held.widths[0]):
        return f"Calibrated on noise: as for {GAUSSIAN}, {held.describe(0)}."
    name, ratio = held.nearest_noise() or ("", 0)
    # A mere likeness says nothing of ranges whose scale is wrong altogether.
    if ratio > int8.OTHER and int8.WIDTH not in failed:
        return (
            f"Calibrated on noise: {name} explains its ranges {ratio:.2g} times as well as these "
            f"data do. For one, {held.describe(int(np.abs(np.log(held.widths)).argmax()))}."
        )
    return None


def _other_data(held: HeldRanges, failed: set[str]) -> str | None:
    if int8.WIDTH not in failed and not _is_other(held.widths[0]):
        return None
    index = 0 if _is_other(held.widths[0]) else int(held.widths.argmax())
    return f"Calibrated on other data, or with other preprocessing: {held.describe(index)}."


def _too_narrow(held: HeldRanges) -> str:
    held = replace(held, on_data=held.with_worst)
    index = int(held.clipped.argmax())
    return (
        "Calibrated on too few samples, on unlike ones, or with a low percentile: "
        f"{held.describe(index)}. That cuts off {held.clipped[index]:.1%} of its rms."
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
    return errors is not None and errors.share_left < _IN_WEIGHTS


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
    if seen.tolerances.noises[output].simulation_broke:
        return (
            "INT8 itself is too coarse for this model: the reference also breaks on these data in "
            f"simulated INT8. Some layers must stay in FP32. Run: {diagnose}"
        )
    if errors is None or "typical-error" not in failed:
        return None
    if is_sound_in_floats(seen, output):
        return (
            "It rounds more than this model can bear: its ranges fit the data, and most of the "
            f"error goes when its activations are not rounded. Run: {diagnose}"
        )
    return (
        "Other weights, or too coarse a rounding of them: most of the error is left when the "
        "file's activations are not rounded. 8 bits with a scale for each channel are the finest."
    )
