"""Verdicts, profiles and choices, noted in a repository for the commands that follow.

They share one plain file at the top level: Triton ignores that, while any write inside a model's
folder makes a polling server reload the model.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace

from triton_parity.core import files, stored_json
from triton_parity.core.errors import InputError
from triton_parity.core.repository.manifest import now
from triton_parity.core.repository.store import Artifact, Repository

log = logging.getLogger(__name__)

FILE = "triton-parity-results.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class VersionId:
    """A result holds for this one file, and for no other version."""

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
    samples: int
    generated_data: bool
    created: str = field(default_factory=now)


@dataclass(frozen=True)
class Speed:
    """One point of a profile. Throughput is in samples a second."""

    batch_size: int
    concurrency: int
    throughput: float
    p50_ms: float
    p95_ms: float
    p99_ms: float
    queue_ms: float | None
    compute_ms: float | None
    server_throughput: float | None
    stable: bool
    client_bound: bool


@dataclass(frozen=True)
class Profile:
    subject: VersionId
    points: tuple[Speed, ...]
    created: str = field(default_factory=now)


@dataclass(frozen=True)
class Choice:
    reference: VersionId
    subject: VersionId
    strategy: str
    created: str = field(default_factory=now)


@dataclass(frozen=True)
class Results:
    verdicts: tuple[Verdict, ...] = ()
    profiles: tuple[Profile, ...] = ()
    choices: tuple[Choice, ...] = ()

    def verdict(self, subject: VersionId) -> Verdict | None:
        """The latest. A pass on random inputs does not undo a failure on real ones."""
        own = [each for each in self.verdicts if each.subject == subject]
        real = [each for each in own if not each.generated_data]
        return real[-1] if real and real[-1].verdict == "fail" else own[-1] if own else None

    def passed(self, subject: VersionId) -> bool:
        """A model passes by its own verdict, or else as the reference of one that passed."""
        if verdict := self.verdict(subject):
            return verdict.verdict == "pass"
        return any(v.reference == subject and v.verdict == "pass" for v in self.verdicts)

    def profile(self, subject: VersionId) -> Profile | None:
        return next((each for each in self.profiles if each.subject == subject), None)


def read(repo: Repository) -> Results:
    path = repo.path / FILE
    if not path.exists():
        return Results()
    raw = files.read_bytes(path, "results file", 256 * files.MIB)
    document = files.parse_versioned(raw, path, FORMAT_VERSION)
    with stored_json.reading(path, "Delete it, and compare again."):
        return stored_json.convert(document, Results)


def merge(
    repo: Repository,
    verdicts: Sequence[Verdict] = (),
    profiles: Sequence[Profile] = (),
    choices: Sequence[Choice] = (),
) -> None:
    """Each takes the place of an earlier one of its kind. The caller holds the lock."""
    old = read(repo)
    keys = [(each.subject, each.generated_data) for each in verdicts]
    merged = Results(
        (*(v for v in old.verdicts if (v.subject, v.generated_data) not in keys), *verdicts),
        tuple({each.subject: each for each in (*old.profiles, *profiles)}.values()),
        tuple({each.reference.name: each for each in (*old.choices, *choices)}.values()),
    )
    files.write_json(repo.path / FILE, {"format_version": FORMAT_VERSION, **asdict(merged)})


def note(
    repo: Repository, *, verdicts: Sequence[Verdict] = (), profiles: Sequence[Profile] = ()
) -> None:
    """A repository that is mounted read-only does not spoil a run."""
    try:
        with repo.locked():
            merge(repo, verdicts, profiles)
    except InputError as error:
        log.warning("The result was not noted in %s: %s", repo.path, error)
    except OSError as error:
        log.warning("The result was not noted in %s: %s.", repo.path, error.strerror)


def carry(noted: Results, copies: Mapping[VersionId, VersionId], repo: Repository) -> None:
    """Note the verdicts on some versions for their copies in `repo`, whose lock the caller
    holds."""
    verdicts = [
        replace(
            v,
            subject=copies[v.subject],
            reference=v.reference and copies.get(v.reference, v.reference),
        )
        for v in noted.verdicts
        if v.subject in copies
    ]
    merge(repo, verdicts)
