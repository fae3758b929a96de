"""The result of `check`, as data. Every format renders this."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from triton_parity.core.errors import RefusedError
from triton_parity.core.repository.manifest import now
from triton_parity.validate.reports.report import Report

FORMAT_VERSION = 1
Step = Literal["prepare", "convert", "load", "compare", "gate"]
_FAILED = RefusedError.exit_code


@dataclass(frozen=True)
class Problem:
    """The error that stopped a model or a variant, and the step that raised it."""

    step: Step
    message: str
    hint: str
    exit_code: int


@dataclass(frozen=True)
class Outcome:
    """What happened to a model's own file, or to one of its variants."""

    name: str  # Its name in the repository.
    version: int | None = None  # None if it could not be converted.
    converted: bool = False  # Whether this run published the version.
    reason: str = ""  # Why it was converted.
    report: Report | None = None  # Its comparison, without the arrays behind the plots.
    problem: Problem | None = None
    page: str = field(default="", repr=False)  # The comparison as HTML, with its plots.

    @property
    def title(self) -> str:
        return f"{self.name}:{self.version}" if self.version else self.name

    @property
    def exit_code(self) -> int:
        if self.problem:
            return self.problem.exit_code
        return _FAILED if self.report and not self.report.passed else 0

    @property
    def status(self) -> str:
        """pass, fail, refused, error, or reference for a file that only its variants met."""
        if self.problem:
            return "refused" if self.problem.exit_code == _FAILED else "error"
        return self.report.verdict if self.report else "reference"

    @property
    def conversion(self) -> str:
        if self.converted:
            return f"converted: {self.reason}"
        return "unchanged" if self.version else "not converted"

    @property
    def top1(self) -> float | None:
        return self.report.candidates[0].top1 if self.report else None

    @property
    def summary(self) -> str:
        """One line on what went wrong, or else on what the pass rests on."""
        if self.problem:
            return self.problem.message.partition("\n")[0]
        if self.report is None:
            return ""
        if not self.report.passed:
            return self.report.candidates[0].summary
        report = self.report
        samples = "random inputs" if report.data.generated else "samples"
        given = ", with given tolerances" if report.tolerances else ""
        return f"Matches {report.reference.title} on {report.samples:,} {samples}{given}."

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "version": self.version,
            "status": self.status,
            "summary": self.summary,
            "converted": self.converted,
            "reason": self.reason,
            "problem": asdict(self.problem) if self.problem else None,
            "report": self.report.to_json() if self.report else None,
        }


def _exit_code(outcomes: Iterable[Outcome]) -> int:
    """Return the lowest code but 0: a failure stands, whatever else could not run."""
    return min((each.exit_code for each in outcomes if each.exit_code), default=0)


def _verdict(exit_code: int) -> str:
    return {0: "pass", _FAILED: "fail"}.get(exit_code, "error")


@dataclass(frozen=True)
class ModelResult:
    """One model's outcomes: first its own file's, then each variant's."""

    name: str
    outcomes: tuple[Outcome, ...]

    @property
    def verdict(self) -> str:
        """pass, fail, or error if nothing failed but something could not run."""
        return _verdict(_exit_code(self.outcomes))


@dataclass(frozen=True)
class CheckReport:
    """The result of `check`. `passed` is true only if every model was judged, and passed.

    Attributes:
        models: One result for each model, in the order given.
        seconds: How long the run took.
        created: When it ended, in ISO 8601.
    """

    models: tuple[ModelResult, ...]
    seconds: float = 0
    created: str = field(default_factory=now)

    @property
    def outcomes(self) -> tuple[Outcome, ...]:
        return tuple(each for model in self.models for each in model.outcomes)

    @property
    def exit_code(self) -> int:
        """0 passed; else 1 if any failed or was refused; else 2 for bad input; else 3."""
        return _exit_code(self.outcomes)

    @property
    def passed(self) -> bool:
        return self.exit_code == 0

    @property
    def verdict(self) -> str:
        return _verdict(self.exit_code)

    @property
    def converted(self) -> tuple[str, ...]:
        """The names of the models and variants that this run published."""
        return tuple(each.name for each in self.outcomes if each.converted)

    @property
    def failures_first(self) -> tuple[ModelResult, ...]:
        return tuple(sorted(self.models, key=lambda each: each.verdict == "pass"))

    @property
    def summary(self) -> str:
        """Such as "4 of 5 models passed"."""
        passed = sum(each.verdict == "pass" for each in self.models)
        noun = "model" if len(self.models) == 1 else "models"
        return f"{passed} of {len(self.models)} {noun} passed"

    def to_json(self) -> dict[str, Any]:
        """Return the report as `--json` writes it."""
        return {
            "format_version": FORMAT_VERSION,
            "verdict": self.verdict,
            "exit_code": self.exit_code,
            "converted": list(self.converted),
            "seconds": self.seconds,
            "created": self.created,
            "models": [
                {
                    "name": model.name,
                    "verdict": model.verdict,
                    "outcomes": [each.to_json() for each in model.outcomes],
                }
                for model in self.models
            ],
        }
