"""The child process of `convert trt`: `python -m triton_parity.convert.tensorrt.worker JOB`."""

import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from triton_parity.convert.exporting import programs, unsupported
from triton_parity.convert.tensorrt import build, library, network, onnx_network
from triton_parity.convert.tensorrt.job import (
    FP16_GRAPH,
    TIMING_CACHE,
    Job,
    JobResult,
    Network,
    WorkerError,
)
from triton_parity.core.datasets import synthetic
from triton_parity.core.errors import ParityError, RefusedError, UnavailableError, listing
from triton_parity.core.precision import FP32, TF32, precision_named
from triton_parity.core.repository import store
from triton_parity.core.repository.manifest import Manifest
from triton_parity.core.repository.store import Artifact, Repository
from triton_parity.core.signature import Arrays
from triton_parity.runtime.jit import script_io
from triton_parity.runtime.local import ModuleRunner, open_runner
from triton_parity.validate import DataOptions, Policy, compare


def _require_tools(job: Job) -> None:
    flavour, gpu = library.flavour(), torch.cuda.is_available()
    if job.dry_run and job.onnx_precision:
        if onnx_network.library_name() is None:
            raise UnavailableError(
                "A dry run needs TensorRT-RTX, or regular TensorRT and a GPU.",
                "Run: pip install tensorrt-rtx",
            )
        return
    if job.dry_run:
        if flavour is None or (flavour == "regular" and not gpu):
            raise UnavailableError(
                "A dry run with no GPU needs Torch-TensorRT's RTX flavour.",
                "Run, in an environment without torch-tensorrt: pip install torch-tensorrt-rtx",
            )
        return
    in_image = f"{job.command} --engine compose"
    if not gpu:
        fp16 = (
            "" if job.onnx_precision else ", and `convert fp16` shows what FP16 does to the numbers"
        )
        raise UnavailableError(
            "Building a TensorRT engine needs an NVIDIA GPU, and torch sees none.",
            f"On the GPU that will serve it, run: {job.command}\n"
            f"Here, `{job.command} --dry-run` checks the network{fp16}.",
        )
    if flavour is None:
        raise UnavailableError(
            "Torch-TensorRT is not installed.",
            f"Run: pip install torch-tensorrt && {job.command}\nOr in NVIDIA's image: {in_image}",
        )
    if flavour == "rtx":
        raise UnavailableError(
            "Only Torch-TensorRT's RTX flavour is installed, and Triton cannot load its engines.",
            f"Run in NVIDIA's image: {in_image}\nOr: pip uninstall torch-tensorrt-rtx && "
            f"pip install torch-tensorrt && {job.command}",
        )


def _test_inputs(job: Job, folder: Path, count: int) -> Iterator[Arrays]:
    """Yield the user's samples or random ones, then the smallest, largest and a middle shape."""
    stored = sorted(folder.glob("samples/*.npz"))
    for path in stored:
        with np.load(path) as arrays:
            yield dict(arrays)
    inputs = job.signature.inputs
    if not stored:
        yield synthetic.random_inputs(inputs, max(count, 32))
    if any(-1 in spec.shape for spec in inputs):
        for fractions in ((0,), (1,), (0.7, 0.4)):
            yield synthetic.random_inputs(inputs, count, seed=1, fractions=fractions)


def verify(
    engine: Callable[..., Any], device: str, parent: Artifact, job: Job, folder: Path
) -> None:
    """Compare the engine with its parent at the smallest, the optimal and the largest batch."""
    options, lock = job.options, threading.Lock()

    def one_at_a_time(*inputs: torch.Tensor) -> Any:
        with lock:
            return engine(*inputs)

    manifest = Manifest("tensorrt", job.signature, job.precision, keep_fp32=options.keep_fp32)
    artifact = replace(parent, manifest=manifest)
    precision = TF32.name if job.precision == FP32.name and options.tf32 else job.precision
    reference = open_runner(parent, "cpu")
    for size in sorted(set(options.batches(job.signature))):
        limit = size if job.signature.max_batch_size else 0
        signature = replace(job.signature, max_batch_size=limit)
        candidate = ModuleRunner(one_at_a_time, signature, "the engine", device)
        candidate.identity = replace(candidate.identity, artifact=artifact)
        report = compare(
            reference,
            [candidate],
            data=_test_inputs(job, folder, size),
            data_options=DataOptions(preprocessed=True),
            policy=Policy(precision=precision),
        )
        (result,) = report.candidates
        if failed := [check for check in result.checks if check.failed]:
            checks = listing(f"{c.name} {c.value_text} {c.detail}".strip() for c in failed)
            raise RefusedError(
                f"In batches of up to {size}, the engine is not the same model: {checks}.",
                " ".join(result.causes) or "`validate diagnose` finds the layers to keep in FP32.",
            )


def _refuse_unsupported(report: Network, job: Job) -> None:
    if not report.is_refused(job.options):
        return
    problem = "TensorRT cannot convert all of this model"
    if not report.exported:
        problem = "The model could not be exported"
    lines = unsupported.lines(report.unsupported)
    raise RefusedError(f"{problem}:{lines}", report.advice(job.options))


def _export(parent: Artifact, job: Job, *, use_export: bool) -> Any:
    precision, keep = precision_named(job.options.precision), job.options.keep_fp32
    program = programs.program_of(
        parent,
        job.signature,
        precision,
        keep,
        opt_batch=job.options.opt_batch,
        use_export=use_export,
    )
    return build.on_gpu(program) if torch.cuda.is_available() else program


def _dry_run(parent: Artifact, job: Job) -> Network:
    """The routes spell some operators differently, so TensorRT may take only the converter's."""
    try:
        report = _dry_run_of_route(parent, job, use_export=True)
    except Exception:  # Torch-TensorRT's passes can raise anything.
        if not (parent.folder / store.EXPORT).exists():
            raise
        traceback.print_exc()
        return _dry_run_of_route(parent, job, use_export=False)
    if report.route != "export" or not report.is_refused(job.options):
        return report
    converted = _dry_run_of_route(parent, job, use_export=False)
    return report if converted.is_refused(job.options) else converted


def _dry_run_of_route(parent: Artifact, job: Job, *, use_export: bool) -> Network:
    signature, options = job.signature, job.options
    try:
        program = _export(parent, job, use_export=use_export)
        route = programs.route_of(program)
        report = network.dry_run(program, signature, options, build=job.dry_run)
        report = replace(report, route=route)
    except unsupported.UnsupportedError as error:
        report = Network(options.batches(signature), unsupported=error.operators)
    if report.unsupported:
        root = script_io.load(parent.path).original_name
        named = (replace(each, module=each.module or root) for each in report.unsupported)
        report = replace(report, unsupported=tuple(named))
    network.check_precision(report, signature, options)
    return report


def _build_and_verify(parent: Artifact, job: Job, folder: Path) -> Network:
    signature, options = job.signature, job.options
    preview = _dry_run(parent, job)
    _refuse_unsupported(preview, job)
    file = folder / options.file
    with network.recording() as recorder:
        # Export again, because the dry run consumed the program's weights.
        program = _export(parent, job, use_export=preview.route == "export")
        build.build(program, signature, options, file, folder / TIMING_CACHE)
    report = recorder.network(options.batches(signature), list(preview.unsupported))
    report = replace(report, route=preview.route)
    if not report.engines:
        raise RefusedError("Torch-TensorRT built no engine for this model.")
    network.check_precision(report, signature, options)
    if options.format == "plan":
        network.check_bindings(report, signature)
    verify(build.load(file, signature, options), build.DEVICE, parent, job, folder)
    return report


def _parse(parent: Artifact, job: Job, folder: Path) -> onnx_network.Parsed:
    parsed = onnx_network.Parsed(folder / FP16_GRAPH if job.needs_fp16_graph else parent.path, job)
    onnx_network.check_precision(parsed.report, job)
    return parsed


def _dry_run_from_onnx(parent: Artifact, job: Job, folder: Path) -> Network:
    parsed = _parse(parent, job, folder)
    if parsed.report.unsupported:
        return parsed.report
    try:
        parsed.build()
    except UnavailableError as error:
        return replace(parsed.report, not_built=f"{error.message}\n{error.hint}")
    return parsed.report


def _build_from_onnx_and_verify(parent: Artifact, job: Job, folder: Path) -> Network:
    parsed, file = _parse(parent, job, folder), folder / job.options.file
    _refuse_unsupported(parsed.report, job)
    file.write_bytes(parsed.build(folder / TIMING_CACHE))
    verify(build.load(file, job.signature, job.options), build.DEVICE, parent, job, folder)
    return parsed.report


def _run(folder: Path) -> JobResult:
    job = Job.read(folder)
    _require_tools(job)
    parent = Repository(folder / "repository").get("pt")
    if job.dry_run and job.onnx_precision:  # This needs no Torch-TensorRT.
        return JobResult(network=_dry_run_from_onnx(parent, job, folder))
    library.import_library()
    if job.dry_run:
        return JobResult(network=_dry_run(parent, job))
    environment = build.environment()
    if environment == job.unchanged_in:
        return JobResult(skipped=True)
    make = _build_from_onnx_and_verify if job.onnx_precision else _build_and_verify
    return JobResult(network=make(parent, job, folder), environment=environment)


def main(folder: Path) -> None:
    try:
        result = _run(folder)
    except ParityError as error:
        result = JobResult(error=WorkerError(error.exit_code, error.message, error.hint))
    result.write(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
