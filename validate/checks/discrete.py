"""The checks on class maps, rankings and row counts, which rounding changes only at near-ties."""

from collections.abc import Iterator, Sequence

from triton_parity.validate.checks.policy import Policy
from triton_parity.validate.checks.rate_limits import RateNoise, rate_check
from triton_parity.validate.kinds.class_map import ClassMapStats
from triton_parity.validate.kinds.ranking import NEAR_TIE_SHIFT, RankingStats
from triton_parity.validate.kinds.row_counts import RowCounts
from triton_parity.validate.reports.report import Check, bounded_check
from triton_parity.validate.tolerance import defaults
from triton_parity.validate.tolerance.limits import MULTIPLE, allow_for_chance
from triton_parity.validate.tolerance.rate_noise import MAX_RATE, DiscreteNoise

# This fraction of one sample's discrete values may always change.
_CHANGED_IN_ONE_SAMPLE = 0.1
# A small class is mostly border, so more of it flips than of the whole output.
_FLIPS_IN_A_CLASS = 0.01
_ROWS_AT_A_THRESHOLD = 2  # This many rows of a sample are assumed to lie at a threshold.


def output_checks(
    output: str, stats: ClassMapStats, noise: DiscreteNoise, factor: float, policy: Policy
) -> Iterator[Check]:
    """A tolerance that the user gives for `changed-values` replaces the finer checks."""
    is_given = policy.given(output, "changed-values") is not None
    if isinstance(stats, RankingStats) and not is_given:
        yield from _ranking(output, stats, noise, factor, policy)
        return
    sizes, worst = stats.size.values, stats.changed.worst_names
    usual = policy.limit(output, "changed-values", MULTIPLE * noise.noise.typical)
    limit = usual if is_given else allow_for_chance(usual, sizes.sum())
    yield bounded_check("changed-values", output, stats.overall, limit, worst=worst)
    if sizes.mean() > 1:
        # Two values may always change, however short the sample is.
        changed = stats.changed.values
        largest = changed[changed * sizes > 2.5].max(initial=0)
        limit = max(_CHANGED_IN_ONE_SAMPLE, usual, MULTIPLE * noise.noise.worst)
        yield bounded_check("changed-in-one-sample", output, largest, limit, worst=worst)
    if stats.classes.groups and not is_given:
        trials = [(each.classes, weight) for each, weight in noise.trials]
        rates = RateNoise(trials, _FLIPS_IN_A_CLASS, MAX_RATE, factor)
        yield rate_check("changed-classes", output, stats.classes, rates, policy, worst)


def _ranking(
    output: str, stats: RankingStats, noise: DiscreteNoise, factor: float, policy: Policy
) -> Iterator[Check]:
    trials = [(each, weight) for each, weight in noise.trials if isinstance(each, RankingStats)]
    worst = stats.largest_shift.worst_names
    # With no simulation, nothing shows how close the scores are.
    least = defaults.FLIPS if noise.noise.is_simulated else _FLIPS_IN_A_CLASS
    lost = RateNoise([(each.lost, weight) for each, weight in trials], least, MAX_RATE, factor)
    yield rate_check("ranking-overlap", output, stats.lost, lost, policy, worst)
    least = _FLIPS_IN_A_CLASS if trials else MAX_RATE
    moved = RateNoise([(each.ranks, weight) for each, weight in trials], least, 1, factor)
    yield rate_check("ranking-order", output, stats.ranks, moved, policy, worst)
    shift = max([NEAR_TIE_SHIFT, *(each.largest_shift.max() for each, _ in trials)])
    limit = policy.limit(output, "ranking-shift", MULTIPLE * shift * max(factor, 1))
    yield bounded_check(
        "ranking-shift", output, stats.largest_shift.max(), limit, worst=worst, detail="places"
    )


def row_count_checks(
    output: str,
    stats: RowCounts,
    trials: Sequence[tuple[RowCounts, float]],
    factor: float,
    policy: Policy,
) -> Iterator[Check]:
    worst = stats.difference.worst_names
    rates = RateNoise(
        [(each.changed, weight) for each, weight in trials], _FLIPS_IN_A_CLASS, 1, factor
    )
    yield rate_check("row-count", output, stats.changed, rates, policy, worst)
    usual = max([_ROWS_AT_A_THRESHOLD, *(each.difference.max() for each, _ in trials)])
    limit = policy.limit(output, "row-difference", MULTIPLE * usual * max(factor, 1))
    yield bounded_check(
        "row-difference", output, stats.difference.max(), limit, worst=worst, detail="rows"
    )
