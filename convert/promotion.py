"""`convert promote`: copying the versions that passed `compare` into another repository."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from triton_parity.convert import admission, publishing, variants
from triton_parity.convert.admission import Decision
from triton_parity.convert.publishing import EditedConfig, Target
from triton_parity.core import files
from triton_parity.core.errors import InputError, RefusedError
from triton_parity.core.repository import atomic_write, coverage, locations, results, store
from triton_parity.core.repository import manifest as manifests
from triton_parity.core.repository.results import Results, VersionId
from triton_parity.core.repository.store import Artifact, Repository
from triton_parity.core.triton import config as configs

log = logging.getLogger(__name__)


def promote(
    destination: files.StrPath,
    models: Sequence[str] = (),
    *,
    edited_config: EditedConfig = "refuse",
    require_data: bool = False,
    force: bool = False,
    repo: files.StrPath = store.DEFAULT,
) -> list[Artifact]:
    """Copy versions that passed `compare`, or were the reference of one, and return the copies.

    A warning names each version that is left out, and each whose pass is a weak one.

    Args:
        destination: The repository to copy into: a folder, or `s3://BUCKET/PREFIX`. A version
            keeps its number if that is free.
        models: Each as NAME or NAME:VERSION. By default, every served version that passed.
        edited_config: What to do if a config in the destination was edited by hand.
        require_data: Do not count a pass on random inputs.
        force: Also promote versions that have not passed, or were rolled back, and record that.
        repo: The repository to copy from.

    Raises:
        RefusedError: One of `models` has not passed, or no model has.
        InputError: A model is damaged, in either repository.
    """
    source = Repository(repo).require()
    models = [models] if isinstance(models, str) else models
    with locations.opened(destination, write=True) as live:
        if live.path.resolve().is_relative_to(source.path.resolve()):
            raise InputError("The destination is, or lies inside, the repository itself.")
        if not live.path.exists():  # Refuse before the lock creates it.
            _admit(source, live, models, results.read_with_origins(source), require_data, force)
        promoted: list[Artifact] = []
        with atomic_write.writing(live, promoted) as scratch:
            recorded = results.read_with_origins(source)
            chosen, left_out = _admit(source, live, models, recorded, require_data, force)
            targets = [Target(live, d.artifact.name, edited_config=edited_config) for d in chosen]
            # Run every check that can fail before the first model switches.
            for decision, target in zip(chosen, targets, strict=True):
                _check_destination(decision.artifact, target)
            notes = [note for each in chosen for note in _about_new_weights(each, live)]
            overrides = tuple(each.override() for each in chosen if each.objection)
            if overrides:
                results.merge(live, Results(overrides=overrides))
            copies = {}
            for decision, target in zip(chosen, targets, strict=True):
                original = decision.model.id
                copy = _copy(decision.artifact, original.sha256, target, scratch)
                promoted.append(copy)
                copies[original] = replace(original, version=copy.version)
            results.copy_verdicts(source, recorded, copies, live)
        notes += _notes(chosen, promoted) + [_why_left_out(each, live) for each in left_out]
    if overrides:
        history = [replace(each, destination=str(destination)) for each in overrides]
        results.record(source, overrides=history)
    for note in notes:
        log.warning("%s", note)
    return [locations.located(each, destination) for each in promoted]


def _admit(
    source: Repository,
    live: Repository,
    models: Sequence[str],
    recorded: Results,
    require_data: bool,
    force: bool,
) -> tuple[list[Decision], list[Decision]]:
    """Return the versions to promote, and those to leave out. Raise if none may be promoted."""
    decisions = admission.decide(source, live, models, recorded, require_data=require_data)
    refused = [each for each in decisions if each.objection and not (force and each.can_be_forced)]
    chosen = [each for each in decisions if each not in refused]
    if not decisions:
        raise RefusedError(f"Nothing was promoted: {source.path} has no models.", "Check --repo.")
    if refused and (models or not chosen):
        reasons = "".join(f"\n  {each.artifact}: {each.objection}." for each in refused)
        hints = dict.fromkeys(each.hint for each in refused)
        if any(each.can_be_forced for each in refused):
            hints["--force promotes a model all the same, and is recorded."] = None
        raise RefusedError(f"Nothing was promoted:{reasons}", "\n".join(hints))
    return chosen, refused


def _notes(chosen: Sequence[Decision], promoted: Sequence[Artifact]) -> list[str]:
    notes = []
    for decision, copy in zip(chosen, promoted, strict=True):
        original, standing = decision.artifact, decision.standing
        if decision.objection:
            notes.append(f"{original} is promoted by --force, although {decision.objection}.")
        elif standing.status == "forced":
            notes.append(f"{original}: {standing.reason}.")
        notes += (f"{original}: {caveat}." for caveat in standing.caveats)
        if coverage.of(copy)[coverage.CONFIG] != decision.model.covered[coverage.CONFIG]:
            notes.append(f"{original} is served under a config that no verdict has covered.")
        if copy.version != original.version:
            notes.append(f"{original} is {copy} in the destination, which has its own numbers.")
        for stale in variants.stale_variants(copy):
            notes.append(
                f"The destination still serves {stale}, made from other weights than {copy}."
            )
    return notes


def _about_new_weights(decision: Decision, live: Repository) -> Iterator[str]:
    """Matching its own variants does not show that a model is as good as the one it replaces."""
    new, served = decision.artifact.manifest, live.find(decision.artifact.name)
    if not (new and served and served.manifest) or new.parent or decision.objection:
        return
    is_judged = any(each.question == "retrained" for each in decision.standing.passes)
    if new.weights_sha256 != served.manifest.weights_sha256 and not is_judged:
        yield (
            f"{decision.artifact} replaces other weights, and has not passed "
            "`validate compare --retrained`."
        )


def _why_left_out(decision: Decision, live: Repository) -> str:
    note = f"{decision.artifact} is not promoted: {decision.objection}."
    with suppress(InputError):
        served = live.find(decision.artifact.name)
        is_failed = decision.standing.status == "fail"
        if is_failed and served and VersionId.of(served).sha256 == decision.model.id.sha256:
            return f"{note} The destination serves it already, as {served}: roll that back."
    return f"{note} {decision.hint}"


def _check_destination(artifact: Artifact, target: Target) -> None:
    target.repo.find(target.name)  # Raises if a file there is damaged.
    target.base_config()  # Raises if the config was edited by hand.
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
    content = artifact.content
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
