"""The plots and the pictures of the worst samples, for the HTML report."""

import base64
import io
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np
from PIL import Image

from triton_parity.core import output_diff
from triton_parity.core.datasets import preprocessing
from triton_parity.core.errors import first_line
from triton_parity.core.signature import Array
from triton_parity.validate.measure import metrics, output_kinds
from triton_parity.validate.reports import overlays, plots, sample_names
from triton_parity.validate.reports.report import CandidateResult, Check, Report, SampleResult

log = logging.getLogger(__name__)
T = TypeVar("T")

_THUMBNAIL = (224, 224)
_CLIP = re.compile(r"\.(wave?|flac|mp3|ogg|opus|aiff?)( |$)", re.IGNORECASE)


@dataclass(frozen=True)
class Picture:
    """A sample, with its image if it is one, and what both models made of it."""

    name: str
    image: str | None = None
    error: str | None = None
    guesses: Sequence[str] = ()
    comparison: overlays.Comparison | None = None


def figures(report: Report, candidate: CandidateResult) -> Iterator[tuple[str, str]]:
    """Yield each plot's caption and its data URL."""
    drawers: list[Callable[[], tuple[str, str] | None]] = [
        partial(_error_plot, candidate, check)
        for check in (*candidate.failed_checks, *candidate.other_checks)
        if check.name == "worst-error"
    ]
    drawers.append(partial(_probability_plot, report, candidate))
    for draw in drawers:
        if figure := _attempt(f"a plot for {candidate.title}", draw):
            yield figure


def pictures(report: Report, candidate: CandidateResult) -> Iterator[Picture]:
    """Yield the worst samples, beginning with those that have boxes or a class map."""
    evidence = candidate.evidence
    worst = sorted(evidence.worst, key=lambda each: each.sample.names[0] not in evidence.overlays)
    for result in worst[: metrics.WORST]:
        name = result.sample.names[0]
        yield _attempt(name, partial(_picture, report, candidate, result)) or Picture(name)


def _attempt(what: str, draw: Callable[[], T]) -> T | None:
    try:
        return draw()
    except Exception as error:  # A figure only illustrates, so no failure may cost the report.
        log.warning("The HTML report leaves out the drawing of %s: %s", what, first_line(error))
        return None


def _error_plot(candidate: CandidateResult, check: Check) -> tuple[str, str] | None:
    errors = candidate.evidence.errors.get(check.output or "")
    if errors is None:
        return None
    return f"Errors of {check.output}", _png_url(plots.errors(errors, check.limit or 0))


def _probability_plot(report: Report, candidate: CandidateResult) -> tuple[str, str] | None:
    classified = []
    for result in (*candidate.evidence.most_changed, *candidate.evidence.worst):
        if probabilities := _probabilities(candidate, result):
            expected, actual = probabilities
            change = metrics.largest((expected - actual)[None])[0]
            classified.append((change, result.sample.names[0], expected, actual))
    if not classified:
        return None
    _, name, expected, actual = max(classified, key=lambda item: item[0])
    titles = (report.reference.title, candidate.title)
    png = plots.softmaxes(expected, actual, report.classes, titles)
    return f"Both models' probabilities for {sample_names.place(name)}", _png_url(png)


def _picture(report: Report, candidate: CandidateResult, result: SampleResult) -> Picture:
    name, image = result.sample.names[0], _image(report, result)
    drawn = candidate.evidence.overlays
    if name in drawn:
        titles = (report.reference.title, candidate.title)
        comparison = overlays.compare(drawn[name], image, titles, report.classes, drawn.values())
        return Picture(name, comparison=comparison)
    errors = [
        metrics.largest(output_diff.errors(result.expected[output], values))[0]
        for output, values in result.actual.items()
        if values.shape == result.expected[output].shape
    ]
    if image:
        image.thumbnail(_THUMBNAIL)
    return Picture(
        name,
        image=data_url(image) if image else None,
        error=f"{max(errors):.3g}" if errors else None,
        guesses=[_guess(each, report.classes) for each in _probabilities(candidate, result) or ()],
    )


def data_url(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return _png_url(buffer.getvalue())


def _png_url(png: bytes) -> str:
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


def _image(report: Report, result: SampleResult) -> Image.Image | None:
    """Return the first of the sample's inputs that is an image."""
    name = result.sample.names[0]
    # A spectrogram of one channel, or a row's numbers, can have an image's shape.
    if sample_names.place(name) != name or _CLIP.search(name):
        return None
    inputs = (array[0] for array in result.sample.inputs.values() if array.ndim > 1)
    images = (preprocessing.restore(each, report.preprocessing) for each in inputs)
    return next(filter(None, images), None)
