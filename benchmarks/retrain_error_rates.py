"""How often `compare --retrained` fails a sound retrain, or passes a bad one, by simulation.

Each sample has a difficulty that both models share. Each model adds noise of its own to it, and a
shift of its own to each class. Run: python benchmarks/retrain_error_rates.py [RUNS]
"""

import sys
from collections import Counter
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from triton_parity.validate.checks import retrain_statistics
from triton_parity.validate.checks.policy import DEFAULT_MAX_DROP
from triton_parity.validate.measure.paired_outcomes import Counts

CLASS_SPREAD = 0.4  # How much classes differ in difficulty. A sample's own spread is 1.
CLASS_SHIFT = 0.06  # How much a training moves a class: about 2 points between two trainings.
FINE_TUNED, FROM_SCRATCH = 0.1, 0.45  # A model's own noise on each sample.


@dataclass(frozen=True)
class Case:
    title: str
    sizes: list[int]  # The number of samples of each class.
    noise: float
    accuracy: float = 0.92
    change: float = 0
    share_lost: float = 0  # Of the last class's right answers.
    rare_noise: float = 0  # Further noise in the classes that have under 10 samples.
    shift_factor: float = 1


def draw(case: Case, rng: np.random.Generator) -> dict[int, Counts]:
    count = len(case.sizes)
    labels = np.repeat(np.arange(count), case.sizes)
    shared = rng.normal(size=len(labels)) + rng.normal(0, CLASS_SPREAD, count)[labels]
    is_rare = np.array(case.sizes)[labels] < 10
    shift = case.shift_factor * CLASS_SHIFT * case.noise / FROM_SCRATCH
    spread = NormalDist(0, np.linalg.norm([1, CLASS_SPREAD, shift, case.noise]))

    def right(accuracy: float) -> np.ndarray:
        shifts = rng.normal(0, shift, count)
        # What one class gains the others lose, so that the overall change is the stated one.
        shifts -= np.average(shifts, weights=case.sizes)
        own = rng.normal(0, case.noise, len(labels)) + shifts[labels]
        own += is_rare * rng.normal(0, case.rare_noise, len(labels))
        return shared + own < spread.inv_cdf(accuracy)

    old, new = right(case.accuracy), right(case.accuracy + case.change)
    new &= (labels < count - 1) | (rng.random(len(labels)) >= case.share_lost)
    columns = [np.bincount(labels, each).astype(int) for each in (old, old & ~new, new & ~old)]
    rows = zip(case.sizes, *(column.tolist() for column in columns), strict=True)
    return {label: Counts(*row) for label, row in enumerate(rows)}


def rates(case: Case, runs: int) -> dict[str, float]:
    """Return the share of runs with each verdict, and of those in which a class raised an alarm."""
    rng, seen = np.random.default_rng(0), Counter()
    for _ in range(runs):
        classes = draw(case, rng)
        total = Counts(
            *np.sum([list(vars(each).values()) for each in classes.values()], 0).tolist()
        )
        findings = retrain_statistics.judge_classes(classes, DEFAULT_MAX_DROP)
        outcomes = {each.outcome for each in findings.values()}
        seen["class alarm"] += outcomes != {"no worse"}
        outcomes.add(retrain_statistics.judge_accuracy(total, DEFAULT_MAX_DROP).outcome)
        seen["fail" if "worse" in outcomes else "too few" if "unknown" in outcomes else "pass"] += 1
        seen["churn"] += (total.lost + total.gained) / total.samples
    return {key: seen[key] / runs for key in ("churn", "pass", "too few", "fail", "class alarm")}


TEN = [1000] * 10
LONG_TAIL = [max(1, 4000 // rank) for rank in range(1, 1001)]
CASES = [
    Case("As good, 10 x 20", [20] * 10, FROM_SCRATCH),
    Case("As good, 10 x 1,000, fine-tuned", TEN, FINE_TUNED),
    Case("As good, 10 x 1,000", TEN, FROM_SCRATCH),
    Case("0.5 points better, 10 x 1,000", TEN, FROM_SCRATCH, change=0.005),
    Case("As good, 1,000 x 50, top-1 76%", [50] * 1000, FROM_SCRATCH, 0.76),
    Case("As good, 1,000 x 5, top-1 76%", [5] * 1000, FROM_SCRATCH, 0.76),
    Case("As good, 1,000 classes of 4 to 4,000", LONG_TAIL, FROM_SCRATCH),
    Case("As good, 3 times the shift of classes", TEN, FROM_SCRATCH, shift_factor=3),
    Case(
        "Fine-tuned, 5 unsteady classes of 2 to 6", [*TEN, 2, 3, 4, 5, 6], FINE_TUNED, rare_noise=1
    ),
    Case("0.5 points worse, 10 x 1,000", TEN, FROM_SCRATCH, change=-0.005),
    Case("1 point worse, 10 x 100, fine-tuned", [100] * 10, FINE_TUNED, change=-0.01),
    Case("2 points worse, 10 x 1,000", TEN, FROM_SCRATCH, change=-0.02),
    *(
        Case(f"Better, but lost a class of {size}", [*TEN, size], FROM_SCRATCH, 0.92, 0.01, 1)
        for size in (3, 5, 10, 20)
    ),
    Case("Better, but lost half a class of 50", [*TEN, 50], FROM_SCRATCH, 0.92, 0.01, 0.5),
    Case("Better, but lost a quarter of one of 1,000", TEN, FROM_SCRATCH, 0.92, 0.03, 0.25),
    Case("Lost one of 1,000 x 50, top-1 76%", [50] * 1000, FROM_SCRATCH, 0.76, 0, 1),
]

if __name__ == "__main__":
    for each in CASES:
        found = rates(each, int(sys.argv[1]) if sys.argv[1:] else 1000)
        print(f"{each.title:44}", *(f"{key} {rate:6.1%} " for key, rate in found.items()))
