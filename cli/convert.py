"""The `convert` commands that create a model version."""

import ast
import shlex
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from triton_parity import convert
from triton_parity.cli import commands, console, options, show
from triton_parity.cli.options import PreprocessingFlags, PublishFlags
from triton_parity.convert import EngineOptions
from triton_parity.convert.tensorrt.compile import run_job
from triton_parity.convert.tensorrt.job import Network
from triton_parity.core import files
from triton_parity.core.errors import UnavailableError
from triton_parity.core.precision import ENGINE_PRECISIONS
from triton_parity.core.repository import atomic_write, store
from triton_parity.validate import DataOptions

app = commands.group("Convert models and manage the model repository.")
Engine = Literal["embedded", "compose"]


def _literal(text: str) -> Any:
    """Read an --arg value as a Python literal, or else as a string."""
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (ValueError, SyntaxError):
        return text


def parse_arguments(items: list[str] | None) -> dict[str, Any]:
    """Return the keyword arguments that the --arg options give."""
    return {key: _literal(value) for key, value in options.parse_pairs(items, "--arg").items()}


@commands.command(app)
def trace(
    source: Annotated[
        str,
        Argument(
            help="The PyTorch model: file.py:name, package.module:name, torchvision:name, "
            "timm:name, hf:id, or a model file."
        ),
    ],
    pixels: PreprocessingFlags,
    publish: PublishFlags,
    weights: Annotated[
        Path | None, Option(metavar="FILE", help="A state dict, checkpoint or safetensors file.")
    ] = None,
    input_shape: Annotated[
        list[str] | None,
        Option(
            metavar="SHAPE",
            help="The shape of one sample, as [NAME=]SHAPE[:TYPE[:LOW..HIGH]]. Repeat for each "
            "input. Examples: 3,32,32; tokens=1..128:int64 (variable length); 32..128/8 (steps of "
            "8); state.0=8 (item 0 of a tuple argument); 2,N,8 (N marks the batch axis). "
            "Default: the shape that SOURCE declares, or 3,32,32.",
        ),
    ] = None,
    name: options.Name = "pt",
    max_batch_size: Annotated[
        int | None, Option(metavar="N", help="Largest batch. Default: 0, which means no batching.")
    ] = None,
    labels: options.Labels = None,
    data: options.DataPath = None,
    embed_preprocessing: Annotated[
        bool | None, Option(help="Normalise inside the model, so clients send uint8 [H, W, C].")
    ] = None,
    arg: Annotated[
        list[str] | None,
        Option(metavar="NAME=VALUE", help="Keyword argument for SOURCE. Repeatable."),
    ] = None,
    weights_key: Annotated[
        str | None, Option(metavar="KEY", help="The checkpoint key that holds the weights.")
    ] = None,
    ignore_weights: Annotated[
        list[str] | None,
        Option(metavar="PATTERN", help="Ignore extra checkpoint keys, like 'ema_*'. Repeatable."),
    ] = None,
    pretrained: Annotated[bool, Option(help="Download a hub model's weights.")] = True,
    trust_pickle: options.Trust = False,
    export: Annotated[
        bool,
        Option(help="Also store a torch.export program, for trt, onnx and aoti to start from."),
    ] = True,
    submodule: Annotated[
        str | None,
        Option(metavar="PATH", help="Convert only this part of the model, such as model.encoder."),
    ] = None,
    output: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Serve only this output, or 'all'. Repeatable, in order."),
    ] = None,
    tokenizer: Annotated[
        str | None,
        Option(metavar="ID_OR_FOLDER", help="Store this tokenizer, so that --data can be texts."),
    ] = None,
    column: options.Columns = None,
    label_column: options.LabelColumn = None,
) -> None:
    """Convert a PyTorch model to TorchScript. It is published only if its outputs match."""
    artifact = convert.trace(
        source,
        weights=weights,
        input_shape=input_shape,
        name=name,
        max_batch_size=max_batch_size,
        labels=labels,
        preprocessing=pixels.preprocessing(),
        embed_preprocessing=embed_preprocessing,
        data=data,
        arguments=parse_arguments(arg),
        weights_key=weights_key,
        ignore_weights=ignore_weights or (),
        pretrained=pretrained,
        trust_pickle=trust_pickle,
        export=export,
        submodule=submodule,
        outputs=output or None,
        tokenizer=tokenizer,
        columns=column or (),
        label_column=label_column,
        **publish.arguments(),
    )
    show.published(artifact)
    for stale in convert.stale_variants(artifact):
        assert stale.manifest is not None
        command = stale.manifest.rebuild_command(stale.name)
        if publish.repo != options.DEFAULT_REPO:
            command += f" --repo {shlex.quote(str(publish.repo))}"
        console.say(f"{stale} is now stale. Rebuild it: {command}")


@commands.command(app)
def trt(
    publish: PublishFlags,
    parent: options.Parent = "pt",
    name: options.Name = "trt",
    precision: Annotated[
        str,
        Option(
            metavar="|".join(each.name for each in ENGINE_PRECISIONS),
            help="The precision inside the engine. Inputs and outputs keep their types. An ONNX "
            "model that is not FP32 keeps its own, such as INT8.",
        ),
    ] = "fp16",
    keep_fp32: options.KeepFp32 = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Only report each layer's precision. Needs no GPU.")
    ] = False,
    json: Annotated[
        Path | None, Option(metavar="FILE", help="Write each layer's precision as JSON.")
    ] = None,
    format: Annotated[
        Literal["torchscript", "plan"],
        Option(help="Write model.pt or a bare model.plan. ONNX always gives a plan."),
    ] = "torchscript",
    opt_batch: Annotated[
        int | None, Option(metavar="N", help="Batch size to tune for. Default: at most 8.")
    ] = None,
    workspace_mib: Annotated[
        int | None, Option(metavar="N", help="TensorRT's workspace in MiB. Default: no limit.")
    ] = None,
    hardware_compatible: Annotated[
        bool, Option("--hardware-compatible", help="Build for any GPU from Ampere onwards.")
    ] = False,
    tf32: Annotated[bool, Option("--tf32", help="Let FP32 layers use TF32.")] = False,
    allow_fallback: Annotated[
        bool, Option("--allow-fallback", help="Run operators that TensorRT lacks in PyTorch.")
    ] = False,
    timing_cache: Annotated[
        Path | None, Option(metavar="FILE", help="TensorRT's timing cache. Default: in your cache.")
    ] = None,
    force: Annotated[bool, Option("--force", help="Compile even if nothing has changed.")] = False,
    engine: Annotated[
        Engine | None,
        Option(
            help="The Triton server to build for: embedded (no Docker) or compose (NVIDIA's "
            "image). Default: compose if Docker has an NVIDIA runtime."
        ),
    ] = None,
    data: options.DataPath = None,
    column: options.Columns = None,
    label_column: options.LabelColumn = None,
) -> None:
    """Compile a TensorRT engine. It is published only if its outputs match the model's."""
    engine_options = EngineOptions(
        precision=precision,
        keep_fp32=tuple(keep_fp32 or ()),
        format=format,
        opt_batch=opt_batch,
        workspace_mib=workspace_mib,
        hardware_compatible=hardware_compatible,
        tf32=tf32,
        allow_fallback=allow_fallback,
    )
    if dry_run:
        network = convert.trt_dry_run(parent, options=engine_options, repo=publish.repo)
        if json:
            files.write_json(json, network.to_json())
        show.dry_run(network, engine_options)
        if network.is_refused(engine_options):
            raise typer.Exit(1)
        if network.not_built:
            raise UnavailableError(*network.not_built.split("\n", 1))
        return
    folder = store.Repository(publish.repo).path / store.check_name(name)
    next_version = atomic_write.next_version(folder)
    artifact = convert.trt(
        parent,
        name=name,
        options=engine_options,
        engine=engine,
        data=data,
        data_options=DataOptions(columns=column or (), label_column=label_column),
        timing_cache=timing_cache,
        force=force,
        **publish.arguments(),
    )
    assert artifact.manifest is not None
    network = Network.from_json(artifact.manifest.options["network"])
    if json:
        files.write_json(json, network.to_json())
    if artifact.version < next_version:  # convert.trt skipped the build.
        console.say(f"{artifact} is up to date, so nothing was built. --force builds it again.")
    else:
        show.published(artifact)
    counts = show.layer_counts(network.math_layers)
    console.say(f"  {counts} convolutions and matrix products, on {artifact.manifest.gpu}")


@commands.command(app)
def replay(
    job: Annotated[Path, Argument(help="The job folder that a crashed `convert trt` kept.")],
    engine: Annotated[Engine, Option(help="Run the job here, or in NVIDIA's image.")] = "embedded",
) -> None:
    """Rerun a TensorRT compile job and show its output. Nothing is published."""
    run_job(job, engine, echo=True)
    console.say(f"The job finished; its result is in {job}.")
