"""`convert int8`: calibrating a model on data, and publishing it as an INT8 ONNX file."""

import logging
import math
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

from triton_parity.convert import onnx_variant, publishing, variants
from triton_parity.convert.publishing import EditedConfig, Target
from triton_parity.core import files, output_diff
from triton_parity.core.datasets import sample_hashes
from triton_parity.core.datasets.readers import Data, open_data, require_data
from triton_parity.core.errors import InputError, ModelError, RefusedError, listing
from triton_parity.core.precision import FP32, INT8
from triton_parity.core.repository import manifest as manifests
from triton_parity.core.repository import store
from triton_parity.core.repository.store import Artifact
from triton_parity.core.signature import Arrays
from triton_parity.core.triton.serving_options import ServingOptions
from triton_parity.runtime.formats.onnx import ONNX
from triton_parity.runtime.local import open_runner
from triton_parity.runtime.onnx import feeds, int8_plan, library, modules, quantize
from triton_parity.runtime.runner import Runner
from triton_parity.validate import data_flags
from triton_parity.validate.model_data import DataOptions, data_spec_for
from triton_parity.validate.tolerance.noise import ceiling

log = logging.getLogger(__name__)

_FEW_SAMPLES = 32
_CHECKED_BATCHES = 4


def int8(
    parent: str = "pt",
    *,
    name: str = "int8",
    data: Data | None = None,
    target: str = "cpu",
    keep_fp32: Sequence[str] = (),
    data_options: DataOptions | None = None,
    serving: ServingOptions | None = None,
    edited_config: EditedConfig = "refuse",
    repo: files.StrPath = store.DEFAULT,
) -> Artifact:
    """Calibrate a model on real samples, and publish it as an INT8 ONNX file.

    This gives no verdict, which needs other samples than these. Run `compare` next.

    Args:
        parent: The model to convert, as NAME or NAME:VERSION: a trace, or an FP32 ONNX file.
        name: The name to publish under.
        data: The samples to calibrate on: a path, or an iterable of samples or batches. Required.
        target: "cpu" for ONNX Runtime's integer kernels, or "tensorrt" for `convert trt`.
        keep_fp32: The modules whose operators stay in FP32.
        data_options: How to read the data. Without a limit, 256 samples are used.
        serving: Changes to the config.
        edited_config: What to do if the existing config was edited by hand.
        repo: The model repository.

    Raises:
        RefusedError: The model cannot be exported, or has no layer that INT8 could take over.
    """
    form = int8_plan.form_named(target)
    if data is None:
        raise InputError(
            "INT8 needs real samples to calibrate on. Random inputs would give it wrong ranges.",
            "Pass --data with a few hundred samples like those that the model will be sent.",
        )
    require_data(data)
    destination = Target.checked(repo, name, serving, edited_config)
    original = variants.checked_parent(destination, parent, allow_onnx=True)
    library.load("onnxruntime")
    reference = open_runner(original, "cpu", optimize=False)
    _require_fp32(original, reference)
    samples = _Samples(reference, data, data_options or DataOptions())
    batches = samples.read()
    first = next(batches)  # Data that do not fit fail here, before the slow export.
    manifest = variants.derive_manifest(
        original,
        "int8",
        variants.call_signature(original),
        precision=INT8.name,
        file=ONNX.filename,
        keep_fp32=tuple(keep_fp32),
        libraries=manifests.library_versions("onnx", "onnxscript", "onnxruntime"),
    )
    with publishing.workspace() as folder:
        source = original.path
        if not variants.is_onnx(original):
            source = folder / "fp32.onnx"
            onnx_variant.write_onnx(original, source)
        model = quantize.prepare(source)
        quantize.check_kept_names(model, keep_fp32)
        config = publishing.build_config(name, manifest, 1, None, original)
        unpublished = Artifact(name, 1, folder, config, manifest)
        log.info("Calibrating on %s.", samples.dataset.description)
        calibration = (feeds.of(unpublished, each) for each in chain([first], batches))
        quantizer = quantize.Quantizer(model, form, calibration)
        _report_layers(quantizer, original, keep_fp32)
        quantizer.write(unpublished.path, keep_fp32)
        _report_error(
            reference, unpublished, samples, _diagnose_command(destination, samples.words)
        )
        manifest = replace(manifest, options=_options(target, samples))
        return publishing.publish(destination, unpublished.path, manifest, original)


class _Samples:
    """Streams the calibration data once. Keeps each sample's hash, and the first few batches."""

    def __init__(self, reference: Runner, data: Data, options: DataOptions) -> None:
        limit = quantize.CALIBRATION_SAMPLES if options.limit is None else options.limit
        spec = replace(data_spec_for([reference], options), labelled=False, limit=limit)
        self.dataset = open_data(data, spec)
        self.path, self.words = data_flags.path_of(data), data_flags.words(data, options)
        self.hashes: list[str] = []
        self.first: list[Arrays] = []
        self._batch_size = min(reference.signature.batch_limit, quantize.CALIBRATION_BATCH_SIZE)

    def read(self) -> Iterator[Arrays]:
        for batch in self.dataset.batches(self._batch_size):
            self.hashes += sample_hashes.of(batch.inputs, batch.padding)
            if len(self.first) < _CHECKED_BATCHES:
                self.first.append(batch.inputs)
            yield batch.inputs
        if not self.hashes:
            raise InputError("The data hold no samples.")
        self.dataset.log_notes()
        if skipped := self.dataset.skipped:
            log.warning("Skipped %d unreadable file(s). The first: %s", len(skipped), skipped[0])
        if (count := len(set(self.hashes))) < _FEW_SAMPLES:
            log.warning(
                "Calibrating on only %d distinct sample(s). INT8 will clip whatever exceeds their "
                "ranges, so give it a few hundred.",
                count,
            )


def _require_fp32(parent: Artifact, reference: Runner) -> None:
    precision = reference.identity.provenance.precision or FP32.name
    if precision != FP32.name:
        made_from = parent.manifest.parent if parent.manifest else None
        raise InputError(
            f"{parent} is {precision.upper()}, and INT8 is made from an FP32 model.",
            f"Pass --from {made_from.name}." if made_from else "Pass the FP32 model as --from.",
        )


def _report_layers(quantizer: quantize.Quantizer, parent: Artifact, keep: Sequence[str]) -> None:
    """Say how much of the model is in INT8, and refuse a file in which nothing would be."""
    chosen = quantizer.layers_without(keep)
    if quantizer.layers and not chosen:
        raise InputError(
            "--keep-fp32 covers every layer, so nothing would be in INT8.", "Use: convert onnx"
        )
    if not chosen:
        raise RefusedError(
            f"{parent} has no layer that INT8 could take over: a convolution or a matrix product "
            "with FP32 weights and finite inputs, outside loops, branches and recurrent layers.",
            "Serve it in FP32 or FP16.",
        )
    total = quantizer.layer_count
    log.info("%d of %d layers with weights are in INT8.", len(chosen), total)
    if quantizer.unusable:
        names = listing(map(modules.name_of, quantizer.unusable))
        log.info("These stay in FP32, since they read masks or infinities: %s.", names)


def _report_error(reference: Runner, variant: Artifact, samples: _Samples, diagnose: str) -> None:
    """Run the file on a few samples. Refuse it if it cannot run, and warn if it is far off."""
    expected = [reference.run(each) for each in samples.first]
    try:
        runner = open_runner(variant, "cpu")
        actual = [runner.run(each) for each in samples.first]
    except (InputError, ModelError) as error:
        raise RefusedError(f"Nothing was published: {error.message}") from None
    differences = [
        output_diff.pooled_difference([a[name] for a in expected], [b[name] for b in actual])
        for name, values in expected[0].items()
        if values.dtype.kind == "f"
    ]
    error_share = max((each.relative_rms for each in differences if each.same_shape), default=0)
    if error_share > ceiling(INT8).rms:
        change = f"by {error_share:.0%}" if math.isfinite(error_share) else "to NaN or infinity"
        log.warning(
            "On its own calibration samples, INT8 changes this model's outputs %s. If `compare` "
            "fails it, find the layers to keep in FP32: %s",
            change,
            diagnose,
        )


def _diagnose_command(variant: Target, data_words: Sequence[str]) -> str:
    flags = [*data_words, *store.repo_flag(variant.repo.path)]
    return shlex.join(["validate", "diagnose", variant.name, *flags])


def _options(target: str, samples: _Samples) -> dict[str, object]:
    form = [] if target == int8_plan.CPU.name else ["--target", target]
    calibration = {"count": len(samples.hashes), "data": samples.path, "samples": samples.hashes}
    return {"target": target, "flags": [*samples.words, *form], "calibration": calibration}
