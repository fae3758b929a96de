"""`convert rollback` and `convert prune`: serving an old version again, and removing old ones."""

from triton_parity.convert import publishing, version_listing
from triton_parity.convert.publishing import EditedConfig, Target
from triton_parity.core.errors import InputError
from triton_parity.core.files import StrPath
from triton_parity.core.repository import atomic_write, store
from triton_parity.core.repository.store import Artifact, Repository
from triton_parity.core.triton import config as configs


def rollback(
    name: str,
    version: int | None = None,
    *,
    edited_config: EditedConfig = "refuse",
    repo: StrPath = store.DEFAULT,
) -> Artifact:
    """Serve an earlier version again, under the config that it had. Nothing is deleted.

    Args:
        name: The model.
        version: The version to serve. By default, the one that was served before.
        edited_config: What to do if the current config was edited by hand.
        repo: The model repository.
    """
    repository = Repository(repo)
    repository.get(store.check_name(name))  # Fail before the lock creates a missing repository.
    target = Target(repository, name, edited_config=edited_config)
    switched: list[Artifact] = []
    with atomic_write.writing(repository, switched) as scratch:
        current = repository.get(name)
        base, generated = target.base_config()
        if version is None:
            version = _previous_version(current)
        chosen = repository.get(f"{name}:{version}")
        if chosen.version == current.version:
            return current
        saved = chosen.folder / store.LAST_CONFIG
        if generated and saved.exists():
            config = configs.read(saved, skip_unknown=False)
            generated = configs.is_stamped(configs.read_text(saved))
        elif chosen.manifest:
            config = publishing.build_config(name, chosen.manifest, version, base or current.config)
        else:
            config = configs.copy(current.config)
        publishing.pin_newest(config, repository, name, chosen.version, chosen.manifest)
        publishing.require_servable(name, config, chosen.path)
        atomic_write.replace_config(target.folder, configs.render(config, stamp=generated), scratch)
        switched.append(chosen)
        (chosen.folder / store.REJECTED).unlink(missing_ok=True)
        if chosen.version < current.version:
            (current.folder / store.REJECTED).touch()
    return repository.get(name)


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
    removed = []
    with atomic_write.writing(Repository(repo).require()) as scratch:
        for each in version_listing.list_versions(name, repo=repo):
            folder = each.artifact.folder.parent
            # Keep the highest version even if it was rolled back, or its number would be reused.
            kept = store.trusted_versions(folder)[-keep:] + store.versions(folder)[-1:]
            if not each.served and each.artifact.version not in kept:
                removed.append(each.artifact)
        for artifact in removed:
            if not dry_run and artifact.folder.is_dir():
                atomic_write.remove(artifact.folder, scratch)
    return removed
