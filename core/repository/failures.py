"""Which of a version's failures still stand, and how to say so."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from triton_parity.core.errors import listing
from triton_parity.core.repository import coverage
from triton_parity.core.repository.coverage import Coverage
from triton_parity.core.repository.results import Verdict, VersionId
from triton_parity.core.repository.store import Artifact

_FLAGS = {"eager": " --eager", "retrained": " --retrained"}


@dataclass(frozen=True)
class Model:
    """A version with what it holds. `covered` is empty if that is not known."""

    id: VersionId
    covered: Coverage

    @classmethod
    def of(cls, artifact: Artifact) -> "Model":
        return cls(VersionId.of(artifact), coverage.of(artifact))

    def is_same(self, other: VersionId, covered: Coverage) -> bool:
        """Return whether `other` is this version, edited or not, or its file published again.

        With other labels, preprocessing or tensors, the same file is another model: those may be
        what failed, and the data that failed can no longer be sent.
        """
        if (other.name, other.sha256) != (self.id.name, self.id.sha256):
            return False
        behaviours = {each.get(coverage.BEHAVIOUR) for each in (covered, self.covered)}
        return other.version == self.id.version or None in behaviours or len(behaviours) == 1


def with_endings(
    model: Model, verdicts: Sequence[Verdict]
) -> Iterator[tuple[Verdict, Verdict | None]]:
    """Yield each failure of a model, with the latest pass that ends it, or None if it stands."""
    own = [each for each in verdicts if each.counts and model.is_same(each.subject, each.covered)]
    for index, failure in enumerate(own):
        if failure.verdict != "pass":
            later = [each for each in own[index + 1 :] if each.verdict == "pass"]
            yield failure, next((each for each in later[::-1] if _ends(each, failure, model)), None)


def _ends(passed: Verdict, failure: Verdict, model: Model) -> bool:
    if failure.is_format_1:  # It does not say which data failed, only how many samples.
        if failure.generated_data:
            return True
        is_enough = passed.is_format_1 or passed.samples >= failure.samples
        return is_enough and not passed.generated_data and passed.question != "reference"
    # A pass under an edited config says nothing for the config that failed, if that is back.
    if failure.covered and failure.covered == model.covered and passed.covered != model.covered:
        return False
    if not _answers_same_question(passed, failure):
        return False
    if failure.verdict == "inconclusive":
        return True
    keeps_labels = bool(passed.labels_sha256) or not failure.labels_sha256
    return passed.data_sha256 == failure.data_sha256 and keeps_labels


def _answers_same_question(passed: Verdict, failure: Verdict) -> bool:
    # A retrain under another name, first compared without --retrained. No variant is a retrain.
    was_retrain = (failure.question, passed.question) == ("parity", "retrained")
    if passed.question != failure.question and not (was_retrain and passed.sufficient):
        return False
    if passed.question == "retrained" and failure.reference:  # Any worse version would let it by.
        return passed.reference is not None and passed.reference.sha256 == failure.reference.sha256
    return failure.reference_name in ("", passed.reference_name)


def weakenings(failure: Verdict, ending: Verdict) -> Iterator[str]:
    """Say how the pass that ended a failure asked for less, or for something else."""
    is_floor = {"min-top1", "reference-top1"} & set(failure.failed_checks)
    if is_floor and (ending.min_top1 or 0) < (failure.min_top1 or 0):
        yield f"it failed --min-top1 {failure.min_top1:g} and passed without it"
    has_failed = failure.verdict == "fail" and not failure.is_format_1
    if has_failed and failure.labels_sha256 not in ("", ending.labels_sha256):
        yield f"it failed on {failure.data}, and passed on those samples with other labels"
    if has_failed and (failure.question, ending.question) == ("parity", "retrained"):
        yield f"it differs from {failure.reference_name}, and passed as a retrain of it"


def describe(failure: Verdict) -> str:
    """Return what happened, as a clause that follows the model's name."""
    command = f"`compare{_FLAGS.get(failure.question, '')}`"
    against = failure.reference or failure.reference_name
    if failure.question == "reference":
        what = f"failed as the reference of {command}"
    else:
        outcome = "was not decided by" if failure.verdict == "inconclusive" else "failed"
        what = f"{outcome} {command} against {against}" if against else f"{outcome} {command}"
    checks = f" ({listing(failure.failed_checks, most=3)})" if failure.failed_checks else ""
    return f"{what} on {samples(failure)}{checks}, on {failure.created[:10]}"


def samples(verdict: Verdict) -> str:
    plural = "" if verdict.samples == 1 else "s"
    if verdict.generated_data:
        return f"{verdict.samples:,} random input{plural}"
    count = f"{verdict.samples:,} sample{plural}"
    return f"{count} of {verdict.data}" if verdict.data else count


def remedy(failure: Verdict) -> str:
    if failure.question == "lineage":
        return "Convert it again from that version."
    if failure.verdict == "inconclusive":
        return f"Run `validate compare{_FLAGS.get(failure.question, '')}` with more data."
    if failure.is_format_1:
        return "Fix the model, or compare it again on at least as many real samples."
    return "A failure stands until the model is fixed, or passes that comparison on the same data."
