"""Deciding which versions a promotion may copy, by the gate and by what was rolled back."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from triton_parity.convert import variants
from triton_parity.core.errors import InputError
from triton_parity.core.repository import gate, results, store
from triton_parity.core.repository.failures import Model
from triton_parity.core.repository.gate import Standing
from triton_parity.core.repository.results import Override, Results, VersionId
from triton_parity.core.repository.store import Artifact, Repository
from triton_parity.core.triton import config as configs


@dataclass(frozen=True)
class Decision:
    """`objection` says why the version may not be promoted, as a clause. It is empty if it may."""

    artifact: Artifact
    model: Model
    standing: Standing
    objection: str = ""
    hint: str = ""
    can_be_forced: bool = True

    def override(self) -> Override:
        failures = tuple(each.id for each in self.standing.failures)
        return Override(self.model.id, dict(self.model.covered), failures, self.objection)


def decide(
    source: Repository,
    live: Repository,
    models: Sequence[str],
    recorded: Results,
    *,
    require_data: bool,
) -> list[Decision]:
    """Decide on each of `models`, or else on every served version. Raise for a damaged one."""
    requested = [source.get(model) for model in dict.fromkeys(models)] or source.readable()
    versions = {each.name: each.version for each in requested}
    if twice := [each.name for each in requested if versions[each.name] != each.version]:
        raise InputError(f"Two versions of '{twice[0]}' were named.", "Name the one to serve.")
    in_destination = results.read(live)
    known = recorded.with_verdicts_of(in_destination)
    known = replace(known, overrides=in_destination.overrides)
    rolled_back = _rolled_back(live, in_destination)
    stale = [each for model in source.current() for each in variants.stale_variants(model)]

    decisions = []
    for artifact in {each.name: each for each in requested}.values():
        is_named_with_version = str(artifact) in models
        standing = gate.standing(artifact, known, lineage=not is_named_with_version)
        decision = Decision(artifact, Model.of(artifact), standing)
        if missing := _missing_file(artifact):
            decision = replace(decision, objection=missing, hint="Restore it.", can_be_forced=False)
        elif standing.status not in ("pass", "forced"):
            decision = replace(decision, objection=standing.reason, hint=standing.hint)
        elif undone := _undone(decision, rolled_back, live):
            hint = "Fix the model, or return to this version there: convert rollback --to"
            decision = replace(decision, objection=undone, hint=hint)
        elif artifact in stale and not is_named_with_version:
            objection = "its parent has other weights now"
            hint = f"Convert it again, or name it as {artifact}."
            decision = replace(decision, objection=objection, hint=hint)
        elif require_data and not standing.has_data:
            objection = "it has not passed on real data, which --require-data asks for"
            decision = replace(decision, objection=objection, hint="Compare it again with --data.")
        decisions.append(decision)
    return decisions


def _missing_file(artifact: Artifact) -> str:
    """Name a file that Triton needs. It can complete a config for any backend but libtorch."""
    model = artifact.folder.parent
    is_python = (artifact.folder / configs.DEFAULT_FILES["python"]).exists()
    is_libtorch = artifact.path.name == configs.DEFAULT_FILES["pytorch"] and not is_python
    needs_config = is_libtorch or (artifact.manifest and not is_python)
    if needs_config and not (model / configs.FILE).is_file():
        return f"it has no {configs.FILE}"
    needed = [model / each.label_filename for each in artifact.config.output if each.label_filename]
    if artifact.manifest:
        needed.append(artifact.path)
    return next((f"its file {path} is missing" for path in needed if not path.is_file()), "")


def _rolled_back(live: Repository, recorded: Results) -> list[VersionId]:
    found = list(recorded.rolled_back)
    for marker in sorted(live.path.glob(f"*/*/{store.REJECTED}")):
        found.append(VersionId.of(live.get(f"{marker.parent.parent.name}:{marker.parent.name}")))
    return found


def _undone(decision: Decision, rolled_back: Sequence[VersionId], live: Repository) -> str:
    """Say so if the destination has rolled back from this file, or from its parent's."""
    manifest = decision.artifact.manifest
    own = decision.model.id
    suspects = [("it was", own.name, own.sha256)]
    if manifest and manifest.parent:
        suspects.append(("its parent was", manifest.parent.name, manifest.parent.sha256))
    for subject, name, sha256 in suspects:
        match = [each for each in rolled_back if (each.name, each.sha256) == (name, sha256)]
        served = live.find(name) if match and sha256 else None
        if served and VersionId.of(served).sha256 != sha256:  # Else it was returned to since.
            return f"{subject} rolled back in the destination, as {match[-1]}"
    return ""
