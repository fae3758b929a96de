"""`convert list`: each model's versions, with their verdicts."""

import logging
from dataclasses import dataclass

from triton_parity.core import files
from triton_parity.core.errors import InputError
from triton_parity.core.repository import results, store
from triton_parity.core.repository.results import VersionId
from triton_parity.core.repository.store import Artifact, Repository

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Version:
    """A version of a model. `verdict` is the latest from `validate compare` on this exact file."""

    artifact: Artifact
    served: bool
    verdict: str | None


def list_versions(name: str | None = None, *, repo: files.StrPath = store.DEFAULT) -> list[Version]:
    """Return each model's versions, oldest first.

    Args:
        name: The model to list. By default, every model that can be read.
        repo: The model repository.
    """
    repository = Repository(repo).require()
    recorded = results.read(repository)
    compared = {(each.subject.name, each.subject.version) for each in recorded.verdicts}
    if not name:
        warn_of_unreadable(repository)
    models = [repository.get(name)] if name else repository.current()
    listed = []
    for model in models:
        present = store.versions(model.folder.parent)
        served = store.served_versions(repository.get(model.name).config, present)
        for number in present:
            artifact = repository.get(f"{model.name}:{number}")
            # A VersionId hashes the file, so make one only where a verdict may exist.
            was_compared = (model.name, number) in compared
            latest = recorded.verdict(VersionId.of(artifact)) if was_compared else None
            listed.append(Version(artifact, number in served, latest.verdict if latest else None))
    return listed


def warn_of_unreadable(repository: Repository) -> None:
    """Name the models that `Repository.current` leaves out because their files are damaged."""
    for name in repository.names():
        if store.versions(repository.path / name):
            try:
                repository.get(name)
            except InputError as error:
                log.warning("'%s' is left out. %s %s", name, error.message, error.hint)
