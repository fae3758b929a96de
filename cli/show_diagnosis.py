"""Printing what `validate diagnose` found in an ONNX file, and in INT8."""

import math

from triton_parity.cli import console, show
from triton_parity.core.precision import FP16, INT8
from triton_parity.validate import Diagnosis

_SHOWN_LAYERS = 8  # Besides those that are kept in FP32.


def diagnosis(result: Diagnosis) -> None:
    if result.compared:
        _comparison(result)
    if result.precision == FP16.name:
        show.diagnosis(result)
    elif result.precision == INT8.name:
        _int8(result)
    elif result.generated_data:
        console.say("Warning:", "The inputs were random; real ones may differ. Pass --data.")


def _comparison(result: Diagnosis) -> None:
    compared = result.compared
    assert compared is not None
    on = f"{compared.reference} on {result.samples:,} samples"
    if not compared.failed_checks:
        console.say(f"{compared.candidate} matches {on}.")
    else:
        console.say(
            f"{compared.candidate} fails against {on}: {', '.join(compared.failed_checks)}."
        )
        for cause in compared.causes:
            console.say(f"  {cause}")
        if compared.parting:
            console.say(f"They first part at {compared.parting}.")
        else:
            console.say("No one layer was found at which they part by more than rounding explains.")
    if result.precision:
        console.say()


def _int8(result: Diagnosis) -> None:
    kept = result.keep_fp32 or ()
    others = sorted((x for x in result.layers if x.module not in kept), key=lambda x: -x.error)
    shown = [x for x in result.layers if x.module in kept or x in others[:_SHOWN_LAYERS]]
    count = f"{len(shown)} of {len(result.layers)} layers"
    console.say(f"{result.model} in INT8, on {result.samples:,} samples; showing {count}:")
    rows = [
        (
            each.module,
            f"{each.error:.2%}" if math.isfinite(each.error) else "not finite",
            "keep in FP32" if each.module in kept else "",
        )
        for each in shown
    ]
    console.table(("Layer", "Output error with only it in INT8", ""), rows)
    console.say()
    if result.keep_fp32 is None:
        console.say("Found no set of layers to keep in FP32 that makes `compare` pass in INT8.")
    elif kept:
        console.say(f"With {len(kept)} of them kept in FP32, `compare` passes:")
    else:
        console.say("Calibrated on this data, INT8 passes with no layer kept in FP32:")
    for command in result.commands:
        console.say(f"  {command}")
    console.say(result.caveat)
