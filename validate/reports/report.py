"""The result of a comparison, as data. Every format renders this."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from triton_parity.core.datasets.batches import Batch
from triton_parity.core.datasets.preprocessing import Preprocessing
from triton_parity.core.repository.manifest import library_versions, now
from triton_parity.core.signature import Array

FORMAT_VERSION = 1
Status = Literal["pass", "fail", "not applicable"]


@dataclass(frozen=True)
class Check:
    """`limit` is a ceiling, or with `at_least` a floor. `worst` names samples."""

    name: str
    status: Status
    output: str | None = None
    value: float | None = None
    limit: float | None = None
    at_least: bool = False
    detail: str = ""
    worst: tuple[str, ...] = ()

    @property
    def failed(self) -> bool:
        return self.status == "fail"

    def figure(self, value: float | None) -> str:
        if value is None:
            return ""
        return f"{value:.2%}" if self.at_least else f"{value:.3g}"

    @property
    def value_text(self) -> str:
        return self.figure(self.value)

    @property
    def limit_text(self) -> str:
        return (
            ""
            if self.limit is None
            else (">= " if self.at_least else "<= ") + self.figure(self.limit)
        )

    @property
    def remark(self) -> str:
        worst = f"worst: {', '.join(self.worst[:3])}" if self.worst and self.failed else ""
        return "; ".join(filter(None, (self.detail, worst)))


@dataclass(frozen=True)
class Hop:
    """One step from the eager model to the served one. `status` is ok, broken or not checked."""

    step: str
    status: str
    detail: str = ""


@dataclass(frozen=True)
class Exhibit:
    """One sample, with both answers under the reference's output names."""

    sample: Batch
    expected: dict[str, Array]
    found: dict[str, Array]


@dataclass(frozen=True)
class Evidence:
    """What plots and replays need. It is no part of the JSON."""

    worst: tuple[Exhibit, ...] = ()
    errors: Mapping[str, Array] = field(default_factory=dict)
    kinds: Mapping[str, str] = field(default_factory=dict)
    most_changed: tuple[Exhibit, ...] = ()


@dataclass(frozen=True)
class ModelInfo:
    name: str
    version: str | None
    description: str
    sha256: str | None
    location: str
    device: str
    libraries: Mapping[str, str]
    top1: float | None

    @property
    def title(self) -> str:
        return f"{self.name}:{self.version}" if self.version else self.name


@dataclass(frozen=True)
class CandidateResult(ModelInfo):
    """`limits` says where each output's limits came from. `would_pass` holds the tolerances
    under which the failed checks pass, and is empty if no tolerance would do."""

    precision: str
    checks: tuple[Check, ...]
    limits: Mapping[str, str] = field(default_factory=dict)
    speedup: float | None = None
    warnings: tuple[str, ...] = ()
    causes: tuple[str, ...] = ()
    hops: tuple[Hop, ...] = ()
    would_pass: Mapping[str, float] = field(default_factory=dict)
    evidence: Evidence = field(default_factory=Evidence, repr=False, compare=False)

    @property
    def verdict(self) -> str:
        return "fail" if any(check.failed for check in self.checks) else "pass"

    @property
    def would_pass_flags(self) -> str:
        return " ".join(f"--tolerance {name}={value:g}" for name, value in self.would_pass.items())


@dataclass(frozen=True)
class DataInfo:
    description: str
    sha256: str
    generated: bool
    skipped: tuple[str, ...]


@dataclass(frozen=True)
class Report:
    samples: int
    reference: ModelInfo
    candidates: tuple[CandidateResult, ...]
    data: DataInfo
    warnings: tuple[str, ...] = ()
    tolerances: Mapping[str, float] = field(default_factory=dict)
    seconds: float = 0
    libraries: Mapping[str, str] = field(default_factory=library_versions)
    created: str = field(default_factory=now)
    classes: tuple[str, ...] = field(default=(), repr=False)
    preprocessing: Preprocessing | None = None

    @property
    def passed(self) -> bool:
        return all(candidate.verdict == "pass" for candidate in self.candidates)

    @property
    def verdict(self) -> str:
        return "pass" if self.passed else "fail"

    def to_json(self) -> dict[str, Any]:
        """Values that are not finite become null."""
        fields = {name: value for name, value in vars(self).items() if name != "classes"}
        fields["candidates"] = [
            {"verdict": each.verdict, **{k: v for k, v in vars(each).items() if k != "evidence"}}
            for each in self.candidates
        ]
        return {"format_version": FORMAT_VERSION, "verdict": self.verdict, **plain(fields)}


def plain(value: Any) -> Any:
    """`value` in JSON's types."""
    if hasattr(value, "__dataclass_fields__"):
        return plain(asdict(value))
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
