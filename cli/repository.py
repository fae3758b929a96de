"""The `convert` commands that look at a repository, or look after it."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from triton_parity import convert
from triton_parity.cli import commands, console, options
from triton_parity.cli.options import DEFAULT_REPO, ServingFlags
from triton_parity.core import files
from triton_parity.core.errors import listing
from triton_parity.core.repository.store import Repository, split_reference
from triton_parity.validate.reports.report import plain

FORMAT_VERSION = 1
Model = Annotated[str, Argument(help="The model's name.")]
AnyModel = Annotated[str | None, Argument(help="One model. Default: all.")]


def config(
    model: Model,
    serving: ServingFlags,
    dry_run: options.DryRun = False,
    repo: options.Repo = DEFAULT_REPO,
) -> None:
    """Change how a model is served, keeping the rest of its config, and show the difference."""
    diff = convert.configure(model, serving.options(), dry_run=dry_run, repo=repo)
    console.say(diff.rstrip() or "Nothing changes.")


def inspect(
    path: Annotated[str, Argument(help="A file, or a model's folder or name.")],
    json: options.Json = None,
    repo: options.Repo = DEFAULT_REPO,
) -> None:
    """Say what a model file is, with no GPU and without unpickling it."""
    info = convert.inspect(path, repo=repo)
    if json:
        files.write_json(json, {"format_version": FORMAT_VERSION, **plain(info)})
    console.say(f"{info.path} is {info.description}, of {info.size:,} bytes.")
    rows = [("sha256", info.sha256), ("forward", info.forward), ("tensors", info.tensors)]
    rows += [("engine", str(engine)) for engine in info.engines]
    rows.append(("unpickles", listing(info.pickled, 20)))
    if made := info.manifest:
        rows += [
            ("kind", f"{made.description}, {made.precision.upper()}"),
            ("signature", f"{made.signature}, max_batch_size {made.signature.max_batch_size}"),
            (
                "made from",
                f"{made.parent.name}:{made.parent.version}"
                if made.parent
                else made.source.get("name"),
            ),
            ("kept in FP32", listing(made.keep_fp32)),
            ("made with", listing(f"{name} {version}" for name, version in made.libraries.items())),
            ("GPU", made.gpu),
        ]
    for name, value in rows:
        if value:
            console.say(f"  {name:<13}{value}")


def list_(
    model: AnyModel = None, json: options.Json = None, repo: options.Repo = DEFAULT_REPO
) -> None:
    """Show each model's versions, and which are served."""
    versions = convert.list_versions(model, repo=repo)
    if json:
        entries = [
            {
                "name": v.artifact.name,
                "version": v.artifact.version,
                "served": v.served,
                "verdict": v.verdict,
            }
            | {"manifest": v.artifact.manifest and v.artifact.manifest.to_json()}
            for v in versions
        ]
        files.write_json(json, {"format_version": FORMAT_VERSION, "versions": entries})
    rows = []
    for each in versions:
        made = each.artifact.manifest
        origin = made and (
            f"{made.parent.name}:{made.parent.version}" if made.parent else made.source.get("name")
        )
        about = (
            (made.description, origin, made.sha256[:12], made.created)
            if made
            else ("no manifest", "", "", "")
        )
        rows.append((each.artifact, "yes" * each.served, each.verdict or "", *about))
    if rows:
        console.table(
            ("Version", "Served", "Compare", "What it is", "Made from", "sha256", "Created"), rows
        )
    else:
        console.say(f"{repo} holds no model.")


def rollback(
    model: Model,
    to: Annotated[
        int | None, Option(metavar="VERSION", help="Default: the one served before.")
    ] = None,
    edited_config: options.EditedConfig = "refuse",
    repo: options.Repo = DEFAULT_REPO,
) -> None:
    """Serve an earlier version again, together with its config."""
    name, version = split_reference(model)
    artifact = convert.rollback(
        name, version if to is None else to, edited_config=edited_config, repo=repo
    )
    console.say(f"'{name}' now serves version {artifact.version}.")
    for stale in convert.stale_variants(artifact):
        console.say(f"{stale} was made from other weights. Roll it back too, or rebuild it.")


def prune(
    model: AnyModel = None,
    keep: Annotated[
        int, Option(metavar="N", help="The newest versions to keep, besides those served.")
    ] = 2,
    dry_run: options.DryRun = False,
    repo: options.Repo = DEFAULT_REPO,
) -> None:
    """Remove old versions."""
    removed = convert.prune(model, keep=keep, dry_run=dry_run, repo=repo)
    console.say(
        f"{'Would remove' if dry_run else 'Removed'} {listing(removed, 1000) or 'nothing'}."
    )


def promote(
    to: Annotated[Path, Option(metavar="REPOSITORY", help="The repository to copy into.")],
    models: Annotated[list[str] | None, Argument(help="Default: every model that passed.")] = None,
    edited_config: options.EditedConfig = "refuse",
    repo: options.Repo = DEFAULT_REPO,
) -> None:
    """Copy exactly the versions that passed `validate compare` into another repository."""
    promoted = convert.promote(to, models or (), edited_config=edited_config, repo=repo)
    console.say(f"{to} now serves {listing(promoted, 1000)}.")
    left = [
        each for each in Repository(repo).current() if each.name not in {p.name for p in promoted}
    ]
    if left and not models:
        console.say(f"Left out, as they have not passed: {listing(left, 1000)}.")


def register(app: typer.Typer) -> None:
    for function in (config, inspect, list_, promote, rollback, prune):
        commands.command(app, function.__name__.rstrip("_"))(function)
