"""What `compare --retrained` found about one candidate's accuracy, as data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ClassResult:
    """Both models' accuracy on the samples that have one label."""

    name: str
    index: int
    samples: int
    old_top1: float
    new_top1: float
    lost: int  # The samples that went from right to wrong.
    gained: int  # Those that went from wrong to right.


@dataclass(frozen=True)
class Regression:
    """A sample that the old model got right, and the new one gets wrong."""

    sample: str
    label: str
    predicted: str


@dataclass(frozen=True)
class RetrainResult:
    """Only `max_drop` is set if the new model's accuracy could not be measured."""

    max_drop: float
    samples: int = 0  # Those with a label.
    lost: int = 0
    gained: int = 0
    change: float | None = None  # The new model's top-1 accuracy minus the old one's.
    interval: tuple[float, float] | None = None  # The paired interval of that change.
    confidence: float | None = None  # That of the interval.
    samples_needed: int | None = None  # If there were too few, about how many would tell.
    classes: tuple[ClassResult, ...] = ()
    regressions: tuple[Regression, ...] = ()  # Those of a lost class first, then the most changed.

    @property
    def classes_by_drop(self) -> list[ClassResult]:
        return sorted(self.classes, key=lambda each: each.new_top1 - each.old_top1)

    @property
    def text(self) -> str:
        """The change in accuracy, in two sentences. It is empty if none was measured."""
        if self.interval is None:
            return ""
        low, high = self.interval
        return (
            f"Top-1 accuracy changed by {self.change:+.2%} ({self.confidence:.0%} interval "
            f"{low:+.2%} to {high:+.2%}); --max-drop is {self.max_drop:.2%}. "
            f"Of {self.samples:,} labelled sample(s), {self.lost:,} went from right to wrong, "
            f"and {self.gained:,} from wrong to right."
        )
