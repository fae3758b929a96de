"""The `validate` commands."""

import shlex
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from triton_parity import validate
from triton_parity.cli import (
    commands,
    console,
    defaults,
    options,
    replay,
    show,
    show_diagnosis,
    show_prediction,
)
from triton_parity.cli.options import DEFAULT_REPO, DataFlags, LocationFlags, ReplicaFlags
from triton_parity.cli.sagemaker import EndpointFlags
from triton_parity.core import InputError, files, shape_syntax
from triton_parity.core.precision import PRECISIONS
from triton_parity.core.repository.store import Repository
from triton_parity.core.triton import findings
from triton_parity.validate import DataOptions, Policy, Report, Strategy, golden, places, profiling
from triton_parity.validate.measure.output_kinds import KINDS
from triton_parity.validate.reports import plots
from triton_parity.validate.reports.render import ReportFormat
from triton_parity.validate.reports.report import plain

app = commands.group("Check models' outputs, configs and speed.")
Model = Annotated[str, Argument(help="The model: NAME or NAME:VERSION.")]
PlacedModel = Annotated[str, Argument(help="The model: NAME[:VERSION][@local|@URL].")]
OutputKinds = Annotated[
    list[str] | None, Option(metavar="OUTPUT=KIND", help=f"KIND is one of: {', '.join(KINDS)}.")
]


def _prepare_outputs(*paths: Path | None) -> None:
    """Create the output files' folders now, so that a bad path fails before the slow work."""
    for path in filter(None, paths):
        if path.is_dir():
            raise InputError(f"{path} is a folder.", "Name a file.")
        path.parent.mkdir(parents=True, exist_ok=True)


def _data_for(context: typer.Context, model: str, data: str | None, repo: Path) -> str | None:
    """Return --data, but ignore pyproject.toml's for a golden file, which has its own inputs."""
    is_golden = golden.names_golden_file(model, Repository(repo))
    return None if is_golden and defaults.is_from_file(context, "data") else data


@commands.command(app)
def compare(
    context: typer.Context,
    data: DataFlags,
    where: ReplicaFlags,
    endpoints: EndpointFlags,
    reference: Annotated[
        str, Argument(help="The trusted model: NAME[:VERSION][@local|@URL], or a golden file.")
    ] = "pt",
    candidates: Annotated[
        list[str] | None,
        Argument(
            help="The models to check, as NAME[:VERSION][@local|@URL] or "
            "sagemaker://ENDPOINT[/MODEL]. Default: trt."
        ),
    ] = None,
    precision: Annotated[
        str | None,
        Option(
            metavar="|".join(each.name for each in PRECISIONS),
            help="Tolerate this precision's rounding error. Default: the candidate's, or fp16.",
        ),
    ] = None,
    tolerance: Annotated[
        list[str] | None,
        Option(metavar="[OUTPUT.]CHECK=VALUE", help="Override a check's tolerance. Repeatable."),
    ] = None,
    output_kind: OutputKinds = None,
    min_top1: Annotated[
        float | None, Option(metavar="FRACTION", help="Fail if top-1 accuracy is below this.")
    ] = None,
    require_data: Annotated[
        bool, Option("--require-data", help="Stop rather than fall back to random inputs.")
    ] = False,
    retrained: Annotated[
        bool,
        Option("--retrained", help="Ask whether new weights are no worse, on labelled data."),
    ] = False,
    max_drop: Annotated[
        float | None,
        Option(
            metavar="FRACTION",
            help="With --retrained, the most top-1 accuracy that may be lost. Default: 0.005.",
        ),
    ] = None,
    eager: Annotated[
        bool, Option("--eager", help="Run the reference from its PyTorch source, in eager mode.")
    ] = False,
    trust_pickle: options.Trust = False,
    json: options.Json = None,
    junit: Annotated[Path | None, Option(metavar="FILE", help="Write JUnit XML.")] = None,
    markdown: Annotated[
        Path | None, Option(metavar="FILE", help="Write a Markdown report.")
    ] = None,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write an HTML report.")] = None,
    save_worst: Annotated[
        Path | None, Option(metavar="FILE", help="On failure, save the worst samples for replay.")
    ] = None,
    all_checks: Annotated[
        bool, Option("--all-checks", help="Also print the checks that passed.")
    ] = False,
) -> None:
    """Check that candidate models match a reference model.

    All models get the same inputs. Exit 1 if any candidate's outputs differ beyond tolerance.
    """
    tolerances = {
        check: _tolerance(value)
        for check, value in options.parse_pairs(tolerance, "--tolerance").items()
    }
    policy = Policy(
        precision=precision,
        tolerances=tolerances,
        output_kinds=options.parse_pairs(output_kind, "--output-kind"),
        min_top1=min_top1,
        require_data=require_data,
        retrained=retrained,
        max_drop=max_drop,
    )
    _prepare_outputs(json, junit, markdown, html, save_worst)
    names = [reference, *(candidates or ["trt"])]
    if defaults.is_from_file(context, "eager"):
        eager = eager and _can_be_eager(reference, where.repo)
    with endpoints.resolved(names, where.repo) as models, console.progress("Comparing") as progress:
        report = validate.compare(
            models[0],
            models[1:],
            data=_data_for(context, reference, data.data, where.repo),
            data_options=data.options(),
            location=where.location(),
            policy=policy,
            eager=eager,
            trust_pickle=trust_pickle,
            save_worst=save_worst,
            progress=progress,
        )
    show.report(report, all_checks=all_checks)
    _write_reports(report, {"json": json, "junit": junit, "markdown": markdown, "html": html})
    if not report.passed:
        if save_worst:
            replay.show(report, names, save_worst, where, policy)
        raise typer.Exit(1)


def _can_be_eager(reference: str, repo: Path) -> bool:
    """A golden file has no PyTorch source, and a model at a URL is meant to run there."""
    if golden.names_golden_file(reference, Repository(repo)):
        return False
    return not (places.has_place(reference) and places.parse(reference).url)


def _tolerance(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        hint = "Write one number, such as 0.05. A fraction takes no percent sign."
        raise InputError(f"Cannot read --tolerance '{text}'.", hint) from None


def _write_reports(report: Report, paths: dict[ReportFormat, Path | None]) -> None:
    """Write every format that can be written, and only then raise the first failure."""
    failures: list[Exception] = []
    for format, path in paths.items():
        if path is None:
            continue
        try:
            files.write_text(path, validate.render(report, format))
        except Exception as error:  # Whatever went wrong, the other formats are still wanted.
            if failures:
                console.say("Warning:", f"{path} was not written: {error}", to=console.err)
            failures.append(error)
    if failures:
        raise failures[0]


@commands.command(app)
def predict(
    model: PlacedModel,
    pixels: options.PreprocessingFlags,
    where: LocationFlags,
    endpoints: EndpointFlags,
    image: Annotated[
        Path | None,
        Argument(
            metavar="FILE",
            help="An image, a clip, or a file of one sample. FILE:LINE picks one row.",
        ),
    ] = None,
    text: Annotated[
        list[str] | None, Option(help="A text, in place of FILE. Give it twice for a pair.")
    ] = None,
    row: Annotated[
        str | None, Option(metavar="[HEADING=]NUMBER,...", help="A row, in place of FILE.")
    ] = None,
    top: Annotated[
        int, Option(metavar="N", help="How many classes, boxes or values to show.")
    ] = 10,
    labels: options.Labels = None,
    multi_label: options.MultiLabel = False,
    output_kind: OutputKinds = None,
    column: options.Columns = None,
    label_column: options.LabelColumn = None,
    tokenizer: Annotated[
        str | None,
        Option(metavar="ID_OR_FOLDER", help="Read text with this tokenizer, not the model's own."),
    ] = None,
    json: options.Json = None,
) -> None:
    """Show a model's answer to one sample: its classes, tags, boxes, transcript or values."""
    data_options = DataOptions(
        preprocessing=pixels.preprocessing(),
        labels=labels,
        columns=column or (),
        label_column=label_column,
        tokenizer=tokenizer,
    )
    _prepare_outputs(json)
    with endpoints.resolved([model], where.repo) as (runner,):
        result = validate.predict(
            runner,
            image,
            text=text or None,
            row=row,
            top=top,
            multi_label=multi_label,
            output_kinds=options.parse_pairs(output_kind, "--output-kind"),
            data_options=data_options,
            location=where.location(),
        )
    show_prediction.prediction(result, top)
    if json:
        files.write_json(json, result.to_json())


@commands.command(app)
def record(
    context: typer.Context,
    data: DataFlags,
    where: LocationFlags,
    model: PlacedModel = "pt",
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="File to write. Default: MODEL.golden."),
    ] = None,
) -> None:
    """Save a model's inputs and outputs as a golden file. `compare` takes it as a reference."""
    if golden.names_golden_file(model, Repository(where.repo)):
        name = Path(model).name.partition(":")[0]
    else:
        name = places.parse(model).name
    output = output or Path(f"{name}.golden")
    _prepare_outputs(output)
    with console.progress("Recording") as progress:
        count = validate.record(
            model,
            output=output,
            data=_data_for(context, model, data.data, where.repo),
            data_options=data.options(),
            location=where.location(),
            progress=progress,
        )
    command = shlex.join(["validate", "compare", str(output), "trt"])
    console.say(f"Recorded {count:,} samples. Use them: {command}")


@commands.command(app)
def lint(
    server: options.ServerFlags,
    path: Annotated[
        Path | None, Argument(help="A repository, model folder or config file. Default: --repo.")
    ] = None,
    run: Annotated[
        bool, Option(help="Also run each model file. This executes the file's code.")
    ] = True,
    release: Annotated[
        str | None, Option(metavar="YY.MM", help="The Triton release to check against.")
    ] = None,
    json: options.Json = None,
    repo: options.Repo = DEFAULT_REPO,
) -> None:
    """Check configs and model files for mistakes.

    Exit 1 if Triton would fail to load a model, fail requests or return wrong outputs.
    """
    if server.url and not path:
        result = validate.lint_server(server.endpoint(), release=release)
    else:
        result = validate.lint(path or repo, run=run, release=release)
    if json:
        document = {"format_version": findings.FORMAT_VERSION, "findings": plain(result)}
        files.write_json(json, document)
    show.findings(result)
    if any(each.severity == "error" for each in result):
        raise typer.Exit(1)


@commands.command(app)
def diagnose(
    data: DataFlags,
    model: Model = "pt",
    candidate: Annotated[
        str | None, Argument(help="A model to hold against MODEL, such as an ONNX file.")
    ] = None,
    precision: Annotated[
        str | None,
        Option(metavar="fp16|int8", help="What to search for. Default: the variant's, or fp16."),
    ] = None,
    target: Annotated[
        str | None,
        Option(metavar="cpu|tensorrt", help="The form of INT8. Default: the variant's, or cpu."),
    ] = None,
    json: options.Json = None,
    plot: options.Plot = None,
    repo: options.Repo = DEFAULT_REPO,
) -> None:
    """Find where FP16 or INT8 breaks a model. Suggests which modules to keep in FP32.

    For an ONNX file that fails against its parent, names the first layer at which they part.
    """
    _prepare_outputs(json, plot)
    result = validate.diagnose(
        model,
        candidate,
        precision=precision,
        target=target,
        data=data.data,
        data_options=data.options(),
        repo=repo,
    )
    show_diagnosis.diagnosis(result)
    if json:
        files.write_json(json, result.to_json())
    if plot and result.modules:
        files.write_bytes(plot, plots.diagnosis(result))
    elif plot:
        console.say("Warning:", f"{plot} was not written: only FP16 has a plot.", to=console.err)
    if result.keep_fp32 is None:
        raise typer.Exit(1)


@commands.command(app)
def profile(
    data: DataFlags,
    where: LocationFlags,
    models: Annotated[list[str] | None, Argument(help="Models to measure. Default: all.")] = None,
    batch_sizes: Annotated[
        str | None, Option(metavar="1,8", help="Batch sizes to send. Default: 1 and the largest.")
    ] = None,
    concurrency: Annotated[str, Option(metavar="1,4", help="Concurrent client counts.")] = "1,4",
    window: Annotated[float, Option(metavar="SECONDS", help="Duration of one measurement.")] = 1.0,
    json: options.Json = None,
    plot: options.Plot = None,
) -> None:
    """Measure served models' throughput and latency."""
    _prepare_outputs(json, plot)
    result = validate.profile(
        models or (),
        batch_sizes=options.parse_sizes(batch_sizes, "--batch-sizes") or (),
        concurrency=shape_syntax.parse_sizes(concurrency, "--concurrency"),
        window_seconds=window,
        data=data.data,
        data_options=data.options(),
        location=where.location(),
    )
    show.profiles(result)
    if json:
        entries = [plain({"model": each.model, "points": each.points}) for each in result]
        files.write_json(json, {"format_version": profiling.FORMAT_VERSION, "profiles": entries})
    if plot:
        files.write_bytes(plot, plots.profiles(result))


@commands.command(app)
def select(
    reference: Annotated[str, Argument(help="The model whose variants are ranked.")] = "pt",
    by: Annotated[
        Literal["throughput", "latency", "both"] | None,
        Option(
            help="What to rank by; 'both' is throughput divided by latency. "
            "Default: both, or throughput if there is a latency budget."
        ),
    ] = None,
    latency_budget_ms: Annotated[
        float | None, Option(metavar="MS", help="Ignore measurements with a higher p99 latency.")
    ] = None,
    repo: options.Repo = DEFAULT_REPO,
) -> None:
    """Choose the fastest variant that passed `compare`. `deploy` then uses it by default."""
    if by is None:
        by = "both" if latency_budget_ms is None else "throughput"
    strategy = Strategy(by=by, latency_budget_ms=latency_budget_ms)
    show.selection(validate.select(reference, strategy=strategy, repo=repo))
