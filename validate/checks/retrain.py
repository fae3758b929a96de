"""The checks on a retrain's accuracy, overall and by class. Nothing here runs a model."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from triton_parity.core.errors import listing
from triton_parity.validate.checks import retrain_statistics
from triton_parity.validate.checks.policy import DEFAULT_MAX_DROP, Policy
from triton_parity.validate.checks.retrain_statistics import AccuracyFinding, ClassFinding, Outcome
from triton_parity.validate.measure.metrics import WORST
from triton_parity.validate.measure.paired_outcomes import Counts, LostSample, PairedOutcomes
from triton_parity.validate.reports.report import Check, Status, bounded_check
from triton_parity.validate.reports.retrain_result import ClassResult, Regression, RetrainResult

# What the samples cannot settle fails `enough-samples` alone, so that more data can settle it.
_STATUS: dict[Outcome, Status] = {"no worse": "pass", "worse": "fail", "unknown": "not applicable"}


@dataclass(frozen=True)
class Judgement:
    result: RetrainResult
    checks: tuple[Check, ...]
    warnings: tuple[str, ...] = ()


def unmeasured(policy: Policy) -> Judgement:
    """Return the judgement on a model that broke its contract, or did not answer every sample."""
    detail = "the model did not give a usable answer for every sample"
    names = ("accuracy-change", "class-drop")
    checks = tuple(Check(name, "not applicable", detail=detail) for name in names)
    return Judgement(RetrainResult(_max_drop(policy)), checks)


def _max_drop(policy: Policy) -> float:
    return DEFAULT_MAX_DROP if policy.max_drop is None else policy.max_drop


def judge(outcomes: PairedOutcomes, names: Sequence[str], policy: Policy) -> Judgement:
    """`names` has a name for each of the model's classes, whether the data have it or not."""
    total, by_class, max_drop = outcomes.total, outcomes.by_class, _max_drop(policy)
    overall = retrain_statistics.judge_accuracy(total, max_drop)
    class_drop = policy.given(outcomes.deciding, "class-drop")
    findings = retrain_statistics.judge_classes(by_class, max_drop, class_drop)
    classes = {label: _class_result(label, counts, names) for label, counts in by_class.items()}
    lost = sorted(
        outcomes.lost, key=lambda each: (findings[each.label].outcome == "no worse", -each.fall)
    )
    result = RetrainResult(
        max_drop,
        samples=total.samples,
        lost=total.lost,
        gained=total.gained,
        change=total.change,
        interval=overall.interval,
        confidence=overall.confidence,
        samples_needed=_samples_needed(overall, findings, by_class),
        classes=tuple(classes.values()),
        regressions=tuple(
            Regression(each.name, _name(each.label, names), _name(each.decided, names))
            for each in lost
        ),
    )
    worst = tuple(each.name for each in lost[:WORST])
    checks = [
        _accuracy_change(total, overall, max_drop, worst),
        _class_drop(findings, classes, lost),
        _enough_samples(result, overall, findings, classes),
    ]
    if policy.min_top1 is not None:
        top1 = (total.old_right - total.lost + total.gained) / total.samples
        checks.append(bounded_check("min-top1", None, top1, policy.min_top1, at_least=True))
    return Judgement(result, tuple(checks), tuple(_warnings(findings, classes, names)))


def _name(index: int, names: Sequence[str]) -> str:
    if index < 0:
        return "no class"
    return names[index] if index < len(names) else f"class {index}"


def _class_result(label: int, counts: Counts, names: Sequence[str]) -> ClassResult:
    new_right = counts.old_right - counts.lost + counts.gained
    old, new = counts.old_right / counts.samples, new_right / counts.samples
    name = _name(label, names)
    return ClassResult(name, label, counts.samples, old, new, counts.lost, counts.gained)


def _fall(result: ClassResult) -> str:
    return (
        f"'{result.name}' went from {result.old_top1:.1%} to {result.new_top1:.1%}, "
        f"on {result.samples:,} sample(s)"
    )


def _accuracy_change(
    total: Counts, found: AccuracyFinding, max_drop: float, worst: tuple[str, ...]
) -> Check:
    low, high = found.interval
    detail = f"{found.confidence:.0%} interval {low:+.2%} to {high:+.2%}"
    if found.outcome == "unknown":
        detail += ", which is too wide to tell"
    status, least = _STATUS[found.outcome], 0 - max_drop
    return Check("accuracy-change", status, None, total.change, least, True, detail, worst)


def _class_drop(
    findings: Mapping[int, ClassFinding],
    classes: Mapping[int, ClassResult],
    lost: Sequence[LostSample],
) -> Check:
    def drop(label: int) -> float:
        return classes[label].old_top1 - classes[label].new_top1

    ranked = sorted(findings, key=lambda label: (findings[label].chance, -drop(label)))
    label, finding = ranked[0], findings[ranked[0]]
    detail = _fall(classes[label]) if drop(label) > 0 else "no class lost accuracy"
    if finding.outcome == "no worse" and drop(label) > finding.allowed_drop:
        detail += ", which chance explains"
    if others := [each for each in ranked[1:] if findings[each].outcome == "worse"]:
        detail += f"; also lost: {listing(classes[each].name for each in others)}"
    worst = tuple(each.name for each in lost if each.label == label)[:WORST]
    status, value = _STATUS[finding.outcome], max(drop(label), 0)
    return Check("class-drop", status, None, value, finding.allowed_drop, False, detail, worst)


def _samples_needed(
    overall: AccuracyFinding, findings: Mapping[int, ClassFinding], by_class: Mapping[int, Counts]
) -> int | None:
    """Return the number that settles every doubt, if more data had the same mix of classes."""
    if overall.outcome == "unknown" and overall.samples_needed is None:
        return None
    total = sum(counts.samples for counts in by_class.values())
    needed = [
        total * finding.samples_needed // by_class[label].samples
        for label, finding in findings.items()
        if finding.samples_needed
    ]
    most = max([overall.samples_needed or 0, *needed])
    return _rounded_up(most) if most else None


def _rounded_up(count: int) -> int:
    """Round an estimate up to two significant digits."""
    step: int = 10 ** max(len(str(count)) - 2, 0)
    return math.ceil(count / step) * step


def _enough_samples(
    result: RetrainResult,
    overall: AccuracyFinding,
    findings: Mapping[int, ClassFinding],
    classes: Mapping[int, ClassResult],
) -> Check:
    doubts = []
    if overall.outcome == "unknown":
        doubts.append(
            f"{result.samples:,} labelled sample(s) can neither show nor rule out "
            f"a drop of more than {result.max_drop:.2%}"
        )
    in_doubt = [label for label, finding in findings.items() if finding.outcome == "unknown"]
    doubts += (
        f"{_fall(classes[label])}, and it takes about {findings[label].samples_needed:,} "
        "of that class to tell"
        for label in in_doubt[:3]
    )
    if not doubts:
        return Check("enough-samples", "pass", detail=f"{result.samples:,} labelled samples")
    if result.samples_needed:
        doubts.append(f"at these rates it takes about {result.samples_needed:,} samples")
    else:
        doubts.append("no number of samples would tell, since the change is right at --max-drop")
    return Check("enough-samples", "fail", detail="; ".join(doubts))


def _warnings(
    findings: Mapping[int, ClassFinding], classes: Mapping[int, ClassResult], names: Sequence[str]
) -> Iterator[str]:
    if absent := [name for label, name in enumerate(names) if label not in classes]:
        yield (
            f"The data have no sample of {len(absent):,} of the {len(names):,} classes, "
            f"so those were not checked: {listing(absent)}."
        )
    if rare := [
        classes[label].name for label, each in findings.items() if not each.could_show_loss
    ]:
        yield (
            f"{len(rare):,} class(es) have too few right answers in the old model for even their "
            f"total loss to fail: {listing(rare)}."
        )
    gone = [
        each.name
        for label, each in classes.items()
        if each.lost and not each.new_top1 and findings[label].outcome == "no worse"
    ]
    if gone:
        yield f"The new model gets no sample of these classes right any more: {listing(gone)}."
