"""The search behind `validate diagnose` for INT8: the few layers that must stay in FP32."""

import bisect
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from triton_parity.core import files
from triton_parity.core.datasets.batches import Batch, rebatch
from triton_parity.core.errors import InputError, listing
from triton_parity.core.precision import INT8
from triton_parity.core.repository.manifest import Manifest
from triton_parity.core.repository.store import Artifact
from triton_parity.runtime.formats.onnx import ONNX
from triton_parity.runtime.local import as_served
from triton_parity.runtime.onnx import feeds, modules, quantize
from triton_parity.runtime.onnx.int8_plan import Form
from triton_parity.runtime.onnx.int8_rounding import Style
from triton_parity.runtime.onnx.sensitivity import Sensitivity
from triton_parity.runtime.runner import Runner
from triton_parity.validate import keep_fp32_search, onnx_graph
from triton_parity.validate.reports.report import CandidateResult
from triton_parity.validate.tolerance.noise import ceiling

log = logging.getLogger(__name__)

# Each layer is tried on about this many samples, taken from all over the data.
_TRIAL_SAMPLES = 32
# Each attempt keeps enough layers to bring the error under this share of what breaks a model.
_BUDGETS = (0.7, 0.5, 0.3, 0.15, 0.05)


@dataclass(frozen=True)
class LayerReading:
    """How much INT8 in one module's layers hurts."""

    module: str  # Its path, or a node's name if the file names no module.
    # The outputs' relative rms error with only this module in INT8: on ordinary samples or, if it
    # is larger there, on the worst samples of a failed attempt.
    error: float


def search(
    original: Artifact,
    reference: Runner,
    form: Form,
    calibration: Sequence[Batch],
    batches: Sequence[Batch],
) -> tuple[tuple[LayerReading, ...], tuple[str, ...] | None]:
    """Return a reading for each layer, and what to keep in FP32, or None if nothing helps.

    The answer is one with which a real INT8 file has passed the real `compare` on `batches`.
    """
    original = as_served(original)
    size = min(reference.signature.batch_limit, quantize.CALIBRATION_BATCH_SIZE)
    with files.temporary_folder() as folder:
        source = onnx_graph.of(original, batches[0].inputs, folder)
        model = quantize.prepare(source.path)
        samples = [feeds.of(source, each.inputs) for each in rebatch(calibration, size)]
        quantizer = quantize.Quantizer(model, form, samples)
        if not quantizer.layers:
            raise InputError(f"{original} has no layer that INT8 could take over.")
        sensitivity = Sensitivity(model, Style(form.weights, symmetric=not form.for_cpu), samples)
        log.info("Measuring what INT8 does to each of %d layers.", len(sensitivity.names))
        sensitivity.add([feeds.of(source, each.inputs) for each in _spread(batches, size)])
        # A trace's own forward() is not a module, so its layers cannot be kept in FP32.
        named = {modules.module_of(layer) for layer in quantizer.layers}
        optional = [name for name in sensitivity.names if source is original or name in named]

        keep: tuple[str, ...] = ()
        for budget in (*_BUDGETS, None):
            log.info("Trying with %d of them in FP32.", len(keep))
            result = _judge(reference, source, quantizer, keep, batches)
            if result.verdict == "pass":
                return _readings(sensitivity), keep
            log.info("That fails: %s.", listing({each.name: 0 for each in result.failed_checks}))
            if budget is None or len(keep) == len(optional):
                break
            # They may be of a size that the data lack, at which other layers break.
            if worst := list(rebatch((each.sample for each in result.evidence.worst), size)):
                sensitivity.add([feeds.of(source, each.inputs) for each in worst])
            keep = _choose(sensitivity, optional, budget * ceiling(INT8).rms, len(keep) + 1)
            if not quantizer.layers_without(keep):
                break
    return _readings(sensitivity), None


def _readings(sensitivity: Sensitivity) -> tuple[LayerReading, ...]:
    return tuple(LayerReading(name, sensitivity.alone(name)) for name in sensitivity.names)


def _spread(batches: Sequence[Batch], size: int) -> list[Batch]:
    step = max(sum(map(len, batches)) // _TRIAL_SAMPLES, 1)
    return list(rebatch(islice(rebatch(batches, 1), 0, step * _TRIAL_SAMPLES, step), size))


def _choose(
    sensitivity: Sensitivity, optional: Sequence[str], allowed: float, at_least: int
) -> tuple[str, ...]:
    """Return the fewest of the worst modules that leave an error of `allowed`, in their order."""
    ranked = sorted(optional, key=sensitivity.alone, reverse=True)

    def is_enough(count: int) -> bool:
        return sensitivity.error(set(sensitivity.names) - set(ranked[:count])) <= allowed

    count = bisect.bisect(range(len(ranked)), False, lo=at_least, key=is_enough)
    return tuple(name for name in optional if name in ranked[:count])


def _judge(
    reference: Runner,
    source: Artifact,
    quantizer: quantize.Quantizer,
    keep: tuple[str, ...],
    batches: Sequence[Batch],
) -> CandidateResult:
    manifest = Manifest("int8", reference.signature, INT8.name, ONNX.filename, keep_fp32=keep)
    config = onnx_graph.config_for(source)
    with files.temporary_folder() as folder:
        trial = Artifact("int8", 1, folder, config, manifest)
        quantizer.write(trial.path, keep)
        candidate = keep_fp32_search.open_unsaved(trial)
        return keep_fp32_search.compare_unsaved(reference, candidate, batches).candidates[0]
