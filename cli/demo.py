"""`triton-parity demo`: convert, serve and compare a small model, with no files from the user."""

import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from triton_parity import convert, validate
from triton_parity.cli import console, show
from triton_parity.core import InputError, Preprocessing, UnavailableError
from triton_parity.core.repository.store import Repository
from triton_parity.serve import EmbeddedServer, Endpoint
from triton_parity.serve.embedded import install
from triton_parity.validate import Location, Policy

_OWN_MODEL = """For your own model:

  convert trace my_model.py:MyNet --weights weights.pt --input-shape 3,224,224 \\
      --max-batch-size 8 --labels classes.txt --mean 0.485,0.456,0.406 --std 0.229,0.224,0.225
  convert trt                     # on a GPU; without one, `convert fp16` simulates FP16
  triton-parity serve             # in another terminal
  validate compare pt trt --data images/"""


def demo(
    repo: Annotated[
        Path | None,
        typer.Option(help="Keep the models in this new folder. Default: a temporary one."),
    ] = None,
) -> None:
    """Run an end-to-end example. A correct conversion passes, and a broken one fails."""
    if repo and Repository(repo).names():
        raise InputError(f"{repo} already contains models.", "Give the demo an empty folder.")
    from triton_parity.cli import demo_model

    with ExitStack() as stack:
        temporary = tempfile.TemporaryDirectory(prefix="triton-parity-demo-")
        folder = Path(stack.enter_context(temporary))
        repo = repo or folder / "models"
        _step(1, "Training a small ResNet for a few seconds, on generated images of shapes")
        model = demo_model.train()
        images, labels = demo_model.draw(1000, seed=1)
        np.savez(folder / "shapes.npz", images=images, labels=labels)

        def trace(name: str) -> None:
            artifact = convert.trace(
                model,
                name=name,
                max_batch_size=32,
                labels=demo_model.CLASSES,
                preprocessing=Preprocessing(mean=demo_model.MEAN, std=demo_model.STD),
                repo=repo,
            )
            show.published(artifact)

        _step(2, "convert trace")
        trace("pt")
        _step(3, "convert trt")
        variant = _publish_fp16(repo)
        _step(4, "A broken conversion, with one channel of one convolution set to zero")
        demo_model.damage(model)
        trace("broken")
        _step(5, f"validate compare pt {variant} broken")
        location = Location(repo, "local")
        if reason := install.unsupported_reason():
            console.say(f"NVIDIA's server cannot run here ({reason}), so the demo uses --local.")
        else:
            server = stack.enter_context(EmbeddedServer(repo, models=["pt", variant, "broken"]))
            console.say(f"NVIDIA's tritonserver is serving at {server.url}.\n")
            location = Location(repo, server=Endpoint(server.url))
        report = validate.compare(
            "pt",
            [variant, "broken"],
            data=folder / "shapes.npz",
            location=location,
            policy=Policy(precision="fp16"),
        )
    show.report(report)
    if [each.verdict for each in report.candidates] != ["pass", "fail"]:
        console.say("\nError:", f"'{variant}' should have passed, and 'broken' should have failed.")
        raise typer.Exit(1)
    console.say(f"\nAs expected, '{variant}' passed and 'broken' failed.\n\n{_OWN_MODEL}")


def _step(number: int, title: str) -> None:
    console.out.print(f"\n[{number}/5] {title}", style="bold")


def _publish_fp16(repo: Path) -> str:
    """Publish a TensorRT engine if possible, or else a simulated FP16 model. Return its name."""
    import torch

    reason = "there is no GPU"
    if torch.cuda.is_available():
        try:
            show.published(convert.trt(engine="embedded", repo=repo))
            return "trt"
        except UnavailableError as error:
            reason = error.message
    console.say(f"TensorRT cannot build here ({reason}), so `convert fp16` simulates FP16 instead.")
    show.published(convert.fp16(repo=repo))
    return "fp16"
