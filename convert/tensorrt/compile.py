"""`convert trt`: hand the compile to a child process or a container, and publish what it made."""

import json
import logging
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from triton_parity.convert import lifecycle, publishing, variants
from triton_parity.convert.publishing import EditedConfig, Target
from triton_parity.convert.tensorrt import job as trt_job
from triton_parity.convert.tensorrt.job import EngineOptions, Job, Network
from triton_parity.core import files
from triton_parity.core.datasets.batches import DataSpec
from triton_parity.core.datasets.preprocessing import Preprocessing
from triton_parity.core.datasets.readers import Data, open_data
from triton_parity.core.errors import InputError, RefusedError, UnavailableError
from triton_parity.core.repository import manifest as manifests
from triton_parity.core.repository import store
from triton_parity.core.repository.store import Artifact, Repository
from triton_parity.core.triton import config as configs
from triton_parity.core.triton.serving_options import ServingOptions
from triton_parity.runtime.formats import tensorrt_engine
from triton_parity.serve import compose, converter_service
from triton_parity.serve.compose import Engine

log = logging.getLogger(__name__)

CHECK_SAMPLES = 256
WORKER = [sys.executable, "-m", "triton_parity.convert.tensorrt.worker"]
_ERRORS = {kind.exit_code: kind for kind in (RefusedError, InputError, UnavailableError)}


def trt_dry_run(
    parent: str = "pt",
    *,
    options: EngineOptions | None = None,
    repo: files.StrPath = store.DEFAULT,
) -> Network:
    """Run the real partitioner and converters, with no GPU, and publish nothing."""
    options = options or EngineOptions()
    original = variants.parent_of(Target(Repository(repo), ""), parent)
    with _job_folder(original, _job(original, "trt", options, dry_run=True)) as folder:
        return Network.from_json(run_job(folder, "embedded")["network"])


def trt(
    parent: str = "pt",
    *,
    name: str = "trt",
    options: EngineOptions | None = None,
    engine: Engine | None = None,
    data: Data | None = None,
    timing_cache: files.StrPath | None = None,
    force: bool = False,
    serving: ServingOptions | None = None,
    edited_config: EditedConfig = "refuse",
    repo: files.StrPath = store.DEFAULT,
) -> Artifact:
    """Compile a TensorRT engine, check it against its parent, and publish it.

    `engine` is the server that it is for: for compose it is built in the matching NGC image. If
    the input, the options and the hardware are unchanged, the version that is there is returned.
    """
    options, engine = options or EngineOptions(), engine or compose.default_engine()
    if engine == "compose":
        converter_service.require_supported_tag()
    target = Target.checked(repo, name, serving, edited_config)
    original = variants.parent_of(target, parent)
    if options.format == "plan" and engine == "embedded" and not compose.surrounding_tag():
        log.warning(
            "A plan needs NVIDIA's image to serve it, with the TensorRT that builds it here."
        )
    before = None if force else _same_build(target, original, options)
    job = _job(original, name, options, dry_run=False, before=before)
    cache = Path(timing_cache or files.cache_folder() / f"timing-{engine}-{compose.tag()}.cache")
    with _job_folder(original, job) as folder:
        _store_samples(original, job, data, folder)
        if cache.is_file():
            shutil.copyfile(cache, folder / trt_job.TIMING_CACHE)
        result = run_job(folder, engine)
        if before and result.get("skipped"):
            log.info("%s was built from the same model, options and hardware.", before)
            if serving and serving != ServingOptions():
                lifecycle.configure(name, serving, repo=repo)
            return target.repo.get(name)
        with suppress(OSError), files.replacing(cache) as temporary:
            shutil.copyfile(folder / trt_job.TIMING_CACHE, temporary)
        built_in = result["environment"]
        manifest = variants.derived(
            original,
            "tensorrt",
            job.signature,
            precision=options.precision,
            file=options.file,
            keep_fp32=options.keep_fp32,
            options={
                "flags": options.flags(),
                "tf32": options.tf32,
                "network": result["network"],
                "ngc_tag": compose.tag() if engine == "compose" else compose.surrounding_tag(),
                "environment": built_in,
            },
            libraries=manifests.library_versions() | built_in["libraries"],
            gpu=built_in["gpu"],
        )
        for each in tensorrt_engine.engines_in(folder / options.file)[:1]:
            log.info("It loads only in a server with %s.", each)
        return publishing.publish(target, folder / options.file, manifest, original)


def _same_build(target: Target, parent: Artifact, options: EngineOptions) -> Artifact | None:
    found = target.repo.find(target.name)
    old, new = found and found.manifest, parent.manifest
    if not (found and old and old.kind == "tensorrt" and old.parent and found.path.is_file()):
        return None
    same = (
        old.parent.sha256 == variants.digest(parent)
        and old.sha256 == files.sha256(found.path)
        and (old.keep_fp32, old.options["flags"]) == (options.keep_fp32, options.flags())
        and (old.signature.max_batch_size, old.labels)
        == (parent.config.max_batch_size, parent.labels)
        and (
            new is None or (old.preprocessing, old.signature) == (new.preprocessing, new.signature)
        )
    )
    return found if same else None


def _job(
    parent: Artifact,
    name: str,
    options: EngineOptions,
    *,
    dry_run: bool,
    before: Artifact | None = None,
) -> Job:
    signature = variants.call_signature(parent)
    options.batches(signature)
    if unbounded := [spec for spec in signature.inputs if -1 in spec.shape and not spec.bounds]:
        raise InputError(
            f"An engine needs bounds for the variable sizes of {unbounded[0]}.",
            f"Give them: convert trace {parent.path} --input-shape 3,32..512,32..512",
        )
    words = ["convert", "trt"]
    root = parent.repo.path
    for flag, value, default in (
        ("--repo", str(root), store.DEFAULT),
        ("--from", parent.name, "pt"),
        ("--name", name, "trt"),
    ):
        words += [flag, value] if value != default else []
    words += [word for module in options.keep_fp32 for word in ("--keep-fp32", module)]
    environment = before.manifest.options["environment"] if before and before.manifest else None
    return Job(signature, options, dry_run, shlex.join(words + options.flags()), environment)


@contextmanager
def _job_folder(parent: Artifact, job: Job) -> Iterator[Path]:
    with publishing.workspace() as folder:
        version = folder / "repository" / "pt" / "1"
        version.mkdir(parents=True)
        shutil.copyfile(parent.path, version / "model.pt")
        if parent.manifest:
            files.write_text(version / manifests.FILE, parent.manifest.render())
        config = configs.copy(parent.config)
        for stale in ("name", "version_policy", "default_model_filename"):
            config.ClearField(stale)
        files.write_text(version.parent / configs.FILE, configs.render(config))
        job.write(folder)
        yield folder


def _store_samples(parent: Artifact, job: Job, data: Data | None, folder: Path) -> None:
    if data is None:
        return
    steps = (parent.manifest.preprocessing if parent.manifest else None) or Preprocessing()
    wanted = DataSpec(job.signature, steps, limit=CHECK_SAMPLES, labelled=False)
    (folder / "samples").mkdir()
    dataset = open_data(data, wanted, allow_non_finite=True)
    for number, batch in enumerate(dataset.batches(CHECK_SAMPLES)):
        arrays: dict[str, Any] = batch.inputs
        np.savez(folder / "samples" / f"{number:04}.npz", **arrays)


def run_job(folder: Path, engine: Engine, *, echo: bool = False) -> dict[str, Any]:
    """Do the job in `folder`, and raise what the worker raised. `echo` shows its output."""
    Job.read(folder)
    result, output = folder / trt_job.RESULT, folder / "worker.log"
    result.unlink(missing_ok=True)
    if engine == "compose":
        status = converter_service.replay(folder)
    else:
        with output.open("wb") as file:
            sink = 2 if echo or log.isEnabledFor(logging.DEBUG) else file
            # From the job's folder, so that nothing in the user's own shadows a library.
            command = [*WORKER, str(folder.resolve())]
            status = subprocess.run(
                command, stdout=sink, stderr=sink, cwd=folder, check=False
            ).returncode
    if not result.exists():
        raise _crash(folder, status, engine, keep=not echo)
    found: dict[str, Any] = json.loads(result.read_text())
    if error := found.get("error"):
        raise _ERRORS[error["code"]](error["message"], error["hint"])
    return found


def _crash(folder: Path, status: int, engine: Engine, *, keep: bool) -> UnavailableError:
    output = folder / "worker.log"
    lines = output.read_text(errors="replace").splitlines()[-6:] if output.exists() else []
    how = f"signal {signal.Signals(-status).name}" if status < 0 else f"status {status}"
    if keep:
        (files.cache_folder() / "jobs").mkdir(parents=True, exist_ok=True)
        kept = tempfile.mkdtemp(dir=files.cache_folder() / "jobs")
        folder = shutil.copytree(folder, Path(kept), dirs_exist_ok=True)
    return UnavailableError(
        f"The compiler ended with {how}, and nothing was published."
        + "".join(f"\n  {line[:300]}" for line in lines),
        "To see it happen again: "
        f"{shlex.join(['convert', 'replay', str(folder), '--engine', engine])}",
    )
