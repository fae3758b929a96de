"""Verdicts, profiles and selections, recorded in a repository for later commands.

They share one plain file at the top level: Triton ignores it there, while a write inside a
model's folder makes a polling server reload the model.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from triton_parity.core import files, stored_json
from triton_parity.core.errors import InputError
from triton_parity.core.repository.manifest import now
from triton_parity.core.repository.store import Artifact, Repository

log = logging.getLogger(__name__)

FILE = "triton-parity-results.json"
FORMAT_VERSION = 1
MAX_BYTES = 256 * files.MIB


@dataclass(frozen=True)
class VersionId:
    """Identifies a model version by its file's hash too, so that no result outlives the file."""

    name: str
    version: int
    sha256: str

    @classmethod
    def of(cls, artifact: Artifact) -> "VersionId":
        digest = files.sha256(artifact.path) if artifact.path.is_file() else ""
        return cls(artifact.name, artifact.version, digest)


@dataclass(frozen=True)
class Verdict:
    subject: VersionId
    reference: VersionId | None
    verdict: str
    samples: int = 0
    generated_data: bool = False
    created: str = field(default_factory=now)


@dataclass(frozen=True)
class Speed:
    """Speed at one batch size and concurrency. Throughputs are in samples a second."""

    batch_size: int
    concurrency: int
    throughput: float
    p50_ms: float
    p95_ms: float
    p99_ms: float
    queue_ms: float | None = None
    compute_ms: float | None = None
    server_throughput: float | None = None
    stable: bool = False
    client_bound: bool = False


@dataclass(frozen=True)
class Profile:
    subject: VersionId
    points: tuple[Speed, ...] = ()
    created: str = field(default_factory=now)


@dataclass(frozen=True)
class Choice:
    reference: VersionId
    subject: VersionId
    strategy: str = ""
    created: str = field(default_factory=now)


@dataclass(frozen=True)
class Results:
    verdicts: tuple[Verdict, ...] = ()
    profiles: tuple[Profile, ...] = ()
    choices: tuple[Choice, ...] = ()

    def verdict(self, subject: VersionId) -> Verdict | None:
        """Return the latest verdict. A pass on random inputs never undoes a failure on data."""
        verdicts = [each for each in self.verdicts if each.subject == subject]
        on_real_data = [each for each in verdicts if not each.generated_data]
        if on_real_data and on_real_data[-1].verdict == "fail":
            return on_real_data[-1]
        return verdicts[-1] if verdicts else None

    def passed(self, subject: VersionId) -> bool:
        """Return whether a model passed or, having no verdict, was the reference of a pass."""
        if verdict := self.verdict(subject):
            return verdict.verdict == "pass"
        return any(v.reference == subject and v.verdict == "pass" for v in self.verdicts)

    def profile(self, subject: VersionId) -> Profile | None:
        return next((each for each in self.profiles if each.subject == subject), None)


def read(repo: Repository) -> Results:
    path = repo.path / FILE
    if not path.exists():
        return Results()
    raw = files.read_bytes(path, "results file", MAX_BYTES)
    document = files.parse_versioned(raw, path, FORMAT_VERSION)
    with stored_json.reading(path, "Delete it, and compare again."):
        # `Verdict.reference` comes before a required field, so the dataclass cannot default it.
        stored = document.get("verdicts", [])
        verdicts = stored_json.convert(stored, list[dict[str, Any]], "$.verdicts")
        document["verdicts"] = [{"reference": None} | each for each in verdicts]
        return stored_json.convert(document, Results)


def merge(
    repo: Repository,
    verdicts: Sequence[Verdict] = (),
    profiles: Sequence[Profile] = (),
    choices: Sequence[Choice] = (),
) -> None:
    """Store results, replacing earlier ones for the same model. The caller holds the lock."""
    old = read(repo)
    # A model keeps one verdict on real data, and one on random inputs.
    replaced = {(each.subject, each.generated_data) for each in verdicts}
    kept = [each for each in old.verdicts if (each.subject, each.generated_data) not in replaced]
    latest_profiles = {each.subject: each for each in (*old.profiles, *profiles)}
    latest_choices = {each.reference.name: each for each in (*old.choices, *choices)}
    merged = Results(
        (*kept, *verdicts), tuple(latest_profiles.values()), tuple(latest_choices.values())
    )
    files.write_json(repo.path / FILE, {"format_version": FORMAT_VERSION, **asdict(merged)})


def record(
    repo: Repository, *, verdicts: Sequence[Verdict] = (), profiles: Sequence[Profile] = ()
) -> None:
    """Lock the repository and record results. Only warn if that fails, as on a read-only mount."""
    try:
        with repo.locked():
            merge(repo, verdicts, profiles)
    except InputError as error:
        log.warning("The result was not recorded in %s: %s", repo.path, error)
    except OSError as error:
        log.warning("The result was not recorded in %s: %s.", repo.path, error.strerror)


def copy_verdicts(
    recorded: Results, copies: Mapping[VersionId, VersionId], repo: Repository
) -> None:
    """Record each version's verdicts for its copy in `repo`. The caller holds the lock."""
    verdicts = []
    for verdict in recorded.verdicts:
        if verdict.subject in copies:
            original = verdict.reference
            reference = copies.get(original, original) if original else None
            verdicts.append(replace(verdict, subject=copies[verdict.subject], reference=reference))
    merge(repo, verdicts)
