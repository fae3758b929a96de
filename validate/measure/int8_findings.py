"""What an INT8 candidate's file and manifest show, beyond its answers."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from triton_parity.core.datasets import sample_hashes
from triton_parity.core.datasets.batches import Batch, Dataset
from triton_parity.core.errors import InputError, ParityError
from triton_parity.core.precision import INT8
from triton_parity.core.signature import Arrays, Signature
from triton_parity.runtime.onnx import saturation
from triton_parity.runtime.onnx.int8_form import Int8Form
from triton_parity.runtime.runner import Identity
from triton_parity.validate.measure import int8_file, int8_ranges
from triton_parity.validate.measure.data_pass import CandidateRun
from triton_parity.validate.measure.extreme_samples import ExtremeSamples
from triton_parity.validate.measure.int8_ranges import HeldRanges, NotHeldError


@dataclass(frozen=True)
class Int8Findings:
    form: Int8Form | None = None  # None if there is no ONNX file to read.
    held: HeldRanges | None = None
    not_held: str = ""  # Why `held` is None.
    calibration_samples: int = 0  # How many of the compared samples it was calibrated on.
    layers_that_saturate: int = 0  # On an x86 CPU without VNNI.


class Int8Inspection:
    """Follows one candidate through a comparison. It finds nothing unless that one is quantised."""

    def __init__(self, reference: Identity, candidate: Identity) -> None:
        precisions = [each.provenance.precision for each in (reference, candidate)]
        # Against an INT8 reference, the question is not how well it was calibrated.
        self._applies = precisions[0] != INT8.name == precisions[1]
        self._candidate = candidate
        self._file = int8_file.find(candidate) if self._applies else None
        manifest = self._file.artifact.manifest if self._file else None
        calibration = manifest.options.get("calibration") if manifest else None
        is_known = isinstance(calibration, dict) and isinstance(calibration.get("samples"), list)
        self._hashes = set(map(str, calibration["samples"])) if calibration and is_known else set()
        self._seen_before = 0
        self._extremes = ExtremeSamples()

    def require_real(self, dataset: Dataset) -> None:
        """On noise the verdict would be upside down: honest ranges clip it, and its own do not."""
        has_ranges = self._applies and (self._file is None or self._file.form.has_ranges)
        if has_ranges and dataset.generated:
            raise InputError(
                f"{self._candidate} is INT8, which cannot be judged on random inputs: its ranges "
                "fit only data like those that it was calibrated on.",
                "Pass --data, with other samples than those of the calibration.",
            )

    def see(self, batch: Batch, answer: Arrays) -> None:
        if self._file and self._file.form.has_ranges:
            self._extremes.add(batch, answer)
        if self._hashes:
            hashes: Sequence[str] = sample_hashes.of(batch.inputs, batch.padding)
            self._seen_before += sum(each in self._hashes for each in hashes)

    def findings(self, reference: Signature, run: CandidateRun) -> Int8Findings | None:
        if not self._applies or run.error or not run.first_samples:
            return None
        file = self._file
        if file is None:
            return Int8Findings(
                not_held="no ONNX file of it could be read from the local repository"
            )
        found = Int8Findings(file.form, calibration_samples=self._seen_before)
        if file.artifact is self._candidate.artifact and self._candidate.device != "gpu":
            with suppress(ParityError):
                count = saturation.layers_at_risk(file.artifact.path, file.artifact.config)
                found = replace(found, layers_that_saturate=count)
        if not file.form.has_ranges:
            return replace(found, not_held="it has no ranges from a calibration")
        try:
            held = int8_ranges.hold(file, reference, run, self._extremes.samples)
            return replace(found, held=held)
        except NotHeldError as reason:
            return replace(found, not_held=str(reason))
