"""`convert int8`."""

from typing import Annotated

import typer
from typer import Option

from triton_parity import convert
from triton_parity.cli import commands, options, show, variants
from triton_parity.cli.options import DataFlags, PublishFlags
from triton_parity.runtime.onnx.int8_plan import TARGETS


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
    variants.suggest_compare(artifact, parent, publish.repo)


def register(app: typer.Typer) -> None:
    commands.command(app)(int8)
