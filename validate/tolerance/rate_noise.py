"""The noise of class maps, rankings and row counts: how often rounding changes them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from triton_parity.core.precision import FP16, Precision
from triton_parity.validate.kinds.class_map import ClassMapStats
from triton_parity.validate.kinds.layout import Layout
from triton_parity.validate.kinds.ranking import ALL_ITEMS, RankingStats
from triton_parity.validate.kinds.row_counts import RowCounts
from triton_parity.validate.measure.output_stats import discrete_stats
from triton_parity.validate.tolerance import defaults
from triton_parity.validate.tolerance.noise import STALE, Noise, ceiling
from triton_parity.validate.tolerance.trials import Draw, Trial, Trials

# Beyond this fraction of a class or of a ranking's items, rounding has broken the model.
MAX_RATE = 0.15


@dataclass(frozen=True)
class DiscreteNoise:
    noise: Noise
    # The same counts as the candidate's, from each usable trial, with the trial's weight.
    trials: list[tuple[ClassMapStats, float]]


def discrete(output: str, layout: Layout, trials: Trials) -> DiscreteNoise:
    counted, used, changed = [], [], defaults.FLIPS
    reason, broke, precision = trials.no_simulation, False, trials.precision
    in_one_sample = 0.0
    for trial in trials.trials:
        on_first = _count(output, layout, trial.first)
        if _is_stale(output, layout, trial):
            reason = reason or STALE
        elif _broken_fraction(on_first, precision) > 1:
            reason = reason or f"{precision} changes too many values"
            broke = not trials.no_simulation
        else:
            on_all = _count(output, layout, trial.first + trial.worst)
            fraction = _clear_changes(output, on_first, trial.first) * trial.weight
            if precision is not FP16:
                # Its usual rate is far above FLIPS, and a few samples may not happen to show it.
                unseen = 1 / max(on_first.size.values.sum(), 1)
                fraction += min(unseen, defaults.FLIPS * precision.noise_factor)
                in_one_sample = max(in_one_sample, on_all.changed.max())
            changed = max(changed, fraction)
            counted.append((on_all, trial.weight))
            used.append(trial)
    if not used:
        return DiscreteNoise(
            Noise(defaults.source(str(reason)), changed, simulation_broke=broke), []
        )
    source = defaults.source_of(trials, used)
    return DiscreteNoise(
        Noise(source, changed, in_one_sample, is_simulated=not trials.no_simulation), counted
    )


def _count(output: str, layout: Layout, draws: Sequence[Draw]) -> ClassMapStats:
    stats = discrete_stats(layout, output, keep=1)
    for draw in draws:
        fp32, answer = draw.fp32[output], draw.answer(output)
        if answer.shape == fp32.shape:
            stats.add(draw.result.sample, fp32, answer, draw.result_of)
    return stats


def _clear_changes(output: str, stats: ClassMapStats, draws: Sequence[Draw]) -> float:
    if not isinstance(stats, RankingStats):
        return stats.overall
    fractions = [
        stats.clear_changes(each.result.sample.inputs, each.fp32[output], each.answer(output))[0]
        for each in draws
        if each.answer(output).shape == each.fp32[output].shape
    ]
    return float(np.mean(fractions)) if fractions else 0


def _broken_fraction(stats: ClassMapStats, precision: Precision = FP16) -> float:
    """Return how much changed, as a multiple of the most that rounding explains."""
    if isinstance(stats, RankingStats):
        return stats.lost[ALL_ITEMS].fraction / MAX_RATE
    # One near-tie among few values is no sign that rounding breaks the model.
    return stats.overall / (ceiling(precision).rms + 2 / max(stats.size.values.sum(), 1))


def _is_stale(output: str, layout: Layout, trial: Trial) -> bool:
    stats, mismatches = discrete_stats(layout, output, keep=1), 0
    for draw in trial.first:
        expected, fp32 = draw.result.expected[output], draw.fp32[output]
        if expected.shape != fp32.shape:
            mismatches += 1
        elif not np.array_equal(expected, fp32):
            stats.add(draw.result.sample, expected, fp32, draw.result_of)
    differing = len(stats.changed) / len(trial.first)
    return 2 * mismatches > len(trial.first) or _broken_fraction(stats) * differing > 1


def row_counts(output: str, trials: Trials) -> list[tuple[RowCounts, float]]:
    counted = []
    for trial in trials.trials:
        counts = RowCounts(keep=1)
        for draw in (*trial.first, *trial.worst):
            counts.add(draw.result.sample, draw.fp32[output], draw.answer(output), draw.result_of)
        counted.append((counts, trial.weight))
    return counted
