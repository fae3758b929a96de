"""The `convert` commands that make a variant without TensorRT."""

from pathlib import Path

import typer

from triton_parity import convert
from triton_parity.cli import commands, console, options, show
from triton_parity.cli.options import PublishFlags
from triton_parity.convert import Artifact


def suggest_compare(artifact: Artifact, parent: str, repo: Path) -> None:
    command = f"validate compare {parent} {artifact.name} --data DATA --start-server"
    if repo != options.DEFAULT_REPO:
        command += f" --repo {repo}"
    console.say(f"Next: {command}", to=console.err)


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


def register(app: typer.Typer) -> None:
    for function in (fp16, freeze):
        commands.command(app)(function)
