"""The `deploy` commands."""

import json as jsonlib
import shlex
import sys
import threading
from contextlib import suppress
from dataclasses import replace
from http import HTTPStatus
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from triton_parity import deploy
from triton_parity.cli import commands, console, options, sagemaker
from triton_parity.cli.options import DEFAULT_REPO, DataFlags, ImageFlags, LocationFlags
from triton_parity.cli.sagemaker import EndpointFlags
from triton_parity.core import InputError, files
from triton_parity.core.errors import listing, missing_extra
from triton_parity.core.repository.store import Repository, repo_flag
from triton_parity.core.triton.releases import Release
from triton_parity.deploy.python_backend import generate
from triton_parity.deploy.python_backend.generate import Generated
from triton_parity.deploy.sagemaker import archives, batch_job, endpoints
from triton_parity.serve.embedded.server import HOST, claim_port

app = commands.group("Deploy models to KServe, SageMaker, PyTriton or the Python backend.")
_SELECTED_HELP = "Default: the model `validate select` chose, or pt."
Selected = Annotated[str | None, Argument(help=_SELECTED_HELP)]
MAX_BODY_BYTES = 1 << 30


def _published(model: Generated) -> None:
    console.say(f"Published {model.name}:{model.version} in {model.folder.parent}")


@commands.command(app)
def pytriton(
    model: Selected = None,
    http_port: Annotated[int, Option(help="The HTTP port, on 127.0.0.1.")] = 8000,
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
            "Press Ctrl-C to stop."
        )
        threading.Event().wait()


@commands.command(app)
def python(
    source: Annotated[
        str | None,
        Argument(help="A model or file.py:function. Default: as `validate select` chose, or pt."),
    ] = None,
    name: Annotated[
        str | None, Option(help="Name to publish under. Default: MODEL_python, or the function's.")
    ] = None,
    input: Annotated[
        list[str] | None,
        Option(metavar="NAME=SHAPE[:TYPE]", help="An input of the function. Repeatable."),
    ] = None,
    output: Annotated[
        list[str] | None,
        Option(metavar="NAME=SHAPE[:TYPE]", help="An output of the function. Default: inferred."),
    ] = None,
    max_batch_size: Annotated[
        int | None, Option(metavar="N", help="Largest batch. Default: the model's, or 0.")
    ] = None,
    repo: options.Repo = DEFAULT_REPO,
) -> None:
    """Generate a model.py for Triton's Python backend. It needs no config.pbtxt."""
    if source and ".py" in source:
        limit = max_batch_size or 0
        model = deploy.python_function(
            source, input or (), output or (), name=name, max_batch_size=limit, repo=repo
        )
    elif input or output:
        raise InputError("--input and --output apply only to a function, not to a model.")
    else:
        model = deploy.python_model(source, name=name, max_batch_size=max_batch_size, repo=repo)
    _published(model)


@commands.command(app)
def ensemble(
    steps: ImageFlags,
    model: Selected = None,
    name: options.Name = "classify",
    top: Annotated[int, Option(metavar="N", help="How many classes to return.")] = 5,
    pairs: Annotated[
        bool | None,
        Option(help="Take two texts. Default: only for a reranker, or to answer questions."),
    ] = None,
    multi_label: options.MultiLabel = False,
    pack: Annotated[
        str | None,
        Option(metavar="3.X", help="Pack the packages that it needs, for the server's Python."),
    ] = None,
    repo: options.Repo = DEFAULT_REPO,
) -> None:
    """Generate an ensemble that takes raw text or encoded images. A classifier's returns labels."""
    generated = deploy.ensemble(
        model,
        name=name,
        top=top,
        preprocessing=steps.preprocessing(),
        pairs=pairs,
        multi_label=multi_label,
        pack=pack,
        repo=repo,
    )
    _published(generated)
    inputs = Repository(repo).get(name).signature.inputs
    sample = ["IMAGE"] if inputs[0].name == "image" else ["--text", "TEXT"] * len(inputs)
    words = ["validate", "predict", name, *sample, "--start-server", *repo_flag(repo)]
    console.say(f"Try it: {shlex.join(words)}", to=console.err)


@commands.command(app)
def handler(
    script: Annotated[
        str, Argument(help="An MMS handler, as file.py[:function], or a SageMaker inference.py.")
    ],
    name: options.Name = "handler",
    model_dir: Annotated[
        Path | None, Option(help="Folder with the model's files. Default: the script's folder.")
    ] = None,
    requirements: Annotated[
        Path | None, Option(metavar="FILE", help="A requirements.txt to pack with conda-pack.")
    ] = None,
    environment: Annotated[
        Path | None, Option(metavar="FILE", help="An existing conda-pack archive to use.")
    ] = None,
    release: Annotated[
        str, Option(metavar="YY.MM", help="The Triton release that will serve the handler.")
    ] = archives.DEFAULT_RELEASE,
    python: Annotated[
        str | None,
        Option(
            metavar="3.X",
            help="The server's Python version: your own, for the embedded server. "
            "Default: that of --release.",
        ),
    ] = None,
    decode: Annotated[
        bool, Option("--decode", help="Give an MMS handler decoded JSON and text, not bytes.")
    ] = False,
    repo: options.Repo = DEFAULT_REPO,
) -> None:
    """Wrap a SageMaker inference script as a Triton model. Takes MMS handlers too, unchanged."""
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
    console.say("Clients must now send Triton's request format.", to=console.err)
    console.say(f"Try it: triton-parity deploy call {name} BODY --start-server", to=console.err)


@commands.command(app)
def call(
    model: Annotated[str, Argument(help="A model made by `deploy handler`.")],
    body: Annotated[Path, Argument(help="A file with the request body, or - for standard input.")],
    where: LocationFlags,
    content_type: Annotated[str, Option(help="The body's MIME type.")] = "application/octet-stream",
    accept: Annotated[str | None, Option(help="The MIME type to ask for in the reply.")] = None,
) -> None:
    """Call a wrapped handler and print its reply. Exit 1 if its status is 400 or above."""
    if str(body) == "-":
        request_body = sys.stdin.buffer.read()
    else:
        request_body = files.read_bytes(body, "body", MAX_BODY_BYTES)
    reply = deploy.call_handler(
        model, request_body, content_type=content_type, accept=accept, location=where.location()
    )
    console.say(f"{reply.status} {reply.content_type}", to=console.err)
    sys.stdout.buffer.write(reply.body)
    if reply.status >= HTTPStatus.BAD_REQUEST:
        raise typer.Exit(1)


@commands.command(app)
def package(
    models: Annotated[list[str] | None, Argument(help=_SELECTED_HELP)] = None,
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            help="Where to write. Default: model.tar.gz, or models/ with --multi-model.",
        ),
    ] = None,
    multi_model: Annotated[
        bool,
        Option("--multi-model", help="Write an archive per model, for a multi-model endpoint."),
    ] = False,
    release: Annotated[
        str, Option(metavar="YY.MM", help="The tag of SageMaker's Triton image.")
    ] = archives.DEFAULT_RELEASE,
    region: Annotated[
        str | None, Option(help="The AWS region. Default: AWS_REGION, or us-east-1.")
    ] = None,
    image: Annotated[str | None, Option(metavar="URI", help="Use this container image.")] = None,
    repo: options.Repo = DEFAULT_REPO,
) -> None:
    """Package models as model.tar.gz for SageMaker. Lints them, and prints endpoint settings."""
    packaged = deploy.package(
        models or (),
        output=output,
        multi_model=multi_model,
        release=release,
        region=region,
        image=image,
        repo=repo,
    )
    for archive in packaged.archives:
        console.say(f"Wrote {archive}, sha256 {files.sha256(archive)}", to=console.err)
    console.say("Upload to S3. Add ModelDataUrl to this container for CreateModel:", to=console.err)
    container = {
        "Image": packaged.image,
        "Mode": packaged.mode,
        "Environment": packaged.environment,
    }
    console.say(jsonlib.dumps(container, indent=2))
    if packaged.inference_ami_version:
        console.say(
            "On a GPU instance, the default driver may be too old for this image. Add this to "
            "the production variant in CreateEndpointConfig:\n"
            f'  "InferenceAmiVersion": "{packaged.inference_ami_version}"',
            to=console.err,
        )


@commands.command(app)
def kserve(
    repo: Annotated[
        str,
        Option(
            metavar="PATH",
            envvar="TRITON_PARITY_REPO",
            help="The promoted repository: a folder, or s3://BUCKET/PREFIX.",
        ),
    ] = str(DEFAULT_REPO),
    storage_uri: Annotated[
        str | None,
        Option(metavar="URI", help="Where the cluster reads it. Default: the s3:// of --repo."),
    ] = None,
    name: Annotated[
        str | None, Option(help="The InferenceService's name. Default: the repository's.")
    ] = None,
    namespace: Annotated[str | None, Option(help="Its Kubernetes namespace.")] = None,
    service_account: Annotated[
        str | None, Option(metavar="NAME", help="The service account that can read the storage.")
    ] = None,
    release: Annotated[
        str | None,
        Option(metavar="YY.MM", help="The Triton image's tag. Default: what the engines need."),
    ] = None,
    gpu: Annotated[bool, Option("--gpu", help="Ask for a GPU even if no model needs one.")] = False,
    memory: Annotated[
        str | None, Option(metavar="8Gi", help="The server's memory. Default: KServe's.")
    ] = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="Where to write. Default: standard output."),
    ] = None,
) -> None:
    """Write a KServe InferenceService, as YAML. It serves a promoted repository with Triton."""
    service = deploy.kserve(
        repo,
        storage_uri=storage_uri,
        name=name,
        namespace=namespace,
        service_account=service_account,
        release=release,
        gpu=gpu,
        memory=memory,
        output=output,
    )
    if output is None:
        sys.stdout.write(service.yaml)
    hardware = f"{service.gpus} GPU(s)" if service.gpus else "no GPU"
    models = listing(service.models)
    console.say(
        f"'{service.name}': {models} on Triton {service.release}, {hardware}.", to=console.err
    )
    if output is not None:
        console.say(f"Run: kubectl apply -f {shlex.quote(str(output))}", to=console.err)


@commands.command(app)
def decode(
    file: Annotated[str, Argument(help="The saved reply: a file, or s3://bucket/key.")],
    content_type: Annotated[str | None, Option(help="The reply's Content-Type, if known.")] = None,
) -> None:
    """Print a binary Triton reply as JSON. Each output name maps to nested lists."""
    if file.startswith("s3://"):
        fetched = endpoints.fetch(endpoints.client("s3"), file)
        if not fetched:
            raise InputError(f"{file} does not exist.")
        body, stored_type = fetched
    else:
        body, stored_type = files.read_bytes(file, "body", MAX_BODY_BYTES), None
    tensors = deploy.decode(body, content_type or stored_type)
    outputs = {name: batch_job.as_lists(array) for name, array in tensors.items()}
    sys.stdout.write(jsonlib.dumps(outputs) + "\n")


@commands.command(app)
def batch(
    endpoint: Annotated[str, Argument(help="The endpoint, as sagemaker://ENDPOINT[/MODEL].")],
    output: Annotated[
        Path, Option("--output", "-o", metavar="FILE", help="Write one JSON line per sample here.")
    ],
    data: DataFlags,
    flags: EndpointFlags,
    repo: options.Repo = DEFAULT_REPO,
) -> None:
    """Send a data set through a SageMaker endpoint. Rerun to resume an interrupted async job."""
    if data.data is None:
        raise InputError("`deploy batch` needs --data.")
    flags = replace(flags, journal=flags.journal or output.with_name(f"{output.name}.journal"))
    address = sagemaker.SCHEME + endpoint.removeprefix(sagemaker.SCHEME)
    with flags.resolved([address], repo) as (runner,), console.progress("Sending") as progress:
        assert not isinstance(runner, str)
        count = deploy.run_job(
            runner, data.data, output, data_options=data.options(), progress=progress
        )
    console.say(f"Wrote {count:,} results to {output}.")
