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
from triton_parity.core.errors import listing
from triton_parity.core.repository.store import Repository
from triton_parity.core.signature import Array
from triton_parity.serve import EmbeddedServer, Endpoint
from triton_parity.serve.embedded import install
from triton_parity.validate import Location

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

        def trace(name: str, *, export: bool) -> None:
            artifact = convert.trace(
                model,
                name=name,
                max_batch_size=32,
                labels=demo_model.CLASSES,
                preprocessing=Preprocessing(mean=demo_model.MEAN, std=demo_model.STD),
                export=export,
                repo=repo,
            )
            show.published(artifact)

        _step(2, "convert trace")
        trace("pt", export=True)
        _step(3, "convert trt")
        fp16 = _publish_fp16(repo)
        _step(4, "convert onnx, and convert int8 on images other than those that it is judged on")
        fast = _publish_onnx_and_int8(repo, demo_model.draw(128, seed=2)[0], folder)
        _step(5, "A broken conversion, with one channel of one convolution set to zero")
        demo_model.damage(model)
        trace("broken", export=False)
        sound = [fp16, *fast]
        _step(6, f"validate compare pt {' '.join(sound)} broken")
        location = Location(repo, "local")
        if reason := install.unsupported_reason():
            console.say(f"NVIDIA's server cannot run here ({reason}), so the demo uses --local.")
        else:
            server = stack.enter_context(EmbeddedServer(repo, models=["pt", *sound, "broken"]))
            console.say(f"NVIDIA's tritonserver is serving at {server.url}.\n")
            location = Location(repo, server=Endpoint(server.url))
        data = folder / "shapes.npz"
        report = validate.compare("pt", [*sound, "broken"], data=data, location=location)
    show.report(report)
    names = listing(sound)
    if [each.verdict for each in report.candidates] != ["pass"] * len(sound) + ["fail"]:
        console.say("\nError:", f"{names} should have passed, and broken should have failed.")
        raise typer.Exit(1)
    console.say(f"\nAs expected, {names} passed and broken failed.\n\n{_OWN_MODEL}")


def _step(number: int, title: str) -> None:
    console.out.print(f"\n[{number}/6] {title}", style="bold")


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


def _publish_onnx_and_int8(repo: Path, calibration_images: Array, folder: Path) -> list[str]:
    """Publish both if the `onnx` extra is installed, and return their names."""
    try:
        show.published(convert.onnx(repo=repo))
    except UnavailableError as error:
        console.say(f"This step is left out. {error.message} {error.hint}")
        return []
    np.savez(folder / "calibration.npz", images=calibration_images)
    show.published(convert.int8("onnx", data=folder / "calibration.npz", repo=repo))
    return ["onnx", "int8"]
