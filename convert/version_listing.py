"""`convert list`: each model's versions, with their verdicts."""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace

from triton_parity.convert import variants
from triton_parity.core import files
from triton_parity.core.errors import InputError
from triton_parity.core.repository import gate, locations, results, store
from triton_parity.core.repository.results import Results
from triton_parity.core.repository.store import Artifact, Repository
from triton_parity.core.triton import config as configs

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Version:
    """A version of a model, and how it stands with the gate.

    Attributes:
        artifact: The version. If it is damaged, only its name, number and folder are known.
        served: Whether the model's config serves it.
        verdict: `pass`, `fail`, `forced`, or None if nothing covers it as it is now, or if it has
            passed only as another model's reference.
        note: Why it has not passed, what weakens its pass, and whether it was rolled back.
        damaged: Whether its manifest or config cannot be read, or its model file is missing.
        standing: What the gate goes by: `pass`, `fail`, `forced`, `changed` or `unjudged`.
    """

    artifact: Artifact
    served: bool
    verdict: str | None
    note: str = ""
    damaged: bool = False
    standing: str = "unjudged"


def list_versions(name: str | None = None, *, repo: files.StrPath = store.DEFAULT) -> list[Version]:
    """Return each model's versions, oldest first.

    Args:
        name: The model to list. By default, every model.
        repo: The model repository: a folder, or `s3://BUCKET/PREFIX`.
    """
    with locations.opened(repo) as repository:
        recorded = results.read_with_origins(repository.require())
        listed = []
        for model in [repository.get(name).name] if name else repository.names():
            present = store.versions(repository.path / model)
            served = _served(repository, model, present)
            for number in present:
                version = _version(repository, model, number, number in served, recorded)
                artifact = locations.located(version.artifact, repo)
                note = version.note.replace(str(version.artifact.folder), str(artifact.folder))
                if version.damaged:
                    log.warning("%s cannot be read. %s", artifact, note)
                listed.append(replace(version, artifact=artifact, note=note))
    return listed


def _served(repository: Repository, name: str, present: list[int]) -> list[int]:
    path = repository.path / name / configs.FILE
    try:
        config = configs.read(path) if path.exists() else configs.new()
    except InputError:  # Each version's note says so.
        return []
    return store.served_versions(config, present)


def _version(
    repository: Repository, name: str, number: int, served: bool, recorded: Results
) -> Version:
    try:
        artifact = repository.get(f"{name}:{number}")
    except InputError as error:
        unread = Artifact(name, number, repository.path / name / str(number), configs.new(), None)
        return Version(unread, served, None, error.message, damaged=True)
    if artifact.manifest and not artifact.is_whole:
        return Version(artifact, served, None, "It has no model file.", damaged=True)
    standing = gate.standing(artifact, recorded, lineage=served)
    notes = [standing.reason, *standing.caveats]
    if (artifact.folder / store.REJECTED).exists():
        notes.append("it was rolled back")
    if served and _is_stale(artifact):
        notes.append("its parent has other weights now")
    verdict = standing.status if standing.status in ("pass", "fail", "forced") else None
    subjects = {(each.subject.name, each.subject.version) for each in standing.passes}
    if verdict == "pass" and (name, number) not in subjects:
        verdict = None
    note = "; ".join(filter(None, notes))
    return Version(artifact, served, verdict, note, standing=standing.status)


def _is_stale(artifact: Artifact) -> bool:
    parent = artifact.manifest.parent if artifact.manifest else None
    with suppress(InputError):  # A damaged parent is named in its own row.
        if parent and (served := artifact.repo.find(parent.name)):
            return artifact in variants.stale_variants(served)
    return False


def warn_of_unreadable(repository: Repository) -> None:
    """Name the models that `Repository.current` leaves out because their files are damaged."""
    for name, error in repository.damaged().items():
        log.warning("'%s' is left out. %s %s", name, error.message, error.hint)
