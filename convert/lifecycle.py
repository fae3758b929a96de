"""Looking after a repository: its configs, its versions, and promotion to another."""

import difflib
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from triton_parity.convert import publishing, variants
from triton_parity.convert.publishing import EditedConfig, Target
from triton_parity.core import files
from triton_parity.core.errors import InputError, RefusedError, listing
from triton_parity.core.repository import atomic_write, results
from triton_parity.core.repository import manifest as manifests
from triton_parity.core.repository import store as repository
from triton_parity.core.repository.results import VersionId
from triton_parity.core.repository.store import Artifact, Repository
from triton_parity.core.triton import config as configs
from triton_parity.core.triton import serving_options
from triton_parity.core.triton.serving_options import ServingOptions

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Version:
    """`verdict` is the latest of `validate compare` on exactly this file."""

    artifact: Artifact
    served: bool
    verdict: str | None


def list_versions(
    name: str | None = None, *, repo: files.StrPath = repository.DEFAULT
) -> list[Version]:
    store = Repository(repo).require()
    noted, found = results.read(store), []
    if not name:
        _warn_of_unreadable(store)
    for current in [store.get(name)] if name else store.current():
        present = repository.versions(current.folder.parent)
        served = repository.served_versions(store.get(current.name).config, present)
        for number in present:
            artifact = store.get(f"{current.name}:{number}")
            judged = any(
                v.subject.name == artifact.name and v.subject.version == number
                for v in noted.verdicts
            )
            verdict = noted.verdict(VersionId.of(artifact)) if judged else None
            found.append(Version(artifact, number in served, verdict.verdict if verdict else None))
    return found


def _warn_of_unreadable(store: Repository) -> None:
    """Name the models that `Repository.current` leaves out because their files are damaged."""
    for name in store.names():
        if repository.versions(store.path / name):
            try:
                store.get(name)
            except InputError as error:
                log.warning("'%s' is left out. %s %s", name, error.message, error.hint)


def _current(store: Repository, name: str) -> Artifact:
    return store.get(repository.check_name(name))


def configure(
    name: str,
    options: ServingOptions,
    *,
    dry_run: bool = False,
    repo: files.StrPath = repository.DEFAULT,
) -> str:
    """Change how a model is served, keeping every other field. Returns the change as a diff."""
    store = Repository(repo)
    _current(store, name)
    with atomic_write.writing(store) as scratch:
        artifact = _current(store, name)
        path = artifact.folder.parent / configs.FILE
        config = configs.read(path, skip_unknown=False)
        before = configs.render(config)
        serving_options.apply(options, config, artifact.signature)
        if options.serve_versions is not None:
            publishing.pin_newest(config, store, name, artifact.version, artifact.manifest)
        old, new = (text.splitlines(keepends=True) for text in (before, configs.render(config)))
        diff = "".join(difflib.unified_diff(old, new, str(path), str(path)))
        if diff:
            publishing.require_clean(name, config, artifact.path, run=bool(options.warmup))
        if diff and not dry_run:
            ours = configs.is_stamped(configs.read_text(path))
            atomic_write.switch(path.parent, configs.render(config, stamp=ours), scratch)
    return diff


def rollback(
    name: str,
    version: int | None = None,
    *,
    edited_config: EditedConfig = "refuse",
    repo: files.StrPath = repository.DEFAULT,
) -> Artifact:
    """Serve an earlier version again, under the config that it had. Nothing is deleted."""
    store = Repository(repo)
    _current(store, name)
    switched: list[Artifact] = []
    with atomic_write.writing(store, switched) as scratch:
        current = _current(store, name)
        folder = current.folder.parent
        kept, ours = Target(store, name, edited_config=edited_config).base_config()
        earlier = [
            number for number in repository.trusted_versions(folder) if number < current.version
        ]
        # A publish that was killed leaves a version that has never been served.
        served = [n for n in earlier if (folder / str(n) / repository.LAST_CONFIG).exists()]
        if version is None and not earlier:
            raise InputError(f"{current} is the earliest version.", f"See: convert list {name}")
        chosen = store.get(f"{name}:{(served or earlier)[-1] if version is None else version}")
        if chosen.version == current.version:
            return current
        saved = chosen.folder / repository.LAST_CONFIG
        if ours and saved.exists():
            config, ours = (
                configs.read(saved, skip_unknown=False),
                configs.is_stamped(configs.read_text(saved)),
            )
        elif chosen.manifest:
            config = publishing.build_config(
                name, chosen.manifest, chosen.version, kept or current.config
            )
        else:
            config = configs.copy(current.config)
        publishing.pin_newest(config, store, name, chosen.version, chosen.manifest)
        publishing.require_clean(name, config, chosen.path)
        atomic_write.switch(folder, configs.render(config, stamp=ours), scratch)
        switched.append(chosen)
        (chosen.folder / repository.REJECTED).unlink(missing_ok=True)
        if chosen.version < current.version:
            (current.folder / repository.REJECTED).touch()
    return _current(store, name)


def prune(
    name: str | None = None,
    *,
    keep: int = 2,
    dry_run: bool = False,
    repo: files.StrPath = repository.DEFAULT,
) -> list[Artifact]:
    """Remove all but the `keep` newest versions. One that is served always stays."""
    if keep < 1:
        raise InputError(f"--keep must be at least 1, not {keep}.")
    store = Repository(repo).require()
    removed = []
    with atomic_write.writing(store) as scratch:
        listed = list_versions(name, repo=repo)
        for each in listed:
            model = each.artifact.folder.parent
            # The very newest stays too, or its number would be given out again.
            kept = repository.trusted_versions(model)[-keep:] + repository.versions(model)[-1:]
            if not each.served and each.artifact.version not in kept:
                removed.append(each.artifact)
        for artifact in () if dry_run else removed:
            if artifact.folder.is_dir():
                atomic_write.remove(artifact.folder, scratch)
    return removed


def promote(
    destination: files.StrPath,
    models: Sequence[str] = (),
    *,
    edited_config: EditedConfig = "refuse",
    repo: files.StrPath = repository.DEFAULT,
) -> list[Artifact]:
    """Copy versions that passed `compare`, or were the reference of one that did.

    With no `models`, every served version that passed. Each keeps its number if that is free.
    """
    source, store = Repository(repo).require(), Repository(destination)
    if store.path.resolve().is_relative_to(source.path.resolve()):
        raise InputError("The destination is, or lies inside, the repository itself.")
    noted = results.read(source)
    if not models:
        _warn_of_unreadable(source)
    asked = [source.get(model) for model in models] or source.current()
    subjects = [VersionId.of(artifact) for artifact in asked]
    stale = [each for model in source.current() for each in variants.stale_variants(model)]
    failed = [
        a
        for a, subject in zip(asked, subjects, strict=True)
        if not noted.passed(subject) or (a in stale and str(a) not in models)
    ]
    if len(failed) == len(asked) or (failed and models):
        raise RefusedError(
            f"Nothing was promoted: {listing(failed) or 'no model'} did not pass "
            "`validate compare`, or it or its parent has changed since.",
            "Run: validate compare REFERENCE CANDIDATE --data DATA",
        )
    chosen = [(a, subject) for a, subject in zip(asked, subjects, strict=True) if a not in failed]
    promoted: list[Artifact] = []
    with atomic_write.writing(store, promoted) as scratch:
        # Whatever can be refused is refused before the first model switches.
        results.read(store)
        for artifact, _ in chosen:
            kept, ours = Target(store, artifact.name, edited_config=edited_config).base_config()
            if kept and ours:
                store.find(artifact.name)
            publishing.require_clean(artifact.name, artifact.config, artifact.path)
            _require_shared_files(artifact, store)
        copies = {}
        for artifact, subject in chosen:
            promoted.append(
                _copy(
                    artifact,
                    subject,
                    Target(store, artifact.name, edited_config=edited_config),
                    scratch,
                )
            )
            copies[subject] = VersionId(subject.name, promoted[-1].version, subject.sha256)
        results.carry(noted, copies, store)
    return promoted


def _require_shared_files(artifact: Artifact, store: Repository) -> None:
    """Warm-up data belong to no version, so they cannot switch with one."""
    for sample in artifact.config.model_warmup:
        for name in filter(None, (each.input_data_file for each in sample.inputs.values())):
            if not (needed := store.path / artifact.name / "warmup" / name).is_file():
                raise RefusedError(
                    f"Nothing was promoted: {artifact} needs {needed}.", "Copy it there first."
                )


def _copy(artifact: Artifact, subject: VersionId, target: Target, scratch: Path) -> Artifact:
    kept, ours = target.base_config()
    there = target.repo.find(artifact.name) if ours and kept else None
    same = there is not None and there.manifest == artifact.manifest
    same = same and there is not None and VersionId.of(there).sha256 == subject.sha256
    version = (
        there.version
        if there and same
        else max(atomic_write.next_version(target.folder), artifact.version)
    )
    content = {
        path.relative_to(artifact.folder).as_posix(): path
        for path in artifact.folder.rglob("*")
        if path.is_file() and path.name not in (repository.LAST_CONFIG, repository.REJECTED)
    }
    config = configs.copy(artifact.config if ours or kept is None else kept)
    if not ours and artifact.manifest:
        config = publishing.build_config(artifact.name, artifact.manifest, version, config)
    for at, output in enumerate(config.output if ours else ()):
        if output.label_filename:
            name = repository.LABELS if artifact.manifest else f"labels-{at}.txt"
            content[name] = artifact.folder.parent / output.label_filename
            output.label_filename = f"{version}/{name}"
    configs.pin(config, [version], [subject.sha256] if manifests.FILE in content else [])
    text = configs.render(config, stamp=ours)
    if not same:
        atomic_write.land(target.folder, version, content, text, scratch)
    elif there and config != there.config:
        atomic_write.switch(target.folder, text, scratch)
    return target.repo.get(f"{artifact.name}:{version}")
