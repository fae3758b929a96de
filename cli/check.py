"""`triton-parity check`."""

from collections.abc import Sequence
from contextlib import chdir
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from triton_parity import convert
from triton_parity.cli import console, defaults, model_tables, options, show
from triton_parity.cli.convert import Engine
from triton_parity.cli.options import LocationFlags
from triton_parity.convert import CheckReport, ModelSpec
from triton_parity.convert.ci.one_model import as_problem
from triton_parity.convert.ci.report import ModelResult, Outcome
from triton_parity.core import InputError, ParityError, UnavailableError, any_error, files
from triton_parity.core.errors import listing, suggest
from triton_parity.core.repository.store import Repository
from triton_parity.validate import Location
from triton_parity.validate.reports.render import ReportFormat, percent


def check(
    context: typer.Context,
    where: LocationFlags,
    models: Annotated[
        list[str] | None,
        Argument(metavar="[MODEL]...", help="The models to check. Default: all."),
    ] = None,
    engine: Annotated[
        Engine | None,
        Option(
            help="With --url, the kind of server to build TensorRT engines for. "
            "Default: compose if Docker has an NVIDIA runtime."
        ),
    ] = None,
    json: options.Json = None,
    junit: Annotated[Path | None, Option(metavar="FILE", help="Write JUnit XML.")] = None,
    markdown: Annotated[
        Path | None, Option(metavar="FILE", help="Write a Markdown summary.")
    ] = None,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write an HTML page.")] = None,
    save_worst_in: Annotated[
        Path | None, Option(metavar="FOLDER", help="Save each failure's worst samples for replay.")
    ] = None,
) -> None:
    """Convert, serve and compare the models in pyproject.toml.

    Each model is a table, [tool.triton-parity.models.NAME]. Only what has changed is converted.
    Without --url or --local, one embedded server is started for the run. Exit 0 only if every
    model was compared, and passed.
    """
    paths: dict[ReportFormat, Path | None]
    paths = {"json": json, "junit": junit, "markdown": markdown, "html": html}
    for path in filter(None, paths.values()):  # A bad path should fail before the slow work.
        if path.is_dir():
            raise InputError(f"{path} is a folder.", "Name a file.")
        path.parent.mkdir(parents=True, exist_ok=True)
    try:
        project, known = model_tables.read(context.find_root().command)
        chosen = _choose(known, models or (), project)
        if not defaults.is_given(context, "repo"):
            where = replace(where, repo=project.parent / options.DEFAULT_REPO)
        Repository(where.repo)  # Refuses a URL, which would no longer look like one once absolute.
        location = _location(where)
        worst = _absolute(save_worst_in) if save_worst_in else None
        with chdir(project.parent):
            report = convert.check(
                chosen, location=location, engine=engine, save_worst_in=worst, plots=bool(html)
            )
    except ParityError as error:  # CI would otherwise publish the last run's reports.
        outcome = Outcome("check", problem=as_problem("prepare", error))
        _write(CheckReport((ModelResult("check", (outcome,)),)), paths)
        raise
    _show(report)
    all_written = _write(report, paths)
    raise typer.Exit(report.exit_code or (0 if all_written else UnavailableError.exit_code))


def _choose(known: list[ModelSpec], names: Sequence[str], project: Path) -> list[ModelSpec]:
    by_name = {model.name: model for model in known}
    for name in names:
        if name not in by_name:
            raise InputError(f"{project} has no model '{name}'.", suggest(name, by_name))
    return [by_name[name] for name in dict.fromkeys(names)] or known


def _absolute(path: Path) -> Path:
    return files.as_path(path, "option").absolute()


def _location(where: LocationFlags) -> Location:
    """Start a server unless told otherwise. Paths become absolute, since the folder changes."""
    changes: dict[str, Any] = {
        name: _absolute(value) for name, value in vars(where).items() if isinstance(value, Path)
    }
    if not (where.url or where.local):
        changes["start_server"] = True
    return replace(where, **changes).location()


def _write(report: CheckReport, paths: dict[ReportFormat, Path | None]) -> bool:
    """Write every format that can be written, and return whether all were."""
    all_written = True
    for format, path in paths.items():
        if path is None:
            continue
        try:
            files.write_text(path, convert.render_check(report, format))
        except (ParityError, OSError) as error:
            console.say("Error:", any_error.describe(error).message, to=console.err)
            all_written = False
    return all_written


def _show(report: CheckReport) -> None:
    """Print what went wrong in full, and then a line for each model and variant."""
    for each in report.outcomes:
        if each.report and not each.report.passed:
            show.report(each.report)
            console.say()
        if each.problem:
            console.say(f"{each.title}, at the step '{each.problem.step}':", each.status.upper())
            console.say(f"{each.problem.message}\n{each.problem.hint}".strip())
            console.say()
    rows = []
    for each in (outcome for model in report.failures_first for outcome in model.outcomes):
        status = each.status if each.status == "reference" else each.status.upper()
        top1 = "" if each.top1 is None else percent(each.top1)
        detail = "" if each.exit_code else each.summary
        rows.append((each.title, status, top1, each.conversion, detail))
    console.table(("Model", "Result", "Top-1", "Conversion", "Detail"), rows)
    console.say()
    for each in report.outcomes:
        if each.report and each.report.passed:
            for warning in (*each.report.warnings, *each.report.candidates[0].warnings):
                console.say("Warning:", f"{each.title}: {warning}")
    converted = listing(report.converted) or "nothing"
    summary = f"{report.summary} in {report.seconds:.1f} s. Converted {converted}."
    console.say(report.verdict.upper(), summary)
