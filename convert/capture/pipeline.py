"""`convert trace`: the steps from a PyTorch model to a published TorchScript file."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from triton_parity.convert import publishing
from triton_parity.convert.capture import input_shapes
from triton_parity.convert.capture.input_shapes import Shape
from triton_parity.convert.capture.settings import GivenOptions, TraceSettings, kept_submodule
from triton_parity.convert.exporting import stored
from triton_parity.convert.publishing import EditedConfig, Target
from triton_parity.core import files
from triton_parity.core.datasets.labels import resolve as resolve_labels
from triton_parity.core.datasets.preprocessing import Preprocessing
from triton_parity.core.datasets.processor import Processor
from triton_parity.core.datasets.readers import Data
from triton_parity.core.datasets.tables import remembered
from triton_parity.core.errors import InputError, UnavailableError, first_line, listing
from triton_parity.core.repository import store
from triton_parity.core.repository.manifest import Manifest
from triton_parity.core.repository.store import Artifact
from triton_parity.core.triton.serving_options import ServingOptions
from triton_parity.runtime.formats.torchscript import weights_digest

if TYPE_CHECKING:
    from torch import nn

    from triton_parity.convert.capture.audit import EagerModel, Expectation

log = logging.getLogger(__name__)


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
    export: bool = True,
    serving: ServingOptions | None = None,
    edited_config: EditedConfig = "refuse",
    repo: files.StrPath = store.DEFAULT,
    submodule: str | None = None,
    outputs: Sequence[str] | None = None,
    tokenizer: files.StrPath | None = None,
    columns: Sequence[str] = (),
    label_column: str | None = None,
) -> Artifact:
    """Convert a model to TorchScript, check that its outputs are the same, and publish it.

    If `input_shape`, `max_batch_size`, `labels`, `preprocessing` or `embed_preprocessing` is None,
    it comes from the current version of `name`, else from the source, else from its default.

    Args:
        source: `file.py:name`, `package.module:name`, `torchvision:name`, `timm:name`, `hf:id`, a
            model file, or a module. A module is used in place, and restored afterwards.
        weights: A state dict, checkpoint or safetensors file to load into the model.
        input_shape: The shape of one sample, or a list with one shape for each input, such as
            `"tokens=1..128:int64"`. The default is 3,32,32.
        name: The model's name in the repository.
        max_batch_size: The largest batch to serve. The default, 0, is one sample per request.
        labels: The class names, or a file that lists them.
        preprocessing: How an image becomes the model's input.
        embed_preprocessing: Whether the file normalises images itself, and so takes uint8 pixels.
        data: Real samples to add to the generated test inputs.
        arguments: Keyword arguments for the class or function that `source` names.
        weights_key: The key under which a checkpoint holds the weights.
        ignore_weights: Glob patterns for the checkpoint's extra keys, which are left out.
        pretrained: Whether to download a hub model's weights.
        trust_pickle: Whether to unpickle files that hold more than tensors. This can run code.
        export: Whether to also store a `torch.export` program, for TensorRT, ONNX and AOTInductor
            to start from. The trace is published whether or not that works.
        serving: Instances, dynamic batching and other settings for the config.
        edited_config: Whether to "refuse", "keep" or "replace" a config that was edited by hand.
        repo: The model repository's folder.
        submodule: The dotted path of the part to convert, such as `model.encoder`. The default
            is the current version's part, if it has the same source. "none" is the whole model.
        outputs: The names of the outputs to serve, in order. The default is the current version's
            choice. An empty list, or "all", is every output.
        tokenizer: A hub model's id or a folder, whose tokenizer is stored with the version. The
            default is the current version's, else the source's. "none" stores none.
        columns: The headings of the columns to read, if `data` is a file of rows.
        label_column: The heading of that file's column of labels, or "none".

    Raises:
        RefusedError: The model is unsafe to serve, or no TorchScript file equals it.
        InputError: An option or a file is wrong.
    """
    target = Target.checked(repo, name, serving, edited_config)
    previous = _previous_version(target)
    given = GivenOptions(
        max_batch_size=max_batch_size,
        labels=None if labels is None else resolve_labels(labels),
        inputs=input_shapes.parse(input_shape) if input_shape else None,
        preprocessing=preprocessing,
        embed_preprocessing=embed_preprocessing,
        outputs=None if outputs is None else _as_tuple(outputs),
    )

    from triton_parity.convert.capture import (
        audit,
        audit_inputs,
        file_checks,
        fused_attention,
        stored_processor,
    )
    from triton_parity.convert.capture.trace_or_script import Capture, Method
    from triton_parity.runtime.sources import load, parts, random_weights, restore_model
    from triton_parity.runtime.sources.hugging_face import tokenizers

    origin = load.Source(
        name=os.fspath(source) if isinstance(source, os.PathLike) else source,
        weights=Path(weights).expanduser() if weights else None,
        weights_key=weights_key,
        arguments=arguments or {},
        pretrained=pretrained,
        trusted=trust_pickle,
        ignore_weights=_as_tuple(ignore_weights),
    )
    part = kept_submodule(previous, origin) if submodule is None else submodule
    origin = replace(origin, submodule=None if part in ("", "none") else part)
    vocabulary = None if tokenizer is None else os.fspath(tokenizer)
    with load.open_model(origin) as loaded, publishing.workspace() as folder:
        initial_state = restore_model.Snapshot(loaded.model)
        if origin.submodule:
            origin = replace(origin, submodule=parts.full_path(loaded.whole, origin.submodule))
        if vocabulary is not None:
            loaded = stored_processor.with_tokenizer(loaded, vocabulary)
        settings = TraceSettings.resolve(given, previous, origin, loaded)
        call, limit = settings.call, settings.batch_limit
        processor, vocabulary = stored_processor.save(
            loaded, vocabulary, settings.kept_from, call.served, folder
        )
        for topic, note in loaded.notes.items():
            if topic != tokenizers.NOTE or (processor is None and tokenizer is None):
                log.warning("%s", note)

        model = audit.EagerModel(loaded.model, call)
        if data is not None:
            remembered.forget(folder)  # A retrained model may take its columns in another order.
        dataset = settings.open_data(
            data,
            audit_inputs.DATA_SAMPLES,
            processor=processor,
            task=loaded.task,
            columns=_as_tuple(columns),
            label_column=label_column,
        )
        tests = list(audit_inputs.for_model(loaded.model, call.served, limit, dataset))
        if dataset:
            dataset.log_notes()
            if dataset.headings:
                processor = remembered.save(dataset.headings, folder)
        with restore_model.restoring(loaded.model):  # It may cache what it computes from NaN.
            random_weights.warn_if_used(loaded, call, [t.arrays for t in tests if not t.optional])
        signature, expected = audit.check_model(model, tests, settings.max_batch_size)
        fused_attention.require_same_answers(model, expected)
        served = [spec.name for spec in signature.outputs]
        kinds = {name: kind for name, kind in loaded.output_kinds.items() if name in served}
        classes = settings.labels_for(signature, kinds)

        file = folder / "model.pt"
        capture = Capture(model, limit, expected, file, initial_state, script=loaded.script)
        method = capture.write()

        saved = file_checks.SavedFile(file, capture.example)
        saved.require_input_is_read()
        cpu_only = saved.cpu_only_operators()
        target = _with_device(target, cpu_only, previous)
        if not _is_served_on_cpu(target, previous):
            saved.require_runs_on_gpu()

        manifest = Manifest(
            kind=method.value,
            signature=signature,
            precision=saved.precision().name,
            weights_sha256=weights_digest(file),
            source=origin.describe(),
            preprocessing=settings.preprocessing,
            labels=classes,
            task=loaded.task if kinds or not loaded.output_kinds else None,
            output_kinds=kinds,
            options=call.to_options()
            | {"probes": len(expected), "cpu_only": bool(cpu_only)}
            | ({"tokenizer": vocabulary} if vocabulary else {}),
        )
        del saved  # Its copy of the weights makes room for the export's.
        has_source = method is not Method.IMPORTED
        if export and has_source and not cpu_only:
            return _publish_with_export(target, file, manifest, model, expected, processor)
        return publishing.publish(target, file, manifest, processor=processor)


def _as_tuple(names: Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _publish_with_export(
    target: Target,
    file: Path,
    manifest: Manifest,
    model: "EagerModel",
    expected: "list[Expectation]",
    processor: Processor | None,
) -> Artifact:
    """Publish the trace, with an export if one passes the audit and there is room for it."""
    from triton_parity.convert.capture import audited_export

    exported = file.with_name(store.EXPORT)
    if audited_export.write(model, manifest, expected, exported):
        options = manifest.options | {stored.SHA256: files.sha256(exported)}
        try:
            return publishing.publish(
                target,
                file,
                replace(manifest, options=options),
                beside=[exported],
                processor=processor,
            )
        except UnavailableError as error:
            log.info("Publishing again without the export. %s", error.message)
            exported.unlink()
    return publishing.publish(target, file, manifest, processor=processor)


def _previous_version(target: Target) -> Artifact | None:
    try:
        return target.repo.find(target.name)
    except InputError as error:
        log.warning("The settings of '%s' are not kept: %s", target.name, first_line(error))
        return None


def _with_device(target: Target, cpu_only: Sequence[str], previous: Artifact | None) -> Target:
    """Pin a file with CPU-only operators to the CPU. Undo that pin for a version without any."""
    options = target.serving
    if cpu_only:
        reason = f"The model uses {listing(cpu_only, 3)}, which PyTorch runs on the CPU only"
        if options.device == "gpu" or options.gpus:
            hint = "Drop --device and --gpus, or convert the model as it was before quantization."
            raise InputError(f"{reason}.", hint)
        log.info("%s, so its config has KIND_CPU.", reason)
        return replace(target, serving=replace(options, device="cpu"))
    was_cpu_only = previous and previous.manifest and previous.manifest.options.get("cpu_only")
    if was_cpu_only and not (options.device or options.gpus):
        return replace(target, serving=replace(options, device="auto"))
    return target


def _is_served_on_cpu(target: Target, previous: Artifact | None) -> bool:
    if target.serving.device or target.serving.gpus:
        return target.serving.device == "cpu"
    groups = previous.config.instance_group if previous else ()
    return bool(groups) and all(group.kind == group.KIND_CPU for group in groups)
