"""`convert trt`: running the compile in a child process or a container, and publishing it."""

import json
import logging
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from triton_parity.convert import config_editing, publishing, variants
from triton_parity.convert.exporting import stored
from triton_parity.convert.publishing import EditedConfig, Target
from triton_parity.convert.tensorrt import onnx_parent
from triton_parity.convert.tensorrt.job import (
    FP16_GRAPH,
    TIMING_CACHE,
    EngineOptions,
    Job,
    JobResult,
    Network,
)
from triton_parity.core import files
from triton_parity.core.datasets.readers import Data, open_data
from triton_parity.core.errors import InputError, UnavailableError
from triton_parity.core.repository import manifest as manifests
from triton_parity.core.repository import model_files, store
from triton_parity.core.repository.manifest import Manifest
from triton_parity.core.repository.store import Artifact, Repository
from triton_parity.core.signature import Signature, TensorSpec
from triton_parity.core.triton import config as configs
from triton_parity.core.triton import input_bounds
from triton_parity.core.triton.serving_options import ServingOptions
from triton_parity.runtime.formats import tensorrt_engine
from triton_parity.runtime.runner import Provenance
from triton_parity.serve import compile_in_container, compose
from triton_parity.serve.compose import Engine
from triton_parity.validate.model_data import DataOptions, data_spec_from

log = logging.getLogger(__name__)

CHECK_SAMPLES = 256
WORKER = [sys.executable, "-m", "triton_parity.convert.tensorrt.worker"]
_WORKER_LOG = "worker.log"
_STDERR = 2


def trt_dry_run(
    parent: str = "pt", *, options: EngineOptions | None = None, repo: files.StrPath = store.DEFAULT
) -> Network:
    """Make TensorRT's network with no GPU, and report on it.

    That takes Torch-TensorRT's partitioner and converters, or for an ONNX parent TensorRT's parser.

    Args:
        parent: The model to convert, as NAME or NAME:VERSION.
        options: The options that the engine would be built with.
        repo: The model repository. Nothing is published to it.
    """
    options = options or EngineOptions()
    original = variants.checked_parent(Target(Repository(repo), ""), parent, allow_onnx=True)
    job = replace(_make_job(original, "trt", options), dry_run=True)
    with _job_folder(original, job) as folder:
        network = run_job(folder, "embedded").network
    assert network is not None
    return network


def trt(
    parent: str = "pt",
    *,
    name: str = "trt",
    options: EngineOptions | None = None,
    engine: Engine | None = None,
    data: Data | None = None,
    data_options: DataOptions | None = None,
    timing_cache: files.StrPath | None = None,
    force: bool = False,
    serving: ServingOptions | None = None,
    edited_config: EditedConfig = "refuse",
    repo: files.StrPath = store.DEFAULT,
) -> Artifact:
    """Compile a TensorRT engine, check it against its parent, and publish it.

    If the model, the options and the hardware are unchanged, the existing version is returned.

    Args:
        parent: The model to convert, as NAME or NAME:VERSION.
        name: The name to publish under.
        options: The options to build the engine with.
        engine: The server to build for. For "compose", the build runs in the matching NGC image.
        data: Samples for the check against the parent. By default, random inputs.
        data_options: How to read the data.
        timing_cache: The file for TensorRT's kernel timings. By default, in the user's cache.
        force: Compile even if nothing has changed.
        serving: Changes to the config.
        edited_config: What to do if the existing config was edited by hand.
        repo: The model repository.
    """
    options = options or EngineOptions()
    engine = engine or compose.default_engine()
    if engine == "compose":
        compile_in_container.require_supported_tag()
    target = Target.checked(repo, name, serving, edited_config)
    original = variants.checked_parent(target, parent, allow_onnx=True)
    job = _make_job(original, name, options)
    options = job.options
    if job.onnx_precision:
        onnx_parent.require_runs(original)
    if options.format == "plan" and engine == "embedded" and not compose.surrounding_tag():
        log.warning("To serve a plan, use an NVIDIA image with this machine's TensorRT version.")
    previous = None if force else _matching_build(target, original, options)
    if previous and previous.manifest:
        job = replace(job, unchanged_in=previous.manifest.options["environment"])
    cache = Path(timing_cache or files.cache_folder() / f"timing-{engine}-{compose.tag()}.cache")
    with _job_folder(original, job) as folder:
        _save_samples(original, job, data, data_options or DataOptions(), folder)
        if cache.is_file():
            shutil.copyfile(cache, folder / TIMING_CACHE)
        result = run_job(folder, engine)
        if result.skipped:
            log.info("Not compiling: %s has the same model, options and hardware.", previous)
            if serving and serving != ServingOptions():
                config_editing.configure(name, serving, repo=repo)
            return target.repo.get(name)
        with suppress(OSError), files.replacing(cache) as temporary:
            shutil.copyfile(folder / TIMING_CACHE, temporary)
        manifest = _engine_manifest(original, job, result, engine)
        if engines := tensorrt_engine.engines_in(folder / options.file):
            log.info("The engine loads only in a server with %s.", engines[0])
        return publishing.publish(target, folder / options.file, manifest, original)


def _engine_manifest(parent: Artifact, job: Job, result: JobResult, engine: Engine) -> Manifest:
    assert result.network is not None and result.environment is not None
    # An INT8 engine has its parent's ranges, and so was calibrated on the same samples.
    parent_options = parent.manifest.options if parent.manifest else {}
    inherited = {key: parent_options[key] for key in ("calibration",) if key in parent_options}
    return variants.derive_manifest(
        parent,
        "tensorrt",
        job.signature,
        precision=job.precision,
        file=job.options.file,
        keep_fp32=job.options.keep_fp32,
        options=inherited
        | {
            "route": result.network.route,
            "flags": job.options.flags(),
            "tf32": job.options.tf32,
            "network": json.loads(json.dumps(result.network.to_json())),  # Lists, as when read.
            "ngc_tag": compose.tag() if engine == "compose" else compose.surrounding_tag(),
            "environment": result.environment,
        },
        libraries=manifests.library_versions() | result.environment["libraries"],
        gpu=result.environment["gpu"],
    )


def _matching_build(target: Target, parent: Artifact, options: EngineOptions) -> Artifact | None:
    """Return the served engine, if it is intact and was built from this parent and options."""
    served = target.repo.find(target.name)
    if served is None or served.manifest is None or not served.path.is_file():
        return None
    old, new = served.manifest, parent.manifest
    if new and (old.preprocessing, old.signature) != (new.preprocessing, new.signature):
        return None
    same = (
        old.kind == "tensorrt"
        and old.parent is not None
        and old.parent.sha256 == variants.parent_sha256(parent)
        and old.sha256 == files.sha256(served.path)
        and (old.keep_fp32, old.options["flags"]) == (options.keep_fp32, options.flags())
        and old.signature.max_batch_size == parent.config.max_batch_size
        and old.labels == parent.labels
    )
    return served if same else None


def _make_job(parent: Artifact, name: str, options: EngineOptions) -> Job:
    signature = variants.call_signature(parent)
    options.batches(signature)  # Raises if --opt-batch is out of range.
    if unbounded := [spec for spec in signature.inputs if -1 in spec.shape and not spec.bounds]:
        raise InputError(
            f"An engine needs bounds for the variable sizes of {unbounded[0]}.",
            _bounds_hint(parent, unbounded),
        )
    _warn_of_unlimited_batch(parent, signature)
    words = ["convert", "trt", *store.repo_flag(parent.repo.path)]
    if parent.name != "pt":
        words += ["--from", parent.name]
    if name != "trt":
        words += ["--name", name]
    for module in options.keep_fp32:
        words += ["--keep-fp32", module]
    command = shlex.join(words + options.flags())
    if not variants.is_onnx(parent):
        return Job(signature, options, command=command)
    options, precision = onnx_parent.settle(parent, options)
    return Job(signature, options, command=command, onnx_precision=precision)


def _warn_of_unlimited_batch(parent: Artifact, signature: Signature) -> None:
    """A config with no batching may still begin its `dims` with a batch of any size."""
    with_batch = {spec.name for spec in signature.inputs if spec.batch_axis}
    if not signature.max_batch_size and any(
        each.name in with_batch and configs.model_dims(each)[:1] == (-1,)
        for each in parent.config.input
    ):
        log.warning(
            "%s takes batches of any size, and an engine needs a limit, so it will take one sample "
            "at a time. For more, set max_batch_size in that config, and drop the first of each "
            "`dims`.",
            parent,
        )


def _bounds_hint(parent: Artifact, unbounded: Sequence[TensorSpec]) -> str:
    if not variants.is_onnx(parent):
        return f"Give them: convert trace {parent.path} --input-shape 3,32..512,32..512"
    examples = [replace(spec, bounds=((1, 512),) * spec.shape.count(-1)) for spec in unbounded]
    text = json.dumps(input_bounds.to_text(examples))
    return (
        f"Add them to {parent.folder.parent / configs.FILE}, with your own in place of 1 and 512: "
        f'parameters {{ key: "{input_bounds.KEY}" value {{ string_value: {text} }} }}'
    )


@contextmanager
def _job_folder(parent: Artifact, job: Job) -> Iterator[Path]:
    with publishing.workspace() as folder:
        version = folder / "repository" / "pt" / "1"
        version.mkdir(parents=True)
        for name, source in _parent_files(parent, job).items():
            (version / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, version / name)
        if job.needs_fp16_graph:
            (folder / FP16_GRAPH).parent.mkdir()
            onnx_parent.write_fp16(parent, job.options.keep_fp32, folder / FP16_GRAPH)
        if parent.manifest:
            files.write_text(version / manifests.FILE, parent.manifest.render())
        config = configs.copy(parent.config)
        for stale in ("name", "version_policy", "default_model_filename"):
            config.ClearField(stale)
        files.write_text(version.parent / configs.FILE, configs.render(config))
        job.write(folder)
        yield folder


def _parent_files(parent: Artifact, job: Job) -> dict[str, Path]:
    """Return the files that the worker reads, by their paths in the version's folder."""
    if job.onnx_precision:
        return model_files.data_files(parent.path) | {model_files.ONNX_FILE: parent.path}
    export = stored.file_of(parent, job.signature)
    return {"model.pt": parent.path} | ({store.EXPORT: export} if export else {})


def _save_samples(
    parent: Artifact, job: Job, data: Data | None, options: DataOptions, folder: Path
) -> None:
    if data is None:
        return
    data_spec = data_spec_from(job.signature, [Provenance.of(parent)], options)
    data_spec = replace(data_spec, limit=CHECK_SAMPLES, labelled=False)
    (folder / "samples").mkdir()
    dataset = open_data(data, data_spec, allow_non_finite=True)
    for number, batch in enumerate(dataset.batches(CHECK_SAMPLES)):
        arrays: dict[str, Any] = batch.inputs
        np.savez(folder / "samples" / f"{number:04}.npz", **arrays)
    dataset.log_notes()


def run_job(folder: Path, engine: Engine, *, echo: bool = False) -> JobResult:
    """Run the job in `folder`, and raise what the worker raised. `echo` shows its output."""
    job = Job.read(folder)  # Report a damaged job before starting a process for it.
    (folder / JobResult.FILE).unlink(missing_ok=True)
    status = (
        compile_in_container.replay(folder, onnx=bool(job.onnx_precision))
        if engine == "compose"
        else _run_worker(folder, echo)
    )
    if not (folder / JobResult.FILE).exists():
        raise _crash_error(folder, status, engine, keep=not echo)
    result = JobResult.read(folder)
    if result.error:
        raise result.error.to_exception()
    return result


def _run_worker(folder: Path, echo: bool) -> int:
    with (folder / _WORKER_LOG).open("wb") as file:
        sink = _STDERR if echo or log.isEnabledFor(logging.DEBUG) else file
        # Run in the job's folder, so that no file in the user's folder shadows a library.
        command = [*WORKER, str(folder.resolve())]
        return subprocess.run(command, stdout=sink, stderr=sink, cwd=folder, check=False).returncode


def _crash_error(folder: Path, status: int, engine: Engine, *, keep: bool) -> UnavailableError:
    """Describe a worker that left no result. With `keep`, save its job for `convert replay`."""
    output = folder / _WORKER_LOG
    lines = output.read_text(errors="replace").splitlines() if output.exists() else []
    how = f"signal {signal.Signals(-status).name}" if status < 0 else f"status {status}"
    if keep:
        jobs = files.cache_folder() / "jobs"
        jobs.mkdir(parents=True, exist_ok=True)
        folder = shutil.copytree(folder, Path(tempfile.mkdtemp(dir=jobs)), dirs_exist_ok=True)
    tail = "".join(f"\n  {line[:300]}" for line in lines[-6:])
    return UnavailableError(
        f"The compiler ended with {how}, and nothing was published.{tail}",
        f"To see it happen again: convert replay {shlex.quote(str(folder))} --engine {engine}",
    )
