"""The `deploy` commands."""

import json as jsonlib
import sys
import threading
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from triton_parity import deploy
from triton_parity.cli import commands, console, options, sagemaker
from triton_parity.cli.options import DEFAULT_REPO, DataFlags, PlaceFlags
from triton_parity.cli.sagemaker import EndpointFlags
from triton_parity.core import InputError, files
from triton_parity.core.errors import missing_extra
from triton_parity.core.repository.store import Repository
from triton_parity.core.triton.releases import Release
from triton_parity.deploy.python_backend import generate
from triton_parity.deploy.python_backend.generate import Generated
from triton_parity.deploy.sagemaker import archives, batch_job, endpoints
from triton_parity.serve.embedded.server import HOST, claim_port

app = commands.group("Carry a validated model on: PyTriton, Python models, handlers and SageMaker.")
Selected = Annotated[str | None, Argument(help="Default: what `validate select` chose, or pt.")]
MAX_BODY_BYTES = 1 << 30


def _published(model: Generated) -> None:
    console.say(f"Published {model.name}:{model.version} in {model.folder.parent}")


@commands.command(app)
def pytriton(
    model: Selected = None,
    http_port: Annotated[int, Option(help="On loopback.")] = 8000,
    repo: options.Repo = DEFAULT_REPO,
) -> None:
    """Serve a model through PyTriton until Ctrl-C."""
    artifact = generate.resolve(Repository(repo), model)
    try:
        from pytriton.triton import Triton, TritonConfig
    except ImportError:
        raise missing_extra("nvidia-pytriton", "pytriton") from None
    adapter = deploy.PyTritonAdapter(deploy.Package(artifact, variants=False))
    port = claim_port(http_port)
    settings = TritonConfig(
        http_address=HOST,
        http_port=port,
        grpc_address=HOST,
        grpc_port=claim_port(0),
        allow_metrics=False,
        allow_sagemaker=False,
    )
    with suppress(KeyboardInterrupt), Triton(config=settings) as triton:
        adapter.bind(triton, artifact.name)
        console.say(
            f"PyTriton serves {artifact} as '{artifact.name}' at http://{HOST}:{port}. "
            "Ctrl-C stops."
        )
        threading.Event().wait()


@commands.command(app)
def python(
    source: Annotated[
        str | None, Argument(help="A model, or file.py:function. Default: the selected model.")
    ] = None,
    name: Annotated[
        str | None, Option(help="Default: MODEL_python, or the function's name.")
    ] = None,
    input: Annotated[
        list[str] | None,
        Option(metavar="NAME=SHAPE[:TYPE]", help="A function's input. Repeatable."),
    ] = None,
    output: Annotated[
        list[str] | None, Option(metavar="NAME=SHAPE[:TYPE]", help="Default: found by running it.")
    ] = None,
    max_batch_size: Annotated[
        int | None, Option(metavar="N", help="Default: the model's, or 0.")
    ] = None,
    repo: options.Repo = DEFAULT_REPO,
) -> None:
    """Generate a Python-backend model.py that loads with no config.pbtxt."""
    if source and ".py" in source:
        limit = max_batch_size or 0
        _published(
            deploy.python_function(
                source, input or (), output or (), name=name, max_batch_size=limit, repo=repo
            )
        )
    elif input or output:
        raise InputError("--input and --output are for a function; a model has its signature.")
    else:
        _published(deploy.python_model(source, name=name, max_batch_size=max_batch_size, repo=repo))


@commands.command(app)
def ensemble(
    model: Selected = None,
    name: options.Name = "classify",
    top: Annotated[int, Option(metavar="N", help="How many classes it returns.")] = 5,
    repo: options.Repo = DEFAULT_REPO,
) -> None:
    """Generate an ensemble that takes encoded images and returns labels and scores."""
    _published(deploy.ensemble(model, name=name, top=top, repo=repo))
    console.say(f"Try it: validate predict {name} IMAGE --start-server", to=console.err)


@commands.command(app)
def handler(
    script: Annotated[
        str, Argument(help="model_handler.py[:function], or a toolkit inference.py.")
    ],
    name: options.Name = "handler",
    model_dir: Annotated[
        Path | None, Option(help="The model's files. Default: the script's folder.")
    ] = None,
    requirements: Annotated[
        Path | None, Option(metavar="FILE", help="Pack these with conda-pack.")
    ] = None,
    environment: Annotated[
        Path | None, Option(metavar="FILE", help="Use one that is packed already.")
    ] = None,
    release: Annotated[
        str, Option(metavar="YY.MM", help="The Triton image that will serve it.")
    ] = archives.DEFAULT_RELEASE,
    python: Annotated[
        str | None, Option(metavar="3.X", help="Default: that image's. For embedded, your own.")
    ] = None,
    decode: Annotated[
        bool, Option("--decode", help="Decode JSON and text for an MMS handler.")
    ] = False,
    repo: options.Repo = DEFAULT_REPO,
) -> None:
    """Wrap an unchanged MMS handler or SageMaker toolkit script as a Triton model."""
    wrapped = deploy.handler(
        script,
        name=name,
        model_dir=model_dir,
        requirements=requirements,
        environment=environment,
        python=python or Release.parse(release).python,
        decode=decode,
        repo=repo,
    )
    _published(wrapped)
    console.say(
        f"Its clients must change. Try it: triton-parity deploy call {name} BODY --start-server",
        to=console.err,
    )


@commands.command(app)
def call(
    model: Annotated[str, Argument(help="A wrapped handler.")],
    body: Annotated[
        Path, Argument(help="A file with the request's body, or - for standard input.")
    ],
    place: PlaceFlags,
    content_type: Annotated[str, Option(help="The body's.")] = "application/octet-stream",
    accept: Annotated[str | None, Option(help="The type wanted back.")] = None,
) -> None:
    """Call a wrapped handler and print its reply. Exit 1 if its status is 400 or above."""
    sent = (
        sys.stdin.buffer.read()
        if str(body) == "-"
        else files.read_bytes(body, "body", MAX_BODY_BYTES)
    )
    reply = deploy.call_handler(
        model, sent, content_type=content_type, accept=accept, location=place.location()
    )
    console.say(f"{reply.status} {reply.content_type}", to=console.err)
    sys.stdout.buffer.write(reply.body)
    if reply.status >= 400:
        raise typer.Exit(1)


@commands.command(app)
def package(
    models: Annotated[
        list[str] | None, Argument(help="Default: what `validate select` chose, or pt.")
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Default: model.tar.gz, or the folder models.")
    ] = None,
    multi_model: Annotated[
        bool, Option("--multi-model", help="One archive for each model.")
    ] = False,
    release: Annotated[
        str, Option(metavar="YY.MM", help="The tag of SageMaker's Triton image.")
    ] = archives.DEFAULT_RELEASE,
    region: Annotated[str | None, Option(help="Default: AWS_REGION, or us-east-1.")] = None,
    image: Annotated[str | None, Option(metavar="URI", help="Your own image.")] = None,
    repo: options.Repo = DEFAULT_REPO,
) -> None:
    """Lint and write SageMaker's model.tar.gz, and print what its endpoint needs."""
    made = deploy.package(
        models or (),
        output=output,
        multi_model=multi_model,
        release=release,
        region=region,
        image=image,
        repo=repo,
    )
    for archive in made.archives:
        console.say(f"Wrote {archive}, sha256 {files.sha256(archive)}", to=console.err)
    console.say(
        "Upload to S3, add ModelDataUrl, and give CreateModel this container:", to=console.err
    )
    console.say(
        jsonlib.dumps(
            {"Image": made.image, "Mode": made.mode, "Environment": made.environment}, indent=2
        )
    )
    if made.inference_ami_version:
        console.say(
            "On a GPU instance, the default driver may be too old for this image. Give "
            "CreateEndpointConfig's production variant:\n"
            f'  "InferenceAmiVersion": "{made.inference_ami_version}"',
            to=console.err,
        )


@commands.command(app)
def decode(
    file: Annotated[str, Argument(help="A reply's body: a file, or s3://bucket/key.")],
    content_type: Annotated[str | None, Option(help="The reply's, if it is known.")] = None,
) -> None:
    """Print a binary reply as a JSON object from output name to nested lists."""
    if not file.startswith("s3://"):
        body, stored = files.read_bytes(file, "body", MAX_BODY_BYTES), None
    elif found := endpoints.fetch(endpoints.client("s3"), file):
        body, stored = found
    else:
        raise InputError(f"{file} does not exist.")
    tensors = deploy.decode(body, content_type or stored)
    sys.stdout.write(
        jsonlib.dumps({name: batch_job.as_lists(array) for name, array in tensors.items()}) + "\n"
    )


@commands.command(app)
def batch(
    endpoint: Annotated[str, Argument(help="sagemaker://ENDPOINT[/MODEL]")],
    output: Annotated[
        Path, Option("--output", "-o", metavar="FILE", help="JSON lines, one for each sample.")
    ],
    data: DataFlags,
    flags: EndpointFlags,
    repo: options.Repo = DEFAULT_REPO,
) -> None:
    """Send a data set through an endpoint. Run again, an interrupted async job resumes."""
    if data.data is None:
        raise InputError("A job needs --data.")
    flags = replace(flags, journal=flags.journal or output.with_name(f"{output.name}.journal"))
    address = sagemaker.SCHEME + endpoint.removeprefix(sagemaker.SCHEME)
    with flags.resolved([address], repo) as (runner,), console.progress("Sending") as progress:
        assert not isinstance(runner, str)
        count = deploy.run_job(
            runner, data.data, output, data_options=data.options(), progress=progress
        )
    console.say(f"Wrote {count:,} answers to {output}.")
