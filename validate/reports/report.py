"""The result of a comparison, as data. Every format renders this."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import zip_longest
from typing import Any, Literal

from triton_parity.core.datasets.batches import Batch
from triton_parity.core.datasets.preprocessing import Preprocessing
from triton_parity.core.repository.manifest import library_versions, now
from triton_parity.core.signature import Array
from triton_parity.validate.reports import explanations, plain_text, sample_names
from triton_parity.validate.reports.retrain_result import RetrainResult

FORMAT_VERSION = 1
Status = Literal["pass", "fail", "not applicable"]
_SHOWN_AS_PERCENT = ("accuracy-drop", "class-drop", "range-clipping")  # And each with `at_least`.
_NAMED_IN_REMARK = 3
_MAX_QUOTED = 6


@dataclass(frozen=True)
class Check:
    """The result of one check on one candidate."""

    name: str  # As `--tolerance` takes it.
    status: Status
    output: str | None = None  # None for a check of the whole model.
    value: float | None = None
    limit: float | None = None  # The tolerance: the most that `value` may be.
    at_least: bool = False  # If true, `limit` is the least instead, and both are fractions.
    detail: str = ""  # Where or how the value came about.
    worst: tuple[str, ...] = ()  # The names of the samples that did worst.

    @property
    def failed(self) -> bool:
        return self.status == "fail"

    def figure(self, value: float | None) -> str:
        if value is None:
            return ""
        is_percent = self.at_least or self.name in _SHOWN_AS_PERCENT
        if is_percent:
            return f"{value:.2%}"
        return f"{value:,.0f}" if 1000 <= value < 1e9 else f"{value:.3g}"

    @property
    def explanation(self) -> str:
        """What this check looks at, in one sentence."""
        return explanations.of(self.name).meaning

    @property
    def value_text(self) -> str:
        return self.figure(self.value)

    @property
    def limit_text(self) -> str:
        if self.limit is None:
            return ""
        return f"{'>=' if self.at_least else '<='} {self.figure(self.limit)}"

    @property
    def remark(self) -> str:
        places = ", ".join(map(sample_names.place, self.worst[:_NAMED_IN_REMARK]))
        worst = f"worst: {places}" if places and self.failed else ""
        return "; ".join(filter(None, (self.detail, worst)))

    @property
    def quoted_samples(self) -> tuple[str, ...]:
        """The whole names of the texts and rows whose places `remark` gives."""
        named = self.worst[:_NAMED_IN_REMARK] if self.failed else ()
        return tuple(name for name in named if sample_names.place(name) != name)


def bounded_check(
    name: str,
    output: str | None,
    value: float,
    limit: float,
    *,
    worst: Sequence[str] = (),
    detail: str = "",
    at_least: bool = False,
) -> Check:
    """Return a check that passes if `value` is within `limit`. A NaN fails either comparison."""
    passed = value >= limit if at_least else value <= limit
    status: Status = "pass" if passed else "fail"
    return Check(name, status, output, float(value), float(limit), at_least, detail, tuple(worst))


@dataclass(frozen=True)
class Stage:
    """One stage on the way from the eager model to the served one, such as `file -> variant`."""

    step: str
    status: Literal["ok", "broken", "not checked"]
    detail: str = ""


@dataclass(frozen=True)
class SampleResult:
    """One sample, with the reference's and the candidate's outputs under the reference's names."""

    sample: Batch
    expected: dict[str, Array]
    actual: dict[str, Array]

    @property
    def found(self) -> dict[str, Array]:
        """Another name for `actual`, which programs rely on."""
        return self.actual


@dataclass(frozen=True)
class Drawing:
    """What one model found in one sample, to be drawn on its image."""

    # [N, 4] as x1, y1, x2, y2: in pixels of the input, pixels of a larger frame, or 0..1.
    boxes: Array | None = None
    captions: tuple[str, ...] = ()  # One for each box.
    class_map: Array | None = None  # [H, W] integers.
    differing: frozenset[int] = frozenset()  # The boxes that the other model lacks or has changed.


@dataclass(frozen=True)
class Overlay:
    """The reference's and the candidate's drawings for one sample."""

    expected: Drawing
    actual: Drawing


@dataclass(frozen=True)
class Evidence:
    """The arrays behind a result, for plots. They are left out of the JSON."""

    worst: tuple[SampleResult, ...] = ()  # The samples with the largest errors.
    errors: Mapping[str, Array] = field(default_factory=dict)  # Each sample's largest, by output.
    kinds: Mapping[str, str] = field(default_factory=dict)  # Each output's kind, such as logits.
    most_changed: tuple[SampleResult, ...] = ()  # Those whose class probabilities changed most.
    overlays: Mapping[str, Overlay] = field(default_factory=dict)  # By the sample's name.


@dataclass(frozen=True)
class ModelInfo:
    """A model as a report describes it. `top1` is its accuracy, if the data are labelled."""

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
    """One candidate's verdict, and what it rests on."""

    precision: str  # The precision whose error was tolerated.
    checks: tuple[Check, ...]
    limits: Mapping[str, str] = field(default_factory=dict)  # Each output's source of tolerances.
    speedup: float | None = None  # A rough ratio of its throughput to the reference's.
    warnings: tuple[str, ...] = ()
    causes: tuple[str, ...] = ()  # The likely causes of a failure.
    hops: tuple[Stage, ...] = ()  # For a failure, the stages from eager model to served one.
    would_pass: Mapping[str, float] = field(default_factory=dict)  # Tolerances, if any would do.
    evidence: Evidence = field(default_factory=Evidence, repr=False, compare=False)
    notes: tuple[str, ...] = ()  # What was covered, what was excused, and what the run cannot see.
    retrain: RetrainResult | None = None  # Only with `--retrained`.

    @property
    def judged_as(self) -> str:
        """The standard that it was held to, as words to follow its title."""
        return "as a retrain" if self.retrain else f"at {self.precision.upper()} tolerances"

    @property
    def verdict(self) -> str:
        return "fail" if any(check.failed for check in self.checks) else "pass"

    @property
    def failed_checks(self) -> tuple[Check, ...]:
        """The checks that failed, with the most telling first."""
        failed = (check for check in self.checks if check.failed)
        return tuple(sorted(failed, key=lambda check: explanations.rank(check.name)))

    @property
    def quoted_samples(self) -> tuple[str, ...]:
        """The texts and rows that the failed checks name, beginning with each check's worst."""
        ranks = zip_longest(*(check.quoted_samples for check in self.failed_checks))
        return tuple(dict.fromkeys(name for rank in ranks for name in rank if name))[:_MAX_QUOTED]

    @property
    def other_checks(self) -> tuple[Check, ...]:
        """The checks that passed or did not apply."""
        return tuple(check for check in self.checks if not check.failed)

    @property
    def other_checks_text(self) -> str:
        passed = sum(check.status == "pass" for check in self.checks)
        text = f"{passed} {'check' if passed == 1 else 'checks'} passed"
        skipped = len(self.other_checks) - passed
        return f"{text}, and {skipped} did not apply" if skipped else text

    @property
    def summary(self) -> str:
        """One sentence on what differs and what to do. It is empty if the candidate passed."""
        if not self.failed_checks:
            return ""
        check = self.failed_checks[0]
        cause, retrained = self._cause_of(check.output), self.retrain is not None
        if check.name.startswith("range-"):  # A wrong calibration is the cause for all outputs.
            cause = next(iter(self.causes), None)
        return explanations.summary(check.name, check.output, cause, retrained=retrained)

    def _cause_of(self, output: str | None) -> str | None:
        """Return an output's first cause. With several outputs, a cause begins with its name."""
        if output is None:
            return None
        prefixes = tuple(f"{check.output}: " for check in self.checks if check.output)
        for cause in self.causes:
            if cause.startswith(f"{output}: ") or not cause.startswith(prefixes):
                return cause.removeprefix(f"{output}: ")
        return None

    @property
    def would_pass_flags(self) -> str:
        return " ".join(f"--tolerance {name}={value:g}" for name, value in self.would_pass.items())


@dataclass(frozen=True)
class DataInfo:
    description: str
    sha256: str
    generated: bool
    skipped: tuple[str, ...]
    labels_sha256: str = ""  # Empty if no accuracy was measured.
    notes: tuple[str, ...] = ()  # What was done to the samples, such as cutting texts to fit.


@dataclass(frozen=True)
class Report:
    """The result of `compare`. `passed` is the verdict on all candidates.

    Attributes:
        samples: How many samples were compared.
        reference: The model that the candidates were compared with.
        candidates: One result for each candidate, in the order given.
        data: What the data were, and their hash.
        warnings: Doubts about the run as a whole.
        tolerances: The tolerances that the user gave.
        seconds: How long the comparison took.
        libraries: The versions of the libraries that ran it.
        created: When it ran, in ISO 8601.
        classes: The class names. They are left out of the JSON.
        preprocessing: How images were turned into inputs.
    """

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

    def __repr__(self) -> str:
        """Name the failed checks, briefly enough for pytest to show all of it."""
        return plain_text.one_line(self)

    def __str__(self) -> str:
        """Return the verdict, and each failed check with its figures."""
        return plain_text.in_full(self)

    @property
    def retrained(self) -> bool:
        """Whether the candidates were judged as retrains, and not as the same model."""
        return any(candidate.retrain for candidate in self.candidates)

    @property
    def subject(self) -> str:
        """What was asked, as a heading."""
        if self.retrained:
            return f"Retrain of {self.reference.title}"
        return f"Parity with {self.reference.title}"

    def retrain_hint(self, candidate: CandidateResult) -> str:
        """Point to `--retrained` if another version of the reference gave other outputs."""
        reference = self.reference
        is_new_version = candidate.name == reference.name and candidate.version != reference.version
        outputs_differ = any(check.output for check in candidate.failed_checks)
        if self.retrained or not (is_new_version and outputs_differ):
            return ""
        return (
            f"If {candidate.title} was trained again, its outputs are meant to differ. "
            "Pass --retrained, with labelled data, to ask whether it is no worse."
        )

    @property
    def passed(self) -> bool:
        return all(candidate.verdict == "pass" for candidate in self.candidates)

    @property
    def verdict(self) -> str:
        return "pass" if self.passed else "fail"

    @property
    def failures_first(self) -> tuple[CandidateResult, ...]:
        """The candidates in the order that a reader needs: those that failed, then the rest."""
        return tuple(sorted(self.candidates, key=lambda each: each.verdict == "pass"))

    def to_json(self) -> dict[str, Any]:
        """Return the report as `--json` writes it. NaN and infinity become null."""
        fields = {name: value for name, value in vars(self).items() if name != "classes"}
        fields["retrained"] = self.retrained
        fields["candidates"] = [
            {"verdict": each.verdict, "summary": each.summary}
            | {name: value for name, value in vars(each).items() if name != "evidence"}
            for each in self.candidates
        ]
        return {"format_version": FORMAT_VERSION, "verdict": self.verdict, **plain(fields)}


def plain(value: Any) -> Any:
    """Return `value` in JSON's types, with None for NaN and infinity."""
    if hasattr(value, "__dataclass_fields__"):
        return plain(asdict(value))
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
