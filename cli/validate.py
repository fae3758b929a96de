"""The `validate` commands."""

import shlex
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from triton_parity import validate
from triton_parity.cli import commands, console, defaults, options, show
from triton_parity.cli.options import DEFAULT_REPO, DataFlags, PixelFlags, PlaceFlags, ServerFlags
from triton_parity.cli.sagemaker import EndpointFlags
from triton_parity.core import InputError, files, shape_syntax
from triton_parity.core.precision import (
    PRECISIONS,
)
from triton_parity.core.repository.store import Repository
from triton_parity.core.triton import findings
from triton_parity.validate import DataOptions, Policy, Strategy, golden, profiling
from triton_parity.validate.reports import plots
from triton_parity.validate.reports.render import Format
from triton_parity.validate.reports.report import plain

app = commands.group("Judge models, configs and speed.")
Model = Annotated[str, Argument(help="NAME or NAME:VERSION.")]


def _prepare(*paths: Path | None) -> None:
    """A path that cannot be written should fail before the run, and not after it."""
    for path in filter(None, paths):
        if path.is_dir():
            raise InputError(f"{path} is a folder.", "Name a file.")
        path.parent.mkdir(parents=True, exist_ok=True)


def _data_for(context: typer.Context, model: str, data: str | None, repo: Path) -> str | None:
    """Return the data to use. A golden file's own inputs take the place of the project's."""
    is_golden = golden.names_golden_file(model, Repository(repo))
    return None if is_golden and defaults.is_from_file(context, "data") else data


@commands.command(app)
def compare(
    context: typer.Context,
    data: DataFlags,
    place: PlaceFlags,
    endpoints: EndpointFlags,
    reference: Annotated[str, Argument(help="NAME, NAME:VERSION or a golden file.")] = "pt",
    candidates: Annotated[
        list[str] | None, Argument(help="The same, or sagemaker://ENDPOINT[/MODEL]. Default: trt.")
    ] = None,
    precision: Annotated[
        str | None,
        Option(
            metavar="|".join(each.name for each in PRECISIONS),
            help="The precision whose error is tolerated. Default: the manifest's, or fp16.",
        ),
    ] = None,
    tolerance: Annotated[
        list[str] | None,
        Option(metavar="[OUTPUT.]CHECK=LIMIT", help="Your own limit for a check. Repeatable."),
    ] = None,
    output_kind: Annotated[
        list[str] | None,
        Option(metavar="OUTPUT=KIND", help="logits, probabilities, embedding or values."),
    ] = None,
    min_top1: Annotated[
        float | None, Option(metavar="FRACTION", help="Fail below this accuracy.")
    ] = None,
    require_data: Annotated[
        bool, Option("--require-data", help="Refuse to run on random inputs.")
    ] = False,
    eager: Annotated[
        bool, Option("--eager", help="Build the reference from the source in its manifest.")
    ] = False,
    trust_pickle: options.Trust = False,
    json: options.Json = None,
    junit: Annotated[Path | None, Option(metavar="FILE", help="Write JUnit XML.")] = None,
    markdown: Annotated[Path | None, Option(metavar="FILE", help="Write a CI job summary.")] = None,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write one page with plots.")] = None,
    save_worst: Annotated[
        Path | None, Option(metavar="FILE", help="On failure, save the worst samples.")
    ] = None,
) -> None:
    """Send the same inputs to the reference and each candidate. Exit 1 unless they are one
    model."""
    limits = {
        k: shape_syntax.parse_numbers(v, "--tolerance")[0]
        for k, v in options.pairs(tolerance, "--tolerance").items()
    }
    policy = Policy(
        precision, limits, options.pairs(output_kind, "--output-kind"), min_top1, require_data
    )
    _prepare(json, junit, markdown, html, save_worst)
    names = [reference, *(candidates or ["trt"])]
    if defaults.is_from_file(context, "eager"):  # A golden file has no source to build.
        eager = eager and not golden.names_golden_file(reference, Repository(place.repo))
    with endpoints.resolved(names, place.repo) as models, console.progress("Comparing") as progress:
        report = validate.compare(
            models[0],
            models[1:],
            data=_data_for(context, reference, data.data, place.repo),
            data_options=data.options(),
            location=place.location(),
            policy=policy,
            eager=eager,
            trust_pickle=trust_pickle,
            save_worst=save_worst,
            progress=progress,
        )
    show.report(report, brief=len(report.candidates) > 2)
    formats: dict[Format, Path | None] = {
        "json": json,
        "junit": junit,
        "markdown": markdown,
        "html": html,
    }
    for format, path in formats.items():
        if path:
            files.write_text(path, validate.render(report, format))
    if not report.passed:
        if save_worst:
            failed = [each for each in report.candidates if each.verdict == "fail"]
            words = ["validate", "compare", str(save_worst), *(each.name for each in failed)]
            words += ["--repo", str(place.repo)] * (place.repo != DEFAULT_REPO)
            words += (
                ["--local"]
                if place.local
                else ["--start-server"]
                if place.start_server
                else ["--url", failed[0].location]
            )
            words += ["--precision", precision] if precision else []
            console.say("Replay the worst samples:", shlex.join(words))
        raise typer.Exit(1)


@commands.command(app)
def predict(
    model: Model,
    image: Annotated[Path, Argument(help="An image file.")],
    pixels: PixelFlags,
    place: PlaceFlags,
    endpoints: EndpointFlags,
    top: Annotated[int, Option(metavar="N", help="How many classes to show.")] = 10,
    labels: options.Labels = None,
) -> None:
    """Classify one image."""
    settings = DataOptions(preprocessing=pixels.preprocessing(), labels=labels)
    with endpoints.resolved([model], place.repo) as (runner,):
        found = validate.predict(
            runner, image, top=top, data_options=settings, location=place.location()
        )
    console.say(
        f"Answered by {found.model}" + (f": {found.description}" if found.description else ""),
        to=console.err,
    )
    console.table(
        ("Class", "Probability"),
        ((each.label, f"{each.probability:7.2%}") for each in found.guesses),
    )


@commands.command(app)
def record(
    context: typer.Context,
    data: DataFlags,
    place: PlaceFlags,
    model: Model = "pt",
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="Default: MODEL.golden.")
    ] = None,
) -> None:
    """Save inputs and the model's answers as a golden file, to stand in for it in `compare`."""
    output = output or Path(f"{model.rpartition('/')[2].partition(':')[0]}.golden")
    _prepare(output)
    with console.progress("Recording") as progress:
        count = validate.record(
            model,
            output=output,
            data=_data_for(context, model, data.data, place.repo),
            data_options=data.options(),
            location=place.location(),
            progress=progress,
        )
    console.say(
        f"Recorded {count:,} samples. Use them: validate compare {shlex.quote(str(output))} trt"
    )


@commands.command(app)
def lint(
    server: ServerFlags,
    path: Annotated[
        Path | None, Argument(help="A repository, a model or a config. Default: --repo.")
    ] = None,
    run: Annotated[
        bool, Option(help="Run each TorchScript file in a child process. That runs its code.")
    ] = True,
    release: Annotated[
        str | None, Option(metavar="YY.MM", help="The Triton image that is to load it.")
    ] = None,
    json: options.Json = None,
    repo: options.Repo = DEFAULT_REPO,
) -> None:
    """Find what would make Triton fail to load, fail requests or answer wrongly."""
    if server.url and not path:
        found = validate.lint_server(server.endpoint(), release=release)
    else:
        found = validate.lint(path or repo, run=run, release=release)
    if json:
        files.write_json(
            json, {"format_version": findings.FORMAT_VERSION, "findings": plain(found)}
        )
    show.findings(found)
    if any(each.severity == "error" for each in found):
        raise typer.Exit(1)


@commands.command(app)
def diagnose(
    data: DataFlags,
    model: Model = "pt",
    json: options.Json = None,
    plot: options.Plot = None,
    repo: options.Repo = DEFAULT_REPO,
) -> None:
    """Find where FP16 breaks a model, and which modules to keep in FP32."""
    _prepare(json, plot)
    found = validate.diagnose(model, data=data.data, data_options=data.options(), repo=repo)
    show.diagnosis(found)
    if json:
        files.write_json(json, found.to_json())
    if plot:
        files.write_bytes(plot, plots.diagnosis(found))
    if found.keep_fp32 is None:
        raise typer.Exit(1)


@commands.command(app)
def profile(
    data: DataFlags,
    place: PlaceFlags,
    models: Annotated[list[str] | None, Argument(help="Default: all of the repository's.")] = None,
    batch_sizes: Annotated[
        str | None, Option(metavar="1,8", help="Default: 1 and the largest.")
    ] = None,
    concurrency: Annotated[str, Option(metavar="1,4", help="Numbers of clients at once.")] = "1,4",
    window: Annotated[
        float, Option(metavar="SECONDS", help="The length of one measurement.")
    ] = 1.0,
    json: options.Json = None,
    plot: options.Plot = None,
) -> None:
    """Measure served models' throughput and latency."""
    _prepare(json, plot)
    found = validate.profile(
        models or (),
        batch_sizes=options.sizes(batch_sizes, "--batch-sizes") or (),
        concurrency=shape_syntax.parse_sizes(concurrency, "--concurrency"),
        window_seconds=window,
        data=data.data,
        data_options=data.options(),
        location=place.location(),
    )
    show.profiles(found)
    if json:
        files.write_json(
            json, {"format_version": profiling.FORMAT_VERSION, "profiles": plain(found)}
        )
    if plot:
        files.write_bytes(plot, plots.profiles(found))


@commands.command(app)
def select(
    reference: Model = "pt",
    by: Annotated[
        Literal["throughput", "latency", "both"] | None,
        Option(help="Default: both; under a budget, throughput."),
    ] = None,
    latency_budget_ms: Annotated[
        float | None, Option(metavar="MS", help="Count only measurements with a p99 within this.")
    ] = None,
    repo: options.Repo = DEFAULT_REPO,
) -> None:
    """Choose the fastest variant that passed `compare`, for `deploy`."""
    strategy = Strategy(
        by or ("both" if latency_budget_ms is None else "throughput"), latency_budget_ms
    )
    show.selection(validate.select(reference, strategy=strategy, repo=repo))
