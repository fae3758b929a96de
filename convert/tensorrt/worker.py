"""The child process of `convert trt`: `python -m triton_parity.convert.tensorrt.worker JOB`."""

import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from triton_parity.convert.tensorrt import (
    build,
    fx_graph,
    library,
)
from triton_parity.convert.tensorrt import export as trt_export
from triton_parity.convert.tensorrt import job as trt_job
from triton_parity.convert.tensorrt import network as trt_network
from triton_parity.convert.tensorrt.job import Job, Network
from triton_parity.core import files
from triton_parity.core.datasets import synthetic
from triton_parity.core.errors import ParityError, RefusedError, UnavailableError, listing
from triton_parity.core.repository.manifest import Manifest
from triton_parity.core.repository.store import Artifact, Repository
from triton_parity.core.signature import Arrays
from triton_parity.runtime.jit import script_io
from triton_parity.runtime.local import ModuleRunner, open_runner
from triton_parity.validate import DataOptions, Policy, compare


def _require_tools(job: Job) -> None:
    flavour, gpu = library.flavour(), torch.cuda.is_available()
    if job.dry_run:
        if flavour is None or (flavour == "regular" and not gpu):
            raise UnavailableError(
                "A dry run with no GPU needs Torch-TensorRT's RTX flavour.",
                "Run, in an environment without torch-tensorrt: pip install torch-tensorrt-rtx",
            )
        return
    in_image = f"{job.command} --engine compose"
    if not gpu:
        raise UnavailableError(
            "Building a TensorRT engine needs an NVIDIA GPU, and torch sees none.",
            f"On the GPU that will serve it, run: {job.command}\n"
            f"Here, `{job.command} --dry-run` checks the network, and `convert fp16` shows what "
            "FP16 does to the numbers.",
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


def _check_inputs(job: Job, folder: Path, count: int) -> Iterator[Arrays]:
    """The user's samples if there are any, then each end of the variable sizes, and one between."""
    stored = sorted(folder.glob("samples/*.npz"))
    for path in stored:
        with np.load(path) as arrays:
            yield dict(arrays)
    inputs = job.signature.inputs
    if not stored:
        yield synthetic.random_inputs(inputs, max(count, 32))
    if any(-1 in spec.shape for spec in inputs):
        for at in ((0,), (1,), (0.7, 0.4)):
            yield synthetic.random_inputs(inputs, count, seed=1, at=at)


def verify(
    engine: Callable[..., Any], device: str, parent: Artifact, job: Job, folder: Path
) -> None:
    """Compare with the parent at the smallest, the optimal and the largest batch."""
    options, lock = job.options, threading.Lock()

    def one_at_a_time(*inputs: torch.Tensor) -> Any:
        with lock:
            return engine(*inputs)

    manifest = Manifest("tensorrt", job.signature, options.precision, keep_fp32=options.keep_fp32)
    precision = "tf32" if options.precision == "fp32" and options.tf32 else options.precision
    reference = open_runner(parent, "cpu")
    for size in sorted(set(options.batches(job.signature))):
        signature = replace(
            job.signature, max_batch_size=size if job.signature.max_batch_size else 0
        )
        candidate = ModuleRunner(one_at_a_time, signature, "the engine", device)
        candidate.identity = replace(
            candidate.identity, artifact=replace(parent, manifest=manifest)
        )
        report = compare(
            reference,
            [candidate],
            data=_check_inputs(job, folder, size),
            data_options=DataOptions(preprocessed=True),
            policy=Policy(precision=precision),
        )
        (result,) = report.candidates
        if failed := [check for check in result.checks if check.failed]:
            found = listing(f"{c.name} {c.value_text} {c.detail}".strip() for c in failed)
            raise RefusedError(
                f"In batches of up to {size}, the engine is not the same model: {found}.",
                " ".join(result.causes) or "`validate diagnose` finds the layers to keep in FP32.",
            )


def _refuse_fallback(network: Network, job: Job) -> None:
    if not network.is_refused(job.options):
        return
    if network.exported:
        problem = "TensorRT cannot take this model whole"
    else:
        problem = "The model could not be exported"
    lines = "".join(f"\n  {each}" for each in network.unsupported[:20])
    raise RefusedError(f"{problem}:{lines}", network.advice(job.options))


def work(folder: Path) -> dict[str, Any]:
    job = Job.read(folder)
    signature, options = job.signature, job.options
    _require_tools(job)
    library.import_library()
    environment = {} if job.dry_run else build.environment()
    if environment and environment == job.unchanged_in:
        return {"skipped": True}
    parent = Repository(folder / "repository").get("pt")

    def export() -> Any:
        program = trt_export.export(parent.path, signature, options)
        return build.on_gpu(program) if torch.cuda.is_available() else program

    try:
        network = trt_network.dry_run(export(), signature, options, build=job.dry_run)
    except fx_graph.UnsupportedError as error:
        network = Network(options.batches(signature), unsupported=error.found)
    if network.unsupported:
        root = script_io.load(parent.path).original_name
        named = (replace(each, module=each.module or root) for each in network.unsupported)
        network = replace(network, unsupported=tuple(named))
    trt_network.check_precision(network, signature, options)
    if job.dry_run:
        return {"network": network.to_json()}
    _refuse_fallback(network, job)
    file = folder / options.file
    with trt_network.recording() as seen:
        # Exported anew, since compiling consumes the program's weights.
        build.build(export(), signature, options, file, folder / trt_job.TIMING_CACHE)
    network = seen.network(options.batches(signature), list(network.unsupported))
    if not network.engines:
        raise RefusedError("Torch-TensorRT built no engine for this model.")
    trt_network.check_precision(network, signature, options)
    if options.format == "plan":
        trt_network.check_bindings(network, signature)
    verify(build.load(file, signature, options), build.DEVICE, parent, job, folder)
    return {"network": network.to_json(), "environment": environment}


def main(folder: Path) -> None:
    try:
        result = work(folder)
    except ParityError as error:
        result = {"error": {"code": error.exit_code, "message": error.message, "hint": error.hint}}
    files.write_json(folder / trt_job.RESULT, result)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
