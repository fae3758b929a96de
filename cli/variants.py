"""The `convert` commands that make a variant without TensorRT."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from triton_parity import convert
from triton_parity.cli import commands, console, options, show
from triton_parity.cli.options import DataFlags, PublishFlags
from triton_parity.convert import Artifact, aoti_variant, onnx_variant
from triton_parity.core.precision import STORED_PRECISIONS, Precision
from triton_parity.core.repository import store
from triton_parity.runtime.onnx.int8_plan import TARGETS

_PRECISION_HELP = "The precision inside the model. Inputs and outputs keep their types."


def _names(precisions: Sequence[Precision]) -> str:
    return "|".join(each.name for each in precisions)


def suggest_compare(artifact: Artifact, parent: str, repo: Path) -> None:
    words = ["validate", "compare", str(parent), artifact.name, "--data", "DATA", "--start-server"]
    console.say(f"Next: {shlex.join([*words, *store.repo_flag(repo)])}", to=console.err)


def fp16(
    publish: PublishFlags,
    parent: options.Parent = "pt",
    name: options.Name = "fp16",
    keep_fp32: options.KeepFp32 = None,
) -> None:
    """Publish a simulated FP16 model. It rounds like FP16 without a GPU or TensorRT."""
    artifact = convert.fp16(parent, name=name, keep_fp32=keep_fp32 or (), **publish.arguments())
    show.published(artifact)
    suggest_compare(artifact, parent, publish.repo)


def freeze(
    publish: PublishFlags, parent: options.Parent = "pt", name: options.Name = "frozen"
) -> None:
    """Publish the fastest FP32 form for this device. Tries frozen, channels-last and unchanged."""
    artifact = convert.freeze(parent, name=name, **publish.arguments())
    assert artifact.manifest is not None
    tuning = artifact.manifest.options
    rows = [
        (form, f"{rate:,.0f}", "chosen" if form == tuning["method"] else "")
        for form, rate in tuning["samples_per_second"].items()
    ]
    console.table(("Form", f"Samples/s on {tuning['device']}", ""), rows)
    show.published(artifact)
    suggest_compare(artifact, parent, publish.repo)


def onnx(
    publish: PublishFlags,
    data: DataFlags,
    parent: options.Parent = "pt",
    name: options.Name = "onnx",
    precision: Annotated[
        str, Option(metavar=_names(onnx_variant.PRECISIONS), help=_PRECISION_HELP)
    ] = "fp32",
    keep_fp32: options.KeepFp32 = None,
) -> None:
    """Export a model as ONNX. It is published only if its outputs match the model's."""
    artifact = convert.onnx(
        parent,
        name=name,
        precision=precision,
        keep_fp32=keep_fp32 or (),
        data=data.data,
        data_options=data.options(),
        **publish.arguments(),
    )
    show.published(artifact)
    suggest_compare(artifact, parent, publish.repo)


def int8(
    publish: PublishFlags,
    data: DataFlags,
    parent: options.Parent = "pt",
    name: options.Name = "int8",
    target: Annotated[
        str,
        Option(
            metavar="|".join(TARGETS),
            help="What will run it: ONNX Runtime on a CPU, or an engine from `convert trt`.",
        ),
    ] = "cpu",
    keep_fp32: options.KeepFp32 = None,
) -> None:
    """Calibrate a model on --data, and publish it as INT8 ONNX. Uses 256 samples, or --limit."""
    artifact = convert.int8(
        parent,
        name=name,
        data=data.data,
        target=target,
        keep_fp32=keep_fp32 or (),
        data_options=data.options(),
        **publish.arguments(),
    )
    show.published(artifact)
    suggest_compare(artifact, parent, publish.repo)


def aoti(
    publish: PublishFlags,
    data: DataFlags,
    parent: options.Parent = "pt",
    name: options.Name = "aoti",
    precision: Annotated[
        str, Option(metavar=_names(aoti_variant.PRECISIONS), help=_PRECISION_HELP)
    ] = "fp32",
    keep_fp32: options.KeepFp32 = None,
) -> None:
    """Compile an AOTInductor package. It is published only if its outputs match the model's."""
    artifact = convert.aoti(
        parent,
        name=name,
        precision=precision,
        keep_fp32=keep_fp32 or (),
        data=data.data,
        data_options=data.options(),
        **publish.arguments(),
    )
    show.published(artifact)
    suggest_compare(artifact, parent, publish.repo)


def add(
    file: Annotated[Path, Argument(help="An ONNX file, or a TensorRT plan.")],
    publish: PublishFlags,
    name: options.Name,
    parent: Annotated[
        str, Option("--from", metavar="MODEL", help="The model that the file should match.")
    ] = "pt",
    precision: Annotated[
        str | None,
        Option(
            metavar=_names(STORED_PRECISIONS[::-1]),
            help="A plan's precision. Default: fp16. An ONNX file's is read from its graph.",
        ),
    ] = None,
    tensor: Annotated[
        list[str] | None,
        Option(
            metavar="FILE_NAME=PARENT_NAME",
            help="Which of the parent's tensors one of the file's stands for. Repeatable. "
            "Default: by name, type, shape and order.",
        ),
    ] = None,
    max_batch_size: Annotated[
        int | None, Option(metavar="N", help="Largest batch. Default: the parent's.")
    ] = None,
) -> None:
    """Publish an ONNX file or a plan that was made elsewhere, as a variant of a model."""
    artifact = convert.add(
        file,
        name=name,
        parent=parent,
        precision=precision,
        tensors=options.parse_pairs(tensor, "--tensor"),
        max_batch_size=max_batch_size,
        **publish.arguments(),
    )
    show.published(artifact)
    suggest_compare(artifact, parent, publish.repo)


def register(app: typer.Typer) -> None:
    for function in (fp16, freeze, onnx, int8, aoti, add):
        commands.command(app)(function)
