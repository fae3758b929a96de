"""The plots and the pictures of the worst samples, for the HTML report."""

import base64
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from triton_parity.core import output_diff
from triton_parity.core.datasets import preprocessing
from triton_parity.core.signature import Array
from triton_parity.validate.measure import metrics, output_kinds
from triton_parity.validate.reports import plots
from triton_parity.validate.reports.report import CandidateResult, Report, SampleResult

_THUMBNAIL = (224, 224)


@dataclass(frozen=True)
class Picture:
    """A sample, with its image if it is one, and both models' guesses if they classify."""

    name: str
    image: str | None
    error: str
    guesses: list[str]


def figures(report: Report, candidate: CandidateResult) -> Iterator[tuple[str, str]]:
    """Yield each plot's caption and its data URL."""
    evidence = candidate.evidence
    for check in candidate.checks:
        if check.name == "worst-error" and check.output:
            png = plots.errors(evidence.errors[check.output], check.limit or 0)
            yield f"Errors of {check.output}", _data_url(png)

    classified = []
    for result in (*evidence.most_changed, *evidence.worst):
        if probabilities := _probabilities(candidate, result):
            expected, actual = probabilities
            change = metrics.largest((expected - actual)[None])[0]
            classified.append((change, result.sample.names[0], expected, actual))
    if classified:
        _, name, expected, actual = max(classified, key=lambda item: item[0])
        titles = (report.reference.title, candidate.title)
        png = plots.softmaxes(expected, actual, report.classes, titles)
        yield f"Both models' probabilities for {name}", _data_url(png)


def pictures(report: Report, candidate: CandidateResult) -> Iterator[Picture]:
    for result in candidate.evidence.worst[: metrics.WORST]:
        errors = [
            metrics.largest(output_diff.errors(result.expected[name], values))[0]
            for name, values in result.actual.items()
        ]
        probabilities = _probabilities(candidate, result) or ()
        yield Picture(
            name=result.sample.names[0],
            image=_thumbnail(report, result),
            error=f"{max(errors, default=0):.3g}",
            guesses=[_guess(each, report.classes) for each in probabilities],
        )


def _data_url(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def _probabilities(candidate: CandidateResult, result: SampleResult) -> tuple[Array, Array] | None:
    """Return the reference's and the candidate's probabilities, from the first class output."""
    for name, kind in candidate.evidence.kinds.items():
        if kind in output_kinds.CLASSES and name in result.actual:
            expected = output_kinds.probabilities(result.expected[name], kind)[0]
            return expected, output_kinds.probabilities(result.actual[name], kind)[0]
    return None


def _guess(probabilities: Array, classes: Sequence[str]) -> str:
    if not np.isfinite(probabilities).all():
        return "NaN"
    index = int(probabilities.argmax())
    name = classes[index] if len(classes) == len(probabilities) else f"class {index}"
    return f"{name} {probabilities[index]:.1%}"


def _thumbnail(report: Report, result: SampleResult) -> str | None:
    first_input = next(iter(result.sample.inputs.values()))[0]
    image = preprocessing.restore(first_input, report.preprocessing)
    if image is None:
        return None
    image.thumbnail(_THUMBNAIL)
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return _data_url(buffer.getvalue())
