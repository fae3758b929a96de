"""Verdicts, overrides, profiles and selections, recorded in a repository for later commands.

They share one plain file at the top level: Triton ignores it there, while a write inside a
model's folder makes a polling server reload the model. `gate.py` says what they add up to.
"""

import heapq
import logging
import re
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, get_args

from triton_parity.core import files, stored_json
from triton_parity.core.errors import InputError
from triton_parity.core.repository import stand_ins, store
from triton_parity.core.repository.manifest import now
from triton_parity.core.repository.store import Artifact, Repository

log = logging.getLogger(__name__)

FILE = "triton-parity-results.json"
FORMAT_VERSION = 2
MAX_BYTES = 256 * files.MIB

# What a comparison asked of its subject:
#   parity     Does it match another model's file?
#   eager      Does it match the Python model?
#   retrained  Is it no worse than an earlier model?
#   lineage    Does a variant belong with a version of its parent that has other weights?
#   reference  Is it fit to be a reference, as `--min-top1` asks?
Question = Literal["parity", "eager", "retrained", "lineage", "reference"]

_UNSAVED_NAME = re.compile(
    rf"{store.UNSAVED_FAILURE}\.(?P<question>{'|'.join(get_args(Question))})"
    r"\.(?P<samples>[0-9]+)\.(?P<data>[0-9a-f]{64})\.(?P<model>[0-9a-f]*)"
)


@dataclass(frozen=True)
class VersionId:
    """Identifies a model version by its file's hash too, so that no result outlives the file."""

    name: str
    version: int
    sha256: str

    @classmethod
    def of(cls, artifact: Artifact) -> "VersionId":
        digest = stand_ins.sha256(artifact.path) if artifact.path.is_file() else ""
        return cls(artifact.name, artifact.version, digest)

    def __str__(self) -> str:
        return f"{self.name}:{self.version}"


def new_id() -> str:
    return uuid.uuid4().hex


@dataclass(frozen=True)
class Verdict:
    """One comparison's result for one model. Format 1 has only the fields up to `created`."""

    subject: VersionId
    reference: VersionId | None
    verdict: str  # pass, fail, or inconclusive: a failure that better data may settle.
    samples: int = 0
    generated_data: bool = False
    created: str = field(default_factory=now)
    id: str = ""  # The same in each repository that the verdict is copied to.
    question: Question = "parity"
    counts: bool = True  # False if the models were not meant to agree. It is then only history.
    sufficient: bool = True  # False for a pass that can end a failure, but promotes nothing.
    covered: dict[str, str] = field(default_factory=dict)  # See coverage.py.
    reference_name: str = ""
    reference_covered: dict[str, str] = field(default_factory=dict)
    data: str = ""  # In words.
    data_sha256: str = ""
    labels_sha256: str = ""  # Empty if the data had no labels that were used.
    tolerances: tuple[str, ...] = ()  # The flags that replaced a default limit.
    min_top1: float | None = None
    failed_checks: tuple[str, ...] = ()

    @property
    def is_format_1(self) -> bool:
        return not self.data_sha256


@dataclass(frozen=True)
class Override:
    """A promotion with `--force`. It holds in the repository that was promoted to, and no other."""

    subject: VersionId
    covered: dict[str, str] = field(default_factory=dict)
    failures: tuple[str, ...] = ()  # The ids of the verdicts that were overridden.
    reason: str = ""  # Why the promotion would have been refused.
    destination: str = ""  # Set in the copy that the source repository keeps as history.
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
    verdicts: tuple[Verdict, ...] = ()  # Oldest first.
    profiles: tuple[Profile, ...] = ()
    choices: tuple[Choice, ...] = ()
    overrides: tuple[Override, ...] = ()
    rolled_back: tuple[VersionId, ...] = ()  # Versions that were rolled back from, then pruned.
    origins: tuple[str, ...] = ()  # The repositories that were promoted from.

    def profile(self, subject: VersionId) -> Profile | None:
        return next((each for each in self.profiles if each.subject == subject), None)

    def with_verdicts_of(self, other: "Results") -> "Results":
        """Add the verdicts that only another repository has, in the order of their times."""
        known = {each.id for each in self.verdicts}
        extra = [each for each in other.verdicts if each.id not in known]
        merged = heapq.merge(self.verdicts, extra, key=lambda each: each.created)
        return replace(self, verdicts=tuple(merged))


def read(repo: Repository) -> Results:
    stored = _read_file(repo.path / FILE)
    return replace(stored, verdicts=(*stored.verdicts, *_unsaved_failures(repo).values()))


def read_with_origins(repo: Repository) -> Results:
    """Also read the repositories that were promoted from, and theirs, where this machine has them.

    A version can fail there after it was promoted.
    """
    recorded = read(repo)
    origins = list(recorded.origins)
    for origin in origins:  # The list grows as it is read.
        with suppress(InputError, OSError):
            found = read(Repository(origin))
            recorded = recorded.with_verdicts_of(found)
            origins += [each for each in found.origins if each not in origins]
    return recorded


def _read_file(path: Path) -> Results:
    if not path.exists():
        return Results()
    raw = files.read_bytes(path, "results file", MAX_BYTES)
    document = files.parse_versioned(raw, path, FORMAT_VERSION)
    with stored_json.reading(path, "Restore it. Deleting it forgets every failure and pass."):
        # `Verdict.reference` comes before a required field, so the dataclass cannot default it.
        stored = document.get("verdicts", [])
        verdicts = stored_json.convert(stored, list[dict[str, Any]], "$.verdicts")
        document["verdicts"] = [{"reference": None} | each for each in verdicts]
        found = stored_json.convert(document, Results)
    return replace(found, verdicts=tuple(map(_with_id, found.verdicts)))


def _with_id(verdict: Verdict) -> Verdict:
    """Format 1 has no ids. It kept one verdict on real data for each file, and one on random."""
    parts = (verdict.subject.name, verdict.subject.sha256, verdict.generated_data, verdict.verdict)
    return (
        verdict
        if verdict.id
        else replace(verdict, id=" ".join(map(str, (*parts, verdict.created))))
    )


def merge(repo: Repository, new: Results) -> None:
    """Add to the stored results. The caller holds the lock.

    Every verdict is kept. A profile or a choice replaces the earlier one for the same model.
    """
    old = _read_file(repo.path / FILE)
    unsaved = _unsaved_failures(repo)
    merged = Results(
        verdicts=_in_first_order([*old.verdicts, *unsaved.values(), *new.verdicts]),
        profiles=tuple({each.subject: each for each in (*old.profiles, *new.profiles)}.values()),
        choices=tuple({c.reference.name: c for c in (*old.choices, *new.choices)}.values()),
        overrides=(*old.overrides, *new.overrides),
        rolled_back=tuple(dict.fromkeys((*old.rolled_back, *new.rolled_back))),
        origins=tuple(dict.fromkeys((*old.origins, *new.origins))),
    )
    files.write_json(repo.path / FILE, {"format_version": FORMAT_VERSION, **asdict(merged)})
    for path in unsaved:
        path.unlink()


def _in_first_order(verdicts: Sequence[Verdict]) -> tuple[Verdict, ...]:
    """Drop repeats. A verdict that is copied again, for another version, keeps its place."""
    by_id: dict[str, list[Verdict]] = {}
    for verdict in verdicts:
        copies = by_id.setdefault(verdict.id or new_id(), [])
        if verdict not in copies:
            copies.append(verdict)
    return tuple(each for copies in by_id.values() for each in copies)


def record(
    repo: Repository,
    *,
    verdicts: Sequence[Verdict] = (),
    profiles: Sequence[Profile] = (),
    overrides: Sequence[Override] = (),
) -> None:
    """Lock the repository and record results. Only warn if that fails, as on a read-only mount."""
    try:
        with repo.locked():
            merge(repo, Results(tuple(verdicts), tuple(profiles), overrides=tuple(overrides)))
    except (InputError, OSError) as error:
        cause = f"{error.strerror}." if isinstance(error, OSError) else error
        log.warning("The result was not recorded in %s: %s", repo.path, cause)
        for verdict in verdicts:
            if verdict.counts and verdict.verdict == "fail":
                _mark_failure(repo, verdict)


def _mark_failure(repo: Repository, verdict: Verdict) -> None:
    """Keep a failure in the name of an empty file, which a full disk still has room for."""
    subject = verdict.subject
    parts = (verdict.question, verdict.samples, verdict.data_sha256, subject.sha256)
    name = ".".join(map(str, (store.UNSAVED_FAILURE, *parts)))
    try:
        (repo.path / subject.name / str(subject.version) / name).touch()
    except OSError:
        log.warning("`convert promote` will not know that %s failed. Do not promote it.", subject)
    else:
        log.warning("The failure of %s is marked in its folder instead, and stands.", subject)


def _unsaved_failures(repo: Repository) -> dict[Path, Verdict]:
    found = {}
    for path in sorted(repo.path.glob(f"*/*/{store.UNSAVED_FAILURE}.*")):
        parts: Any = _UNSAVED_NAME.fullmatch(path.name)
        version = store.version_number(path.parent.name)
        if parts and version is not None:
            written = path.stat().st_mtime
            found[path] = Verdict(
                VersionId(path.parent.parent.name, version, parts["model"]),
                reference=None,
                verdict="fail",
                samples=int(parts["samples"]),
                created=datetime.fromtimestamp(written, UTC).isoformat(timespec="seconds"),
                id=f"{path.name} {written}",
                question=parts["question"],
                data_sha256=parts["data"],
            )
    return found


def copy_verdicts(
    source: Repository, recorded: Results, copies: Mapping[VersionId, VersionId], repo: Repository
) -> None:
    """Copy the verdicts that bear on the models in `repo`. The caller holds the lock.

    `copies` gives the number that each version has there. Verdicts on versions that were promoted
    earlier are copied too, so that `rollback` knows of a failure that was found since.
    """
    names = set(repo.names())
    for verdict in recorded.verdicts:
        if verdict.reference and verdict.subject in copies:
            names.add(verdict.reference.name)
    verdicts = []
    for verdict in recorded.verdicts:
        subject, reference = verdict.subject, verdict.reference
        if subject.name in names or reference in copies:
            reference = copies.get(reference, reference) if reference else None
            verdicts.append(
                replace(verdict, subject=copies.get(subject, subject), reference=reference)
            )
    merge(repo, Results(tuple(verdicts), origins=(str(source.path.resolve()),)))
