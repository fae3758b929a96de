"""`convert rollback` and `convert prune`: serving an old version again, and removing old ones."""

import logging

from triton_parity.convert import publishing, version_listing
from triton_parity.convert.publishing import EditedConfig, Target
from triton_parity.core.errors import InputError, RefusedError
from triton_parity.core.files import StrPath
from triton_parity.core.repository import atomic_write, gate, locations, results, stand_ins, store
from triton_parity.core.repository.failures import Model
from triton_parity.core.repository.results import Override, Results, VersionId
from triton_parity.core.repository.store import Artifact, Repository
from triton_parity.core.triton import config as configs

log = logging.getLogger(__name__)


def rollback(
    name: str,
    version: int | None = None,
    *,
    edited_config: EditedConfig = "refuse",
    force: bool = False,
    repo: StrPath = store.DEFAULT,
) -> Artifact:
    """Serve an earlier version again, under the config that it had. Nothing is deleted.

    Args:
        name: The model.
        version: The version to serve. By default, the one that was served before.
        edited_config: What to do if the current config was edited by hand.
        force: Serve the version even if a failure stands against it, and record that.
        repo: The model repository: a folder, or `s3://BUCKET/PREFIX`.

    Raises:
        RefusedError: A failure stands against the version.
    """
    with locations.opened(repo, write=True) as repository:
        repository.get(store.check_name(name))  # Fail before the lock creates a missing repository.
        switched: list[Artifact] = []
        with atomic_write.writing(repository, switched) as scratch:
            current = repository.get(name)
            if version is None:
                version = _previous_version(current)
            chosen = repository.get(f"{name}:{version}")
            if chosen.version != current.version:
                target = Target(repository, name, edited_config=edited_config)
                config = _config_for(chosen, current, target)
                _require_no_failure(chosen, force)
                atomic_write.replace_config(target.folder, config, scratch)
                switched.append(chosen)
                (chosen.folder / store.REJECTED).unlink(missing_ok=True)
                if chosen.version < current.version:
                    (current.folder / store.REJECTED).touch()
        return locations.located(repository.get(name), repo)


def _config_for(chosen: Artifact, current: Artifact, target: Target) -> str:
    """Return the text of the config that serves `chosen`, after checking that it can."""
    base, generated = target.base_config()
    saved = chosen.folder / store.LAST_CONFIG
    if generated and saved.exists():
        config = configs.read(saved, skip_unknown=False)
        generated = configs.is_stamped(configs.read_text(saved))
    elif chosen.manifest:
        start = base or current.config
        config = publishing.build_config(chosen.name, chosen.manifest, chosen.version, start)
    else:
        config = configs.copy(current.config)
    publishing.pin_newest(config, target.repo, chosen.name, chosen.version, chosen.manifest)
    pinned = config.version_policy.specific.versions
    beside = [target.repo.get(f"{chosen.name}:{n}") for n in pinned if n != chosen.version]
    if any(not each.is_whole or _standing(each).status == "fail" for each in beside):
        configs.pin(config, [chosen.version], [chosen.manifest.sha256] if chosen.manifest else [])
    if not chosen.is_whole:
        raise InputError(f"{chosen} has no model file, so it cannot be served.")
    if not stand_ins.is_stand_in(chosen.path):  # A bucket's file was linted when it was promoted.
        publishing.require_servable(chosen.name, config, chosen.path)
    return configs.render(config, stamp=generated)


def _standing(artifact: Artifact) -> gate.Standing:
    """A stale variant has not failed here, since it may be rolled back before its parent."""
    return gate.standing(artifact, results.read_with_origins(artifact.repo), lineage=False)


def _require_no_failure(chosen: Artifact, force: bool) -> None:
    standing = _standing(chosen)
    if standing.status != "fail":
        return
    if not force:
        raise RefusedError(
            f"Nothing was changed: {chosen} is refused, as {standing.reason}.",
            "Name another version with --to. --force serves it all the same, and is recorded.",
        )
    model, failures = Model.of(chosen), tuple(each.id for each in standing.failures)
    override = Override(model.id, dict(model.covered), failures, standing.reason)
    results.merge(chosen.repo, Results(overrides=(override,)))
    log.warning("%s is served by --force, although %s.", chosen, standing.reason)


def _previous_version(current: Artifact) -> int:
    folder = current.folder.parent
    earlier = [number for number in store.trusted_versions(folder) if number < current.version]
    if not earlier:
        raise InputError(f"{current} is the earliest version.", f"See: convert list {current.name}")
    # Prefer a version that has been served: a publish that was killed leaves one that has not.
    served = [number for number in earlier if (folder / str(number) / store.LAST_CONFIG).exists()]
    return max(served or earlier)


def prune(
    name: str | None = None, *, keep: int = 2, dry_run: bool = False, repo: StrPath = store.DEFAULT
) -> list[Artifact]:
    """Remove old versions, and return them. A version that is served is never removed.

    Args:
        name: The model to prune. By default, every model.
        keep: How many of the newest versions to keep, not counting any that was rolled back.
        dry_run: Return the versions, but remove nothing.
        repo: The model repository.
    """
    if keep < 1:
        raise InputError(f"--keep must be at least 1, not {keep}.")
    repository = Repository(repo).require()
    removed: list[Artifact] = []
    with atomic_write.writing(repository) as scratch:
        if not name:
            version_listing.warn_of_unreadable(repository)
        for model in [repository.get(name)] if name else repository.current():
            folder = model.folder.parent
            present = store.versions(folder)
            # Keep the highest version even if it was rolled back, or its number would be reused.
            kept = store.trusted_versions(folder)[-keep:] + present[-1:]
            kept += store.served_versions(repository.get(model.name).config, present)
            removed += (repository.get(f"{model.name}:{n}") for n in present if n not in kept)
        if dry_run:
            return removed
        # The mark goes with its folder, and `promote` must still know of the rollback.
        marked = [VersionId.of(a) for a in removed if (a.folder / store.REJECTED).exists()]
        if marked or any(any(a.folder.glob(f"{store.UNSAVED_FAILURE}.*")) for a in removed):
            results.merge(repository, Results(rolled_back=tuple(marked)))
        for artifact in removed:
            if artifact.folder.is_dir():
                atomic_write.remove(artifact.folder, scratch)
    return removed
