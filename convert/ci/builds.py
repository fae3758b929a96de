"""Bringing a model and its variants up to date in the repository.

The `convert` commands keep whatever an earlier version set and this call does not. Here only the
spec may count, so each conversion goes to an empty repository first, and is published from there.
"""

import logging
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from triton_parity.convert import publishing, variants
from triton_parity.convert.aoti_variant import aoti
from triton_parity.convert.capture.pipeline import trace
from triton_parity.convert.ci import build_records, source_files
from triton_parity.convert.ci.build_records import BuildRecord, hash_path, hash_value
from triton_parity.convert.ci.spec import ModelSpec, VariantSpec
from triton_parity.convert.fp16_variant import fp16
from triton_parity.convert.freezing import freeze
from triton_parity.convert.int8_variant import int8
from triton_parity.convert.onnx_variant import onnx
from triton_parity.convert.tensorrt.compile import trt
from triton_parity.core import files
from triton_parity.core.datasets import labels as label_files
from triton_parity.core.errors import InputError, ParityError
from triton_parity.core.repository.store import EXPORT, Artifact, Repository
from triton_parity.core.triton import config as configs
from triton_parity.core.triton.config import Config
from triton_parity.runtime.formats import aoti_package
from triton_parity.serve.compose import Engine
from triton_parity.validate.model_data import DataOptions

log = logging.getLogger(__name__)

_CONVERTERS = ("triton-parity", "torch")
_ONNX_CONVERTERS = ("onnx", "onnxscript", "onnxruntime")
_KINDS_FROM_EXPORT = ("trt", "onnx", "int8", "aoti")


@dataclass(frozen=True)
class Build:
    """An up-to-date version. `reason` says why it was converted, and is None if it was not."""

    artifact: Artifact
    reason: str | None


class _FreshTarget(publishing.Target):
    """A target that starts a new config, unless the old one has edits that are to be kept."""

    def base_config(self) -> tuple[Config | None, bool]:
        config, is_generated = super().base_config()
        return (None if is_generated else config), is_generated


def update_model(model: ModelSpec, repo: Repository) -> Build:
    """Trace the model, unless the served version was made from the same files and settings."""
    options = _trace_options(model)
    settings = _model_settings(model, options)
    reason = build_records.reason_to_convert(repo, model.name, settings)
    if reason is None:
        return Build(repo.get(model.name), None)
    log.info("Converting %s: %s.", model.name, reason)
    target = _FreshTarget.checked(repo.path, model.name, model.serving, model.edited_config)
    with _staging(repo) as staging:
        with source_files.recording() as read:
            staged = trace(
                model.source,
                name=model.name,
                data=_audit_data(model),
                columns=model.data_options.columns,
                label_column=model.data_options.label_column,
                trust_pickle=model.trust_pickle,
                repo=staging,
                **options,
            )
        artifact = _publish(staged, target)
    # Files that are gone were temporary.
    kept = {path: digest for path, digest in read.items() if path.exists()}
    libraries = source_files.libraries_of(os.fspath(model.source), kept)
    _record(artifact, settings, kept, [*libraries, *(["transformers"] if model.tokenizer else [])])
    return Build(artifact, reason)


def update_variant(
    model: ModelSpec, name: str, variant: VariantSpec, parent: Artifact, engine: Engine | None
) -> Build:
    """Make a variant, unless the served one was made from this parent with the same settings."""
    repo = parent.repo
    settings = _variant_settings(model, variant, parent)
    reason = build_records.reason_to_convert(repo, name, settings)
    if reason is None and variant.kind == "aoti":
        reason = aoti_package.why_not_here(aoti_package.read(repo.get(name).path))
    if reason is None:
        artifact = repo.get(name)
        if variant.kind != "trt":
            return Build(artifact, None)
        # Only the compiler can tell whether the GPU and its libraries are still the same.
        rebuilt = _make_variant(model, name, variant, engine, repo.path)
        if rebuilt.version == artifact.version:
            return Build(artifact, None)
        artifact, reason = rebuilt, "the GPU or its libraries changed"
    else:
        log.info("Converting %s: %s.", name, reason)
        target = _FreshTarget.checked(repo.path, name, variant.serving, model.edited_config)
        with _staging(repo) as staging:
            copy = shutil.copytree(parent.folder, staging / parent.name / parent.folder.name)
            shutil.copyfile(parent.folder.parent / configs.FILE, copy.parent / configs.FILE)
            staged = _make_variant(model, name, variant, engine, staging)
            artifact = _publish(staged, target, parent)
    _record(artifact, settings, {}, _ONNX_CONVERTERS if variant.kind in ("onnx", "int8") else ())
    return Build(artifact, reason)


def _trace_options(model: ModelSpec) -> dict[str, Any]:
    """Return the arguments of `trace` that decide what it publishes."""
    tokenizer = model.tokenizer and os.fspath(model.tokenizer)
    # These count only if they are set, so that a record from before they existed still holds.
    newer = {"submodule": model.submodule, "outputs": model.outputs, "tokenizer": tokenizer}
    return {key: value for key, value in newer.items() if value} | {
        "weights": model.weights,
        "input_shape": model.input_shape,
        "max_batch_size": model.max_batch_size,
        "labels": None if model.labels is None else label_files.resolve(model.labels),
        "preprocessing": model.preprocessing,
        "embed_preprocessing": model.embed_preprocessing,
        "arguments": model.arguments,
        "weights_key": model.weights_key,
        "ignore_weights": model.ignore_weights,
        "pretrained": model.pretrained,
        "serving": model.serving,
        "export": model.export and any(each.kind in _KINDS_FROM_EXPORT for each in model.variants),
    }


def _model_settings(model: ModelSpec, options: Mapping[str, Any]) -> dict[str, str]:
    """Hash each option, and the content of each file that the spec names."""
    source = os.fspath(model.source)
    values = {key.replace("_", "-"): value for key, value in options.items()}
    values["serving options"] = values.pop("serving")
    values["arguments"] = {key: repr(value) for key, value in model.arguments.items()}
    values["source"] = source
    if model.preprocessing and model.preprocessing.sample_rate is None:  # As older records have it.
        steps = vars(model.preprocessing)
        values["preprocessing"] = {key: steps[key] for key in steps if key != "sample_rate"}
    for given in model.depends_on:
        if not files.as_path(given, "dependency").exists():
            raise InputError(f"'{model.name}' depends on {given}, which does not exist.")
    named = (_source_path(source), model.weights, model.tokenizer, *model.depends_on)
    for given in filter(None, named):
        path = files.as_path(given, "source")
        # The key may be an option's too, so both values count.
        values[path.as_posix()] = [values.get(path.as_posix()), hash_path(path)]
    return {key: hash_value(value) for key, value in values.items()}


def _variant_settings(model: ModelSpec, variant: VariantSpec, parent: Artifact) -> dict[str, str]:
    values: dict[str, object] = {
        parent.name: [parent.version, build_records.hash_published(parent)],
        "kind": variant.kind,
        "precision": variant.precision,
        "keep-fp32": variant.keep_fp32,
        "engine options": variant.engine_options,
        "serving options": variant.serving,
    }
    if variant.kind == "int8":
        data = hash_path(files.as_path(_calibration_data(model, variant), "data"))
        values |= {"target": variant.target, "calibration data": [data, _reading(model)]}
    return {key: hash_value(value) for key, value in values.items()}


def _calibration_data(model: ModelSpec, variant: VariantSpec) -> files.StrPath:
    if data := variant.calibration or model.data:
        return data
    raise InputError(
        f"An int8 variant is calibrated on real inputs, and '{model.name}' has no data.",
        "Set 'data' in the variant's table, or in the model's.",
    )


def _reading(model: ModelSpec) -> DataOptions:
    """Return how a conversion reads data. The model's limit and labels are for the comparison."""
    return replace(model.data_options, limit=None, labels=None)


def _source_path(source: str) -> str:
    """Return the part of a source that may be a file or a folder on this machine."""
    where, _, name = source.rpartition(":")
    if where.endswith(".py"):
        return where
    return name if where == "hf" else source


def _audit_data(model: ModelSpec) -> files.StrPath | None:
    """Return the data for a conversion's own checks, which cannot be told to skip preprocessing."""
    return None if model.data_options.preprocessed else model.data


def _make_variant(
    model: ModelSpec, name: str, variant: VariantSpec, engine: Engine | None, repo: Path
) -> Artifact:
    shared: dict[str, Any] = {
        "name": name,
        "serving": variant.serving,
        "edited_config": model.edited_config,
        "repo": repo,
    }
    if variant.kind == "fp16":
        return fp16(model.name, keep_fp32=variant.keep_fp32, **shared)
    if variant.kind == "freeze":
        return freeze(model.name, **shared)
    if variant.kind == "int8":
        calibration = _calibration_data(model, variant)
        if calibration == model.data:
            log.warning(
                "%s is calibrated on some of the samples that it is judged on. Give the variant "
                "'data' of its own.",
                name,
            )
        return int8(
            model.name,
            data=calibration,
            data_options=_reading(model),
            target=variant.target,
            keep_fp32=variant.keep_fp32,
            **shared,
        )
    if variant.kind in ("onnx", "aoti"):
        convert = onnx if variant.kind == "onnx" else aoti
        return convert(
            model.name,
            precision=variant.precision,
            keep_fp32=variant.keep_fp32,
            data=model.data,
            data_options=_reading(model),
            **shared,
        )
    keep_fp32 = (*variant.engine_options.keep_fp32, *variant.keep_fp32)
    return trt(
        model.name,
        options=replace(variant.engine_options, keep_fp32=keep_fp32),
        engine=engine,
        data=_audit_data(model),
        data_options=_reading(model),
        timing_cache=variant.timing_cache,
        **shared,
    )


@contextmanager
def _staging(repo: Repository) -> Iterator[Path]:
    """Yield the path of an empty repository. An error that names it names `repo` instead."""
    with files.temporary_folder() as folder:
        staging = folder / "staging"
        try:
            yield staging
        except ParityError as error:
            error.message = error.message.replace(str(staging), str(repo.path))
            error.hint = error.hint.replace(str(staging), str(repo.path))
            raise


def _publish(
    staged: Artifact, target: publishing.Target, parent: Artifact | None = None
) -> Artifact:
    assert staged.manifest is not None
    serving = target.serving
    if variants.is_cpu_only(staged):
        serving = replace(serving, device="cpu")
    export = staged.folder / EXPORT
    return publishing.publish(
        replace(target, serving=serving),
        staged.path,
        staged.manifest,
        parent,
        beside=[export] if export.exists() else [],
        processor=staged.processor,
    )


def _record(
    artifact: Artifact, settings: dict[str, str], read: Mapping[Path, str], libraries: Sequence[str]
) -> None:
    record = BuildRecord(
        version=artifact.version,
        published=build_records.hash_published(artifact),
        settings=settings,
        files={Path(os.path.relpath(path)).as_posix(): digest for path, digest in read.items()},
        libraries=build_records.installed_versions((*_CONVERTERS, *libraries)),
        folder=str(Path.cwd()),
    )
    build_records.save(artifact.repo, artifact.name, record)
