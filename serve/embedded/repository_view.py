"""The repository as the embedded server sees it: links to the user's models, kept up to date.

Some configs are right for production, and not for this server. Such a model's link leads to a
folder of ours, with another config and links to everything else. The user's files are not changed.
"""

import logging
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from triton_parity.core import files
from triton_parity.core.errors import InputError
from triton_parity.core.repository import store
from triton_parity.core.repository.store import Repository
from triton_parity.core.triton import config as configs
from triton_parity.core.triton.config import Config
from triton_parity.runtime import formats

log = logging.getLogger(__name__)

_REFRESH_SECONDS = 0.25


def replaced_config(model: Path) -> Config | None:
    """Return the config that the embedded server needs for a model, or None if its own will do."""
    path = model / configs.FILE
    try:
        written = configs.read(path, skip_unknown=False) if path.exists() else configs.new()
    except InputError:  # Triton reports that itself.
        return None
    config = configs.copy(configs.for_older_core(written))
    file_format = formats.for_config(written, store.infer_backend(written, model))
    # Triton would choose a GPU that the model's library was not built for. It would take seconds
    # to ask torch, which is seldom installed that way.
    if file_format and not file_format.needs_torch and not file_format.finds_gpu():
        for group in config.instance_group or [config.instance_group.add()]:
            if group.kind == group.KIND_AUTO and not group.gpus:
                group.kind = group.KIND_CPU
    return None if config == written else config


class RepositoryView:
    """`path` is the folder to serve: `name`, in `scratch`. The replaced configs are there too."""

    def __init__(self, repo: Repository, scratch: Path, name: str = "models") -> None:
        self._repo = Repository(repo.path.resolve())
        self._scratch = scratch
        self.path = scratch / name
        self.path.mkdir(parents=True)
        # For each model, the state of its folder when it was last looked at, and its link's target.
        self._seen: dict[str, tuple[object, Path]] = {}

    @contextmanager
    def following(self) -> Iterator[None]:
        """Keep the view up to date for the length of a `with` block."""
        stop = threading.Event()

        def follow() -> None:
            while not stop.wait(_REFRESH_SECONDS):
                with suppress(OSError):  # The repository is being moved. Try again.
                    self.refresh()

        self.refresh()
        thread = threading.Thread(target=follow, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()

    def refresh(self) -> None:
        targets = {}
        for name in self._repo.names():
            try:
                state = _state(self._repo.path / name)
                if name not in self._seen or self._seen[name][0] != state:
                    self._seen[name] = state, self._prepare(name)
            except (OSError, InputError) as error:
                log.debug("Cannot read the model %s now: %s", name, error)
            targets[name] = self._seen[name][1] if name in self._seen else self._repo.path / name
        self._link(self.path, targets)

    def _prepare(self, name: str) -> Path:
        """Return the folder to serve as `name`, after bringing it up to date if it is ours."""
        model, ours = self._repo.path / name, self._scratch / "replaced" / name
        config = replaced_config(model)
        # A model that has been ours stays so: Triton would miss a change to older files.
        if config is None and not ours.exists():
            return model
        own = model / configs.FILE
        if config is not None:
            content = configs.render(config).encode()
        else:
            content = own.read_bytes() if own.exists() else b""
        # The config is read before the versions are linked, and written after: as in publishing,
        # it never names a version that is not there yet.
        ours.mkdir(parents=True, exist_ok=True)
        self._link(ours, {each.name: each for each in model.iterdir() if each != own})
        served = ours / configs.FILE
        if not served.exists() or served.read_bytes() != content:
            files.write_bytes(served, content, self._scratch)
        return ours

    def _link(self, folder: Path, targets: Mapping[str, Path]) -> None:
        """Make the links in `folder` those of `targets`, each in one step."""
        links = {each.name: each.readlink() for each in folder.iterdir() if each.is_symlink()}
        for name, target in targets.items():
            if links.get(name) != target:
                staged = self._scratch / "link"
                staged.unlink(missing_ok=True)
                staged.symlink_to(target)
                staged.replace(folder / name)
        for name in links.keys() - targets.keys():
            (folder / name).unlink()


def _state(model: Path) -> object:
    """Return a value that changes with the config, and with the files of each version."""
    with os.scandir(model) as entries:
        found = {each.name: each.stat() for each in entries if Path(each).exists()}
    return {name: (each.st_ino, each.st_size, each.st_ctime_ns) for name, each in found.items()}
