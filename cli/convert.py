"""The `convert` commands that make an artifact."""

import ast
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from triton_parity import convert
from triton_parity.cli import commands, console, options
from triton_parity.cli.options import PixelFlags, PublishFlags
from triton_parity.convert import Artifact, EngineOptions
from triton_parity.convert.tensorrt import compile as trt_compile
from triton_parity.convert.tensorrt.job import ATTENTION_LAYER, MATH_LAYERS, Network
from triton_parity.core import files
from triton_parity.core.precision import (
    ENGINE_PRECISIONS,
)

app = commands.group("Make, check and publish models.")
Engine = Annotated[
    Literal["embedded", "compose"] | None,
    Option(help="The server to build for. Default: compose if Docker has an NVIDIA runtime."),
]


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (ValueError, SyntaxError):
        return text


def published(artifact: Artifact) -> None:
    assert artifact.manifest is not None
    signature = artifact.signature
    batches = (
        f"batches of up to {signature.max_batch_size}" if signature.max_batch_size else "unbatched"
    )
    console.say(
        f"Published {artifact} in {artifact.folder.parent}: {artifact.manifest.description}"
    )
    console.say(f"  {signature}, {batches}")


def _next_compare(artifact: Artifact, parent: str, repo: Path) -> None:
    where = "" if repo == options.DEFAULT_REPO else f" --repo {repo}"
    console.say(
        f"Next: validate compare {parent} {artifact.name} --data DATA --start-server{where}",
        to=console.err,
    )


@commands.command(app)
def trace(
    source: Annotated[
        str,
        Argument(
            help=(
                "file.py:name, package.module:name, torchvision:name, timm:name, hf:id, "
                "or a model file."
            )
        ),
    ],
    pixels: PixelFlags,
    publish: PublishFlags,
    weights: Annotated[
        Path | None, Option(metavar="FILE", help="A state dict, checkpoint or safetensors.")
    ] = None,
    input_shape: Annotated[
        list[str] | None,
        Option(
            metavar="SHAPE",
            help="One sample, as [NAME=]SHAPE[:TYPE[:LOW..HIGH]], once for each input: 3,32,32 or "
            "tokens=1..128:int64. 32..128/8 goes in steps of 8, state.0=8 is an item of a tuple "
            "argument, and 2,N,8 has the batch in the middle. "
            "Default: the source's own, or 3,32,32.",
        ),
    ] = None,
    name: options.Name = "pt",
    max_batch_size: Annotated[
        int | None, Option(metavar="N", help="Default: 0, one sample a request.")
    ] = None,
    labels: options.Labels = None,
    data: options.DataPath = None,
    embed_preprocessing: Annotated[
        bool | None, Option(help="Normalise in the model; clients send uint8 [H, W, C].")
    ] = None,
    arg: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="An argument for SOURCE. Repeatable.")
    ] = None,
    weights_key: Annotated[
        str | None, Option(metavar="KEY", help="Where in a checkpoint the weights are.")
    ] = None,
    ignore_weights: Annotated[
        list[str] | None,
        Option(
            metavar="PATTERN",
            help="Leave out a checkpoint's extra keys, such as n_averaged or 'ema_*'. Repeatable.",
        ),
    ] = None,
    pretrained: Annotated[bool, Option(help="Download a hub model's weights.")] = True,
    trust_pickle: options.Trust = False,
) -> None:
    """Publish a model as TorchScript, once an audit shows the file to equal it."""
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
        arguments={key: _literal(value) for key, value in options.pairs(arg, "--arg").items()},
        weights_key=weights_key,
        ignore_weights=ignore_weights or (),
        pretrained=pretrained,
        trust_pickle=trust_pickle,
        **publish.arguments(),
    )
    published(artifact)
    for stale in convert.stale_variants(artifact):
        assert stale.manifest is not None
        console.say(
            f"{stale} is now stale. Rebuild it: {stale.manifest.rebuild_command(stale.name)}"
        )


@commands.command(app)
def trt(
    publish: PublishFlags,
    parent: options.Parent = "pt",
    name: options.Name = "trt",
    precision: Annotated[
        str,
        Option(
            metavar="|".join(each.name for each in ENGINE_PRECISIONS),
            help="The precision inside the engine. Inputs and outputs keep their types.",
        ),
    ] = "fp16",
    keep_fp32: options.KeepFp32 = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Only build the network and report it. Needs no GPU.")
    ] = False,
    json: Annotated[
        Path | None, Option(metavar="FILE", help="Write the network's report as JSON.")
    ] = None,
    format: Annotated[
        Literal["torchscript", "plan"], Option(help="model.pt or model.plan.")
    ] = "torchscript",
    opt_batch: Annotated[
        int | None, Option(metavar="N", help="The batch to tune for. Default: 8 at most.")
    ] = None,
    workspace_mib: Annotated[
        int | None, Option(metavar="N", help="Scratch memory. Default: no limit.")
    ] = None,
    hardware_compatible: Annotated[
        bool, Option("--hardware-compatible", help="Run on Ampere and later.")
    ] = False,
    tf32: Annotated[bool, Option("--tf32", help="Let FP32 layers use TF32.")] = False,
    allow_fallback: Annotated[
        bool, Option("--allow-fallback", help="Leave what TensorRT lacks to PyTorch.")
    ] = False,
    timing_cache: Annotated[
        Path | None, Option(metavar="FILE", help="Default: in the user's cache.")
    ] = None,
    force: Annotated[bool, Option("--force", help="Compile even if nothing has changed.")] = False,
    engine: Engine = None,
    data: options.DataPath = None,
) -> None:
    """Compile a TensorRT engine, check it against the model, and publish it."""
    chosen = EngineOptions(
        precision,
        tuple(keep_fp32 or ()),
        format,
        opt_batch,
        workspace_mib,
        hardware_compatible,
        tf32,
        allow_fallback,
    )
    if dry_run:
        network = convert.trt_dry_run(parent, options=chosen, repo=publish.repo)
        if json:
            files.write_json(json, network.to_json())
        _show_network(network, chosen)
        if network.is_refused(chosen):
            raise typer.Exit(1)
        return
    artifact = convert.trt(
        parent,
        name=name,
        options=chosen,
        engine=engine,
        data=data,
        timing_cache=timing_cache,
        force=force,
        **publish.arguments(),
    )
    assert artifact.manifest is not None
    network = Network.from_json(artifact.manifest.options["network"])
    if json:
        files.write_json(json, network.to_json())
    published(artifact)
    console.say(
        f"  {_counts(network.math_layers)} convolutions and matrix products, "
        f"on {artifact.manifest.gpu}"
    )


def _counts(counts: dict[str, int]) -> str:
    return f"{counts['fp16']} FP16 and {counts['fp32']} FP32"


def _show_network(network: Network, chosen: EngineOptions) -> None:
    math = Counter(
        (layer.module or "forward()", layer.kind.removesuffix("_output"), layer.precision.upper())
        for layer in network.layers
        if layer.kind in (*MATH_LAYERS, ATTENTION_LAYER)
    )
    if math:
        rows = ((*key, f"x{count}" if count > 1 else "") for key, count in math.items())
        console.table(("Module", "Layer", "Precision", ""), rows)
        console.say()
    if network.engines:
        console.say(f"Convolutions and matrix products: {_counts(network.math_layers)}")
        if any(network.attention_layers.values()):
            console.say(f"Fused attention: {_counts(network.attention_layers)}")
        for each in network.inputs:
            console.say(
                f"Input: {each['precision'].upper()}, from {each['min']} to {each['max']}, "
                f"tuned for {each['opt']}"
            )
        console.say(f"Output: {', '.join(each['precision'].upper() for each in network.outputs)}")
    console.say("Batch: min {}, opt {}, max {}".format(*network.batch))
    problem = "TensorRT would not take" if network.exported else "Could not export"
    for operator in network.unsupported:
        console.say(f"{problem} {operator}")
    if network.is_refused(chosen):
        console.say(network.advice(chosen))
    elif network.unsupported:
        console.say("Those operators would run in PyTorch.")
    console.say("This was a dry run: no engine was run, and nothing was published.")


@commands.command(app)
def fp16(
    publish: PublishFlags,
    parent: options.Parent = "pt",
    name: options.Name = "fp16",
    keep_fp32: options.KeepFp32 = None,
) -> None:
    """Publish the FP16 twin, which simulates FP16's rounding anywhere. It is no TensorRT engine."""
    artifact = convert.fp16(parent, name=name, keep_fp32=keep_fp32 or (), **publish.arguments())
    published(artifact)
    _next_compare(artifact, parent, publish.repo)


@commands.command(app)
def freeze(
    publish: PublishFlags, parent: options.Parent = "pt", name: options.Name = "frozen"
) -> None:
    """Publish the FP32 form that is fastest on this device: frozen, channels-last, or as it is."""
    artifact = convert.freeze(parent, name=name, **publish.arguments())
    assert artifact.manifest is not None
    tuned = artifact.manifest.options
    rates = tuned["samples_per_second"].items()
    console.table(
        ("Form", f"Samples/s on {tuned['device']}", ""),
        (
            (form, f"{rate:,.0f}", "chosen" if form == tuned["method"] else "")
            for form, rate in rates
        ),
    )
    published(artifact)
    _next_compare(artifact, parent, publish.repo)


@commands.command(app)
def replay(
    job: Annotated[Path, Argument(help="The folder that a crashed compile left.")],
    engine: Engine = "embedded",
) -> None:
    """Run a TensorRT compile job again, showing its output. Nothing is published."""
    trt_compile.run_job(job, engine or "embedded", echo=True)
    console.say(f"The job finished; its result is in {job}.")
