"""`convert promote`: copying the versions that passed `compare` into another repository."""

from collections.abc import Sequence
from pathlib import Path

from triton_parity.convert import publishing, variants, version_listing
from triton_parity.convert.publishing import EditedConfig, Target
from triton_parity.core import files
from triton_parity.core.errors import InputError, RefusedError, listing
from triton_parity.core.repository import atomic_write, results, store
from triton_parity.core.repository import manifest as manifests
from triton_parity.core.repository.results import Results, VersionId
from triton_parity.core.repository.store import Artifact, Repository
from triton_parity.core.triton import config as configs


def promote(
    destination: files.StrPath,
    models: Sequence[str] = (),
    *,
    edited_config: EditedConfig = "refuse",
    repo: files.StrPath = store.DEFAULT,
) -> list[Artifact]:
    """Copy versions that passed `compare`, or were the reference of one, and return the copies.

    Args:
        destination: The repository to copy into. A version keeps its number if that is free.
        models: Each as NAME or NAME:VERSION. By default, every served version that passed.
        edited_config: What to do if a config in the destination was edited by hand.
        repo: The repository to copy from.

    Raises:
        RefusedError: One of `models` has not passed, or no model has.
    """
    source, live = Repository(repo).require(), Repository(destination)
    if live.path.resolve().is_relative_to(source.path.resolve()):
        raise InputError("The destination is, or lies inside, the repository itself.")
    recorded = results.read(source)
    chosen = _select_passed(source, models, recorded)
    targets = {a.name: Target(live, a.name, edited_config=edited_config) for a, _ in chosen}
    promoted: list[Artifact] = []
    with atomic_write.writing(live, promoted) as scratch:
        # Run every check that can fail before the first model switches.
        results.read(live)
        for artifact, _ in chosen:
            _check_destination(artifact, targets[artifact.name])
        copies = {}
        for artifact, version_id in chosen:
            copy = _copy(artifact, version_id.sha256, targets[artifact.name], scratch)
            promoted.append(copy)
            copies[version_id] = VersionId(copy.name, copy.version, version_id.sha256)
        results.copy_verdicts(recorded, copies, live)
    return promoted


def _select_passed(
    source: Repository, models: Sequence[str], recorded: Results
) -> list[tuple[Artifact, VersionId]]:
    """Return the versions to promote. A stale variant counts only if named as NAME:VERSION."""
    if not models:
        version_listing.warn_of_unreadable(source)
    requested = [source.get(model) for model in models] or source.current()
    stale = [each for model in source.current() for each in variants.stale_variants(model)]
    passed, failed = [], []
    for artifact in requested:
        version_id = VersionId.of(artifact)
        if recorded.passed(version_id) and (artifact not in stale or str(artifact) in models):
            passed.append((artifact, version_id))
        else:
            failed.append(artifact)
    if not passed or (failed and models):
        raise RefusedError(
            f"Nothing was promoted: {listing(failed) or 'no model'} did not pass "
            "`validate compare`, or it or its parent has changed since.",
            "Run: validate compare REFERENCE CANDIDATE --data DATA",
        )
    return passed


def _check_destination(artifact: Artifact, target: Target) -> None:
    _served_version(target)  # Raises if the config was edited by hand, or a file is damaged.
    publishing.require_servable(artifact.name, artifact.config, artifact.path)
    # Warm-up files belong to no version, so they are not copied with one.
    for sample in artifact.config.model_warmup:
        for tensor in sample.inputs.values():
            needed = target.folder / "warmup" / tensor.input_data_file
            if tensor.input_data_file and not needed.is_file():
                raise RefusedError(
                    f"Nothing was promoted: {artifact} needs {needed}.", "Copy it there first."
                )


def _served_version(target: Target) -> Artifact | None:
    """Return the version that the target serves, if this tool wrote its config."""
    base, generated = target.base_config()
    return target.repo.find(target.name) if generated and base is not None else None


def _copy(artifact: Artifact, sha256: str, target: Target, scratch: Path) -> Artifact:
    """Serve `artifact` in the target. If its file is served already, update only the config."""
    served = _served_version(target)
    if served and served.manifest == artifact.manifest and VersionId.of(served).sha256 == sha256:
        _, config, text = _prepare_copy(artifact, sha256, target, served.version)
        if config != served.config:
            atomic_write.replace_config(target.folder, text, scratch)
        return target.repo.get(str(served))
    version = max(atomic_write.next_version(target.folder), artifact.version)
    content, _, text = _prepare_copy(artifact, sha256, target, version)
    atomic_write.add_version(target.folder, version, content, text, scratch)
    return target.repo.get(f"{artifact.name}:{version}")


def _prepare_copy(
    artifact: Artifact, sha256: str, target: Target, version: int
) -> tuple[dict[str, Path], configs.Config, str]:
    """Return the copy's files by name, the config that serves it, and that config's text."""
    content = {
        path.relative_to(artifact.folder).as_posix(): path
        for path in artifact.folder.rglob("*")
        if path.is_file() and path.name not in (store.LAST_CONFIG, store.REJECTED)
    }
    base, generated = target.base_config()
    config = configs.copy(artifact.config if generated or base is None else base)
    if generated:
        for index, output in enumerate(config.output):
            if output.label_filename:
                name = store.LABELS if artifact.manifest else f"labels-{index}.txt"
                content[name] = artifact.folder.parent / output.label_filename
                output.label_filename = f"{version}/{name}"
    elif artifact.manifest:
        config = publishing.build_config(artifact.name, artifact.manifest, version, config)
    configs.pin(config, [version], [sha256] if manifests.FILE in content else [])
    return content, config, configs.render(config, stamp=generated)
