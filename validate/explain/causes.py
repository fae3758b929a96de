"""Naming a recognisable cause for a failure."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np

from triton_parity.core.datasets import batches, preprocessing
from triton_parity.core.errors import ParityError, listing
from triton_parity.core.signature import Array
from triton_parity.runtime.runner import Runner, rows, run_all
from triton_parity.validate.measure import metrics, output_kinds
from triton_parity.validate.measure.data_pass import Side
from triton_parity.validate.reports.report import Check, Exhibit
from triton_parity.validate.tolerance.estimate import Noise

_BATCHING = {"alone", "batch-sizes", "positions", "concurrent"}


def _explains(before: Array, after: Array) -> bool:
    """Whether an explanation leaves a small part of the error."""
    return bool(np.linalg.norm(after) < 0.2 * np.linalg.norm(before))


def recognise(
    reference: Runner,
    side: Side,
    checks: Sequence[Check],
    noises: Mapping[str, Noise],
    classes: Sequence[str],
) -> Iterator[str]:
    for name, tally in side.tallies.items():
        failed = {check.name for check in checks if check.failed and check.output == name}
        if not failed or tally.kind == output_kinds.DISCRETE:
            continue
        pool = [
            e for e in side.first if name in e.found and e.sample.form == side.first[0].sample.form
        ]
        pool = [e for e in pool if e.found[name].shape == pool[0].found[name].shape]
        cause = _structural(side, name, failed, noises[name])
        if cause is None and pool:
            cause = _in_values(pool, name, tally.kind, classes) or _in_inputs(reference, pool, name)
        if cause := cause or _by_spread(side, name, checks, noises[name]):
            yield f"{name}: {cause}" if len(side.tallies) > 1 else cause


def _structural(side: Side, name: str, failed: set[str], noise: Noise) -> str | None:
    tally = side.tallies[name]
    manifest = side.model.identity.manifest
    diagnose = (
        "Run: validate diagnose "
        f"{manifest.parent.name if manifest and manifest.parent else 'REFERENCE'}"
    )
    if tally.series("broken reference").any():
        return "The reference itself gives NaN or infinity. Check the data and its weights."
    if broken := int(tally.series("broken").sum()):
        return (
            f"Overflow: NaN or infinity on {broken} sample(s), as when a value passes 65504. "
            f"{diagnose}"
        )
    if (
        "repeated" in failed
        and not tally.borrowed
        and not failed >= _BATCHING - {"positions", "batch-sizes"}
    ):
        return "The same request gets different answers: the model keeps state between calls."
    if tally.borrowed and failed & _BATCHING:
        return "Rows mixed: some samples get the answer of another row of their batch."
    if failed & (_BATCHING | {"repeated"}):
        return (
            "A sample's answer changes with its batch or from call to call: rows mixed, BatchNorm "
            "or dropout left in training mode, state kept between calls, or a size baked in."
        )
    if noise.twin_broke:
        return (
            "Overflow, underflow or amplified rounding: the reference's own FP16 twin breaks on "
            f"these data too. {diagnose}"
        )
    return None


def _in_values(pool: Sequence[Exhibit], name: str, kind: str, classes: Sequence[str]) -> str | None:
    expected, found = (
        metrics.flat(np.concatenate([getattr(each, side)[name] for each in pool])).astype("f8")
        for side in ("expected", "found")
    )
    error = found - expected
    if _explains(error, found - output_kinds.softmax(expected)):
        if kind == "probabilities":
            return "Softmax twice: the reference already returns probabilities."
        return "Softmax inside: it returns probabilities, so a client would apply softmax twice."
    if kind == "probabilities" and _explains(error, output_kinds.softmax(found) - expected):
        return "Softmax missing: it returns logits where the reference returns probabilities."
    factor = float((expected * found).sum() / max((expected**2).sum(), 1e-300))
    if _explains(error, found - factor * expected):
        return f"Outputs scaled by {factor:.4g}."
    if 1 < expected.shape[1] <= 4096 and len(pool) > 1:
        source = (np.square(expected).sum(0)[None] - 2 * found.T @ expected).argmin(1)
        if len(set(source)) == len(source) and _explains(error, found - expected[:, source]):
            names = classes if len(classes) == len(source) else range(len(source))
            moved = [f"{names[at]} holds {names[to]}" for at, to in enumerate(source) if at != to]
            return f"Classes permuted: {listing(moved, 4)}."
    if len(pool) > 3 and _explains(error, error - error.mean(0)):
        return "Outputs shifted by a constant, as by a bias that was lost or added twice."
    if (found.astype("f4").view("u4") & 0xFFFF == 0).all() and found.any():
        return (
            "Every output is a BF16 number: it computes in BF16, "
            "which is 8 times coarser than FP16."
        )
    return None


def _in_inputs(reference: Runner, pool: Sequence[Exhibit], name: str) -> str | None:
    batch = batches.join([each.sample for each in pool[:4]])
    expected, found = (
        np.concatenate([getattr(e, s)[name] for e in pool[:4]]) for s in ("expected", "found")
    )
    for key, array in batch.inputs.items():
        order = preprocessing.layout(array.shape[1:])
        if order in ("CHW", "HWC"):
            with suppress(ParityError):
                flipped = {
                    **rows(batch.inputs, slice(None)),
                    key: np.flip(array, order.index("C") + 1),
                }
                answer = run_all(reference, flipped)[name]
                if answer.shape == found.shape and _explains(found - expected, found - answer):
                    return "Channels reversed: it answers as the reference does for BGR."
    return None


def _by_spread(side: Side, name: str, checks: Sequence[Check], noise: Noise) -> str | None:
    tally = side.tallies[name]
    limits = {check.name: check.limit or 0 for check in checks if check.output == name}
    far = int((tally.series("worst") > limits["worst-error"]).sum())
    usual = float(np.sqrt(np.median(tally.series("square"))))
    if far and usual <= limits["typical-error"]:
        return (
            f"Only {far} of {tally.count} samples are far off: an overflow, "
            "a clamp or a branch that depends on the data."
        )
    if usual > limits["typical-error"] and noise.typical:
        return (
            f"Most samples are off, by {usual / noise.typical:.3g} times the noise of "
            "the precision: other weights, other preprocessing inside the model, or a coarser "
            "precision."
        )
    return None
