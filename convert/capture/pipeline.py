"""`convert trace`: from a model as its owner has it to a published TorchScript file."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from triton_parity.convert import publishing
from triton_parity.convert.publishing import EditedConfig, Target
from triton_parity.core import files
from triton_parity.core.datasets import labels as label_files
from triton_parity.core.datasets import preprocessing as pixels
from triton_parity.core.datasets.batches import DataSpec
from triton_parity.core.datasets.preprocessing import Preprocessing
from triton_parity.core.datasets.readers import Data, open_data
from triton_parity.core.errors import InputError, first_line, listing
from triton_parity.core.repository import store
from triton_parity.core.repository.manifest import Manifest
from triton_parity.core.repository.store import Artifact
from triton_parity.core.signature import Signature, TensorSpec
from triton_parity.core.triton.serving_options import ServingOptions
from triton_parity.runtime.formats.torchscript import weights_digest

if TYPE_CHECKING:
    from torch import nn

    from triton_parity.convert.capture.input_shapes import Declared, Shape
    from triton_parity.runtime.sources.flatten_io import Call
    from triton_parity.runtime.sources.hubs import Loaded

log = logging.getLogger(__name__)

MAX_BATCH_SIZE = 65_536


def trace(
    source: "files.StrPath | nn.Module",
    *,
    weights: files.StrPath | None = None,
    input_shape: "Shape | Sequence[Shape] | None" = None,
    name: str = "pt",
    max_batch_size: int | None = None,
    labels: files.StrPath | Sequence[str] | None = None,
    preprocessing: Preprocessing | None = None,
    embed_preprocessing: bool | None = None,
    data: Data | None = None,
    arguments: Mapping[str, Any] | None = None,
    weights_key: str | None = None,
    ignore_weights: Sequence[str] = (),
    pretrained: bool = True,
    trust_pickle: bool = False,
    serving: ServingOptions | None = None,
    edited_config: EditedConfig = "refuse",
    repo: files.StrPath = store.DEFAULT,
) -> Artifact:
    """Publish a TorchScript file that equals the model, or raise RefusedError.

    What is left at None comes from the source if it is pretrained, then from the version that
    `name` has now. A module that is passed in is used in place, and put back as it was.
    """
    target = Target.checked(repo, name, serving, edited_config)
    before = _readable(target)
    earlier = before.manifest if before else None
    if max_batch_size is None:
        max_batch_size = before.config.max_batch_size if before else 0
    if not 0 <= max_batch_size <= MAX_BATCH_SIZE:
        raise InputError(f"--max-batch-size lies in 0..{MAX_BATCH_SIZE}, not {max_batch_size}.")
    limit = max(max_batch_size, 1)
    labels = None if labels is None else label_files.resolve(labels)

    from triton_parity.convert.capture import (
        audit,
        file_checks,
        fused_attention,
        input_shapes,
        test_inputs,
        trace_or_script,
    )
    from triton_parity.runtime.jit import script_io
    from triton_parity.runtime.sources import load, restore_model

    parsed = input_shapes.parse(input_shape) if input_shape else None
    origin = load.Source(
        os.fspath(source) if isinstance(source, os.PathLike) else source,
        Path(weights).expanduser() if weights else None,
        weights_key,
        arguments or {},
        pretrained,
        trust_pickle,
        (ignore_weights,) if isinstance(ignore_weights, str) else tuple(ignore_weights),
    )
    with load.opened(origin) as loaded, publishing.workspace() as folder:
        same_source = earlier is not None and earlier.source.get("name") == origin.name
        if origin.from_hub and not same_source:
            earlier = None
        stored = _stored_inputs(earlier) if earlier else ()
        batch_dims = earlier.options.get("batch_dims") if earlier else None
        parsed = parsed or input_shapes.parse(
            stored or loaded.inputs or input_shapes.DEFAULT_SHAPE, batch_dims
        )
        unused = restore_model.Snapshot(loaded.model)
        call = input_shapes.settle(loaded.model, _with_defaults(parsed, loaded), limit)
        steps = _preprocessing(preprocessing, earlier, loaded, call)
        if embed_preprocessing is None:
            embed_preprocessing = bool(earlier and earlier.options.get("embed_preprocessing"))
        if embed_preprocessing:
            call = _embedding(call, steps)
        dataset = None
        if data is not None:
            wanted = DataSpec(
                Signature(call.served, ()), steps or Preprocessing(), tuple(labels or ())
            )
            wanted = replace(wanted, limit=test_inputs.DATA_SAMPLES, labelled=False)
            dataset = open_data(data, wanted, allow_non_finite=True)
        subject = audit.Subject(loaded.model, call)
        pads, listed = test_inputs.pad_ids(loaded.model), test_inputs.listed_sizes(loaded.model)
        tried = list(test_inputs.probes(call.served, limit, dataset, pads, listed))
        log.info("Auditing the model on %d probes.", len(tried))
        signature, expected = audit.examine(subject, tried, max_batch_size)
        fused_attention.require_same_answers(subject, expected)
        classes = _labels(labels, earlier, loaded, signature)
        file = folder / "model.pt"
        kind = trace_or_script.Capture(
            subject, limit, expected, file, unused, loaded.script
        ).write()
        module, example = script_io.load(file), test_inputs.example(call.served, limit)
        file_checks.require_input_is_read(module, [spec.name for spec in call.served])
        cpu_only = file_checks.cpu_only_operators(module)
        target = _placed(target, cpu_only, before)
        if script_io.default_device() != "cpu" and not _stays_on_cpu(target, before):
            file_checks.require_runs_on(script_io.default_device(), file, example)
        manifest = Manifest(
            kind,
            signature,
            precision=file_checks.precision(module, example),
            weights_sha256=weights_digest(file),
            source=origin.describe(),
            preprocessing=steps,
            labels=classes,
            options=call.to_options() | {"probes": len(expected), "cpu_only": bool(cpu_only)},
        )
        return publishing.publish(target, file, manifest)


def _placed(target: Target, cpu_only: Sequence[str], before: Artifact | None) -> Target:
    """Serve a file with CPU-only operators on the CPU, and let its successor off again."""
    options = target.serving
    if cpu_only and (options.device == "gpu" or options.gpus):
        raise InputError(
            f"The model uses {listing(cpu_only, 3)}, which PyTorch runs on the CPU only.",
            "Drop --device and --gpus, or convert the model as it was before quantization.",
        )
    if cpu_only:
        log.info(
            "The model uses %s, which PyTorch runs on the CPU only, so its config has KIND_CPU.",
            listing(cpu_only, 3),
        )
        return replace(target, serving=replace(options, device="cpu"))
    was_cpu_only = before and before.manifest and before.manifest.options.get("cpu_only")
    if was_cpu_only and not (options.device or options.gpus):
        return replace(target, serving=replace(options, device="auto"))
    return target


def _stays_on_cpu(target: Target, before: Artifact | None) -> bool:
    if target.serving.device or target.serving.gpus:
        return target.serving.device == "cpu"
    groups = before.config.instance_group if before else ()
    return bool(groups) and all(group.kind == group.KIND_CPU for group in groups)


def _readable(target: Target) -> Artifact | None:
    try:
        return target.repo.find(target.name)
    except InputError as error:
        log.warning("The settings of '%s' are not kept: %s", target.name, first_line(error))
        return None


def _stored_inputs(manifest: Manifest) -> tuple[TensorSpec, ...]:
    return tuple(map(TensorSpec.from_json, manifest.options.get("inputs", ())))


def _side(spec: TensorSpec) -> int | None:
    order = pixels.layout(spec.shape)
    return (
        None if order is None or -1 in spec.shape else max(spec.shape[order.index(k)] for k in "HW")
    )


def _with_defaults(parsed: list["Declared"], loaded: "Loaded") -> list["Declared"]:
    """A shape given for a pretrained model keeps what else the source knows of that input."""
    known = {spec.name: spec for spec in loaded.inputs}
    if len(parsed) == 1 and len(known) > 1 and not parsed[0].spec.name:
        parsed = [replace(parsed[0], spec=replace(parsed[0].spec, name=name)) for name in known]
    merged = []
    for at, each in enumerate(parsed):
        spec = each.spec
        own = known.get(spec.name) or (
            loaded.inputs[at] if not spec.name and at < len(known) else None
        )
        if own is not None:
            dtype = own.dtype if spec.dtype == "FP32" else spec.dtype
            spec = replace(spec, name=own.name, dtype=dtype, values=spec.values or own.values)
        merged.append(replace(each, spec=spec))
    return merged


def _preprocessing(
    given: Preprocessing | None, earlier: Manifest | None, loaded: "Loaded", call: "Call"
) -> Preprocessing | None:
    stored = (earlier.preprocessing if earlier else None) or loaded.preprocessing
    spec = call.inputs[0]
    before = _stored_inputs(earlier) if earlier and earlier.preprocessing else loaded.inputs
    if stored and before and (old := _side(before[0])) and (new := _side(spec)):
        # Keep the ratio of crop to resize at another input size.
        resize, crop = (
            sizes and tuple(round(size * new / old) for size in sizes)
            for sizes in (stored.resize, stored.crop)
        )
        stored = replace(stored, resize=resize, crop=crop)
    if given is None or given == Preprocessing():
        return stored if len(call.inputs) == 1 and pixels.layout(spec.shape) else None
    steps = given.over(stored)
    images = [each for each in call.inputs if pixels.layout(each.shape)]
    if not images:
        raise InputError(
            f"Preprocessing is for images, and the model takes {listing(call.inputs)}."
        )
    steps.check(pixels.geometry(images[0])[0])
    return steps


def _embedding(call: "Call", steps: Preprocessing | None) -> "Call":
    if len(call.inputs) > 1 or steps is None or steps.mean is None:
        raise InputError(
            "--embed-preprocessing needs a model with one image input, and its normalisation.",
            "Pass --mean and --std, or '--mean none'.",
        )
    return replace(call, pixels=steps)


def _labels(
    given: Sequence[str] | None, earlier: Manifest | None, loaded: "Loaded", signature: Signature
) -> tuple[str, ...]:
    kept = earlier.labels if earlier else ()
    classes = tuple(given) if given is not None else kept or loaded.labels
    if not classes or publishing.labelled_output(signature, len(classes)):
        return classes
    indexes = any("INT" in spec.dtype for spec in signature.outputs)
    binary = len(classes) == 2 and signature.outputs[0].shape in ((), (1,))
    if given is not None and (indexes or binary):
        return classes
    problem = (
        f"There are {len(classes)} labels, and the model returns {listing(signature.outputs)}."
    )
    if given is not None:
        raise InputError(problem, "Give one name for each class, and no heading in a text file.")
    if kept:
        log.warning("%s They were not kept; pass --labels.", problem)
    return ()
