"""Moving a finished version into a repository that a server may be polling.

Triton reads every folder in the repository as a model, and every numbered folder in a model as a
version, so a version is assembled elsewhere and renamed into place.
"""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from triton_parity.core import files
from triton_parity.core.errors import InputError, UnavailableError, listing
from triton_parity.core.repository import store
from triton_parity.core.repository.store import Repository
from triton_parity.core.triton import config as configs

_PARTIAL = ".partial-"
_STAGING = ".staging"
# A name for a file in the folder that `writing` yields, which is removed afterwards.
GENERATED = f"{_PARTIAL}generated"


@contextmanager
def writing(repo: Repository, switched: Sequence[object] = ()) -> Iterator[Path]:
    """Lock the repository, and yield the scratch folder that this module's other functions take.

    A command that takes several steps adds each version to `switched` once it is served, so that
    the error from a later step can say what has changed.
    """
    try:
        with repo.locked():
            root = repo.path.resolve()
            sibling = root.parent / f".{root.name}{_STAGING}"
            _remove_leftovers(root, sibling)
            try:
                # If the repository is a mount point, no rename from outside it works. Files are
                # then staged at its top level, where Triton ignores them.
                yield sibling if _can_rename(sibling, root) else root
            finally:
                _remove_leftovers(root, sibling)
    except OSError as error:
        state = "What it serves is unchanged."
        if switched:
            state = f"It now serves {listing(switched, most=100)}; the other models are unchanged."
        hint = "Check the folder and its permissions."
        if files.is_disk_full(error):
            hint = "Free some space; `convert prune` removes old versions."
        message = f"Cannot write to {repo.path}: {error.strerror or error}. {state}"
        raise UnavailableError(message, hint) from None


def _remove_leftovers(root: Path, sibling: Path) -> None:
    """Remove staged files, including those of a process that was killed."""
    for folder in (sibling, *root.glob(f"*/{_STAGING}")):
        shutil.rmtree(folder, ignore_errors=True)
    for leftover in root.glob(f"{_PARTIAL}*"):
        leftover.unlink()


def _can_rename(sibling: Path, root: Path) -> bool:
    source, target = sibling / "test", root / f"{_PARTIAL}test"
    try:
        sibling.mkdir()
        source.touch()
        source.rename(target)
    except OSError:
        return False
    target.unlink()
    return True


def _is_outside_repository(scratch: Path, model: Path) -> bool:
    """Return whether Triton cannot see `scratch`, so that folders can be assembled in it."""
    return scratch != model.resolve().parent


def next_version(model: Path, *, count_empty: bool = False) -> int:
    """Return the next free version number. An empty folder is free, unless `count_empty` is set."""
    folders = [child for child in model.iterdir() if child.is_dir()] if model.is_dir() else []
    used = [folder for folder in folders if count_empty or any(folder.iterdir())]
    return max([0, *(store.version_number(folder.name) or 0 for folder in used)]) + 1


def add_version(
    model: Path, version: int, content: Mapping[str, Path], config: str | None, scratch: Path
) -> None:
    """Add a version with the files in `content`, and switch the model to it.

    The new `config` is written last, and Triton loads the version only then. If `config` is None,
    Triton loads the version as soon as its folder appears.
    """
    staged: dict[str, Path] = {}
    for name, source in content.items():
        staged[name] = scratch / f"{_PARTIAL}{len(staged)}"
        shutil.copyfile(source, staged[name])
        files.sync(staged[name])
    outside = _is_outside_repository(scratch, model)
    if outside and not model.exists():
        _assemble(scratch / "model" / str(version), staged)
        if config is not None:
            files.write_text(scratch / "model" / configs.FILE, config)
        (scratch / "model").rename(model)
        return
    if config is not None and (pinned := pinned_config(model)):
        replace_config(model, pinned, scratch)
    is_new_model = not model.exists()
    target = model / str(version)
    staging = scratch / "version" if outside else model / _STAGING
    try:
        _assemble(staging, staged)
        with suppress(FileNotFoundError):
            target.rmdir()
        staging.rename(target)
        if config is not None:
            replace_config(model, config, scratch)
    except BaseException:  # Undo the addition, unless the switch has already happened.
        path = model / configs.FILE
        if not path.exists() or configs.read_text(path) != config:
            shutil.rmtree(model if is_new_model else target, ignore_errors=True)
        raise


def _assemble(folder: Path, staged: Mapping[str, Path]) -> None:
    folder.mkdir(parents=True)
    for name, path in staged.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.rename(folder / name)


def _config_and_served_versions(model: Path) -> tuple[configs.Config | None, list[int]]:
    try:
        config = configs.read(model / configs.FILE)
    except InputError:
        return None, []
    ensemble = config.platform == "ensemble"
    present = [v for v in store.versions(model) if ensemble or any((model / str(v)).glob("*"))]
    return config, store.served_versions(config, present)


def pinned_config(model: Path) -> str | None:
    """Return the model's config with its current versions pinned, unless they are already.

    Under a "latest" policy, Triton would load a new version at once.
    """
    config, served = _config_and_served_versions(model)
    if config is None or not served or config.version_policy.HasField("specific"):
        return None
    configs.pin(config, served)
    return configs.render(config)


def replace_config(model: Path, config: str, scratch: Path) -> None:
    """Replace a model's config atomically, keeping a copy of the old one."""
    path = model / configs.FILE
    if path.exists():
        old = path.read_bytes()
        _, served = _config_and_served_versions(model)
        copies = []
        if served:  # For a rollback to this version.
            copies.append(model / str(served[-1]) / store.LAST_CONFIG)
        if not configs.is_stamped(old.decode(errors="replace")):  # The user wrote or edited it.
            number = len(list(model.glob("config.replaced-*"))) + 1
            copies.append(model / f"config.replaced-{number}")
        for copy in copies:
            files.write_bytes(copy, old, scratch)
    files.write_text(path, config, scratch)


def remove(version: Path, scratch: Path) -> None:
    """Delete a version's folder, renaming it first so that Triton never sees half of it."""
    model = version.parent
    trash = scratch / "removed" if _is_outside_repository(scratch, model) else model / _STAGING
    shutil.rmtree(version.rename(trash))
