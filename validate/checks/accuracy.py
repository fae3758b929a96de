"""The checks and warnings on top-1 accuracy, for labelled data."""

from collections import Counter
from collections.abc import Iterator

from triton_parity.validate.checks.policy import Policy
from triton_parity.validate.measure.data_pass import ReferenceRun
from triton_parity.validate.measure.metrics import Accuracy
from triton_parity.validate.reports.report import Check, bounded_check
from triton_parity.validate.tolerance.limits import Z

_MIN_SAMPLES = 20  # With fewer labelled samples, the reference's accuracy raises no warning.


def candidate_checks(accuracy: Accuracy, policy: Policy) -> Iterator[Check]:
    """Fail a drop only if the whole confidence interval lies below zero."""
    if accuracy.top1 is None:
        return
    change, low, high = accuracy.change(Z)
    detail = f"change {change:+.2%}, 99.9% interval {low:+.2%} to {high:+.2%}"
    limit = policy.limit(None, "accuracy-drop", 0)
    yield bounded_check("accuracy-drop", None, max(0, -high), limit, detail=detail)
    if policy.min_top1 is not None:
        yield bounded_check("min-top1", None, accuracy.top1, policy.min_top1, at_least=True)


def reference_checks(accuracy: Accuracy, policy: Policy) -> Iterator[Check]:
    if policy.min_top1 is not None and accuracy.top1 is not None:
        yield bounded_check("reference-top1", None, accuracy.top1, policy.min_top1, at_least=True)


def reference_warnings(reference: ReferenceRun) -> Iterator[str]:
    """Warn of a reference that scores as if the labels were reordered, or as if it guessed."""
    accuracy = reference.accuracy
    if accuracy.top1 is None or accuracy.count < _MIN_SAMPLES:
        return
    label_count = len({label for label, _ in accuracy.confusion})
    reordered = _accuracy_if_reordered(accuracy)
    has_enough_per_class = label_count > 1 and accuracy.count >= 10 * label_count
    chance = 1 / (reference.class_count or label_count)
    chance_margin = max(min(chance, 0.1), 3 * (chance / accuracy.count) ** 0.5)
    if has_enough_per_class and reordered > max(0.6, accuracy.top1 + 0.15):
        yield (
            f"The reference scores {accuracy.top1:.1%}, and would score {reordered:.1%} with the "
            "classes in another order: the data's labels are probably not numbered as the model's."
        )
    elif accuracy.top1 < chance + chance_margin:
        yield (
            f"The reference scores {accuracy.top1:.1%}, near chance ({chance:.1%}). Its weights "
            "were probably not loaded, or the preprocessing or the labels are not its own."
        )


def _accuracy_if_reordered(accuracy: Accuracy) -> float:
    """Return the accuracy if each label stood for the class that is most often decided for it."""
    seen_labels: set[int] = set()
    right = Counter[int]()
    for (label, decided), count in accuracy.confusion.most_common():
        if label not in seen_labels and decided not in right:
            right[decided] = count
        seen_labels.add(label)
    return right.total() / accuracy.count
