"""The `convert` commands that inspect and maintain a model repository."""

import shlex
from typing import Annotated

import typer
from typer import Argument, Option

from triton_parity import convert
from triton_parity.cli import commands, console, options
from triton_parity.cli.options import DEFAULT_REPO, ServingFlags
from triton_parity.core import files
from triton_parity.core.errors import listing
from triton_parity.core.repository import locations, store
from triton_parity.core.repository.manifest import Manifest
from triton_parity.core.repository.store import split_reference
from triton_parity.validate.reports.report import plain

FORMAT_VERSION = 1
_MAX_CLASSES_LISTED = 20
_MAX_VERSIONS_LISTED = 1000
Model = Annotated[str, Argument(help="The model's name.")]
AnyModel = Annotated[str | None, Argument(help="A model's name. Default: all models.")]
FolderOrBucket = Annotated[
    str,
    Option(
        "--repo",
        envvar="TRITON_PARITY_REPO",
        metavar="PATH",
        help="The model repository: a folder, or s3://BUCKET/PREFIX.",
    ),
]


def config(
    model: Model,
    serving: ServingFlags,
    dry_run: options.DryRun = False,
    repo: options.Repo = DEFAULT_REPO,
) -> None:
    """Change a model's serving options. Keeps the rest of config.pbtxt, and prints the diff."""
    diff = convert.configure(model, serving.options(), dry_run=dry_run, repo=repo)
    console.say(diff.rstrip() or "Nothing changes.")


def inspect(
    path: Annotated[str, Argument(help="A model file, a model's folder or a model's name.")],
    json: options.Json = None,
    repo: options.Repo = DEFAULT_REPO,
) -> None:
    """Describe a model file. Needs no GPU, and does not unpickle the file."""
    info = convert.inspect(path, repo=repo)
    if json:
        files.write_json(json, {"format_version": FORMAT_VERSION, **plain(info)})
    console.say(f"{info.path} is {info.description} ({info.size:,} bytes).")
    rows = [("sha256", info.sha256), ("forward", info.forward), ("tensors", info.tensors)]
    rows += info.details.items()
    rows += [("engine", str(engine)) for engine in info.engines]
    rows.append(("unpickles", listing(info.pickled, _MAX_CLASSES_LISTED)))
    rows.append(("processor", listing(info.processor)))
    manifest = info.manifest
    if manifest:
        signature = manifest.signature
        libraries = listing(f"{name} {version}" for name, version in manifest.libraries.items())
        rows += [
            ("kind", _kind(manifest)),
            ("signature", f"{signature}, max_batch_size {signature.max_batch_size}"),
            ("made from", _origin(manifest)),
            ("traced with", shlex.join(manifest.trace_flags)),
            ("task", manifest.task),
            ("output kinds", listing(map("=".join, manifest.output_kinds.items()))),
            ("kept in FP32", listing(manifest.keep_fp32)),
            ("calibrated", _calibration(manifest)),
            ("made with", libraries),
            ("GPU", manifest.gpu),
        ]
    for name, value in rows:
        if value:
            console.say(f"  {name:<12} {value}")


def _kind(manifest: Manifest) -> str:
    target = manifest.options.get("target")  # An INT8 file's form.
    detail = f"made with --target {target}" if target else manifest.precision.upper()
    return f"{manifest.description}, {detail}"


def _calibration(manifest: Manifest) -> str | None:
    recorded = manifest.options.get("calibration")
    if not recorded:
        return None
    return f"on {recorded['count']:,} samples of {recorded['data'] or 'data given in Python'}"


def _origin(manifest: Manifest) -> str | None:
    parent = manifest.parent
    return f"{parent.name}:{parent.version}" if parent else manifest.source.get("name")


def list_(
    model: AnyModel = None, json: options.Json = None, repo: FolderOrBucket = store.DEFAULT
) -> None:
    """Show each model's versions, which are served, and their verdicts."""
    versions = convert.list_versions(model, repo=repo)
    if json:
        entries = [
            {
                "name": v.artifact.name,
                "version": v.artifact.version,
                "served": v.served,
                "verdict": v.verdict,
                "standing": v.standing,
                "note": v.note,
                "damaged": v.damaged,
                "manifest": v.artifact.manifest.to_json() if v.artifact.manifest else None,
            }
            for v in versions
        ]
        files.write_json(json, {"format_version": FORMAT_VERSION, "versions": entries})
    rows = []
    for each in versions:
        manifest = each.artifact.manifest
        details: tuple[str | None, ...] = ("damaged" if each.damaged else "no manifest", "", "", "")
        if manifest:
            short_hash = manifest.sha256[:12]
            details = (manifest.description, _origin(manifest), short_hash, manifest.created)
        verdict = each.verdict or ("reference" if each.standing == "pass" else "")
        rows.append((each.artifact, "yes" if each.served else "", verdict, *details))
    if rows:
        headings = ("Version", "Served", "Verdict", "Description", "Made from", "sha256", "Created")
        console.table(headings, rows)
        for each in versions:
            if each.note and not each.damaged and (each.served or each.standing != "unjudged"):
                console.say(f"{each.artifact}: {each.note}.", to=console.err)
    else:
        console.say(f"There are no models in {repo}.")


def rollback(
    model: Model,
    to: Annotated[
        int | None,
        Option(metavar="VERSION", help="The version to serve. Default: the previous one."),
    ] = None,
    edited_config: options.EditedConfig = "refuse",
    force: Annotated[
        bool, Option("--force", help="Serve it even if it has failed. This is recorded.")
    ] = False,
    repo: FolderOrBucket = store.DEFAULT,
) -> None:
    """Serve an earlier version again, together with its config."""
    name, version = split_reference(model)
    artifact = convert.rollback(
        name, version if to is None else to, edited_config=edited_config, force=force, repo=repo
    )
    console.say(f"'{name}' now serves version {artifact.version}.")
    with locations.opened(repo) as repository:
        for stale in convert.stale_variants(repository.get(name)):
            console.say(f"{stale} was made from other weights. Roll it back too, or rebuild it.")


def prune(
    model: AnyModel = None,
    keep: Annotated[
        int, Option(metavar="N", help="How many newest versions to keep, besides those served.")
    ] = 2,
    dry_run: options.DryRun = False,
    repo: options.Repo = DEFAULT_REPO,
) -> None:
    """Delete old versions of models."""
    removed = convert.prune(model, keep=keep, dry_run=dry_run, repo=repo)
    verb = "Would remove" if dry_run else "Removed"
    console.say(f"{verb} {listing(removed, _MAX_VERSIONS_LISTED) or 'nothing'}.")


def promote(
    to: Annotated[
        str, Option(metavar="REPOSITORY", help="Where to copy to: a folder, or s3://BUCKET/PREFIX.")
    ],
    models: Annotated[
        list[str] | None, Argument(help="Models to copy. Default: all that passed.")
    ] = None,
    edited_config: options.EditedConfig = "refuse",
    require_data: Annotated[
        bool, Option("--require-data", help="Do not count a pass on random inputs.")
    ] = False,
    force: Annotated[
        bool, Option("--force", help="Also copy models that have not passed. This is recorded.")
    ] = False,
    repo: options.Repo = DEFAULT_REPO,
) -> None:
    """Copy validated models into another repository. They must have passed `validate compare`."""
    promoted = convert.promote(
        to,
        models or (),
        edited_config=edited_config,
        require_data=require_data,
        force=force,
        repo=repo,
    )
    console.say(f"{to} now serves {listing(promoted, _MAX_VERSIONS_LISTED)}.")
    promoted_names = {each.name for each in promoted}
    left = [each for each in store.Repository(repo).current() if each.name not in promoted_names]
    if left and not models:
        console.say(f"Not copied: {listing(left, _MAX_VERSIONS_LISTED)}.")


def register(app: typer.Typer) -> None:
    for function in (config, inspect, list_, promote, rollback, prune):
        commands.command(app, function.__name__.rstrip("_"))(function)
