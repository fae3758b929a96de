"""The noise of detections: how far rounding moves matched boxes, and how many it changes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from triton_parity.core.precision import FP16, Precision
from triton_parity.core.signature import Array
from triton_parity.validate.kinds.detections import SCORES, DetectionStats, Matched
from triton_parity.validate.measure import metrics
from triton_parity.validate.tolerance import defaults
from triton_parity.validate.tolerance.noise import STALE, Noise, ceiling
from triton_parity.validate.tolerance.rate_noise import MAX_RATE
from triton_parity.validate.tolerance.trials import Draw, Trial, Trials

_FEW_PAIRS = 32  # With fewer, the simulated errors can be small by chance.
# A near-tie makes a neighbouring box win. Its error is this many times that of most pairs.
_OTHER_BOX = 10
# If more boxes than this change, the trial is not used. Ties alone can change most of a short list.
_BROKEN = 0.95
# The least and the most of the boxes that ties and thresholds are assumed to change.
MIN_CHANGED = 0.005
MAX_CHANGED = 0.2


@dataclass(frozen=True)
class DetectionNoise:
    noise: Noise  # `typical` is the fraction of boxes that change.
    parts: dict[str, Noise]  # The errors of matched boxes, scores and attributes.
    trials: list[tuple[list[Matched], float]]  # Each usable trial's samples, and its weight.


def joined(samples: Sequence[Matched], part: str) -> tuple[Array, Array]:
    """Return the errors and the sizes of one part, in all matched pairs."""
    errors, sizes = [np.zeros(0)], [np.zeros(0)]
    for each in samples:
        errors.append(each.errors[part])
        sizes.append(each.sizes[part])
    return np.concatenate(errors), np.concatenate(sizes)


def estimate(stats: DetectionStats, trials: Trials, factor: float) -> DetectionNoise:
    """`factor` is the judged precision's error, as a multiple of FP16's."""
    matched, used = [], []
    reason, broke = trials.no_simulation, False
    for trial in trials.trials:
        samples = _match(stats, trial.first + trial.worst)
        if _unmatched(_match_drift(stats, trial)) > _BROKEN:
            reason = reason or STALE
        elif not samples or _unmatched(samples) > _BROKEN:
            reason, broke = (
                reason or f"the reference itself breaks in {trials.precision}",
                not trials.no_simulation,
            )
        else:
            matched.append((samples, trial.weight))
            used.append(trial)
    is_simulated = bool(used) and not trials.no_simulation
    source = defaults.source_of(trials, used) if used else defaults.source(str(reason))
    changed = max([MIN_CHANGED, *(_unmatched(samples) * weight for samples, weight in matched)])
    changed = min(changed, MAX_RATE)
    precision = trials.precision if is_simulated else FP16
    factor /= precision.noise_factor
    parts = {
        part: _part_noise(stats, part, matched, precision, is_simulated=is_simulated).scaled(factor)
        for part in (stats.samples[0].errors if stats.samples else ())
    }
    noise = Noise(source, changed, is_simulated=is_simulated, simulation_broke=broke and not used)
    return DetectionNoise(noise.scaled(factor), parts, matched)


def _match(stats: DetectionStats, draws: Sequence[Draw]) -> list[Matched]:
    own = DetectionStats(stats.layout, keep=1)
    for draw in draws:
        answer = {name: draw.answer(name) for name in stats.layout.outputs}
        if stats.layout.can_read(answer, draw.fp32):
            own.add(draw.result.sample, draw.fp32, answer, draw.result_of)
    return own.samples


def _match_drift(stats: DetectionStats, trial: Trial) -> list[Matched]:
    """Match the reference's answers with those of its local file, on a few samples."""
    few = trial.first[: metrics.WORST]
    return _match(
        stats, [replace(each, fp32=each.result.expected, answers=each.fp32) for each in few]
    )


def _unmatched(samples: Sequence[Matched]) -> float:
    total = sum(each.count for each in samples)
    same = sum(np.count_nonzero(~each.relabelled) for each in samples)
    return 1 - same / total if total else 0


def _part_noise(
    stats: DetectionStats,
    part: str,
    trials: Sequence[tuple[list[Matched], float]],
    precision: Precision,
    *,
    is_simulated: bool,
) -> Noise:
    sizes = joined(stats.samples, part)[1]
    if not sizes.size:
        return Noise("", 0)
    usual, peak = float(np.median(sizes)), float(np.quantile(sizes, 0.99))
    noise = Noise("", FP16.rounding_error / 2 * usual, FP16.rounding_error * peak)
    noise = noise.scaled(precision.noise_factor if precision.is_float else 1)
    pair_count = 0
    for samples, weight in trials:
        errors = joined(samples, part)[0]
        if pair_count := len(errors):
            most = max(float(np.quantile(errors, 0.9)), noise.typical)
            ordinary = errors[errors <= min(_OTHER_BOX * most, ceiling(precision).gap * peak)]
            if ordinary.size:
                measured = Noise("", float(np.quantile(ordinary, 0.75)), float(ordinary.max()))
                noise = noise.at_least(measured.scaled(weight))
    if is_simulated and pair_count >= _FEW_PAIRS:
        return noise
    default = Noise("", defaults.TYPICAL * usual, defaults.WORST * peak)
    if part == SCORES:
        default = Noise("", defaults.WORST * usual, defaults.WORST_PROBABILITY * peak)
    return noise.at_least(default.scaled(precision.noise_factor))
