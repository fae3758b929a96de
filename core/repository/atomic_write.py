"""Moving a finished version into a repository that a server may be polling.

Triton reads every folder in the repository as a model, and every numbered folder in a model as a
version, so nothing is built in place. Callers hold the repository's lock.
"""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from google.protobuf.text_format import ParseError

from triton_parity.core import files
from triton_parity.core.errors import InputError, UnavailableError, listing
from triton_parity.core.repository import store
from triton_parity.core.repository.store import Repository
from triton_parity.core.triton import config as configs

_PARTIAL = ".partial-"
_ASSEMBLY = ".staging"
# A name for a file in the folder that `writing` yields, which is cleared away afterwards.
GENERATED = f"{_PARTIAL}generated"


@contextmanager
def writing(repo: Repository, switched: Sequence[object] = ()) -> Iterator[Path]:
    """Lock the repository, and yield a folder from which a rename reaches it.

    A command that takes several steps adds each version to `switched` once it is served, so that
    the error from a later step can say what has changed.
    """
    try:
        with repo.locked():
            root = repo.path.resolve()
            beside = root.parent / f".{root.name}{_ASSEMBLY}"
            _sweep(root, beside)
            try:
                # A mount point has no neighbour within reach. Triton ignores plain files at the
                # top level, so they wait there instead.
                yield beside if _can_rename(beside, root) else root
            finally:
                _sweep(root, beside)
    except OSError as error:
        state = "What it serves is unchanged."
        if switched:
            state = f"It now serves {listing(switched, 100)}; the other models are unchanged."
        hint = "Check the folder and its permissions."
        if files.is_disk_full(error):
            hint = "Free some space; `convert prune` removes old versions."
        raise UnavailableError(
            f"Cannot write to {repo.path}: {error.strerror or error}. {state}", hint
        ) from None


def _sweep(root: Path, beside: Path) -> None:
    """Also clears up after a process that was killed."""
    for folder in (beside, *root.glob(f"*/{_ASSEMBLY}")):
        shutil.rmtree(folder, ignore_errors=True)
    for leftover in root.glob(f"{_PARTIAL}*"):
        leftover.unlink()


def _can_rename(beside: Path, root: Path) -> bool:
    try:
        beside.mkdir()
        (beside / "probe").touch()
        (beside / "probe").rename(root / f"{_PARTIAL}probe")
    except OSError:
        return False
    (root / f"{_PARTIAL}probe").unlink()
    return True


def next_version(model: Path, *, count_empty: bool = False) -> int:
    """An empty version folder, made by hand ahead of time, is still free, except in an ensemble."""
    used = [
        store.version_number(child.name) or 0
        for child in (model.iterdir() if model.is_dir() else ())
        if child.is_dir() and (count_empty or any(child.iterdir()))
    ]
    return max([0, *used]) + 1


def land(
    model: Path, version: int, content: Mapping[str, Path], config: str | None, scratch: Path
) -> None:
    """Add a version and switch to it. `config` pins it, so it is not loaded any earlier.

    With no config, the version's arrival is the switch.
    """
    staged: dict[str, Path] = {}
    for name, source in content.items():
        staged[name] = scratch / f"{_PARTIAL}{len(staged)}"
        shutil.copyfile(source, staged[name])
        files.sync(staged[name])
    in_reach = scratch != model.resolve().parent
    if in_reach and not model.exists():
        _assemble(scratch / "model" / str(version), staged)
        if config is not None:
            files.write_text(scratch / "model" / configs.FILE, config)
        (scratch / "model").rename(model)
        return
    if config is not None:
        _pin_what_is_served(model, scratch)
    new, target = not model.exists(), model / str(version)
    assembly = scratch / "version" if in_reach else model / _ASSEMBLY
    try:
        _assemble(assembly, staged)
        with suppress(FileNotFoundError):
            target.rmdir()
        assembly.rename(target)
        if config is not None:
            switch(model, config, scratch)
    except BaseException:
        path = model / configs.FILE
        if not path.exists() or configs.read_text(path) != config:
            shutil.rmtree(model if new else target, ignore_errors=True)
        raise


def _assemble(folder: Path, staged: Mapping[str, Path]) -> None:
    folder.mkdir(parents=True)
    for name, path in staged.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.rename(folder / name)


def _served(model: Path) -> tuple[configs.Config | None, list[int]]:
    try:
        config = configs.parse(configs.read_text(model / configs.FILE), skip_unknown=True)
    except (ParseError, InputError):
        return None, []
    ensemble = config.platform == "ensemble"
    present = [v for v in store.versions(model) if ensemble or any((model / str(v)).glob("*"))]
    return config, store.served_versions(config, present)


def _pin_what_is_served(model: Path, scratch: Path) -> None:
    """A config that serves the latest version would load the new weights the moment they land."""
    config, served = _served(model)
    if config is not None and served and not config.version_policy.HasField("specific"):
        configs.pin(config, served)
        switch(model, configs.render(config), scratch)


def switch(model: Path, config: str, scratch: Path) -> None:
    """Replace the config in one step. The outgoing one is kept, with the version that it served."""
    path = model / configs.FILE
    if path.exists():
        old, served = path.read_bytes(), _served(model)[1]
        copies = [model / str(served[-1]) / store.LAST_CONFIG] if served else []
        if not configs.is_stamped(old.decode(errors="replace")):
            copies.append(model / f"config.replaced-{len([*model.glob('config.replaced-*')]) + 1}")
        for copy in copies:
            with files.replacing(copy, scratch) as temporary:
                temporary.write_bytes(old)
    files.write_text(path, config, scratch)


def remove(version: Path, scratch: Path) -> None:
    """Move it away first, so that no poll sees half of it."""
    model = version.parent
    doomed = scratch / "removed" if scratch != model.resolve().parent else model / _ASSEMBLY
    shutil.rmtree(version.rename(doomed))
